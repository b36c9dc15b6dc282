#ifndef PROGRAM_TENSMITH_H
#define PROGRAM_TENSMITH_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Tensors are row-major, with no gaps. */

/* @tensors */

typedef enum {
    PROGRAM_SUCCESS,
    PROGRAM_BAD_SIZES,   /* a shape, or a size that the run found, breaks a condition */
    PROGRAM_BAD_INDEX,   /* an index is out of range */
    PROGRAM_BAD_POINTER, /* no session, no data, or a written tensor that overlaps another */
    PROGRAM_TOO_LARGE,   /* the sizes overflow 64 bits */
    PROGRAM_NO_MEMORY,
    PROGRAM_BAD_WEIGHTS, /* they are unreadable, damaged or for other code */
    PROGRAM_BAD_BUILD    /* a flag of the C compiler changed the arithmetic */
} program_status;

/* Each function that takes one of these says in it what happened. It may be null. */
typedef struct {
    program_status status;
    char message[512];
} program_error;

/* The weights, the threads and a workspace. */
typedef struct program_session program_session;

/* Reads and checks the weights file, whose path may be null if the program has no weights. A call
   runs on `threads` threads, its own among them, and 0 takes one for each processor. Gives null on
   failure. */
program_session *program_open(const char *path, int threads, program_error *error);

/* The same for that file's bytes, which have to outlast the session. They are copied unless they
   are aligned to 64. */
program_session *program_open_memory(const void *weights, size_t bytes, int threads,
                                     program_error *error);

/* Any number of threads may call this at once. An output whose `data` is null gets its shape, and
   memory that the caller gives to free(). Any other must have the right shape already. A failure
   leaves `outputs` as it was, but not the tensors that it points to, nor a donated input. */
program_status program_run(program_session *session, const program_inputs *inputs,
                           program_outputs *outputs, program_error *error);

/* No call may be running. It takes null too. */
void program_close(program_session *session);

#ifdef __cplusplus
}
#endif
#endif
