/* Full-width vectors, in the extension that GCC and Clang share. The few operations it lacks are
   inline assembly, because including immintrin.h would double the compile time. Each has a
   portable form. */

#if defined(__AVX512F__) && defined(__AVX512DQ__)
#define LANES 16
#define X86
#elif defined(__AVX2__) && defined(__F16C__) && defined(__FMA__)
#define LANES 8
#define X86
#define AVX2
#else
#define LANES 4
#endif

#define INLINE static inline __attribute__((always_inline))
#define EACH_LANE for (int lane = 0; lane < LANES; lane++)

typedef unsigned short half;
typedef float vf __attribute__((vector_size(4 * LANES)));
typedef int vi __attribute__((vector_size(4 * LANES)));
typedef unsigned vu __attribute__((vector_size(4 * LANES)));
typedef half vh __attribute__((vector_size(2 * LANES)));
typedef double vd __attribute__((vector_size(8 * LANES)));
typedef vd loose_vd __attribute__((aligned(1), may_alias));
typedef vf loose_vf __attribute__((aligned(1), may_alias));
typedef vu loose_vu __attribute__((aligned(1), may_alias));
typedef vh loose_vh __attribute__((aligned(1), may_alias));

#define INF __builtin_inff()
#define NOT_A_NUMBER __builtin_nanf("")
#define SIGN_BIT 0x80000000u

INLINE vf splat(float x) { return x - (vf){0}; /* Adding 0 would lose the sign of -0. */ }
INLINE vi splat_int(int x) { return x + (vi){0}; }
INLINE vf to_float(vi x) { return __builtin_convertvector(x, vf); }
INLINE vi to_int(vf x) { return __builtin_convertvector(x, vi); }
INLINE vi choose_int(vi mask, vi a, vi b) { return (mask & a) | (~mask & b); }
INLINE vf v_abs(vf x) { return (vf)((vu)x & ~SIGN_BIT); }
INLINE vf with_sign_of(vf magnitude, vf x) { return (vf)((vu)magnitude | ((vu)x & SIGN_BIT)); }

#if LANES == 16
INLINE int any_lane(vi mask) {
    unsigned short bits;
    __asm__("vptestmd %1, %1, %0" : "=k"(bits) : "v"(mask));
    return bits != 0;
}
#elif LANES == 8
INLINE int any_lane(vi mask) {
    int bits;
    __asm__("vmovmskps %1, %0" : "=r"(bits) : "x"(mask));
    return bits != 0;
}
#else
INLINE int any_lane(vi mask) {
    typedef long pair __attribute__((vector_size(16)));
    return (((pair)mask)[0] | ((pair)mask)[1]) != 0;
}
#endif

#ifdef AVX2
INLINE vf choose(vi mask, vf a, vf b) {
    vf r;
    __asm__("vblendvps %3, %2, %1, %0" : "=x"(r) : "x"(b), "x"(a), "x"(mask));
    return r;
}
#else
INLINE vf choose(vi mask, vf a, vf b) { return (vf)choose_int(mask, (vi)a, (vi)b); }
#endif

/* The compiler cannot see through this, so a product is rounded before it is added to. */
#if defined(X86)
INLINE vf v_fence(vf x) { __asm__("" : "+v"(x)); return x; }
#elif defined(__aarch64__)
INLINE vf v_fence(vf x) { __asm__("" : "+w"(x)); return x; }
#else
INLINE vf v_fence(vf x) { __asm__("" : "+m"(x)); return x; }
#endif

/* greater and lesser give b if either is NaN. */
#ifdef X86
INLINE vf greater(vf a, vf b) { __asm__("vmaxps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b)); return a; }
INLINE vf lesser(vf a, vf b) { __asm__("vminps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b)); return a; }
#else
INLINE vf greater(vf a, vf b) { return choose(a > b, a, b); }
INLINE vf lesser(vf a, vf b) { return choose(a < b, a, b); }
#endif

#if defined(X86)
INLINE vf v_sqrt(vf x) { __asm__("vsqrtps %1, %0" : "=v"(x) : "v"(x)); return x; }
#if LANES == 16
INLINE vf v_floor(vf x) { __asm__("vrndscaleps $9, %1, %0" : "=v"(x) : "v"(x)); return x; }
#else
INLINE vf v_floor(vf x) { __asm__("vroundps $9, %1, %0" : "=x"(x) : "x"(x)); return x; }
#endif
INLINE vf from_float16(vh h) { vf x; __asm__("vcvtph2ps %1, %0" : "=v"(x) : "vm"(h)); return x; }
INLINE vh to_float16(vf x) { vh h; __asm__("vcvtps2ph $0, %1, %0" : "=v"(h) : "v"(x)); return h; }
INLINE vu widen(vh h) { vu u; __asm__("vpmovzxwd %1, %0" : "=v"(u) : "vm"(h)); return u; }
#elif defined(__aarch64__)
INLINE vf v_sqrt(vf x) { __asm__("fsqrt %0.4s, %1.4s" : "=w"(x) : "w"(x)); return x; }
INLINE vf v_floor(vf x) { __asm__("frintm %0.4s, %1.4s" : "=w"(x) : "w"(x)); return x; }
INLINE vf from_float16(vh h) { vf x; __asm__("fcvtl %0.4s, %1.4h" : "=w"(x) : "w"(h)); return x; }
INLINE vh to_float16(vf x) { vh h; __asm__("fcvtn %0.4h, %1.4s" : "=w"(h) : "w"(x)); return h; }
INLINE vu widen(vh h) { return __builtin_convertvector(h, vu); }
#else
INLINE vu widen(vh h) { return __builtin_convertvector(h, vu); }
INLINE vf v_sqrt(vf x) { EACH_LANE x[lane] = __builtin_sqrtf(x[lane]); return x; }
INLINE vf v_floor(vf x) {
    vf toward_zero = with_sign_of(to_float(to_int(v_abs(x))), x);
    vf below = choose(toward_zero > x, toward_zero - 1.0f, toward_zero);
    return choose(v_abs(x) < 0x1p23f, below, x);
}
INLINE vf from_float16(vh h) {
    vu bits = widen(h), magnitude = (bits & 0x7fff) << 13;
    vf finite = (vf)magnitude * 0x1p112f;
    vf value = choose(magnitude >= 0x0f800000, (vf)(magnitude | 0x7f800000), finite);
    return with_sign_of(value, (vf)(bits << 16));
}
INLINE vh to_float16(vf x) {
    vf a = v_abs(x);
    vu bits = (vu)a;
    vi normal = (vi)((bits - 0x38000000 + 0xfff + ((bits >> 13) & 1)) >> 13);
    vi subnormal = (vi)(a + 0.5f) - 0x3f000000; /* The sum's last place is worth 2^-24. */
    vi h = choose_int(a < 0x1p-14f, subnormal, normal);
    h = choose_int(a != a, splat_int(0x7e00), choose_int(a >= 65520.0f, splat_int(0x7c00), h));
    return __builtin_convertvector((vu)h | (((vu)x >> 16) & 0x8000), vh);
}
#endif

/* Rounded to nearest even, in the upper 16 bits. A NaN's carry could otherwise make it 0. */
INLINE vu bfloat16_bits_of_number(vf x) { return (vu)x + 0x7fff + (((vu)x >> 16) & 1); }
INLINE vu bfloat16_bits(vf x) { return bfloat16_bits_of_number(x) | (vu)(x != x); }
INLINE vf round_float16(vf x) { return from_float16(to_float16(x)); }
INLINE vf round_bfloat16(vf x) { return (vf)(bfloat16_bits(x) & 0xffff0000); }

INLINE vf load_float32(const float *p) { return *(const loose_vf *)p; }
INLINE vf load_float16(const half *p) { return from_float16(*(const loose_vh *)p); }
INLINE vf load_bfloat16(const half *p) { return (vf)(widen(*(const loose_vh *)p) << 16); }

/* Values as they lie in memory. `exact` is for those that need no rounding. */
INLINE vf pack_float32(vf x) { return x; }
INLINE vh pack_float16(vf x) { return to_float16(x); }
INLINE vh pack_exact_bfloat16(vf x) { return __builtin_convertvector((vu)x >> 16, vh); }
INLINE vh pack_bfloat16(vf x) { return pack_exact_bfloat16((vf)bfloat16_bits(x)); }

/* Where every tensor is bfloat16, lane order is free: splitting even from odd needs no shuffle. */
INLINE vf load_even_bfloat16(const half *p) { return (vf)(*(const loose_vu *)p << 16); }
INLINE vf load_odd_bfloat16(const half *p) { return (vf)(*(const loose_vu *)p & 0xffff0000); }
INLINE vu pack_exact_pair(vf even, vf odd) { return ((vu)even >> 16) | (vu)odd; }
INLINE vu pack_pair(vf even, vf odd) {
#ifdef AVX2
    vi either_is_nan;
    __asm__("vcmpunordps %2, %1, %0" : "=x"(either_is_nan) : "x"(even), "x"(odd));
    if (__builtin_expect(!any_lane(either_is_nan), 1)) {
        vu low = bfloat16_bits_of_number(even) >> 16, high = bfloat16_bits_of_number(odd);
        __asm__("vpblendw $0xaa, %2, %1, %0" : "=x"(low) : "x"(low), "x"(high));
        return low;
    }
#endif
    return pack_exact_pair((vf)bfloat16_bits(even), round_bfloat16(odd));
}

/* STREAM goes past the caches, which saves reading a large output in first. It needs alignment. */
#define STORE(p, packed) __builtin_memcpy(p, &packed, sizeof packed)
#ifdef X86
#define STREAM(p, packed) \
    __asm__ volatile("vmovntps %1, %0" : "=m"(*(char (*)[sizeof packed])(p)) : "v"(packed))
INLINE void finish_streaming(void) { __asm__ volatile("sfence" ::: "memory"); }
#else
#define STREAM STORE
INLINE void finish_streaming(void) {}
#endif

INLINE vf splat_float32(const float *p) { return splat(*p); }
INLINE vf splat_float16(const half *p) { return from_float16(*p + (vh){0}); }
INLINE vf splat_bfloat16(const half *p) { return (vf)(splat_int(*p) << 16); }
INLINE vi splat_int64(const long *p) { return splat_int((int)*p); /* A column's index. */ }

/* A bool takes a byte in memory, and is an all-ones mask in a vector. */
typedef unsigned char byte;
typedef byte loose_vb __attribute__((vector_size(LANES), aligned(1), may_alias));
INLINE vi load_bool(const byte *p) { return __builtin_convertvector(*(const loose_vb *)p != 0, vi); }
INLINE vi load_even_bool(const byte *p) { return (widen(*(const loose_vh *)p) & 0xff) != 0; }
INLINE vi load_odd_bool(const byte *p) { return widen(*(const loose_vh *)p) >> 8 != 0; }
INLINE vi splat_bool(const byte *p) { return splat_int(-(*p != 0)); }
