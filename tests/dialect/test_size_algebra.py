import math
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensmith_dialect import sizes
from tensmith_dialect.text.size_syntax import parse_size
from tests.support.expressions import size_of, trees, value_of

A, B, C = map(sizes.symbol, "ABC")
any_trees = trees("ABCD", divisors=["D", ("*", 2, "D"), ("+", "D", 1), ("*", "D", "D")])
any_sizes = any_trees.map(size_of)
numbers = st.integers(-9, 20)
points = st.fixed_dictionaries({"A": numbers, "B": numbers, "C": numbers, "D": st.integers(1, 7)})


@settings(max_examples=300)
@given(any_trees, points)
def test_the_normal_form_keeps_the_value(tree, point):
    assert sizes.evaluate(size_of(tree), point) == value_of(tree, point)


@given(any_sizes, any_sizes, any_sizes)
def test_equal_polynomials_are_equal_objects(a, b, c):
    assert (a + b) * c == c * b + a * c
    assert hash((a * b) * c) == hash(a * (c * b))
    assert a + b - a - b == 0
    assert sizes.minimum(a, b) == sizes.minimum(b, a)


@given(any_sizes)
def test_rebuilding_a_size_changes_nothing(size):
    assert sizes.substitute(size, {name: sizes.symbol(name) for name in "ABCD"}) == size
    assert parse_size(str(size)) == size
    assert pickle.loads(pickle.dumps(size)) == size


@given(any_trees, any_trees, any_trees, points)
def test_substitution_is_simultaneous(tree, for_a, for_b, point):
    inner = point | {"A": value_of(for_a, point), "B": value_of(for_b, point)}
    replaced = sizes.substitute(size_of(tree), {"A": size_of(for_a), "B": size_of(for_b)})
    assert sizes.evaluate(replaced, point) == value_of(tree, inner)


@given(any_sizes, any_sizes.filter(lambda size: size != 0))
def test_a_division_adds_up(size, divisor):
    quotient, remainder = sizes.divide(size, divisor)
    assert quotient * divisor + remainder == size


@given(any_sizes)
def test_a_line_is_the_size(size):
    if line := sizes.linear_in(size, "A"):
        assert line[0] * A + line[1] == size
        assert "A" not in sizes.names_of(line)


@given(st.lists(st.sampled_from([1, 2, 3, A, B, 2 * A, A + 1]), min_size=1, max_size=4), st.data())
def test_digits_are_numpys_and_join_again(shape, data):
    digits = sizes.delinearize(C, shape)
    point = {name: data.draw(st.integers(1, 4)) for name in "AB"}
    extents = [sizes.evaluate(extent, point) for extent in shape]
    point["C"] = data.draw(st.integers(0, math.prod(extents) - 1))
    expected = np.unravel_index(point["C"], extents)
    assert tuple(sizes.evaluate(digit, point) for digit in digits) == expected
    assert sizes.linearize(digits, shape) == (C if set(shape) != {1} else 0)


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ((4 * A + 9) // 4, A + 2),
        ((6 * A + 3) // 4, (3 * A + 1) // 2),
        (A // 2 // 3, A // 6),
        (A // 4 * 4 + A % 4, A),
        ((A * B + B) // (A + 1), B),
        (sizes.ceildiv(8 * A, 4), 2 * A),
        (sizes.maximum(A + 1, A), A + 1),
    ],
    ids=str,
)
def test_spellings_of_one_size_meet(size, expected):
    assert size == expected
