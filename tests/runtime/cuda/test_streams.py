"""Calls on a caller's stream. The fake runs such work only when somebody waits for it."""

import gc
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import tensmith
from tensmith_runtime import load
from tests.runtime.cuda.programs import DOUBLE, EMBED, assert_embeds, compiled, embed_inputs
from tests.runtime.cuda.test_dlpack import Foreign, matrix

WAITS = {"cuStreamSynchronize", "cuCtxSynchronize", "cuMemAlloc", "cuMemFree"}


class Array(Foreign):
    pass


class Block:
    """Freed at once, so that a kernel which is still to use it faults."""

    def __init__(self, cuda, size):
        self.ptr = cuda.simulator.allocate(size)
        weakref.finalize(self, cuda.simulator.free, self.ptr)


class Cupy:
    ndarray = Array

    def __init__(self, cuda):
        self.stream = 7
        self.cuda = SimpleNamespace(
            get_current_stream=lambda ordinal: SimpleNamespace(ptr=self.stream),
            Device=lambda ordinal: memoryview(b""),
            alloc=lambda size: Block(cuda, size),
        )


@pytest.fixture
def cupy(cuda, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", library := Cupy(cuda))
    return library


def test_a_chain_of_calls_is_only_queued(cuda, cupy):
    double, x = load(compiled(DOUBLE)), Array(cuda, matrix())
    held = [double(x)]
    start = len(cuda.calls)
    for _ in range(3):
        held.append(double(held[-1]))
    held[-1].__dlpack__(stream=7)
    assert x.streams == [7] and not cuda.launched and WAITS.isdisjoint(cuda.calls[start:])
    np.testing.assert_array_equal(held[-1].numpy(), 16 * matrix())


def test_the_default_stream_is_joined_too(cuda, cupy):
    double, x, cupy.stream = load(compiled(DOUBLE)), Array(cuda, matrix()), 0
    double(x)
    start = len(cuda.calls)
    double(x).__dlpack__()
    assert x.streams == [1, 1] and WAITS.isdisjoint(cuda.calls[start:])


def test_a_result_is_complete_before_another_stream_reads_it(cuda, cupy):
    double = load(compiled(DOUBLE))
    y = double(Array(cuda, matrix()))
    cupy.stream = 8
    z = double(y)
    del y  # its pool knows nothing of the second stream
    np.testing.assert_array_equal(z.numpy(), 4 * matrix())


@pytest.mark.parametrize("stream", [8, None, -1])
def test_an_export_to_another_stream_waits_and_outlives_that_streams_work(cuda, cupy, stream):
    double, seen = load(compiled(DOUBLE)), []
    y = double(Array(cuda, matrix()))
    capsule, address = y.__dlpack__(stream=stream), y.view.address
    assert cuda.launched
    cuda.queue(8, lambda: seen.append(cuda.bytes_at(address, 96).view("f")))
    del y, capsule
    gc.collect()
    np.testing.assert_array_equal(seen, [2 * matrix().ravel()])


def test_a_copy_of_a_pending_result_is_complete(cuda, cupy):
    double = load(compiled(DOUBLE))
    y = double(Array(cuda, matrix()))
    y.__dlpack__(copy=True)
    assert cuda.launched and not cuda.queues


@pytest.mark.parametrize("other", ["library", "managed", "misaligned", "per thread"])
def test_a_call_waits_for_an_array_that_the_stream_does_not_protect(cuda, cupy, other):
    kind, device = (Array, (13, 0)) if other == "managed" else (Foreign, (2, 0))
    if other == "per thread":
        kind, cupy.stream = Array, 2
    rows = slice(1, None) if other == "misaligned" else slice(4)
    out = kind(cuda, np.zeros((5, 6), np.float32), lambda whole: whole[rows], device)
    double = load(compiled(DOUBLE))
    double.run({"x": Array(cuda, matrix())}, out=out)
    np.testing.assert_array_equal(out.fetch()[rows], 2 * matrix())


def test_a_bad_index_raises_and_the_launches_after_the_check_are_only_queued(cuda, cupy):
    embed, (ids, scale) = load(compiled(EMBED)), embed_inputs(3)
    with pytest.raises(tensmith.InputError, match="out of range"):
        embed(Array(cuda, np.int32([0, 7, 1])), scale)
    for _ in range(3):
        results = embed(Array(cuda, ids), scale)
        assert cuda.queues[7]
        assert_embeds(results, ids, scale)


def test_each_stream_has_its_own_workspace(cuda, cupy):
    embed, calls = load(compiled(EMBED)), []
    for cupy.stream in range(7, 13):
        ids, scale = embed_inputs(cupy.stream)
        calls.append((embed(Array(cuda, ids), scale), ids, scale))
    for results, *inputs in reversed(calls):
        assert_embeds(results, *inputs)


def test_a_program_that_goes_waits_for_its_kernels(cuda, cupy):
    y = load(compiled(DOUBLE))(Array(cuda, matrix()))
    gc.collect()
    assert not cuda.modules
    np.testing.assert_array_equal(y.numpy(), 2 * matrix())


def test_a_stream_that_is_being_captured_is_refused(cuda, cupy):
    cuda.capturing.add(7)
    with pytest.raises(tensmith.ResourceError, match="cannot be captured"):
        load(compiled(DOUBLE))(Array(cuda, matrix()))


def test_a_full_pool_is_named(cuda, cupy):
    def alloc(size):
        raise MemoryError

    cupy.cuda.alloc = alloc
    with pytest.raises(tensmith.ResourceError, match="CuPy has no 96 bytes"):
        load(compiled(DOUBLE))(Array(cuda, matrix()))
