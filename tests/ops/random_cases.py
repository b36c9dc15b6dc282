"""The rows of random numbers."""

from tensmith_dialect.types import BF16, F16, F32, F64, I1, I8, I16, I32, I64, UI8, UI32, UI64
from tests.ops.case import Operand
from tests.ops.rows import at, row, use, within

_SIZES = at("MN", (0, 3), (3, 0), (1, 1), (3, 37))


def _sampler(name, elements, limits=None):
    """From one key in the first type, and from a key for each row in every one."""
    rows = (use(name, "M", shape=["N"], to=to) for to in elements)
    return row(name, (UI64,), _SIZES, use(name, "", shape=["M", "N"]), *rows, limits=limits)


def _between(element, low, high, **attributes):
    bounds = Operand(low, element), Operand(high, element)
    return use("random_integer", "M", *bounds, shape=["N"], **attributes)


# fmt: off
CASES = (
    row("random_keys", (UI64,), _SIZES,
        use("random_fold_in", "M, 1", "N"), use("random_fold_in", "", Operand("N", I8)),
        use("random_split", "N", count=3)),
    _sampler("random_bits", (I64, I16, I1)),
    _sampler("random_uniform", (F64, F16, BF16)),
    _sampler("random_normal", (F32, F64, F16), within("random_normal", ulps=8)),
    row("random_integer", (UI64,), _SIZES,
        _between(I64, "N", "M, 1"), _between(UI64, "M, 1", "N", to=UI64),
        _between(I32, "M, N", "", to=I32), _between(UI32, "", "N", to=UI8)),
)
# fmt: on
