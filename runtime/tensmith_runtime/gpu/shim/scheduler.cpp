// Runs blocks one after another. In each, a subgroup runs until all its threads wait at a barrier
// or have ended, and then the next. One launch runs at a time.

#define _XOPEN_SOURCE 700
#define _DARWIN_C_SOURCE
#undef _FORTIFY_SOURCE  // it takes a jump to another stack for an attack

#include "fibers.h"
#include "matrices.h"
#include "memory.h"

namespace shim {

// Python has the same fields.
struct Launch {
    Entry entry;
    const Address *arguments;
    const Region *buffers;
    unsigned buffer_count, first_block, blocks, threads, subgroup, shared_bytes, flushes;
};

static Launch launch;
static bool is_shared_memory_ordered;

static void wait_for_others(State state) {
    settle_doubts();
    wait(state);
}

static void barrier(bool orders_shared_memory) {
    is_shared_memory_ordered = orders_shared_memory;
    wait_for_others(State::at_barrier);
}

static unsigned shuffle(unsigned word, unsigned source_lane) {
    running().word = word, running().source_lane = source_lane;
    wait_for_others(State::at_shuffle);
    return running().received;
}

static void multiply(Fragments fragments) {
    running().fragments = fragments;
    wait_for_others(State::at_product);
}

static void set_all(Fiber *first, unsigned count, State state) {
    for (unsigned at = 0; at < count; at++) first[at].state = state;
}

static bool are_together(const Fiber &a, const Fiber &b) {
    return a.state == b.state && a.site == b.site;
}

// A lane needs only its source at a shuffle, so the rest of the subgroup may be elsewhere.
static bool complete_shuffles(Fiber *lanes, unsigned count) {
    unsigned long long served = 0;
    for (unsigned lane = 0; lane < count; lane++) {
        Fiber &self = lanes[lane];
        if (self.state != State::at_shuffle || self.source_lane >= count) continue;
        if (!are_together(self, lanes[self.source_lane])) continue;
        self.received = lanes[self.source_lane].word;
        served |= 1ull << lane;
    }
    for (unsigned lane = 0; lane < count; lane++)
        if (served >> lane & 1) lanes[lane].state = State::ready;
    return served;
}

static bool complete_product(Fiber *lanes, unsigned count) {
    if (lanes->state != State::at_product || count < launch.subgroup) return false;
    for (unsigned lane = 1; lane < count; lane++)
        if (!are_together(*lanes, lanes[lane])) return false;
    multiply_across(lanes);
    set_all(lanes, count, State::ready);
    return true;
}

static void run_subgroup(unsigned first, unsigned count) {
    Fiber *lanes = fibers + first;
    do {
        for (unsigned lane = 0; lane < count; lane++)
            if (lanes[lane].state <= State::ready) resume(first + lane);
    } while (complete_shuffles(lanes, count) || complete_product(lanes, count));
    for (scheduler.thread = first; scheduler.thread < first + count; scheduler.thread++) {
        if (running().state == State::at_shuffle)
            fail("divergence", "lane %u does not reach its shuffle", running().source_lane);
        if (running().state == State::at_product)
            fail("divergence", "not all of the subgroup reaches its matrix instruction");
    }
}

// Whether the threads go on. They do unless all have ended.
static bool complete_barrier() {
    unsigned waiting = 0;
    while (waiting < launch.threads && fibers[waiting].state == State::ended) waiting++;
    if (waiting == launch.threads) return false;
    for (scheduler.thread = 0; scheduler.thread < launch.threads; scheduler.thread++)
        if (!are_together(running(), fibers[waiting]))
            fail("divergence", "it does not reach the barrier at which thread %u waits", waiting);
    set_all(fibers, launch.threads, State::ready);
    epoch += is_shared_memory_ordered;
    return true;
}

static void run_block() {
    start_block();
    set_all(fibers, launch.threads, State::fresh);
    do {
        for (unsigned first = 0; first < launch.threads; first += launch.subgroup) {
            unsigned left = launch.threads - first;
            run_subgroup(first, left < launch.subgroup ? left : launch.subgroup);
        }
    } while (complete_barrier());
}

// The processor's modes of floating point: to round to nearest, and to flush subnormals or not.
#if defined(__x86_64__)
constexpr Address KEEPING = 0x1F80, FLUSHING = 0x9FC0;
static Address modes() { return __builtin_ia32_stmxcsr(); }
static void set_modes(Address bits) { __builtin_ia32_ldmxcsr(bits); }
#elif defined(__aarch64__)
constexpr Address KEEPING = 0, FLUSHING = 1 << 24;
static Address modes() {
    Address bits;
    asm volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
}
static void set_modes(Address bits) { asm volatile("msr fpcr, %0" : : "r"(bits)); }
#else
#error "the shim runs on x86-64 and AArch64"
#endif

extern "C" void shim_run(const Launch *given, Fault *found) {
    launch = *given, fault = found;
    scheduler = {0, 0, 0, 0, access, access_atomically, share, barrier, shuffle, multiply};
    memory = {launch.buffers, (int)launch.buffer_count, 0, library_at((Address)launch.entry)};
    memory.most_shared_bytes = launch.shared_bytes;
    thread_body = [] {
        launch.entry(&scheduler, launch.arguments);
        settle_doubts();
    };
    const volatile Address callers_modes = modes();
    set_modes(launch.flushes ? FLUSHING : KEEPING);
    if (!_setjmp(launcher))
        for (unsigned done = 0; done < launch.blocks; done++) {
            scheduler.block = launch.first_block + done;
            run_block();
        }
    set_modes(callers_modes);
}

}  // namespace shim
