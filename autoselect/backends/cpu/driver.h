/* Shares a [rows, columns] output between threads, and hands each run of columns to a kernel. */

typedef union { void *pointer; double number; } slot;

/* Packed by backend.py, field for field. */
typedef struct {
    long rows, columns, whole_rows, threads, huge_page_bytes;
    void (*parallel)(void (*)(void *), void *, unsigned, unsigned);
    int (*thread_number)(void), (*thread_count)(void);
    long row_strides[];
} plan;

/* slots[0] is the output, and the operands follow. */
typedef void span(const plan *p, const slot *slots, long row, long begin, long count);
typedef struct { const plan *p; const slot *slots; span *run; } job;

static void run_range(const job *j, long begin, long end) {
    long columns = j->p->columns, row = begin / columns, column = begin % columns;
    for (; begin < end; row++, column = 0) {
        long count = end - begin < columns - column ? end - begin : columns - column;
        j->run(j->p, j->slots, row, column, count);
        begin += count;
    }
}

static void run_share(void *data) {
    const job *j = data;
    const plan *p = j->p;
    long total = p->rows * p->columns, grain = p->whole_rows ? p->columns : 256;
    long threads = p->thread_count(), share = ((total - 1) / grain / threads + 1) * grain;
    long begin = p->thread_number() * share;
    run_range(j, begin, begin + share < total ? begin + share : total);
}

int madvise(void *, unsigned long, int);

/* A large output is fresh memory, and faulting it in 4 KiB at a time takes longer than the maths. */
static void ask_for_huge_pages(void *output, long bytes) {
    const unsigned long page = 1 << 21, MADV_HUGEPAGE = 14;
    unsigned long begin = ((unsigned long)output + page - 1) & -page;
    unsigned long end = ((unsigned long)output + bytes) & -page;
    if (end > begin) madvise((void *)begin, end - begin, MADV_HUGEPAGE);
}

static void launch(const plan *p, const slot *slots, span *run) {
    job j = {p, slots, run};
    if (p->huge_page_bytes) ask_for_huge_pages(slots[0].pointer, p->huge_page_bytes);
    if (p->threads > 1) p->parallel(run_share, &j, p->threads, 0);
    else run_range(&j, 0, p->rows * p->columns);
}

/* The last, partial step runs through the same loop on a copy, filled out with zeros. */
static __attribute__((noinline)) void *padded(void *copy, long size, const void *p, long bytes) {
    __builtin_memset(copy, 0, size);
    return __builtin_memcpy(copy, p, bytes);
}

INLINE void look_up(half *out, const half *in, const half *table, long count) {
    typedef unsigned long __attribute__((aligned(1), may_alias)) four;
    long i = 0;
    _Pragma("GCC unroll 4") for (; i + 4 <= count; i += 4) {
        unsigned long x = *(const four *)(in + i);
        out[i] = table[(half)x];
        out[i + 1] = table[(unsigned)x >> 16];
        out[i + 2] = table[(half)(x >> 32)];
        out[i + 3] = table[x >> 48];
    }
    for (; i < count; i++) out[i] = table[in[i]];
}
