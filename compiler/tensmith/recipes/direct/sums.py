"""Sums with no matrix in them, such as a depthwise convolution or a pool.

Every operand changes along the result's contiguous axis, so there is no element to broadcast across
a register tile and nothing to pack. The operands are read in place, tap by tap.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

from tensmith.analysis.families import UNROLLED_POOL
from tensmith.analysis.kernel import Kernel
from tensmith.kernel.fixed_order import Reduction
from tensmith.kernel.keys import Keys
from tensmith.kernel.point import Frame, Point
from tensmith.loop.builder import Var
from tensmith.recipes.points import within
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op
from tensmith_dialect.numerics import LANES
from tensmith_dialect.ops.reductions.reduction import identity
from tensmith_dialect.sizes import Shape, Size

# Terms of a chain that stand in the code one after another: a small window, or a large one's row.
_UNROLLED_TERMS = 32
# A larger pool is taken in so many parts. With more, each would skip through too much of the image.
_SUBTREES = 8
_ANY_ORDER = ("max", "min")


def with_taps(frame: Frame, **groups: Sequence[str]) -> Frame:
    """`regroup`, where each summed axis stays one of its own."""
    taps = {f"tap{at}": [axis] for at, axis in enumerate(frame.kernel.summed)}
    return frame.regroup(**groups, **taps)


def is_unrolled(kernel: Kernel) -> bool:
    (op,) = kernel.sums
    most = _UNROLLED_TERMS if op.name == "kernel.contract" else UNROLLED_POOL
    return sizes.at_most(kernel.count(kernel.summed), min(most, op["block"]))


def is_clipped(kernel: Kernel) -> bool:
    """Whether it is a pool whose loops take one tap at a time."""
    (op,) = kernel.sums
    if op.name == "kernel.contract" or is_unrolled(kernel):
        return False
    most = min(_SUBTREES * _UNROLLED_TERMS, op["block"])
    return op["kind"] in _ANY_ORDER or not sizes.at_most(kernel.count(kernel.summed), most)


def write_directly(points: Sequence[Point], repeated: Size = 0) -> None:
    """Sums and stores the points side by side. Neighbouring windows then share their loads.
    The first few may be `repeated` ones, which are stored already."""
    kernel = points[0].frame.kernel
    (op,) = kernel.sums
    if op.name == "kernel.contract":
        sums = _chains(op, points)
    elif not (is_unrolled(kernel) or is_clipped(kernel)):
        sums = _by_subtrees(op, points)
    else:
        sums = [(_tree if is_unrolled(kernel) else _clipped)(op, point) for point in points]
    for at, (point, total) in enumerate(zip(points, sums, strict=True)):
        point.values[op.result] = total
        for _ in point.frame.b.when(at - repeated):
            point.write()


def _taps(kernel: Kernel) -> list[int]:
    return [sizes.evaluate(kernel.extents[axis], {}) for axis in kernel.summed]


def _at_tap(point: Point, tap: Shape) -> Point:
    names = (axis.removeprefix("$") for axis in point.frame.kernel.summed)
    return point.at(**dict(zip(names, tap, strict=True)))


def _chains(op: Op, points: Sequence[Point]) -> list[Var]:
    b, (left, right), taps = points[0].frame.b, op.operands, _taps(points[0].frame.kernel)
    element, length, block = left.tensor.element, math.prod(taps), op["block"]
    b.multiplies_in("scalar")
    # A run of terms is unrolled: the innermost axes, or a part of a long one.
    run = max(
        n for n in itertools.accumulate([1, *taps[::-1]], operator.mul) if n <= _UNROLLED_TERMS
    )
    run = run if run > 1 or length == 1 else _UNROLLED_TERMS // 2

    def chain(start: Size, stop: Size) -> list[Var]:
        sums = [b.constant(0, element, point.lanes) for point in points]

        def extend(k: Size) -> None:
            tap = [b.ranges.simplify(digit) for digit in sizes.delinearize(k, taps)]
            for at, point in enumerate(points):
                here = _at_tap(point, tuple(tap))
                sums[at] = here.frame.multiply_add(here[left], here[right], sums[at])

        first, last = sizes.ceildiv(start, run), stop // run
        head = sizes.minimum(first * run, stop)
        for k in b.range(head, start, carry=sums, hint="tap"):
            extend(k)
        for number in b.range(last, first, carry=sums, hint="run"):
            for k in range(run):
                extend(number * run + k)
        for k in b.range(stop, sizes.maximum(last * run, head), carry=sums, hint="tap"):
            extend(k)
        return sums

    if length <= block:
        return chain(0, length)
    totals = [b.constant(-0.0, element, point.lanes) for point in points]  # -0 + x is x
    for number in b.range(-(-length // block), carry=totals, hint="block"):
        stop = b.let("stop", sizes.minimum((number + 1) * block, length), 1, length)
        totals[:] = map(operator.add, totals, chain(number * block, stop))
    return totals


def _by_lines(op: Op, point: Point) -> Var:
    """Integers join in any order. So each line across the way that the window slides comes first,
    and neighbouring windows share it."""
    kernel, (term,) = point.frame.kernel, op.operands
    join, taps = Reduction(point.frame.b, op["kind"], term.tensor.element).join, _taps(kernel)
    in_lanes = any(kernel.stride(read, kernel.summed[-1]) == 1 for read in kernel.reads(term))
    lines = defaultdict[int, list[Var]](list)
    for tap in itertools.product(*map(range, taps)):
        line = lines[tap[0 if in_lanes else -1]]
        line.append(_at_tap(point, tap)[term].widened(point.lanes))
    return reduce(join, (reduce(join, line) for line in lines.values()))


def _tree(op: Op, point: Point) -> Var:
    if op.result.tensor.element.is_integer:
        return _by_lines(op, point)
    every = itertools.product(*map(range, _taps(point.frame.kernel)))
    keys = Keys.of(b := point.frame.b, op)
    terms = [keys.encode(_at_tap(point, tap)[op.operands[0]]) for tap in every]
    reduction = replace(Reduction.of(b, op, len(terms), point.lanes), element=keys.element)
    return keys.decode(reduction.in_registers(terms))


def _by_subtrees(op: Op, points: Sequence[Point]) -> list[Var]:
    """A loop over the fixed order's subtrees, each of which takes every few taps in registers.
    What a window reads in one step, its neighbour finds in the cache in the next."""
    b, taps, width = points[0].frame.b, _taps(points[0].frame.kernel), points[0].lanes
    reduction = Reduction.of(b, op, length := math.prod(taps), width)
    subtrees = [b.alloc(_SUBTREES * width, reduction.element, "subtrees") for _ in points]

    def place(subtree: Size) -> Size:
        return subtree * width + reduction.lane

    for first in b.range(_SUBTREES, hint="subtree"):
        steps = range(0, length, _SUBTREES)
        own = [b.digits(sizes.minimum(first + k, length - 1), taps, "tap") for k in steps]
        has_last = b.holds(length - 1 - first - steps[-1])
        for point, totals in zip(points, subtrees, strict=True):
            *terms, last = (_at_tap(point, tap)[op.operands[0]] for tap in own)
            terms.append(b.select(has_last, last, reduction.identity(width)))
            b.store(totals, place(first), reduction.in_registers(terms, _SUBTREES))
    places = [*map(place, range(_SUBTREES))]
    return [reduction.tree([b.load(totals, at, width) for at in places]) for totals in subtrees]


def _padding_of(kernel: Kernel, op: Op) -> Shape:
    """The conditions without which a term is the reduction's identity."""
    term = op.operands[0].op
    while term and term.name == "graph.cast" and term.result.tensor.element.is_float:
        term = term.operands[0].op
    match [x.op for x in term.operands] if term and term.name == "graph.select" else []:
        case [Op(name="kernel.holds") as holds, _, Op(name="graph.constant") as fill]:
            if fill["value"].elements[0] == identity(op["kind"], op.result.tensor.element):
                return kernel.accesses[holds].where
    return ()


def _inside_image(op: Op, point: Point) -> tuple[Point, list[Size], list[Size]]:
    """Along each axis, where the taps that are no padding start and stop, as far as all lanes
    agree on that. The point is for those taps, and does not check them again."""
    b, kernel, assumed = point.frame.b, point.frame.kernel, []
    stops: list[Size] = [*_taps(kernel)]
    starts: list[Size] = [0] * len(stops)
    unknown = {*kernel.summed, *kernel.positions}
    for condition in _padding_of(kernel, op):
        for at, axis in enumerate(kernel.summed):
            slope, rest = sizes.linear_in(sizes.substitute(condition, point.names), axis) or (0, 0)
            if (
                not (isinstance(slope, int) and slope)
                or b.varies(rest)
                or sizes.names(rest) & unknown
            ):
                continue
            assumed.append(condition)
            if slope > 0:
                starts[at] = sizes.maximum(starts[at], -(rest // slope))
            else:
                stops[at] = sizes.minimum(stops[at], rest // -slope + 1)
    return within(point, kernel.assuming(assumed)), starts, stops


def _clipped(op: Op, point: Point) -> Var:
    """A large window. Joining the identity changes no bit, so the loops leave out the padding,
    however much of the window it is."""
    b, taps, width = point.frame.b, _taps(point.frame.kernel), point.lanes
    (point, starts, stops), length = _inside_image(op, point), math.prod(taps)
    reduction = Reduction.of(b, op, length, width)

    def terms(
        start: Size, stop: Size, carry: list[Var] | None = None, tap: Shape = ()
    ) -> Iterator[tuple[Size, Var]]:
        """Those from `start` to `stop` under the outer axes' `tap`, with their places."""
        if len(tap) == len(taps):
            yield -start, _at_tap(point, tap)[op.operands[0]]
            return
        at, pitch = len(tap), math.prod(taps[len(tap) + 1 :])
        first = b.let("first", sizes.maximum(starts[at], start // pitch))
        last = b.let("last", sizes.minimum(stops[at], sizes.ceildiv(stop, pitch)), None, taps[at])
        # A load without its guard cannot move out of a branch.
        for _ in b.when(last - first - 1, carry=carry):
            for step in b.range(last, first, carry=carry, hint="tap"):
                yield from terms(start - step * pitch, stop - step * pitch, carry, (*tap, step))

    if op["kind"] in _ANY_ORDER:  # one chain will do
        keys = Keys.of(b, op)
        reduction = replace(reduction, element=keys.element)
        extreme = [reduction.identity(width)]
        for _, term in terms(0, length, extreme):
            extreme[0] = reduction.join(extreme[0], keys.encode(term))
        return keys.decode(extreme[0])

    if length > op["block"]:
        rows = b.let("rows", sizes.maximum(stops[0], 0), 0, taps[0])
        reduction = replace(reduction, length=rows * (length // taps[0]))
    lanes = b.alloc(LANES * width, reduction.element, "lanes")  # those of the fixed order

    def place(k: Size) -> Size:
        return k % LANES * width + reduction.lane

    def reduce_block(start: Size, count: Size) -> Var:
        for k in range(LANES):
            b.store(lanes, place(k), reduction.identity(width))
        for at, term in terms(start, start + count):
            b.store(lanes, place(at), reduction.join(b.load(lanes, place(at), width), term))
        return reduction.tree([b.load(lanes, place(k), width) for k in range(LANES)])

    return reduction.over_blocks(reduce_block)
