"""Counted loops over tensors, as they are written and as passes see them.

`graph.for` has a region. A pass gets the same loop as ops in the function's one list, between a
`flow.begin` and a `flow.end`, so it sees inside without knowing of loops. What is repeated follows
from the dataflow alone: see `nesting.py`.
"""

from __future__ import annotations

from tensmith_dialect.definition import Definition, Site
from tensmith_dialect.errors import CompileError, counted
from tensmith_dialect.types import I1, I64, TensorType

FOR, YIELD, BEGIN, END = "graph.for", "graph.yield", "flow.begin", "flow.end"
COUNT = TensorType((), I64)
# It holds nothing. An op that takes it belongs to the loop.
STEP = TensorType((0,), I1)


def _carried(site: Site) -> list[TensorType]:
    count, *carried = site.tensors
    if count != COUNT:
        raise CompileError(f"its number of steps must be a {COUNT}, not a {count}")
    return carried


def _infer_for(site: Site) -> list[TensorType]:
    carried, (body,) = _carried(site), site.regions
    if [argument.type for argument in body.arguments] != [COUNT, *carried]:
        raise CompileError("its region takes the step's number, and then the carried tensors")
    if not body.ops or body.ops[-1].name != YIELD:
        raise CompileError(f"its region must end in {YIELD}")
    if len(yielded := body.ops[-1].operands) != len(carried):
        raise CompileError(
            f"it carries {counted(len(carried), 'tensor')}, but yields {len(yielded)}"
        )
    for type, value in zip(carried, yielded, strict=True):
        reason = f"a carried {type} cannot become a {value.type} at {YIELD}"
        if (type.rank, type.element) != (value.tensor.rank, value.tensor.element):
            raise CompileError(reason)
        for before, after in zip(type.shape, value.tensor.shape, strict=True):
            site.unify(before, after, reason)
    return carried


# fmt: off
OPS = (
    Definition(FOR,
               "Runs its region `count` times, written `graph.for %i to %n iter_args(%x = %x0) "
               "{ ... }`. Its results are the carried tensors after the last step.",
               ("count", "initial*"), _infer_for, regions=1, literals={0: I64}),
    Definition(YIELD, "Ends a step of graph.for with the next carried tensors.", ("values*",),
               lambda site: site.tensors[:0], effects=True),
    Definition(BEGIN,
               "Opens a graph.for that has no region. It gives an empty tensor that stands for the "
               "step, and the carried tensors. Whatever depends on these is repeated.",
               ("count", "initial*"), lambda site: [STEP, *_carried(site)], literals={0: I64}),
    Definition(END,
               "Closes the loop of a step with the next carried tensors, and gives the last ones.",
               ("step", "values*"), lambda site: site.tensors[1:], effects=True),
)
# fmt: on
