/* The Tensmith runtime: runs a compiled program's launches on a pool of threads. No Python. */
#ifndef TENSMITH_H
#define TENSMITH_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TSM_MAX_RANK 12
#define TSM_MAX_THREADS 256
#define TSM_ALIGNMENT 64

/* One task of a generated kernel. `scratch` belongs to the calling thread. sizes[-1] is an
   `int (*)(void *)`, which a long loop calls with sizes[-2], and which says whether to return. */
typedef void (*tsm_kernel)(void *const *buffers, const int64_t *sizes, int64_t task, void *scratch);

/* Whatever depends on a call's sizes is computed into registers. Fields of type tsm_register are
   indices into them. A straight line of steps computes all that the inputs give, with the first five
   operations. The instructions, which may have any, then run the call. */
typedef int64_t tsm_register;

enum {
    TSM_ADD, TSM_MUL, TSM_FLOORDIV, TSM_MIN, TSM_MAX,
    TSM_MOVE,      /* result = left */
    TSM_SWAP,      /* left and right trade their values */
    TSM_LAUNCH,    /* runs the launch with the number `result` */
    TSM_JUMP,      /* goes to the instruction with the number `result`, if left < right */
    TSM_READ,      /* result = the int64_t in the buffer of the kind `left` and the index `right` */
    TSM_READ_FLAG, /* the same for one byte */
    TSM_CHECK,     /* ends the call with the status `result`, if left < right */
    TSM_ALLOCATE,  /* makes the block in `result` hold `left` bytes; its length is the next register */
};

typedef struct {
    int64_t operation;
    tsm_register result, left, right;
} tsm_step;

typedef struct {
    int64_t rank;
    tsm_register shape[TSM_MAX_RANK];
    tsm_register bytes; /* of an input, only in a program with donations; otherwise -1 */
    tsm_register value; /* of an input that binds a size by its value; otherwise -1 */
    tsm_register block; /* of an output whose size the run gives, its address; otherwise -1 */
} tsm_tensor;

enum { TSM_INPUT, TSM_OUTPUT, TSM_CONSTANT, TSM_WORKSPACE, TSM_STATUS, TSM_HEAP, TSM_REGISTERS };

typedef struct {
    int64_t kind;
    /* For TSM_WORKSPACE the register with its offset, for TSM_HEAP with its address, and for
       TSM_REGISTERS the first of those that it is made of. */
    int64_t index;
} tsm_buffer;

typedef struct {
    tsm_kernel kernel;
    tsm_register tasks, cycles;
    int64_t buffer_count;
    const tsm_buffer *buffers;
    int64_t size_count;
    const tsm_register *sizes;
    tsm_buffer scratch; /* one area of `scratch_bytes` for each thread */
    tsm_register scratch_bytes;
} tsm_launch;

typedef struct {
    int64_t first, second;
} tsm_pair;

typedef struct {
    int64_t register_count;
    const int64_t *initial_registers;
    int64_t step_count;
    const tsm_step *steps;
    int64_t check_count;
    const tsm_register *checks; /* none of these may be negative */
    int64_t input_count;
    const tsm_tensor *inputs;
    int64_t output_count;
    const tsm_tensor *outputs;
    void *const *constants;
    int64_t launch_count;
    const tsm_launch *launches;
    int64_t threads;
    tsm_register workspace_bytes;
    tsm_register cycles; /* a rough cost of the call */
    int64_t donation_count;
    const tsm_pair *donations; /* an input that is written, and the output that it then holds */
    int64_t instruction_count;
    const tsm_step *instructions;
    int64_t block_count;
    const tsm_register *blocks; /* that TSM_ALLOCATE fills, and that the call releases */
    int64_t fault_count;        /* the greatest positive status */
} tsm_program;

/* A positive status is the number of a launch that met a bad index, from 1, or after those the
   number of a condition on sizes that failed during the call. */
enum {
    TSM_OK = 0,
    TSM_BAD_SIZES = -1,
    TSM_OVERFLOW = -2,
    TSM_NO_MEMORY = -3,
    TSM_OVERLAP = -4,
    TSM_STOPPED = -5,
    TSM_WRONG_CPU = -6,
    TSM_WRONG_VERSION = -7,
};

/* Fills `registers` from the inputs' shapes, and checks them, and that no donated input overlaps
   another. */
int tsm_bind(const tsm_program *program, const int64_t *const *shapes, void *const *inputs,
             int64_t *registers);

typedef struct {
    double seconds;
    int64_t runs;
} tsm_timing;

/* Runs every launch on contiguous tensors. Any number of threads may do so at once, each with its
   own workspace. `timings`, unless null, has one for each launch, to which its runs are added. An
   output with a donation is left in its input, and its own pointer is not used. A program with an
   output whose size the run gives is refused. */
int tsm_run(const tsm_program *program, const int64_t *registers, void *const *inputs,
            void *const *outputs, void *workspace, tsm_timing *timings);

/* As tsm_run. Between tasks and in long loops, some twenty times a second, it calls `stop` on the
   calling thread, and ends with TSM_STOPPED if that gives anything but 0. */
int tsm_run_until(const tsm_program *program, const int64_t *registers, void *const *inputs,
                  void *const *outputs, void *workspace, tsm_timing *timings, int (*stop)(void *),
                  void *context);

/* As tsm_run_until, for any program. It writes to `registers`, which afterwards give the shape of each
   output, and the address of one that has a `block`. The caller gives that to tsm_release. */
int tsm_execute(const tsm_program *program, int64_t *registers, void *const *inputs,
                void *const *outputs, void *workspace, tsm_timing *timings, int (*stop)(void *),
                void *context);

/* It changes with the layout of any structure that an image leads to. */
#define TSM_IMAGE_VERSION 2

/* What `tensmith emit --format obj` defines. A host needs only the functions from here on. */
typedef struct {
    int64_t version;
    const tsm_program *program;
    tsm_register threads;        /* its initial value is the number of threads */
    const char *const *features; /* that the CPU must have, up to a null */
    const char *const *faults;   /* what each positive status means */
    /* The same with the call's numbers. The byte 1 or 2, a register in decimal and a semicolon
       stand for that register as a signed or an unsigned number. */
    const char *const *details;
} tsm_image;

/* A row-major tensor, aligned to its element. */
typedef struct {
    void *data;
    int64_t shape[TSM_MAX_RANK];
} tsm_array;

typedef struct tsm_session tsm_session;

/* With 0 `threads`, it takes all that the process has. */
int tsm_open(const tsm_image *image, int threads, tsm_session **session);
void tsm_close(tsm_session *session);

/* Any number of threads may call a session at once. An output whose `data` is null gets its shape,
   and memory that the caller gives to tsm_release. Any other must have the right shape already, and
   overlap nothing; it is refused where only the run gives that shape. An output with a donation
   becomes its input. */
int tsm_call(const tsm_session *session, const tsm_array *inputs, tsm_array *outputs);

/* As tsm_call. It also writes the status in words to `message`, as snprintf would. For a bad index
   those have its value, its bound and the steps of the loops around it. */
int tsm_call_explained(const tsm_session *session, const tsm_array *inputs, tsm_array *outputs,
                       char *message, size_t size);

/* A status in words, without the numbers of any one call. */
const char *tsm_explain(const tsm_image *image, int status);

/* The processors that this process may use: its affinity, capped by its cgroup's CPU quota. */
int tsm_available_threads(void);

/* Memory aligned to TSM_ALIGNMENT, or null, also for more than the process could ever hold. Large
   blocks use huge pages, and a few released ones are kept for reuse, since faulting in fresh pages
   costs more than most kernels. */
void *tsm_allocate(size_t bytes);
void tsm_release(void *memory);

#ifdef __cplusplus
}
#endif
#endif
