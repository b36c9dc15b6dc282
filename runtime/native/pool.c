/* The process's one pool of threads.

   Each thread starts on its own contiguous share of a job's tasks, so that consecutive launches
   find their data in the same cache, and then takes what is left of the others'. The caller waits
   only for workers that joined, so a worker that is asleep or descheduled delays nothing. */
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "internal.h"

/* Long enough to bridge the gap between two calls in a Python loop. After it a worker sleeps. */
#define SPIN_SECONDS 500e-6
#define SPINS_PER_YIELD 128

/* `state` packs the job's number, whether it can still be joined, and how many workers are in it. */
#define JOINED_MASK ((uint64_t)0xFFFF)
#define OPEN ((uint64_t)1 << 16)
#define NUMBER_SHIFT 17

typedef struct {
    _Alignas(128) _Atomic int64_t next;
    int64_t end;
} share;

static struct {
    _Alignas(128) _Atomic uint64_t state;
    tsm_job job;
    _Atomic int threads; /* that take part in the job */
    _Alignas(128) atomic_flag busy;
    int workers;
    _Atomic int helping; /* members of a borrowed team */
    int forks;           /* that lie between this process and the first */
    _Atomic int sleepers;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    share shares[TSM_MAX_THREADS];
} pool = {
    .busy = ATOMIC_FLAG_INIT,
    .lock = PTHREAD_MUTEX_INITIALIZER,
    .wake = PTHREAD_COND_INITIALIZER,
};

static _Thread_local tsm_team borrowed;

void tsm_borrow_team(tsm_team team) { borrowed = team; }

/* Yielding now and then keeps more threads than cores from starving the one that has the work. */
static void relax(unsigned spins) {
    if (spins % SPINS_PER_YIELD == 0) sched_yield();
#if defined(__x86_64__)
    _mm_pause();
#else
    __asm__ volatile("yield");
#endif
}

static bool is_stopped(const tsm_job *job) { return job->is_stopped && job->is_stopped(job->context); }

static void take_tasks(int self) {
    const tsm_job job = pool.job;
    const int threads = pool.threads;
    if (self >= threads) return;
    void *scratch = job.scratch + self * job.scratch_bytes;
    for (int i = 0; i < threads; i++) {
        share *from = &pool.shares[(self + i) % threads];
        int64_t task;
        while ((task = atomic_fetch_add_explicit(&from->next, 1, memory_order_relaxed)) < from->end) {
            job.kernel(job.buffers, job.sizes, task, scratch);
            if (self || !is_stopped(&job)) continue;
            for (int j = 0; j < threads; j++) pool.shares[j].next = pool.shares[j].end;
            return;
        }
    }
}

static uint64_t await_job_after(uint64_t number, int self) {
    uint64_t state;
    const double deadline = self < pool.threads ? tsm_now() + SPIN_SECONDS : 0;
    for (unsigned spins = 1; spins % SPINS_PER_YIELD || tsm_now() < deadline; spins++) {
        if ((state = pool.state) >> NUMBER_SHIFT != number) return state;
        relax(spins);
    }
    pthread_mutex_lock(&pool.lock);
    pool.sleepers++;
    while ((state = pool.state) >> NUMBER_SHIFT == number) pthread_cond_wait(&pool.wake, &pool.lock);
    pool.sleepers--;
    pthread_mutex_unlock(&pool.lock);
    return state;
}

static void *work(void *argument) {
    const int self = (int)(intptr_t)argument;
    tsm_ieee_arithmetic();
    for (uint64_t number = 0;;) {
        uint64_t state = await_job_after(number, self);
        while ((state & OPEN) && !atomic_compare_exchange_weak(&pool.state, &state, state + 1)) {}
        number = state >> NUMBER_SHIFT;
        if (state & OPEN) {
            take_tasks(self);
            pool.state--;
        }
    }
    return NULL;
}

/* One turn of the caller's wait for the others' tasks. */
static void wait_a_little(const tsm_job *job, unsigned spins) {
    relax(spins);
    if (job->poll && spins % SPINS_PER_YIELD == 0) job->poll(job->context);
}

typedef struct {
    tsm_team team;
    int forks;
    sigjmp_buf past_barrier;
} team_job;

/* The team's own barrier ends the job. The caller waits before that only to go on polling. */
static void work_in_team(void *argument) {
    team_job *job = argument;
    const int self = job->team.number();
    if (self) {
        pool.helping++;
        const uint64_t before = tsm_ieee_arithmetic();
        take_tasks(self);
        tsm_restore_arithmetic(before);
        pool.helping--;
        return;
    }
    take_tasks(0);
    for (unsigned spins = 1; pool.helping; spins++) wait_a_little(&pool.job, spins);
    /* A poll ran a signal's handler, and this is its child: nobody else will reach the barrier. */
    if (pool.forks != job->forks) siglongjmp(job->past_barrier, 1);
}

/* Always at its full size, or it would lose members. */
static void run_on_team(tsm_team team) {
    team_job job;
    job.team = team;
    job.forks = pool.forks;
    if (!sigsetjmp(job.past_barrier, 0)) team.start(work_in_team, &job, (unsigned)team.size, 0);
}

/* A forked child has none of its parent's threads. It starts workers when it needs them. */
static void forget_workers(void) {
    borrowed = (tsm_team){0};
    pool.forks++;
    pool.state = 0;
    pool.workers = pool.sleepers = pool.helping = 0;
    pool.lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    pool.wake = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    atomic_flag_clear(&pool.busy);
}

/* Where a thread cannot be started, the others take its share. */
static void start_workers(int wanted) {
    sigset_t all, before; /* signals belong to the host program's threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    while (pool.workers < wanted &&
           pthread_create(&thread, NULL, work, (void *)(intptr_t)(pool.workers + 1)) == 0) {
        pthread_detach(thread);
        pool.workers++;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void tsm_parallel(const tsm_job *job, int threads) {
    if (threads > job->tasks) threads = (int)job->tasks;
    if (threads > TSM_MAX_THREADS) threads = TSM_MAX_THREADS;
    if (threads <= 1 || atomic_flag_test_and_set(&pool.busy)) {
        for (int64_t task = 0; task < job->tasks; task++) {
            job->kernel(job->buffers, job->sizes, task, job->scratch);
            if (is_stopped(job)) break;
        }
        return;
    }
    static bool watching_forks;
    if (!watching_forks) watching_forks = pthread_atfork(NULL, NULL, forget_workers) == 0;
    const tsm_team team = borrowed;
    if (team.size < threads && pool.workers < threads - 1) start_workers(threads - 1);
    pool.job = *job;
    atomic_store_explicit(&pool.threads, threads, memory_order_relaxed);
    for (int64_t i = 0, start = 0; i < threads; i++) {
        atomic_store_explicit(&pool.shares[i].next, start, memory_order_relaxed);
        pool.shares[i].end = start += job->tasks / threads + (i < job->tasks % threads);
    }
    if (team.size >= threads) {
        run_on_team(team);
        atomic_flag_clear(&pool.busy);
        return;
    }
    pool.state += (uint64_t)1 << NUMBER_SHIFT | OPEN;
    if (pool.sleepers) {
        pthread_mutex_lock(&pool.lock);
        pthread_cond_broadcast(&pool.wake);
        pthread_mutex_unlock(&pool.lock);
    }
    take_tasks(0);
    pool.state &= ~OPEN;
    for (unsigned spins = 1; pool.state & JOINED_MASK; spins++) wait_a_little(job, spins);
    atomic_flag_clear(&pool.busy);
}
