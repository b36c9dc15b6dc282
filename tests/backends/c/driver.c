/* Calls any emitted program once, with tensors from standard input, each in a block of its exact
   size. `Process` in compilers.py says what is read and written. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "program.h"

typedef struct {
    void *data;
    int64_t shape[1];
} member;

static void *take(void *into, int64_t bytes) {
    if (fread(into, 1, (size_t)bytes, stdin) != (size_t)bytes) abort();
    return into;
}

static int64_t number(void) {
    int64_t x;
    return *(int64_t *)take(&x, sizeof x);
}

/* The next member of the inputs or outputs. */
static char *next(void *tensors, size_t *end, int64_t rank) {
    const size_t start = rank ? (*end + _Alignof(member) - 1) & -_Alignof(member) : *end;
    *end = start + (rank ? offsetof(member, shape) + 8 * (size_t)rank : sizeof(void *));
    return (char *)tensors + start;
}

int main(int count, char **arguments) {
    static program_inputs inputs; /* static, so that what they point to is no leak */
    static program_outputs outputs;
    size_t end = 0;
    for (int64_t left = number(); left; left--) {
        const int64_t rank = number(), bytes = number();
        char *place = next(&inputs, &end, rank);
        if (rank) take(place + offsetof(member, shape), 8 * rank);
        void *data = take(malloc((size_t)bytes), bytes);
        memcpy(place, &data, sizeof data);
    }
    program_error error;
    program_session *session = program_open(arguments[count - 1], 3, &error);
    if (session) program_run(session, &inputs, &outputs, &error);
    program_close(session);
    if (error.status) return fputs(error.message, stdout), 3;
    end = 0;
    for (int64_t left = number(); left; left--) {
        int64_t rank = number(), bytes = number(), length;
        char *place = next(&outputs, &end, rank), *data;
        for (int64_t axis = 0; axis < rank; axis++) {
            fwrite(memcpy(&length, place + offsetof(member, shape) + 8 * axis, 8), 8, 1, stdout);
            bytes *= length;
        }
        memcpy(&data, place, sizeof data);
        fwrite(data, 1, (size_t)bytes, stdout);
    }
    return 0;
}
