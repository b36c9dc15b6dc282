"""Holds a traced function against NumPy itself: its results, and what it does to its arguments."""

import copy

import numpy as np

import tensmith
from tensmith.frontend.numpy.trees import flatten


def assert_same(got, expected):
    ours, theirs = [], []
    assert flatten(got, ours) == flatten(expected, theirs)
    for a, b in zip(ours, theirs, strict=True):
        assert type(a) is type(b)
        assert_equal_arrays(a, b)


def assert_equal_arrays(a, b):
    a, b = np.asarray(a), np.asarray(b)
    assert (a.dtype, a.shape) == (b.dtype, b.shape)
    if b.dtype.kind in "fc":
        tolerance = {2: 4, 4: 32, 8: 64}[b.real.itemsize] * np.finfo(b.dtype).eps
        scale = np.abs(b[np.isfinite(b)]).max(initial=0)
        np.testing.assert_allclose(a, b, 0, tolerance * float(scale))
    else:
        np.testing.assert_array_equal(a, b)


def assert_agrees(function, *arguments, fast=None, **named):
    ours, theirs = copy.deepcopy((arguments, named)), copy.deepcopy((arguments, named))
    with np.errstate(all="ignore"):
        expected = function(*theirs[0], **theirs[1])
    assert_same((fast or tensmith.jit(function))(*ours[0], **ours[1]), expected)
    assert_same(ours, theirs)


def interpreted(function, *arrays):
    """The results of its module as a list, without a compilation."""
    module = tensmith.trace(function, *arrays)
    inputs = {port.name: x for port, x in zip(module.entry.inputs, arrays, strict=True)}
    results = tensmith.interpret(module, inputs)
    return [*results] if isinstance(results, tuple) else [results]
