import numpy as np
import pytest

from tensmith_dialect.errors import Error
from tensmith_runtime.cuda.sim import KernelFault, Simulator
from tests.runtime.cuda.sim.launching import kernel, launch, line_of, run

# Each thread writes its cell, and reads that of thread t ^ partner.
EXCHANGE = """
st.shared.u32 [%cell], %r0;
{between}
xor.b32 %r2, %cell, {partner};
ld.shared.u32 %r1, [%r2]; // read
"""
WARP_SYNC = "bar.warp.sync -1;"
IN_BLOCK_2 = "setp.eq.u32 %p1, %block, 2;"
COPY = "cp.async.ca.shared.global [%cell], [%x], 4;"


def exchange(between, partner=32):
    return EXCHANGE.format(between=between, partner=4 * partner)


def fault_of(body, blocks=3, threads=64, **options):
    with pytest.raises(KernelFault) as caught:
        run(body, blocks, threads, **options)
    return caught.value


def test_an_overrun_names_kernel_line_block_thread_and_address():
    body = "ld.global.u32 %r1, [%x+8];"
    fault = fault_of(body)
    assert isinstance(fault, Error)
    assert (fault.kind, fault.kernel) == ("out-of-bounds", "k")
    assert (fault.line, fault.block, fault.thread) == (
        line_of(kernel(body), body),
        (2, 0, 0),
        (62, 0, 0),
    )
    assert fault.address % 1024 == 768
    for part in (body, "offset 768 in an allocation of 768", "block (2, 0, 0)", hex(fault.address)):
        assert part in str(fault)


def test_a_fault_in_a_later_batch_of_a_three_dimensional_launch():
    body = """mov.u32 %r2, %ctaid.y; mov.u32 %r3, %ctaid.z; mov.u32 %r4, %tid.y;
        setp.eq.u32 %p1, %r2, 30; setp.eq.and.u32 %p1, %r3, 8, %p1;
        setp.eq.and.u32 %p1, %r4, 5, %p1; @%p1 trap;"""
    fault = fault_of(body, (2, 40, 9), (8, 8))
    assert (fault.kind, fault.block, fault.thread) == ("trap", (0, 30, 8), (0, 5, 0))


def test_a_missing_barrier_names_both_accesses():
    assert run(exchange("bar.sync 0;"), 3, 64).tolist() == [t ^ 32 for t in range(192)]
    fault, ptx = fault_of(exchange("")), kernel(exchange(""))
    assert (fault.kind, fault.line, fault.thread) == ("race", line_of(ptx, "// read"), (0, 0, 0))
    assert f"store at PTX line {line_of(ptx, 'st.shared')} by thread 32" in fault.message


FAULTS = {
    "global underrun": ("st.global.u32 [%x+-4], 0;", "out-of-bounds", "offset -4"),
    "null pointer": ("mov.u64 %d1, 0; ld.u32 %r1, [%d1];", "out-of-bounds", "no live allocation"),
    "vector past the end": (
        "ld.global.v2.u32 {%r1, %r2}, [%xs+768];",
        "out-of-bounds",
        "load of 8 bytes",
    ),
    "into the next shared array": (
        "st.shared.u32 [tile+4096], 0;",
        "out-of-bounds",
        "offset 4096 in the 4096 bytes of tile",
    ),
    "shared underrun": ("st.shared.u32 [neighbour+-4], 0;", "out-of-bounds", "offset -4"),
    "no dynamic bytes": ("st.shared.u8 [dynamic], 0;", "out-of-bounds", "0 bytes of dynamic"),
    "local overrun": ("st.local.u32 [depot+16], 0;", "out-of-bounds", "16 bytes of depot"),
    "shared address as generic": (
        "mov.u64 %d1, tile; st.u32 [%d1], 0;",
        "out-of-bounds",
        "no live allocation",
    ),
    "misaligned global": ("ld.global.v2.u32 {%r1, %r2}, [%x];", "misaligned", "8 bytes"),
    "misaligned shared": ("st.shared.u32 [%cell+2], 0;", "misaligned", "shared store"),
    "misaligned local": ("ld.local.u64 %d1, [depot+4];", "misaligned", "local load"),
    "unwritten": ("ld.shared.u32 %r1, [%cell];", "unwritten", "offset 0"),
    "half written": ("st.shared.u16 [%cell], 1; ld.shared.u32 %r1, [%cell];", "unwritten", "tile"),
    "unwritten in one block": (
        IN_BLOCK_2 + "@!%p1 st.shared.u32 [%cell], 1; ld.shared.u32 %r1, [%cell];",
        "unwritten",
        "block (2, 0, 0)",
    ),
    "race within a warp": (exchange("", partner=1), "race", "by thread 1 "),
    "warp barrier between warps": (exchange(WARP_SYNC), "race", "by thread 32"),
    "one block skips the barrier": (
        exchange(IN_BLOCK_2 + "@!%p1 bar.sync 0;"),
        "race",
        "block (2, 0, 0)",
    ),
    "write after read": (exchange("bar.sync 0;") + "st.shared.u32 [%cell], 0;", "race", "the load"),
    "write after read in a warp": (
        exchange(WARP_SYNC, partner=1) + "st.shared.u32 [%cell], 0;",
        "race",
        "the load",
    ),
    "write after a broadcast": (
        "st.shared.u32 [%cell], 0; bar.sync 0; ld.shared.u32 %r1, [tile];"
        "setp.eq.u32 %p1, %t, 63; @%p1 st.shared.u32 [tile], 1;",
        "race",
        "the load",
    ),
    "two writers at once": ("st.shared.u32 [tile], %t;", "race", "the store"),
    "two writers in turn": (
        "st.shared.u32 [%cell], %t; st.shared.u32 [%cell+4], %t;",
        "race",
        "the store",
    ),
    "load beside atomics": (
        "st.shared.u32 [tile], 0; bar.sync 0; red.shared.add.u32 [tile], 1;"
        "ld.shared.u32 %r1, [tile];",
        "race",
        "the atomic",
    ),
    "copy not waited for": (
        COPY + "cp.async.commit_group; bar.sync 0; ld.shared.u32 %r1, [%cell];",
        "race",
        "before the wait",
    ),
    "copy not committed": (
        COPY + "cp.async.wait_group 0; ld.shared.u32 %r1, [%cell];",
        "race",
        "before the wait",
    ),
    "store under a copy": (COPY + "st.shared.u32 [%cell], 0;", "race", "unfinished cp.async"),
    "copy over a read": (exchange("bar.sync 0;") + COPY, "race", "the load"),
    "barrier before the wait": (
        COPY + "bar.sync 0; cp.async.wait_all; ld.shared.u32 %r1, [tile];",
        "race",
        "the store",
    ),
    "exit before a barrier": (
        "setp.ge.u32 %p1, %t, 40; @%p1 ret; bar.sync 0;",
        "divergence",
        "thread (40, 0, 0)",
    ),
    "barrier in a loop of uneven length": (
        "mov.u32 %r2, 0; again: bar.sync 0; add.u32 %r2, %r2, 32;"
        "setp.le.u32 %p1, %r2, %t; @%p1 bra again;",
        "divergence",
        "does not reach a barrier",
    ),
    "shuffle without its members": (
        "setp.lt.u32 %p1, %t, 16; @%p1 shfl.sync.bfly.b32 %r1, %t, 1, 31, -1;",
        "divergence",
        "0xffff0000",
    ),
    "vote outside the mask": ("vote.sync.any.pred %p1, %p2, 1;", "divergence", "outside its mask"),
    "ldmatrix in half a warp": (
        "setp.lt.u32 %p1, %t, 16; @%p1 ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r1}, [tile];",
        "divergence",
        "part of the warp",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_reported(name):
    body, kind, text = FAULTS[name]
    fault = fault_of(body)
    assert fault.kind == kind
    assert text in fault.message


LEGAL = {
    "own cell": (exchange("", partner=0), lambda t: t),
    "warp barrier": (exchange(WARP_SYNC, partner=1), lambda t: t ^ 1),
    "cells reused between warp barriers": (
        exchange(WARP_SYNC, partner=1) + WARP_SYNC + exchange(WARP_SYNC, partner=2),
        lambda t: t ^ 2,
    ),
    "blocks at different barriers": (
        exchange(IN_BLOCK_2 + "@%p1 bar.sync 0; @!%p1 bar.sync 0;"),
        lambda t: t ^ 32,
    ),
    "equal values": (
        "st.shared.u32 [tile], %block; st.shared.u32 [tile], %block; bar.sync 0;"
        "ld.shared.u32 %r1, [tile];",
        lambda t: t // 64,
    ),
    "neighbouring bytes": (
        "mov.u32 %r2, tile; add.u32 %r2, %r2, %t; st.shared.u8 [%r2], %t; ld.shared.u8 %r1, [%r2];",
        lambda t: t % 64,
    ),
    "idle threads out of bounds": (
        "setp.lt.u32 %p1, %r0, 100; mov.u32 %r1, 0; @%p1 ld.global.u32 %r1, [%x+368];",
        lambda t: (192 + t) * (t < 100),
    ),
    "own copy after the wait": (
        COPY + "cp.async.wait_all; ld.shared.u32 %r1, [%cell];",
        lambda t: 100 + t,
    ),
}


@pytest.mark.parametrize("name", LEGAL)
def test_not_reported(name):
    body, expected = LEGAL[name]
    np.testing.assert_array_equal(run(body, 3, 64), expected(np.arange(192)))


def test_gaps_in_a_widened_access_may_lie_past_the_end():
    body = """ld.global.v4.u32 {%r1, %r2, %r3, %r4}, [%xs];
        st.global.v4.u32 [%ys], {%r3, _, %r1, _};"""
    x, y = np.array([1, 2, 3], np.uint32), np.full(3, 9, np.uint32)
    assert launch(kernel(body), 1, 1, x, y)[1].tolist() == [3, 9, 1]
    with pytest.raises(KernelFault, match="out-of-bounds global load"):
        launch(kernel(body.replace("{%r3,", "{%r4,")), 1, 1, x, y)
    with pytest.raises(KernelFault, match="out-of-bounds global store"):
        launch(kernel(body.replace("_};", "0};")), 1, 1, x, y)


def test_freed_memory_stays_invalid_and_the_simulator_goes_on():
    gpu, ptx = Simulator(), kernel("ld.global.u32 %r1, [%x]; st.global.u32 [%y], %r1;")
    gpu.free(stale := gpu.allocate(128))
    x = np.arange(32, dtype=np.uint32)
    with pytest.raises(KernelFault, match="no live allocation"):
        launch(ptx, 1, 32, stale, x, simulator=gpu)
    np.testing.assert_array_equal(launch(ptx, 1, 32, x, 0 * x, simulator=gpu)[1], x)
