/* Calls the program of programs.py, and prints its results and then the text of a fault. */
#include <assert.h>
#include <stdio.h>
#include <string.h>

#include "all.h"
#include "kept.h"
#include "program.h"

static void print(const tsm_array *array) {
    for (int64_t i = 0; i < array->shape[0] * array->shape[1]; i++)
        printf("%.9g\n", ((const float *)array->data)[i]);
}

static void refuses_what_cannot_run(void) {
    tsm_session *session;
    tsm_image image = program_image;
    image.version++;
    assert(tsm_open(&image, 0, &session) == TSM_WRONG_VERSION && !session);
#ifdef __x86_64__
    image = program_image;
    image.features = (const char *[]){"sse4a", "avx512bf16", NULL};
    const int has_both = __builtin_cpu_supports("sse4a") && __builtin_cpu_supports("avx512bf16");
    assert(tsm_open(&image, 0, &session) == (has_both ? TSM_OK : TSM_WRONG_CPU));
    tsm_close(session);
#endif
}

static void gives_a_result_whose_size_only_the_run_knows(void) {
    float x[] = {1, 2, 4};
    int64_t steps = 3;
    tsm_array inputs[] = {{x, {3}}, {&steps, {0}}}, result = {0};
    tsm_session *session;
    assert(tsm_open(&kept_image, 0, &session) == TSM_OK);
    assert(tsm_call(session, inputs, &result) == TSM_OK && result.shape[0] == 6);
    assert(!memcmp(result.data, (float[]){1, 0, 2, 1, 4, 4}, 6 * sizeof(float)));
    assert(tsm_call(session, inputs, &result) == TSM_BAD_SIZES); /* it has memory already */
    tsm_release(result.data);
    result.data = NULL, steps = 4;
    assert(strstr(tsm_explain(&kept_image, tsm_call(session, inputs, &result)), "out of range"));
    assert(!result.data);
    char message[200];
    tsm_call_explained(session, inputs, &result, message, sizeof message);
    assert(strstr(message, "the offset step is out of range") && strstr(message, "3 and 4, step = 3"));
    tsm_close(session);
}

int main(void) {
    int64_t ids[] = {4, -1, 0}, position = 2, steps = 3;
    float state[6][8] = {0}, own[3][8];
    tsm_array inputs[ALL_INPUT_COUNT] = {
        [ALL_INPUT_IDS] = {ids, {3}},
        [ALL_INPUT_POSITION] = {&position, {0}},
        [ALL_INPUT_STEPS] = {&steps, {0}},
        [ALL_INPUT_STATE] = {state, {6, 8}},
    };
    tsm_array outputs[ALL_OUTPUT_COUNT] = {0};
    tsm_session *session;
    assert(tsm_open(&all_image, 3, &session) == TSM_OK);
    assert(tsm_call(session, inputs, outputs) == TSM_OK && outputs[ALL_OUTPUT_OUTPUT1].data == state);
    const float last = ((float *)outputs[ALL_OUTPUT_ROWS].data)[23];
    print(&outputs[ALL_OUTPUT_ROWS]);
    print(&outputs[ALL_OUTPUT_OUTPUT1]);
    tsm_release(outputs[ALL_OUTPUT_ROWS].data);

    outputs[ALL_OUTPUT_ROWS] = (tsm_array){own, {3, 8}};
    assert(tsm_call(session, inputs, outputs) == TSM_OK && own[2][7] == last);
    outputs[ALL_OUTPUT_ROWS].shape[0] = 2;
    assert(tsm_call(session, inputs, outputs) == TSM_BAD_SIZES);
    outputs[ALL_OUTPUT_ROWS].data = NULL;
    position = 4;
    assert(tsm_call(session, inputs, outputs) == TSM_BAD_SIZES);
    position = 0, ids[1] = 5;
    const int status = tsm_call(session, inputs, outputs);
    assert(status > 0 && !outputs[ALL_OUTPUT_ROWS].data);
    puts(tsm_explain(&all_image, status));
    char message[100];
    assert(tsm_call_explained(session, inputs, outputs, message, sizeof message) == status);
    assert(!strcmp(message, "all.mlir:7:11: index 5 is out of range for an axis of size 5"));
    ids[1] = -123;
    tsm_call_explained(session, inputs, outputs, message, 24);
    assert(!strcmp(message, "all.mlir:7:11: index -1"));
    tsm_close(session);
    refuses_what_cannot_run();
    gives_a_result_whose_size_only_the_run_knows();
    return 0;
}
