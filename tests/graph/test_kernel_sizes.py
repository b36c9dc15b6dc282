"""Kernels and loop functions that were written for some sizes are called at others."""

import numpy as np
import pytest

import tensmith
from tests.support.bits import assert_same_bits
from tests.support.programs import module_of

CALLER = """
func.func @caller(%a: tensor<[M]x[N]xf32>, %b: tensor<1x[N+1]xf32>, %c: tensor<3x5xf32>)
    -> (tensor<[N]x[M]xf32>, tensor<[N+1]x1xf32>, tensor<5x3xf32>, tensor<[M]x[N]xf32>) {
  %p = func.call @main(%a)
  %q = func.call @main(%b)
  %r = func.call @main(%c)
  %s = func.call @main(%p)
  return %p, %q, %r, %s
}"""


@pytest.mark.parametrize("passes", ["fuse", "fuse,schedule,lower", "fuse,schedule,lower,legalize"])
def test_each_call_has_its_own_sizes(passes, device):
    body = "%t = graph.transpose %x; %s = graph.reduce_sum %t {axes = [1]}; %y = graph.sub %t, %s"
    callee = module_of(f"{body}; return %y", "[M]x[N]xf32", x="[N]x[M]xf32")
    target = None if device == "cpu" else "sm_80"
    text = str(tensmith.run_passes(callee, f"bind,decompose,{passes}", target=target))
    module = tensmith.parse(text.strip().removesuffix("}") + CALLER + "}").with_entry("caller")
    rng = np.random.default_rng(0)
    shapes = {"a": (9, 4), "b": (1, 5), "c": (3, 5)}
    inputs = {name: rng.integers(-9, 9, shape).astype("f") for name, shape in shapes.items()}
    expected = [x.T - x.T.sum(1, keepdims=True) for x in inputs.values()]
    expected.append(expected[0].T - expected[0].T.sum(1, keepdims=True))
    assert_same_bits(tensmith.interpret(module, inputs), tuple(expected))
    for dims in {}, {"N": 4}:
        program = tensmith.compile(module, device=device, target=target, dims=dims)
        assert_same_bits(program.run(inputs), tuple(expected))
    inlined = str(tensmith.run_passes(module, "inline,bind", dims={"M": 9}))
    assert str(tensmith.parse(inlined)) == inlined


def test_a_size_that_the_host_derives_follows_its_names():
    arguments = {name.lower(): f"[{name}]xf32" for name in "ABCDE"}
    body = "%j = graph.concat %a, %b, %c, %d, %e {axis = 0}; %m = graph.materialize %j;"
    module = module_of(f"{body} %y = graph.neg %m; return %y", "[A+B+C+D+E]xf32", **arguments)
    lowered = tensmith.run_passes(module, "bind,decompose,fuse,schedule,lower")
    assert "loop.derived" in str(lowered)
    arrays = [np.arange(n, dtype="f") for n in (3, 0, 2, 9, 1)]
    assert_same_bits(tensmith.compile(lowered, dims={"A": 3})(*arrays), -np.concatenate(arrays))
