/* A large output is fresh memory, and faulting it in 4 KiB at a time takes longer than the maths.
   Huge pages are the cure, except in a virtual machine that has handed its free ones back to the
   host: there they cost more than small pages. That comes and goes, so each one is timed. */

typedef unsigned long address;

/* Linux's own values. The system headers would add to every kernel's compile time. */
enum advice { HUGE = 14, NOT_HUGE = 15, POPULATE_WRITE = 23 };
enum { MONOTONIC_CLOCK = 1 };
int madvise(void *, unsigned long, int), mincore(void *, unsigned long, unsigned char *);
int clock_gettime(int, long seconds_and_nanoseconds[2]);

#define HUGE_PAGE (1L << 21)
/* Small pages are mapped this many bytes to a system call, which is cheaper than a fault each. */
#define SMALL_PAGE_RUN (1L << 18)
/* About what a huge page's bytes cost as small pages. One that is at hand takes a fifth of it. */
#define BREAK_EVEN_NS 1000000

static long nanoseconds(void) {
    long now[2];
    clock_gettime(MONOTONIC_CLOCK, now);
    return now[0] * 1000000000 + now[1];
}

/* Unless malloc has recycled it. A heap grows at its end, but malloc writes at the very end. */
static int is_fresh(address begin, address end) {
    unsigned char resident = 0;
    address sample = (end - SMALL_PAGE_RUN) & -SMALL_PAGE_RUN;
    return end - begin > HUGE_PAGE && (mincore((void *)sample, 1, &resident) || !(resident & 1));
}

/* For the whole huge pages between two addresses. */
static void advise(address begin, address end, enum advice advice) {
    begin = (begin + HUGE_PAGE - 1) & -HUGE_PAGE;
    end &= -HUGE_PAGE;
    if (end > begin) madvise((void *)begin, end - begin, advice);
}

/* One thread's way through its share of the output. It takes huge pages until they have cost more
   than they saved. A slow one is quick when it is next handed out, so later calls get further. */
typedef struct { address mapped, end; long saved_ns; } pager;

/* Contents are kept, and where Linux cannot populate (before 5.14), stores fault as usual. */
static void map_up_to(pager *pages, address needed) {
    while (pages->mapped < needed) {
        address begin = pages->mapped;
        int huge = pages->saved_ns >= 0 && begin % HUGE_PAGE == 0;
        long run = huge ? HUGE_PAGE : SMALL_PAGE_RUN;
        pages->mapped = (begin + run) & -run;
        if (begin % run || pages->mapped > pages->end) continue;
        long started = nanoseconds();
        madvise((void *)begin, run, POPULATE_WRITE);
        if (!huge) continue;
        pages->saved_ns += BREAK_EVEN_NS - (nanoseconds() - started);
        if (pages->saved_ns < 0) advise(pages->mapped, pages->end, NOT_HUGE);
    }
}
