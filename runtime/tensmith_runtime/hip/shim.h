// HIP for the host: its qualifiers, and those of Clang's builtins for AMD's GPUs that kernels use.
// A builtin exists only for the architectures that have its instruction.
#pragma once

#include "kernel.h"

#define __HIP_DEVICE_COMPILE__ 1
#define __global__
#define __device__
#define __launch_bounds__(...)

#if defined(__GFX9__)
#define SHIM_LANES 64
#else
#define SHIM_LANES 32
#endif

#define __builtin_amdgcn_workitem_id_x shim::thread_index
#define __builtin_amdgcn_workgroup_id_x shim::block_index
#define __builtin_amdgcn_fence(order, scope)
#define __builtin_amdgcn_s_barrier() shim::barrier(true)

#define __hip_atomic_fetch_add(cell, x, order, scope) shim::atomic(shim::Join::add, cell, x)
#define __hip_atomic_fetch_max(cell, x, order, scope) shim::atomic(shim::Join::max, cell, x)
#define __hip_atomic_fetch_min(cell, x, order, scope) shim::atomic(shim::Join::min, cell, x)

static int __builtin_amdgcn_ds_bpermute(int byte, int word) {
    return shim::shuffle(word, (unsigned)byte / 4 % SHIM_LANES);
}

static float __builtin_amdgcn_exp2f(float x) { return x < -126 ? 0 : __builtin_exp2f(x); }

namespace shim {

static int dot4(bool is_a_signed, unsigned a, bool is_b_signed, unsigned b, unsigned sum) {
    for (int shift = 0; shift < 32; shift += 8) {
        int x = a >> shift & 255, y = b >> shift & 255;
        sum += (is_a_signed ? (signed char)x : x) * (is_b_signed ? (signed char)y : y);
    }
    return sum;
}

}  // namespace shim

// The types are those that Clang asks for.
#define SHIM_PRODUCT(name, unit, format, Element, elements, sums)                        \
    typedef Element shim_in_##name __attribute__((vector_size(2 * elements)));           \
    typedef float shim_out_##name __attribute__((vector_size(4 * sums)));                \
    static shim_out_##name __builtin_amdgcn_##name(shim_in_##name a, shim_in_##name b,   \
                                                   shim_out_##name c, ...) {             \
        shim::multiply(shim::Unit::unit, shim::Format::format, &a, &b, &c);              \
        return c;                                                                        \
    }

#if defined(__GFX9__)
#define __builtin_amdgcn_sdot4(a, b, sum, clamps) shim::dot4(true, a, true, b, sum)
SHIM_PRODUCT(mfma_f32_16x16x16f16, mfma, f16, _Float16, 4, 4)
SHIM_PRODUCT(mfma_f32_16x16x16bf16_1k, mfma, bf16, short, 4, 4)
#else
#define __builtin_amdgcn_sudot4(is_a_signed, a, is_b_signed, b, sum, clamps) \
    shim::dot4(is_a_signed, a, is_b_signed, b, sum)
#endif
#define __builtin_amdgcn_udot4(a, b, sum, clamps) shim::dot4(false, a, false, b, sum)

#if defined(__GFX11__)
SHIM_PRODUCT(wmma_f32_16x16x16_f16_w32, wmma11, f16, _Float16, 16, 8)
SHIM_PRODUCT(wmma_f32_16x16x16_bf16_w32, wmma11, bf16, short, 16, 8)
#elif defined(__GFX12__)
SHIM_PRODUCT(wmma_f32_16x16x16_f16_w32_gfx12, wmma12, f16, _Float16, 8, 8)
SHIM_PRODUCT(wmma_f32_16x16x16_bf16_w32_gfx12, wmma12, bf16, short, 8, 8)
#endif
