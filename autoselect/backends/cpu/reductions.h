/* Reductions along a row. Each lane keeps a total of its own, and the lanes meet at the end. */

/* A sum is closed off after this many elements, so that a long row's roundings do not pile up. */
#define SUMMED_AT_ONCE 4096

typedef float quarter __attribute__((vector_size(16)));
typedef union { vf whole; quarter quarters[LANES / 4]; } lanes;

INLINE vi lane_numbers(void) {
    static const union { int each[16]; vi first; } numbers = {
        {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}};
    return numbers.first;
}

INLINE vf sum_of_lanes(vf x) {
    lanes parts = {x};
    _Pragma("GCC unroll 4") for (int k = 1; k < LANES / 4; k++)
        parts.quarters[0] += parts.quarters[k];
    quarter q = parts.quarters[0];
    return splat((q[0] + q[2]) + (q[1] + q[3]));
}

#define ADD_TO_COLUMNS(sums, x) (*(loose_vd *)(sums) += __builtin_convertvector(x, vd))

#ifdef X86
INLINE quarter larger(quarter a, quarter b) {
    __asm__("vmaxps %2, %1, %0" : "=x"(a) : "x"(a), "x"(b));
    return a;
}
#else
#define larger greater
#endif

/* No lane is NaN. */
INLINE vf max_of_lanes(vf x) {
    lanes parts = {x};
    _Pragma("GCC unroll 4") for (int k = 1; k < LANES / 4; k++)
        parts.quarters[0] = larger(parts.quarters[0], parts.quarters[k]);
    quarter q = parts.quarters[0];
    q = larger(q, (quarter){q[2], q[3], q[0], q[1]});
    return splat(larger(q, (quarter){q[1], q[0], q[3], q[2]})[0]);
}

/* The sum of e^(x - top), kept right while `top` rises. It starts at the lowest finite number,
   so that a run of -inf adds 0 and not NaN. */
typedef struct { vf top, total; } online;

INLINE online start_online(void) { return (online){splat(-__FLT_MAX__), splat(0.0f)}; }

INLINE online add_online(online s, vf a, vf b, vf c, vf d) {
    vf top = greater(a, greater(b, greater(c, greater(d, s.top))));
    vf added = (v_exp(a - top) + v_exp(b - top)) + (v_exp(c - top) + v_exp(d - top));
    return (online){top, s.total * v_exp(s.top - top) + added};
}

INLINE vf finish_online(online s) {
    return sum_of_lanes(s.total * v_exp(s.top - max_of_lanes(s.top)));
}
