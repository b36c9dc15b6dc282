import json

import numpy as np
import pytest

import tensmith
from tensmith.capsules import CapsuleModule, Numerics, Shapes
from tensmith.capsules.registry import Registry
from tensmith.plan.planner import Row, merged
from tests.support.planning import DENSE, capsule, capsules_in, chain, dense_inputs

GENERATED_RELU = "generated/cpu/relu/map"


def chosen(*capsules, **policy):
    """The capsule that a relu gets, with one module for each of `capsules`."""
    modules = [CapsuleModule(f"m{n}", [each]) for n, each in enumerate(capsules)]
    (key,) = capsules_in(tensmith.compile(chain("relu {}"), modules=modules, **policy))
    return key


def test_nodes_keep_their_order_number_and_location():
    plan = tensmith.compile(tensmith.parse(DENSE)).plan
    assert [(g["nodes"], g["op"]) for g in plan["groups"]] == [
        ([0], "mul"), ([1], "matmul"), ([2], "max"), ([3], "softmax"),
    ]  # fmt: skip
    assert [node["location"] for node in plan["nodes"]] == [
        "<string>:3:13", "<string>:4:8", "<string>:5:10", "<string>:6:8",
    ]  # fmt: skip
    assert json.loads(json.dumps(plan)) == plan


@pytest.mark.parametrize(
    ("op", "element", "operation"),
    [
        ("gelu {}", "f32", "gelu.erf"),
        ('gelu {} {approximate = "tanh"}', "f32", "gelu.tanh"),
        ("div {}, 3", "f32", "div.true"),
        ("div {}, 3", "i32", "div.truncating"),
        ("pow {}, 3", "i32", "pow.integer"),
        ("mod {}, 3", "i32", "mod"),
        ("mod {}, 3 {fmod = true}", "i32", "rem"),
    ],
)
def test_each_meaning_is_its_own_operation(op, element, operation):
    (row,) = tensmith.compile(chain(op, type=f"tensor<4x{element}>")).plan["groups"]
    assert row["op"] == operation


def test_a_capsule_for_a_neighbouring_operation_is_never_taken():
    module = CapsuleModule("m", [capsule("gelu.tanh")])
    with pytest.raises(tensmith.CompileError, match=r"node 0, gelu\.erf"):
        tensmith.compile(chain("gelu {}"), modules=[module], provider="only:mine")


def test_the_provider_comes_from_the_policy_and_not_from_module_order():
    a, b = capsule(provider="a"), capsule(provider="b")
    for order in ((a, b), (b, a)):
        assert chosen(*order) == GENERATED_RELU
        assert chosen(*order, provider="prefer:a") == a.key
        assert chosen(*order, provider="only:b") == b.key


def test_auto_takes_other_providers_by_name_where_nothing_is_generated(monkeypatch):
    monkeypatch.setattr("tensmith.capsules.providers._registry_of", lambda _: Registry.of(()))
    a, b = (capsule(provider=name, elements=("f16",)) for name in "ab")
    for order in ((a, b), (b, a)):
        program = tensmith.compile(
            chain("relu {}", type="tensor<2xf16>"), modules=[CapsuleModule("m", order)]
        )
        assert capsules_in(program) == [a.key]
    assert program(np.array([-1, 2], np.float16)).tolist() == [0, 2]


def test_within_a_provider_the_first_capsule_that_fits_wins():
    matrices, second, third = (
        capsule(name="z", shapes=Shapes(2)),
        capsule(name="y"),
        capsule(name="x"),
    )
    assert chosen(matrices, second, third, provider="only:mine") == second.key


@pytest.mark.parametrize(
    ("candidate", "policy", "reason"),
    [
        (capsule(trust="external"), {}, "it is trusted-external"),
        (capsule(numerics=Numerics()), {"profile": "reproducible"}, "'reproducible' forbids"),
        (capsule(elements=("f64",)), {}, "it does not take f32"),
        (capsule(shapes=Shapes(2, 2)), {}, "it takes ranks 2 to 2"),
    ],
)
def test_a_refused_capsule_is_passed_over_or_explained(candidate, policy, reason):
    assert chosen(candidate, provider="prefer:mine", **policy) == GENERATED_RELU
    with pytest.raises(tensmith.CompileError, match=f"mine/cpu/relu/plain: .*{reason}"):
        chosen(candidate, provider="only:mine", **policy)


def test_availability_is_asked_once():
    asked = []
    module = CapsuleModule(
        "m", [capsule(), capsule("neg")], lambda: asked.append(1) or "no licence"
    )
    program = tensmith.compile(
        chain("relu {}", "neg {}", "relu {}"), modules=[module], provider="prefer:mine"
    )
    assert asked == [1] and all(key.startswith("generated") for key in capsules_in(program))
    with pytest.raises(tensmith.CompileError, match="plain: no licence"):
        tensmith.compile(chain("relu {}"), modules=[module], provider="only:mine")


def test_failure_lists_every_node_and_every_candidate():
    module = chain("relu {}", "exp {}", type="tensor<4xf16>")
    with pytest.raises(tensmith.CompileError) as failure:
        tensmith.compile(module, modules=[CapsuleModule("m", [capsule()])], provider="only:mine")
    lines = str(failure.value).splitlines()
    assert lines[0] == "no capsule fits 2 nodes:"
    assert [line.split(" at ")[0] for line in lines if " at " in line] == [
        "  node 0, relu",
        "  node 1, exp",
    ]
    assert [line.split(": ")[1].split(" (")[0] for line in lines[2:5]] == [
        "it does not take f16",
        "the policy admits only the provider 'mine'",
        "the policy admits only the provider 'mine'",
    ]


def test_the_reference_runs_only_what_nothing_else_can_and_only_when_asked():
    module = chain("relu {}", "cast {} {to = f16}", "cast {} {to = f32}", type="tensor<2xf32>")
    policy = {"modules": [CapsuleModule("m", [capsule()])], "provider": "only:mine"}
    program = tensmith.compile(module, fallback="reference", **policy)
    assert capsules_in(program) == [capsule().key, "reference/cpu/cast/numpy"]
    assert program(np.array([1.0003, 123.456], "f")).tolist() == [1, 123.4375]
    assert "reference" not in str(capsules_in(tensmith.compile(module, fallback="reference")))


def test_twenty_relus_are_one_row_and_one_launch():
    plan = tensmith.compile(chain(*["relu {}"] * 20)).plan
    assert [(g["nodes"], g["op"]) for g in plan["groups"]] == [(list(range(20)), "relu")]
    assert len(plan["launches"]) == 1


def test_only_adjacent_nodes_share_a_row():
    plan = tensmith.compile(chain("relu {}", "relu {}", "neg {}", "relu {}")).plan
    assert [g["nodes"] for g in plan["groups"]] == [[0, 1], [2], [3]]


@pytest.mark.parametrize("change", [{"trust": "external"}, {"numerics": Numerics(ulps=1)}])
def test_capsules_with_one_name_and_another_contract_do_not_share_a_row(change):
    one, other = capsule(), capsule(**change)
    assert one.key == other.key
    rows = merged([Row((0,), one), Row((1,), capsule()), Row((2,), other)])
    assert [(row.nodes, row.capsule) for row in rows] == [((0, 1), one), ((2,), other)]


def test_fusion_never_crosses_providers_and_what_is_selected_runs():
    calls = []

    def run(inputs, outputs, attributes):
        calls.append(inputs[0].tolist())
        outputs[0][...] = 7

    module = CapsuleModule("m", [capsule(run=run)])
    ops = chain("neg {}", "abs {}", "relu {}", "relu {}", "add {}, 1.0", type="tensor<2xf32>")
    program = tensmith.compile(ops, modules=[module], provider="prefer:mine")
    assert [(launch["provider"], launch["nodes"]) for launch in program.plan["launches"]] == [
        ("generated", [0, 1]), ("mine", [2]), ("mine", [3]), ("generated", [4]),
    ]  # fmt: skip
    assert program(np.array([1, -2], "f")).tolist() == [8, 8]
    assert calls == [[1, 2], [7, 7]]


def test_work_on_constants_is_accounted_for_on_the_device_where_it_runs():
    text = DENSE.replace(
        "%y = graph.matmul %scaled, %w", "%e = graph.exp %w\n%y = graph.matmul %scaled, %e"
    )
    inputs = dense_inputs()
    program = tensmith.compile(
        tensmith.parse(text), device="cuda-sim", constants={"w": inputs["w"]}
    )
    assert [key.split("/")[1] for key in capsules_in(program)] == [
        "cuda",
        "cpu",
        "cuda",
        "cuda",
        "cuda",
    ]
    assert program.plan["once"] == [1]
    np.testing.assert_array_equal(
        program(inputs["x"]), tensmith.compile(tensmith.parse(text)).run(inputs)
    )


def test_the_passes_show_their_result_in_the_ir():
    selected = tensmith.run_passes(chain("relu {}", "relu {}"), "select-capsules")
    assert str(selected).count(f'plan.capsule = "{GENERATED_RELU}"') == 2
    grouped = str(tensmith.run_passes(selected, "group-kernels"))
    assert f'graph.audit {{nodes = [0, 1], op = "relu", capsule = "{GENERATED_RELU}"}}' in grouped
    assert (
        str(tensmith.run_passes(tensmith.parse(grouped), "select-capsules,group-kernels"))
        == grouped
    )


def test_a_capsule_stated_in_the_text_is_kept_or_refused():
    stated = chain('relu {} {plan.capsule = "reference/cpu/relu/numpy"}', "relu {}")
    program = tensmith.compile(stated, fallback="reference")
    assert capsules_in(program) == ["reference/cpu/relu/numpy", GENERATED_RELU]
    with pytest.raises(tensmith.CompileError, match="does not ask for the reference"):
        tensmith.compile(stated)
    with pytest.raises(tensmith.CompileError, match="it computes relu, not tanh"):
        tensmith.compile(chain(f'tanh {{}} {{plan.capsule = "{GENERATED_RELU}"}}'))


@pytest.mark.parametrize("last_pass", ["dce", "fuse", "fuse,lower"])
def test_the_contract_check_holds_a_stored_plan_to_todays_policy(last_pass):
    modules = [CapsuleModule("m", [capsule(trust="external")])]
    policy = {"modules": modules, "provider": "prefer:mine", "assurance": "trusted"}
    text = str(
        tensmith.run_passes(chain("neg {}", "relu {}"), f"group-kernels,{last_pass}", **policy)
    )
    assert capsules_in(tensmith.compile(tensmith.parse(text), **policy))[1] == "mine/cpu/relu/plain"
    with pytest.raises(
        tensmith.CompileError, match=r"(?s)breaks the policy.*nodes \[1\].*trusted-external"
    ):
        tensmith.compile(tensmith.parse(text), modules=modules)
    disguised = text.replace(
        '"relu", capsule = "mine/cpu/relu/plain"', f'"relu", capsule = "{GENERATED_RELU}"'
    )
    with pytest.raises(tensmith.CompileError, match="node 1: it states mine/cpu/relu/plain, but"):
        tensmith.compile(tensmith.parse(disguised), modules=modules)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({"provider": "torch"}, "'auto', 'prefer:NAME' or 'only:NAME'"),
        ({"provider": "only:torch"}, "no enabled module offers the provider 'torch'"),
        ({"assurance": "trust"}, "did you mean 'trusted'"),
        ({"fallback": True}, "unknown fallback"),
        ({"profile": "reproducable"}, "did you mean 'reproducible'"),
        ({"settings": {"winograt": True}}, "did you mean 'winograd'"),
        ({"settings": {"tensor-cores": "on"}}, "off, half, tf32"),
    ],
)
def test_a_wrong_policy_is_named(policy, message):
    with pytest.raises(tensmith.CompileError, match=message):
        tensmith.compile(chain("relu {}"), **policy)
