"""A `linalg.generic` is a `kernel.compute`, and so is a named op, which has a region too.

A sum, product or extreme over the reduction axes becomes `kernel.reduce` or `kernel.contract`. Any
other region takes those axes in order, as loops. An op that only copies becomes a view.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensmith.frontend.mlir.kernels import Kernel
from tensmith.frontend.mlir.nodes import Node, Region, Ssa
from tensmith.frontend.mlir.translate import Translator, importer
from tensmith_dialect import sizes
from tensmith_dialect.conditions import Condition
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.text.size_syntax import parse_size
from tensmith_dialect.types import F32, I1, NARROW

_MAP = re.compile(r"affine_map<\s*\(([^)]*)\)\s*->\s*\((.*)\)\s*>", re.DOTALL)
_REDUCTIONS = {
    **dict.fromkeys(("arith.addf", "arith.addi", "complex.add"), "sum"),
    **dict.fromkeys(("arith.mulf", "arith.muli"), "prod"),
    **dict.fromkeys(("arith.maximumf", "arith.maxsi"), "max"),
    **dict.fromkeys(("arith.minimumf", "arith.minsi"), "min"),
}
_NAMED = """generic map reduce transpose broadcast fill copy elemwise_unary elemwise_binary
add sub mul div div_unsigned max min powf select abs ceil floor erf exp log negf reciprocal round
rsqrt sqrt square tanh dot matvec vecmat matmul matmul_transpose_a matmul_transpose_b mmt4d
batch_matvec batch_vecmat batch_matmul batch_matmul_transpose_a batch_matmul_transpose_b
batch_mmt4d batch_reduce_matmul quantized_matmul quantized_batch_matmul contract elementwise
conv_1d conv_2d conv_3d conv_1d_ncw_fcw conv_1d_nwc_wcf conv_2d_nchw_fchw conv_2d_ngchw_fgchw
conv_2d_ngchw_gfchw conv_2d_nhwc_fhwc conv_2d_nhwc_hwcf conv_2d_nhwc_hwcf_q conv_2d_nhwc_fhwc_q
conv_3d_ncdhw_fcdhw conv_3d_ndhwc_dhwcf depthwise_conv_1d_ncw_cw depthwise_conv_1d_nwc_wc
depthwise_conv_1d_nwc_wcm depthwise_conv_2d_nchw_chw depthwise_conv_2d_nhwc_hwc
depthwise_conv_2d_nhwc_hwcm depthwise_conv_3d_ncdhw_cdhw depthwise_conv_3d_ndhwc_dhwc
depthwise_conv_3d_ndhwc_dhwcm pooling_ncw_max pooling_ncw_sum pooling_nwc_max pooling_nwc_min
pooling_nwc_sum pooling_nchw_max pooling_nchw_sum pooling_nhwc_max pooling_nhwc_min
pooling_nhwc_sum pooling_ndhwc_max pooling_ndhwc_min pooling_ndhwc_sum"""


def _loop(at: int) -> Size:
    return sizes.symbol(f"$d{at}")


def _parsed_map(text: str) -> Shape:
    if not (found := _MAP.fullmatch(text)):
        raise CompileError(f"cannot read the indexing map {text}")
    loops = {name.strip(): _loop(at) for at, name in enumerate(found[1].split(","))}
    return tuple(sizes.substitute(parse_size(x), loops) for x in found[2].split(",") if x.strip())


def _maps(n: Node, operands: Sequence[Value]) -> list[Shape]:
    """Each operand's index, in the loops `$d0`, `$d1` and so on."""
    if stated := n.get("indexing_maps") or n.get("linalg.memoized_indexing_maps"):
        return [*map(_parsed_map, stated)]
    if re.search("conv|pool|mat|mmt|dot", n.name):
        raise CompileError("its text has no indexing maps")
    loops = tuple(map(_loop, range(max(x.tensor.rank for x in operands))))
    if n.name == "linalg.transpose":
        order = n.ints("permutation")
        return [tuple(loops[order.index(axis)] for axis in range(len(order))), loops]
    fewer = tuple(x for axis, x in enumerate(loops) if axis not in n.ints("dimensions", []))
    return [
        loops if x.tensor.rank == len(loops) else fewer if x.tensor.rank else () for x in operands
    ]


def _ends(index: Size, extents: dict[Size, Size]) -> tuple[Size, Size]:
    """At two corners of the loops. Unless it divides, they are its least and its greatest."""
    low, high = dict[str, Size](), dict[str, Size]()
    for loop, extent in extents.items():
        slope = sizes.substitute(index, {(name := str(loop)): loop + 1}) - index
        falls = isinstance(slope, int) and slope < 0
        low[name], high[name] = (extent - 1, 0) if falls else (0, extent - 1)
    return sizes.substitute(index, low), sizes.substitute(index, high)


def _read(k: Kernel, x: Value, at: Sequence[Size]) -> Value:
    """An index that divides may leave its axis between its ends."""
    pairs = zip(at, x.tensor.shape, strict=True)
    return k.read(x, at, [gap for i, n in pairs if sizes.clamps_in(i) for gap in (i, n - 1 - i)])


@dataclass(frozen=True)
class _Space:
    extents: dict[Size, Size]  # of each loop, in their order
    operands: Sequence[Value]
    maps: Sequence[Shape]

    @staticmethod
    def of(t: Translator, operands: Sequence[Value], maps: Sequence[Shape]) -> _Space:
        g, found, fitted = t.g, dict[Size, Size](), []
        for x, at in zip(operands, maps, strict=True):
            for size, index in zip(x.tensor.shape, at, strict=True):
                if index not in found or isinstance(size, int):
                    found[index] = size
        count = len(sizes.names_of(index for at in maps for index in at))
        extents = {loop: found[loop] for loop in map(_loop, range(count))}
        for x, at in zip(operands, maps, strict=True):
            pairs = [*zip(x.tensor.shape, at, strict=True)]
            for size, index in pairs if 0 not in extents.values() else ():
                if index not in extents:
                    least, greatest = _ends(index, extents)
                    g.require(Condition(size, "ge", greatest + 1, "a linalg op reads that far"))
                    g.require(Condition(least, "ge", 0, "a linalg op reads that index"))
            fitted.append(g.fitted(x, [extents.get(index, size) for size, index in pairs]))
        return _Space(extents, fitted, maps)

    def read(self, k: Kernel, loops: dict[Size, Size]) -> list[Value]:
        """The operands whose loops are all among these, at the indices that those have."""
        names = {str(loop): index for loop, index in loops.items()}
        k.point = [loops.get(loop, 0) for loop in self.extents]
        return [
            _read(k, x, [sizes.substitute(index, names) for index in at])
            for x, at in zip(self.operands, self.maps, strict=True)
            if sizes.names_of(at) <= names.keys()
        ]


def _joins(region: Region, count: int) -> list[tuple[Node, Ssa]] | None:
    """For each result, the node that joins a term to it and that term, if all are so simple."""
    uses, found = Counter(x for node in region.walk() for x in node.operands), []
    for total, result in zip(region.arguments[-count:], region.results, strict=True):
        node = result.node
        if not node or node.name not in _REDUCTIONS or total not in node.operands:
            return None
        if uses[total] != 1 or uses[result] != 1 or total.type.element is I1:
            return None
        found.append((node, node.operands[node.operands[0] is total]))
    return found


@importer(*(f"linalg.{name}" for name in _NAMED.split()))
def _structured(t: Translator, n: Node, *operands: Value) -> list[Value]:
    (region,), count = n.regions, len(n.results)
    if not count:
        raise CompileError("it has to be on tensors")
    space = _Space.of(t, operands, _maps(n, operands))
    outputs = space.maps[-count:]
    parallel = {loop: size for loop, size in space.extents.items() if loop in outputs[0]}
    if any(sorted(map(str, parallel)) != sorted(str(x) for x in at if x != 0) for at in outputs):
        raise CompileError("its results have to be indexed by the same loops, each once")
    summed = {loop: size for loop, size in space.extents.items() if loop not in parallel}
    if not summed and (views := _views(t, region, space, count)):
        return views
    k = Kernel(t)
    place = dict(zip(parallel, k.axes([*parallel.values()]), strict=True))

    def run(inner: Sequence[Size], *totals: Value) -> list[Value]:
        given = space.read(k, place | dict(zip(summed, inner, strict=True)))
        given[len(given) - len(totals) :] = totals
        return k.run(region, *given[: len(region.arguments)])

    if not summed:
        values: Sequence[Value] = run(())
    elif joins := _joins(region, count):
        values = _reduced(k, joins, k.axes([*summed.values()]), run)
    else:
        values = k.folded([*summed.values()], space.read(k, place)[-count:], run)
    results = k.written(values, [[place.get(index, 0) for index in at] for at in outputs])
    return [*map(_into, [t] * count, results, space.operands[-count:])]


def _into(t: Translator, y: Value, output: Value) -> Value:
    """An index of 0 writes only the start of its axis."""
    if y.type == output.type:
        return y
    axes = [*range(y.tensor.rank)]
    return t.g.dynamic_update(output, y, *[t.g.size(0)] * len(axes), axes=axes)


def _reduced(
    k: Kernel, joins: Sequence[tuple[Node, Ssa]], axes: Shape, run: Callable[..., object]
) -> list[Value]:
    """The region runs on the initial values, and each term is then replaced by its total."""
    run(axes)
    g, over = k.g, {"axes": [*map(str, axes)]}
    for node, term in joins:
        x, kind = k[term], _REDUCTIONS[node.name]
        wide = F32 if x.tensor.element in NARROW else x.tensor.element
        if kind == "sum" and x.op and x.op.name == "graph.mul" and not x.tensor.element.is_complex:
            total = g.create("kernel.contract", [g.to(y, wide) for y in x.op.operands], over).result
        else:
            total = g.create("kernel.reduce", [g.to(x, wide)], {"kind": kind, **over}).result
        k.values[term] = g.to(total, x.tensor.element)
        k.node(node)
        k.values[term] = x
    return [k[node.results[0]] for node, _ in joins]


def _views(t: Translator, region: Region, space: _Space, count: int) -> list[Value] | None:
    if len(region.nodes) > 1 or not {*region.results} <= {*region.arguments}:
        return None
    found = []
    for result, x, to in zip(
        region.results, space.operands[-count:], space.maps[-count:], strict=True
    ):
        own = space.maps[at := region.arguments.index(result)]
        if 0 in (*own, *to) or len({*own}) != len(own) or not {*own} <= {*to}:
            return None
        found.append(t.g.placed(space.operands[at], [*map(to.index, own)], x.tensor.shape))
    return found


@importer("linalg.index")
def _index(t: Translator, n: Node) -> Value:
    if not isinstance(t, Kernel):
        raise CompileError("it has to stand in a linalg op")
    return t.index(t.point[n["dim"]])


importer("linalg.softmax")(lambda t, n, x, _: t.g.softmax(x, axis=n["dimension"]))
