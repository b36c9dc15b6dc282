// What each language's header builds on.
//
// Kernels are compiled with -fsanitize=thread, which calls a hook before every access to memory,
// and are linked without the sanitizer's library. The hooks are here.
#pragma once

#include "scheduler.h"

#define SHIM_UNCHECKED __attribute__((no_sanitize("thread")))
#define SHIM_HOOK extern "C" SHIM_UNCHECKED __attribute__((visibility("hidden"))) void

namespace shim {

static Scheduler *scheduler;

SHIM_UNCHECKED static void attach(Scheduler *to) { scheduler = to; }
SHIM_UNCHECKED static unsigned thread_index() { return scheduler->thread; }
SHIM_UNCHECKED static unsigned block_index() { return scheduler->block; }
SHIM_UNCHECKED static Address argument(const Address *all, int at) { return all[at]; }

SHIM_UNCHECKED static void barrier(bool orders_shared_memory) {
    scheduler->barrier(orders_shared_memory);
}

SHIM_UNCHECKED static unsigned shuffle(unsigned word, unsigned source_lane) {
    return scheduler->shuffle(word, source_lane);
}

SHIM_UNCHECKED static void multiply(Unit unit, Format of, const void *a, const void *b, void *c) {
    scheduler->multiply({unit, of, a, b, (float *)c});
}

enum class Join { add, max, min };

// Only one thread runs at a time.
template <class T, class Given> SHIM_UNCHECKED static T atomic(Join join, T *cell, Given given) {
    scheduler->access_atomically((Address)cell, sizeof(T));
    T old = *cell, x = given;
    *cell = join == Join::add ? old + x : (x > old) == (join == Join::max) ? x : old;
    return old;
}

// It stands for the declaration of an array in shared memory. `number` tells those of a file apart.
template <class Array> SHIM_UNCHECKED static Array &shared(const char *name, int number) {
    return *(Array *)scheduler->share(name, number, sizeof(Array));
}

}  // namespace shim

// A thread's own stack needs no check.
#define SHIM_ACCESS(at, bytes, alignment, writes)                                 \
    if ((shim::Address)at - shim::scheduler->stack >= shim::scheduler->stack_bytes) \
    shim::scheduler->access((shim::Address)at, bytes, alignment, writes)
#define SHIM_HOOKS(bytes)                                                          \
    SHIM_HOOK __tsan_read##bytes(void *at) { SHIM_ACCESS(at, bytes, bytes, false); } \
    SHIM_HOOK __tsan_write##bytes(void *at) { SHIM_ACCESS(at, bytes, bytes, true); } \
    SHIM_HOOK __tsan_unaligned_read##bytes(void *at) { SHIM_ACCESS(at, bytes, 1, false); } \
    SHIM_HOOK __tsan_unaligned_write##bytes(void *at) { SHIM_ACCESS(at, bytes, 1, true); }

SHIM_HOOKS(1) SHIM_HOOKS(2) SHIM_HOOKS(4) SHIM_HOOKS(8) SHIM_HOOKS(16)

// A struct is copied by a pair of these under GCC, and by the next under Clang.
SHIM_HOOK __tsan_read_range(void *at, long bytes) { SHIM_ACCESS(at, bytes, 1, false); }
SHIM_HOOK __tsan_write_range(void *at, long bytes) { SHIM_ACCESS(at, bytes, 1, true); }

SHIM_HOOK __tsan_memcpy(void *target, void *source, long bytes) {
    __tsan_read_range(source, bytes);
    __tsan_write_range(target, bytes);
    for (long at = 0; at < bytes; at++) ((char *)target)[at] = ((char *)source)[at];
}

SHIM_HOOK __tsan_memset(void *target, int value, long bytes) {
    __tsan_write_range(target, bytes);
    for (long at = 0; at < bytes; at++) ((char *)target)[at] = (char)value;
}

SHIM_HOOK __tsan_init() {}
SHIM_HOOK __tsan_func_entry(void *) {}
SHIM_HOOK __tsan_func_exit(void *) {}
