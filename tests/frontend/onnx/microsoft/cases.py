"""A row for each op that ONNX Runtime's CPU kernels run, and for each attribute and input of it."""

import numpy as np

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
from tests.frontend.onnx.texts import onnx

F16, I8, U8, I32, I64 = np.float16, np.int8, np.uint8, np.int32, np.int64
HALF = {"tolerance": 3e-3}
X, V = floats(B, S, 16), weights(16)


def activations():
    yield case("Gelu", X)
    yield case("BiasGelu", X, V)
    yield case("FastGelu", X)
    yield case("FastGelu", X, V)
    yield case("QuickGelu", X)
    yield case("QuickGelu", X, alpha=1.0)
    yield case("GatedAdd", X, floats(B, S, 16), floats(B, S, 1))


def norms():
    skip, scale, half = floats(B, S, 16), weights(16), weights(16, dtype=F16)
    yield case("ai.onnx.LayerNormalization", X, scale, V, outputs="y m d", opset_=12, epsilon=0.1)
    yield case("ai.onnx.LayerNormalization", X, weights(S, 16), opset_=14, axis=1)
    yield case("ai.onnx.SimplifiedLayerNormalization", X, scale, outputs="y d", epsilon=0.1)
    yield case("ai.onnx.SimplifiedLayerNormalization", X, weights(S, 16), axis=-2, stash_type=1)
    yield case("ai.onnx.SimplifiedLayerNormalization", F16(200 * X), half, **HALF)
    yield case("SkipLayerNormalization", X, skip, scale)
    yield case("SkipLayerNormalization", X, skip[:1], scale, V, weights(16), outputs="y _ _ sum")
    yield case("SkipLayerNormalization", X, skip[0], scale, None, V, epsilon=0.1)
    yield case("SkipLayerNormalization", X[0], skip[0], scale, V, outputs="y m d")
    yield case("SkipLayerNormalization", F16(X), F16(skip), half, half, half, **HALF)
    yield case("SkipSimplifiedLayerNormalization", X, skip, scale, epsilon=0.1)
    yield case("SkipSimplifiedLayerNormalization", X, skip, scale, V, outputs="y m d sum")
    yield case("GatedRMSNorm", X, weights(4), skip, epsilon=0.1)
    yield case("GatedRMSNorm", X, scale, skip, activation="sigmoid")
    tokens, segments, places, mask = (integers(B, S, dtype=I32, below=n) for n in (30, 3, 9, 2))
    tables, embed = (weights(30, 16), weights(9, 16), weights(3, 16)), "EmbedLayerNormalization"
    yield case(embed, tokens, segments, *tables, scale, V, mask, outputs="y n sum", epsilon=0.1)
    yield case(embed, tokens, None, *tables[:2], None, scale, V, outputs="y n", mask_index_type=0)
    yield case(embed, tokens, segments, *tables, scale, V, None, places, outputs="y n")
    yield case(embed, tokens, segments, *tables, scale, V, mask, places[:1], outputs="y n")
    codes = [Weight(integers(*shape)) for shape in ((30, 16), (9, 16), (3, 16), (16,), (16,))]
    parameters = [Weight(make()) for make in (steps, integers) for _ in codes]
    yield case(f"Q{embed}", tokens, segments, *codes, mask, *parameters, outputs="y n")


def layers():
    a, b = floats(3, 4, 6, 8), floats(3, 4, 8, 9)
    yield case("FusedMatMul", X, weights(16, 3), alpha=0.5)
    yield case("FusedMatMul", a.mT, b.mT, transA=1, transB=1)
    yield case(
        "FusedMatMul", np.moveaxis(a, -2, 0), np.moveaxis(b, -2, 0), transBatchA=1, transBatchB=1
    )
    yield case("FusedMatMul", a, np.moveaxis(b, -1, 0), transB=1, transBatchB=1)
    yield case("FusedMatMul", floats(8), b, transA=1)
    yield case("TransposeMatMul", a, b.mT, transB=1, alpha=2.0)
    gemm = "FusedGemm", X[0], weights(16, 3)
    for name in ("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign"):
        yield case(*gemm, weights(3), activation=name, alpha=0.5, beta=2.0)
    for name in ("LeakyRelu", "Elu", "ThresholdedRelu"):
        yield case(*gemm, activation=name, activation_alpha=0.3)
    for name in ("HardSigmoid", "ScaledTanh", "ParametricSoftplus"):
        yield case(*gemm, activation=name, activation_alpha=0.3, activation_beta=0.4)
    yield case(*gemm, activation="Selu", activation_alpha=0.3, activation_gamma=0.4)
    yield case("FusedGemm", X[0].T, weights(3, 16), activation="Relu", transA=1, transB=1)
    conv = "FusedConv", floats(B, 4, P, T), weights(6, 4, 3, 3)
    yield case(*conv, weights(6), floats(B, 6, P, T), activation="Relu", pads=[1] * 4)
    yield case(*conv, activation="Clip", activation_params=[0.0, 0.5], strides=[2, 1])
    yield case(*conv, activation="LeakyRelu", activation_params=[0.2], dilations=[1, 2])
    yield case(*conv, activation="HardSigmoid", activation_params=[0.2, 0.4], auto_pad="SAME_UPPER")
    yield case("FusedConv", floats(B, 4, T), weights(6, 2, 3), activation="Tanh", group=2)
    image = integers(B, P, T, 4)
    yield case("NhwcMaxPool", image, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 0])
    yield case("NhwcMaxPool", image.view(I8), kernel_shape=[2, 2], dilations=[2, 1], ceil_mode=1)


def scaled(dtype=U8, about=0.05):
    """A scale and a zero point."""
    return Weight(steps(about=about)), Weight(dtype(120 if dtype is U8 else -3))


def eight_bits():
    one = {"tolerance": 1}
    for dtype in (U8, I8):
        x, y = ((integers(B, 4, P, T, dtype=dtype), *scaled(dtype)) for _ in "xy")
        out, fine = scaled(dtype, 0.1), scaled(dtype, 0.01)
        yield case("QLinearAdd", *x, *y, *out, **one)
        yield case("QLinearMul", *x, integers(4, 1, 1, dtype=dtype), *scaled(dtype), *out, **one)
        yield case("QLinearSigmoid", *x, *fine, **one)
        yield case("QLinearLeakyRelu", *x, *out, alpha=0.2, **one)
        yield case("QLinearGlobalAveragePool", *x, *fine, channels_last=int(dtype is I8), **one)
        yield case("QLinearConcat", *out, *x, *y, axis=1, **one)
        yield case("QLinearWhere", floats(P, T) > 0, *x, *y, *out, **one)
        yield case("DequantizeLinear", *x)
        yield case("QuantizeLinear", X, *scaled(dtype))
    x, out = (integers(B, 4, P, T), *scaled()), scaled()
    yield case("QLinearAdd", *x, *x, out[0], **one)
    yield case("QLinearSigmoid", *x[:2], None, out[0], None, **one)
    pool, window = ("QLinearAveragePool", *x, *out), {"kernel_shape": [3, 3], **one}
    yield case(*pool, **window, pads=[1] * 4, count_include_pad=1)
    yield case(*pool, **window, strides=[2, 2], ceil_mode=1, channels_last=1)
    yield case(*pool, **window, auto_pad="SAME_UPPER")
    for opset, axis in (13, -1), (13, 1), (11, 2):
        shares = Weight(np.float32(1 / 256)), Weight(U8(0))
        yield case("QLinearSoftmax", *x, *shares, opset=opset, axis=axis, **one)
    along = Weight(steps(16)), Weight(integers(16, dtype=np.int16, below=9))
    yield case("QuantizeLinear", X, *along, axis=2)
    yield case("DequantizeLinear", integers(B, 16, dtype=np.int16), *along, axis=-1)
    yield case("DequantizeLinear", integers(B, 16, dtype=I32, below=999), Weight(steps()))

    def matrix(*shape, columns=(), dtype=I8, zero=1):
        """Of 7 bits, since ONNX Runtime's sums of pairs saturate on some CPUs."""
        codes, zeros = integers(*shape, dtype=dtype) // 2, np.full(columns, zero, dtype)
        return Weight(codes), Weight(steps(*columns, about=0.01)), Weight(zeros)

    filters, bias = matrix(6, 4, 3, 3, columns=[6]), Weight(integers(6, dtype=I32, below=999))
    yield case("QLinearConv", *x, *filters, *out, bias, pads=[1] * 4, **one)
    last = integers(B, P, T, 4), *x[1:]
    yield case("QLinearConv", *last, *filters, *out, channels_last=1, strides=[2, 2], **one)
    a, (a_scale, a_zero) = integers(S, 16), scaled()
    yield case("QGemm", a, a_scale, a_zero, *matrix(16, 6), bias, *out, alpha=0.5, **one)
    yield case("QGemm", a.T, a_scale, a_zero, *matrix(6, 16, columns=[6]), transA=1, transB=1)
    yield case("QGemm", a.view(I8), *scaled(I8), *matrix(16, 6), bias)
    for columns, dtype in ([], U8), ([6], I8):
        b, b_scale, b_zero = matrix(16, 6, columns=columns, dtype=dtype)
        yield case("MatMulIntegerToFloat", a, b, a_scale, b_scale, a_zero, b_zero, weights(6))
        yield case("MatMulIntegerToFloat", a, b, a_scale, b_scale)
        yield case("DynamicQuantizeMatMul", X, b, b_scale, b_zero, weights(6))
        yield case("DynamicQuantizeMatMul", X, b, b_scale)
        qkv, scale, zero = matrix(16, 48, columns=[48][: len(columns)], dtype=dtype)
        given = integers(B, S, 16), qkv, weights(48), a_scale, scale
        yield case("QAttention", *given, I32([S, 3]), a_zero, zero, num_heads=4)
        past, causal = floats(2, B, 4, P, 4), {"unidirectional": 1, "outputs": "y present"}
        yield case("QAttention", *given, None, a_zero, zero, past, num_heads=4, **causal)
    for ways, direction, columns in (1, "forward", []), (2, "bidirectional", [16]):
        (w, *of_w), (r, *of_r) = (
            matrix(ways, n, 16, columns=[ways, *columns], zero=0) for n in (3, 4)
        )
        given = floats(S, B, 3), w, r, weights(ways, 32), I32([S, 3]), None, None, None
        # ONNX Runtime rounds the activations to 8 bits.
        settings = {"hidden_size": 4, "direction": direction, "tolerance": 2e-2}
        yield case("DynamicQuantizeLSTM", *given, *of_w, *of_r, outputs="y h c", **settings)


def few_bits():
    def product(depth, bits=4, block=32, zeros=None, more=(), dtype=np.float32, **others):
        blocks = -(-depth // block)
        x, codes = floats(B, S, depth, dtype=dtype), integers(70, blocks, block * bits // 8)
        offsets = {
            "packed": Weight(integers(70, -(-blocks * bits // 8))),
            "floats": Weight(steps(70, blocks, about=2, dtype=dtype)),
        }
        given = x, Weight(codes), Weight(steps(70, blocks, dtype=dtype)), offsets.get(zeros), *more
        return case("MatMulNBits", *given, K=depth, N=70, bits=bits, block_size=block, **others)

    for bits in (4, 2, 8):
        yield product(96, bits)
        yield product(96, bits, zeros="packed", more=(None, weights(70)))
        yield product(40, bits, 16, "packed")
    yield product(200, block=128, zeros="floats")
    yield product(64, more=[Weight(I32(np.arange(64) % 2))])
    yield product(64, dtype=F16, **HALF)
    yield product(64, accuracy_level=4, tolerance=2e-2)  # the interpreter does not round x
    flat = Weight(integers(6, 1, 16)), Weight(steps(6)), Weight(integers(6))
    yield case("MatMulNBits", floats(S, 32), *flat, K=32, N=6, block_size=32)
    for kind, depth in (0, 32), (1, 32), (1, 21):
        given = floats(B, S, depth), Weight(integers(-(-depth * 9 // 2)))
        peaks = Weight(steps(-(-depth * 9 // 16)))
        yield case("MatMulBnb4", *given, peaks, K=depth, N=9, block_size=16, quant_type=kind)
    index, gather = I64([[0, 8, -1, 3, 3], [1, -9, 4, 9, -10]]), "GatherBlockQuantized"
    for bits in (2, 4, 8):
        table = Weight(integers(9, 6 * bits)), index, Weight(steps(9, 3))
        yield case(gather, *table, bits=bits, block_size=16)
        yield case(gather, *table, Weight(integers(9, -(-3 * bits // 8))), bits=bits, block_size=16)
    for code, low in (onnx.TensorProto.INT4, -8), (onnx.TensorProto.UINT4, 0):
        table, zeros = (Weight(low + integers(9, n, dtype=I8, below=16), code) for n in (41, 3))
        yield case(gather, table, index, Weight(steps(9, 3)), block_size=16)
        scales = Weight(steps(9, 3, dtype=F16))
        yield case(gather, table, I32(index), scales, zeros, block_size=16, gather_axis=1, **HALF)
        yield case(gather, table, index, Weight(steps(1, 41)), block_size=16, quantize_axis=0)
        zeros = Weight(low + integers(9, dtype=I8, below=16), code)
        yield case("DequantizeLinear", table, steps(9), zeros, axis=0)
    table = Weight(floats(9, 32), onnx.TensorProto.FLOAT8E4M3FN)
    yield case(gather, table, index, Weight(steps(1, 1)), block_size=0)


def attention():
    fused, heads = ("Attention", X, weights(16, 48), weights(48)), {"num_heads": 4}
    bias, cached = floats(1, 4, S, S), {"outputs": "y present", "unidirectional": 1}
    yield case(*fused, **heads)
    yield case(*fused, I32([S, 0]), **heads, scale=0.3, tolerance=1e-3)  # f32 rounds at -10000
    yield case(*fused, I32([S, 4, 2, 0]), **heads, mask_filter_value=-2.0)
    yield case(*fused, I32([[1, 1, 1, 0, 0], [1, 0, 1, 1, 1]]), None, bias, **heads)
    yield case(*fused, np.tile(np.eye(S, dtype=I32), (B, 1, 1)), **heads, mask_filter_value=-3.0)
    yield case(*fused, **heads, **cached)
    past = floats(2, B, 4, P, 4)
    yield case(*fused, I32(np.arange(T) > [[-1], [2]]), past, **heads, **cached)
    yield case("Attention", X, weights(16, 40), weights(40), **heads, qkv_hidden_sizes=[8, 8, 24])

    op, k, v = "MultiHeadAttention", floats(B, P, 16), floats(B, P, 24)
    yield case(op, X, k, v, **heads)
    yield case(op, X, k, v, weights(56), I32([P, 3]), floats(B, 1, S, P), **heads, scale=0.3)
    yield case(op, X, k, v, None, I32(floats(B, P) > -1), **heads, mask_filter_value=-2.0)
    yield case(op, X, k, v, None, I32(floats(B, S, P) > -1), **heads, outputs="y k v")
    yield case(op, X, k, v, **heads, unidirectional=1)
    yield case(op, X[:, :1], k, v, **heads, unidirectional=1)
    yield case(op, X, *past, weights(48), **heads)
    own, cached = (X, floats(B, S, 16), floats(B, S, 16)), {"outputs": "y k v", "unidirectional": 1}
    yield case(op, *own, weights(48), None, floats(1, 4, S, T), *past, **heads, **cached)
    yield case(op, *own, None, None, None, *past, **heads, outputs="y k v scores")
    buffers, filled = (None, *floats(2, B, 4, 9, 4)), Weight(I32([3]))
    step, beams = [x[:, :1] for x in own], integers(1, B, 9, dtype=I32, below=B)
    yield case(op, *own, None, None, *buffers, filled, **heads, **cached)
    yield case(op, *step, None, None, *buffers, filled, beams, **heads, **cached)
    op, shared = f"DecoderMasked{op}", {"past_present_share_buffer": 1, "outputs": "y k v"}
    mask, width = I32([[1, 0, 1, 1], [0, 1, 1, 1]]), Weight(I32([B]))
    yield case(op, *step, mask, *buffers, filled, width, beams, weights(48), **heads, **shared)
    yield case(op, step[0], *past, **heads)


def rotary_tables(pairs, dtype=np.float32):
    angles = floats(20, pairs, scale=3, dtype=dtype)
    return Weight(np.cos(angles)), Weight(np.sin(angles))


def rotary():
    op, places, heads = "RotaryEmbedding", integers(B, S, dtype=I64, below=20), floats(B, 3, S, 8)
    yield case(op, X, places, *rotary_tables(4))
    yield case(op, X, I64([3]), *rotary_tables(4), interleaved=1, scale=2.0)
    yield case(op, heads, places, *rotary_tables(4), interleaved=1)
    yield case(op, X, places, *rotary_tables(3), num_heads=2, rotary_embedding_dim=6)
    yield case(op, heads, I64(3), *rotary_tables(2), num_heads=3, rotary_embedding_dim=4)
    yield case(op, F16(X), places, *rotary_tables(8, F16), is_packed_batching=1, **HALF)
    given = X, integers(3, B, S, dtype=I64, below=20), *rotary_tables(8)
    yield case(f"M{op}", *given, num_heads=1, mrope_section=[4, 1, 3], scale=2.0)
    yield case(
        f"M{op}", *given, num_heads=1, mrope_section=[4, 2, 2], mrope_layout=1, interleaved=1
    )


def grouped(
    lengths,
    tokens,
    capacity,
    *more,
    total=None,
    is_packed=False,
    cache=None,
    dtype=np.float32,
    **rest,
):
    """Six heads of queries share three of keys. `lengths` counts the new tokens too."""
    batch, widths = len(lengths), [192] if is_packed else [96, 48, 48]
    new = [*(floats(batch, tokens, width, dtype=dtype) for width in widths), None, None][:3]
    shape = batch, 3, capacity, 16
    past = (integers(*shape, dtype=cache) if cache else floats(*shape, dtype=dtype) for _ in "kv")
    given = *new, *(past if capacity is not None else (None, None)), I32(lengths) - 1
    settings = {"num_heads": 6, "kv_num_heads": 3, "outputs": "y k v"} | rest
    return case(
        "GroupQueryAttention", *given, Weight(I32(total or max(lengths))), *more, **settings
    )


def grouped_queries():
    prompt, step, chunk, none = ([S, S], S, 0), ([8, 4], 1, P), ([T], S, P), [None] * 8
    turns = rotary_tables(8)
    for shape in prompt, step, chunk, ([S, 3], S, None), ([9, 4], 1, 16), ([S, 3], S, 16):
        yield grouped(*shape, *turns, do_rotary=1)
    yield grouped(*chunk, *turns, do_rotary=1, rotary_interleaved=1, is_packed=True, scale=0.1)
    yield grouped(*chunk, *rotary_tables(8, F16), do_rotary=1, dtype=F16, **HALF)
    for batch, shape in (B, prompt), (1, chunk):
        yield grouped(*shape, *turns, integers(batch, S, dtype=I64, below=9), do_rotary=1)
    for shape in step, chunk, ([S, 3], S, 0):
        yield grouped(*shape, local_window_size=3)
    for shape in ([P, P], 1, P), ([S, S], S, S), ([T], S, T):  # another layer has filled the cache
        row = grouped(*shape, *turns, do_rotary=1, local_window_size=4)
        row.inputs = (row.inputs[0], *(x[:, :0] for x in row.inputs[1:3]), *row.inputs[3:])
        yield row
    bias = floats(1, 6, S, T)
    yield grouped(*chunk, *none[:3], bias, softcap=1.5)
    yield grouped(*chunk, *none[:3], bias, weights(6, scale=2), local_window_size=4)
    yield grouped(*step, smooth_softmax=1)
    yield grouped([S, 3], S, 0, causal=0)
    yield grouped(*chunk, qk_output=1, outputs="y k v scores")
    yield grouped(*chunk, *none[:4], weights(6), qk_output=2, outputs="y k v weights")
    # At these lengths the cache ends up full. Rows that hold nothing are unspecified.
    for lengths, tokens in ([P], P), ([11], 11), ([15], S), ([P, 15], 1):
        yield grouped(lengths, tokens, P, sliding_window_cache=1, local_window_size=4)
    yield grouped([T], S, 4, *none[:3], bias, sliding_window_cache=1, local_window_size=4)
    yield grouped([T, 9], S, 16, *turns, *none[:7], I32([S, S]), do_rotary=1)
    for kind, shape in ("PER_TENSOR", [1]), ("PER_CHANNEL", [1, 3, 1, 16]):
        scales = (Weight(steps(*shape, about=0.02)) for _ in "kv")
        kinds = {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": 8}
        yield grouped(*chunk, *none[:5], *scales, cache=I8, **kinds)


def experts():
    x, logits = floats(B, S, 32), floats(B * S, 4)
    down = weights(4, 32, 64), weights(4, 32)
    for name in ("relu", "gelu", "silu", "identity"):
        yield case(
            "MoE", x, logits, weights(4, 64, 32), weights(4, 64), *down, activation_type=name
        )
    gated = {"activation_type": "swiglu", "swiglu_fusion": 1, "k": 2}
    limited = {"swiglu_limit": 1.0, "activation_alpha": 1.7, "activation_beta": 1.0}
    up = weights(4, 128, 32), None
    yield case("MoE", x[0], logits[:S], *up, *down, **gated, normalize_routing_weights=1)
    yield case("MoE", x, logits, *up, *down, **gated, **limited)

    def layer(rows, depth, bits, block):
        scales = steps(4, rows, *[depth // block for _ in range(bool(block))], about=0.5**bits)
        return Weight(integers(4, rows, depth * bits // 8)), Weight(scales), weights(4, rows)

    for bits, block in (4, 0), (8, 0), (4, 16), (2, 16):
        given = x, logits, *layer(128, 32, bits, block), *layer(32, 64, bits, block)
        settings = gated | {"expert_weight_bits": bits} | ({"block_size": block} if block else {})
        yield case("QMoE", *given, **settings, **limited, normalize_routing_weights=1)
    given = x, logits, *layer(128, 32, 4, 16), *layer(32, 64, 4, 16), None, None, None
    zeros = Weight(integers(4, 128, 1)), Weight(integers(4, 32, 2)), None
    yield case("QMoE", *given, *zeros, steps(B * S, 4), **gated, block_size=16)


def states():
    conv, both = ("CausalConvWithState", floats(B, 6, S), weights(6, 1, 4)), {"outputs": "y state"}
    yield case(*conv, **both)
    yield case(*conv, weights(6), floats(B, 6, 3), activation="silu", **both)
    yield case(*conv, None, floats(B, 6, 6), dilation=2, **both)
    yield case(conv[0], floats(B, S, 6), conv[2], None, floats(B, 3, 6), channels_last=1, **both)
    decay, beta, past = -steps(B, S, 4, about=0.5), steps(B, S, 4, about=0.5), floats(B, 4, 4, 6)
    for queries, keys in (4, 4), (8, 4), (2, 2):
        given = floats(B, S, 4 * queries), floats(B, S, 4 * keys, scale=0.4), floats(B, S, 24), past
        heads = {"q_num_heads": queries, "kv_num_heads": 4}
        yield case("LinearAttention", *given, decay, beta, **heads, **both)
    yield case("LinearAttention", *given[:3], **heads, update_rule="linear", scale=0.3, **both)
    yield case("LinearAttentionGate", X, V, weights(16), floats(B, S, 16), outputs="decay beta")


def plain():
    yield from (case(f"ai.onnx.Memcpy{way}Host", X) for way in ("From", "To"))
    yield case("Trilu", X)
    yield case("Trilu", X, I64(-1), upper=0)
    sampled = "GridSample", floats(B, 3, P, T), floats(B, 4, S, 2, scale=0.7)
    yield case(*sampled)
    yield case(*sampled, mode="bicubic", padding_mode="border", align_corners=1)
    yield case("GatherND", X, I32([[1, 4], [0, 2], [1, 0]]))
    yield case("Range", Weight(I32(3)), Weight(I32([9])))
    yield case("Range", *(Weight(np.float32(n)) for n in (1, -2, -0.5)))
    yield case("ExpandDims", X, Weight(I32(-2)))
    yield case("CDist", X[0], floats(P, 16))
    yield case("CDist", X[0], floats(P, 16), metric="euclidean")


def retired():
    image, old = floats(B, 3, P, T), {"opset_": 9}
    for op in ("Affine", "ScaledTanh", "ParametricSoftplus"):
        yield case(f"ai.onnx.{op}", X, alpha=0.5, beta=2.0, **old)
    yield case("ai.onnx.ThresholdedRelu", X, alpha=0.5, **old)
    for flags in {}, {"across_channels": 1}, {"normalize_variance": 0}:
        yield case("ai.onnx.MeanVarianceNormalization", image, **flags, opset_=8)
    yield case("ai.onnx.Scale", X, scale=0.5, **old)
    yield case("ai.onnx.ImageScaler", image, scale=0.5, bias=[1.0, 2.0, 3.0], **old)
    yield case("ai.onnx.Crop", image, border=[1, 2, 3, 0], **old)
    yield case("ai.onnx.Crop", image, border=[1, 2, 0, 0], scale=[3, 4], **old)
    yield case("ai.onnx.DynamicSlice", X, *(Weight(I64([n])) for n in (1, -2, 2)), **old)


FAMILIES = activations, norms, layers, eight_bits, few_bits, attention, rotary, grouped_queries
CASES = [each for family in (*FAMILIES, experts, states, plain, retired) for each in family()]
