/* A user's host for two programs, `lookup` and `grow`. It is C and C++ at once. */
#include <assert.h>
#include <fenv.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "grow.h"
#include "lookup.h"

enum { ROWS = 20000, CALLERS = 3 };

static lookup_session *session;

/* Row i of the table is [2i, 2i + 1]. */
static lookup_status look_up(const int64_t *ids, float *total, lookup_outputs *outputs,
                             lookup_error *error) {
    const lookup_inputs inputs = {{ids, {ROWS}}, {total, {ROWS, 2}}};
    return lookup_run(session, &inputs, outputs, error);
}

static void *call_repeatedly(void *first) {
    int64_t *ids = (int64_t *)malloc(ROWS * sizeof *ids);
    float *total = (float *)calloc(2 * ROWS, sizeof *total);
    lookup_outputs outputs;
    memset(&outputs, 0, sizeof outputs);
    for (int at = 0; at < ROWS; at++) ids[at] = (at + *(int *)first) % 5;
    for (int call = 1; call <= 4; call++) { /* the first allocates what the others write into */
        assert(look_up(ids, total, &outputs, NULL) == LOOKUP_SUCCESS);
        assert(outputs.rows.shape[0] == ROWS && outputs.rows.shape[1] == 2);
        assert(outputs.sum.data == total);
        for (int at = 0; at < 2 * ROWS; at++) {
            assert(outputs.rows.data[at] == (float)(2 * ids[at / 2] + at % 2));
            assert(total[at] == (float)call * outputs.rows.data[at]);
        }
    }
    free(outputs.rows.data);
    lookup_error error;
    outputs.rows.data = NULL;
    for (int at = 0; at < ROWS; at++) ids[at] = 7; /* so that every task fails */
    assert(look_up(ids, total, &outputs, &error) == LOOKUP_BAD_INDEX && !outputs.rows.data);
    assert(strstr(error.message, "index 7 is out of range for an axis of size 5"));
    free(ids);
    free(total);
    return NULL;
}

static void call_from_several_threads(void) {
    pthread_t callers[CALLERS];
    int firsts[CALLERS] = {0, 1, 2};
    call_repeatedly(firsts);
    for (int at = 0; at < CALLERS; at++)
        assert(!pthread_create(&callers[at], NULL, call_repeatedly, &firsts[at]));
    for (int at = 0; at < CALLERS; at++) pthread_join(callers[at], NULL);
}

static void report(const lookup_inputs *inputs, lookup_outputs *outputs, lookup_status expected) {
    lookup_error error;
    assert(lookup_run(session, inputs, outputs, &error) == expected && error.status == expected);
    puts(error.message);
}

static void call_wrongly(void) {
    int64_t ids[2] = {0, 1};
    float total[4] = {0}, rows[4];
    const lookup_inputs right = {{ids, {2}}, {total, {2, 2}}};
    const int64_t most = INT64_MAX;
    lookup_inputs inputs = right;
    lookup_outputs outputs;
    memset(&outputs, 0, sizeof outputs);
    inputs.total.shape[0] = 3, report(&inputs, &outputs, LOOKUP_BAD_SIZES);
    inputs.ids.shape[0] = -1, report(&inputs, &outputs, LOOKUP_BAD_SIZES);
    inputs.ids.shape[0] = inputs.total.shape[0] = most, report(&inputs, &outputs, LOOKUP_TOO_LARGE);
    inputs = right, inputs.ids.data = NULL, report(&inputs, &outputs, LOOKUP_BAD_POINTER);
    inputs = right, inputs.total.data = (float *)ids, report(&inputs, &outputs, LOOKUP_BAD_POINTER);
    outputs.rows.data = rows, outputs.rows.shape[0] = 2, report(&right, &outputs, LOOKUP_BAD_SIZES);
    outputs.rows.data = total, outputs.rows.shape[1] = 2, report(&right, &outputs, LOOKUP_BAD_POINTER);
}

static void let_the_run_allocate(void) {
    const float x[3] = {1, 0x1p-30f, 2};
    const int64_t steps = 3;
    const grow_inputs inputs = {{x, {3}}, {&steps}};
    grow_outputs outputs = {{NULL, {0}}};
    grow_error error;
    grow_session *grow = grow_open(NULL, 1, &error);
    assert(grow && error.status == GROW_SUCCESS);
    fesetround(FE_UPWARD);
    assert(grow_run(grow, &inputs, &outputs, &error) == GROW_SUCCESS);
    assert(fegetround() == FE_UPWARD);
    fesetround(FE_TONEAREST);
    assert(outputs.output0.shape[0] == 6 && outputs.output0.data[5] == 2);
    assert(grow_run(grow, &inputs, &outputs, &error) == GROW_BAD_POINTER);
    puts(error.message);
    free(outputs.output0.data);
    grow_close(grow);
}

int main(void) {
    static char file[1 + 256];
    FILE *weights = fopen("lookup.weights", "rb");
    const size_t bytes = fread(file + 1, 1, sizeof file - 1, weights); /* not aligned */
    fclose(weights);
    assert((session = lookup_open_memory(file + 1, bytes, 3, NULL)));
    call_from_several_threads();
    call_wrongly();
    lookup_close(session);
    let_the_run_allocate();
    assert(!lookup_open(NULL, 0, NULL) && !lookup_open_memory(file + 1, 9, 0, NULL));
    assert(lookup_run(NULL, NULL, NULL, NULL) == LOOKUP_BAD_POINTER);
    lookup_close(NULL);
    return 0;
}
