"""The driver interface, and what it refuses."""

import numpy as np
import pytest

from tensmith_dialect.errors import CompileError, InputError, ResourceError
from tensmith_runtime.cuda.sim import Simulator
from tests.runtime.cuda.sim.launching import kernel, launch, line_of

REFUSED = {
    "wgmma.fence.sync.aligned;": "does not know 'wgmma.fence.sync.aligned'",
    "add.rz.f32 %r1, %r1, %r1;": "does not model .rz",
    "add.wrap.s32 %r1, %r1, %r1;": "does not model .wrap",
    "fma.f32 %r1, %r1, %r1, %r1;": "takes one of .rn",
    "mul.s32 %r1, %r1, %r1;": "takes one of .lo, .hi, .wide",
    "setp.ltu.s32 %p1, %r1, %r1;": "takes one of .eq",
    "cvt.f32.f64 %r1, %d1;": "takes one of .rn",
    "ld.global.v8.u64 %d1, [%x];": "no access is that wide",
    "ld.global.v2.u32 %r1, [%x];": "vector of 2 elements",
    "ld.param.u64 %d1, [first+8];": "outside first",
    "mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32 %r1;": "takes one of .m16n8k8, .m16n8k16",
    "cp.async.cg.shared.global [%cell], [%x], 8;": "cannot copy 8 bytes",
    "bar.sync 1, 64;": "whole block",
    "add.s32 %r1, %r1;": "takes 3 operands",
    "add.s32 %r1, %r1, %d1;": "%d1 has 64 bits",
    "add.s32 %r32, %r1, 1;": "not a declared register",
    "mov.u32 %r1, %clock;": "no register or variable '%clock'",
    "mov.u32 %r1, 0xZ;": "cannot read the operand",
    "bra nowhere;": "no label nowhere",
    ".branchtargets a, b;": "does not know this statement",
    ".shared .v4 .b32 vectors[4];": "cannot read the declaration",
}


@pytest.mark.parametrize("statement", REFUSED)
def test_what_is_unknown_is_refused_with_its_line_even_if_never_reached(statement):
    ptx = kernel(f"ret; /* two\nlines */\n{statement}")
    with pytest.raises(CompileError) as caught:
        Simulator().load(ptx)
    assert REFUSED[statement] in caught.value.message
    assert caught.value.location.line == line_of(ptx, statement)


def test_truncated_text():
    with pytest.raises(CompileError, match="no closing brace"):
        Simulator().load(kernel("")[:-1])


def test_tables_and_narrow_parameters():
    ptx = """.global .align 4 .b8 table[12] = {1, 0, 0, 0, 0, 1};
        .const .f32 scale = 0f40000000;
        .entry k(.param .u64 out, .param .s8 small) {
        .reg .b32 r<5>; .reg .b64 d<2>;
        ld.param.u64 d0, [out]; ld.param.s8 r0, [small]; mov.u64 d1, table;
        ld.global.nc.u32 r1, [d1+4]; ld.global.u32 r2, [table+8]; ld.const.b32 r3, [scale];
        st.global.v4.b32 [d0], {r0, r1, r2, r3}; }"""
    (got,) = launch(ptx, 1, 1, np.zeros(4, np.int32), -3)
    assert got.tolist() == [-3, 256, 0, 0x40000000]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"kernel": "kernal"}, InputError, "did you mean 'kernel'"),
        ({"grid": (0, 1, 1)}, InputError, "a grid lies between"),
        ({"grid": (1, 65536, 1)}, InputError, "a grid lies between"),
        ({"block": (16, 8, 1)}, InputError, "at most 64 threads"),
        ({"arguments": []}, InputError, "takes 1 argument, not 0"),
        ({"arguments": [2**32]}, InputError, "does not fit the 32 bits of n"),
        ({"dynamic_shared_bytes": 65537}, ResourceError, "sm_75 has 65536"),
    ],
)
def test_launches_that_a_gpu_refuses(change, error, message):
    gpu = Simulator()
    module = gpu.load(".target sm_75\n.entry kernel(.param .u32 n) .maxntid 64 { ret; }")
    valid = {"kernel": "kernel", "grid": (1, 1, 1), "block": (8, 8, 1), "arguments": [-1]}
    gpu.launch(module, **valid)
    with pytest.raises(error, match=message):
        gpu.launch(module, **valid | change)


def test_memory():
    gpu = Simulator()
    empty, address = gpu.allocate(0), gpu.allocate(12)
    assert empty % 256 == address % 256 == 0
    gpu.upload(empty, np.zeros((0, 3)))
    gpu.upload(address + 4, np.array(1.5, np.float32))
    gpu.download(got := np.zeros(3, np.float32), address)
    np.testing.assert_array_equal(got, [np.nan, 1.5, np.nan])
    with pytest.raises(InputError, match="not within one allocation"):
        gpu.upload(address + 4, got)
    with pytest.raises(InputError, match="contiguous"):
        gpu.download(got[::2], address)
    with pytest.raises(ResourceError, match="out of memory"):
        gpu.allocate(2**60)
    gpu.free(address)
    with pytest.raises(InputError, match="no allocation starts"):
        gpu.free(address)
