// Checks every access outside a thread's stack: its bounds, its alignment, and in shared memory
// whether it races.
#pragma once

#include <dlfcn.h>
#include <string.h>

#include "fibers.h"

namespace shim {

// Python has the same fields.
struct Region {
    const char *name;
    Address start, bytes;
};

// The latest accesses to one byte. An epoch is the time between two barriers of one block.
struct History {
    unsigned long long written, read;
    unsigned short writer, reader, other_reader;
};

// Shared arrays lie a gap apart, so that an overrun reaches no other.
constexpr Address ARENA_BYTES = 1 << 20, GAP_BYTES = 4096;
constexpr int MOST_ARRAYS = 200, MOST_WIDTH = 64;

alignas(256) static unsigned char arena[ARENA_BYTES];
static History histories[ARENA_BYTES];
static unsigned long long epoch;

struct Memory {
    const Region *buffers;
    int buffer_count, last_buffer;
    void *library;  // the base address of the kernel's own, which has its tables
    Address table_page;
    Region arrays[MOST_ARRAYS];
    int numbers[MOST_ARRAYS], array_count;
    Address arena_used, shared_bytes, most_shared_bytes;
    // A store over another thread's is a race only if it changes the value. A hook runs before the
    // store, so that is seen later.
    Address doubted, doubted_bytes;
    unsigned char before[MOST_WIDTH];
};

static Memory memory;

static bool holds(const Region &region, Address at, Address bytes) {
    return at - region.start < region.bytes && at - region.start + bytes <= region.bytes;
}

static const Region *nearest(Address at, const Region *regions, int count) {
    auto gap = [=](const Region &x) {
        return at < x.start ? x.start - at : holds(x, at, 1) ? 0 : at - x.start - x.bytes;
    };
    const Region *found = count ? regions : nullptr;
    for (int other = 1; other < count; other++)
        if (gap(regions[other]) < gap(*found)) found = regions + other;
    return found;
}

[[noreturn]] static void refuse(const char *kind, Address at, Address bytes, bool writes) {
    bool is_shared = at - (Address)arena < ARENA_BYTES;
    const Region *near = is_shared ? nearest(at, memory.arrays, memory.array_count)
                                   : nearest(at, memory.buffers, memory.buffer_count);
    const char *verb = writes ? "write" : "read";
    if (!near) fail(kind, "a %s of %lu bytes at %#lx", verb, bytes, at);
    fail(kind, "a %s of %lu bytes at offset %ld of %s, which has %lu", verb, bytes,
         (long)(at - near->start), near->name, near->bytes);
}

[[noreturn]] static void race(Address at, const char *does, unsigned other, const char *did) {
    const Region &array = *nearest(at, memory.arrays, memory.array_count);
    fail("race", "it %s byte %lu of %s, which thread %u %s with no barrier between", does,
         at - array.start, array.name, other, did);
}

static unsigned doubted_writer;

static void settle_doubts() {
    Address bytes = memory.doubted_bytes;
    memory.doubted_bytes = 0;
    if (bytes && memcmp((void *)memory.doubted, memory.before, bytes))
        race(memory.doubted, "changes", doubted_writer, "wrote");
}

static void note_read(Address at) {
    History &past = histories[at - (Address)arena];
    unsigned short self = scheduler.thread;
    if (past.written == epoch && past.writer != self) race(at, "reads", past.writer, "wrote");
    if (past.read != epoch) past.read = epoch, past.reader = past.other_reader = self;
    if (past.reader != self) past.other_reader = self;
}

// All atomics count as the writes of one further thread, so they race with every other access.
static bool is_atomic;

// Whether another thread has written the byte too.
static bool note_write(Address at) {
    History &past = histories[at - (Address)arena];
    unsigned short self = is_atomic ? MOST_THREADS : scheduler.thread;
    unsigned short reader = past.reader != self ? past.reader : past.other_reader;
    if (past.read == epoch && reader != self) race(at, "writes", reader, "read");
    bool is_second = past.written == epoch && past.writer != self;
    if (is_second) doubted_writer = past.writer;
    past.written = epoch, past.writer = self;
    return is_second;
}

static void access_shared(Address at, Address bytes, bool writes) {
    int array = 0;
    while (array < memory.array_count && !holds(memory.arrays[array], at, bytes)) array++;
    if (array == memory.array_count) refuse("out-of-bounds", at, bytes, writes);
    if (!writes) {
        for (Address byte = at; byte < at + bytes; byte++) note_read(byte);
        return;
    }
    settle_doubts();
    bool is_second = false;
    for (Address byte = at; byte < at + bytes; byte++) is_second |= note_write(byte);
    if (is_second) {
        memory.doubted = at, memory.doubted_bytes = bytes < MOST_WIDTH ? bytes : MOST_WIDTH;
        memcpy(memory.before, (void *)at, memory.doubted_bytes);
    }
}

static bool is_in_buffer(Address at, Address bytes) {
    for (int tried = 0; tried < memory.buffer_count; tried++) {
        if (holds(memory.buffers[memory.last_buffer], at, bytes)) return true;
        if (++memory.last_buffer == memory.buffer_count) memory.last_buffer = 0;
    }
    return false;
}

static void *library_at(Address at) {
    Dl_info found;
    return dladdr((void *)at, &found) ? found.dli_fbase : nullptr;
}

static bool is_in_table(Address at) {
    if (at / 4096 + 1 != memory.table_page && library_at(at) != memory.library) return false;
    memory.table_page = at / 4096 + 1;
    return true;
}

static void access(Address at, Address bytes, Address alignment, bool writes) {
    if (at & (alignment - 1)) refuse("misaligned", at, bytes, writes);
    if (at - (Address)arena < ARENA_BYTES) return access_shared(at, bytes, writes);
    if (!is_in_buffer(at, bytes) && (writes || !is_in_table(at)))
        refuse("out-of-bounds", at, bytes, writes);
}

static void access_atomically(Address at, Address bytes) {
    is_atomic = true;
    access(at, bytes, bytes, true);
    is_atomic = false;
}

// Each block finds its arrays with all bits set, which is a NaN in every float type.
static void *share(const char *name, int number, Address bytes) {
    for (int array = 0; array < memory.array_count; array++)
        if (memory.numbers[array] == number) return (void *)memory.arrays[array].start;
    if ((memory.shared_bytes += bytes) > memory.most_shared_bytes)
        fail("resources", "it needs %lu bytes of shared memory, and a block has %lu",
             memory.shared_bytes, memory.most_shared_bytes);
    if (memory.array_count == MOST_ARRAYS) fail("resources", "it has too many shared arrays");
    // An array is aligned to 16 bytes and to no more.
    unsigned char *start = arena + memory.arena_used + GAP_BYTES + 16;
    memory.arena_used += GAP_BYTES + (bytes + 255) / 256 * 256;
    memory.numbers[memory.array_count] = number;
    memory.arrays[memory.array_count++] = {name, (Address)start, bytes};
    return memset(start, 0xFF, bytes);
}

static void start_block() {
    memory.array_count = 0, memory.arena_used = memory.shared_bytes = 0;
    is_atomic = false;  // after a fault
    epoch++;
}

}  // namespace shim
