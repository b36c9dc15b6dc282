"""Finite differences on a regular grid."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensmith_dialect.attributes import FLOAT, INTEGERS, Attribute, choice, list_of
from tensmith_dialect.backward import THROUGH_PARTS
from tensmith_dialect.definition import Concrete, Definition
from tensmith_dialect.errors import CompileError, counted
from tensmith_dialect.ir import Attributes, Op, Value
from tensmith_dialect.numerics import ErrorModel, Probe, Promise, finite_magnitude
from tensmith_dialect.ops.arithmetic import convert, widen
from tensmith_dialect.ops.movement.view_derivatives import total
from tensmith_dialect.site import Site, normal_axes
from tensmith_dialect.types import FLOATS, Array, TensorType
from tensmith_dialect.views import OpBuilder

# What lies beyond the grid, as a mode of graph.pad and of NumPy's.
PAD_MODES = {"zero": "constant", "clamp": "edge", "reflect": "reflect", "periodic": "wrap"}
# Each tap is code of its own. A larger window is a convolution.
_MAX_TAPS, _MAX_REACH = 343, 2**16
_NUMBERS = list_of(FLOAT, "a list of numbers")
_SPACING = Attribute(
    "a number or a list of numbers", lambda v: _NUMBERS.convert(v) or _NUMBERS.convert([v])
)
_OFFSETS = list_of(
    Attribute("", lambda v: INTEGERS.convert(v) or INTEGERS.convert([v])),
    "a list of offsets, each with an integer for each axis",
)


@dataclass(frozen=True)
class Grid:
    """The axes that differences run along. They do not count a vector field's leading axis."""

    axes: tuple[int, ...]
    spacing: tuple[float, ...]

    @staticmethod
    def of(attributes: Attributes, rank: int) -> Grid:
        rank -= attributes["kind"] == "divergence"
        axes = normal_axes(range(rank) if attributes["axes"] is None else attributes["axes"], rank)
        if not axes:
            raise CompileError("it needs an axis to run along")
        spacing = attributes["spacing"] or (1.0,)
        if len(spacing) not in (1, len(axes)) or not all(1e-150 < h < 1e150 for h in spacing):
            raise CompileError(f"'spacing' must be one positive number, or {len(axes)}")
        return Grid(axes, spacing * (len(axes) // len(spacing)))


def _check_taps(site: Site, grid: Grid) -> None:
    offsets, weights = site["offsets"], site["weights"]
    if site["kind"] != "custom":
        if offsets is not None or weights is not None:
            raise CompileError("""'offsets' and 'weights' go only with kind = "custom\"""")
        return
    if not offsets or len(offsets) != len(weights or ()) or len(offsets) > _MAX_TAPS:
        raise CompileError(f"it needs as many 'weights' as 'offsets', from 1 to {_MAX_TAPS}")
    if any(len(offset) != len(grid.axes) for offset in offsets):
        raise CompileError(f"each offset needs {counted(len(grid.axes), 'integer')}, one an axis")
    if any(abs(step) > _MAX_REACH for offset in offsets for step in offset):
        raise CompileError(f"an offset reaches at most {_MAX_REACH} cells")
    if not all(map(math.isfinite, weights)) or site["spacing"] is not None:
        raise CompileError("its weights must be finite, and take the place of 'spacing'")


def _infer(site: Site) -> TensorType:
    (x, *velocity), kind = site.tensors, site["kind"]
    site.element(site.tensors, FLOATS)
    if bool(velocity) != (kind == "advection"):
        raise CompileError('kind = "advection" takes a velocity, and no other does')
    grid = Grid.of(site.attributes, x.rank)
    _check_taps(site, grid)
    for field in [x] if kind == "divergence" else velocity:
        reason = f"the leading axis of {field} must have a component for each of the axes"
        site.unify(field.shape[0] if field.rank else 0, len(grid.axes), reason)
    for field in velocity:
        reason = f"each component of {field} must broadcast to {x}"
        if field.rank > x.rank + 1:
            raise CompileError(reason)
        for given, size in zip(field.shape[:0:-1], x.shape[::-1], strict=False):
            site.unify(size if given == 1 else given, size, reason)
    shapes = {"gradient": (len(grid.axes), *x.shape), "divergence": x.shape[1:]}
    return x.with_shape(shapes.get(kind, x.shape))


def weighted_sums(
    attributes: Attributes, arrays: Sequence[Array], term: Callable[[Any, Array], Array]
) -> Array:
    """The stencil, where `term(weight, cells)` is one tap's share."""
    (x, *velocity), grid = arrays, Grid.of(attributes, arrays[0].ndim)
    mode: Any = PAD_MODES[attributes["boundary"]]

    def shifted(u: Array, axis: int, step: int) -> Array:
        if not u.size:
            return u
        widths = [(abs(step),) * 2 if at == axis else (0, 0) for at in range(u.ndim)]
        return np.pad(u, widths, mode).take(np.arange(u.shape[axis]) + abs(step) + step, axis)

    def along(u: Array, axis: int, taps: dict[int, Any]) -> Array:
        return np.asarray(sum(term(w, shifted(u, axis, step)) for step, w in taps.items()))

    if attributes["kind"] == "custom":
        total = np.zeros(x.shape)
        for offset, weight in zip(attributes["offsets"], attributes["weights"], strict=True):
            cells = x
            for axis, step in zip(grid.axes, offset, strict=True):
                cells = shifted(cells, axis, step)
            total += term(weight, cells)
        return total
    parts = []
    for at, (axis, h) in enumerate(zip(grid.axes, grid.spacing, strict=True)):
        match attributes["kind"]:
            case "laplacian":
                parts.append(along(x, axis, {-1: h**-2, 0: -2 * h**-2, 1: h**-2}))
            case "gradient" | "divergence" as kind:
                u = x if kind == "gradient" else x[at]
                parts.append(along(u, axis, {-1: -0.5 / h, 1: 0.5 / h}))
            case _:
                behind, ahead = (along(x, axis, {n: 1 / h, n - 1: -1 / h}) for n in (0, 1))
                parts.append(term(velocity[0][at], np.where(velocity[0][at] > 0, behind, ahead)))
    return np.stack(parts) if attributes["kind"] == "gradient" else np.asarray(sum(parts))


def _stencil(op: Concrete, *arrays: Array) -> Array:
    return convert(weighted_sums(op.attributes, [*map(widen, arrays)], np.multiply), op.element)


def _bound(e: ErrorModel) -> Array:
    """The ulps are of the terms' magnitudes, beside one for each term."""

    def magnitudes(least: float) -> Array:
        def term(weight: Array, x: Array) -> Any:
            return np.maximum(finite_magnitude(weight), least) * finite_magnitude(x)

        return weighted_sums(e.attributes, e.inputs, term)

    terms = len(e.attributes["weights"] or ()) + e.expected.ndim
    steps = (e.ulps + terms) * (4 if e.is_double else 2)
    faint = e.tiny * (steps + sum(finite_magnitude(v).sum(0) for v in e.inputs[1:]))
    return e.unless_overflow(steps * e.unit * magnitudes(0) + faint, magnitudes(1))


def _decompose(b: OpBuilder, op: Op, x: Value, *velocity: Value) -> Value:
    """Arithmetic on shifted copies, each a pad that adds at one end what it crops at the other.
    Fusion makes them one kernel, and the map recipe frees its interior of the padding."""
    grid, kind = Grid.of(op.attributes, x.tensor.rank), op["kind"]
    if x.tensor.count == 0:
        return b.graph("reshape", x, shape=op.result.tensor.shape, allowzero=True)

    def shifted(u: Value, steps: Mapping[int, int]) -> Value:
        steps = {axis: step for axis, step in steps.items() if step}
        pads = [*(-step for step in steps.values()), *steps.values()]
        mode = PAD_MODES[op["boundary"]]
        return b.graph("pad", u, axes=[*steps], pads=pads, mode=mode) if steps else u

    def scaled(u: Value, factor: float) -> Value:
        return u if factor == 1 else b.graph("mul", u, factor)

    if kind == "custom":
        taps = (
            scaled(shifted(x, dict(zip(grid.axes, offset, strict=True))), weight)
            for offset, weight in zip(op["offsets"], op["weights"], strict=True)
        )
        return total(b, taps)
    parts = []
    for at, (axis, h) in enumerate(zip(grid.axes, grid.spacing, strict=True)):
        u = _component(b, x, at) if kind == "divergence" else x
        behind, ahead = (shifted(u, {axis: step}) for step in (-1, 1))
        if kind == "laplacian":
            second = b.graph("sub", b.graph("add", behind, ahead), b.graph("add", u, u))
            parts.append(scaled(second, h**-2))
        elif kind == "advection":
            speed = _component(b, velocity[0], at)
            sides = b.graph("sub", u, behind), b.graph("sub", ahead, u)
            upwind = b.graph("select", b.graph("compare", speed, 0, kind="gt"), *sides)
            parts.append(b.graph("mul", speed, scaled(upwind, 1 / h)))
        else:
            parts.append(scaled(b.graph("sub", ahead, behind), 0.5 / h))
    if kind == "gradient":
        return b.graph("concat", *(b.graph("unsqueeze", x, axes=[0]) for x in parts), axis=0)
    return total(b, parts)


def _component(b: OpBuilder, field: Value, at: int) -> Value:
    return b.graph("squeeze", b.graph("slice", field, starts=[at], ends=[at + 1]), axes=[0])


# fmt: off
OPS = (
    Definition("graph.stencil",
               "Finite differences along `axes`: the Laplacian, the central gradient (components "
               "on a new leading axis) and divergence (of such a field), upwind advection v . "
               "grad x, or the sum of `weights` times the cells at `offsets`.", ("x", "velocity?"),
               _infer, _stencil,
               {"kind": choice("laplacian", "gradient", "divergence", "advection", "custom"),
                "axes": INTEGERS.optional(), "boundary": choice(*PAD_MODES).optional("zero"),
                "spacing": _SPACING.optional(), "offsets": _OFFSETS.optional(),
                "weights": _NUMBERS.optional()}, form="composite",
               promises=[Promise("map", "none", 4)], bound=_bound,
               probes=[Probe(["M N"], {"kind": "laplacian", "spacing": [0.3, 2]}),
                       Probe(["M N", "2 1 N"], {"kind": "advection", "boundary": "periodic"})],
               decompose=_decompose, derivative=THROUGH_PARTS),
)
# fmt: on
