"""A product of constants runs where its capsule says: once on the host, or on tensor cores."""

import numpy as np
import pytest

import tensmith
from tests.recipes.gpu_programs import simulated
from tests.support.bits import assert_same_bits

RNG = np.random.default_rng(0)
MATMUL = "graph.matmul %a, %b", (24, 4), (4, 24), "24x24"
# Its result is laid out afterwards, which is worth storing whatever its size.
CONV = "graph.conv %a, %b", (1, 1, 8, 9), (33, 1, 3, 3), "1x33x6x7"


def program(product, a, b, shape, ending="graph.relu %p", result=None):
    a, b = ("x".join(map(str, x)) for x in (a, b))
    return f"""
    func.func @main(%a: tensor<{a}xf32>, %b: tensor<{b}xf32>, %x: tensor<2xf32>)
        -> (tensor<{shape}xf32>, tensor<{result or shape}xf32>, tensor<2xf32>) {{
      %p = {product}
      %y = {ending}
      %z = graph.neg %x
      return %p, %y, %z
    }}"""


def operands(a, b):
    return {n: RNG.standard_normal(x).astype(np.float32) for n, x in (("a", a), ("b", b))}


def is_truthful(compiled):
    launched = {node for launch in compiled.plan["launches"] for node in launch["nodes"]}
    on_host = (row for row in compiled.plan["groups"] if "/cpu/" in row["capsule"])
    return all(launched.isdisjoint(row["nodes"]) for row in on_host)


@pytest.mark.parametrize(
    ("case", "ending"),
    [
        (CONV, ()),
        (MATMUL, ()),
        (MATMUL, ("graph.reduce_max %p {axes = [1], keepdims = false}", "24")),
    ],
    ids=["conv", "matmul", "with a small consumer"],
)
def test_one_on_tensor_cores_has_their_bits(case, ending):
    text, constants, x = program(*case, *ending), operands(*case[1:3]), np.ones(2, np.float32)
    bound = simulated(text, profile="approximate", constants=constants)
    assert bound.plan["groups"][0]["capsule"].endswith("tf32")
    assert is_truthful(bound)
    assert_same_bits(bound(x), simulated(text, profile="approximate")(*constants.values(), x))


def test_a_small_one_runs_once_in_f32():
    case = "graph.matmul %a, %b", (4, 24), (24, 4), "4x4"
    text, constants, x = program(*case), operands(*case[1:3]), np.ones(2, np.float32)
    bound = simulated(text, profile="approximate", constants=constants)
    assert "/cpu/" in bound.plan["groups"][0]["capsule"]
    assert is_truthful(bound)
    assert_same_bits(bound(x), tensmith.compile(tensmith.parse(text))(*constants.values(), x))


def test_one_that_was_planned_before_its_operands_were_bound_stays_on_tensor_cores():
    case = "graph.matmul %a, %b", (4, 24), (24, 4), "4x4"
    module, constants = tensmith.parse(program(*case)), operands(*case[1:3])
    options, x = {"profile": "approximate", "target": "sm_80"}, np.ones(2, np.float32)
    planned = str(tensmith.run_passes(module, "select-capsules,group-kernels", **options))
    bound = simulated(planned, constants=constants, **options)
    assert_same_bits(bound(x), simulated(planned, **options)(*constants.values(), x))
