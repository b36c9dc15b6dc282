"""The table of op cases. A row is one program: its uses, in each of its element types."""

from itertools import product

import numpy as np

from tensmith_dialect.attributes import Dense
from tensmith_dialect.builder import infer
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ops import definition_of
from tensmith_dialect.site import Site
from tensmith_dialect.types import (
    F32,
    F64,
    I1,
    I8,
    I16,
    I32,
    I64,
    UI8,
    UI16,
    UI32,
    UI64,
    TensorType,
)
from tests.ops import (
    complex_cases,
    indexing_cases,
    quantized_cases,
    random_cases,
    search_cases,
    selection_cases,
)
from tests.ops.case import Case, Operand
from tests.ops.rows import at, constant, index, row, transposed, use, within

FLOATS = (F32, F64)
INTEGERS = (I32, I64, I16, I8, UI64, UI32, UI16, UI8)
NUMBERS = FLOATS + INTEGERS
EVERY = (*NUMBERS, I1)
# Code that only moves elements tells types apart by their width alone, but for i1.
WIDTHS = (F32, I64, I16, UI8, I1)
SUMMED = (F32, F64, I32, UI8)


def _accepts(op, count, element):
    try:
        infer(f"graph.{op}", Site([TensorType((), element)] * count, {}))
    except CompileError:
        return False
    return True


_LENGTHS = at("N", 0, 1, 17, 1031)


def pointwise(op, *variants, domain=(-2, 2), operands=None, elements=None, ulps=0, of=None):
    """An op in each type that it accepts, with each variant of its attributes. It may err by
    `ulps`, and `of` names the operations that may, where they are not named as the op is."""
    required = sum(name[-1] not in "?*" for name in definition_of(f"graph.{op}").operands)
    operands = operands or ["N"] * required
    elements = elements or [e for e in EVERY if _accepts(op, len(operands), e)]
    uses = [
        use(op, *operands, domain=domain, **a)(e) for e, a in product(elements, variants or [{}])
    ]
    name = f"{op}{len(operands)}" if len(operands) > required else op
    return Case(name, tuple(uses), _LENGTHS, True, within(of or op, ulps=ulps) if ulps else {})


def reduce(kind, elements, shortest=0, order="none", **more):
    """Along rows, across rows and over everything, one past a vector and one past a block."""
    dims = at("MN", (3, shortest), (shortest, 3), (1, 1), (2, 4097), (37, 33))
    uses = [use("reduce", "M, N", kind=kind, axes=axes, **more) for axes in ([1], [0], [])]
    return row(f"reduce-{kind}", elements, dims, *uses, limits=within(f"reduce.{kind}", order))


def literal(values, element):
    return use("constant", value=Dense.of(np.array(values, element.dtype)))


_END = 2**63 - 1
_PLANES = at("MN", (0, 3), (3, 0), (1, 1), (9, 17))
_FULL_PLANES = at("MN", (1, 1), (2, 3), (9, 17))
_ROWS = at("MN", (0, 3), (3, 0), (1, 1), (2, 4097), (19, 33))
_PRODUCTS = at(
    "MKN", (0, 3, 2), (2, 0, 3), (2, 3, 0), (1, 1, 1), (1, 257, 67), (67, 5, 1), (7, 257, 17)
)
_SMALL_PRODUCTS = at("MKN", (3, 0, 2), (1, 5, 3), (7, 9, 17))

# fmt: off
CASES = (
    *map(pointwise, ["add", "sub", "mul", "div", "fma", "neg", "abs", "sign", "max", "min"]),
    *map(pointwise, ["clamp", "relu", "reciprocal", "is_nan", "is_inf", "and", "or", "xor"]),
    *map(pointwise, ["not", "left_shift", "right_shift", "mul_no_nan", "stop_gradient"]),
    *(pointwise(op, domain=(-50, 50)) for op in ["rem", "floor", "ceil", "trunc", "round"]),
    pointwise("sqrt", domain=(0, 100)),
    *(pointwise(op, domain=(0, 100), ulps=2) for op in ["rsqrt", "log"]),
    pointwise("acosh", domain=(0, 100), ulps=4),
    *(pointwise(op, domain=(-1, 1), ulps=4) for op in ["asin", "acos", "atanh", "log1p"]),
    *(pointwise(op, domain=(-100, 100), ulps=2) for op in ["exp", "sin", "cos"]),
    *(pointwise(op, domain=(-100, 100), ulps=4) for op in ["tan", "sinh", "cosh"]),
    *(pointwise(op, domain=(-9, 9), ulps=2) for op in ["tanh", "erf"]),
    *(pointwise(op, domain=(-9, 9), ulps=4) for op in ["expm1", "atan", "asinh"]),
    *(pointwise(op, domain=(-30, 30), ulps=4) for op in ["sigmoid", "silu", "softplus"]),
    pointwise("atan2", ulps=4),
    pointwise("pow", domain=(0, 9), ulps=4, of="pow.real"),
    pointwise("gelu", {}, {"approximate": "tanh"}, ulps=8, of="gelu.erf gelu.tanh"),
    pointwise("mod", {}, {"fmod": True}, domain=(-50, 50)),
    pointwise("max", operands=["N", "", "N"], elements=[F32, I1]),
    pointwise("min", operands=["N", "", "N"], elements=[F32, I1]),
    pointwise("clamp", operands=["N"] * 3, elements=[F32, I32, UI8]),
    pointwise("select", operands=[Operand("N", I1), "N", "N"], elements=EVERY),
    pointwise("compare", *({"kind": kind} for kind in ["eq", "ne", "lt", "le", "gt", "ge"]),
              elements=[F32, F64, I8, I64, UI16, UI32, I1]),
    pointwise("cast", *({"to": element} for element in EVERY), domain=(-300, 300),
              elements=EVERY),
    row("bitcast", [F32], at("N", 0, 17),
        use("bitcast", "N", to=I32), use("bitcast", Operand("N", UI64), to=F64)),
    *quantized_cases.CASES,
    row("check_index", INTEGERS, at("N", 1, 17),
        lambda element: use("check_index", index("N", "N", element), size="N")(element)),
    row("check_index-span", [I64], at("N", 1, 17),
        use("check_index", index("N", "N", UI8), size="N+2", span=3)),
    row("dynamic", WIDTHS, at("MN", (1, 0), (1, 1), (9, 17)),
        use("dynamic_update", "M+2, N", "3, N", index("", "M", UI8)),
        use("dynamic_update", "N, M", "N, 1", index("", "M"), axis=-1),
        use("dynamic_update", "M+N", "N", index("", "M", UI16)),
        use("dynamic_update", "M, N", "0, N", index("", "M", I8)),
        use("dynamic_update", "M+2, 3, N+M", "3, 3, N", *[index("", "M", UI8)] * 2, axes=[0, -1]),
        use("dynamic_slice", "M+1, M+N", *[index("", "M", UI8)] * 2, axes=[1, 0], sizes=["N", 1]),
        use("dynamic_slice", "3, M+N", index("", "M", UI8), axis=1, size="N"),
        use("dynamic_slice", "M, N", index("", "M", I32), size=1)),
    row("rope", FLOATS, at("MN", (0, 3), (3, 0), (1, 1), (3, 7)),
        use("rope", "M, N, 64", Operand("", I32)),
        use("rope", "M, 2, N, 38", Operand("M, N", I16), pairs="interleaved", base=500.0),
        use("rope", "N, M, 13", Operand("N", UI8), axis=0, width=6, scale=0.25),
        limits=within("rope", ulps=2)),
    row("stencil", FLOATS, at("MN", (0, 3), (3, 0), (1, 1), (2, 2), (5, 37)),
        use("stencil", "M, N", kind="laplacian"),
        use("stencil", "2, M, N", kind="gradient", axes=[1, -1], boundary="clamp", spacing=0.5),
        use("stencil", "3, M, 2, N", kind="divergence", boundary="reflect", spacing=[1, 2, 0.3]),
        use("stencil", "M, N", "2, M, 1", kind="advection", boundary="periodic"),
        use("stencil", "N", kind="custom", offsets=[-2, 0, 5], weights=[1, -0.3, 2],
            boundary="periodic"), limits=within("stencil", ulps=4)),
    row("broadcasting", [F32], _PLANES,
        use("sub", "M, 1", "N"), use("sub", "", "M, N"), use("sub", "", ""),
        use("sub", "2, 1, N", "M, 1"), use("sub", transposed("M, N"), "M, N"),
        use("select", Operand("M, 1", I1), "N", "")),

    row("constant", [F32], at("N", 1),
        literal([[1.5, -0.0, np.inf], [np.nan, 1e-45, 3]], F32), literal([-0.0] * 17, F64),
        literal([True, False, True], I1), literal(2**64 - 1, UI64), literal([[], []], I8)),
    row("iota", NUMBERS, at("N", 0, 1, 300),
        use("iota", declared="2, N", axis=-1), use("iota", declared="N, 3")),
    row("size", [I64], at("N", 0, 9),
        use("size", of="N"), use("size", of="(N-5) floordiv 3 + (N-5) mod 4"),
        use("size", of="min(N, 4) * max(N, 4) + N ceildiv 8")),

    row("reshape", [F32, I1], _PLANES,
        use("reshape", transposed("M, 6, N"), shape=["N", 2, "3*M"]),
        use("reshape", "M, 6, N", shape=[-1]), use("reshape", "M, 6", shape=[0, 2, 3]),
        use("reshape", "0, N", shape=[3, 0], allowzero=True),
        use("squeeze", "1, M, 1, N"), use("squeeze", "1, M, 1", axes=[-1]),
        use("unsqueeze", "M, N", axes=[0, -2]), use("flatten", transposed("M, 3, N")),
        use("flatten", "M, N", axis=0), use("materialize", transposed("M, N"))),
    row("transpose", WIDTHS, _PLANES,
        use("transpose", "M, N"), use("transpose", "M, 3, N", perm=[1, 0, 2]),
        use("transpose", "M, 3, N", perm=[-1, 0, 1]),
        use("transpose", "2, M, 1, 2, 3, N, 1, 2", perm=[5, 3, 7, 0, 2, 6, 1, 4])),
    row("broadcast", WIDTHS, _PLANES,
        use("broadcast", "M, 1", shape=[2, "M", "N"]), use("broadcast", "", shape=["N"]),
        use("broadcast", "N", declared="M, N")),
    row("slice", WIDTHS, _PLANES,
        use("slice", "M, N", starts=[-1], ends=[-_END], axes=[1], steps=[-1]),
        use("slice", "M, N", starts=[1, -12], ends=[_END, -1]),
        use("slice", "M, N", starts=[0, 99], ends=[7, 2], steps=[2, -3]),
        use("slice", "N", starts=[0], ends=[5], steps=[-1]),
        use("slice", "M+N+1", starts=["M"], ends=["M+N"])),
    row("split", [F32], _PLANES,
        use("split", "M+N+2, 3", split=["M", 2, "N"]),
        use("split", "M, N+4", axis=-1, num_outputs=3)),
    row("concat", WIDTHS, _PLANES,
        use("concat", "2, M", "2, 3", "2, N", axis=-1),
        use("concat", "M, N", "0, N", transposed("N, N"), axis=0),
        use("concat", "N", axis=0)),
    row("pad", WIDTHS, _PLANES,
        use("pad", "M, N", "", pads=[1, 2, 0, 9]),
        use("pad", "M, N+2", pads=[-2, 3], axes=[-1]),
        use("pad", "M, N", pads=["N", 0, 0, "M"])),
    row("pad-modes", [F32, I8], _FULL_PLANES,
        *(use("pad", "M, N", pads=[2, 20, 3, -1], mode=mode)
          for mode in ["reflect", "edge", "wrap"])),
    row("gather", WIDTHS, at("MN", (1, 0), (1, 1), (9, 17)),
        use("gather", "3, M", index("N", "M"), axis=-1),
        use("gather", "M, N", index("2, N", "M", I32)), use("gather", "M, N", index("", "M", I8)),
        use("gather", "2, M, 3", index("N", "M", UI8), axis=1),
        use("gather", "M", index("N", "M", UI64))),

    reduce("sum", NUMBERS, order="lanes"),
    reduce("prod", SUMMED, order="lanes", domain=(0.99, 1.01)),
    reduce("mean", (*SUMMED, I64), order="lanes"), reduce("l2", FLOATS, order="lanes"),
    reduce("max", EVERY), reduce("min", (*SUMMED, I1)), reduce("fmax", FLOATS),
    reduce("argmax", (F32, I8, I1), shortest=1), reduce("argmin", (F64, UI32), shortest=1),
    row("reduce-axes", [F32], at("MN", (0, 2), (1, 1), (5, 37)),
        *(use("reduce", "M, 3, N", kind="sum", axes=axes, keepdims=False)
          for axes in ([0, 1], [2, 0], [-1, 1], [1])),
        use("reduce", transposed("M, 3, N"), kind="sum", axes=[1, 2], block=7),
        use("reduce", "M, N", kind="mean", noop_with_empty_axes=True),
        use("reduce", "M, N", kind="max", axes=[1], block=_END), use("reduce", "", kind="max")),
    row("reduce-index", [I8], _FULL_PLANES,
        use("reduce", "M, 3, N", kind="argmax", axes=[0, 2], select_last_index=True),
        use("reduce", "M, N", kind="argmin", axes=[1], keepdims=False)),
    row("scan-sum", SUMMED, at("MN", (3, 0), (0, 3), (1, 1), (2, 4097), (37, 33)),
        use("scan", "M, N", kind="sum", axis=1), use("scan", "N", kind="sum", reverse=True),
        use("scan", "M, N", kind="sum", exclusive=True, reverse=True, block=7),
        use("scan", "M, N", kind="sum", axis=-1, block=20, restart=True),
        limits=within("scan.sum", "prefix")),
    row("scan-kinds", [F32, I8, I1], at("MN", (3, 0), (1, 1), (37, 33)),
        use("scan", "M, N", kind="max", axis=1, exclusive=True), use("scan", "M, N", kind="min"),
        use("scan", "M, N", kind="prod", axis=1, domain=(0.9, 1.1)),
        limits=within("scan.prod", "prefix")),
    *(row(op, FLOATS, _ROWS, use(op, "M, N", domain=(-9, 9)), use(op, "M, N", axis=0),
          limits=within(op, "lanes", ulps=2))
      for op in ["softmax", "log_softmax"]),
    row("layer_norm", FLOATS, _ROWS,
        use("layer_norm", "M, N", "N", "N"), use("layer_norm", "M, 2, N", axis=1, epsilon=0.5),
        limits=within("layer_norm", "lanes", ulps=2)),
    row("rms_norm", FLOATS, _ROWS,
        use("rms_norm", "M, N", "N"), use("rms_norm", "M, N", axis=0, epsilon=0.5),
        limits=within("rms_norm", "lanes", ulps=2)),

    row("matmul", SUMMED, _PRODUCTS, use("matmul", "M, K", "K, N"),
        limits=within("matmul", "blocks")),
    row("matmul-integers", (I8, I16, I64, UI16, UI32, UI64), _SMALL_PRODUCTS[-1:],
        use("matmul", "M, K", "K, N")),
    row("matmul-may-round", [F32], _SMALL_PRODUCTS[-1:],
        use("matmul", "M, K", "K, N", may_round=True), limits=within("matmul", "blocks")),
    row("matmul-transposed", [F32], _PRODUCTS,
        use("matmul", "M, K", transposed("K, N")), use("matmul", transposed("M, K"), "K, N")),
    row("matmul-vectors", [F32], _PRODUCTS,
        use("matmul", "K", "K, N"), use("matmul", "M, K", "K"), use("matmul", "K", "K"),
        limits=within("matvec", "lanes")),
    row("matmul-batched", [F32], _SMALL_PRODUCTS,
        use("matmul", "2, 1, M, K", "3, K, N"), use("matmul", "2, M, K", transposed("2, K, N")),
        use("matmul", "K", "2, K, N")),
    row("matmul-constant", FLOATS, at("M", 0, 1, 7),
        use("matmul", "M, 257", constant("257, 67")),
        use("matmul", "M, 5", constant("5, 16", transposed=True)),
        use("matmul", "2, M, 3", constant("2, 3, 5")), use("matmul", "M, 0", constant("0, 3")),
        use("matmul", constant("5, 9"), "9, M")),

    row("conv", (F32, F64, I32), at("NHW", (0, 3, 3), (1, 3, 3), (2, 7, 19)),
        use("conv", "N, 3, H, W", "5, 3, 3, 3", "5", pads=[1, 0, 2, 1], strides=[2, 1]),
        use("conv", "N, 4, H, W", constant("6, 2, 2, 1"), group=2, dilations=[2, 1]),
        use("conv", "N, 2, W", "2, 1, 2", group=2, auto_pad="SAME_UPPER", kernel_shape=[2]),
        use("conv", "N, 2, W", "1, 2, 2", auto_pad="SAME_LOWER", strides=[2]),
        use("conv", "N, 1, 2, H, W", "2, 1, 2, 2, 2", auto_pad="VALID"),
        limits=within("conv", "blocks")),
    row("conv_filter_gradient", (F32,), at("NW", (0, 3), (1, 3), (2, 139)),
        use("conv_filter_gradient", "N, 4, 3, W", "N, 6, 2, W", kernel_shape=[2, 3], group=2,
            pads=[0, 1, 1, 1], strides=[2, 1]),
        use("conv_filter_gradient", "N, 17, W", "N, 2, W", kernel_shape=[2], dilations=[2],
            auto_pad="SAME_UPPER"),
        use("conv_filter_gradient", "N, 1, 3", "N, 1, 3", kernel_shape=[2], auto_pad="SAME_LOWER"),
        use("conv_filter_gradient", "N, 2, W", "N, 1, W", kernel_shape=[1], auto_pad="VALID"),
        limits=within("conv_filter_gradient", "blocks")),
    row("conv_transpose", (F32,), at("NW", (0, 3), (1, 1), (2, 7)),
        use("conv_transpose", "N, 2, W", "2, 1, 2", "2", group=2, strides=[2], pads=[1, 0],
            output_padding=[1]),
        use("conv_transpose", "N, 2, 3", "2, 1, 1", group=2, auto_pad="VALID", output_shape=[4]),
        use("conv_transpose", "N, 2, 3", "2, 1, 1", group=2, auto_pad="SAME_UPPER",
            kernel_shape=[1]),
        use("conv_transpose", "N, 2, 3", "2, 1, 2", group=2, auto_pad="SAME_LOWER", dilations=[3]),
        limits=within("conv_transpose", "blocks")),
    *(row(pool, (F32,), at("NW", (0, 3), (1, 3), (2, 10)),
          use(pool, "N, 3, W", kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=True, **more),
          use(pool, "N, 3, 4", kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER"),
          use(pool, "N, 3, 4", kernel_shape=[2], auto_pad="SAME_LOWER"),
          use(pool, "N, 3, 4", kernel_shape=[2], auto_pad="VALID"),
          use(f"global_{pool}", "N, 3, W"),
          limits=within("average_pool global_average_pool", "lanes"))
      for pool, more in (("max_pool", {}), ("average_pool", {"count_include_pad": True}))),
    row("batch_norm", FLOATS, at("MN", (0, 3), (1, 1), (3, 17)),
        use("batch_norm", "M, N, 3", "N", "N", "N", "N", epsilon=2.5),
        use("batch_norm", "M, 5", *[constant("5")] * 4, domain=(0, 2)),
        limits=within("batch_norm", ulps=5)),
    row("frame", (F32, UI8), at("MN", (0, 5), (1, 5), (5, 37)),
        use("frame", "M, N", size=4, step=3), use("frame", "N, M", axis=0, size=3, dilation=2)),
    row("winograd", FLOATS, at("NHW", (0, 3, 3), (1, 3, 3), (2, 9, 19)),
        use("winograd", "N, 9, H, W", constant("16, 9, 10"), tile=2),
        use("winograd", "N, 2, H, W", "36, 2, 3", tile=4), limits=within("winograd", "blocks")),
    row("attend", FLOATS, at("MKN", (0, 3, 2), (2, 0, 3), (1, 257, 17), (7, 300, 33)),
        use("attend", "M, K", "K, N", Operand("M, K", I1)),
        use("attend", "2, M, K", "K, N", zero_nan_rows=True),
        limits=within("attend", "blocks", ulps=2)),
    row("attend-statistics", FLOATS, at("MKN", (2, 0, 3), (3, 5, 0), (7, 300, 33)),
        use("attend", "2, M, K", "K, N", Operand("M, K", I1), statistics=True),
        limits=within("attend.statistics", "blocks", ulps=2)),
    row("matmul-in-tiles", [F32], _SMALL_PRODUCTS, use("matmul", "M, K", "K, N", in_tiles=True)),

    *indexing_cases.CASES,
    *complex_cases.CASES,
    *search_cases.CASES,
    *random_cases.CASES,
    *selection_cases.CASES,
)
# fmt: on
