"""The backward pass runs parts of the forward one again. This finds and copies those parts."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial

from tensmith.graph.simplify.specialize import specialize, specialize_ops
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Block, Op, Value
from tensmith_dialect.ops import flow
from tensmith_dialect.types import size_names
from tensmith_dialect.verifier import size_names_in


class Renaming(dict[Value, Value]):
    """A value that has no entry stands for itself."""

    def __missing__(self, value: Value) -> Value:
        return value

    def all(self, values: Iterable[Value]) -> list[Value]:
        return [self[x] for x in values]


def free_values(ops: Sequence[Op]) -> list[Value]:
    """Those that the ops read and do not define, in the order of their first uses."""
    inner = Block((), ops).tensor_ops()
    own = {x for op in inner for x in op.results}
    own.update(x for op in inner for region in op.regions for x in region.arguments)
    return [*dict.fromkeys(x for op in inner for x in op.operands if x not in own)]


def sizes_read(op: Op) -> set[str]:
    inner = [*Block((), [op]).walk()]
    types = (x.type for each in inner for x in each.operands)
    return set[str]().union(*map(size_names_in, inner), *map(size_names, types))


def sizes_bound(ops: Sequence[Op]) -> list[str]:
    """At any depth."""
    inner = Block((), ops).tensor_ops()
    return [
        *dict.fromkeys(x for op in inner for x in flow.names_bound_by(op) + flow.names_inside(op))
    ]


def needed_for(values: Iterable[Value], ops: Sequence[Op]) -> list[Op]:
    """The ops that these values depend on. Checks are left out: the forward pass made them."""
    live, found = set[Value | str](values), []
    binds_sizes = any(map(flow.names_bound_by, ops))
    for op in reversed(ops):
        if not live.isdisjoint((*op.results, *flow.names_bound_by(op))):
            live.update(op.reads, sizes_read(op) if binds_sizes else ())
            found.append(op)
    return found[::-1]


def copy(b: Builder, ops: Sequence[Op], renamed: Renaming) -> None:
    """The sizes that they bind get new names, so a copy may stand in the scope of another."""
    names = {name: b.fresh_size(name.rstrip("0123456789_")) for name in sizes_bound(ops)}
    location = b.location
    specialize_ops(b, ops, renamed, partial(specialize, b, values=names), names)
    b.location = location


def keep(b: Builder, op: Op, renamed: Renaming) -> None:
    """The op itself, or if it reads a value that was renamed, one like it with the same sizes."""
    if op.is_control_flow and any(renamed[x] is not x for x in op.reads):
        inner = Renaming({x: renamed[x] for x in op.reads})
        specialize_ops(b, [op], inner, partial(specialize, b, values={}), {})
        results: Sequence[Value] = inner.all(op.results)
    else:
        results = b.keep(op, renamed.all(op.operands))
    renamed.update(zip(op.results, results, strict=True))
