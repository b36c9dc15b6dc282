/* The functions that the header declares. */

struct program_session {
    pool pool;
    char *weights;
    block copy; /* of the weights, unless they are the caller's */
#ifndef __STDC_NO_ATOMICS__
    atomic_bool is_lent;
#endif
    workspace spare; /* for one call at a time, since fresh pages cost more than most kernels */
};

/* Some flags overrule the pragmas and define no macro, such as clang's -ffp-contract=fast. */
static void check_arithmetic(program_error *error) {
    static volatile float near_one = 1 + FLT_EPSILON, large = 0x1p30f, five = 5, minus_zero = -0.0f;
    fenv_t callers;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    const float x = near_one, y = large;
    volatile const float fused = x * x - (1 + 2 * FLT_EPSILON), reordered = x + y - y;
    volatile const float quotient = five / 3, zero = minus_zero + 0.0f;
    fesetenv(&callers);
    if (fused != 0 || reordered != 0 || quotient != 0x1.aaaaaap0f || signbit(zero))
        fail(error, PROGRAM_BAD_BUILD, "the C compiler changed the arithmetic: compile this code "
             "without -ffp-contract=fast, -funsafe-math-optimizations or their like");
}

/* It takes `copy`, and `bytes` counts the weights that are there or else at `given`. */
static program_session *start(program_error *own, const void *given, block copy, size_t bytes,
                              int threads, program_error *error) {
    char *weights = copy.data ? copy.data : (char *)given;
    block memory = {0};
    if (!own->status && weights) check_weights(own, weights, bytes);
    if (!weights && WEIGHTS_BYTES > sizeof(weights_header))
        fail(own, PROGRAM_BAD_WEIGHTS, "this program needs its weights");
    check_arithmetic(own);
    program_session *session = (void *)reserve(own, &memory, sizeof *session);
    if (error) *error = *own;
    if (!session) {
        free(copy.data);
        return NULL;
    }
    memset(session, 0, sizeof *session);
    session->weights = weights ? weights : (char *)session;
    session->copy = copy;
    start_pool(&session->pool, threads);
    return session;
}

program_session *program_open(const char *path, int threads, program_error *error) {
    program_error own = {PROGRAM_SUCCESS, ""};
    block copy = {0};
    const size_t bytes = path ? read_weights(&own, path, &copy) : 0;
    return start(&own, NULL, copy, bytes, threads, error);
}

program_session *program_open_memory(const void *weights, size_t bytes, int threads,
                                     program_error *error) {
    program_error own = {PROGRAM_SUCCESS, ""};
    block copy = {0};
    if ((uintptr_t)weights % ALIGNMENT && reserve(&own, &copy, (int64_t)bytes))
        memcpy(copy.data, weights, bytes);
    return start(&own, weights, copy, bytes, threads, error);
}

program_status program_run(program_session *session, const program_inputs *inputs,
                           program_outputs *outputs, program_error *error) {
    if (!session) {
        if (error) *error = (program_error){PROGRAM_BAD_POINTER, "the session is null"};
        return PROGRAM_BAD_POINTER;
    }
    workspace own = {{0}, {0}};
    call call = {.pool = &session->pool, .weights = session->weights, .workspace = &own};
#ifndef __STDC_NO_ATOMICS__
    if (!atomic_exchange(&session->is_lent, true)) call.workspace = &session->spare;
#endif
    fenv_t callers; /* which may flush subnormals, or round another way */
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    follow(&call, inputs, outputs);
    fesetenv(&callers);
#ifndef __STDC_NO_ATOMICS__
    if (call.workspace != &own) session->is_lent = false;
#endif
    free(own.tensors.data);
    free(own.scratch.data);
    for (int at = 0; at < HEAP_BLOCKS; at++) free(call.heap[at].data);
    for (int at = 0; at < RESULT_BLOCKS && call.error.status; at++) free(call.results[at].data);
    if (error) *error = call.error;
    return call.error.status;
}

void program_close(program_session *session) {
    if (!session) return;
    stop_pool(&session->pool);
    free(session->spare.tensors.data);
    free(session->spare.scratch.data);
    free(session->copy.data);
    free(session);
}
