// What a compiled kernel can ask of the scheduler. It reaches it through a table of functions, so
// the two are built and loaded apart.
#pragma once

namespace shim {

using Address = __UINTPTR_TYPE__;

enum class Unit { wmma11, wmma12, mfma, simdgroup };
enum class Format { f16, bf16, f32 };

// One lane's part of a matrix instruction. The sums are updated in place.
struct Fragments {
    Unit unit;
    Format format;
    const void *a, *b;
    float *sums;
};

struct Scheduler {
    unsigned thread, block;  // the one that is running
    Address stack, stack_bytes;
    void (*access)(Address, Address bytes, Address alignment, bool writes);
    void (*access_atomically)(Address, Address bytes);
    void *(*share)(const char *name, int number, Address bytes);
    void (*barrier)(bool orders_shared_memory);
    unsigned (*shuffle)(unsigned word, unsigned source_lane);
    void (*multiply)(Fragments);
};

using Entry = void (*)(Scheduler *, const Address *arguments);

}  // namespace shim
