"""Evaluates ops on literals at compile time.

Only ops whose every bit is specified are folded, so the interpreter's result is the generated
code's. Other constant subgraphs are left to `hoist-constants`.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensmith.options import Options
from tensmith.passes.discardable import CAPSULE
from tensmith.passes.manager import define_pass
from tensmith_dialect.attributes import Dense
from tensmith_dialect.builder import Builder, rewrite_graphs
from tensmith_dialect.errors import InputError
from tensmith_dialect.evaluation import evaluate
from tensmith_dialect.ir import Module, Op, Value
from tensmith_dialect.ops import definition_of
from tensmith_dialect.verifier import size_names_in


def made_by(value: Value, *names: str) -> Op | None:
    """The op that gives `value`, if it has one of these names, with or without `graph.`."""
    op = value.op
    return op if op and (op.name in names or op.name.removeprefix("graph.") in names) else None


def literal_of(value: Value) -> Dense | None:
    return value.op["value"] if value.op is not None and value.op.name == "graph.constant" else None


def folded(op: Op, operands: Sequence[Value], max_elements: int = 1024) -> list[Dense] | None:
    """The op's results, if it is exactly specified and its operands are small literals."""

    def is_small(value: Value) -> bool:
        return isinstance(count := value.tensor.count, int) and count <= max_elements

    if operands and literal_of(operands[0]) is None:
        return None
    literals = [literal for operand in operands if (literal := literal_of(operand))]
    definition = definition_of(op.name)
    if (
        len(literals) < len(operands)
        or not (operands or op.name == "graph.size")
        or not (definition.exact and definition.reference)
        or not definition.promise_for(op).is_exact
        or op.name == "graph.materialize"
        or CAPSULE in op.attributes
        or size_names_in(op)
        or not all(map(is_small, (*operands, *op.results)))
    ):
        return None
    try:
        return [Dense.of(x) for x in evaluate(op, [literal.array() for literal in literals], {})]
    except InputError:
        return None  # a bad index is the call's error, like any other


@define_pass("fold")
def fold(module: Module, options: Options, *, max_elements: int = 1024) -> Module:
    """Folds exactly specified ops on literals, up to a result of `max-elements`."""

    def fold_op(builder: Builder, op: Op, operands: Sequence[Value]) -> list[Value] | None:
        if (literals := folded(op, operands, max_elements)) is None:
            return None
        builder.discardable = {}
        return [builder.graph("constant", value=literal) for literal in literals]

    return rewrite_graphs(module, fold_op)
