"""Gives a kernel one name for an axis whose size mentions many, as that of a long concat does.

The host computes it for each call. Otherwise every index and proof in the kernel would carry the
whole sum, and a GPU kernel would need a parameter for each of its names.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache

from tensmith.analysis.kernel import Kernel
from tensmith_dialect import sizes
from tensmith_dialect.attributes import sizes_in
from tensmith_dialect.ir import Op, Value, fresh_name
from tensmith_dialect.sizes import Call, Size
from tensmith_dialect.types import BufferType

from .request import copied

# A proof knows of a name only that it is not negative, so a short size is better left spelled out.
_MAX_NAMES = 4


def with_short_sizes(op: Op) -> tuple[Op, dict[str, Size]]:
    """A `kernel.compute` over fewer names, and the sizes that its new names stand for."""
    tensors = [value.tensor for value in (*op.operands, *op.results)]
    axes = dict.fromkeys(size for tensor in tensors for size in tensor.shape)
    long = sorted((x for x in axes if len(sizes.names(x)) > _MAX_NAMES), key=lambda x: len(str(x)))
    if not long:
        return op, {}
    attributes = tuple(inner.attributes for inner in (op, *op.regions[0].walk()))
    spelled: dict[Size, Size] = {size: size for size in (*axes, *sizes_in(attributes))}
    taken, definitions = sizes.names_of(spelled), dict[str, Size]()
    for size in long:
        name = fresh_name("length", taken, definitions)
        if len(sizes.names(spelled[size])) > _MAX_NAMES:
            rewrite = _naming(spelled[size], sizes.symbol(name))
            shorter = {old: rewrite(new) for old, new in spelled.items()}
            if len(sizes.names_of(shorter.values())) < len(sizes.names_of(spelled.values())):
                spelled, definitions[name] = shorter, size
    if not definitions:
        return op, {}
    short = copied(op, lambda size: spelled.get(size, size))
    counts = _buffer_counts((*short.operands, *short.results))
    # Divisions have no unique normal form, and a launch's types have to match as they are spelled.
    restored = [sizes.substitute(count, definitions) for count in counts]
    is_same = restored == _buffer_counts((*op.operands, *op.results))
    fits = is_same and Kernel.of(short).family == Kernel.of(op).family
    return (short, definitions) if fits else (op, {})


def _buffer_counts(values: Iterable[Value]) -> list[Size]:
    return [BufferType.of(value.tensor).count for value in values]


def _naming(long: Size, name: Size) -> Callable[[Size], Size]:
    """Writes `name` for each multiple of `long` in a size."""
    inside = sizes.names(long)

    def in_atom(atom: str) -> Size:
        if isinstance(atom, Call):
            return sizes.FUNCTIONS[atom.function](rewrite(atom.left), rewrite(atom.right))
        return sizes.symbol(atom)

    @cache
    def rewrite(size: Size) -> Size:
        if not inside <= sizes.names(size):
            return size
        times, rest = sizes.divide(size, long)
        return rewrite(times) * name + sizes.map_atoms(rest, in_atom)

    return rewrite
