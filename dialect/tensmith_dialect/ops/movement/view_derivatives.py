"""The transposes of the views. Each is a map wherever the sizes allow, and so fuses."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial, reduce

from tensmith_dialect import sizes
from tensmith_dialect.backward import Backward, Share, filled, summed, swapped
from tensmith_dialect.ir import Value
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I1, TensorType
from tensmith_dialect.views import OpBuilder, flipped, iota, reshaped, resized, with_shape

from .index_derivatives import added_at

# Up to so many terms are added one by one, which makes a map. More take a reduction or a scatter.
_UNROLLED = 8


def placed(b: OpBuilder, x: Value, axis: int, start: Size, size: Size) -> Value:
    """An axis of `size` zeros with x from `start` on, less what falls outside."""
    after = size - start - x.tensor.shape[axis]
    if start == 0 == after:
        return x
    if isinstance(size, int) and all(isinstance(pad, int) and pad <= 0 for pad in (start, after)):
        return b.graph("slice", x, axes=[axis], starts=[-start], ends=[size - start])
    return b.graph("pad", x, axes=[axis], pads=[start, after])


def part_of(b: OpBuilder, x: Value, axis: int, start: Size, size: Size) -> Value:
    return placed(b, x, axis, -start, size)


def dilated(b: OpBuilder, x: Value, axis: int, step: int) -> Value:
    """With step - 1 zeros after each element."""
    if step == 1:
        return x
    n = x.tensor.shape[axis]
    x = resized(b, reshaped(b, x, axis, axis + 1, n, 1), axis + 1, step)
    return reshaped(b, x, axis, axis + 2, n * step)


def total(b: OpBuilder, terms: Iterable[Value]) -> Value:
    return reduce(partial(b.graph, "add"), terms)


def of_reshape(d: Backward, x: Value) -> Value:
    return with_shape(d.b, d.cotangent, x.tensor.shape)


def of_copy(d: Backward, x: Value) -> Value:
    return d.cotangent


def of_transpose(d: Backward, x: Value) -> Value:
    b, g, rank = d.b, d.cotangent, x.tensor.rank
    order = [axis % rank for axis in d["perm"] or reversed(range(rank))]
    factors = g.op.operands if g.op and g.op.name == "graph.matmul" else ()
    if order == [1, 0] and [each.tensor.rank for each in factors] == [2, 2]:
        # As for the w of `x @ w.T`. The same bits come out in w's own layout.
        return b.graph("matmul", *(swapped(b, each) for each in reversed(factors)))
    return b.graph("transpose", g, perm=[*map(order.index, range(rank))])


def unsliced(b: OpBuilder, g: Value, axis: int, start: Size, step: int, size: Size) -> Value:
    g = dilated(b, g, axis, abs(step))
    if step > 0:
        return placed(b, g, axis, start, size)
    return flipped(b, placed(b, g, axis, size - 1 - start, size), axis)


def of_split(d: Backward, x: Value) -> Value:
    parts = (g or filled(d.b, y.tensor) for g, y in zip(d.cotangents, d.results, strict=True))
    return d.b.graph("concat", *parts, axis=d["axis"])


def of_concat(d: Backward, *parts: Value) -> Sequence[Share]:
    axis = d["axis"] % d.result.tensor.rank
    lengths = [part.tensor.shape[axis] for part in parts]
    return [
        partial(part_of, d.b, d.cotangent, axis, sizes.total(lengths[:at]), length)
        for at, length in enumerate(lengths)
    ]


def of_pad(d: Backward, x: Value, widths: Sequence[tuple[Size, Size]]) -> Sequence[Share]:
    b = d.b

    def of_x() -> Value:
        g = d.cotangent
        if d["mode"] == "constant":
            return b.graph("pad", g, axes=d["axes"], pads=[-pad for pad in d["pads"]])
        for axis, (size, width) in enumerate(zip(x.tensor.shape, widths, strict=True)):
            g = g if width == (0, 0) else _folded(b, g, d["mode"], axis, size, *width)
        return g

    def of_fill() -> Value:
        inside = filled(b, TensorType(x.tensor.shape, I1), True)
        inside = b.graph("pad", inside, axes=d["axes"], pads=d["pads"])
        return b.graph("select", inside, 0, d.cotangent)

    return of_x, of_fill


def _folded(
    b: OpBuilder, g: Value, mode: str, axis: int, n: Size, before: Size, after: Size
) -> Value:
    """Adds each margin to the elements that it repeats."""
    front, back = sizes.maximum(before, 0), sizes.maximum(after, 0)
    if mode == "wrap" and before + after == 0:  # a rotation
        return b.graph("pad", g, axes=[axis], pads=[after, before], mode=mode)
    longest = n - 1 if mode == "reflect" else n
    if mode != "edge" and not all(Ranges().nonnegative(longest - pad) for pad in (front, back)):
        return _by_sources(b, g, mode, axis, n, before, after)
    # For each margin: where it starts in g, its length, and where it goes.
    goes = {"edge": (0, n - 1), "reflect": (1, n - 1 - back), "wrap": (n - front, 0)}[mode]
    terms = [part_of(b, g, axis, before, n)]
    for start, length, to in (before - front, front, goes[0]), (before + n, back, goes[1]):
        if length != 0:
            margin = part_of(b, g, axis, start, length)
            if length != 1 and mode != "wrap":
                margin = summed(b, margin, [axis]) if mode == "edge" else flipped(b, margin, axis)
            terms.append(placed(b, margin, axis, to, n))
    return total(b, terms)


def _by_sources(
    b: OpBuilder, g: Value, mode: str, axis: int, n: Size, before: Size, after: Size
) -> Value:
    """Where a margin may be longer than the axis, padding the indices shows where it goes."""
    shape, length = (*g.tensor.shape[:axis], n, *g.tensor.shape[axis + 1 :]), g.tensor.shape[axis]
    places = iota(b, (n, *[1] * len(shape[axis + 1 :])), 0)
    sources = b.graph("pad", places, axes=[0], pads=[before, after], mode=mode)
    if not (isinstance(before, int) and isinstance(after, int)) or max(before, after) > _UNROLLED:
        sources = with_shape(b, sources, (length,))
        return added_at(b, "scatter", g.tensor.with_shape(shape), sources, g, axis=axis)
    terms = [part_of(b, g, axis, before, n)]
    for at in (*range(before), *(before + n + step for step in range(after))):
        is_source = b.graph("compare", places, part_of(b, sources, 0, at, 1), kind="eq")
        terms.append(b.graph("select", is_source, part_of(b, g, axis, at, 1), 0))
    return total(b, terms)


def overlap_added(
    b: OpBuilder, g: Value, axis: int, step: int, dilation: int, n: Size, start: Size = 0
) -> Value:
    """The transpose of graph.frame: [frames, taps] from `axis` on become one axis of size n, in
    which the first frame lies at `start`.

    A frame is cut into pieces of `step` elements. Piece j of all the frames lie side by side, from
    j * step on, so only as many terms meet as there are pieces.
    """
    frames, taps = g.tensor.shape[axis], sizes.evaluate(g.tensor.shape[axis + 1], {})
    # Pieces begin at multiples of the step, so that a map can split its axis by that.
    lead = start % step if isinstance(start, int) else 0
    pieces = sorted({(lead + tap * dilation) // step for tap in range(taps)})
    start, count = start - lead, pieces[-1] + 1
    g = placed(b, dilated(b, g, axis + 1, dilation), axis + 1, lead, count * step)
    if len(pieces) <= _UNROLLED:
        rows = (part_of(b, g, axis + 1, j * step, step) for j in pieces)
        rows = (reshaped(b, row, axis, axis + 2, frames * step) for row in rows)
        return total(b, [placed(b, next(rows), axis, start + j * step, n) for j in pieces])
    # The pieces that meet lie on an antidiagonal of [frames, count], which is a dilated frame.
    g = placed(b, g, axis, count - 1, frames + 2 * count - 2)
    length = (frames + 2 * count - 2) * count
    g = part_of(b, reshaped(b, g, axis, axis + 2, length, step), axis, count - 1, length)
    g = b.graph("frame", g, axis=axis, size=count, step=count, dilation=count - 1)
    g = summed(b, g, [axis + 1], keepdims=False)
    return placed(b, reshaped(b, g, axis, axis + 2, g.tensor.shape[axis] * step), axis, start, n)


def of_frame(d: Backward, x: Value) -> Value:
    axis = d["axis"] % x.tensor.rank
    return overlap_added(d.b, d.cotangent, axis, d["step"], d["dilation"], x.tensor.shape[axis])
