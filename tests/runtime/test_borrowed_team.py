"""A host program's threads in place of the pool."""

import ctypes

import numpy as np
import pytest

import tensmith
from tensmith_runtime import _native

WORK = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
START = ctypes.CFUNCTYPE(None, WORK, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)


@pytest.mark.parametrize(("size", "members"), [(2, [1, 0]), (3, [2, 0, 1]), (2, [0]), (1, [])])
def test_a_team_that_is_large_enough_runs_every_task(size, members):
    x, seen = np.arange(1 << 20, dtype="f"), []
    program = tensmith.compile(tensmith.trace(lambda x: x + 1, x), threads=2)

    @START
    def start(work, argument, asked, flags):
        for member in members:
            seen.append((member, asked))
            work(argument)

    number = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: seen[-1][0])
    _native.borrow_team(*(ctypes.cast(f, ctypes.c_void_p).value for f in (start, number)), size)
    try:
        np.testing.assert_array_equal(program(x), x + 1)
    finally:
        _native.borrow_team(0, 0, 0)
    np.testing.assert_array_equal(program(x + 1), x + 2)
    assert seen == [(member, size) for member in members]
