/* Shares [rows, columns] outputs between threads, and hands each run of columns to a kernel.
   `launch` takes as long to compile as a kernel, so it is built once and reached through the plan. */

typedef union { void *pointer; double number; } slot;
typedef struct plan plan;

/* `starts` is where the row begins in each operand. `kept` holds values between passes.
   `sums` are this piece's, `sums_length` for each output. Without them, the terms are stored.
   A kernel that reduces gets several `rows` of one matrix at once, if they are short. */
typedef struct { long row, rows, *starts; float *kept; double *sums; } place;

/* The outputs take the first slots, and the operands follow. */
typedef void span(const plan *p, const slot *slots, const place *at, long begin, long count);

/* Packed by backend.py, field for field. `table` has each output's bytes per element, and then how
   many sums each has. Then it has for each level of rows, the innermost first, the level's size
   and each operand's stride.

   A kernel with sums works in pieces of `piece` elements, and their sums are added up in order.
   The pieces depend on the shape alone, so the result is the same for any number of threads. */
struct plan {
    long rows, columns, whole_rows, threads, huge_pages, streaming, prefetch, outputs, operands;
    long piece, sums_length, divisor;
    void (*parallel)(void (*)(void *), void *, unsigned, unsigned);
    int (*thread_number)(void), (*thread_count)(void);
    int (*launch)(const plan *, const slot *, span *, long, int);
    long table[];
};

typedef struct {
    const plan *p;
    const slot *slots;
    span *run;
    int in_fresh_pages;
    float *kept;
    long kept_per_thread, most_rows;
    double *sums;
} job;

void *aligned_alloc(unsigned long, unsigned long), free(void *);

INLINE const long *level_of(const plan *p, long level) {
    return p->table + 2 * p->outputs + level * (1 + p->operands);
}

/* With room for the last, partial step. */
INLINE long kept_row_length(const plan *p) { return (p->columns | 255) + 1; }

/* One row alone would wait for each of its reductions. These many stay in the cache together. */
INLINE long rows_at_once(const plan *p) {
    long fitting = 4096 / p->columns;
    return fitting < 1 ? 1 : fitting < LANES ? fitting : LANES;
}

static void find_starts(const plan *p, const place *at) {
    for (long k = 0; k < p->operands; k++) at->starts[k] = 0;
    for (long level = 0, left = at->row; left; left /= *level_of(p, level++)) {
        const long *sizes = level_of(p, level);
        for (long k = 0; k < p->operands; k++) at->starts[k] += left % *sizes * sizes[1 + k];
    }
}

static void run_range(const job *j, float *kept, double *sums, long begin, long end) {
    const plan *p = j->p;
    const long *innermost = level_of(p, 0);
    long starts[p->operands], column = begin % p->columns, rows_left = 0;
    place at = {begin / p->columns, 1, starts, kept, sums};
    for (; begin < end; at.row += at.rows, rows_left -= at.rows, column = 0) {
        if (!rows_left) {
            find_starts(p, &at);
            rows_left = *innermost - at.row % *innermost;
        }
        long count = end - begin < p->columns - column ? end - begin : p->columns - column;
        at.rows = rows_left < j->most_rows ? rows_left : j->most_rows;
        if (at.rows * count > end - begin) at.rows = (end - begin) / count;
        j->run(p, j->slots, &at, column, count);
        begin += at.rows * count;
        for (long k = 0; k < p->operands; k++) starts[k] += at.rows * innermost[1 + k];
    }
}

INLINE address output_at(const job *j, long output, long element) {
    return (address)j->slots[output].pointer + element * j->p->table[output];
}

INLINE double *sums_of(const job *j, long piece, long output) {
    return j->sums + (piece * j->p->outputs + output) * j->p->sums_length;
}

INLINE long sum_count(const plan *p, long output) { return p->table[p->outputs + output]; }

static double *cleared_sums(const job *j, long piece) {
    for (long k = 0; k < j->p->outputs; k++)
        if (sum_count(j->p, k)) __builtin_memset(sums_of(j, piece, k), 0, j->p->sums_length * 8);
    return sums_of(j, piece, 0);
}

static void add_up_pieces(const job *j, long pieces) {
    for (long k = 0; k < j->p->outputs; k++) {
        double *totals = sums_of(j, 0, k);
        long count = sum_count(j->p, k);
        for (long piece = 1; piece < pieces; piece++)
            for (long n = 0; n < count; n += LANES)
                *(loose_vd *)(totals + n) += *(loose_vd *)(sums_of(j, piece, k) + n);
        for (long n = 0; n < count; n++) ((float *)j->slots[k].pointer)[n] = totals[n] / j->p->divisor;
    }
}

/* In fresh pages, each run is computed while the pages just cleared for it are in the cache. */
static void run_share(const job *j, long thread, long threads) {
    const plan *p = j->p;
    long total = p->rows * p->columns, grain = p->piece ? p->piece : p->whole_rows ? p->columns : 256;
    long share = ((total - 1) / grain / threads + 1) * grain;
    long begin = thread * share, end = begin + share < total ? begin + share : total;
    long run = j->in_fresh_pages ? ((SMALL_PAGE_RUN / p->table[0] - 1) / grain + 1) * grain : share;
    float *kept = j->kept + thread * j->kept_per_thread;
    pager pages[p->outputs];
    for (long k = 0; j->in_fresh_pages && k < p->outputs; k++)
        pages[k] = (pager){output_at(j, k, begin), output_at(j, k, end), 0};
    if (p->piece) run = p->piece;
    for (long stop; begin < end; begin = stop) {
        stop = begin + run < end ? begin + run : end;
        for (long k = 0; j->in_fresh_pages && k < p->outputs; k++)
            map_up_to(&pages[k], output_at(j, k, stop));
        run_range(j, kept, p->piece ? cleared_sums(j, begin / run) : 0, begin, stop);
    }
    if (p->streaming) finish_streaming();
}

static void run_own_share(void *data) {
    const job *j = data;
    run_share(j, j->p->thread_number(), j->p->thread_count());
}

/* Gives 0, or 1 if there is no memory for the sums, or for the rows that are kept between passes. */
static int launch(const plan *p, const slot *slots, span *run, long kept_rows, int reduces) {
    long most_rows = reduces ? rows_at_once(p) : 1;
    job j = {p, slots, run, 0, 0, kept_rows * most_rows * kept_row_length(p), most_rows, 0};
    long total = p->rows * p->columns, working = p->rows < p->threads ? p->rows : p->threads;
    long pieces = p->piece ? (total - 1) / p->piece + 1 : 0;
    long sums = pieces * p->outputs * p->sums_length, bytes = sums * 8 + working * j.kept_per_thread * 4;
    if (bytes && !(j.sums = aligned_alloc(64, bytes))) return 1;
    j.kept = (float *)(j.sums + sums);
    j.in_fresh_pages = p->huge_pages && is_fresh(output_at(&j, 0, 0), output_at(&j, 0, total));
    for (long k = 0; j.in_fresh_pages && k < p->outputs; k++)
        advise(output_at(&j, k, 0), output_at(&j, k, total), HUGE);
    if (p->threads > 1) p->parallel(run_own_share, &j, p->threads, 0);
    else run_share(&j, 0, 1);
    if (pieces) add_up_pieces(&j, pieces);
    if (bytes) free(j.sums);
    return 0;
}

static __attribute__((noinline)) void *zero_filled(void *copy, long size, const void *p, long bytes) {
    __builtin_memset(copy, 0, size);
    return __builtin_memcpy(copy, p, bytes);
}

/* The last, partial step runs through the same loop, and what lies beyond the row has no effect.
   It is read from a copy where that would be on the next page, which may not exist. */
INLINE const void *padded(void *copy, long size, const void *p, long bytes) {
    return (address)p % 4096 + size <= 4096 ? p : zero_filled(copy, size, p, bytes);
}

#define FETCH(address, bytes, to_write) \
    _Pragma("GCC unroll 4") for (unsigned line = 0; line < (bytes); line += 64) \
        __builtin_prefetch((const char *)(address) + line, to_write)

INLINE int may_stream(const plan *p, const void *to) {
    return p->streaming && (address)to % sizeof(vf) == 0;
}

/* Scalar loads into one vector. A gather instruction is slower. */
INLINE void look_up(const plan *p, half *out, const half *in, const half *table, long count) {
    typedef unsigned long __attribute__((aligned(1), may_alias)) four;
    typedef half eight __attribute__((vector_size(16)));
#define FOUR(x) table[(half)x], table[(unsigned)x >> 16], table[(half)(x >> 32)], table[x >> 48]
    long i = 0;
    int streams = may_stream(p, out);
    _Pragma("GCC unroll 2") for (; i + 8 <= count; i += 8) {
        unsigned long x = *(const four *)(in + i), y = *(const four *)(in + i + 4);
        eight results = {FOUR(x), FOUR(y)};
        if (streams) STREAM(out + i, results);
        else STORE(out + i, results);
    }
    for (; i < count; i++) out[i] = table[in[i]];
}
