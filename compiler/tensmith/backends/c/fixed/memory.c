/* Errors and memory. */

#if TENSMITH_THREADS && defined(__linux__)
#include <sys/mman.h>
#endif

enum { ALIGNMENT = 64, HUGE_PAGE = 2 << 20 };

/* Only the first failure counts. */
static void fail(program_error *error, program_status status, const char *format, ...) {
    if (error->status) return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    error->status = status;
}

typedef struct {
    char *data;
    int64_t bytes;
} block;

/* Makes a block hold so many bytes, and loses what it held. One that grows is likely to again. */
static char *reserve(program_error *error, block *block, int64_t bytes) {
    if (error->status || (block->data && bytes <= block->bytes)) return block->data;
    free(block->data);
    block->data = NULL;
    const int64_t most = PTRDIFF_MAX / 2, tries[] = {block->bytes + block->bytes / 2, bytes};
    for (int at = tries[0] <= bytes; at < 2 && !block->data; at++) {
        if (tries[at] < 0 || tries[at] > most) continue;
        block->bytes = tries[at] ? (tries[at] + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT : ALIGNMENT;
        block->data = aligned_alloc(ALIGNMENT, (size_t)block->bytes);
    }
#ifdef MADV_HUGEPAGE /* a product that streams its weights is otherwise bound by the TLB */
    const int64_t skipped = (int64_t)(-(uintptr_t)block->data % HUGE_PAGE);
    if (block->data && block->bytes >= skipped + HUGE_PAGE)
        madvise(block->data + skipped, (size_t)(block->bytes - skipped), MADV_HUGEPAGE);
#endif
    if (block->data) return block->data;
    block->bytes = 0;
    fail(error, PROGRAM_NO_MEMORY, "%lld bytes do not fit in memory", (long long)bytes);
    return NULL;
}
