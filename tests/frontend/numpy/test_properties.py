"""Random types, shapes and indices, against NumPy."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import tensmith
from tensmith.frontend.numpy.ufuncs import FORMULAS
from tests.frontend.numpy.agreement import assert_agrees, assert_equal_arrays, interpreted

DTYPES = st.sampled_from("?bhiqBHIQfd").map(np.dtype)
SHAPES = hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4)
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -7.25, 8.0, 1000.0, np.inf, -np.inf, np.nan]


def arrays(dtype, shape):
    return hnp.arrays(
        dtype, shape, elements=st.sampled_from(SPECIAL) if dtype.kind == "f" else None
    )


def counting(shape):
    return np.arange(1.0, 1 + np.prod(shape)).reshape(shape)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("ufunc", FORMULAS, ids=lambda ufunc: ufunc.__name__)
@settings(max_examples=settings().max_examples // 10)
@given(data=st.data())
def test_a_ufunc_promotes_and_broadcasts_as_numpy(ufunc, data):
    shapes = data.draw(hnp.mutually_broadcastable_shapes(num_shapes=ufunc.nin, max_dims=2))
    operands = [data.draw(arrays(data.draw(DTYPES), shape)) for shape in shapes.input_shapes]
    if ufunc.nin == 2 and data.draw(st.booleans()):
        operands[data.draw(st.integers(0, 1))] = data.draw(
            st.sampled_from([True, 0, 3, -2, 300, 0.5])
        )
    if ufunc is np.reciprocal and operands[0].dtype.kind != "f":
        assume(operands[0].all())  # NumPy casts an infinity there, which C leaves undefined
    given = [x for x in operands if isinstance(x, np.ndarray)]

    def call(*traced):
        rest = iter(traced)
        return ufunc(*(next(rest) if isinstance(x, np.ndarray) else x for x in operands))

    try:
        with np.errstate(all="ignore"):
            expected = call(*given)
    except (TypeError, OverflowError):
        with pytest.raises((tensmith.CompileError, OverflowError)):
            tensmith.trace(call, *given)
    except ValueError:  # a negative integer power, which compiled code does not look for
        assert ufunc is np.power
    else:
        expected = expected if ufunc.nout > 1 else [expected]
        for a, b in zip(interpreted(call, *given), expected, strict=True):
            assert_equal_arrays(a, b)


@st.composite
def keys(draw, shape):
    """Each axis gets an integer, a slice, an index array or a mask."""
    key, common = [], draw(st.sampled_from([(2,), (1, 2), (3, 1)]))
    for n in shape:
        choices = [st.slices(n), st.slices(n + 2)]
        if n:
            at = st.integers(-n, n - 1)
            choices += [at, hnp.arrays("i8", common, elements=at), hnp.arrays("?", n)]
        key += [None] * draw(st.sampled_from([0, 0, 0, 1])) + [draw(st.one_of(choices))]
    return tuple(key[: draw(st.integers(0, len(key)))]) + draw(st.sampled_from([(), (...,)]))


@settings(max_examples=2 * settings().max_examples)
@given(data=st.data(), shape=SHAPES)
def test_reads_and_writes_through_a_view_and_an_index(data, shape):
    first = data.draw(hnp.basic_indices(shape, allow_newaxis=True))
    first = first if ... in np.index_exp[first] else (*np.index_exp[first], ...)
    key = data.draw(keys(counting(shape)[first].T.shape))
    indices = [x for x in key if isinstance(x, np.ndarray)]

    def function(x, *indices):
        rest, y = iter(indices), x.copy()
        own = tuple(next(rest) if isinstance(k, np.ndarray) else k for k in key)
        read = y[first].T[own].copy()
        y[first].T[own] = -read
        y[first].T[own] += 0.5
        z = x.copy()
        z[first].T[own] = 0
        return read, y, z

    try:
        expected = function(counting(shape), *indices)
    except IndexError:  # the index arrays do not broadcast
        with pytest.raises(tensmith.Error):
            interpreted(function, counting(shape), *indices)
    else:
        for a, b in zip(interpreted(function, counting(shape), *indices), expected, strict=True):
            assert_equal_arrays(a, b)


@settings(max_examples=settings().max_examples // 10)
@given(key=st.slices(6), lengths=st.lists(st.integers(0, 9), min_size=4, max_size=4))
def test_a_slice_is_right_at_every_length_that_its_guards_admit(key, lengths):
    def function(x):
        x[key] *= 2
        return x[key] + x[key].size

    fast = tensmith.jit(function)
    for length in lengths:
        assert_agrees(function, counting(length), fast=fast)
