"""The oracle's comparison of a rewritten graph with its original can fail."""

from random import Random

import numpy as np
import pytest

from tensmith.options import Options
from tensmith.passes.manager import run_pipeline
from tensmith.pipeline import PLANNED
from tensmith.report.plan import remarks_in
from tensmith_dialect.attributes import Dense
from tensmith_dialect.builder import rewrite
from tests.support.graphs import REWRITABLE, Graph, random_graph
from tests.support.oracle import assert_near
from tests.support.programs import module_of

# The rewrite that applies, the statements, the result's type and the arguments. `w` is constant.
GRAPHS = [
    (
        "fp-algebra",
        "%h = graph.matmul %x, %w; %s = graph.div %h, 3.0; %y = graph.add %s, %h",
        "6x9xf32",
        {"x": "6x40xf32", "w": "40x9xf32"},
    ),
    ("fp-algebra", "%y = graph.pow %x, -3.0", "6x9xf64", {"x": "6x9xf64"}),
    (
        "winograd",
        "%y = graph.conv %x, %w",
        "1x16x12x12xf32",
        {"x": "1x16x14x14xf32", "w": "16x16x3x3xf32"},
    ),
    (
        "online-softmax",
        "%p = graph.softmax %x; %y = graph.matmul %p, %v",
        "6x9xf32",
        {"x": "6x70xf32", "v": "70x9xf32"},
    ),
]
# What a fault multiplies the result by: everywhere, or at its last element only.
FAULTS = {
    "all NaN": (np.nan, np.s_[:]),
    "one NaN": (np.nan, -1),
    "one infinity": (np.inf, -1),
    "1% off": (1.01, np.s_[:]),
    "0.1% off": (1.001, np.s_[:]),
    "one element 1% off": (1.01, -1),
}


def with_fault(module, factor, where):
    def plant(b, op, operands):
        if op.name != "func.return":
            return None
        factors = np.ones(operands[0].tensor.shape, operands[0].tensor.element.dtype)
        factors.reshape(-1)[where] = factor
        return b.keep(
            op, [b.graph("mul", operands[0], b.graph("constant", value=Dense.of(factors)))]
        )

    return module.with_functions(rewrite(module.entry, plant))


def rewritten(module, constants):
    planned = run_pipeline(module, PLANNED, Options("approximate", constants=constants))
    return planned, {remark["name"] for remark in remarks_in(planned) if remark["applied"]}


def assert_only_the_fault_fails(name, body, result, arguments, fault):
    module = module_of(f"{body}; return %y", result, **arguments)
    inputs = Graph(module, {}, 0).inputs({})
    constants = {key: x for key, x in inputs.items() if key == "w"}
    planned, applied = rewritten(module, constants)
    assert name in applied
    assert_near(planned, module, inputs, constants)
    with pytest.raises(AssertionError, match="a rewrite errs"):
        assert_near(with_fault(planned, *FAULTS[fault]), module, inputs, constants)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("graph", GRAPHS, ids=lambda graph: graph[0])
def test_a_faulty_rewrite_fails(graph, fault):
    assert_only_the_fault_fails(*graph, fault)


@pytest.mark.parametrize("fault", ["one NaN", "1% off"])
def test_a_faulty_rewrite_fails_in_f16(fault):
    body = "%y = graph.div %x, 3.0"
    assert_only_the_fault_fails("fp-algebra", body, "6x9xf16", {"x": "6x9xf16"}, fault)


def test_a_rounding_may_cross_a_threshold():
    original, rewrite = (
        module_of(f"%q = graph.{step}; %y = graph.floor %q; return %y", "999xf32", x="999xf32")
        for step in ("div %x, 41.0", f"mul %x, {1 / 41}")
    )
    x = np.arange(999, dtype="f") * 41
    assert (np.floor(x / 41) != np.floor(x * np.float32(1 / 41))).any()
    assert_near(rewrite, original, {"x": x}, {})


def test_winograd_may_turn_an_infinity_into_nan():
    body = "%h = graph.conv %x, %w; %y = graph.relu %h; return %y"
    module = module_of(body, "1x1x2x2xf32", x="1x2x4x4xf32", w="1x2x3x3xf32")
    inputs = {"x": np.ones((1, 2, 4, 4), "f"), "w": np.ones((1, 2, 3, 3), "f")}
    inputs["x"][0, 0, 1, 1] = -np.inf
    planned, applied = rewritten(module, {})
    assert "winograd" in applied
    assert_near(planned, module, inputs, {})


def test_real_rewrites_pass():
    count = 0
    for seed in range(40):
        graph = random_graph(Random(seed), REWRITABLE)
        planned, applied = rewritten(graph.module, weights := graph.weights())
        assert_near(planned, graph.module, graph.inputs(graph.dims), weights)
        count += bool(applied)
    assert count >= 15
