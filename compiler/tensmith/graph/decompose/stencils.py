"""graph.stencil as arithmetic on shifted copies, each a pad that adds at one end what it crops at
the other. Fusion makes them one kernel, and the map recipe frees its interior of the padding."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence

from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.layers.stencil import PAD_MODES, Grid


def stencil(b: Builder, op: Op, x: Value, velocity: Sequence[Value]) -> Value:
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

    def total(terms: Iterable[Value]) -> Value:
        return functools.reduce(functools.partial(b.graph, "add"), terms)

    if kind == "custom":
        return total(
            scaled(shifted(x, dict(zip(grid.axes, offset, strict=True))), weight)
            for offset, weight in zip(op["offsets"], op["weights"], strict=True)
        )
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
    return total(parts)


def _component(b: Builder, field: Value, at: int) -> Value:
    return b.graph("squeeze", b.graph("slice", field, starts=[at], ends=[at + 1]), axes=[0])
