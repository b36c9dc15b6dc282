/* Tests of the runtime library without Python. `native_test quota ROOT` prints a cgroup's limits. */
#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "internal.h"

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))
#define COUNT(array) (int)(sizeof(array) / sizeof *(array))

enum { MAX_TASKS = 97, MAX_THREADS = 5, CALLERS = 4 };

#undef malloc
#undef aligned_alloc
#undef free
#undef mmap
#undef munmap
#undef pthread_create

/* The call of this number fails, and all after it. None does while it is negative. */
static atomic_int failing_from = -1, calls, blocks, mappings;

static int fails(void) { return failing_from >= 0 && calls++ >= failing_from; }
void *faulty_malloc(size_t bytes) { return fails() ? NULL : (blocks++, malloc(bytes)); }
void *faulty_aligned_alloc(size_t alignment, size_t bytes) {
    return fails() ? NULL : (blocks++, aligned_alloc(alignment, bytes));
}
void counted_free(void *memory) { blocks -= memory != NULL, free(memory); }
void *faulty_mmap(void *at, size_t bytes, int protection, int flags, int file, off_t offset) {
    return fails() ? MAP_FAILED : (mappings++, mmap(at, bytes, protection, flags, file, offset));
}
int counted_munmap(void *at, size_t bytes) { return mappings--, munmap(at, bytes); }
int faulty_pthread_create(pthread_t *thread, const pthread_attr_t *how, void *(*body)(void *), void *given) {
    return fails() ? EAGAIN : pthread_create(thread, how, body, given);
}

static void on_every_caller(void *(*body)(void *)) {
    pthread_t callers[CALLERS];
    for (intptr_t i = 0; i < CALLERS; i++) CHECK(!pthread_create(&callers[i], NULL, body, (void *)i));
    for (int i = 0; i < CALLERS; i++) pthread_join(callers[i], NULL);
}

/* Plain writes, so that ThreadSanitizer sees a task or a scratch area that is shared. */
static void count_task(void *const *buffers, const int64_t *sizes, int64_t task, void *scratch) {
    ((int64_t *)buffers[0])[task] += sizes[0];
    ++*(int64_t *)scratch;
}

static void *run_jobs(void *seed) {
    for (int64_t round = (intptr_t)seed; round < 500; round++) {
        int64_t counts[MAX_TASKS] = {0}, scratch[MAX_THREADS] = {0}, amount = round + 1, total = 0;
        const int threads = 1 + round % MAX_THREADS;
        void *buffers[] = {counts};
        const tsm_job job = {count_task, buffers, &amount, round % MAX_TASKS, (char *)scratch, 8, NULL, NULL};
        tsm_parallel(&job, threads);
        for (int i = 0; i < MAX_TASKS; i++) CHECK(counts[i] == (i < job.tasks ? amount : 0));
        for (int i = 0; i < threads; i++) total += scratch[i];
        CHECK(total == job.tasks);
        if (round % 100 == 99) usleep(2000); /* the workers fall asleep */
    }
    return NULL;
}

/* It returns only once every task has started, so each needs a thread of its own. */
static void meet(void *const *buffers, const int64_t *sizes, int64_t task, void *scratch) {
    (void)task, (void)scratch;
    atomic_int *arrived = buffers[0];
    for (++*arrived; *arrived < sizes[0];) usleep(100);
}

static void workers_take_part(void) {
    atomic_int arrived = 0;
    int64_t tasks = MAX_THREADS;
    char scratch;
    void *buffers[] = {&arrived};
    tsm_parallel(&(tsm_job){meet, buffers, &tasks, tasks, &scratch, 0, NULL, NULL}, MAX_THREADS);
    CHECK(arrived == tasks);
}

static void test_pool(void) {
    workers_take_part();
    run_jobs(NULL);
    usleep(5000);
    workers_take_part();
    on_every_caller(run_jobs);
}

static pid_t forked = -1;
static int barriers;

/* A team of which only the caller turns up. */
static void start_team(void (*work)(void *), void *argument, unsigned size, unsigned flags) {
    (void)size, (void)flags;
    work(argument);
    barriers++;
}

static int first_member(void) { return 0; }
static int fork_and_stop(void *context) { return (void)context, forked = fork(), 1; }

/* As a signal's handler may. The child would wait at the team's barrier forever. */
static void fork_inside_a_team(void) {
    int64_t counts[2] = {0}, scratch[2] = {0}, amount = 1;
    void *buffers[] = {counts};
    const tsm_job job = {count_task, buffers, &amount, 2, (char *)scratch, 8, fork_and_stop, NULL, NULL};
    tsm_borrow_team((tsm_team){start_team, first_member, MAX_THREADS});
    tsm_parallel(&job, 2);
    if (!forked) {
        alarm(30);
        workers_take_part();
        _exit(barriers);
    }
    int status;
    CHECK(barriers == 1 && waitpid(forked, &status, 0) == forked && status == 0);
    tsm_borrow_team((tsm_team){0});
}

static void test_fork(void) {
    fork_inside_a_team();
    workers_take_part();
    const pid_t child = fork();
    if (!child) {
        alarm(30);
        workers_take_part();
        _exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    workers_take_part();
}

static void *use_blocks(void *seed) {
    static const size_t sizes[] = {0, 1, 4096, 130000, 131072, 140000, 150000, 2 << 20, 2400000};
    const int mark = 1 + (int)(intptr_t)seed * COUNT(sizes);
    unsigned char *blocks[COUNT(sizes)];
    for (int round = 0; round < 4; round++) {
        for (int i = 0; i < COUNT(sizes); i++) {
            CHECK((blocks[i] = tsm_allocate(sizes[i])) && (uintptr_t)blocks[i] % TSM_ALIGNMENT == 0);
            memset(blocks[i], mark + i, sizes[i]);
        }
        for (int i = 0; i < COUNT(sizes); i++) {
            CHECK(!sizes[i] || (blocks[i][0] == mark + i && blocks[i][sizes[i] - 1] == mark + i));
            tsm_release(blocks[i]);
        }
    }
    return NULL;
}

/* A forward and a backward pass take turns. A result never gets a block that is far too large. */
static void share_a_workspace(void) {
    tsm_release(tsm_allocate_workspace(3 << 20));
    const int before = mappings;
    void *large = tsm_allocate_workspace(8 << 20);
    tsm_release(large);
    CHECK(mappings == before);
    void *result = tsm_allocate(3 << 20), *small = tsm_allocate_workspace(3 << 20);
    CHECK(result != large && small == large);
    tsm_release(small);
    tsm_release(result);
}

static void test_memory(void) {
    share_a_workspace();
    char *first = tsm_allocate(1 << 20);
    *first = 42;
    tsm_release(first);
    char *reused = tsm_allocate(1 << 20);
    CHECK(reused == first && *reused == 42);
    tsm_release(reused);
    tsm_release(NULL);
    const int64_t limit = tsm_memory_limit();
    CHECK(tsm_can_hold(limit) && (limit == INT64_MAX || !tsm_can_hold(limit + 1)));
    CHECK(!tsm_allocate(SIZE_MAX) && !tsm_allocate(SIZE_MAX - 63));
    /* One of two large programs is deleted. No page of either is touched. */
    void *kept = tsm_allocate((size_t)400 << 20), *deleted = tsm_allocate((size_t)300 << 20);
    const int before = mappings;
    tsm_release(deleted);
    CHECK(kept && deleted && mappings == before - 1);
    tsm_release(kept);
    on_every_caller(use_blocks);
}

/* Registers: N, -3, 2, N*N, N-3, (N-3) floordiv 2. The last may not be negative. */
static void test_sizes(void) {
    const tsm_step steps[] = {{TSM_MUL, 3, 0, 0}, {TSM_ADD, 4, 0, 1}, {TSM_FLOORDIV, 5, 4, 2}};
    const tsm_program program = {
        .register_count = 6, .initial_registers = (int64_t[]){0, -3, 2, 0, 0, 0},
        .step_count = COUNT(steps), .steps = steps,
        .check_count = 1, .checks = (tsm_register[]){5},
        .input_count = 1, .inputs = &(tsm_tensor){.rank = 1, .shape = {0}, .value = -1},
    };
    int64_t size = 8, registers[6];
    const int64_t *shapes[] = {&size};
    CHECK(tsm_bind(&program, shapes, NULL, registers) == TSM_OK);
    CHECK(registers[3] == 64 && registers[5] == 2);
    size = 2;
    CHECK(tsm_bind(&program, shapes, NULL, registers) == TSM_BAD_SIZES);
    size = (int64_t)1 << 32;
    CHECK(tsm_bind(&program, shapes, NULL, registers) == TSM_OVERFLOW);
}

/* A program with more registers than the stack keeps: scratch = x + 1, y = scratch + 1, z = y + 1. */
enum { THREADS, LENGTH, EIGHT, BYTES, ZERO, COST, REGISTERS = TSM_STACK_REGISTERS + 1 };

static void increment(void *const *buffers, const int64_t *sizes, int64_t task, void *scratch) {
    (void)sizes, (void)scratch;
    ((int64_t *)buffers[1])[task] = ((int64_t *)buffers[0])[task] + 1;
}

static const tsm_buffer chain[] = {{TSM_INPUT, 0}, {TSM_WORKSPACE, ZERO}, {TSM_OUTPUT, 0}, {TSM_OUTPUT, 1}};
#define LAUNCH(at) {increment, LENGTH, COST, 2, chain + at, 0, NULL, {TSM_WORKSPACE, ZERO}, ZERO}
#define VECTOR {1, {LENGTH}, BYTES, -1, -1}
static const tsm_program counting = {
    .register_count = REGISTERS,
    .initial_registers = (int64_t[REGISTERS]){[EIGHT] = 8, [COST] = (int64_t)1 << 40},
    .step_count = 1, .steps = &(tsm_step){TSM_MUL, BYTES, LENGTH, EIGHT},
    .input_count = 1, .inputs = (tsm_tensor[]){VECTOR},
    .output_count = 2, .outputs = (tsm_tensor[]){VECTOR, VECTOR},
    .launch_count = 3, .launches = (tsm_launch[]){LAUNCH(0), LAUNCH(1), LAUNCH(2)},
    .threads = MAX_THREADS, .workspace_bytes = BYTES,
    .instruction_count = 3,
    .instructions = (tsm_step[]){{TSM_LAUNCH, 0, 0, 0}, {TSM_LAUNCH, 1, 0, 0}, {TSM_LAUNCH, 2, 0, 0}},
};
static const tsm_image image = {TSM_IMAGE_VERSION, &counting, THREADS, (const char *[]){NULL}, NULL};

static int open_and_call(int64_t length) {
    static int64_t x[20000];
    tsm_session *session;
    tsm_array results[2] = {{0}};
    int status = tsm_open(&image, MAX_THREADS, &session);
    if (status == TSM_OK) status = tsm_call(session, &(tsm_array){x, {length}}, results);
    for (int i = 0; i < 2; i++) {
        CHECK(!results[i].data == (status != TSM_OK));
        for (int64_t at = 0; results[i].data && at < length; at++)
            CHECK(((int64_t *)results[i].data)[at] == 2 + i);
        tsm_release(results[i].data);
    }
    tsm_close(session);
    return status;
}

static void *call_often(void *seed) {
    for (int round = 0; round < 6; round++) CHECK(open_and_call(round % 2 ? 20000 : (intptr_t)seed) == TSM_OK);
    return NULL;
}

/* A decoder's step: many results, a little larger than the last step's, which are still held. */
static void test_growing_results(void) {
    enum { RESULTS = 60 };
    void *held[2][RESULTS] = {{NULL}};
    for (int step = 0; step < 400; step++) {
        const int is_warm = step >= 2 && step < 20;
        failing_from = is_warm ? 0 : -1; /* a new mapping would fail */
        for (int i = 0; i < RESULTS; i++)
            CHECK((held[step % 2][i] = tsm_allocate(132000 + 768 * (size_t)step)));
        CHECK(mappings <= 2 * RESULTS + 8); /* the outgrown ones do not pile up */
        for (int i = 0; i < RESULTS; i++) tsm_release(held[1 - step % 2][i]);
    }
    for (int i = 0; i < RESULTS; i++) tsm_release(held[1][i]);
}

/* Each allocation and each start of a thread fails in its turn, for small and for mapped blocks. */
static void test_faults(void) {
    for (int64_t length = 100; length <= 20000; length *= 200) {
        int refused = 0;
        for (int first = 0; first < 5 + MAX_THREADS; first++) {
            calls = 0, failing_from = first;
            const int status = open_and_call(length);
            CHECK(status == TSM_OK || status == TSM_NO_MEMORY);
            refused += status != TSM_OK;
            failing_from = 0;
            CHECK(!tsm_allocate(1 << 24)); /* before it gives up, it unmaps the spares */
            CHECK(blocks == 0 && mappings == 0);
        }
        CHECK(refused == 5); /* the session, the registers, two results and the workspace */
    }
    failing_from = -1;
    on_every_caller(call_often);
    /* Each tensor alone would fit. Nothing may run: the input is far shorter than it says. */
    CHECK(open_and_call(tsm_memory_limit() / 20) == TSM_NO_MEMORY);
    workers_take_part();
}

static void dawdle(void *const *buffers, const int64_t *sizes, int64_t task, void *scratch) {
    (void)buffers, (void)sizes, (void)task, (void)scratch;
    usleep(1000);
}

static int say_yes(void *asked) { return ++*(int *)asked; }

/* Its one launch would take years. */
static void test_stop(void) {
    tsm_program endless = counting;
    endless.launch_count = endless.instruction_count = 1;
    endless.launches = &(tsm_launch){dawdle, COST, BYTES, 0, NULL, 0, NULL, {TSM_WORKSPACE, ZERO}, ZERO};
    const int64_t registers[REGISTERS] = {[BYTES] = (int64_t)1 << 60, [COST] = (int64_t)1 << 40};
    for (endless.threads = 1; endless.threads <= 3; endless.threads += 2) {
        int asked = 0;
        char workspace;
        CHECK(tsm_run_until(&endless, registers, NULL, NULL, &workspace, NULL, say_yes, &asked) == TSM_STOPPED);
        CHECK(asked == 1);
    }
    workers_take_part();
}

int main(int count, char **words) {
    alarm(60); /* a hang is a failure */
    CHECK(count > 1);
    if (!strcmp(words[1], "quota"))
        printf("%d %lld\n", tsm_cgroup_quota(words[2]), (long long)tsm_cgroup_memory(words[2]));
    else if (!strcmp(words[1], "pool")) test_pool();
    else if (!strcmp(words[1], "fork")) test_fork();
    else if (!strcmp(words[1], "memory")) test_memory();
    else if (!strcmp(words[1], "growth")) test_growing_results();
    else if (!strcmp(words[1], "sizes")) test_sizes();
    else if (!strcmp(words[1], "faults")) test_faults();
    else if (!strcmp(words[1], "stop")) test_stop();
    else return 2;
    return 0;
}
