"""A convolution's gradient for its filters. It is a separate op so that the layout pass sees it."""

from __future__ import annotations

import itertools
import math

import numpy as np

from tensmith_dialect import sizes
from tensmith_dialect.attributes import POSITIVE
from tensmith_dialect.definition import Concrete, Definition
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.numerics import IMAGES, ErrorModel, Probe
from tensmith_dialect.ops.arithmetic import convert, widen
from tensmith_dialect.ops.products.contraction import IN_BLOCKS
from tensmith_dialect.site import Site
from tensmith_dialect.types import FLOATS, Array, TensorType
from tensmith_dialect.views import OpBuilder, moved, padded, reshaped, with_shape

from .convolution import WINDOWED, is_padded
from .window_derivatives import of_filter_gradient
from .windows import frames_last, stated_window

FILTER_GRADIENT = "graph.conv_filter_gradient"


def _infer(site: Site) -> TensorType:
    (x, dy), groups = site.tensors, site["group"]
    site.element(site.tensors, FLOATS)
    if not 3 <= x.rank == dy.rank <= 5:
        raise CompileError("it takes two batches of 1-D to 3-D images, of the same rank")
    window = stated_window(site.attributes, x.shape)
    site.unify(x.shape[0], dy.shape[0], f"{x} and {dy} must have as many images")
    for channels in x.shape[1], dy.shape[1]:
        site.unify(channels % groups, 0, "the groups must share the channels evenly")
    for room, stride, moves in zip(window.room(x.shape), window.strides, dy.shape[2:], strict=True):
        site.at_least(room, 0, "the filter must fit in the padded image")
        site.unify(room // stride + 1, moves, f"{dy} needs one pixel for each window")
    return x.with_shape((dy.shape[1], x.shape[1] // groups, *window.taps))


def _reference(op: Concrete, x: Array, dy: Array) -> Array:
    window, groups = stated_window(op.attributes, x.shape), op["group"]
    x = np.pad(widen(x), [(0, 0), (0, 0), *zip(window.before, window.after, strict=True)])

    def rows(images: Array) -> Array:
        depth = len(dy) * math.prod(dy.shape[2:])
        return images.swapaxes(0, 1).reshape(groups, images.shape[1] // groups, depth)

    taps = itertools.product(*map(range, window.taps))
    seen = (rows(x[:, :, *window.reach(tap, dy.shape[2:])]) for tap in taps)
    sums = [rows(widen(dy)) @ each.swapaxes(1, 2) for each in seen]
    return convert(np.stack(sums, -1).reshape(op.shape), op.element)


def _bound(e: ErrorModel) -> Array:
    dy = e.inputs[1]
    return e.products(len(dy) * math.prod(dy.shape[2:]))


def _as_product(b: OpBuilder, op: Op, x: Value, dy: Value) -> Value:
    """For each group, one product whose depth is all the places of all the images. Its rows
    have the channels inside the taps, so that neighbours read neighbouring cells of the image."""
    window, groups = stated_window(op.attributes, x.tensor.shape), op["group"]
    if is_padded(op):
        x = padded(b, x, [*window.before, *window.after])
        return b.graph(
            "conv_filter_gradient", x, dy, **op.meaning | {"pads": None, "auto_pad": None}
        )
    (outputs, inputs, *taps), (batch, _, *moves) = op.result.tensor.shape, dy.tensor.shape
    depth, area = batch * sizes.product(moves), sizes.product(taps)
    seen = reshaped(b, frames_last(b, x, window), 0, 1 + len(moves), depth)
    seen = reshaped(b, reshaped(b, seen, 1, 1 + len(taps), area), 2, 3, groups, inputs)
    seen = reshaped(b, b.graph("transpose", seen, perm=[2, 1, 3, 0]), 1, 3, area * inputs)
    dy = moved(b, with_shape(b, moved(b, dy, 1, -1), (depth, groups, outputs // groups)), 1, 0)
    sums = moved(b, b.graph("materialize", b.graph("matmul", seen, dy)), 2, 1)
    return moved(b, with_shape(b, sums, (outputs, *taps, inputs)), -1, 1)


_ATTRIBUTES = {**WINDOWED, "group": POSITIVE.optional(1)}

# fmt: off
OPS = (
    Definition(FILTER_GRADIENT,
               "The gradient of a `conv` of `x` for its filters, where `dy` is that of its result. "
               "Each sum runs over the images, and inside each over the windows.",
               ("x", "dy"), _infer, _reference, _ATTRIBUTES, form="composite",
               promises=[IN_BLOCKS], bound=_bound,
               probes=[Probe(["N 4 H W", "N 6 H W-1"],
                             {"kernel_shape": [3, 2], "group": 2, "pads": [1, 0, 1, 0]}, IMAGES)],
               decompose=_as_product, derivative=of_filter_gradient),
)
# fmt: on
