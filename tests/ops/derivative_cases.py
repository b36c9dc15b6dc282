"""Rows for the paths of derivatives that the op table, which is about kernels, does not reach."""

from itertools import product

from tensmith_dialect.types import C128, F32, F64, I1
from tests.ops.case import Operand
from tests.ops.rows import at, index, row, use

_END = 2**63 - 1
_FLAGS = [
    dict(zip(("exclusive", "reverse", "restart"), flags, strict=True))
    for flags in product((False, True), repeat=3)
]
_BOUNDARIES = ("zero", "clamp", "reflect", "periodic")

# fmt: off
CASES = (
    *(row(f"scans-{kind}", [F64], at("N", 0, 1, 8),
          *(use("scan", "2, N, 2", kind=kind, axis=1, block=3, **flags) for flags in _FLAGS))
      for kind in ("sum", "prod", "max", "min")),
    row("reductions", [F64], at("N", 1, 3),
        *(use("reduce", "N, 2, 3", kind=kind, **over) for kind in ("prod", "max", "l2", "mean")
          for over in ({"axes": [0, 2], "keepdims": False}, {"noop_with_empty_axes": True}))),
    row("frames", [F64], at("N", 0, 1, 8),
        *(use("frame", "N+40, 2", axis=0, size=size, step=step, dilation=dilation)
          for size, step, dilation in [(1, 3, 1), (2, 5, 1), (4, 2, 3), (20, 1, 1), (37, 3, 1),
                                       (12, 2, 3)])),
    *(row(f"pads-{mode}", [F64], at("N", 1, 2, 5),
          *(use("pad", "N, 2", axes=[0], pads=pads, mode=mode)
            for pads in ([1, 1], [3, 2], [-1, 1], [2, -2], [0, 4], ["N", 1], ["N-2", "2*N"])))
      for mode in ("edge", "reflect", "wrap")),
    row("slices", [F64], at("N", 0, 1, 4, 9),
        *(use("slice", "N", starts=[start], ends=[end], steps=[step])
          for start, end, step in [(5, _END, 3), (-2, -_END, -2), (-7, 6, 1), (3, -6, -1)])),
    row("products", [F64], at("BK", (0, 2), (1, 1), (3, 4)),
        use("matmul", "B, 2, K", "K, 3"), use("matmul", "2, K", "B, K, 3"),
        use("matmul", "B, 2, K", "K"), use("matmul", "B, 1, 1, K", "1, 2, K, 1"),
        use("matmul", "2, 1", "1, K"), use("einsum", "B, K", "B, K", equation="ij,ij->")),
    row("convolutions", [F64], at("KW", (1, 7), (3, 8), (2, 12)),
        use("conv", "2, 4, W", "6, 2, K", group=2, strides=[2], dilations=[2], pads=[1, 3]),
        use("conv", "2, 2, W, 3", "3, 2, K, 1", pads=[4, 2, 0, 1]),
        use("conv", "1, 3, W, 5", "3, 1, 1, 2", group=3, strides=[3, 4]),
        use("conv", "1, 2, W, W", "2, 2, 3, K", auto_pad="SAME_UPPER", strides=[1, 3]),
        use("conv_transpose", "2, 4, W, 2", "4, 3, K, 3", "6", group=2, strides=[3, 2],
            dilations=[1, 2], pads=[0, 2, 1, 0], output_padding=[2, 1])),
    *(row(f"{pool}s", [F64], at("N", 4, 7),
          use(pool, "1, 2, N, 6", kernel_shape=[2, 2], strides=[2, 2]),
          use(pool, "2, 1, N, N", kernel_shape=[3, 2], strides=[2, 3], pads=[1, 1, 1, 0],
              ceil_mode=True),
          use(pool, "1, 1, 3, N, 5", kernel_shape=[2, 3, 2], dilations=[1, 1, 3]),
          use(pool, "1, 1, N+12", kernel_shape=[11], pads=[5, 5]))
      for pool in ("max_pool", "average_pool")),
    row("stencils", [F64], at("N", 1, 2, 6),
        *(use("stencil", "N, 3", kind="laplacian", boundary=each) for each in _BOUNDARIES),
        *(use("stencil", "N", "1, N", kind="advection", boundary=each) for each in _BOUNDARIES)),
    row("complex-linear", [C128], at("N", 0, 3),
        use("matmul", "2, N", "N, 3"), use("gather", "4, N", index("5", "4")),
        use("reduce", "2, N", kind="sum"), use("reduce", "N, 2", kind="mean", axes=[1]),
        use("scan", "N, 2", kind="sum", reverse=True), use("neg", "N"), use("reciprocal", "N"),
        use("pad", "N+2", pads=[11, 1], mode="reflect"), use("compress", "N", Operand("N", I1)),
        use("cast", Operand("N", F32), to=C128)),
    row("transforms", [C128], at("N", 2, 5, 6),
        use("fft", "N", n=4, inverse=True), use("rfft", Operand("N, 2", F64), axis=0),
        use("rfft", Operand("N", F64), n=5), use("irfft", "N"), use("irfft", "N", n=7)),
)
# fmt: on
