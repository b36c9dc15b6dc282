"""Non-maximum suppression of boxes, as ONNX defines it.

A compaction lists the positions of the scores that pass the threshold. They fall into groups, one
for each image and class. `routine.suppress` picks from each group, and a second compaction closes
the gaps. Only the first step visits every score, and nothing holds a number for each pair.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensmith_dialect.attributes import BOOL
from tensmith_dialect.backward import ZERO
from tensmith_dialect.definition import Concrete, Definition
from tensmith_dialect.errors import CompileError
from tensmith_dialect.forms import Routine
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.numerics import Probe, exact, sizes_of
from tensmith_dialect.site import Site
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import F64, FLOATS, I1, I64, INTEGRAL, UI8, UI64, Array, TensorType
from tensmith_dialect.views import OpBuilder, cast, iota, row_sums, with_shape

from .compaction import binding_op, bound_size, compacted, coordinates, flat, size_of, taken

_CENTERED = "center_point_box"
_FORMAT = {_CENTERED: BOOL.optional(False)}
# A guess: a dozen for each of a few dozen kept boxes that a candidate is compared with.
_OPERATIONS_PER_BOX = 512
# A pointwise op by its name, on tensors or on a kernel's scalars and vectors.
Apply = Callable[..., Any]


class Box(NamedTuple):
    top: Any
    left: Any
    bottom: Any
    right: Any
    area: Any

    @staticmethod
    def of(apply: Apply, numbers: Sequence[Any], is_centered: bool) -> Box:
        near, far = numbers[:2], numbers[2:]
        if is_centered:
            far = [apply("mul", extent, 0.5) for extent in far]
        ends = ("sub", "add") if is_centered else ("min", "max")
        top, left, bottom, right = (
            apply(end, *pair) for end in ends for pair in zip(near, far, strict=True)
        )
        area = apply("mul", apply("sub", bottom, top), apply("sub", right, left))
        return Box(top, left, bottom, right, area)

    def overlaps(self, apply: Apply, other: Box, threshold: Any) -> Any:
        """A NaN among the corners reaches the area, so a plain selection serves as the maximum."""

        def above(x: Any, y: Any) -> Any:
            return apply("compare", x, y, kind="gt")

        def shared(low: Any, high: Any, other_low: Any, other_high: Any) -> Any:
            end = apply("select", above(other_high, high), high, other_high)
            return apply("sub", end, apply("select", above(low, other_low), low, other_low))

        height = shared(self.top, self.bottom, other.top, other.bottom)
        width = shared(self.left, self.right, other.left, other.right)
        both = apply("mul", height, width)
        ratio = apply("div", both, apply("sub", apply("add", self.area, other.area), both))
        return apply(
            "and", apply("and", above(height, 0), above(width, 0)), above(ratio, threshold)
        )


def _check_boxes(site: Site) -> None:
    boxes, scores = site.tensors[:2]
    site.element([boxes, scores], FLOATS)
    if (boxes.rank, scores.rank) != (3, 3):
        raise CompileError("it takes boxes [images, boxes, 4] and scores [images, classes, boxes]")
    reason = "each box of each image needs 4 numbers, and a score in each class"
    site.unify_shapes(boxes.shape, (scores.shape[0], scores.shape[2], 4), reason)
    site.at_least(2**32 - 1, scores.shape[2], "an image must have fewer than 2^32 boxes")


def _infer(site: Site) -> TensorType:
    _check_boxes(site)
    for limit, kinds in zip(site.tensors[2:], (INTEGRAL, FLOATS, FLOATS), strict=False):
        site.element([limit], kinds)
        site.unify(limit.count, 1, "the limit and the thresholds are single numbers")
    return TensorType((bound_size(site, 0), 3), I64)


def _infer_suppress(site: Site) -> TensorType:
    _check_boxes(site)
    _, scores, limit, threshold, candidates = site.tensors
    scalars = TensorType((), I64), scores.with_shape(())
    if (limit, threshold) != scalars or candidates != TensorType((candidates.count,), I64):
        raise CompileError(f"it takes a {scalars[0]}, a {scalars[1]} and a vector of i64")
    return candidates


def _kept(op: Concrete, boxes: Array, scores: Array, limit: Array, threshold: Array) -> list[int]:
    """Of one group's boxes."""
    near, far = boxes[:, :2], boxes[:, 2:]
    low, high = np.minimum(near, far), np.maximum(near, far)
    if op[_CENTERED]:
        low, high = near - far / 2, near + far / 2
    areas, kept = (high - low).prod(1), list[int]()
    for at in np.argsort(-scores, stable=True):
        if len(kept) >= limit.item():
            break
        sides = np.minimum(high[kept], high[at]) - np.maximum(low[kept], low[at])
        ratios = sides.prod(1) / (areas[kept] + areas[at] - sides.prod(1))
        if not np.any((sides > 0).all(1) & (ratios > threshold)):
            kept.append(at)
    return kept


def _reference(op: Concrete, boxes: Array, scores: Array, limit: Array, *given: Array) -> Array:
    real = np.float64 if boxes.dtype == F64.dtype else np.float32
    overlap, *least = (x.reshape(()).astype(real) for x in given)
    boxes, scores, rows = boxes.astype(real), scores.astype(real), []
    for image, kind in np.ndindex(scores.shape[:2]):
        own = scores[image, kind]
        (passed,) = np.nonzero(own > least[0] if least else ~np.isnan(own))
        kept = passed[_kept(op, boxes[image, passed], own[passed], limit, overlap)]
        rows += [(image, kind, box) for box in kept]
    return np.array(rows, np.int64).reshape(-1, 3)


def _suppress(op: Concrete, boxes: Array, scores: Array, *rest: Array) -> Array:
    *limits, candidates = rest
    picks, groups = np.full_like(candidates, -1), candidates // max(scores.shape[2], 1)
    for group, first in zip(*np.unique(groups, return_index=True), strict=True):
        own = candidates[groups == group]
        image, kind, box = np.unravel_index(own, scores.shape)
        kept = own[_kept(op, boxes[image, box], scores[image, kind, box], *limits)]
        picks[first : first + len(kept)] = kept
    return picks


def _decompose(b: OpBuilder, op: Op, boxes: Value, scores: Value, *limits: Value) -> Value:
    limit, *thresholds = (with_shape(b, x, ()) for x in limits)
    overlap, *least = (cast(b, x, scores.tensor.element) for x in thresholds)
    if limit.tensor.element is UI64:
        limit = b.graph("min", limit, I64.limits[1])
    floor = least[0] if least else -math.inf  # which every score but NaN reaches
    passes = b.graph("compare", scores, floor, kind="gt" if least else "ge")
    candidates = compacted(b, flat(b, passes), b.fresh_size("candidates"))
    operands = [boxes, scores, cast(b, limit, I64), overlap, candidates]
    picks = b.create("routine.suppress", operands, {_CENTERED: op[_CENTERED]}).result
    kept = compacted(b, b.graph("compare", picks, 0, kind="ge"), size_of(op), picks)
    return coordinates(b, kept, scores.tensor.shape, 1)


def _place_by_place(b: OpBuilder, op: Op, boxes: Value, scores: Value, *rest: Value) -> Value:
    """A loop that fills one place of the result in each step, with its group's best box left."""
    (limit, threshold, candidates), (images, classes, count) = rest, scores.tensor.shape
    places = iota(b, candidates.tensor.shape, 0)

    def size(of: Size) -> Value:
        return b.graph("size", of=of)

    def both(mask: Value, x: Value, y: Value | float, kind: str = "eq") -> Value:
        return b.graph("and", mask, b.graph("compare", x, y, kind=kind))

    groups = b.graph("div", candidates, size(count))
    box = b.graph("rem", candidates, size(count))
    rows = b.graph("fma", b.graph("div", groups, size(classes)), size(count), box)
    corners = taken(b, with_shape(b, boxes, (images * count, 4)), rows)
    every = Box.of(b.graph, [taken(b, corners, size(at), 1) for at in range(4)], op[_CENTERED])
    scores = taken(b, flat(b, scores), candidates)

    def fill(step: Value, picks: Value, left: Value) -> list[Value]:
        same = b.graph("compare", groups, taken(b, groups, step), kind="eq")
        rank = row_sums(b, cast(b, both(same, places, step, "lt"), I64))
        rivals = both(b.graph("and", same, left), rank, limit, "lt")
        top = b.graph("reduce", b.graph("select", rivals, scores, -math.inf), kind="max")
        tied = b.graph("select", both(rivals, scores, top), places, I64.limits[1])
        best = b.graph("reduce", tied, kind="min", keepdims=False)
        beaten = Box(*(taken(b, part, best) for part in every)).overlaps(b.graph, every, threshold)
        done = b.graph("or", both(rivals, places, best), b.graph("and", rivals, beaten))
        is_here = both(b.graph("compare", places, step, kind="eq"), best, I64.limits[1], "lt")
        picks = b.graph("select", is_here, taken(b, candidates, best), picks)
        return [picks, b.graph("xor", left, done)]

    undecided = (-1, I64), (1, I1)
    start = [b.graph("broadcast", b.scalar(*x), shape=places.tensor.shape) for x in undecided]
    return b.repeat(places.tensor.count, start, fill)[0]


# fmt: off
OPS = (
    binding_op("non_max_suppression",
               "For each image and class, takes boxes by descending score: at most `limit` of "
               "those above `score_threshold`, and none whose intersection over union with one "
               "already taken is above `iou_threshold`. It gives the i64 rows (image, class, box).",
               "boxes scores limit iou_threshold score_threshold?", _infer, _reference,
               attributes=_FORMAT, promises=[exact("greedy")],
               literals={2: I64}, decompose=_decompose, derivative=ZERO,
               probes=[Probe(["M N 4", "M 2 N", "", "", ""], {"binds": ["K"]},
                             sizes_of("MN", (0, 3), (1, 0), (1, 1), (5, 70)), {2: UI8})]),
    Definition("routine.suppress",
               "Non-maximum suppression among `candidates`, which are ascending flat indices of "
               "scores. For each image and class, the result has the kept ones in place of its "
               "candidates, padded with -1.",
               ("boxes", "scores", "limit", "threshold", "candidates"), _infer_suppress, _suppress,
               _FORMAT, form="routine", promises=[exact("greedy")], decompose=_place_by_place,
               routine=Routine(lambda op: _OPERATIONS_PER_BOX * op.result.tensor.count)),
)
# fmt: on
