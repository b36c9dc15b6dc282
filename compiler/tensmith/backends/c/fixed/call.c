/* What the host program is written with. After a failure none of these does anything, so the
   program need not ask after each. A program may use only some of them. */

#define STEP static MAYBE_UNUSED OUT_OF_LINE

#define SIZES(...) ((const int64_t[]){__VA_ARGS__})
#define BUFFERS(...) \
    (void *const[]){__VA_ARGS__}, (int)(sizeof(void *[]){__VA_ARGS__} / sizeof(void *))
#define FAULT &call->fault.status, call->fault.details
#define SWAP(type, a, b) do { type held = a; a = b; b = held; } while (0)

/* Handing work to another thread costs about a microsecond, and its data then has to move between
   caches. Below this many cycles one thread is done sooner. */
enum { PARALLEL_CYCLES = 12000 };

typedef struct {
    const char *name;
    uintptr_t start, end;
    bool is_written;
} extent;

typedef struct {
    block tensors, scratch;
} workspace;

typedef struct {
    program_error error;
    pool *pool;
    char *weights;
    workspace *workspace;
    block heap[HEAP_BLOCKS], results[RESULT_BLOCKS]; /* what the call allocates */
    extent extents[EXTENTS];                         /* the caller's memory */
    int extent_count;
    fault fault;
} call;

static int64_t overflow(call *call) {
    fail(&call->error, PROGRAM_TOO_LARGE, "the call's sizes overflow 64 bits");
    return 0;
}

STEP int64_t add(call *call, int64_t a, int64_t b) {
    return (b < 0 ? a < INT64_MIN - b : a > INT64_MAX - b) ? overflow(call) : a + b;
}

STEP int64_t mul(call *call, int64_t a, int64_t b) {
    const uint64_t x = a < 0 ? 0 - (uint64_t)a : (uint64_t)a, y = b < 0 ? 0 - (uint64_t)b : (uint64_t)b;
    const uint64_t most = (uint64_t)INT64_MAX + ((a < 0) != (b < 0));
    return (x | y) >> 31 && y && x > most / y ? overflow(call) : a * b;
}

STEP int64_t floordiv(int64_t a, int64_t b) { return b < 1 ? a : a / b - (a % b < 0); }
STEP int64_t minimum(int64_t a, int64_t b) { return a < b ? a : b; }
STEP int64_t maximum(int64_t a, int64_t b) { return a > b ? a : b; }

STEP void check_axes(call *call, const char *name, const int64_t *shape, int rank) {
    for (int axis = 0; axis < rank; axis++)
        if (shape[axis] < 0)
            fail(&call->error, PROGRAM_BAD_SIZES, "'%s' has the size %lld on axis %d", name,
                 (long long)shape[axis], axis);
}

STEP void need_data(call *call, const char *name, const void *data) {
    if (!data) fail(&call->error, PROGRAM_BAD_POINTER, "'%s' has no data", name);
}

/* The caller's tensor. Nothing may overlap one that is written. */
STEP void *borrow(call *call, const char *name, const void *data, int64_t bytes, bool is_written) {
    if (call->error.status || !bytes) return (void *)data;
    const extent own = {name, (uintptr_t)data, (uintptr_t)data + (uintptr_t)bytes, is_written};
    need_data(call, name, data);
    for (const extent *other = call->extents; other < call->extents + call->extent_count; other++)
        if ((is_written || other->is_written) && own.start < other->end && other->start < own.end)
            fail(&call->error, PROGRAM_BAD_POINTER, "'%s' is written, so it cannot overlap '%s'",
                 is_written ? name : other->name, is_written ? other->name : name);
    call->extents[call->extent_count++] = own;
    return (void *)data;
}

/* An output's memory: the caller's if there is any, and else a new block. */
STEP void *provide(call *call, const char *name, void *data, block *block, int64_t bytes,
                   const int64_t *given, const int64_t *shape, int rank) {
    if (!data) return reserve(&call->error, block, bytes);
    for (int axis = 0; axis < rank; axis++)
        if (given[axis] != shape[axis])
            fail(&call->error, PROGRAM_BAD_SIZES, "'%s' must have the size %lld on axis %d, not %lld",
                 name, (long long)shape[axis], axis, (long long)given[axis]);
    return borrow(call, name, data, bytes, true);
}

STEP void refuse_data(call *call, const char *name, const void *data) {
    if (data)
        fail(&call->error, PROGRAM_BAD_POINTER,
             "only the run gives the size of '%s', so its data must be null", name);
}

STEP int64_t read_size(call *call, const void *place) {
    int64_t size = 0;
    if (!call->error.status) memcpy(&size, place, sizeof size);
    return size;
}

STEP bool is_true(call *call, const void *place) {
    return !call->error.status && *(const uint8_t *)place;
}

/* Gives whether the kernel met a bad index. One that can has FAULT as its last buffers. */
STEP bool launch(call *call, kernel *kernel, int64_t tasks, int64_t cycles, int64_t scratch_bytes,
                 void *const *buffers, int count, const int64_t *sizes) {
    const bool is_shared = cycles >= PARALLEL_CYCLES;
    const int64_t all = mul(call, scratch_bytes, is_shared ? call->pool->threads : 1);
    char *scratch = reserve(&call->error, &call->workspace->scratch, all);
    if (call->error.status) return false;
    job job = {kernel, tasks, {0}, sizes, scratch, scratch_bytes, 0, &call->fault};
    memcpy(job.buffers, buffers, sizeof *buffers * (size_t)count);
    if (count > 2 && buffers[count - 2] == &call->fault.status) job.status_at = count - 2;
    if (is_shared) run_together(call->pool, &job);
    else run_alone(&job);
    return call->fault.status;
}
