/* Shares [rows, columns] outputs between threads, and hands each run of columns to a kernel.
   `launch` takes as long to compile as a kernel, so it is built once and reached through the plan. */

typedef union { void *pointer; double number; } slot;
typedef struct plan plan;

/* `starts` is where the row begins in each operand. `kept` holds values between passes. */
typedef struct { long row, *starts; float *kept; } place;

/* The outputs take the first slots, and the operands follow. */
typedef void span(const plan *p, const slot *slots, const place *at, long begin, long count);

/* Packed by backend.py, field for field. `table` has each output's bytes per element. Then it has
   for each level of rows, the innermost first, the level's size and each operand's stride. */
struct plan {
    long rows, columns, whole_rows, threads, huge_pages, streaming, prefetch, outputs, operands;
    void (*parallel)(void (*)(void *), void *, unsigned, unsigned);
    int (*thread_number)(void), (*thread_count)(void);
    int (*launch)(const plan *, const slot *, span *, long);
    long table[];
};

typedef struct {
    const plan *p;
    const slot *slots;
    span *run;
    int in_fresh_pages;
    float *kept;
    long kept_per_thread;
} job;

void *aligned_alloc(unsigned long, unsigned long), free(void *);

INLINE const long *level_of(const plan *p, long level) {
    return p->table + p->outputs + level * (1 + p->operands);
}

/* With room for the last, partial step. */
INLINE long kept_row_length(const plan *p) { return (p->columns | 255) + 1; }

static void find_starts(const plan *p, const place *at) {
    for (long k = 0; k < p->operands; k++) at->starts[k] = 0;
    for (long level = 0, left = at->row; left; left /= *level_of(p, level++)) {
        const long *sizes = level_of(p, level);
        for (long k = 0; k < p->operands; k++) at->starts[k] += left % *sizes * sizes[1 + k];
    }
}

static void run_range(const job *j, float *kept, long begin, long end) {
    const plan *p = j->p;
    const long *innermost = level_of(p, 0);
    long starts[p->operands], column = begin % p->columns, rows_left = 0;
    place at = {begin / p->columns, starts, kept};
    for (; begin < end; at.row++, rows_left--, column = 0) {
        if (!rows_left) {
            find_starts(p, &at);
            rows_left = *innermost - at.row % *innermost;
        }
        long count = end - begin < p->columns - column ? end - begin : p->columns - column;
        j->run(p, j->slots, &at, column, count);
        begin += count;
        for (long k = 0; k < p->operands; k++) starts[k] += innermost[1 + k];
    }
}

INLINE address output_at(const job *j, long output, long element) {
    return (address)j->slots[output].pointer + element * j->p->table[output];
}

/* Each piece is computed while the pages that were just cleared for it are still in the cache. */
static void run_in_fresh_pages(const job *j, float *kept, long begin, long end, long grain) {
    long outputs = j->p->outputs;
    long piece = ((SMALL_PAGE_RUN / j->p->table[0] - 1) / grain + 1) * grain;
    pager pages[outputs];
    for (long k = 0; k < outputs; k++)
        pages[k] = (pager){output_at(j, k, begin), output_at(j, k, end), 0};
    for (long stop; begin < end; begin = stop) {
        stop = begin + piece < end ? begin + piece : end;
        for (long k = 0; k < outputs; k++) map_up_to(&pages[k], output_at(j, k, stop));
        run_range(j, kept, begin, stop);
    }
}

static void run_share(const job *j, long thread, long threads) {
    const plan *p = j->p;
    long total = p->rows * p->columns, grain = p->whole_rows ? p->columns : 256;
    long share = ((total - 1) / grain / threads + 1) * grain;
    long begin = thread * share, end = begin + share < total ? begin + share : total;
    float *kept = j->kept + thread * j->kept_per_thread;
    if (j->in_fresh_pages) run_in_fresh_pages(j, kept, begin, end, grain);
    else run_range(j, kept, begin, end);
    if (p->streaming) finish_streaming();
}

static void run_own_share(void *data) {
    const job *j = data;
    run_share(j, j->p->thread_number(), j->p->thread_count());
}

/* Gives 0, or 1 if there is no memory for the rows that are kept between passes. */
static int launch(const plan *p, const slot *slots, span *run, long kept_rows) {
    job j = {p, slots, run, 0, 0, kept_rows * kept_row_length(p)};
    long total = p->rows * p->columns, working = p->rows < p->threads ? p->rows : p->threads;
    if (kept_rows && !(j.kept = aligned_alloc(64, working * j.kept_per_thread * 4))) return 1;
    j.in_fresh_pages = p->huge_pages && is_fresh(output_at(&j, 0, 0), output_at(&j, 0, total));
    for (long k = 0; j.in_fresh_pages && k < p->outputs; k++)
        advise(output_at(&j, k, 0), output_at(&j, k, total), HUGE);
    if (p->threads > 1) p->parallel(run_own_share, &j, p->threads, 0);
    else run_share(&j, 0, 1);
    if (kept_rows) free(j.kept);
    return 0;
}

/* The last, partial step runs through the same loop on a copy, filled out with zeros. */
static __attribute__((noinline)) void *padded(void *copy, long size, const void *p, long bytes) {
    __builtin_memset(copy, 0, size);
    return __builtin_memcpy(copy, p, bytes);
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
