"""Lets kernels that run only once, and differ only in their sizes, share one piece of code.

A model packs weights of dozens of shapes, each in less time than LLVM takes for the kernel. So such
a kernel is lowered with names for its sizes, and its launch passes the numbers.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from tensmith.analysis.kernel import Kernel
from tensmith_dialect import sizes
from tensmith_dialect.attributes import sizes_in
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.kernel import WRITE
from tensmith_dialect.sizes import Call, Size
from tensmith_dialect.verifier import size_names_in

from .request import Request, copied

_Opened: TypeAlias = tuple[Request, dict[str, Size]]

# Code for any size takes two or three times as long to compile.
_FEWEST = 3
# A contiguous axis stays a multiple of this if it is one, which spares the code for partial tiles.
_TILE = 8
_CONTRACT = "kernel.contract"
_PLAIN = ("kernel.read", "kernel.holds", _CONTRACT, WRITE)


def with_open_sizes(requests: Mapping[str, Request]) -> dict[str, _Opened]:
    """Those that are worth it, with names for their sizes, and the numbers that the names mean."""
    alike: dict[str, dict[str, _Opened]] = {}
    for name, request in requests.items():
        if axes := _open_axes(request.op):
            op, numbers = _opened(request.op, axes)
            opened = replace(request, op=op)
            alike.setdefault(repr(opened.structure()), {})[name] = opened, numbers
    groups = (group for group in alike.values() if len(group) >= _FEWEST)
    return {name: opened for group in groups for name, opened in group.items()}


def _opened(op: Op, axes: Sequence[str]) -> tuple[Op, dict[str, Size]]:
    new, numbers = copied(op), dict[str, Size]()
    (body,), extents = new.regions, dict(zip(op["axes"], op["extents"], strict=True))

    def named(number: int, unit: int = 1) -> Size:
        numbers[name := f"size{len(numbers)}"] = number // unit
        return unit * sizes.symbol(name)

    kernel = Kernel.of(op)
    rows = {x for x in axes for access in kernel.accesses if kernel.stride(access, x) == 1}
    opened = {
        x: named(extents[x], _TILE if x in rows and extents[x] % _TILE == 0 else 1) for x in axes
    }
    new.attributes = {**new.attributes, "extents": tuple((extents | opened).values())}
    limits: dict[Size, Size] = {}

    def dimension(old: Size, index: Size) -> Size:
        if not isinstance(old, int) or sizes.names(index).isdisjoint(axes):
            return old
        axis = sizes.as_atom(index) or ""
        return opened[axis] if axis in opened and extents[axis] == old else named(old)

    def condition(old: Size) -> Size:
        limit = sizes.constant_term(old)
        if old not in limits:
            is_open = limit > 0 and not sizes.names(old).isdisjoint(axes)
            limits[old] = old - limit + named(limit) if is_open else old
        return limits[old]

    indices: dict[Value, list[Op]] = {}
    for inner in body.ops:
        if "where" in inner.attributes:
            inner.attributes = {**inner.attributes, "where": tuple(map(condition, inner["where"]))}
        if "at" in inner.attributes:
            tensor = new.result if inner.name == WRITE else inner.operands[0]
            indices.setdefault(tensor, []).append(inner)
    for tensor, (first, *_) in indices.items():
        shape = map(dimension, tensor.tensor.shape, first["at"])
        tensor.type = tensor.tensor.with_shape(tuple(shape))
    for operand, argument in zip(new.operands, body.arguments, strict=True):
        operand.type = argument.type
    return new, numbers


def _open_axes(op: Op) -> list[str]:
    """Those of a plain kernel over fixed sizes. An axis keeps its extent if it is summed, if an
    index divides it, or if it is the last digit of an index, whose other factors depend on that."""
    ops = list(op.regions[0].walk())
    is_plain = all(x.name in _PLAIN or (x.name.startswith("graph.") and not x.regions) for x in ops)
    tensors = [value.tensor for value in (*op.operands, *op.results)]
    is_fixed = all(x.is_static and x.count and x.element.block == 1 for x in tensors)
    has_names = any(name[0] != "$" for x in (op, *ops) for name in size_names_in(x))
    is_free = op["schedule"] is None and op["into"] is None and len(op.results) == 1
    if not (is_plain and is_fixed and is_free) or has_names:
        return []
    kept = {axis for x in ops if x.name == _CONTRACT for axis in x["axes"]}
    for index in sizes_in(tuple(x.attributes for x in ops)):
        kept.update(*(x.names for x in sizes.atoms(index) if isinstance(x, Call)))
        if len(sizes.names(index)) > 1:
            kept.update(*(monomial for monomial, factor in index.terms if abs(factor) == 1))
    return [axis for axis in op["axes"] if axis not in kept]
