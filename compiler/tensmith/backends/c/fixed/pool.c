/* Runs a launch's tasks. Each thread starts on its own contiguous share of them, so that
   consecutive launches find their data in the same cache, and then takes what is left of the
   others'. The caller waits only for workers that joined, so one that is asleep delays nothing. */

typedef void kernel(void *const *buffers, const int64_t *sizes, u64 task, char *scratch);

/* What a kernel leaves when it meets a bad index. */
typedef struct {
    uint32_t status;
    int64_t details[DETAIL_WORDS];
} fault;

typedef struct {
    kernel *kernel;
    int64_t tasks;
    void *buffers[MOST_BUFFERS];
    const int64_t *sizes;
    char *scratch;
    int64_t scratch_bytes; /* for each thread */
    int status_at;         /* if not 0, the buffers from here on are a fault's two parts */
    fault *fault;
} job;

static void report_to(job *job, fault *fault) {
    if (!job->status_at) return;
    job->buffers[job->status_at] = &fault->status;
    job->buffers[job->status_at + 1] = fault->details;
}

static void run_alone(job *job) {
    report_to(job, job->fault);
    for (int64_t task = 0; task < job->tasks; task++)
        job->kernel(job->buffers, job->sizes, (u64)task, job->scratch);
}

#if TENSMITH_THREADS
#include <pthread.h>
#include <sched.h>
#include <unistd.h>

enum {
    MOST_THREADS = 256,
    LOOKS_PER_YIELD = 64,
    LOOKS_BEFORE_SLEEP = 20000 /* up to a millisecond, which bridges the gap between two calls */
};

/* `state` packs the job's number, whether it can still be joined, and how many workers are in it. */
enum { JOINED = 0xFFFF, IS_OPEN = 1 << 16, NUMBER_SHIFT = 17 };

typedef struct {
    _Alignas(ALIGNMENT) _Atomic int64_t next;
    int64_t end;
    struct pool *pool;
    pthread_t thread;
} share;

typedef struct pool {
    _Alignas(ALIGNMENT) _Atomic uint64_t state;
    _Alignas(ALIGNMENT) const job *job; /* null tells the workers to end */
    int threads;
    atomic_bool is_busy;
    atomic_int sleepers;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    share shares[MOST_THREADS];
} pool;

/* Yielding now and then keeps more threads than cores from starving the one that has the work. */
static void relax(unsigned looks) {
    if (looks % LOOKS_PER_YIELD == 0) sched_yield();
#if defined(__GNUC__) && defined(__x86_64__)
    __builtin_ia32_pause();
#endif
}

static void take_tasks(pool *pool, int self) {
    job job = *pool->job;
    fault own = {0};
    report_to(&job, &own);
    for (int at = 0; at < pool->threads; at++) {
        share *from = &pool->shares[(self + at) % pool->threads];
        for (int64_t task; (task = from->next++) < from->end;)
            job.kernel(job.buffers, job.sizes, (u64)task, job.scratch + self * job.scratch_bytes);
    }
    if (!own.status) return;
    pthread_mutex_lock(&pool->lock);
    if (!job.fault->status || !self) *job.fault = own;
    pthread_mutex_unlock(&pool->lock);
}

static uint64_t await_job_after(pool *pool, uint64_t number) {
    uint64_t state;
    for (unsigned looks = 1; looks < LOOKS_BEFORE_SLEEP; relax(looks++))
        if ((state = pool->state) >> NUMBER_SHIFT != number) return state;
    pthread_mutex_lock(&pool->lock);
    pool->sleepers++;
    while ((state = pool->state) >> NUMBER_SHIFT == number)
        pthread_cond_wait(&pool->wake, &pool->lock);
    pool->sleepers--;
    pthread_mutex_unlock(&pool->lock);
    return state;
}

static void *work(void *argument) {
    share *own = argument;
    pool *pool = own->pool;
    fesetenv(FE_DFL_ENV);
    for (uint64_t number = 0;;) {
        uint64_t state = await_job_after(pool, number);
        while ((state & IS_OPEN) && !atomic_compare_exchange_weak(&pool->state, &state, state + 1)) {}
        number = state >> NUMBER_SHIFT;
        if (!(state & IS_OPEN)) continue;
        if (!pool->job) return NULL;
        take_tasks(pool, (int)(own - pool->shares));
        pool->state--;
    }
}

static void post(pool *pool, const job *job) {
    pool->job = job;
    pool->state += 1 << NUMBER_SHIFT | IS_OPEN;
    if (!pool->sleepers) return;
    pthread_mutex_lock(&pool->lock);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->lock);
}

/* While one call has the workers, another runs alone. */
static void run_together(pool *pool, job *job) {
    const int threads = pool->threads;
    if (threads == 1 || job->tasks <= 1 || atomic_exchange(&pool->is_busy, true)) {
        run_alone(job);
        return;
    }
    for (int64_t at = 0, start = 0; at < threads; at++) {
        atomic_store_explicit(&pool->shares[at].next, start, memory_order_relaxed);
        pool->shares[at].end = start += job->tasks / threads + (at < job->tasks % threads);
    }
    post(pool, job);
    take_tasks(pool, 0);
    pool->state &= ~(uint64_t)IS_OPEN;
    for (unsigned looks = 1; pool->state & JOINED; looks++) relax(looks);
    pool->is_busy = false;
}

/* `pool` is all zeros. It makes do with the threads that the system grants. */
static void start_pool(pool *pool, long threads) {
    if (threads < 1) threads = sysconf(_SC_NPROCESSORS_ONLN);
    pool->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    pool->wake = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    for (pool->threads = 1; pool->threads < threads && pool->threads < MOST_THREADS; pool->threads++) {
        share *own = &pool->shares[pool->threads];
        own->pool = pool;
        if (pthread_create(&own->thread, NULL, work, own)) break;
    }
}

static void stop_pool(pool *pool) {
    post(pool, NULL);
    for (int at = 1; at < pool->threads; at++) pthread_join(pool->shares[at].thread, NULL);
    pthread_cond_destroy(&pool->wake);
    pthread_mutex_destroy(&pool->lock);
}
#else
typedef struct {
    int threads;
} pool;

static void run_together(pool *pool, job *job) { (void)pool, run_alone(job); }
static void start_pool(pool *pool, long threads) { (void)threads, pool->threads = 1; }
static void stop_pool(pool *pool) { (void)pool; }
#endif
