"""The rows of scatters and gathers, resize, einsum and linear quantization."""

from tensmith_dialect.types import F16, F32, F64, I1, I8, I16, I32, I64, UI8, UI16
from tests.ops.case import Operand
from tests.ops.rows import at, constant, index, row, transposed, use, within

_UPDATES = at("SEW", (3, 0, 1), (2, 3, 0), (1, 1, 1), (5, 67, 19))
_PLANES = at("MN", (1, 1), (2, 3), (9, 17))
_PRODUCTS = at("MKN", (0, 3, 2), (2, 0, 3), (1, 1, 1), (7, 9, 17))
_IMAGES = at("BHW", (1, 1, 1), (3, 2, 3), (2, 7, 18))
_REDUCTIONS = ("none", "add", "mul", "max", "min", "mean")


def _resize(shape, transform="half_pixel", **attributes):
    return use("resize", shape, coordinate_transformation_mode=transform, **attributes)


def _einsum(equation, *operands):
    return use("einsum", *operands, equation=equation)


def _f32(shape):
    return Operand(shape, F32)


# fmt: off
CASES = (
    # A GPU sorts the indices unless they are few, which takes long to compile and to simulate.
    row("scatter", [F32], _UPDATES,
        use("scatter", "S, W", index("E", "S"), "E, W", kind="add"),
        use("scatter", "2, S, 3", index("2, 17", "S", I8), "2, 2, 17, 3", kind="replace", axis=-2),
        use("scatter", "S", index("9", "S", UI8), "9", kind="mul"),
        use("scatter", "5, W", index("9", "5", I32), transposed("9, W"), kind="max"),
        use("scatter", "W, 4", index("", "4"), "W", kind="min", axis=1),
        use("scatter", Operand("3", I8), index("9", "3"), Operand("9", I8), kind="mean")),
    row("scatter_elements", [F32], at("MN", (1, 0), (1, 1), (5, 3)),
        *(use("scatter_elements", x, index(shape, "M"), shape, axis=axis, reduction=reduction)
          for reduction, (x, shape, axis) in zip(_REDUCTIONS, [
              ("M, 2", "7, 2", 0), ("N, M", "N, 19", -1), ("2, 3, M, 3", "2, 2, 2, 2", 2),
              ("M", "9", 0), ("N+2, M", "2, 7", 1), ("N, M", "N, 9", 1)], strict=True))),
    row("scatter_nd", [F32], at("MN", (1, 0), (1, 1), (3, 17)),
        *(use("scatter_nd", x, index(shape, "M"), updates, reduction=reduction)
          for reduction, (x, shape, updates) in zip(_REDUCTIONS, [
              ("M, M+1, N", "9, 2", "9, N"), ("M, M", "2, 7, 2", "2, 7"), ("M, 2", "1", "2"),
              ("M", "9, 1", "9"), ("M, M, M", "3", ""), ("M, 2", "9, 1", "9, 2")], strict=True))),
    row("gather_elements", (F32, I1), _PLANES,
        use("gather_elements", "M, N", index("3, N", "M")),
        use("gather_elements", transposed("M+1, N, 3"), index("M, 2, 2", "N", I8), axis=-2)),
    row("gather_nd", (F32, I16), _PLANES,
        use("gather_nd", "M, M+2, 3", index("N, 2", "M")),
        use("gather_nd", "N, M, M", index("N, 2, 2", "M", I32), batch_dims=1),
        use("gather_nd", "M, N", index("1", "M", UI8))),

    row("resize-nearest", (F32, I64), _IMAGES,
        _resize("B, H, W", scales=[1, 2, 0.6]),
        _resize("H, W", "asymmetric", sizes=["W", 7], nearest_mode="floor"),
        _resize("W", "tf_half_pixel_for_nn", scales=[1.3], convention="onnxruntime"),
        _resize("W", "asymmetric", scales=[1.3], nearest_mode="floor", convention="pytorch"),
        _resize("H, W", "align_corners", sizes=["H+3"], axes=[-1], nearest_mode="ceil"),
        _resize("H, W", sizes=[5, 6], keep_aspect_ratio_policy="not_larger",
                nearest_mode="round_prefer_ceil")),
    row("resize-linear", (F32, UI8), _IMAGES,
        _resize("B, H, W", "pytorch_half_pixel", sizes=["B", "2*H-1", 5], mode="linear"),
        _resize("H, W", "tf_crop_and_resize", sizes=[4, "H"], roi=[0.4, -0.2, 1.3, 0.9],
                extrapolation_value=10, mode="linear"),
        _resize("H, W", sizes=[2, 3], keep_aspect_ratio_policy="not_smaller", mode="linear",
                antialias=True), limits=within("resize.linear", "lanes")),
    row("resize-cubic", [F64], _IMAGES,
        _resize("H, W", "half_pixel_symmetric", scales=[1.7], axes=[1], mode="cubic",
                cubic_coeff_a=-0.5, exclude_outside=True),
        _resize("W, H", scales=[0.4, 1], mode="cubic", antialias=True),
        limits=within("resize.cubic", "lanes")),

    row("einsum", (F32, I32), _PRODUCTS,
        _einsum("...ik, ...jk", "2, 1, M, K", "3, N, K"),
        _einsum("ik,kj,j->i", "M, K", "K, N", "N"),
        _einsum("ik,kj->ji", "M, K", "K, 5"), _einsum("ibi->bi", "M, 2, M"), _einsum("kk", "K, K"),
        _einsum("ik,j->ij", "M, K", "N"), _einsum("k,kj", "K", "K, N"),
        limits=within("einsum", "blocks")),

    row("quantize_linear", (F32, F16), _PLANES,
        use("quantize_linear", "M, N", "N", Operand("N", I8), axis=-1),
        use("quantize_linear", "M, N", ""),
        use("quantize_linear", "M, N", "M, (N+3) floordiv 4", block_size=4, output_dtype=I16,
            precision=F64, saturate=False)),
    row("dequantize_linear", (I8, UI16, I32), _PLANES,
        use("dequantize_linear", "M, N", _f32("M"), "M", axis=0),
        use("dequantize_linear", "N, M", _f32("(N+1) floordiv 2, M"), axis=0, block_size=2),
        use("dequantize_linear", "M, N", _f32("1"), "", output_dtype=F16)),
    row("dynamic_quantize_linear", [F32], at("MN", (0, 3), (1, 1), (9, 17)),
        use("dynamic_quantize_linear", "M, N")),
    row("matmul_integer", [UI8], (*_PRODUCTS, {"M": 2, "K": 531, "N": 3}),
        use("matmul_integer", "M, K", Operand("2, K, N", I8), "M", Operand("2, 1, N", I8)),
        use("matmul_integer", "M, 7", constant("7, 19"), "", constant("19")),
        use("matmul_integer", "M, K", "K")),
    row("conv_integer", [UI8], at("HW", (3, 3), (5, 9)),
        use("conv_integer", "2, 4, H, W", Operand("6, 2, 3, 2", I8), "", Operand("6", I8), group=2,
            pads=[1, 0, 2, 1], strides=[2, 1], dilations=[1, 2], kernel_shape=[3, 2]),
        *(use("conv_integer", "1, 1, W", constant("1, 1, 2"), auto_pad=pad)
          for pad in ("SAME_UPPER", "SAME_LOWER", "VALID"))),
)
# fmt: on
