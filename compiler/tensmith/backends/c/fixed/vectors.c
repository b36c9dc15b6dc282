/* A vector that fits in a register is GNU C's, or else a struct with an array. Any other is a
   struct of two parts. A mask has an i32 for each lane, with all bits or none. */
#if TENSMITH_VECTORS
#define VECTOR_OF(element, lanes) element __attribute__((vector_size(sizeof(element) * lanes)))
#define LANE(vector, at) (vector)[at]
#define PREFETCH(place, is_written, locality) __builtin_prefetch(place, is_written, locality)
#if defined(__SSE4_1__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif
#else
#define VECTOR_OF(element, lanes) struct { element lane[lanes]; }
#define LANE(vector, at) (vector).lane[at]
#define PREFETCH(place, is_written, locality) (void)0
#endif

#if defined(__AVX512F__) && defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__AVX512VL__)
#define HAS_AVX512 1
#endif

#if !TENSMITH_VECTORS || defined(HAS_AVX512)
#define REGISTER_BYTES 64
#elif defined(__AVX2__)
#define REGISTER_BYTES 32
#else
#define REGISTER_BYTES 16
#endif

/* Where each FMA is a call of libm, a register tile that is inlined is slow to compile for nothing. */
#if defined(__x86_64__) && !defined(__FMA__) && TARGET_REGISTER_BYTES > 16
#define INLINE static MAYBE_UNUSED OUT_OF_LINE
#elif TENSMITH_VECTORS
#define INLINE static inline MAYBE_UNUSED __attribute__((always_inline))
#else
#define INLINE static inline MAYBE_UNUSED
#endif

/* As &buffer[at], for a place that may lie outside the buffer. */
#define PLACE(buffer, at) ((void *)((uintptr_t)(buffer) + (uintptr_t)(at) * sizeof *(buffer)))

/* What these warn of is no mistake in generated code. */
#ifdef __GNUC__
#pragma GCC diagnostic ignored "-Wmissing-braces"
#pragma GCC diagnostic ignored "-Wpsabi"
#pragma GCC diagnostic ignored "-Wtautological-compare"
#pragma GCC diagnostic ignored "-Wtype-limits"
#pragma GCC diagnostic ignored "-Wunused-but-set-variable"
#pragma GCC diagnostic ignored "-Wunused-parameter"
#pragma GCC diagnostic ignored "-Wunused-variable"
#endif
