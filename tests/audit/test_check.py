import numpy as np
import pytest

import tensmith
from tensmith.audit.check import check
from tensmith.audit.verdicts import nearness
from tensmith.backends.registry import target_for
from tensmith.capsules import CapsuleModule
from tensmith.kernel import point
from tensmith.options import Options
from tensmith.passes.discardable import nodes_of
from tensmith.passes.manager import Step
from tensmith.pipeline import PIPELINE
from tensmith.recipes.contraction.cpu import left_rows
from tests.support.planning import DENSE, capsule, dense_inputs
from tests.support.programs import module_of


def checked(*first, **options):
    inputs = dense_inputs(7)
    return check(tensmith.parse(DENSE), Options(**options), "cpu", inputs, list(map(Step, first)))


def test_a_right_program_passes_node_by_node(device):
    inputs = dense_inputs()
    options = Options(machine=target_for(device, None), dims={"T": 5}, constants={"w": inputs["w"]})
    report = check(tensmith.parse(DENSE), options, device, inputs)
    assert report.failure is None
    assert [finding.op.name for finding in report.nodes] == [
        "graph.mul",
        "graph.matmul",
        "graph.max",
        "graph.softmax",
    ]
    assert 0 < report.nodes[1].verdict.share < 1


def test_an_op_that_a_rewrite_would_replace_is_run_alone_as_it_is():
    body = "%c = graph.conv %x, %w; %y = graph.pow %c, 3.0; return %y"
    module = module_of(body, "1x1x2x2xf32", x="1x2x4x4xf32", w="1x2x3x3xf32")
    rng = np.random.default_rng(0)
    inputs = {"x": rng.random((1, 2, 4, 4), np.float32), "w": rng.random((1, 2, 3, 3), np.float32)}
    report = check(module, Options("approximate"), "cpu", inputs)
    assert report.failure is None
    assert {"graph.conv", "graph.winograd"} <= {finding.op.name for finding in report.nodes}


def test_wrong_code_for_one_op_names_its_node(monkeypatch):
    exp = point.exp_of_nonpositive
    monkeypatch.setattr(point, "exp_of_nonpositive", lambda x: exp(x * 1.0001))
    failure = checked().failure
    assert (nodes_of(failure.op), failure.stage, failure.location.line) == ((3,), "lower", 6)
    assert failure.capsule == "generated/cpu/softmax/reduction"


def test_a_pass_that_changes_a_result_is_named_with_the_first_node():
    @tensmith.define_pass("careless")
    def careless(module, options):
        def rule(builder, op, operands):
            return builder.graph("min", *operands) if op.name == "graph.max" else None

        return tensmith.rewrite_graphs(module, rule)

    failure = checked(careless).failure
    assert (failure.op.name, failure.stage) == ("graph.max", "careless")


def test_a_fault_that_only_fused_code_shows_is_laid_on_the_lowering(monkeypatch):
    """It spoils a matmul only when a prologue is packed with it."""
    pack = left_rows.pack

    def shifted(origin, value, rows, columns, *rest, **more):
        if value.op.name == "graph.mul":
            value = value.op.operands[0]
        pack(origin, value, rows, columns, *rest, **more)

    monkeypatch.setattr(left_rows, "pack", shifted)
    report = checked()
    assert all(finding.verdict.holds for finding in report.nodes)
    assert report.failure.stage == "lower"
    assert not np.isclose(report.failure.verdict.got, report.failure.verdict.expected)


@pytest.mark.parametrize("provider", ["auto", "only:mine"])
def test_a_node_that_never_runs_needs_no_capsule(provider):
    module = tensmith.parse("""
    func.func @main(%x: tensor<5xf32>) -> tensor<5xf32> {
      %unused = graph.cast %x {to = f16}
      %y = graph.relu %x
      return %y
    }""")
    inputs = {"x": np.arange(5, dtype="f")}
    options = Options(provider=provider, modules=[CapsuleModule("m", [capsule()])])
    assert check(module, options, "cpu", inputs).failure is None


def planned_text(last, **policy):
    names = [step.transform.name for step in PIPELINE]
    pipeline = ",".join(names[: names.index(last) + 1])
    return tensmith.run_passes(tensmith.parse(DENSE), pipeline, **policy)


def test_kernels_are_held_to_the_interpreter(monkeypatch):
    module = planned_text("fuse")
    assert check(module, Options(), "cpu", dense_inputs()).failure is None
    monkeypatch.setattr(point, "exp_of_nonpositive", lambda x: x * x + 1.0)
    assert check(module, Options(), "cpu", dense_inputs()).failure.op.name == "kernel.compute"


def test_the_parts_of_a_generated_node_go_to_no_other_provider():
    def run(inputs, outputs, attributes):
        outputs[0][...] = np.nan

    policy = {"modules": [CapsuleModule("m", [capsule("exp", run=run)])], "provider": "prefer:mine"}
    module = planned_text("decompose", **policy)
    assert check(module, Options(**policy), "cpu", dense_inputs()).failure is None


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "c8"])
def test_an_infinity_is_near_only_to_the_largest_floats_of_its_sign(dtype):
    def is_near(got, expected):
        arrays = (np.array([1, x], dtype) for x in (got, expected))
        return nearness(*arrays, licensed=False, near=1e-3).holds

    assert is_near(np.inf, np.inf) and is_near(np.inf, np.finfo(dtype).max)
    assert is_near(np.nan, np.nan) and not is_near(np.nan, 1)
    assert not (is_near(np.inf, 1) or is_near(1, -np.inf) or is_near(np.inf, -np.inf))
