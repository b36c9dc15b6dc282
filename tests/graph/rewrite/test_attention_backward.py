"""The rewrite finds attention's backward pass as people write it, and says why where it cannot."""

import numpy as np
import pytest

import tensmith
from tensmith.audit.check import check
from tensmith.options import Options
from tensmith_dialect import sizes
from tests.graph.rewrite import attentions
from tests.graph.rewrite.attentions import gradient_of, inputs
from tests.graph.rewrite.test_online_softmax import CAUSAL, attention, inputs_for, remarks
from tests.support.bits import assert_same_bits

KINDS = ["attention", "tiled", "contraction"]
NAMES = "q", "k", "v", "bias"
LOSS = """%waves = graph.sin %y
  %loss = graph.reduce %waves {kind = "sum", keepdims = false}
  return %loss"""


def families(program):
    return [x["kernel"].removeprefix("tsm_").rstrip("0123456789") for x in program.plan["launches"]]


def assert_near(module, program, given, tolerance=2e-5):
    named = {x.name: array for x, array in zip(program.inputs, given, strict=True)}
    for got, wanted in zip(program.run(named), tensmith.interpret(module, named), strict=True):
        assert np.isfinite(wanted).all()
        scale = max(np.abs(wanted.astype(float)).max(initial=0), 1)
        np.testing.assert_allclose(*(x.astype(float) for x in (got, wanted)), 0, tolerance * scale)


def with_loss(module):
    """The gradient of a module's one result, whose elements weigh as their sines."""
    text = (
        str(module).replace("return %y", LOSS).replace("-> tensor<2x[M]x20xf32>", "-> tensor<f32>")
    )
    return tensmith.parse(text)


@pytest.mark.sampled(4, 8, always=True)
@pytest.mark.parametrize("way", attentions.WAYS)
def test_one_kernel_gives_the_three_gradients(way):
    module = gradient_of(way, given := inputs())
    program = tensmith.compile(module)
    assert families(program).count("tiled") == 1 and "contraction" not in families(program)
    assert way is attentions.in_a_loop or families(program).count("attention") == 1
    assert_near(module, program, given)


@pytest.mark.parametrize("argnums", [(0,), (1, 2)])
def test_the_forward_product_may_be_dead_and_some_gradients_unasked(argnums):
    def loss(q, k, v, bias):
        return attentions.causal(q, k, v, bias).sum()

    module = tensmith.trace(tensmith.grad(loss, argnums), *(given := inputs()))
    program = tensmith.compile(module)
    assert {"attention", "tiled"} <= {*families(program)} - {"contraction"}
    got, wanted = program(*given), tensmith.interpret(module, dict(zip(NAMES, given, strict=True)))
    np.testing.assert_allclose(
        np.hstack([*map(np.ravel, got)]), np.hstack([*map(np.ravel, wanted)]), 0, 1e-4
    )


def test_the_workspace_is_linear_in_the_lengths():
    scores = f"{CAUSAL}\n%0 = graph.add %qk, %bias\n%s = graph.select %seen, %0, -inf"
    module = tensmith.grad(with_loss(attention(scores)), wrt=["q", "k", "v"])
    program = tensmith.compile(module)
    executable, short, long = program.executable, *({"M": n, "K": n} for n in (4096, 8192))
    for need in executable.workspace_bytes, *(x.scratch_bytes for x in executable.launches):
        few, many = (sizes.evaluate(need, {**at, "$workers": 1}) for at in (short, long))
        assert many <= 2 * few + 256
    for m, k in (1, 1), (0, 5), (5, 0), (300, 33), (7, 520):
        assert_near(module, program, [*inputs_for(program, M=m, K=k).values()])


@pytest.mark.sampled(1, 1000)
def test_an_onnx_model():
    pytest.importorskip("onnx")
    from tests.frontend.onnx.texts import model

    source = model(
        """(float[2, S, 8] q, float[2, S, 8] k, float[2, S, 8] v, float[S, S] bias) => (float y) {
          t = Transpose<perm = [0, 2, 1]>(k)  m = MatMul(q, t)  s = Add(m, bias)  p = Softmax(s)
          n = IsNaN(p)  zero = Constant<value = float {0}>()  w = Where(n, zero, p)
          o = MatMul(w, v)  c = Sin(o)  y = ReduceSum<keepdims = 0>(c) }"""
    )
    module = tensmith.grad(source, wrt=["q", "k", "v"])
    program = tensmith.compile(module)
    assert "tiled" in families(program) and "contraction" not in families(program)
    given = inputs_for(program, S=37)
    given["bias"][np.triu_indices(37)] = -np.inf
    assert_near(tensmith.grad(source, wrt=["q", "k", "v"]), program, [*given.values()])


@pytest.mark.sampled(1, 1000)
def test_a_row_that_sees_no_key_sends_nothing_back():
    def blind(q, k, v, bias):
        return np.where(np.arange(45)[:, None] < 3, 0, attentions._blind_rows(q, k) @ v)

    got, wanted = (
        tensmith.compile(gradient_of(way, inputs()))(*inputs())
        for way in (blind, attentions.rows_zeroed)
    )
    assert all(np.isfinite(x).all() for x in got) and not got[1][:, :, :3].any()
    assert_same_bits(got, wanted)


def causal_softmax(q, k, s):
    return attentions.softmax(np.where(attentions.gaps(q, k) >= 0, s, -np.inf))


def temperatures(q, k, v, bias):
    return causal_softmax(q, k, attentions.scores(q, k) / np.exp(bias[0, :4, None, None] / 4)) @ v


def alibi(q, k, v, bias):
    ramps = bias[0, :4, None, None] * attentions.gaps(q, k).astype(q.dtype)
    return causal_softmax(q, k, attentions.scores(q, k) - ramps / 30) @ v


def biased_keys(q, k, v, bias):
    return causal_softmax(q, k, attentions.scores(q, k) + bias[0]) @ v


@pytest.mark.sampled(1, 3)
@pytest.mark.parametrize("way", [temperatures, alibi, biased_keys])
def test_a_learned_scale_or_bias_is_summed_in_the_same_tiles(way):
    module = gradient_of(way, given := inputs(), (0, 1, 2, 3))
    program = tensmith.compile(module)
    assert families(program).count("tiled") == 1 and "contraction" not in families(program)
    assert_near(module, program, given)


def dropped(q, k, v, bias):
    return (causal_softmax(q, k, attentions.scores(q, k)) * (bias > -1) / 0.84) @ v


def dropped_by_select(q, k, v, bias):
    return np.where(bias > -1, causal_softmax(q, k, attentions.scores(q, k)) / 0.84, 0) @ v


def two_values(q, k, v, bias):
    p = causal_softmax(q, k, attentions.scores(q, k)) * (bias > -1)
    return p @ v + np.tanh(p @ (v * v))


@pytest.mark.sampled(2, always=True)
@pytest.mark.parametrize(
    ("way", "kernels"), [(dropped, 2), (dropped_by_select, 2), (two_values, 4)]
)
def test_dropout_stores_no_probabilities(way, kernels):
    """With one product the centre comes from y and dy, and else from a pass over the tiles."""
    module = gradient_of(way, given := inputs(260, 270, 1, 2))
    program = tensmith.compile(module)
    assert families(program).count("tiled") == kernels
    assert program.plan["workspace_bytes"] < given[3].nbytes
    assert_near(module, program, given)


@pytest.mark.sampled(1, 1000)
def test_dropout_hides_no_nan_of_a_row_that_sees_no_key():
    module = gradient_of(dropped, given := inputs(270, 260, 1, 1), (0,))
    program = tensmith.compile(module)
    assert "tiled" in families(program) and np.isnan(program(*given)[0])


def with_entropy(q, k, v, bias):
    p = attentions.softmax(attentions.scores(q, k))
    return p @ v + (p * np.log(p)).sum(-1, keepdims=True)


@pytest.mark.sampled(1, 3)
@pytest.mark.parametrize(
    ("way", "argnums", "reason"),
    [
        (attentions.capped_and_biased, (0, 3), "for each pair of a query and a key"),
        (dropped, (0, 1, 2), "as by dropout"),
        (with_entropy, (0, 1, 2), "another user"),
    ],
)
def test_a_near_miss_keeps_what_the_graph_says(way, argnums, reason):
    module = gradient_of(way, given := inputs(), argnums)
    program = tensmith.compile(module)
    assert any(reason in said for applied, said in remarks(program) if not applied)
    assert "tiled" not in families(program)
    assert_near(module, program, given)


def test_without_the_licence_no_op_changes():
    module = tensmith.grad(with_loss(attention()), wrt=["q", "k", "v"])
    before = tensmith.run_passes(module, "number-nodes")
    lines = str(tensmith.run_passes(before, "online-softmax", profile="reproducible")).splitlines()
    assert any("online-softmax is off" in line for line in lines)
    assert [line for line in lines if "graph.remark" not in line] == str(before).splitlines()


def test_the_gradient_of_the_gradient():
    def slope(q, k, v, bias):
        return tensmith.grad(lambda x: np.sin(attentions.causal(x, k, v, bias)).sum())(q)

    module = gradient_of(slope, given := inputs(9, 11, 1, 1))
    assert_near(module, tensmith.compile(module), given)


def test_it_is_idempotent():
    module = with_loss(attention("%s = graph.select %mask, %qk, -inf"))
    once = tensmith.run_passes(tensmith.grad(module, wrt=["q", "v"]), "online-softmax")
    assert "in_tiles" in str(once)
    assert str(tensmith.run_passes(once, "online-softmax")) == str(once)
    assert str(tensmith.parse(str(once))) == str(once)


@pytest.mark.sampled(1, 1000)
def test_check_audits_every_stage():
    module = gradient_of(attentions.causal, given := inputs(9, 13, 1, 2))
    report = check(module, Options(), "cpu", dict(zip(NAMES, given, strict=True)))
    assert report.failure is None and report.whole_kernels
    assert any("attend.statistics" in node.capsule for node in report.nodes)


@pytest.mark.sampled(1, 1000)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-13), (np.float16, 2.0**-7)])
def test_other_types(dtype, tolerance):
    module = gradient_of(attentions.causal, given := inputs(dtype=dtype))
    program = tensmith.compile(module)
    assert families(program).count("tiled") == 1
    assert_near(module, program, given, tolerance)


@pytest.mark.sampled(2, 1000, always=True)
@pytest.mark.parametrize("mask", ["causal and grouped", "flags", "bias"])
def test_pytorchs_own_backward_graph(mask):
    torch = pytest.importorskip("torch")
    from tests.support.torch_compile import assert_close, compiled

    how = {
        "causal and grouped": {"is_causal": True, "enable_gqa": True},
        "flags": {"attn_mask": torch.ones(70, 70).tril(-1) > 0},
        "bias": {"attn_mask": torch.randn(2, 1, 70, 70)},
    }[mask]

    def f(*given):
        heads = (x.transpose(1, 2) for x in given)
        return torch.nn.functional.scaled_dot_product_attention(*heads, **how)

    shared = 2 if "enable_gqa" in how else 4
    given = [torch.randn(2, 70, heads, 8, requires_grad=True) for heads in (4, shared, shared)]
    (fast, programs), weights = compiled(f), torch.randn(2, 4, 70, 8)
    assert_close(*(torch.autograd.grad(x(*given), given, weights) for x in (fast, f)))
    assert [x for program in programs for x in families(program) if x in KINDS] == KINDS[:2]
    assert all(x.plan["workspace_bytes"] < 2 * 4 * 70 * 70 * 4 / 3 for x in programs)
