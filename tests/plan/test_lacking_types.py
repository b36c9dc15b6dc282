"""What the planner says where a target lacks a type, or cannot keep a profile."""

import numpy as np
import pytest

import tensmith
from tensmith.driver import compile_module
from tensmith.options import Options
from tests.support.programs import module_of

each_target = pytest.mark.parametrize("target", ["apple7", "webgpu"])


@each_target
@pytest.mark.parametrize(
    ("line", "given", "result", "lacked"),
    [
        ("exp %x", "4xf64", "4xf64", "f64"),
        ("cast %x {to = f64}", "4xf32", "4xf64", "f64"),
        ("cast %x {to = f32}", "4xf64", "4xf32", "f64"),
        ("matmul %x, %x", "4x4xf64", "4x4xf64", "f64"),
        ("conj %x", "4xcomplex<f64>", "4xcomplex<f64>", "complex<f64>"),
    ],
)
def test_a_node_in_f64_is_refused_with_its_place(target, line, given, result, lacked):
    module = module_of(f"%y = graph.{line}; return %y", result, x=given)
    with pytest.raises(tensmith.CompileError) as failure:
        compile_module(module, Options(machine=target))
    _, node, cause = str(failure.value).splitlines()
    assert node.startswith(f"  node 0, {line.split()[0]} at ") and ":2:" in node
    assert cause.strip() == f"{target} has no {lacked}"


@each_target
def test_f64_work_on_constants_runs_on_the_host(target):
    body = "%e = graph.exp %w; %s = graph.cast %e {to = f32}; %y = graph.mul %x, %s; return %y"
    module = module_of(body, "5000xf32", x="5000xf32", w="5000xf64")
    plan = compile_module(module, Options(machine=target, constants={"w": np.ones(5000)})).plan
    assert [launch["element"] for launch in plan["launches"]] == ["f32"]


@each_target
def test_reproducible_is_refused_once_with_its_reason(target):
    module = module_of("%e = graph.exp %x; %y = graph.neg %e; return %y", "4xf32", x="4xf32")
    with pytest.raises(tensmith.CompileError, match=f"^{target} .* flush subnormal .* 'default'"):
        compile_module(module, Options("reproducible", target))
