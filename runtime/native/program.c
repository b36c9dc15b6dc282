/* One call of a program: its sizes, then its instructions. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "internal.h"

/* Handing work to a spinning thread and waiting for it costs about a microsecond, and its data
   then has to move between caches. Below this many cycles one thread is done sooner. */
#define PARALLEL_CYCLES 12000
/* Asking whether to stop may wait for a lock, and even the clock costs as much as a tiny launch.
   So the clock is read after this much work, in which a launch or a step counts for something. */
#define POLL_SECONDS 0.05
#define CLOCK_CYCLES 200000
#define LEAST_CYCLES 200
#define UNCOSTED_TASKS 16

static int64_t floor_divide(int64_t a, int64_t b) {
    if (b < 1) b = 1;
    return a / b - (a % b < 0);
}

/* Whether it overflows. */
static inline int compute(const tsm_step *step, int64_t *registers) {
    const int64_t a = registers[step->left], b = registers[step->right];
    int64_t *result = &registers[step->result];
    switch (step->operation) {
    case TSM_ADD: return __builtin_add_overflow(a, b, result);
    case TSM_MUL: return __builtin_mul_overflow(a, b, result);
    case TSM_FLOORDIV: *result = floor_divide(a, b); return 0;
    case TSM_MIN: *result = a < b ? a : b; return 0;
    default: *result = a > b ? a : b; return 0;
    }
}

static int overlaps_another(const tsm_program *program, const int64_t *registers,
                            void *const *inputs, int64_t input) {
    const uintptr_t start = (uintptr_t)inputs[input];
    const uintptr_t end = start + (uintptr_t)registers[program->inputs[input].bytes];
    for (int64_t i = 0; i < program->input_count && start < end; i++) {
        const uintptr_t other = (uintptr_t)inputs[i];
        const uintptr_t bytes = (uintptr_t)registers[program->inputs[i].bytes];
        if (other < end && start < other + bytes && bytes && i != input) return 1;
    }
    return 0;
}

int tsm_bind(const tsm_program *program, const int64_t *const *shapes, void *const *inputs,
             int64_t *registers) {
    memcpy(registers, program->initial_registers, sizeof(int64_t) * program->register_count);
    for (int64_t i = 0; i < program->input_count; i++) {
        const tsm_tensor *input = &program->inputs[i];
        for (int64_t axis = 0; axis < input->rank; axis++)
            registers[input->shape[axis]] = shapes[i][axis];
        if (input->value >= 0) registers[input->value] = *(const int64_t *)inputs[i];
    }
    int overflow = 0;
    for (int64_t i = 0; i < program->step_count; i++) overflow |= compute(&program->steps[i], registers);
    if (overflow) return TSM_OVERFLOW;
    for (int64_t i = 0; i < program->check_count; i++)
        if (registers[program->checks[i]] < 0) return TSM_BAD_SIZES;
    for (int64_t i = 0; i < program->donation_count; i++)
        if (overlaps_another(program, registers, inputs, program->donations[i].first))
            return TSM_OVERLAP;
    return TSM_OK;
}

typedef struct {
    const tsm_program *program;
    int64_t *registers;
    void *const *inputs, *const *outputs;
    char *workspace;
    tsm_timing *timings;
    int (*stop)(void *);
    void *context;
    int64_t unclocked; /* the cycles since the clock was read */
    double asked;      /* when `stop` was last called; 0 until the clock is first read */
    int64_t unclocked_tasks, tasks_per_clock;
    pthread_t caller; /* set with `stop`, which no other thread may call */
    _Atomic int is_stopped;
    int32_t status;
} call;

static void *address(call *self, tsm_buffer buffer) {
    switch (buffer.kind) {
    case TSM_INPUT: return self->inputs[buffer.index];
    case TSM_OUTPUT: return self->outputs[buffer.index];
    case TSM_CONSTANT: return self->program->constants[buffer.index];
    case TSM_WORKSPACE: return self->workspace + self->registers[buffer.index];
    case TSM_HEAP: return (void *)(intptr_t)self->registers[buffer.index];
    case TSM_REGISTERS: return &self->registers[buffer.index];
    default: return &self->status;
    }
}

static void ask_when_due(call *self) {
    const double now = tsm_now();
    if (!self->asked) self->asked = now;
    if (now - self->asked < POLL_SECONDS || self->is_stopped) return;
    self->is_stopped = self->stop(self->context);
    self->asked = tsm_now();
}

/* Between tasks. It leaves the status word alone, which other threads' kernels may be writing. */
static int is_stopped(void *context) {
    call *self = context;
    if (++self->unclocked_tasks >= self->tasks_per_clock) {
        self->unclocked_tasks = 0;
        ask_when_due(self);
    }
    return self->is_stopped;
}

/* From a loop in a kernel, on any thread. */
static int poll_inside(void *context) {
    call *self = context;
    if (self->stop && pthread_equal(self->caller, pthread_self())) ask_when_due(self);
    return self->is_stopped;
}

static void poll_after(call *self, int64_t cycles) {
    self->unclocked += (cycles < CLOCK_CYCLES ? cycles : CLOCK_CYCLES) + LEAST_CYCLES;
    if (self->unclocked >= CLOCK_CYCLES && self->stop && !self->status && !self->is_stopped) {
        self->unclocked = 0;
        ask_when_due(self);
    }
    if (self->is_stopped) self->status = TSM_STOPPED;
}

static void run_launch(call *self, int64_t position) {
    const tsm_program *program = self->program;
    const tsm_launch *launch = &program->launches[position];
    const int64_t *registers = self->registers, cycles = registers[launch->cycles];
    void *buffers[launch->buffer_count + 1];
    int64_t passed[launch->size_count + 3], *sizes = passed + 2;
    sizes[-1] = (intptr_t)poll_inside;
    sizes[-2] = (intptr_t)self;
    for (int64_t j = 0; j < launch->buffer_count; j++) buffers[j] = address(self, launch->buffers[j]);
    for (int64_t j = 0; j < launch->size_count; j++) sizes[j] = registers[launch->sizes[j]];
    /* The clock is read between tasks too, since a cost may be far too low: that of a loop whose
       steps data decides is a guess, and a launch that has to keep to one thread states none. */
    const int64_t tasks = registers[launch->tasks];
    const int is_long = self->stop && tasks > 1 && (cycles >= CLOCK_CYCLES || !cycles);
    if (is_long) self->tasks_per_clock = cycles ? CLOCK_CYCLES / (cycles / tasks + 1) : UNCOSTED_TASKS;
    const tsm_job job = {
        .kernel = launch->kernel,
        .buffers = buffers,
        .sizes = sizes,
        .tasks = tasks,
        .scratch = address(self, launch->scratch),
        .scratch_bytes = registers[launch->scratch_bytes],
        .is_stopped = is_long ? is_stopped : NULL,
        .poll = self->stop ? poll_inside : NULL,
        .context = self,
    };
    const double start = self->timings ? tsm_now() : 0;
    tsm_parallel(&job, cycles < PARALLEL_CYCLES ? 1 : (int)program->threads);
    if (self->timings) {
        self->timings[position].seconds += tsm_now() - start;
        self->timings[position].runs++;
    }
    poll_after(self, is_long ? CLOCK_CYCLES : cycles);
}

/* A block that has to grow is likely to grow again. */
static int reserve(int64_t *block, int64_t bytes) {
    if (block[0] && bytes <= block[1]) return TSM_OK;
    const int64_t ample = block[0] ? tsm_add_bytes(block[1], block[1] / 2) : 0;
    tsm_release((void *)(intptr_t)block[0]);
    void *memory = ample > bytes ? tsm_allocate((size_t)ample) : NULL;
    block[1] = memory ? ample : bytes;
    block[0] = (intptr_t)(memory ? memory : tsm_allocate((size_t)bytes));
    return block[0] ? TSM_OK : TSM_NO_MEMORY;
}

static void follow_instructions(call *self) {
    const tsm_step *instructions = self->program->instructions;
    int64_t *registers = self->registers;
    for (int64_t at = 0, end = self->program->instruction_count; at < end && !self->status;) {
        const tsm_step *step = &instructions[at++];
        const tsm_buffer buffer = {step->left, step->right};
        switch (step->operation) {
        case TSM_LAUNCH: run_launch(self, step->result); break;
        case TSM_MOVE: registers[step->result] = registers[step->left]; break;
        case TSM_SWAP: {
            const int64_t left = registers[step->left];
            registers[step->left] = registers[step->right];
            registers[step->right] = left;
            break;
        }
        case TSM_JUMP:
            if (registers[step->left] >= registers[step->right]) break;
            if (step->result < at) poll_after(self, 0);
            at = step->result;
            break;
        case TSM_READ: registers[step->result] = *(const int64_t *)address(self, buffer); break;
        case TSM_READ_FLAG: registers[step->result] = *(const uint8_t *)address(self, buffer); break;
        case TSM_CHECK:
            if (registers[step->left] < registers[step->right]) self->status = (int32_t)step->result;
            break;
        case TSM_ALLOCATE: self->status = reserve(&registers[step->result], registers[step->left]); break;
        default: self->status = compute(step, registers) ? TSM_OVERFLOW : TSM_OK;
        }
    }
}

/* Its length stays, for the allocation census. */
static void release(int64_t *block) {
    tsm_release((void *)(intptr_t)block[0]);
    block[0] = 0;
}

int tsm_execute(const tsm_program *program, int64_t *registers, void *const *inputs,
                void *const *outputs, void *workspace, tsm_timing *timings, int (*stop)(void *),
                void *context) {
    call self = {
        .program = program,
        .registers = registers,
        .inputs = inputs,
        .outputs = outputs,
        .workspace = workspace,
        .timings = timings,
        .stop = stop,
        .context = context,
    };
    if (stop) self.caller = pthread_self();
    const uint64_t arithmetic = tsm_ieee_arithmetic();
    follow_instructions(&self);
    tsm_restore_arithmetic(arithmetic);
    for (int64_t i = 0; i < program->block_count; i++) release(&registers[program->blocks[i]]);
    for (int64_t i = 0; self.status && i < program->output_count; i++)
        if (program->outputs[i].block >= 0) release(&registers[program->outputs[i].block]);
    return self.status;
}

int tsm_run_until(const tsm_program *program, const int64_t *registers, void *const *inputs,
                  void *const *outputs, void *workspace, tsm_timing *timings, int (*stop)(void *),
                  void *context) {
    for (int64_t i = 0; i < program->output_count; i++)
        if (program->outputs[i].block >= 0) return TSM_BAD_SIZES;
    const size_t bytes = sizeof *registers * (size_t)program->register_count;
    int64_t *own = malloc(bytes + 1); /* other threads may be running with the same ones */
    if (!own) return TSM_NO_MEMORY;
    const int status = tsm_execute(program, memcpy(own, registers, bytes), inputs, outputs, workspace,
                                   timings, stop, context);
    free(own);
    return status;
}

int tsm_run(const tsm_program *program, const int64_t *registers, void *const *inputs,
            void *const *outputs, void *workspace, tsm_timing *timings) {
    return tsm_run_until(program, registers, inputs, outputs, workspace, timings, NULL, NULL);
}
