"""Joins the products that make the same tiles, so that each tile is made once.

Attention's three gradients take eight products as kernels of their own, and five as one. Any way of
pairing the axes of two such kernels gives the same results, so the pairing is chosen by how many
inner products it lets them share. A GPU keeps them apart, since no block could hold all the sums.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

from tensmith.analysis.kernel import Kernel
from tensmith.analysis.tiles import tiled_products
from tensmith.options import Options
from tensmith.passes.discardable import NODES, nodes_of, scheduled_nodes
from tensmith.passes.manager import define_pass
from tensmith_dialect import sizes
from tensmith_dialect.attributes import substitute_in
from tensmith_dialect.builder import Builder, rewrite, rewrite_block
from tensmith_dialect.ir import Block, Module, Op, Value, fresh_name
from tensmith_dialect.ops import definition_of
from tensmith_dialect.ops.flow import names_bound_by
from tensmith_dialect.ops.kernel import WRITE
from tensmith_dialect.sizes import Shape

from .merging import SharedBody

_MOST_AXES = 6  # of which every order is tried


@define_pass("fuse-tiles")
def fuse_tiles(module: Module, options: Options) -> Module:
    """Joins kernels whose products share tiles, as the three gradients of an attention do."""
    free = [op for op in module.entry.ops if _is_tiled(op)]
    if options.target.is_simt or len(free) < 2:
        return module
    stated = scheduled_nodes(module.entry)

    def joined(block: Block) -> Block:
        ops, at = [*block.ops], 0
        while at < len(ops):
            if _is_tiled(ops[at]) and (rest := _with_a_partner(ops[at:], stated)):
                ops[at:] = rest
            else:
                at += 1
        return Block(block.arguments, ops)

    def inside(b: Builder, op: Op, operands: Sequence[Value]) -> None:
        b.regions |= {x: joined(b.regions[x]) for x in op.regions if op.is_control_flow}

    entry = rewrite(module.entry, inside)
    return module.with_functions(entry.with_body(joined(entry.body)))


def _is_tiled(op: Op) -> bool:
    is_free = op.name == "kernel.compute" and op["schedule"] is None and op["into"] is None
    return is_free and any(x.attributes.get("in_tiles") for x in op.regions[0].ops)


def _renamed(ops: Sequence[Op], old: Sequence[Value], new: Sequence[Value]) -> Sequence[Op]:
    b = Builder()
    b.renamed.update(zip(old, new, strict=True))
    return rewrite_block(b, Block((), ops), lambda *_: None).ops


def _with_a_partner(ops: Sequence[Op], stated: set[int]) -> list[Op] | None:
    """These ops, with the first joined to a later one. What needs the first then waits for both."""
    host, *others = ops
    before, after, late = list[Op](), list[Op](), set(host.results)
    for at, op in enumerate(others):
        if not late.isdisjoint(op.reads):
            if names_bound_by(op) or definition_of(op.name).effects:
                return None
            after.append(op)
            late.update(op.results)
        elif _is_tiled(op) and (both := _joined(host, op, stated)):
            old = [*host.results, *op.results]
            return [*before, both, *_renamed([*after, *others[at + 1 :]], old, both.results)]
        else:
            before.append(op)
    return None


def _joined(first: Op, second: Op, stated: set[int]) -> Op | None:
    ours, theirs = {*nodes_of(first)}, {*nodes_of(second)}
    if ours.isdisjoint(theirs) or not stated.isdisjoint(ours | theirs):
        return None
    host, guest = Kernel.of(first), Kernel.of(second)
    for axes in _pairings(host, guest) if tiled_products(host) and tiled_products(guest) else ():
        both = Kernel.of(_union(host, guest, axes))
        if len(both.sums) < len(host.sums) + len(guest.sums) and tiled_products(both):
            return both.op
    return None


def _plane(kernel: Kernel) -> list[str]:
    """The axes of its tiles, and of their batch."""
    outers = [op for op in kernel.sums if op["in_tiles"]]
    axes = {x for op in outers for x in (*kernel.over[op], *kernel.axes_of(op.operands[0]))}
    return [axis for axis in kernel.extents if axis in axes]


def _pairings(host: Kernel, guest: Kernel) -> Iterator[dict[str, str]]:
    theirs, ours = _plane(host), _plane(guest)
    for order in itertools.permutations(theirs) if len(theirs) == len(ours) <= _MOST_AXES else ():
        if [host.extents[axis] for axis in order] == [guest.extents[axis] for axis in ours]:
            yield dict(zip(ours, order, strict=True))


def _union(host: Kernel, guest: Kernel, paired: Mapping[str, str]) -> Op:
    """Both kernels' ops, with equal ones made once. A node's product keeps its depth's axis."""
    inners = {nodes_of(op): op["axes"] for op in host.sums if not op["in_tiles"]}
    axes, extents = {**paired}, {**host.extents}
    for op in guest.sums:
        axes |= zip(op["axes"], inners.get(nodes_of(op), ()), strict=False)
    for axis, extent in guest.extents.items():
        if extents.get(axes.get(axis, "")) != extent:
            axes[axis] = fresh_name(axis, extents)
            extents[axes[axis]] = extent
    body = SharedBody(Builder())
    writes = [*_copy(body, host, {}), *_copy(body, guest, axes)]
    for value, at in writes:
        body.builder.create(WRITE, [value], {"at": at})
    nodes = sorted({*nodes_of(host.op), *nodes_of(guest.op)})
    stated = {"axes": tuple(extents), "extents": tuple(extents.values()), NODES: nodes}
    types = [x.type for x in (*host.op.results, *guest.op.results)]
    b, region = Builder(), Block([*body.inputs.values()], body.builder.ops)
    b.location = host.op.location
    return b.create("kernel.compute", [*body.inputs], stated, types, [region])


def _copy(body: SharedBody, kernel: Kernel, axes: Mapping[str, str]) -> list[tuple[Value, Shape]]:
    """Gives what it writes, and where."""
    names = {old: sizes.symbol(new) for old, new in axes.items()}
    pairs = zip(kernel.inputs, kernel.op.operands, strict=True)
    values = {x: body.inputs.setdefault(tensor, Value(x.type)) for x, tensor in pairs}
    for op in kernel.ops[: -len(kernel.writes)]:
        body.builder.location, operands = op.location, [values[x] for x in op.operands]
        attributes = substitute_in({**op.attributes}, names)
        if op in kernel.over:
            attributes["axes"] = tuple(axes.get(axis, axis) for axis in op["axes"])
        if op.name == "kernel.let":
            names[op["name"]] = sizes.symbol(body.name(operands[0]))
        else:
            values[op.result] = body.scalar(op, operands, attributes)
    return [(values[op.operands[0]], substitute_in(op["at"], names)) for op in kernel.writes]
