"""The four queries against plain enumeration: no proof and no witness is ever wrong."""

import itertools
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensmith.analysis import affine
from tensmith.analysis.space import PROVED, Conflict, Declined, Index, Reference, Space
from tensmith_dialect import sizes

A, B, p, i, j = map(sizes.symbol, ["A", "B", "$p", "$i", "$j"])
SIZES = [{"A": a, "B": b} for a, b in itertools.product((0, 1, 2, 5), (0, 1, 3))]
_EXTENTS = st.sampled_from([1, 2, 3, 4, A, B, A + 1, sizes.ceildiv(A, 2)])


def box(*facts, **extents):
    return Space(tuple(Index(f"${n}", 0, e - 1) for n, e in extents.items())).where(*facts)


@st.composite
def nests(draw):
    """A shape, and references near the ones that fill it exactly, all under one parallel `$p`."""
    extents = {"p": draw(_EXTENTS), "i": draw(_EXTENTS), "j": draw(_EXTENTS)}
    order = draw(st.permutations(list(extents)))
    shape = [extents[name] for name in order]
    count = sizes.product(shape)

    def rarely(usual, *others):
        return draw(st.sampled_from([usual] * 2 * len(others) + list(others)))

    def reference(place):
        index = [sizes.symbol(f"${name}") for name in order]
        at = sizes.linearize(index, [rarely(n, n - 1, n + 1, 2 * n) for n in shape])
        at = rarely(at, at + 1, at - 1, count - 1 - at, at // 2, at % 3, p * 5 // 3 + i, 2 * at)
        inner = {name: rarely(extents[name], extents[name] + 1, 1) for name in "ij"}
        facts = rarely((), (count - 1 - at,), (i - 1,), (-i,), (p - j,), (A - B,))
        space = box(*facts, p=extents["p"], **inner)
        return Reference(space, (at,), place == 0 or draw(st.booleans()), (p, place, i, j))

    return [reference(place) for place in range(draw(st.integers(1, 3)))], (count,)


def touches(reference, dims):
    """(cell, time, the value of $p) for each iteration."""
    points = [dims]
    for index in reference.space.indices:
        points = [
            point | {index.name: value}
            for point in points
            for value in range(sizes.evaluate(index.high, point) + 1)
        ]
    for point in points:
        if all(sizes.evaluate(fact, point) >= 0 for fact in reference.space.facts):
            time = tuple(sizes.evaluate(size, point) for size in reference.time)
            yield sizes.evaluate(reference.cell[0], point), time, point["$p"]


def assert_agrees(verdict, bad_cells):
    if verdict == PROVED:
        assert not any(map(bad_cells, SIZES))
    elif isinstance(verdict, Conflict):
        (cell,) = verdict.witness.cell
        assert cell in bad_cells({"A": 1, "B": 1} | verdict.witness.sizes)
    else:
        assert verdict.reason


@settings(max_examples=100)
@given(nests())
def test_bounds(nest):
    (reference, *_), shape = nest

    def outside(dims):
        cells = {cell for cell, _, _ in touches(reference, dims)}
        return cells - set(range(sizes.evaluate(shape[0], dims)))

    assert_agrees(affine.in_bounds(reference, shape), outside)


@settings(max_examples=100)
@given(nests())
def test_races(nest):
    def contested(dims):
        owners, written = defaultdict(set), set()
        for reference in nest[0]:
            for cell, _, owner in touches(reference, dims):
                owners[cell].add(owner)
                written |= {cell} if reference.writes else set()
        return {cell for cell in written if len(owners[cell]) > 1}

    assert_agrees(affine.independent(nest[0], ["$p"]), contested)


@settings(max_examples=100)
@given(nests())
def test_coverage(nest):
    writes, shape = [r for r in nest[0] if r.writes], nest[1]

    def missed(dims):
        written = {cell for write in writes for cell, _, _ in touches(write, dims)}
        return set(range(sizes.evaluate(shape[0], dims))) - written

    assert_agrees(affine.covered(writes, shape, Space()), missed)


@settings(max_examples=100)
@given(nests())
def test_initialization(nest):
    *writes, read = (Reference(r.space, r.cell, True, r.time) for r in nest[0])

    def early(dims):
        first = {}
        for cell, time, _ in sorted(t for write in writes for t in touches(write, dims)):
            first.setdefault(cell, time)
        return {cell for cell, time, _ in touches(read, dims) if first.get(cell, time) >= time}

    assert_agrees(affine.written_before(read, writes), early)


def test_a_proof_that_outgrows_the_sizes_is_declined(monkeypatch):
    width = sizes.symbol("W" * 100)
    write = Reference(box(p=A, i=width), (p * width + i,), True, (0,))
    read = Reference(box(j=A * width), (j,), time=(1,))
    monkeypatch.setattr(sizes, "MAX_SIZE_LENGTH", 100)
    assert isinstance(affine.written_before(read, [write]), Declined)


@pytest.mark.parametrize(
    ("space", "cell"),
    [
        (box(p=A, i=B), (p * B + i,)),
        (box(p=A, i=B), (i * A + p,)),
        (box(p=A, i=B), (A * B - 1 - p * B - i,)),
        (box(A - 1 - 8 * p - i, p=sizes.ceildiv(A, 8), i=8), (8 * p + i,)),
        (box(p=6 * A), (p % 6, p // 6)),
        (box(p=A, i=B), (p // 2, p % 2 + 2 * i)),
        (box(p=B).below("$i", (p + 1) * A // B - p * A // B), (p * A // B + i,)),
    ],
    ids=["rows", "columns", "reversed", "masked", "reshaped", "interleaved", "uneven-shares"],
)
def test_usual_writes_are_proved_apart_for_every_size(space, cell):
    assert affine.is_independent([Reference(space, cell, True)], ["$p"])


def test_a_stride_that_can_be_zero_tells_nothing_apart():
    verdict = affine.independent([Reference(box(p=2, i=1), ((p + i) * A,), True)], ["$p"])
    assert verdict.witness.sizes == {"A": 0}


def test_even_and_odd_cells_are_apart_by_gcd():
    write, read = Reference(box(p=A), (2 * p,), True), Reference(box(p=A, i=A), (2 * i + 1,))
    assert affine.is_independent([write, read], ["$p"])


def test_a_main_loop_and_its_tail_cover_a_row_together():
    main = Reference(box(i=A // 8, j=8), (8 * i + j,), True)
    tail = Reference(box(A % 8 - 1 - j, j=8), (A // 8 * 8 + j,), True)
    assert affine.covered([main, tail], (A,), Space()) == PROVED
    assert isinstance(affine.covered([main], (A,), Space()), Conflict)


def test_a_witness_is_found_at_the_end_of_a_long_loop():
    verdict = affine.in_bounds(Reference(box(p=10**6, i=1000), (1000 * p + i + 1,)), (10**9,))
    assert verdict.witness.iterations == ({"$p": 10**6 - 1, "$i": 999},)


def test_a_position_from_data_gives_no_witness():
    space = Space((Index("$p", 0, 9, opaque=True),))
    assert affine.in_bounds(Reference(space, (p,)), (10,)) == PROVED
    assert affine.in_bounds(Reference(space, (p,)), (9,)) == Declined("it depends on data")


def test_threads_do_not_share_the_state_of_a_proof():
    def ranges():
        return box(A - i - j, i=A + 3, j=B).ranges

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(ranges).result() is not ranges() is ranges()
