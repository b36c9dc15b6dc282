"""Plain ops that exporters take from ONNX Runtime where their opset of ONNX lacks them."""

from __future__ import annotations

from tensmith.frontend.graph import Graph
from tensmith.frontend.onnx.node import Node, declares
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value


@declares("ai.onnx.MemcpyFromHost", "ai.onnx.MemcpyToHost")
def _between_devices(g: Graph, n: Node, x: Value) -> Value:
    """A session on a GPU puts these into the model that it saves."""
    return x


@declares("Trilu", upper=1)
def _trilu(g: Graph, n: Node, x: Value, diagonal: Value | None = None) -> list[Value]:
    return n.standard("Trilu", x, diagonal, **n.attributes)


@declares("GridSample", align_corners=0, mode="bilinear", padding_mode="zeros")
def _grid_sample(g: Graph, n: Node, x: Value, grid: Value) -> list[Value]:
    settings = {**n.attributes, "mode": n["mode"].removeprefix("bi")}
    return n.standard("GridSample", x, grid, **settings)


@declares("GatherND")
def _gather_nd(g: Graph, n: Node, x: Value, index: Value) -> list[Value]:
    return n.standard("GatherND", x, index)


@declares("Range")
def _range(g: Graph, n: Node, start: Value, end: Value, step: Value | None = None) -> list[Value]:
    given = start, end, step or g.scalar(1, start.tensor.element)
    return n.standard("Range", *(g.shaped(each, ()) for each in given))


@declares("ExpandDims")
def _expand_dims(g: Graph, n: Node, x: Value, axis: Value) -> Value:
    return g.unsqueeze(x, axes=g.numbers_in(axis))


@declares("CDist", metric="sqeuclidean")
def _distances(g: Graph, n: Node, a: Value, b: Value) -> Value:
    if n["metric"] not in ("euclidean", "sqeuclidean"):
        raise CompileError(f"its metric must be euclidean or sqeuclidean, not '{n['metric']}'")
    gaps = g.sub(g.unsqueeze(a, axes=[1]), b)
    squares = g.reduce(g.mul(gaps, gaps), kind="sum", axes=[2], keepdims=False)
    return g.sqrt(squares) if n["metric"] == "euclidean" else squares
