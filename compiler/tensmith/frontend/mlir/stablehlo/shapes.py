"""The ops that move elements. Each `dynamic_` form takes as operands what the other states."""

from __future__ import annotations

from collections.abc import Sequence

from tensmith.frontend.mlir.broadcasts import Broadcasting
from tensmith.frontend.mlir.nodes import Node
from tensmith.frontend.mlir.translate import Translator, importer
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.types import I64, TensorType
from tensmith_dialect.views import flipped, reshaped


def result_shape(t: Translator, n: Node, given: Value | None, result: int = 0) -> Shape:
    if given is not None:
        return t.g.sizes_in(given, signed=False)
    if None in (type := n.results[result].type).shape:
        raise CompileError(f"nothing gives the sizes of its {type.text}")
    return tuple(size or 0 for size in type.shape)


@importer("stablehlo.reshape", "stablehlo.dynamic_reshape")
def _reshape(t: Translator, n: Node, x: Value, shape: Value | None = None) -> Value:
    return t.g.reshaped(x, result_shape(t, n, shape))


@importer("stablehlo.broadcast_in_dim", "stablehlo.dynamic_broadcast_in_dim")
def _broadcast_in_dim(t: Translator, n: Node, x: Value, shape: Value | None = None) -> Value:
    return t.g.placed(x, n.ints("broadcast_dimensions"), result_shape(t, n, shape))


@importer("stablehlo.broadcast")
def _broadcast(t: Translator, n: Node, x: Value) -> Value:
    return t.g.spread(x, (*n.ints("broadcast_sizes"), *x.tensor.shape))


@importer("stablehlo.iota", "stablehlo.dynamic_iota")
def _iota(t: Translator, n: Node, given: Value | None = None) -> Value:
    g, shape, axis = t.g, result_shape(t, n, given), n["iota_dimension"]
    return g.spread(g.to(g.positions(shape[axis], axis, len(shape)), n.type.dtype), shape)


def is_iota(g: Broadcasting, x: Value, axis: int) -> bool:
    """Whether each element is its own index along an axis."""
    core, shape = g.core(x), x.tensor.shape
    while core.op and core.op.name in ("graph.cast", "graph.reshape") and core not in g.known:
        if not core.tensor.element.is_integer or core.tensor.element.bits < 32:
            return False
        core = core.op.operands[0]
    along = g.core(x).tensor.shape[::-1][len(shape) - 1 - axis :][:1]
    if (
        not core.tensor.element.is_integer
        or along != (core.tensor.count,)
        or along[0] != shape[axis]
    ):
        return False
    if core in g.known:
        return g.known[core].ravel().tolist() == [*range(g.known[core].size)]
    is_counter = core.op is not None and core.op.name == "graph.iota"
    return is_counter and core.type == TensorType(core.tensor.shape, I64)


@importer("stablehlo.transpose")
def _transpose(t: Translator, n: Node, x: Value) -> Value:
    return t.g.permuted(x, n.ints("permutation"))


@importer("stablehlo.reverse")
def _reverse(t: Translator, n: Node, x: Value) -> Value:
    for axis in n.ints("dimensions"):
        x = flipped(t.g, x, axis)
    return x


@importer("stablehlo.concatenate")
def _concatenate(t: Translator, n: Node, *parts: Value) -> Value:
    return t.g.concat(*parts, axis=n["dimension"])


@importer("stablehlo.get_dimension_size")
def _get_dimension_size(t: Translator, n: Node, x: Value) -> Value:
    return t.g.to(t.g.size(x.tensor.shape[n["dimension"]]), n.type.dtype)


def _lists(t: Translator, n: Node, given: Sequence[Value], *names: str) -> list[Sequence[Size]]:
    return [t.g.sizes_in(x) for x in given] if given else [n.ints(name) for name in names]


@importer("stablehlo.slice", "stablehlo.real_dynamic_slice")
def _slice(t: Translator, n: Node, x: Value, *given: Value) -> Value:
    starts, ends, steps = _lists(t, n, given, "start_indices", "limit_indices", "strides")
    return t.g.sliced(x, starts, ends, [*map(t.g.number, steps)])


def dilated(g: Broadcasting, x: Value, fill: Value, gaps: Sequence[Size]) -> Value:
    """With so many fills between neighbours along each axis."""
    for axis, gap in enumerate(gaps):
        if gap != 0 and (size := x.tensor.shape[axis]) not in (0, 1):
            rows = g.pad(g.unsqueeze(x, axes=[axis + 1]), fill, axes=[axis + 1], pads=[0, gap])
            x = reshaped(g, rows, axis, axis + 2, size * (gap + 1))
            x = g.part(x, axis, 0, sizes.maximum(size * (gap + 1) - gap, 0))
    return x


@importer("stablehlo.pad", "stablehlo.dynamic_pad")
def _pad(t: Translator, n: Node, x: Value, fill: Value, *given: Value) -> Value:
    names = "edge_padding_low", "edge_padding_high", "interior_padding"
    low, high, gaps = _lists(t, n, given, *names)
    return t.g.padded(dilated(t.g, x, fill, gaps), fill, low, high)
