// A thread of a block is a fiber: a stack of its own, which runs until it has to wait for others.
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "scheduler.h"

namespace shim {

constexpr unsigned MOST_THREADS = 1024;
// Unoptimized code has a slot for every value. Only the pages that it touches take memory.
constexpr Address STACK_BYTES = 2 << 20, GUARD_BYTES = 64 << 10;

enum class State { fresh, ready, at_barrier, at_shuffle, at_product, ended };

struct Fiber {
    jmp_buf start, place;
    char *stack;
    void *first_frame;
    State state;
    Address site;  // where it waits
    unsigned word, source_lane, received;
    Fragments fragments;
};

// Python has the same fields.
struct Fault {
    const char *kind;
    char message[256];
    unsigned block, thread;
};

static Scheduler scheduler;
static Fiber fibers[MOST_THREADS];
static jmp_buf resumer, launcher;
static Fault *fault;
static void (*thread_body)();

// Ends the launch, from any stack. It blames the thread that ran last.
[[noreturn]] static void fail(const char *kind, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(fault->message, sizeof fault->message, format, arguments);
    va_end(arguments);
    fault->kind = kind, fault->block = scheduler.block, fault->thread = scheduler.thread;
    _longjmp(launcher, 1);
}

static Fiber &running() { return fibers[scheduler.thread]; }

static void fiber_main() {
    running().first_frame = __builtin_frame_address(0);
    if (_setjmp(running().start)) {
        thread_body();
        running().state = State::ended;
    }
    _longjmp(resumer, 1);
}

// A context only gets a fiber onto its stack. To switch by one would cost a system call.
static void create_running_fiber() {
    int flags = MAP_PRIVATE | MAP_ANON | MAP_NORESERVE;
    void *stack = mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0);
    if (stack == MAP_FAILED) fail("resources", "there is no memory for a thread's stack");
    mprotect(stack, GUARD_BYTES, PROT_NONE);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = running().stack = (char *)stack;
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, fiber_main, 0);
    if (!_setjmp(resumer)) setcontext(&context);
}

static void resume(unsigned thread) {
    scheduler.thread = thread;
    if (!running().stack) create_running_fiber();
    scheduler.stack = (Address)running().stack, scheduler.stack_bytes = STACK_BYTES;
    if (_setjmp(resumer)) return;
    _longjmp(running().state == State::fresh ? running().start : running().place, 1);
}

// A place in a kernel is told by all the return addresses that lead to it.
static void wait(State state) {
    Fiber &self = running();
    self.state = state, self.site = 0;
    for (void **at = (void **)__builtin_frame_address(0); at != self.first_frame; at = (void **)*at)
        self.site = 31 * self.site + (Address)at[1];
    if (!_setjmp(self.place)) _longjmp(resumer, 1);
}

}  // namespace shim
