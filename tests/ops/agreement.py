"""Holds a compiled row of the table against the interpreter."""

from tensmith.audit.subnormals import without_subnormals
from tensmith.capsules.operations import operation_of
from tensmith_dialect.evaluation import evaluate
from tensmith_dialect.interpreter import Interpreter
from tests.support.bits import as_tuple
from tests.support.limits import assert_within_limits, is_exact


def instruction_of(op, program):
    """The matrix instruction that the plan names for ops of this kind and type, if any."""
    if is_exact(op):
        return ""
    wanted = operation_of(op).name, op.results[0].tensor.element.name
    for capsule in program.plan["capsules"].values():
        is_tiled = capsule["numerics"]["order"] == "tiles"
        if is_tiled and (capsule["operation"], capsule["elements"][0]) == wanted:
            return capsule["numerics"]["instruction"]
    return ""


def flushes(program):
    return not all(x["numerics"]["subnormals"] for x in program.plan["capsules"].values())


def assert_agrees(case, program, inputs):
    """Each result against the interpreter's, to the limits of the op that computed it. A device
    that flushes subnormal numbers is given none."""
    calls = {}

    def recorded(op, arrays, sizes):
        calls[op] = (op, arrays, sizes)
        return evaluate(op, arrays, sizes)

    if flushing := flushes(program):
        inputs = {name: without_subnormals(x) for name, x in inputs.items()}
    actual, uses = as_tuple(program.run(inputs)), case.use_of_each_result
    expected = Interpreter(case.module, {}, recorded)(**inputs, **case.constants)
    for use, value, got, wanted in zip(
        uses, case.module.entry.results, actual, expected, strict=True
    ):
        instruction = instruction_of(value.op, program)
        how = instruction, use, flushing, value.op.results.index(value)
        assert_within_limits(*calls[value.op], got, wanted, *how)
