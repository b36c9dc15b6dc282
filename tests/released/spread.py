"""A spread of ops, whose bits under `reproducible` are stored as digests."""

import hashlib

import numpy as np

import tensmith
from tests.released.programs import numbers, q8_0

_UNARY = """exp expm1 tanh sinh cosh sin cos tan atan asinh erf gelu sigmoid silu softplus round
reciprocal"""
_ANY_FLOAT = [
    *(f"{name} %x" for name in _UNARY.split()),
    *(f"{name} %unit" for name in ["log", "log1p", "sqrt", "rsqrt", "asin", "acos", "atanh"]),
    *(f"{name} %unit, %x" for name in ["pow", "atan2", "rem", "div"]),
    'gelu %x {approximate = "tanh"}',
    "sin %large",
    "acosh %large",
    "fma %x, %unit, %x",
]
_PRODUCTS = ["matmul %a, %b", "matmul %a, %w", "matmul %a, %v", "softmax %a", "layer_norm %a, %v"]
_TRANSFORMS = ["fft %z", "fft %z {n = 64}", "fft %z {n = 37}", "rfft %x", "irfft %z {n = 30}"]
# Each group is one program: its float type, and a statement for each result.
GROUPS = {
    "math f32": ("f32", _ANY_FLOAT),
    "math f64": ("f64", _ANY_FLOAT),
    "products f32": ("f32", [*_PRODUCTS, 'einsum %a, %a {equation = "ik,jk->ij"}']),
    "products f64": ("f64", _PRODUCTS),
    "products f16": ("f16", [*_PRODUCTS, "gelu %x"]),
    "sums": (
        "f32",
        [
            *(f"reduce_{kind} %long {{axes = [1]}}" for kind in ["sum", "mean", "l2"]),
            "reduce_sum %b {axes = [0]}",
            "reduce_prod %x {axes = [1]}",
            "cumsum %long {axis = 1}",
            "cumprod %x {axis = 1, reverse = true}",
            "log_softmax %a",
            "rms_norm %a, %v",
        ],
    ),
    "images": (
        "f32",
        [
            "conv %image, %filters {pads = [1, 1, 1, 1]}",
            "conv %image, %filters {strides = [2, 2]}",
            "conv_transpose %image, %filters {strides = [2, 2]}",
            "average_pool %image {kernel_shape = [3, 3]}",
            "global_average_pool %image",
            "batch_norm %image, %c, %c, %c, %c",
            'resize %image {mode = "linear", axes = [2, 3], sizes = [11, 5]}',
            'resize %image {mode = "cubic", axes = [2, 3], sizes = [11, 5]}',
            'stencil %b {kind = "laplacian", boundary = "periodic"}',
        ],
    ),
    "signals": (
        "f32",
        [
            *_TRANSFORMS,
            "rfft %long {n = 4096}",
            *(f"{name} %z" for name in ["abs", "exp", "sqrt"]),
            "mul %z, %z",
            'rope %a, %position {pairs = "half"}',
            "dequantize %blocks",
        ],
    ),
}
_SHAPES = {"x": (3, 50), "a": (5, 300), "b": (300, 9), "v": (300,), "long": (2, 9000)}
_SHAPES |= {"image": (1, 4, 7, 7), "w": (300, 20), "filters": (4, 4, 3, 3)}
_SYMBOLIC = {"x": "3x[N]", "unit": "3x[N]", "large": "3x[N]", "z": "3x[N]", "a": "[M]x300"}
_ELEMENTS = {"f2": "f16", "f4": "f32", "f8": "f64", "c8": "complex<f32>", "i8": "i64"}


def _operands(element):
    arrays = {name: numbers(name, *shape, dtype="f8") for name, shape in _SHAPES.items()}
    arrays["unit"] = (numbers("unit", 3, 50, dtype="f8") + 2.125) / 4.25
    arrays["large"] = arrays["unit"] * 60_000
    arrays["c"] = numbers("c", 4) + 2.5
    arrays = {name: x.astype(f"f{int(element[1:]) // 8}") for name, x in arrays.items()}
    return arrays | {"z": numbers("z", 3, 100).view("c8"), "position": np.array(1000)}


def _module(statements, arrays):
    ports = ["%blocks: tensor<4x32x!graph.q8_0>"]
    for name, x in arrays.items():
        shape = [_SYMBOLIC[name]] if name in _SYMBOLIC else map(str, x.shape)
        ports.append(f"%{name}: tensor<{'x'.join([*shape, _ELEMENTS[x.dtype.str[1:]]])}>")
    head = f"func.func @main({', '.join(ports)})"
    body = "".join(f"%r{at} = graph.{statement}\n" for at, statement in enumerate(statements))
    *ops, _ = tensmith.parse(f"{head} {{\n{body}return\n}}").entry.body.ops
    types = ", ".join(str(op.result.type) for op in ops)
    results = ", ".join(f"%r{at}" for at in range(len(ops)))
    return tensmith.parse(f"{head} -> ({types}) {{\n{body}return {results}\n}}")


def digests(group, device="cpu"):
    """Of each statement's result, with its type and shape."""
    element, statements = GROUPS[group]
    module = _module(statements, arrays := _operands(element))
    constants = {name: arrays.pop(name) for name in ("w", "filters")}
    constants["blocks"] = q8_0("blocks", 4)
    program = tensmith.compile(module, profile="reproducible", constants=constants, device=device)
    return dict(zip(statements, map(_digest, program.run(arrays)), strict=True))


def _digest(x):
    assert not np.isnan(x).any(), "a NaN's payload is no part of the promise"
    return f"{x.dtype} {list(x.shape)} {hashlib.sha256(x.tobytes()).hexdigest()[:16]}"
