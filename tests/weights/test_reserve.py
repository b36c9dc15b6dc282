"""The constants' memory is fetched during the compilation, and no more of it stays than is used."""

import ctypes
import mmap
import sys
import threading

import numpy as np
import pytest

import tensmith
from tensmith.weights.reserve import Reserve

MIB = 1 << 20
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux")


def resident_mib(block):
    pages = block[-block.ctypes.data % mmap.PAGESIZE :]
    flags = np.zeros(pages.size // mmap.PAGESIZE, np.uint8)
    arguments = pages.ctypes.data, flags.size * mmap.PAGESIZE, flags.ctypes.data
    assert ctypes.CDLL(None).mincore(*map(ctypes.c_size_t, arguments)) == 0
    return round(np.count_nonzero(flags & 1) * mmap.PAGESIZE / MIB)


@pytest.mark.parametrize(("asked", "left"), [(40, 40), (10, 10), (60, 0), (None, 0)])
def test_only_what_is_taken_stays(asked, left):
    with Reserve([20 * MIB] * 2) as reserve:
        block = reserve._block
        reserve._thread.join()
        assert resident_mib(block) >= 40
        if asked:
            taken = reserve.allocate(asked * MIB)
            assert taken.size == asked * MIB and np.shares_memory(taken, block) == bool(left)
            assert not np.shares_memory(reserve.allocate(MIB), block)
    assert resident_mib(block) == left


def test_what_is_written_at_once_is_not_touched_again():
    with Reserve([32 * MIB] * 2) as reserve:
        (taken := reserve.allocate(64 * MIB))[::-1].fill(1)
    assert taken.min() == 1


def test_room_is_left_for_a_large_weights_file():
    with Reserve([300 * MIB, 2 * MIB]) as reserve:  # too large to be a block that was used before
        reserve._thread.join()
        assert 50 <= resident_mib(reserve._block) <= 54


def test_more_than_there_is_reserves_nothing():
    with Reserve([1 << 50]) as reserve:
        assert reserve.allocate(100).size == 100


@pytest.mark.parametrize(("threads", "is_reserved"), [(2, True), (1, False)])
def test_a_models_constants_lie_in_it(tmp_path, monkeypatch, threads, is_reserved):
    onnx = pytest.importorskip("onnx", reason="needs onnx: pip install onnx")
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 20]> '
        "main (int64[2] at) => (float[2, 1024] y) { y = Gather(w, at) }"
    )
    w = np.arange(3 << 20, dtype="f").reshape(-1, 1024)
    model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    onnx.save(model, path := tmp_path / "model.onnx")
    blocks, touch = [], Reserve._touch
    monkeypatch.setattr(Reserve, "_touch", lambda self: (blocks.append(self._block), touch(self)))
    program = tensmith.compile(path, threads=threads)
    assert np.array_equal(program(np.array([0, -1])), w[[0, -1]])
    (constant,) = program.executable.constants
    assert any(np.shares_memory(constant, block) for block in blocks) == is_reserved
    assert "tensmith-reserve" not in [thread.name for thread in threading.enumerate()]
