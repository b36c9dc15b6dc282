"""Checks a kernel's region: which ops may stand in it, and what each value may vary along."""

from __future__ import annotations

from tensmith_dialect import sizes
from tensmith_dialect.attributes import sizes_in
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Op
from tensmith_dialect.ops import definition_of
from tensmith_dialect.ops.kernel import OVER_AXES, is_routine


def belongs_in_kernel(op: Op) -> bool:
    dialect = op.name.partition(".")[0]
    if dialect in ("graph", "routine"):
        if is_routine(op):
            return definition_of(op.name).reference is not None
        scalar = all(value.tensor.rank == 0 for value in (*op.operands, *op.results))
        return scalar and (op.name == "graph.constant" or definition_of(op.name).pointwise)
    return dialect == "kernel" and op.name != "kernel.compute"


def verify_dependences(kernel: Op) -> None:
    """Reductions run over the kernel's axes, and each element is written with one value."""
    (body,) = kernel.regions
    axes = {axis: frozenset([axis]) for axis in kernel["axes"]}  # and those that a let varies along
    extents = dict(zip(kernel["axes"], kernel["extents"], strict=True))
    single = {axis for axis, extent in extents.items() if extent in (0, 1)}
    varies = dict.fromkeys(body.arguments, frozenset[str]())
    for op in body.ops:
        if any((value.op is None) != (op.name == "kernel.read") for value in op.operands):
            cause = "a kernel's inputs, and nothing else, go through kernel.read"
            raise CompileError(f"{op.name}: {cause}", op.location)
        for source in filter(None, (value.op for value in op.operands)):
            is_table, is_result = source.name == "kernel.tabulate", is_routine(source)
            if is_table != is_routine(op) or is_result != (op.name == "kernel.element"):
                cause = "whole tensors go from kernel.tabulate through one op to kernel.element"
                raise CompileError(f"{op.name}: {cause}", op.location)
        names = sizes.names_of(sizes_in(tuple(op.attributes.values())))
        own = frozenset[str]().union(*(axes.get(name, ()) for name in names))
        along = own.union(*(varies[operand] for operand in op.operands))
        match op.name:
            case name if name in OVER_AXES:
                over = set(op["axes"]).intersection(kernel["axes"])
                if len(over) != len(op["axes"]):
                    cause = "it needs distinct axes of its kernel"
                    raise CompileError(f"{op.name}: {cause}", op.location)
                along = along | over if op.name == "kernel.scan" else along - over
            case "kernel.let":
                axes[op["name"]] = along
            case "kernel.tabulate":
                shape = tuple(extents.get(axis) for axis in dict.fromkeys(op["axes"]))
                if shape != op.result.tensor.shape or along - single - set(op["axes"]):
                    cause = "it needs the axes that its value varies along, with its shape's sizes"
                    raise CompileError(f"{op.name}: {cause}", op.location)
                along = frozenset()
            case "kernel.write" if loose := along - own - single:
                cause = f"its value varies along {min(loose)}, and its index does not"
                raise CompileError(f"{op.name}: {cause}", op.location)
        varies.update(dict.fromkeys(op.results, along))
