import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensmith_dialect import sizes
from tensmith_dialect.ranges import Ranges
from tests.support.expressions import size_of, trees, value_of

A, B, i, j, k = map(sizes.symbol, ["A", "B", "$i", "$j", "$k"])
_EXTENTS = [1, 3, 4, "A", ("*", 2, "A"), ("*", "A", "B"), ("+", "B", 1), ("ceildiv", "A", 2)]
_BOUNDS = [0, -2, 3, "B", "$i", ("-", "A", "$i"), ("min", "$i", 2), ("-", "B", 1)]


@st.composite
def problems(draw):
    """A tree, ranges for `$i` and `$j`, and every point in them for small A and B."""
    extent = draw(st.sampled_from(_EXTENTS))
    low, high = draw(st.tuples(*[st.sampled_from(_BOUNDS)] * 2))
    ranges = Ranges().below("$i", size_of(extent)).between("$j", size_of(low), size_of(high))
    points = [{"A": a, "B": b} for a, b in itertools.product((0, 1, 2, 5), (0, 1, 3))]
    points = [p | {"$i": n} for p in points for n in range(value_of(extent, p))]
    points = [p | {"$j": n} for p in points for n in range(value_of(low, p), value_of(high, p) + 1)]
    divisors = [extent, ("*", 2, extent), ("+", "B", 1), ("max", "A", 1)]
    return draw(trees(["$i", "$j", "A", "B"], divisors)), ranges, points


@settings(max_examples=150)
@given(problems())
def test_no_bound_is_proved_that_a_point_breaks(problem):
    tree, ranges, points = problem
    if values := [value_of(tree, point) for point in points]:
        assert not ranges.nonnegative(size_of(tree) - min(values) - 1)
        assert not ranges.nonnegative(max(values) - 1 - size_of(tree))


@settings(max_examples=150)
@given(problems())
def test_simplifying_keeps_the_value_at_every_point(problem):
    tree, ranges, points = problem
    simple = ranges.simplify(size_of(tree))
    for point in points:
        assert sizes.evaluate(simple, point) == value_of(tree, point), point


@given(st.lists(st.sampled_from([2, 3, 4, A, B, 2 * A]), min_size=3, max_size=3))
def test_the_digits_of_a_joined_index_are_found_again(shape):
    ranges = Ranges()
    for name, extent in zip(["$i", "$j", "$k"], shape, strict=True):
        ranges = ranges.below(name, extent)
    digits = sizes.delinearize(sizes.linearize((i, j, k), shape), shape)
    assert tuple(map(ranges.simplify, digits)) == (i, j, k)


@pytest.mark.parametrize(
    ("index", "extent"),
    [
        (i * B + j, A * B),
        (i % 8, 8),
        (i // 8, sizes.ceildiv(A, 8)),
        (i % B, B),
        (sizes.minimum(i + 3, A - 1), A),
        (A - 1 - i, A),
    ],
    ids=str,
)
def test_what_recipes_need_is_proved(index, extent):
    ranges = Ranges().below("$i", A).below("$j", B)
    assert ranges.within(index, extent)
    assert not ranges.within(index, extent - 1)


def test_a_fact_with_many_minima_is_not_unfolded_into_all_their_cases():
    """It has 2^40 of them. The first few still prove what they did."""
    fact = sizes.total(sizes.minimum(sizes.symbol(f"N{n}"), 1) for n in range(40)) - A
    ranges = Ranges(facts=(fact,))
    assert ranges.nonnegative(fact + 1)
    assert not ranges.nonnegative(fact - 1)
