/* Calls a program that `tensmith emit --format obj` made, from C. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "internal.h"

struct tsm_session {
    const tsm_image *image;
    tsm_program program; /* the image's, with this session's threads */
    int64_t initial_registers[];
};

int tsm_open(const tsm_image *image, int threads, tsm_session **session) {
    *session = NULL;
    if (image->version != TSM_IMAGE_VERSION) return TSM_WRONG_VERSION;
    for (const char *const *feature = image->features; *feature; feature++)
        if (tsm_lacks_feature(*feature)) return TSM_WRONG_CPU;
    const size_t bytes = sizeof(int64_t) * (size_t)image->program->register_count;
    tsm_session *opened = malloc(sizeof *opened + bytes);
    if (!opened) return TSM_NO_MEMORY;
    if (threads < 1) threads = tsm_available_threads();
    opened->image = image;
    opened->program = *image->program;
    opened->program.threads = threads < TSM_MAX_THREADS ? threads : TSM_MAX_THREADS;
    opened->program.initial_registers =
        memcpy(opened->initial_registers, image->program->initial_registers, bytes);
    opened->initial_registers[image->threads] = opened->program.threads;
    *session = opened;
    return TSM_OK;
}

void tsm_close(tsm_session *session) { free(session); }

static int call_with(const tsm_program *program, int64_t *registers, const tsm_array *inputs,
                     tsm_array *outputs) {
    const int64_t *shapes[program->input_count + 1];
    void *given[program->input_count + 1], *results[program->output_count + 1];
    for (int64_t i = 0; i < program->input_count; i++) {
        for (int64_t axis = 0; axis < program->inputs[i].rank; axis++)
            if (inputs[i].shape[axis] < 0) return TSM_BAD_SIZES;
        shapes[i] = inputs[i].shape, given[i] = inputs[i].data;
    }
    int status = tsm_bind(program, shapes, given, registers);
    if (status != TSM_OK) return status;

    char is_donated[program->output_count + 1], is_ours[program->output_count + 1];
    memset(is_donated, 0, sizeof is_donated);
    for (int64_t i = 0; i < program->donation_count; i++) {
        is_donated[program->donations[i].second] = 1;
        results[program->donations[i].second] = given[program->donations[i].first];
    }
    int64_t bytes = registers[program->workspace_bytes];
    for (int64_t i = 0; i < program->output_count; i++) {
        const tsm_tensor *output = &program->outputs[i];
        is_ours[i] = !is_donated[i] && !outputs[i].data && output->block < 0;
        if (output->block >= 0) {
            if (outputs[i].data) status = TSM_BAD_SIZES;
        } else if (is_ours[i]) {
            bytes = tsm_add_bytes(bytes, registers[output->bytes]);
            if (!(results[i] = tsm_allocate((size_t)registers[output->bytes]))) status = TSM_NO_MEMORY;
        } else if (!is_donated[i]) {
            results[i] = outputs[i].data;
            for (int64_t axis = 0; axis < output->rank; axis++)
                if (outputs[i].shape[axis] != registers[output->shape[axis]]) status = TSM_BAD_SIZES;
        }
    }
    if (status == TSM_OK && !tsm_can_hold(bytes)) status = TSM_NO_MEMORY;
    if (status == TSM_OK) {
        void *workspace = tsm_allocate_workspace((size_t)registers[program->workspace_bytes]);
        status = workspace ? tsm_execute(program, registers, given, results, workspace, NULL, NULL, NULL)
                           : TSM_NO_MEMORY;
        tsm_release(workspace);
    }
    for (int64_t i = 0; i < program->output_count; i++) {
        if (status == TSM_OK) {
            const tsm_register block = program->outputs[i].block;
            outputs[i].data = block < 0 ? results[i] : (void *)(intptr_t)registers[block];
            for (int64_t axis = 0; axis < program->outputs[i].rank; axis++)
                outputs[i].shape[axis] = registers[program->outputs[i].shape[axis]];
        } else if (is_ours[i]) {
            tsm_release(results[i]);
        }
    }
    return status;
}

static void explain(const tsm_image *image, int status, const int64_t *registers, char *message,
                    size_t size) {
    const int is_fault = status > 0 && status <= image->program->fault_count;
    const char *text = is_fault ? image->details[status - 1] : tsm_explain(image, status);
    size_t at = 0;
    while (*text && at + 1 < size) {
        const char next = *text++;
        if (next != 1 && next != 2) {
            message[at++] = next;
            continue;
        }
        char *rest;
        const long long number = registers[strtol(text, &rest, 10)];
        at += (size_t)(next == 1 ? snprintf(message + at, size - at, "%lld", number)
                                 : snprintf(message + at, size - at, "%llu", (unsigned long long)number));
        text = rest + 1; /* the semicolon */
    }
    if (at < size) message[at] = 0;
}

int tsm_call_explained(const tsm_session *session, const tsm_array *inputs, tsm_array *outputs,
                       char *message, size_t size) {
    const tsm_program *program = &session->program;
    int64_t few[TSM_STACK_REGISTERS], *registers = few;
    if (program->register_count > TSM_STACK_REGISTERS)
        registers = malloc(sizeof *registers * (size_t)program->register_count);
    const int status = registers ? call_with(program, registers, inputs, outputs) : TSM_NO_MEMORY;
    if (size) explain(session->image, status, registers, message, size);
    if (registers != few) free(registers);
    return status;
}

int tsm_call(const tsm_session *session, const tsm_array *inputs, tsm_array *outputs) {
    return tsm_call_explained(session, inputs, outputs, NULL, 0);
}

const char *tsm_explain(const tsm_image *image, int status) {
    switch (status) {
    case TSM_OK: return "no error";
    case TSM_BAD_SIZES: return "the shapes are not ones that the program takes and gives";
    case TSM_OVERFLOW: return "the call's sizes overflow 64 bits";
    case TSM_NO_MEMORY: return "the call's tensors do not fit in memory";
    case TSM_OVERLAP: return "a donated input overlaps another input";
    case TSM_STOPPED: return "the call was stopped";
    case TSM_WRONG_CPU: return "this CPU lacks a feature of the program's target";
    case TSM_WRONG_VERSION: return "the program was emitted for another version of the runtime";
    }
    const int is_fault = status > 0 && status <= image->program->fault_count;
    return is_fault ? image->faults[status - 1] : "unknown status";
}
