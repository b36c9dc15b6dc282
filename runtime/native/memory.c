/* Memory for results, constants and workspaces. A block's header sits just before it. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "internal.h"

#define HUGE_PAGE ((size_t)2 << 20)
#define PAGE ((size_t)4096)
#define MAPPED_FROM ((size_t)128 << 10) /* where malloc would start to return pages to the system */
#define HOT_SPARES 8                    /* the newest, which a new mapping does not displace */
#define SPARE_BYTES ((size_t)256 << 20) /* or as much as is in use, if that is more */
#define SURELY_HELD ((int64_t)64 << 20) /* less is not worth reading the limit for */

typedef struct header {
    void *mapping; /* null for a block from malloc */
    size_t mapped_bytes, bytes;
    struct header *older; /* of a spare */
    int was_workspace;
} header;

static pthread_once_t once = PTHREAD_ONCE_INIT;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
/* Freed blocks, newest first. A fresh page costs several times as much as filling it, and a
   decoder's step frees and asks for two blocks for each layer. */
static header *spares;
static size_t spare_bytes, used_bytes;

static void lock_spares(void) { pthread_mutex_lock(&lock); }
static void unlock_spares(void) { pthread_mutex_unlock(&lock); }
static void watch_forks(void) { pthread_atfork(lock_spares, unlock_spares, unlock_spares); }

static size_t round_up(size_t bytes, size_t multiple) {
    return (bytes + multiple - 1) / multiple * multiple;
}

/* One of eight sizes in each octave, so that a tensor that grows a little fits its old block. */
static size_t with_headroom(size_t bytes) {
    size_t step = PAGE;
    while (step <= bytes / 16) step *= 2;
    return round_up(bytes, step);
}

/* Takes the spares off the list that follow the first `count`, as far as they exceed `room`. Gives
   them as a list. The caller holds the lock. */
static header *surplus(int count, size_t room) {
    header *dropped = NULL;
    size_t kept = 0;
    for (header **link = &spares, *block; (block = *link); count--) {
        if (count > 0 || kept + block->bytes <= room) {
            kept += block->bytes;
            link = &block->older;
        } else {
            *link = block->older;
            block->older = dropped;
            dropped = block;
        }
    }
    spare_bytes = kept;
    return dropped;
}

static void unmap_all(header *list) {
    for (header *block; (block = list); munmap(block->mapping, block->mapped_bytes))
        list = block->older;
}

/* A workspace is given back when its call ends, so programs that take turns share the largest. */
static int fits(const header *block, size_t bytes, int is_workspace) {
    if (block->bytes < bytes) return 0;
    return (is_workspace && block->was_workspace) || block->bytes - bytes <= bytes / 4;
}

/* Moves the spare workspaces to the list `dropped`. The caller holds the lock. */
static header *outgrown(header *dropped) {
    for (header **link = &spares, *block; (block = *link);) {
        if (block->was_workspace) {
            spare_bytes -= block->bytes;
            *link = block->older;
            block->older = dropped;
            dropped = block;
        } else {
            link = &block->older;
        }
    }
    return dropped;
}

/* If none fits, old ones make way for the block to be mapped, so that they do not raise the peak. */
static header *take_spare(size_t bytes, int is_workspace) {
    pthread_once(&once, watch_forks);
    lock_spares();
    header **link = &spares, *found, *dropped = NULL;
    while ((found = *link) && !fits(found, bytes, is_workspace)) link = &found->older;
    if (found) {
        *link = found->older;
        spare_bytes -= found->bytes;
        used_bytes += found->bytes;
    } else {
        dropped = surplus(HOT_SPARES, spare_bytes > bytes ? spare_bytes - bytes : 0);
        if (is_workspace) dropped = outgrown(dropped);
    }
    unlock_spares();
    unmap_all(dropped);
    return found;
}

static header *map_block(size_t bytes, size_t capacity) {
    const size_t alignment = bytes >= HUGE_PAGE ? HUGE_PAGE : PAGE;
    const size_t mapped_bytes = round_up(capacity, PAGE) + alignment - PAGE;
    void *mapping = mmap(NULL, mapped_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (mapping == MAP_FAILED) return NULL;
    header *block = (header *)round_up((size_t)mapping, alignment);
#ifdef MADV_HUGEPAGE
    if (alignment == HUGE_PAGE) madvise(block, round_up(bytes, PAGE), MADV_HUGEPAGE);
#endif
    *block = (header){mapping, mapped_bytes, capacity, NULL, 0};
    lock_spares();
    used_bytes += capacity;
    unlock_spares();
    return block;
}

/* A block above SPARE_BYTES, such as a large program's weights, goes back to the system at once. */
static void keep_spare(header *block) {
    const int is_kept = block->bytes <= SPARE_BYTES;
    lock_spares();
    used_bytes -= block->bytes;
    if (is_kept) {
        block->older = spares;
        spares = block;
        spare_bytes += block->bytes;
    }
    const size_t room = used_bytes > SPARE_BYTES ? used_bytes : SPARE_BYTES;
    header *dropped = spare_bytes > room ? surplus(0, room) : NULL;
    unlock_spares();
    if (!is_kept) munmap(block->mapping, block->mapped_bytes);
    unmap_all(dropped);
}

static void drop_spares(void) {
    lock_spares();
    header *dropped = surplus(0, 0);
    unlock_spares();
    unmap_all(dropped);
}

/* A limit can be raised while the process runs, so it is read again before any refusal. */
int tsm_can_hold(int64_t bytes) {
    static _Atomic int64_t limit = SURELY_HELD;
    return bytes <= limit || bytes <= (limit = tsm_memory_limit());
}

static void *allocate(size_t bytes, int is_workspace) {
    if (bytes > SIZE_MAX / 2 || !tsm_can_hold((int64_t)bytes)) return NULL;
    bytes = round_up(bytes, TSM_ALIGNMENT) + TSM_ALIGNMENT;
    header *block;
    if (bytes < MAPPED_FROM) {
        if ((block = aligned_alloc(TSM_ALIGNMENT, bytes))) *block = (header){NULL, 0, bytes, NULL, 0};
    } else if (!(block = take_spare(bytes, is_workspace)) &&
               !(block = map_block(bytes, with_headroom(bytes)))) {
        drop_spares();
        block = map_block(bytes, bytes);
    }
    if (!block) return NULL;
    block->was_workspace = is_workspace;
    return (char *)block + TSM_ALIGNMENT;
}

void *tsm_allocate(size_t bytes) { return allocate(bytes, 0); }
void *tsm_allocate_workspace(size_t bytes) { return allocate(bytes, 1); }

void tsm_release(void *memory) {
    if (!memory) return;
    header *block = (header *)((char *)memory - TSM_ALIGNMENT);
    if (block->mapping) keep_spare(block);
    else free(block);
}
