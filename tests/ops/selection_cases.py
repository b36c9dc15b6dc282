"""The rows of the ops whose result binds a size."""

from tensmith_dialect.types import C64, F32, F64, I1, I8, UI8
from tests.ops.case import Operand
from tests.ops.rows import at, row, use

_SIZES = at("MN", (0, 3), (3, 0), (1, 1), (31, 37))


def _mask(shape):
    return Operand(shape, I1)


# fmt: off
CASES = (
    row("nonzero", (I1, F32, C64), _SIZES, use("nonzero", "M, N"), use("nonzero", "")),
    row("compress", (F32, UI8), _SIZES,
        use("compress", "M, N", _mask("M, N")), use("compress", "M, N, 2", _mask("M"), axis=-2)),
    row("unique", (F32, I8), _SIZES, use("unique", "M, N")),
    row("unique_slices", (I1,), at("MN", (0, 3), (3, 0), (1, 1), (3, 37)),
        use("unique", "M, N", axis=1, sorted=False)),
    row("non_max_suppression", (F32,), at("MN", (0, 3), (1, 0), (1, 1), (2, 41)),
        use("non_max_suppression", "M, N, 4", "M, 3, N", Operand("", UI8), "", "", domain=(0, 1))),
    row("non_max_suppression_centered", (F64,), at("N", 0, 70),
        use("non_max_suppression", "1, N, 4", "1, 1, N", Operand("1", UI8), "1", domain=(0, 1),
            center_point_box=True)),
)
# fmt: on
