"""Each of ONNX Runtime's ops gives what its CPU kernel gives, or else what the op stands for."""

import dataclasses

import numpy as np
import pytest

import tensmith
from tests.frontend.onnx.microsoft.cases import CASES, grouped
from tests.frontend.onnx.microsoft.nodes import (
    B,
    P,
    S,
    T,
    Weight,
    case,
    floats,
    integers,
    steps,
    weights,
)
from tests.frontend.onnx.texts import model, onnx_runtime

node_cases = pytest.importorskip("tests.frontend.onnx.node_cases")

each_case = pytest.mark.parametrize("row", CASES, ids=[f"{c.op}-{n}" for n, c in enumerate(CASES)])


@each_case
def test_imported(row):
    row.check()


@pytest.mark.sampled(24)
@each_case
def test_compiled(row):
    row.check("cpu")


@pytest.mark.sampled(3, 60, always=True)
@each_case
def test_simulated(row):
    row.check("cuda-sim")


def spelled(nodes, **inputs):
    """What ONNX Runtime makes of ONNX's own ops."""
    typed = ", ".join(f"float{list(x.shape)} {name}" for name, x in inputs.items())
    return onnx_runtime(model(f"({typed}) => (y) {{ {nodes} }}", 21))(**inputs)


def judged(row):
    return onnx_runtime(row.model())(**row.feed)


def without_kernel():
    """Ops and inputs that ONNX Runtime runs only on a GPU, each with a way to the same results."""
    x, w, image = floats(B, S, 16), floats(16, 16), floats(B, P, T, 8)
    vector, scale, shift = floats(16), floats(8), floats(8)
    yield case("BiasAdd", x, vector, 2 * x), lambda: [x + vector + 2 * x]
    gated = "a, b = Split<axis = 2, num_outputs = 2>(x) c = Gelu(b) y = Mul(a, c)"
    yield case("BiasSplitGelu", x, vector), lambda: spelled(gated, x=x + vector)
    yield case("GemmFastGelu", x, w, vector), lambda: judged(case("FastGelu", x @ w, vector))

    def normalized(x, activation=""):
        nodes = f"{'n' if activation else 'y'} = GroupNormalization<num_groups = 4>(x, s, b)"
        return spelled(f"{nodes} {activation}", x=x, s=scale, b=shift)[0]

    first, silu = np.moveaxis(image, -1, 1).copy(), "g = Sigmoid(n) y = Mul(n, g)"
    norm = case("GroupNorm", first, scale, shift, groups=4, activation=0, channels_last=0)
    yield norm, lambda: [normalized(first)]
    norm = case("GroupNorm", image, scale, shift, groups=4, activation=1)
    yield norm, lambda: [np.moveaxis(normalized(first, silu), 1, -1)]
    skip, settings = floats(B, 8), {"groups": 4, "activation": 0, "outputs": "y sum"}
    total = image + shift + skip[:, None, None]
    norm = case("SkipGroupNorm", image, scale, shift, skip, shift, **settings)
    yield norm, lambda: [np.moveaxis(normalized(np.moveaxis(total, -1, 1).copy()), 1, -1), total]

    def convolved(**activation):
        plain = case("FusedConv", first, filters, scale, strides=[2, 1], **activation)
        return [np.moveaxis(judged(plain)[0], 1, -1)]

    filters = floats(8, 8, 3, 2)
    yield case("NhwcConv", image, np.moveaxis(filters, 1, -1), scale, strides=[2, 1]), convolved
    conv = case("NhwcFusedConv", image, filters, scale, strides=[2, 1], activation="Relu")
    yield conv, lambda: convolved(activation="Relu")

    codes, unit = integers(B, 3, 4, dtype=np.int8), (Weight(np.float32(1)), None)
    mean = case("QLinearReduceMean", codes, *unit, *unit, axes=[1], keepdims=0)
    yield mean, lambda: [np.int8(codes.mean(1).round())]

    packed, op = floats(B, S, 4, 3, 4), "MultiHeadAttention"
    apart = [packed[:, :, :, at].reshape(B, S, 16) for at in range(3)]
    for inputs in (packed,), (apart[0], packed[:, :, :, 1:]):
        yield case(op, *inputs, num_heads=4), lambda: judged(case(op, *apart, num_heads=4))

    plain, scales = grouped([T], S, P), (floats(16), floats(16))
    heads = (each.reshape(1, S, -1, 16) for each in plain.inputs[:2])
    q, k = (
        (h / np.sqrt((h * h).mean(-1, keepdims=True) + epsilon) * s).reshape(1, S, -1)
        for h, s, epsilon in zip(heads, scales, (0.5, 0.1), strict=True)
    )
    attributes = plain.attributes | {"qk_norm_epsilon": 0.1, "q_norm_epsilon": 0.5}
    inputs = (*plain.inputs, *[None] * 7, *scales)
    normed = dataclasses.replace(plain, inputs=inputs, attributes=attributes)
    yield normed, lambda: judged(dataclasses.replace(plain, inputs=(q, k, *plain.inputs[2:])))

    # Its CPU kernel takes no notice of zero points beside g_idx.
    given = floats(S, 64), Weight(integers(3, 2, 16)), Weight(steps(3, 2)), Weight(integers(3, 1))
    sizes, groups = {"K": 64, "N": 3, "block_size": 32}, Weight(np.int32(np.arange(64) // 32))
    product = case("MatMulNBits", *given, groups, **sizes)
    yield product, lambda: judged(case("MatMulNBits", *given, **sizes))

    tokens, logits, up, down = floats(3, 8), floats(3, 4), floats(4, 2, 6, 8), floats(4, 8, 6)
    mixed, rest = np.moveaxis(up, 1, 2).reshape(4, 12, 8), (None, down, None)
    gate = {"activation_type": "swiglu", "k": 2}
    for mixture in (
        case("MoE", tokens, logits, up.reshape(4, 12, 8), *rest, **gate, swiglu_fusion=2),
        case("MoE", tokens, logits, up[:, 0], *rest, up[:, 1], **gate),
        case("MoE", tokens, logits, up[:, 0], *rest, up[:, 1], activation_type="silu", k=2),
    ):
        yield (
            mixture,
            lambda: judged(case("MoE", tokens, logits, mixed, *rest, **gate, swiglu_fusion=1)),
        )


WITHOUT_KERNEL = [*without_kernel()]


@pytest.mark.parametrize(("row", "expected"), WITHOUT_KERNEL, ids=[c.op for c, _ in WITHOUT_KERNEL])
def test_as_spelled_out(row, expected):
    row.check(expected=expected())


@pytest.mark.sampled(1000)  # importing transformers takes seconds
@pytest.mark.parametrize("both_ways", [0, 1])
def test_relative_position_bias_is_that_of_t5(both_ways):
    torch = pytest.importorskip("torch")
    t5 = pytest.importorskip("transformers.models.t5.modeling_t5").T5Attention
    table, length, places = floats(32, 3), Weight(np.int64(200)), torch.arange(200)
    buckets = t5._relative_position_bucket(places - places[:, None], both_ways, 32, 128).numpy()
    settings = {"max_distance": 128, "is_bidirectional": both_ways}
    bias = case("RelativePositionBias", table.T.reshape(32, 3), length, length, **settings)
    bias.check(expected=[table.T[None][:, :, buckets]])


def test_each_op_has_a_case():
    rows = (*CASES, *(row for row, _ in WITHOUT_KERNEL))
    tested = {row.op.removeprefix("ai.onnx.") for row in rows} | {"RelativePositionBias"}
    assert tested == {op for _, op in node_cases.DECLARED}


X, CODES = floats(B, S, 32), (Weight(integers(3, 1, 16)), Weight(steps(3)))
MATRIX = {"K": 32, "N": 3, "block_size": 32}


@pytest.mark.parametrize(
    ("row", "error"),
    [
        (case("Tokenizer", X), "this op of the domain 'com.microsoft' is not supported"),
        (case("BeamSearch", X), "compile the decoder inside it"),
        (case("Gelu", X, X), "it cannot take 2 inputs"),
        (case("BiasGelu", None, X), "its input 0 cannot be left out"),
        (case("Gelu", X, alpha=1.0), "it has no attribute 'alpha'"),
        (case("QuickGelu", X, alpha=1), "its attribute 'alpha' has the wrong type"),
        (case("Gelu", X, outputs="y z"), "its output 1 is not supported"),
        (case("MultiHeadAttention", X, X, X), "it lacks the attribute 'num_heads'"),
        (case("MultiHeadAttention", X, X, X, num_heads=3), "no batch of tokens with 3 heads"),
        (case("MultiHeadAttention", X, X, num_heads=4), "it needs queries, keys and values"),
        (case("Attention", X, weights(32, 8), num_heads=1), r"does not have the parts \[2, 2, 2\]"),
        (grouped([S], S, None, kv_num_heads=4), "6 heads do not share 4 heads of keys"),
        (grouped([S], S, 0, do_rotary=1), "do_rotary needs the tables"),
        (grouped([S], S, 3, sliding_window_cache=1, local_window_size=4), "and room for it"),
        (case("MatMulNBits", X, *CODES, **MATRIX, bits=3), "2, 4 or 8 bits, not 3"),
        (case("MatMulNBits", X, *CODES, **MATRIX, bits=8), r"its weights must be \[3, 1, 32\]"),
        (case("MatMulNBits", X, *CODES, K=32, N=3, block_size=24), "a power of 2 from 16 on"),
        (case("MatMulNBits", X, *CODES, **MATRIX, weight_prepacked=1), "GPU kernels"),
        (case("FusedGemm", X[0], weights(32, 3), activation="Cos"), "no activation 'Cos'"),
        (case("GroupNorm", X, X, X, groups=5, activation=0), "32 channels do not make 5 groups"),
    ],
)
def test_refused(row, error):
    with pytest.raises(tensmith.CompileError, match=f"node 1 \\({row.op}\\): .*{error}"):
        tensmith.compile(row.model())


def test_the_docs_list_them():
    assert node_cases.PAGE.read_text().endswith(node_cases.declared())
