"""The workloads. To add one, put its IR in workloads/ and an entry here."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tensmith_dialect.types import Array

from .exports import EXPORTS
from .workload import (
    Check,
    Draw,
    HubFile,
    ModelFile,
    Workload,
    complex_normal,
    distance,
    integers,
    normal,
)

# NumPy fuses nothing, so its best form works in place.


def _ffn(x: Array, w1: Array, b1: Array, w2: Array, b2: Array) -> Array:
    from scipy.special import erf

    h = x @ w1
    h += b1
    gate = erf(h * 0.5**0.5)
    gate += 1
    h *= gate
    h *= 0.5
    y: Array = h @ w2
    y += b2
    y += x
    return y


def _softmax(x: Array, out: Array | None = None) -> Array:
    y: Array = np.subtract(x, x.max(-1, keepdims=True), out=out)
    np.exp(y, out=y)
    y *= 1 / y.sum(-1, keepdims=True)
    return y


def _scatter(base: Array, index: Array, rows: Array) -> Array:
    y = base.copy()
    np.add.at(y, index, rows)
    return y


def _layer_norm(x: Array, r: Array, gain: Array, bias: Array) -> Array:
    y: Array = x + r
    y -= y.mean(-1, keepdims=True)
    y *= 1 / np.sqrt(np.vecdot(y, y)[:, None] / y.shape[-1] + 1e-5)
    y *= gain
    y += bias
    return y


def _pointwise(a: Array, b: Array, c: Array) -> Array:
    y: Array = np.negative(a)
    np.exp(y, out=y)
    y += 1
    np.divide(a, y, out=y)
    y *= b
    y += np.tanh(c)
    return y


def _attention(q: Array, k: Array, v: Array) -> Array:
    unseen, y = ~np.tri(q.shape[-2], dtype=bool), np.empty_like(q)
    for head in np.ndindex(q.shape[:-2]):
        scores = (q[head] * 0.125) @ k[head].T
        np.copyto(scores, -np.inf, where=unseen)
        np.matmul(_softmax(scores, out=scores), v[head], out=y[head])
    return y


def _heat(u: Array) -> Array:
    y: Array = u * -4
    y[1:] += u[:-1]
    y[:-1] += u[1:]
    y[:, 1:] += u[:, :-1]
    y[:, :-1] += u[:, 1:]
    y *= 0.1
    y += u
    return y


def _heat_from_padded(u: Any, p: Any) -> Any:
    return u + 0.1 * (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u)


def nearest(scipy: Any, threads: int, points: Array, queries: Array, tight: bool = False) -> Any:
    """Midpoint splits build fastest. So do loose boxes, which cost its queries nothing unless the
    points are uneven."""
    tree = scipy.spatial.cKDTree(points, balanced_tree=False, compact_nodes=tight)
    return tree.query(queries, 8, workers=threads)


def _kernel(name: str, **fields: Any) -> Workload:
    return Workload(name, Path(__file__).with_name("workloads") / f"{name}.mlir", **fields)


def _model(name: str, file: ModelFile, target: float, **fields: Any) -> Workload:
    return Workload(name, file, target, onnx=file, **fields)


def tokens(batch: int, length: int, vocabulary: int) -> dict[str, Draw]:
    return {
        "input_ids": integers(batch, length, high=vocabulary),
        "attention_mask": integers(batch, length, low=1, high=2),
    }


def minilm(batch: int, length: int, target: float) -> Workload:
    return _model(
        f"minilm_{batch}x{length}",
        HubFile("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
        target,
        inputs=tokens(batch, length, 30522) | {"token_type_ids": integers(batch, length, high=1)},
        transformer="bert",
    )


_IMAGE = {"pixel_values": normal(1, 3, 224, 224)}
_SUITE = (
    _kernel(
        "matmul",
        target=1.05,
        inputs={"a": normal(1024, 1024), "b": normal(1024, 1024)},
        numpy=np.matmul,
        torch=lambda torch, a, b: a @ b,
        jax=lambda jax, a, b: a @ b,
        onnx="y = MatMul(a, b)",
    ),
    _kernel(
        "ffn",
        target=1.1,
        inputs={"x": normal(128, 768)},
        constants={
            "w1": normal(768, 3072, scale=768**-0.5),
            "b1": normal(3072),
            "w2": normal(3072, 768, scale=3072**-0.5),
            "b2": normal(768),
        },
        numpy=_ffn,
        torch=lambda torch, x, w1, b1, w2, b2: (
            b2.addmm(torch.nn.functional.gelu(b1.addmm(x, w1)), w2) + x
        ),
        jax=lambda jax, x, w1, b1, w2, b2: (
            jax.nn.gelu(x @ w1 + b1, approximate=False) @ w2 + b2 + x
        ),
        onnx="h = Gemm(x, w1, b1)  g = Gelu(h)  o = Gemm(g, w2, b2)  y = Add(o, x)",
    ),
    _kernel(
        "gemv",
        target=1.0,
        inputs={"x": normal(1, 4096)},
        constants={"w": normal(4096, 4096)},
        numpy=lambda x, w: x @ w,
        torch=lambda torch, x, w: x @ w,
        jax=lambda jax, x, w: x @ w,
        onnx="y = MatMul(x, w)",
    ),
    _kernel(
        "softmax",
        target=1.4,
        inputs={"x": normal(4096, 1024)},
        numpy=_softmax,
        torch=lambda torch, x: x.softmax(-1),
        jax=lambda jax, x: jax.nn.softmax(x),
        onnx="y = Softmax(x)",
    ),
    _kernel(
        "layer_norm",
        target=1.2,
        inputs={"x": normal(4096, 768), "r": normal(4096, 768)},
        constants={"gain": normal(768), "bias": normal(768)},
        numpy=_layer_norm,
        torch=lambda torch, x, r, gain, bias: torch.layer_norm(x + r, gain.shape, gain, bias),
        jax=lambda jax, x, r, gain, bias: jax.nn.standardize(x + r, epsilon=1e-5) * gain + bias,
        # ONNX Runtime's own SkipLayerNormalization is slower than this pair.
        onnx="h = Add(x, r)  y = LayerNormalization(h, gain, bias)",
    ),
    _kernel(
        "pointwise",
        target=1.0,
        inputs=dict.fromkeys("abc", normal(1 << 20)),
        numpy=_pointwise,
        torch=lambda torch, a, b, c: c.tanh().addcmul_(torch.nn.functional.silu(a), b),
        jax=lambda jax, a, b, c: jax.nn.silu(a) * b + jax.numpy.tanh(c),
        onnx="s = Sigmoid(a)  g = Mul(a, s)  p = Mul(g, b)  t = Tanh(c)  y = Add(p, t)",
    ),
    _kernel(
        "attention",
        target=1.4,
        inputs=dict.fromkeys("qkv", normal(1, 12, 2048, 64)),
        numpy=_attention,
        torch=lambda torch, *qkv: torch.nn.functional.scaled_dot_product_attention(
            *qkv, is_causal=True
        ),
        jax=lambda jax, *qkv: jax.nn.dot_product_attention(
            *(x.swapaxes(1, 2) for x in qkv), is_causal=True
        ).swapaxes(1, 2),
        onnx="y = Attention<is_causal = 1>(q, k, v)",
    ),
    _kernel(
        "conv3x3",
        target=1.6,
        inputs={"x": normal(1, 128, 56, 56)},
        constants={"w": normal(128, 128, 3, 3, scale=1152**-0.5), "b": normal(128, 1, 1)},
        torch=lambda torch, x, w, b: torch.conv2d(x, w, b.view(-1), padding=1).relu_(),
        jax=lambda jax, x, w, b: jax.nn.relu(jax.lax.conv(x, w, (1, 1), "SAME") + b),
        onnx="c = Conv<pads = [1, 1, 1, 1]>(x, w)  s = Add(c, b)  y = Relu(s)",
    ),
    _kernel(
        "scan",
        target=2.5,
        peer_tolerance=1e-4,  # one chain of n additions errs by about sqrt(n) roundings
        inputs={"x": normal(1 << 22)},
        numpy=lambda x: x.cumsum(0),
        torch=lambda torch, x: x.cumsum(0),
        jax=lambda jax, x: x.cumsum(0),
        onnx="axis = Constant<value_int = 0>()  y = CumSum(x, axis)",
    ),
    _kernel(
        "masked_sum",
        target=1.3,
        inputs={"x": normal(256, 2048)},
        numpy=lambda x: x.cumsum(1),
        torch=lambda torch, x: x.cumsum(1),
        jax=lambda jax, x: x.cumsum(1),
        onnx="axis = Constant<value_int = 1>()  y = CumSum(x, axis)",
    ),
    _kernel(
        "fft",
        target=1.0,
        inputs={"x": complex_normal(1024, 1024)},
        numpy=np.fft.fft,
        scipy=lambda scipy, threads, x: scipy.fft.fft(x, workers=threads),
        ducc0=lambda ducc0, threads, x: ducc0.fft.c2c(x, axes=(1,), nthreads=threads),
        torch=lambda torch, x: torch.fft.fft(x),
        jax=lambda jax, x: jax.numpy.fft.fft(x),
    ),
    _kernel(
        "stencil",
        target=2.5,
        inputs={"u": normal(2048, 2048)},
        numpy=_heat,
        torch=lambda torch, u: _heat_from_padded(u, torch.nn.functional.pad(u, (1, 1, 1, 1))),
        jax=lambda jax, u: _heat_from_padded(u, jax.numpy.pad(u, 1)),
        onnx="axes = Constant<value_ints = [0, 1]>()  image = Unsqueeze(u, axes) "
        "w = Constant<value = float[1, 1, 3, 3] {0, 0.1, 0, 0.1, 0.6, 0.1, 0, 0.1, 0}>() "
        "c = Conv<pads = [1, 1, 1, 1]>(image, w)  y = Squeeze(c, axes)",
    ),
    _kernel(
        "scatter",
        target=1.2,
        inputs={
            "base": normal(16384, 32),
            "index": integers(262144, high=16384),
            "rows": normal(262144, 32),
        },
        numpy=_scatter,
        torch=lambda torch, base, index, rows: base.index_add(0, index, rows),
        jax=lambda jax, base, index, rows: base.at[index].add(rows),
        onnx="axes = Constant<value_ints = [1]>()  tuples = Unsqueeze(index, axes)"
        '  y = ScatterND<reduction = "add">(base, tuples, rows)',
    ),
    _kernel(
        "knn",
        target=1.5,
        inputs=dict.fromkeys(("points", "queries"), normal(100_000, 3)),
        scipy=nearest,
    ),
    _kernel(
        "tiny",
        target=1.5,
        inputs=dict.fromkeys("ab", normal(16)),
        numpy=lambda a, b: np.maximum(a * b + a, 0),
        torch=lambda torch, a, b: a.addcmul(a, b).relu_(),
        jax=lambda jax, a, b: jax.nn.relu(a * b + a),
        onnx="p = Mul(a, b)  s = Add(p, a)  y = Relu(s)",
    ),
    minilm(1, 128, target=1.3),
    minilm(8, 512, target=1.25),
    _model("resnet50", EXPORTS["resnet50"], 1.2, inputs=_IMAGE),
    _model("vit", EXPORTS["vit"], 1.2, inputs=_IMAGE, transformer="vit"),
    _model(
        "distilgpt2", EXPORTS["distilgpt2"], 1.2, inputs=tokens(1, 128, 50257), transformer="gpt2"
    ),
)

WORKLOADS = {workload.name: workload for workload in _SUITE}

# Both sides are held to one limit: eight roundings of bf16, in the 2-norm.
IN_BF16 = {
    f"{name}_bf16": replace(
        WORKLOADS[name], name=f"{name}_bf16", target=1.2, check=Check(distance), tolerance=2.0**-5
    )
    for name in ("minilm_1x128", "minilm_8x512", "resnet50", "vit")
}
