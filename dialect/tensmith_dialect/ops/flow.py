"""Counted loops over tensors."""

from __future__ import annotations

from tensmith_dialect.definition import Definition, Site
from tensmith_dialect.errors import CompileError, counted
from tensmith_dialect.types import I1, I64, TensorType

FOR, YIELD, BEGIN, END = "graph.for", "graph.yield", "flow.begin", "flow.end"
COUNT = TensorType((), I64)
# What `flow.begin` gives first. It holds nothing, and an op that takes it belongs to the loop.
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
        tensors = counted(len(carried), "tensor")
        raise CompileError(f"it carries {tensors}, but yields {len(yielded)}")
    for type, value in zip(carried, yielded, strict=True):
        reason = f"a carried {type} cannot become a {value.type} at {YIELD}"
        if type.element is not value.tensor.element:
            raise CompileError(reason)
        site.unify_shapes(type.shape, value.tensor.shape, reason)
    return carried


# fmt: off
OPS = (
    Definition(FOR,
               "Runs its region `count` times, written `graph.for %i to %n iter_args(%x = %x0) "
               "{ ... }`. Its results are the carried tensors after the last step.",
               ("count", "initial*"), _infer_for, regions=1, literals={0: I64}, form="structure"),
    Definition(YIELD, "Ends a step of graph.for with the next carried tensors.", ("values*",),
               lambda site: site.tensors[:0], effects=True, form="structure"),
    Definition(BEGIN,
               "The start of a loop in the first release's text, which is read as a graph.for. It "
               "gives an empty tensor that stands for the step, and the carried tensors.",
               ("count", "initial*"), lambda site: [STEP, *_carried(site)], literals={0: I64}),
    Definition(END,
               "The end of such a loop: it takes the next carried tensors, and gives the last.",
               ("step", "values*"), lambda site: site.tensors[1:], effects=True),
)
# fmt: on
