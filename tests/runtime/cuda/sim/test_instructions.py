"""Results that follow from the PTX manual, for what LLVM does not select from plain IR."""

import pytest

from tests.runtime.cuda.sim.launching import run

WORDS = {
    "bfe.s32 %r1, 0xF0, 4, 4": 0xFFFFFFFF,
    "bfe.s32 %r1, 0x80000000, 40, 4": 0xFFFFFFFF,
    "bfe.s32 %r1, -1, 3, 0": 0,
    "bfe.u32 %r1, 0xF0000000, 28, 40": 15,
    "bfi.b32 %r1, 0xAB, 0x11111111, 28, 8": 0xB1111111,
    "bfind.s32 %r1, -16": 3,
    "bfind.u32 %r1, 0": 0xFFFFFFFF,
    "bfind.shiftamt.u64 %r1, 256": 55,
    "bmsk.clamp.b32 %r1, 4, 40": 0xFFFFFFF0,
    "szext.wrap.s32 %r1, 0x80, 40": 0xFFFFFF80,
    "szext.clamp.u32 %r1, -1, 40": 0xFFFFFFFF,
    "lop3.b32 %r1, 0xF0, 0xCC, 0xAA, 0x6A": 0x6A,
    "prmt.b32 %r1, 0x33221180, 0x77665544, 0x7418": 0x774411FF,
    "prmt.b32.f4e %r1, 0x33221100, 0x77665544, 1": 0x44332211,
    "shf.r.clamp.b32 %r1, 1, 2, 99": 2,
    "shl.b32 %r1, 1, 32": 0,
    "shr.s32 %r1, -8, -1": 0xFFFFFFFF,
    "shr.u16 %h1, -1, 65536; cvt.u32.u16 %r1, %h1": 0,
    "add.sat.s32 %r1, 0x7FFFFFFF, 5": 0x7FFFFFFF,
    "add.cc.u32 %r2, -1, 1; addc.cc.u32 %r2, -1, 0; addc.u32 %r1, 7, 0": 8,
    "sub.cc.u32 %r2, 0, 1; subc.cc.u32 %r2, 5, 5; subc.u32 %r1, 7, 0": 6,
    "min.relu.s16x2 %r1, 0x0005FFFF, 0x00030004": 0x00030000,
    "dp4a.s32.u32 %r1, 0x010203FF, 0xFF010101, 10": 10 - 1 + 3 + 2 + 255,
    "dp2a.hi.u32.s32 %r1, 0x00030002, 0xFF050000, 0": 2 * 5 - 3,
    "set.lt.f32.s32 %r1, -1, 0": 0x3F800000,
    "setp.hi.or.u32 %p1|%p2, -1, 0, 0; selp.u32 %r1, 1, 2, %p2": 2,
    "testp.subnormal.f32 %p1, 0f00000001; selp.u32 %r1, 1, 2, %p1": 1,
    "mov.b16 %h1, 0x3E00; sub.rn.f32.f16 %r1, %h1, 0f3F800000": 0x3F000000,
    "mov.b16 %h1, 0x4000; fma.rn.f32.bf16 %r1, %h1, %h1, 0f3F800000": 0x40A00000,
    "cvt.sat.u8.s32 %r1, 300": 255,
    "cvt.s8.u32 %r1, 0x180": 0xFFFFFF80,
    "cvt.rni.s32.f32 %r1, 2.5": 2,
    "cvt.rzi.s32.f32 %r1, 0f7FC00000": 0,
    "cvt.rzi.s32.f64 %r1, 0d7FF8000000000000": 0x80000000,
    "cvt.rzi.u32.f32 %r1, -3.0": 0,
    "cvt.rz.f32.u32 %r1, -1": 0x4F7FFFFF,
    "cvt.rz.f32.f64 %r1, 1.0e300": 0x7F7FFFFF,
    "cvt.rm.f32.f64 %r1, -1.0e-300": 0x80000001,
    "cvt.rna.tf32.f32 %r1, 0f3F801000": 0x3F802000,
    "cvt.rn.bf16x2.f32 %r1, 0f3F818000, 0f3F808000": 0x3F823F80,
    "cvt.rn.relu.f16x2.f32 %r1, -1.0, 65520.0": 0x00007C00,
    "cvt.rn.bf16.f64 %h1, 0d3FF0100000000001; cvt.f32.bf16 %r1, %h1": 0x3F810000,
    "cvt.rn.bf16.u64 %h1, 0x8080000000000001; cvt.f32.bf16 %r1, %h1": 0x5F010000,
    "cvt.sat.f32.f32 %r1, 0f7FC00000": 0,
    "mul.f32 %r1, 0f00800000, -0.5": 0x80400000,
    "mul.ftz.f32 %r1, 0f00800000, -0.5": 0x80000000,
    "add.sat.f32 %r1, 0.75, 0.75": 0x3F800000,
    "max.f32 %r1, 0f7FC00000, 1.0": 0x3F800000,
    "add.rn.f32 %r1, 0fFFC00001, 1.0": 0x7FFFFFFF,
    "neg.f32 %r1, 0f7FC00000": 0x7FFFFFFF,
    "cvt.rn.f16x2.f32 %r1, 0fFFC00000, 1.0": 0x7FFF3C00,
    "min.f32 %r1, 0.0, -0.0": 0x80000000,
    "fma.rn.f16x2 %r1, 0x40003C00, 0x42004000, 0x3C003C00": 0x47004200,
    "neg.bf16x2 %r1, 0x3F80BF80": 0xBF803F80,
    "setp.lt.f16x2 %p1|%p2, 0x3C004000, 0x40003C00; selp.u32 %r1, 1, 2, %p2": 1,
    "ex2.approx.ftz.f32 %r1, 3.0": 0x41000000,
    "rsqrt.approx.f32 %r1, 4.0": 0x3F000000,
    "{ .reg .b16 %r1; mov.b32 {_, %r1}, 0x12345678; mov.b16 %h1, %r1; } mov.b32 %r1, {%h1, 1}": (
        0x11234
    ),
    "st.local.u32 [depot], 0x8000; ld.local.s16 %r1, [depot]": 0xFFFF8000,
    "ld.local.u32 %r1, [depot]": 0xFFFFFFFF,
    "mov.u32 %r1, 010": 8,
}


@pytest.mark.parametrize("instructions", WORDS)
def test_result(instructions):
    assert hex(run(f"{instructions};")[0]) == hex(WORDS[instructions])
