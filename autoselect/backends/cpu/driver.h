/* Shares a [rows, columns] output between threads, and hands each run of columns to a kernel. */

typedef union { void *pointer; double number; } slot;

/* Packed by backend.py, field for field. */
typedef struct {
    long rows, columns, whole_rows, threads, element_bytes, huge_pages, streaming;
    void (*parallel)(void (*)(void *), void *, unsigned, unsigned);
    int (*thread_number)(void), (*thread_count)(void);
    long row_strides[];
} plan;

/* slots[0] is the output, and the operands follow. */
typedef void span(const plan *p, const slot *slots, long row, long begin, long count);
typedef struct { const plan *p; const slot *slots; span *run; int in_fresh_pages; } job;

static void run_range(const job *j, long begin, long end) {
    long columns = j->p->columns, row = begin / columns, column = begin % columns;
    for (; begin < end; row++, column = 0) {
        long count = end - begin < columns - column ? end - begin : columns - column;
        j->run(j->p, j->slots, row, column, count);
        begin += count;
    }
}

/* Each piece is computed while the pages that were just cleared for it are still in the cache. */
static void run_in_fresh_pages(const job *j, long begin, long end, long grain) {
    char *output = j->slots[0].pointer;
    long size = j->p->element_bytes, piece = ((SMALL_PAGE_RUN / size - 1) / grain + 1) * grain;
    pager pages = {(address)(output + begin * size), (address)(output + end * size), 0};
    for (long stop; begin < end; begin = stop) {
        stop = begin + piece < end ? begin + piece : end;
        map_up_to(&pages, (address)(output + stop * size));
        run_range(j, begin, stop);
    }
}

static void run_share(const job *j, long thread, long threads) {
    const plan *p = j->p;
    long total = p->rows * p->columns, grain = p->whole_rows ? p->columns : 256;
    long share = ((total - 1) / grain / threads + 1) * grain;
    long begin = thread * share, end = begin + share < total ? begin + share : total;
    if (j->in_fresh_pages) run_in_fresh_pages(j, begin, end, grain);
    else run_range(j, begin, end);
    if (p->streaming) finish_streaming();
}

static void run_own_share(void *data) {
    const job *j = data;
    run_share(j, j->p->thread_number(), j->p->thread_count());
}

static void launch(const plan *p, const slot *slots, span *run) {
    address begin = (address)slots[0].pointer;
    address end = begin + p->rows * p->columns * p->element_bytes;
    job j = {p, slots, run, p->huge_pages && is_fresh(begin, end)};
    if (j.in_fresh_pages) advise(begin, end, HUGE);
    if (p->threads > 1) p->parallel(run_own_share, &j, p->threads, 0);
    else run_share(&j, 0, 1);
}

/* The last, partial step runs through the same loop on a copy, filled out with zeros. */
static __attribute__((noinline)) void *padded(void *copy, long size, const void *p, long bytes) {
    __builtin_memset(copy, 0, size);
    return __builtin_memcpy(copy, p, bytes);
}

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
