/* Which extensions of the instruction set this process may use, by LLVM's names. Code is generated
   with no others, so a feature is added here before any target can have it. */
#include <string.h>

#include "internal.h"

#if defined(__x86_64__)
#include <cpuid.h>

enum { EAX, EBX, ECX, EDX };
/* The registers that the system has to save when it switches threads, as bits of XCR0. */
enum { YMM = 0x06, ZMM = 0xE6 };

typedef struct {
    const char *name;
    unsigned leaf, subleaf, word, bit, saved;
} feature;

static const feature features[] = {
    {"sse3", 1, 0, ECX, 0, 0},
    {"ssse3", 1, 0, ECX, 9, 0},
    {"fma", 1, 0, ECX, 12, YMM},
    {"sse4.1", 1, 0, ECX, 19, 0},
    {"sse4.2", 1, 0, ECX, 20, 0},
    {"movbe", 1, 0, ECX, 22, 0},
    {"popcnt", 1, 0, ECX, 23, 0},
    {"avx", 1, 0, ECX, 28, YMM},
    {"f16c", 1, 0, ECX, 29, YMM},
    {"bmi", 7, 0, EBX, 3, 0},
    {"avx2", 7, 0, EBX, 5, YMM},
    {"bmi2", 7, 0, EBX, 8, 0},
    {"avx512f", 7, 0, EBX, 16, ZMM},
    {"avx512dq", 7, 0, EBX, 17, ZMM},
    {"avx512ifma", 7, 0, EBX, 21, ZMM},
    {"avx512cd", 7, 0, EBX, 28, ZMM},
    {"avx512bw", 7, 0, EBX, 30, ZMM},
    {"avx512vl", 7, 0, EBX, 31, ZMM},
    {"avx512vbmi", 7, 0, ECX, 1, ZMM},
    {"avx512vbmi2", 7, 0, ECX, 6, ZMM},
    {"gfni", 7, 0, ECX, 8, 0},
    {"avx512vnni", 7, 0, ECX, 11, ZMM},
    {"avx512bitalg", 7, 0, ECX, 12, ZMM},
    {"avx512vpopcntdq", 7, 0, ECX, 14, ZMM},
    {"avx512fp16", 7, 0, EDX, 23, ZMM},
    {"avxvnni", 7, 1, EAX, 4, YMM},
    {"avx512bf16", 7, 1, EAX, 5, ZMM},
    {"lzcnt", 0x80000001, 0, ECX, 5, 0},
    {"sse4a", 0x80000001, 0, ECX, 6, 0},
    {"prfchw", 0x80000001, 0, ECX, 8, 0},
};

static unsigned cpuid(unsigned leaf, unsigned subleaf, unsigned word) {
    unsigned words[4] = {0};
    __get_cpuid_count(leaf, subleaf, &words[EAX], &words[EBX], &words[ECX], &words[EDX]);
    return words[word];
}

static unsigned saved_registers(void) {
    unsigned saved = 0;
    if (cpuid(1, 0, ECX) & bit_OSXSAVE) __asm__("xgetbv" : "=a"(saved) : "c"(0) : "edx");
#ifdef __APPLE__
    if ((saved & YMM) == YMM) saved |= ZMM; /* it starts to save them at their first use */
#endif
    return saved;
}

static int has(const feature *f) {
    if (f->subleaf && cpuid(f->leaf, 0, EAX) < f->subleaf) return 0;
    if (f->saved && (saved_registers() & f->saved) != f->saved) return 0;
    return cpuid(f->leaf, f->subleaf, f->word) >> f->bit & 1;
}

#else
#if defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

/* On AArch64 only the system can tell. The bits are Linux's, which older headers lack names for. */
typedef struct {
    const char *name, *sysctl;
    unsigned hwcap, bit;
} feature;

static const feature features[] = {
    {"fullfp16", "hw.optional.arm.FEAT_FP16", 1, 10},
    {"dotprod", "hw.optional.arm.FEAT_DotProd", 1, 20},
    {"sve", "hw.optional.arm.FEAT_SVE", 1, 22},
    {"sve2", "hw.optional.arm.FEAT_SVE2", 2, 1},
    {"i8mm", "hw.optional.arm.FEAT_I8MM", 2, 13},
    {"bf16", "hw.optional.arm.FEAT_BF16", 2, 14},
};

static int has(const feature *f) {
#if defined(__APPLE__)
    int value = 0;
    size_t bytes = sizeof value;
    return sysctlbyname(f->sysctl, &value, &bytes, NULL, 0) == 0 && value;
#elif defined(__linux__)
    return getauxval(f->hwcap == 1 ? AT_HWCAP : AT_HWCAP2) >> f->bit & 1;
#else
    (void)f;
    return 0;
#endif
}
#endif

#define FEATURES (sizeof features / sizeof *features)

const char *tsm_feature_name(size_t index) { return index < FEATURES ? features[index].name : NULL; }

int tsm_lacks_feature(const char *name) {
    for (size_t i = 0; i < FEATURES; i++)
        if (!strcmp(name, features[i].name)) return !has(&features[i]);
    return 0;
}
