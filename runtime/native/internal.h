/* What the runtime's own files and its tests share. */
#ifndef TENSMITH_INTERNAL_H
#define TENSMITH_INTERNAL_H

#include <time.h>

#include "tensmith.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

typedef struct {
    tsm_kernel kernel;
    void *const *buffers;
    const int64_t *sizes;
    int64_t tasks;
    char *scratch;
    int64_t scratch_bytes; /* for each thread */
    /* Unless null, the caller asks this after each of its tasks, and drops the rest on a yes. */
    int (*is_stopped)(void *context);
    /* Unless null, the caller calls this now and then while it waits for the others' tasks. */
    int (*poll)(void *context);
    void *context;
} tsm_job;

/* Runs every task of `job` on up to `threads` threads, the caller among them. */
void tsm_parallel(const tsm_job *job, int threads);

/* The host program's OpenMP threads, by GOMP_parallel and omp_get_thread_num. */
typedef struct {
    void (*start)(void (*work)(void *), void *argument, unsigned size, unsigned flags);
    int (*number)(void);
    int size;
} tsm_team;

/* From now on this thread's jobs run on `team`, where that is large enough, and not on the pool. */
void tsm_borrow_team(tsm_team team);

/* As tsm_allocate, for memory that is released when the call ends. */
void *tsm_allocate_workspace(size_t bytes);

/* The processors' worth of time that the cgroup files under `root` allow, or 0 for no limit. */
int tsm_cgroup_quota(const char *root);

/* The bytes of memory that they allow, or 0 for no limit. */
int64_t tsm_cgroup_memory(const char *root);

/* The most that this process could ever hold: its share of the memory, and the swap space. */
int64_t tsm_memory_limit(void);

/* Whether there can be that many bytes. The system grants more, and kills whoever uses them. */
int tsm_can_hold(int64_t bytes);

/* The features of a CPU that code may be generated with, from 0 up to a null. */
const char *tsm_feature_name(size_t index);

/* Whether that is one of them, and this process may not use it. */
int tsm_lacks_feature(const char *name);

/* The sum of two counts of bytes, or the largest there is. */
static inline int64_t tsm_add_bytes(int64_t a, int64_t b) {
    return __builtin_add_overflow(a, b, &a) ? INT64_MAX : a;
}

/* A call keeps this many registers on the stack. A thread's may be too small for all of them. */
#define TSM_STACK_REGISTERS 1024

static inline double tsm_now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

/* Another library may have left flush-to-zero or a rounding mode on this thread. This sets IEEE
   arithmetic and returns what tsm_restore_arithmetic needs to undo that. */
#if defined(__x86_64__)
static inline uint64_t tsm_ieee_arithmetic(void) {
    const unsigned ieee = 0x1F80, sticky_flags = 0x3F, before = _mm_getcsr();
    if ((before & ~sticky_flags) == ieee) return 0;
    _mm_setcsr(ieee);
    return (uint64_t)1 << 32 | before;
}
static inline void tsm_restore_arithmetic(uint64_t before) {
    if (before) _mm_setcsr((unsigned)before);
}
#elif defined(__aarch64__)
static inline uint64_t tsm_ieee_arithmetic(void) {
    uint64_t before;
    __asm__ volatile("mrs %0, fpcr" : "=r"(before));
    if (before) __asm__ volatile("msr fpcr, xzr");
    return before;
}
static inline void tsm_restore_arithmetic(uint64_t before) {
    if (before) __asm__ volatile("msr fpcr, %0" : : "r"(before));
}
#else
#error "Tensmith runs on x86-64 and AArch64"
#endif

#endif
