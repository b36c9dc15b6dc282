"""Every row of the table against the interpreter, on every device."""

import pytest

from tensmith.audit.verdicts import judge
from tensmith.capsules import Numerics
from tensmith.plan.notes import is_node
from tensmith.plan.operations import operation_of
from tensmith.providers.generated import CPU, PTX
from tensmith_dialect.attributes import substitute_in
from tensmith_dialect.interpreter import Interpreter, evaluate
from tensmith_dialect.ops import DEFINITIONS
from tests.ops.bits import as_tuple
from tests.ops.cases import CASES

NUMERICS = {capsule.operation: capsule.numerics for capsule in CPU.capsules}
ON_TENSOR_CORES = {(c.operation, c.elements[0]): c for c in PTX.capsules if "k16" in c.name}


def numerics_of(op, program):
    name = operation_of(op).name
    capsule = ON_TENSOR_CORES.get((name, op.results[0].tensor.element.name))
    return capsule.numerics if capsule and program.executable.device == "cuda" else NUMERICS[name]


def assert_agrees(case, program, inputs):
    """Each result against the interpreter's, to the bound of the capsule that computed it."""
    operands = {}

    def recorded(op, arrays, sizes):
        operands[op] = (substitute_in(op.meaning, sizes), arrays)
        return evaluate(op, arrays, sizes)

    actual, uses = as_tuple(program.run(inputs)), case.use_of_each_result
    expected = Interpreter(case.module, {}, recorded)(**inputs, **case.constants)
    for use, value, got, wanted in zip(
        uses, case.module.entry.results, actual, expected, strict=True
    ):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), use
        attributes, arrays = operands[value.op]
        numerics = numerics_of(value.op, program) if is_node(value.op) else Numerics()
        verdict = judge(DEFINITIONS[value.op.name], attributes, numerics, arrays, got, wanted)
        assert verdict.holds, f"{verdict}\n{use}"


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
