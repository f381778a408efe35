/* Triton's functions, over the whole range: subnormals, infinities and NaN included.
   They are inline rather than libmvec's, which older and Arm systems lack, and which drops to
   scalar code on large arguments. scripts/derive_polynomials.py gives the coefficients. */

/* By default Triton returns the other operand of a NaN. */
INLINE vf v_maximum(vf a, vf b) { return choose(b != b, a, greater(a, b)); }
INLINE vf v_minimum(vf a, vf b) { return choose(b != b, a, lesser(a, b)); }
INLINE vf v_maximum_nan(vf a, vf b) { return choose(a != a, a, greater(a, b)); }
INLINE vf v_minimum_nan(vf a, vf b) { return choose(a != a, a, lesser(a, b)); }

INLINE vf v_ceil(vf x) { return -v_floor(-x); }

#ifdef AVX2
/* A 12-bit estimate and one third-order step, for positive normal x. The other lanes take the
   slow way alone, so that no result depends on its neighbours. */
INLINE vf v_rsqrt(vf x) {
    vf y;
    __asm__("vrsqrtps %1, %0" : "=x"(y) : "x"(x));
    vf h = 1.0f - x * y * y;
    vi converges = v_abs(h) < 1.0f;
    y += y * h * (0.375f * h + 0.5f);
    if (__builtin_expect(!any_lane(~converges), 1)) return y;
    return choose(converges, y, 1.0f / v_sqrt(x));
}
#else
INLINE vf v_rsqrt(vf x) { return 1.0f / v_sqrt(x); }
#endif

#if LANES == 16
/* x 2^floor(n), right into the subnormals and at overflow. */
INLINE vf scaled(vf x, vf n) { __asm__("vscalefps %2, %1, %0" : "=v"(x) : "v"(x), "v"(n)); return x; }
#else
/* x 2^n. Scaling in two halves reaches subnormals and overflow. */
INLINE vf scaled(vf x, vf n) {
    vi whole = to_int(n), first = whole >> 1;
    return x * (vf)((first + 127) << 23) * (vf)((whole - first + 127) << 23);
}
#endif

/* e^r 2^n for |r| <= ln(2) / 2. An underflow costs Intel's processors over a hundred cycles, and
   every masked score would meet one, so a result that is certain to be 0 is made of a 0. */
INLINE vf scaled_exp(vf r, vf n) {
    vf p = ((0.00138146131f * r + 0.00836870983f) * r + 0.0416683874f) * r + 0.166665207f;
    p = ((p * r + 0.499999935f) * r + 1.0f) * r + 1.0f;
    return scaled((vf)((vi)p & ~(n < -150.0f)), n);
}

INLINE vf v_exp(vf x) {
    x = lesser(splat(89.0f), greater(splat(-105.0f), x));
    vf n = v_floor(x * 1.44269504f + 0.5f);
    /* ln 2 in two parts, the first short enough that its product with n is exact. */
    return scaled_exp((x - n * 0.693359375f) + n * 2.12194440e-4f, n);
}

#if LANES == 16
/* One instruction gives x - round(x), and 0 for an infinity, so nothing needs clamping. */
INLINE vf v_exp2(vf x) {
    vf f;
    __asm__("vreduceps $8, %1, %0" : "=v"(f) : "v"(x));
    vf p = ((0.00132647271f * f + 0.00967151264f) * f + 0.0555073374f) * f + 0.240222421f;
    return scaled((p * f + 0.693146978f) * f + 1.0f, x - f);
}
#else
INLINE vf v_exp2(vf x) {
    x = lesser(splat(129.0f), greater(splat(-151.0f), x));
    vf n = v_floor(x + 0.5f);
    return scaled_exp((x - n) * 0.693147181f, n);
}
#endif

INLINE vf v_sigmoid(vf x) { return 1.0f / (1.0f + v_exp(-x)); }

/* Splits x into 2^exponent m, m in [sqrt(1/2), sqrt(2)), and returns m. */
INLINE vf mantissa(vf x, vf *exponent) {
    vi subnormal = x < 0x1p-126f;
    vi offset = (vi)choose(subnormal, x * 0x1p23f, x) - 0x3f3504f3;
    *exponent = to_float((offset >> 23) - (subnormal & 23));
    return (vf)((offset & 0x007fffff) + 0x3f3504f3);
}

INLINE vf log_of_mantissa(vf x, vf *exponent) {
    vf f = mantissa(x, exponent) - 1.0f;
    vf p = ((0.0873484277f * f - 0.143075217f) * f + 0.149179737f) * f - 0.165705082f;
    p = (((p * f + 0.199620721f) * f - 0.250017553f) * f + 0.333339502f) * f - 0.499999916f;
    return p * (f * f) + f;
}

INLINE vf with_log_limits(vf x, vf y) {
    y = choose(x > 0.0f, y, choose(x == 0.0f, splat(-INF), splat(NOT_A_NUMBER)));
    return choose(x == INF, x, y);
}

INLINE vf v_log(vf x) {
    vf e, m = log_of_mantissa(x, &e);
    return with_log_limits(x, e * 0.693147181f + m);
}

INLINE vf v_log2(vf x) {
    vf e, m = log_of_mantissa(x, &e);
    return with_log_limits(x, m * 1.44269504f + e);
}

/* log10(2) in two parts, so that a power of ten gives a whole number. */
INLINE vf v_log10(vf x) {
    vf e, m = log_of_mantissa(x, &e);
    return with_log_limits(x, e * 0.301025390625f + (e * 4.60503898e-6f + m * 0.434294482f));
}

/* 2^(y log2|x|) in double precision, so that a power that float32 can hold is exact. */
INLINE vf size_of_power(vf x, vf y) {
    vf exponent;
    vd m = __builtin_convertvector(mantissa(v_abs(x), &exponent), vd);
    vd s = (m - 1) / (m + 1), z = s * s, series = z * (1.0 / 15) + 1.0 / 13;
    _Pragma("GCC unroll 6") for (int k = 11; k > 0; k -= 2) series = series * z + 1.0 / k;
    vd t = s * series * 2.8853900817779268 + __builtin_convertvector(exponent, vd);
    t *= __builtin_convertvector(y, vd);
    vf rough = __builtin_convertvector(t, vf), whole = v_floor(rough + 0.5f);
    vd r = (t - __builtin_convertvector(whole, vd)) * 0.6931471805599453, e = r * 0.1 + 1;
    _Pragma("GCC unroll 9") for (int k = 9; k > 0; k--) e = e * (r * (1.0 / k)) + 1;
    vi is_in_range = v_abs(rough) < 160.0f;
    vf size = scaled(__builtin_convertvector(e, vf), choose(is_in_range, whole, splat(0.0f)));
    return choose(is_in_range, size, choose(rough > 0.0f, splat(INF), splat(0.0f)));
}

static __attribute__((noinline, unused)) vf power_by_lane(vf x, vf y) {
    EACH_LANE x[lane] = __builtin_powf(x[lane], y[lane]);
    return x;
}

/* The C library has the rules for infinities and NaN. A zero is too common to wait for it. */
INLINE vf v_pow(vf x, vf y) {
    vf of_zero = choose(y > 0.0f, splat(0.0f), choose(y < 0.0f, splat(INF), splat(1.0f)));
    vf size = choose(x == 0.0f, of_zero, size_of_power(x, y));
    vi is_whole = v_floor(y) == y, is_odd = is_whole & (v_floor(y * 0.5f) != y * 0.5f);
    vf power = choose(is_odd, with_sign_of(size, x), size);
    power = choose((x < 0.0f) & ~is_whole, splat(NOT_A_NUMBER), power);
    vi is_special = ~((v_abs(x) < INF) & (v_abs(y) < INF));
    if (__builtin_expect(any_lane(is_special), 0))
        return choose(is_special, power_by_lane(x, y), power);
    return power;
}

static __attribute__((noinline, unused)) vf remainder_by_lane(vf x, vf y) {
    EACH_LANE x[lane] = __builtin_fmodf(x[lane], y[lane]);
    return x;
}

/* A quotient below 2^23 is at most 1 too large, and its product with y is exact in double precision. */
INLINE vf v_fmod(vf x, vf y) {
    vf a = v_abs(x), b = v_abs(y), whole = v_floor(a / b);
    if (__builtin_expect(any_lane(~((whole < 0x1p23f) & (b < INF))), 0)) return remainder_by_lane(x, y);
    vd taken = __builtin_convertvector(whole, vd) * __builtin_convertvector(b, vd);
    vf left = __builtin_convertvector(__builtin_convertvector(a, vd) - taken, vf);
    return with_sign_of(choose(left < 0.0f, left + b, left), x);
}

INLINE vf v_tanh(vf x) {
    vf a = v_abs(x), s = a * a;
    vf p = ((-0.0057049872f * s + 0.0206390874f) * s - 0.0537397151f) * s + 0.133314422f;
    vf near_zero = (p * s - 0.333332819f) * s * a + a;
    return with_sign_of(choose(a < 0.625f, near_zero, 1.0f - 2.0f / (v_exp(a + a) + 1.0f)), x);
}

INLINE vf v_erf(vf x) {
    vf a = lesser(splat(4.0f), v_abs(x)), s = a * a;
    vf p = ((7.8538841e-05f * s - 0.000801020108f) * s + 0.00518832863f) * s - 0.0268538125f;
    p = ((p * s + 0.112835852f) * s - 0.376126258f) * s + 0.128379166f;
    vf q = ((0.000185574009f * a - 0.0029396073f) * a + 0.0218053183f) * a - 0.103037369f;
    q = ((q * a - 0.638225677f) * a - 1.12704004f) * a - 0.000353719497f;
    return with_sign_of(choose(a < 1.0f, p * a + a, 1.0f - v_exp(q)), x);
}

/* sin(x) if `offset` is 0, and cos(x) if it is 1/2: the sine of what is left of x after
   n - offset half turns. Pi comes in four parts, whose products are exact up to |x| = 8192. */
INLINE vf sine(vf x, float offset) {
    /* Adding 1.5 2^23 rounds to a whole number, and leaves its parity in the last bit. */
    vf shifted = v_fence((offset ? x * 0.318309886f + offset : x * 0.318309886f) + 0x1.8p23f);
    vf turns = offset ? (shifted - 0x1.8p23f) - offset : shifted - 0x1.8p23f;
    vf r = (x - turns * 0x1.92p+1f) - turns * 0x1.fb4p-11f;
    r = (r - turns * 0x1.444p-23f) - turns * 5.1266883e-12f;
    vf s = r * r, p = ((2.6075e-06f * s - 0.000198094399f) * s + 0.00833306416f) * s - 0.166666595f;
    /* The last coefficient is raised so that each peak reaches 1, and none may pass it. */
    vf y = lesser(splat(1.0f), greater(splat(-1.0f), r * (p * s + 1.0f)));
    return (vf)((vi)y ^ ((vi)shifted << 31));
}

/* A loop takes `near_` of several vectors, and then asks once whether any needs `far_`. */
INLINE vi is_far(vf x) { return v_abs(x) > 8192.0f; }

#define TRIGONOMETRIC(name, offset) \
    static __attribute__((noinline, unused)) vf far_##name(vf x, vf y) { \
        EACH_LANE if (is_far(x)[lane]) y[lane] = __builtin_##name##f(x[lane]); \
        return y; \
    } \
    INLINE vf near_##name(vf x) { return sine(x, offset); } \
    INLINE vf v_##name(vf x) { \
        vf y = near_##name(x); \
        return __builtin_expect(any_lane(is_far(x)), 0) ? far_##name(x, y) : y; \
    }
TRIGONOMETRIC(sin, 0.0f) TRIGONOMETRIC(cos, 0.5f)

#define FROM_LIBM(name) \
    INLINE vf v_##name(vf x) { EACH_LANE x[lane] = __builtin_##name##f(x[lane]); return x; }
FROM_LIBM(tan) FROM_LIBM(atan)
FROM_LIBM(sinh) FROM_LIBM(cosh) FROM_LIBM(expm1) FROM_LIBM(log1p)
