/* Reductions along a row. Each lane keeps a total of its own, and the lanes meet at the end. */

/* A sum is closed off after this many elements, so that a long row's roundings do not pile up. */
#define SUMMED_AT_ONCE 4096

typedef float quarter __attribute__((vector_size(16)));
typedef union { vf whole; quarter quarters[LANES / 4]; } lanes;

INLINE vi lane_numbers(void) { vi n = {0}; EACH_LANE n[lane] = lane; return n; }

INLINE vf sum_of_lanes(vf x) {
    lanes parts = {x};
    for (int k = 1; k < LANES / 4; k++) parts.quarters[0] += parts.quarters[k];
    quarter q = parts.quarters[0];
    return splat((q[0] + q[2]) + (q[1] + q[3]));
}

#define ADD_TO_COLUMNS(sums, x) (*(loose_vd *)(sums) += __builtin_convertvector(x, vd))

INLINE float larger(float a, float b) { return a > b ? a : b; }

/* No lane is NaN. */
INLINE vf max_of_lanes(vf x) {
    float tops[4] = {x[0], x[1], x[2], x[3]};
    _Pragma("GCC unroll 16") for (int lane = 4; lane < LANES; lane++)
        tops[lane % 4] = larger(tops[lane % 4], x[lane]);
    return splat(larger(larger(tops[0], tops[1]), larger(tops[2], tops[3])));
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
