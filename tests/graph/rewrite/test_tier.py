"""The rewrites together: their order, their fixed point, their remarks and the policy."""

import numpy as np

import tensmith
from tensmith.capsules import CapsuleModule
from tensmith.report.plan import remarks_in
from tests.support.planning import capsule
from tests.support.programs import module_of

LAYER = module_of(
    """
    %c = graph.conv %x, %w;
    %n = graph.batch_norm %c, %v, %v, %v, %v;
    %y = graph.div %n, 3.0;
    return %y
    """,
    "1x4x4x4xf32",
    x="1x2x6x6xf32",
    w="4x2x3x3xf32",
    v="4xf32",
)
RNG = np.random.default_rng(0)
CONSTANTS = {"w": RNG.random((4, 2, 3, 3), np.float32), "v": 1 + RNG.random(4, np.float32)}


def test_scales_are_in_the_filters_before_they_are_transformed():
    options = {"profile": "approximate", "constants": CONSTANTS}
    after = tensmith.run_passes(LAYER, "bind,rewrite", **options)
    bias = after.entry.results[0].op
    assert (bias.name, bias.operands[0].op.name) == ("graph.add", "graph.winograd")
    assert str(tensmith.run_passes(after, "rewrite", **options)) == str(after)
    inputs = {"x": RNG.random((1, 2, 6, 6), np.float32)}
    got, expected = (tensmith.interpret(m, inputs, constants=CONSTANTS) for m in (after, LAYER))
    np.testing.assert_allclose(got, expected, rtol=1e-5)


def test_equal_remarks_are_one_that_lists_their_nodes():
    steps = "".join(
        f"%p{n} = graph.mul %v{n}, %v0; %v{n + 1} = graph.add %p{n}, %v0;" for n in range(3)
    )
    module = module_of(f"{steps} return %v3", "4xf32", v0="4xf32")
    for profile in "default", "approximate":
        after = tensmith.run_passes(module, "rewrite", profile=profile)
        (remark,) = remarks_in(after)
        assert (remark["applied"], remark["nodes"]) == (profile == "approximate", [1, 3, 5])
        assert str(tensmith.run_passes(after, "rewrite", profile=profile)) == str(after)


def test_an_op_whose_capsule_is_stated_stays():
    stated = '{plan.capsule = "generated/cpu/mul/map"}'
    body = f"%p = graph.mul %x, %x {stated}; %y = graph.add %p, %x; return %y"
    after = tensmith.run_passes(
        module_of(body, "4xf32", x="4xf32"), "rewrite", profile="approximate"
    )
    assert "graph.fma" not in str(after)


def test_a_rewrite_declines_if_no_capsule_is_admitted_for_what_it_makes():
    body = "%p = graph.mul %x, %x; %y = graph.add %p, %x; return %y"
    mine = CapsuleModule("m", [capsule("mul"), capsule("add")])
    policy = {"profile": "approximate", "modules": [mine], "provider": "only:mine"}
    after = tensmith.run_passes(module_of(body, "4xf32", x="4xf32"), "rewrite", **policy)
    (remark,) = remarks_in(after)
    assert not remark["applied"] and "no capsule for the graph.fma" in remark["reason"]
