/* Define either of these as 0 to do without. With both, this file is ISO C11. */
#ifndef TENSMITH_VECTORS /* GNU C's vector types, and the machine's intrinsics */
#if defined(__clang__) || (defined(__GNUC__) && __GNUC__ >= 12)
#define TENSMITH_VECTORS 1
#else
#define TENSMITH_VECTORS 0
#endif
#endif
#ifndef TENSMITH_THREADS /* POSIX threads */
#if (defined(__unix__) || defined(__APPLE__)) && !defined(__STDC_NO_ATOMICS__)
#define TENSMITH_THREADS 1
#else
#define TENSMITH_THREADS 0
#endif
#endif

/* Each operation rounds once, as it is written. gcc ignores the standard's pragma. */
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("fp-contract=off")
#else
#pragma STDC FP_CONTRACT OFF
#endif

#include <fenv.h>
#include <float.h>
#include <math.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifndef __STDC_NO_ATOMICS__
#include <stdatomic.h>
#endif

#if defined(__FAST_MATH__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__) || \
    defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__) || defined(__NO_SIGNED_ZEROS__)
#error "this code needs IEEE 754 arithmetic: compile it without -ffast-math, -Ofast or their parts"
#endif
/* 16 and 32 widen only what is narrower than float. */
#if FLT_EVAL_METHOD != 0 && FLT_EVAL_METHOD != 16 && FLT_EVAL_METHOD != 32
#error "this code cannot have excess precision, as on the x87: compile it with -msse2 -mfpmath=sse"
#endif
#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "this code needs a little-endian machine"
#endif
_Static_assert(FLT_MANT_DIG == 24 && DBL_MANT_DIG == 53, "this code needs IEEE 754's floats");

#ifdef __GNUC__
#define MAYBE_UNUSED __attribute__((unused))
#define OUT_OF_LINE __attribute__((noinline))
#else
#define MAYBE_UNUSED
#define OUT_OF_LINE
#endif
