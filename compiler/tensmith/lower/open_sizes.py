"""Lets kernels that run only once, and differ only in their sizes, share one piece of code.

A model packs weights of dozens of shapes, each in less time than LLVM takes for the kernel. So such
a kernel is lowered with names for its sizes, and its launch passes the numbers.
"""

from __future__ import annotations

from tensmith.analysis.kernel import Kernel
from tensmith_dialect import sizes
from tensmith_dialect.attributes import sizes_in
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.kernel import WRITE
from tensmith_dialect.sizes import Call, Size
from tensmith_dialect.verifier import size_names_in

from .request import copied

# A contiguous axis stays a multiple of this if it is one, which spares the code for partial tiles.
_TILE = 8
_INDEXED = ("kernel.read", "kernel.holds", WRITE)


def with_open_sizes(op: Op) -> tuple[Op, dict[str, Size]]:
    """A `kernel.compute` with names for its sizes, and the numbers that those stand for."""
    axes = _open_axes(op)
    if not axes:
        return op, {}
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
    """Those of a plain map over fixed sizes. An index that divides an axis needs its extent, and
    the result's last axis has the vectors."""
    ops = list(op.regions[0].walk())
    is_plain = all(
        x.name in _INDEXED or (x.name.startswith("graph.") and not x.regions) for x in ops
    )
    tensors = [value.tensor for value in (*op.operands, *op.results)]
    is_fixed = all(x.is_static and x.count and x.element.block == 1 for x in tensors)
    has_names = any(name[0] != "$" for x in (op, *ops) for name in size_names_in(x))
    is_free = op["schedule"] is None and op["into"] is None and len(op.results) == 1
    if not (is_plain and is_fixed and is_free) or has_names:
        return []
    indices = sizes_in(tuple(x.attributes for x in ops))
    divided = (x.names for index in indices for x in sizes.atoms(index) if isinstance(x, Call))
    (write,) = (x for x in ops if x.name == WRITE)
    kept = sizes.names_of(write["at"][-1:]).union(*divided)
    return [axis for axis in op["axes"] if axis not in kept]
