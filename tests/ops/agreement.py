"""Holds a compiled row of the table against the interpreter."""

from tensmith.backends.cuda.capsules import MODULE as PTX
from tensmith.capsules.operations import operation_of
from tensmith_dialect.interpreter import Interpreter, evaluate
from tests.support.bits import as_tuple
from tests.support.limits import assert_within_limits, is_exact

ON_TENSOR_CORES = {
    (c.operation, c.elements[0]): c.name
    for c in PTX.capsules
    if "k16" in c.name and not c.needs_bf16_dots
}


def instruction_of(op, program):
    if program.executable.device != "cuda" or is_exact(op):
        return ""
    return ON_TENSOR_CORES.get((operation_of(op).name, op.results[0].tensor.element.name), "")


def assert_agrees(case, program, inputs):
    """Each result against the interpreter's, to the limits of the op that computed it."""
    calls = {}

    def recorded(op, arrays, sizes):
        calls[op] = (op, arrays, sizes)
        return evaluate(op, arrays, sizes)

    actual, uses = as_tuple(program.run(inputs)), case.use_of_each_result
    expected = Interpreter(case.module, {}, recorded)(**inputs, **case.constants)
    for use, value, got, wanted in zip(
        uses, case.module.entry.results, actual, expected, strict=True
    ):
        instruction = instruction_of(value.op, program)
        assert_within_limits(*calls[value.op], got, wanted, instruction, label=use)
