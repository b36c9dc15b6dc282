"""Every row of the table against the interpreter, on every device."""

import pytest

from tensmith.capsules.operations import operation_of
from tensmith.capsules.providers.generated import PTX
from tensmith_dialect.interpreter import Interpreter, evaluate
from tensmith_dialect.ops import DEFINITIONS
from tests.ops.cases import CASES
from tests.support.bits import as_tuple
from tests.support.limits import assert_within_limits, is_exact

ON_TENSOR_CORES = {(c.operation, c.elements[0]): c.name for c in PTX.capsules if "k16" in c.name}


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


def test_every_op_has_a_row():
    # These compute nothing.
    covered = {"graph.parameter", "graph.require", "graph.audit", "graph.remark"}
    covered |= {"graph.schedule", "graph.pin"}
    covered |= {"graph.for", "graph.yield"}  # tests/state has these
    covered |= {f"graph.{use.op}" for case in CASES for use in case.uses}
    assert covered == {name for name in DEFINITIONS if name.startswith("graph.")}


def test_every_attribute_and_choice_has_a_row():
    ops = [op for case in CASES for op in case.module.entry.body.ops]
    for name in {op.name for op in ops}:
        for key, attribute in DEFINITIONS[name].attributes.items():
            values = [op[key] for op in ops if op.name == name]
            assert any(value != attribute.default for value in values), (name, key)
            assert all(choice in values for choice in attribute.choices), (name, key)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_symbolic_sizes(case, device):
    program = case.compile(device=device)
    for inputs in case.calls():
        assert_agrees(case, program, inputs)


# Fixing a size changes loops and indices, which are the same for every pointwise op and type.
@pytest.mark.parametrize(
    "case",
    [case.in_first_element() for case in CASES if not case.pointwise or case.name == "fma"],
    ids=str,
)
def test_fixed_sizes(case, device):
    for dims in case.dims[0], case.dims[-1]:
        assert_agrees(case, case.compile(device=device, dims=dims), case.inputs(dims))
