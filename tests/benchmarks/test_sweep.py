import json
import re

import numpy as np
import pytest
from click.testing import CliRunner

pytest.importorskip("onnx")

from benchmarks.sweep import FAMILIES, measure
from benchmarks.sweep.__main__ import main
from benchmarks.sweep.cases import cases_of, expanded, model_of
from tensmith_dialect.types import ELEMENTS


def test_braces_give_a_case_for_each_choice():
    assert expanded("{A|B}(x, {0|[1,2]})") == ["A(x, 0)", "A(x, [1,2])", "B(x, 0)", "B(x, [1,2])"]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_table_holds_distinct_expressions(family):
    cases = cases_of(family)
    assert len(set(cases)) == len(cases) > 0
    for case in cases:
        compile(case, family, "eval")
        assert set(re.findall(r"(\w+)\[", case)) <= {*ELEMENTS, *re.findall(r"(\w+) :=", case)}


def test_an_unknown_type_is_named():
    with pytest.raises(ValueError, match="'u8' is no element type"):
        model_of("Abs(u8[3, 4])")


def test_a_line_becomes_a_model():
    model = model_of("Gather((x := f32[~5,3]), i64[4] % 5), Add(x, const(f32[3]))")
    graph = model.proto.graph
    assert [node.op_type for node in graph.node] == ["Gather", "Add"]
    assert graph.node[0].input[0] == graph.node[1].input[0]
    rows, columns = graph.input[0].type.tensor_type.shape.dim
    assert (rows.dim_param, columns.dim_value) == ("n5", 3)
    x, index = model.inputs.values()
    assert x.shape == (5, 3)
    assert len(set(index) & set(range(5))) == 4


@pytest.mark.parametrize(
    "wrong", [np.float32([1, 2.01]), np.float32([1, np.nan]), np.float64([1, 2]), np.float32([1])]
)
def test_another_result_is_refused(wrong):
    measure.check([np.float32([1, 2])], [np.float32([1, 2])])
    with pytest.raises(measure.WrongResult):
        measure.check([wrong], [np.float32([1, 2])])


def test_a_failure_is_reported_beside_the_other_cases(tmp_path):
    pytest.importorskip("onnxruntime")
    figures = tmp_path / "sweep.json"
    result = CliRunner().invoke(main, ["--case", "{Nope|Relu}(f32[~64])", "--json", str(figures)])
    assert result.exit_code == 1
    assert "1 of 2 cases failed" in result.output
    (relu,) = json.loads(figures.read_text())["given"]
    assert relu["case"] in result.stdout
    assert [launch["kernel"] for launch in relu["launches"]] == ["tsm_map0"]
