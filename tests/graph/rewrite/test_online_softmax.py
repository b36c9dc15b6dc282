import re

import numpy as np
import pytest

import tensmith
from tensmith.driver import compile_module
from tensmith.options import Options
from tensmith_dialect import sizes
from tests.support.bits import assert_same_bits
from tests.support.planning import ROOT
from tests.support.programs import at_least_sizes, launches

WORKLOAD = ROOT / "benchmarks" / "workloads" / "attention.mlir"
CAUSAL = """
  %row = graph.iota {axis = 0} : tensor<[M]x[K]xi32>
  %col = graph.iota {axis = 1} : tensor<[M]x[K]xi32>
  %seen = graph.compare %col, %row {kind = "le"}
"""
SOFTMAX = "%p = graph.softmax %s"
SPELLED = """
  %peak = graph.reduce %s {kind = "max", axes = [-1]}
  %shifted = graph.sub %s, %peak
  %e = graph.exp %shifted
  %sum = graph.reduce %e {kind = "sum", axes = [-1]}
  %p = graph.div %e, %sum
"""


def attention(scores="%s = graph.mul %qk, 0.3", softmax=SOFTMAX, also=None):
    """`scores` makes %s from %qk, and `softmax` makes %p from %s."""
    results = "tensor<2x?x20xf32>" + (", tensor<2x?x?xf32>" if also else "")
    return tensmith.parse(f"""
    func.func @main(%q: tensor<2x[M]x8xf32>, %k: tensor<2x[K]x8xf32>, %v: tensor<2x[K]x20xf32>,
                    %bias: tensor<[M]x[K]xf32>, %mask: tensor<[M]x[K]xi1>) -> ({results}) {{
      %kt = graph.transpose %k {{perm = [0, 2, 1]}}
      %qk = graph.matmul %q, %kt
      {scores}
      {softmax}
      %y = graph.matmul %p, %v
      return %y{f", {also}" if also else ""}
    }}""")


def inputs_for(program, **dims):
    rng = np.random.default_rng(0)
    shapes = {input: input.type.concrete_shape(dims) for input in program.inputs}
    return {
        input.name: rng.random(shape) < 0.7
        if input.dtype == bool
        else rng.standard_normal(shape, "f")
        for input, shape in shapes.items()
    }


def assert_right(module, program, inputs):
    got, wanted = program.run(inputs), tensmith.interpret(module, inputs)
    for a, b in zip(*(x if isinstance(x, tuple) else (x,) for x in (got, wanted)), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)


def remarks(program):
    found = program.plan["rewrites"]
    return [(r["applied"], r["reason"]) for r in found if r["name"] == "online-softmax"]


def assert_one_blocked_kernel(program):
    assert "attend" in [group["op"] for group in program.plan["groups"]]
    assert (launches(program), at_least_sizes(program.plan["workspace_bytes"])) == (1, 0)


SCORES = {
    "plain": "%s = graph.reshape %qk {shape = [0, 0, 0]}",
    "scale and bias": "%0 = graph.div %qk, 7.0\n%s = graph.add %0, %bias",
    "soft cap": "%0 = graph.tanh %qk\n%s = graph.mul %0, 5.0",
    "boolean": "%s = graph.select %mask, %qk, -inf",
    "inverted": "%s = graph.select %mask, -inf, %qk",
    "causal": CAUSAL + "%s = graph.select %seen, %qk, -inf",
    "two masks": CAUSAL + "%0 = graph.select %seen, %qk, -inf\n%s = graph.select %mask, %0, -inf",
    "finite fill": "%s = graph.select %mask, %qk, -1.0e9",
}
SIZES = [(1, 1), (1, 600), (3, 0), (0, 3), (53, 31), (499, 513)]


@pytest.mark.parametrize("scores", SCORES)
def test_any_pointwise_change_of_the_scores_becomes_one_kernel(scores):
    module = attention(SCORES[scores])
    program = tensmith.compile(module)
    assert_one_blocked_kernel(program)
    for rows, keys in SIZES:
        assert_right(module, program, inputs_for(program, M=rows, K=keys))


def test_softmax_that_is_spelled_out_is_found():
    module = attention(softmax=SPELLED)
    program = tensmith.compile(module)
    assert_one_blocked_kernel(program)
    assert [applied for applied, _ in remarks(program)] == [True, True]
    assert_right(module, program, inputs_for(program, M=9, K=300))


GUARDS = {
    "nan": "%bad = graph.is_nan %0",
    "rows": """%any = graph.reduce %mask {kind = "max", axes = [1]}
               %bad = graph.not %any""",
}


@pytest.mark.parametrize("guard", GUARDS)
def test_a_guard_zeroes_the_rows_that_see_no_key_and_hides_no_other_nan(guard, device):
    guarded = f"%0 = graph.softmax %s\n{GUARDS[guard]}\n%p = graph.select %bad, 0.0, %0"
    module = attention("%1 = graph.select %mask, %bias, -inf\n%s = graph.add %qk, %1", guarded)
    program = tensmith.compile(module, device=device)
    assert [applied for applied, _ in remarks(program)] == [True]
    inputs = inputs_for(program, M=5, K=300)
    inputs["mask"][1] = False
    inputs["q"][0, 3, 0] = np.nan
    assert_right(module, program, inputs)
    inputs["v"][1, 7, 2] = np.nan
    assert np.isnan(np.asarray(program.run(inputs))[1, 0]).nonzero()[0].tolist() == [2]


def test_a_select_on_single_probabilities_is_no_guard():
    module = attention(softmax="%0 = graph.softmax %s\n%p = graph.select %mask, 0.0, %0")
    assert [applied for applied, _ in remarks(tensmith.compile(module))] == [False]


EXPORTED = """
func.func @main(%q: tensor<[B]x[M]x48xf32>, %k: tensor<[B]x[K]x16xf32>, %v: tensor<[B]x[K]x16xf32>)
    -> tensor<[B]x[M]x48xf32> {
  %0 = graph.reshape %q {shape = ["B", "M", 6, 8]}
  %1 = graph.transpose %0 {perm = [0, 2, 1, 3]}
  %2 = graph.reshape %1 {shape = ["6*B", "M", 8]}
  %3 = func.call @repeated(%k)
  %4 = graph.transpose %3 {perm = [0, 2, 1]}
  %5 = graph.matmul %2, %4
  %6 = graph.reshape %5 {shape = ["B", 6, "M", "K"]}
  %7 = graph.softmax %6
  %8 = graph.reshape %7 {shape = ["6*B", "M", "K"]}
  %9 = func.call @repeated(%v)
  %10 = graph.matmul %8, %9
  %11 = graph.reshape %10 {shape = ["B", 6, "M", 8]}
  %12 = graph.transpose %11 {perm = [0, 2, 1, 3]}
  %13 = graph.reshape %12 {shape = ["B", "M", 48]}
  return %13
}
func.func @repeated(%x: tensor<[B]x[K]x16xf32>) -> tensor<[6*B]x[K]x8xf32> {
  %0 = graph.reshape %x {shape = ["B", "K", 2, 1, 8]}
  %1 = graph.transpose %0 {perm = [0, 2, 3, 1, 4]}
  %2 = graph.broadcast %1 {shape = ["B", 2, 3, "K", 8]}
  %3 = graph.reshape %2 {shape = ["6*B", "K", 8]}
  return %3
}
"""


def test_grouped_query_heads_among_an_exporters_views(device):
    module = tensmith.parse(EXPORTED)
    program = tensmith.compile(module, device=device)
    assert_one_blocked_kernel(program)
    for rows in (1, 3):
        assert_right(module, program, inputs_for(program, B=2, M=rows, K=37))


def test_scores_that_are_computed_transposed():
    softmax = "%0 = graph.softmax %s {axis = 1}\n%p = graph.transpose %0 {perm = [0, 2, 1]}"
    scores = "%qt = graph.transpose %q {perm = [0, 2, 1]}\n%s = graph.matmul %k, %qt"
    module = attention(scores, softmax)
    program = tensmith.compile(module)
    assert_one_blocked_kernel(program)
    assert_right(module, program, inputs_for(program, M=11, K=270))


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (attention(softmax=SOFTMAX + " {axis = 0}"), "another axis"),
        (attention(softmax=SOFTMAX + " {axis = 1}"), "another axis"),
        (
            attention(softmax="%0 = graph.softmax %s\n%p = graph.transpose %0 {perm = [0, 2, 1]}"),
            "another axis",
        ),
        (attention(also="%p"), "another user"),
        (attention(softmax=SPELLED, also="%e"), "another user"),
        (attention(softmax=SPELLED.replace('"max"', '"min"')), "not x less its maximum"),
        (
            attention(softmax=SPELLED.replace('"max", axes = [-1]', '"max", axes = [1]')),
            "not x less its maximum",
        ),
        (attention(softmax=SPELLED.replace('"sum", axes = [-1]', '"mean", axes = [-1]')), None),
        (attention(softmax="%p = graph.log_softmax %s"), None),
        (attention(softmax="%0 = graph.softmax %s\n%p = graph.mul %0, %bias"), None),
    ],
)
def test_a_near_miss_keeps_what_the_graph_says(module, reason):
    program = tensmith.compile(module)
    assert [(applied, reason in said) for applied, said in remarks(program)] == [
        (False, True)
    ] * bool(reason)
    inputs = inputs_for(program, **dict.fromkeys(program.executable.signature.derivations, 13))
    got, wanted = program.run(inputs), tensmith.interpret(module, inputs)
    for a, b in zip(*(x if isinstance(x, tuple) else (x,) for x in (got, wanted)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4)


def test_it_needs_its_licence_and_a_capsule():
    (declined,) = remarks(tensmith.compile(attention(), settings={"online-softmax": False}))
    assert declined[0] is False and "online-softmax is off" in declined[1]
    with pytest.raises(tensmith.CompileError, match="no capsule fits"):
        tensmith.compile(attention(), modules=["torch"], provider="only:torch")
    text = str(
        tensmith.run_passes(attention(), "online-softmax", modules=["torch"], provider="only:torch")
    )
    assert "admits no capsule for the graph.attend" in text and "= graph.attend" not in text


@pytest.mark.parametrize("module", [attention(SCORES["two masks"], SPELLED), attention(also="%p")])
def test_it_is_idempotent(module):
    once = tensmith.run_passes(module, "online-softmax")
    assert str(tensmith.run_passes(once, "online-softmax")) == str(once)


def test_an_excluded_key_contributes_nothing_even_if_it_is_not_finite(device):
    program = tensmith.compile(attention(SCORES["causal"]), device=device)
    inputs = inputs_for(program, M=7, K=300)
    clean = program.run(inputs)
    inputs["v"][:, 4], inputs["v"][:, 290], inputs["k"][:, 280] = np.inf, np.nan, np.nan
    spoiled = program.run(inputs)
    assert_same_bits(spoiled[:, :4], clean[:, :4])
    assert np.isposinf(spoiled[:, 4:]).all()


def test_an_additive_mask_is_skipped_only_over_finite_values():
    module = attention("%s = graph.add %qk, %bias")
    program = tensmith.compile(module)
    inputs = inputs_for(program, M=7, K=600)
    inputs["bias"][:, :256] = inputs["bias"][:, 512:] = inputs["bias"][3] = -np.inf
    inputs["v"][0, 550, 2] = np.inf
    assert_right(module, program, inputs)
    is_nan = np.isnan(program.run(inputs))
    assert is_nan[0, :, 2].all() and is_nan[:, 3].all() and is_nan.sum() == 2 * 20 + 6


def with_schedule(module, settings):
    fused = tensmith.run_passes(module, "rewrite,group-kernels,decompose,fuse")
    return tensmith.parse(
        re.sub(r"(kernel.compute [^{]*\{)", rf"\1schedule = {{{settings}}}, ", str(fused))
    )


def test_no_schedule_thread_count_or_device_changes_a_bit():
    module = attention(SCORES["two masks"])
    program = tensmith.compile(module, threads=1)
    inputs, few = inputs_for(program, M=300, K=530), inputs_for(program, M=3, K=270)
    for settings in ("block_rows = 5, tile_rows = 5, lanes = 4", "tile_rows = 1, tile_vectors = 3"):
        assert_same_bits(
            tensmith.compile(with_schedule(module, settings), threads=3).run(inputs),
            program.run(inputs),
        )
    assert_same_bits(tensmith.compile(module, device="cuda-sim").run(few), program.run(few))


def test_under_reproducible_the_chain_runs_in_blocks_of_rows_with_the_plain_ops_bits():
    module = attention(SCORES["causal"])
    fused = tensmith.compile(module, profile="reproducible")
    assert (len(fused.plan["launches"]), fused.plan["workspace_bytes"]) == (1, 0)
    apart = tensmith.compile(attention(SCORES["causal"], also="%p"), profile="reproducible")
    for rows, keys in [*SIZES, (13, 4200)]:
        inputs = inputs_for(fused, M=rows, K=keys)
        assert_same_bits(fused.run(inputs), apart.run(inputs)[0])


@pytest.mark.parametrize("profile", ["reproducible", "default", "approximate"])
def test_memory_stays_linear_in_every_profile(profile):
    executable = compile_module(tensmith.load(WORKLOAD), Options(profile))
    (launch,) = executable.launches
    threads = 16
    needed = executable.workspace_bytes + threads * launch.scratch_bytes
    assert sizes.evaluate(needed, {"S": 16384}) < 64 << 20
