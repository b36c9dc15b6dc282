"""Every row of the table against the interpreter, on every device."""

import pytest

from tensmith_dialect.ops import DEFINITIONS
from tests.ops.agreement import assert_agrees
from tests.ops.cases import CASES


def test_every_op_has_a_row():
    # These compute nothing.
    covered = {"graph.parameter", "graph.require", "graph.audit", "graph.remark"}
    covered |= {"graph.schedule", "graph.pin"}
    covered |= {"graph.for", "graph.yield"}  # tests/state has these
    # tests/graph/test_decisions.py has the other control flow, and the forms that passes give it.
    covered |= {"graph.if", "graph.while", "graph.condition", "graph.bind_size"}
    covered |= {"graph.repeat", "graph.fail"}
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
