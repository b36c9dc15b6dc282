"""What WGSL promises. A device may flush subnormal numbers and need not fuse an FMA, so no capsule
is portable, and `reproducible` is refused."""

from __future__ import annotations

from dataclasses import replace

from tensmith.capsules.capsule import Capsule, Contract, Evidence
from tensmith.capsules.providers.generated import generated_capsules
from tensmith.capsules.registry import CapsuleModule

_TESTS = (
    "tests/backends/wgsl/test_tables.py::test_the_op_table",
    "tests/backends/wgsl/test_numerics.py::test_capsules_keep_their_bounds",
)
_ARITHMETIC = Contract(
    "value",
    "The device's sums, products and conversions round to nearest, and keep infinities and NaN. "
    "WGSL itself leaves both open, so run `certify` on each new device.",
    Evidence("test", _TESTS[1]),
)


def _without_fusion(capsule: Capsule) -> Capsule:
    """A polynomial whose steps round twice gets one more ulp."""
    numerics = replace(capsule.numerics, ulps=capsule.numerics.ulps and capsule.numerics.ulps + 1)
    return replace(capsule, numerics=numerics, contracts=(*capsule.contracts, _ARITHMETIC))


_GENERATED = generated_capsules("wgsl", {}, flushes=True, tests=_TESTS)
MODULE = CapsuleModule("wgsl", [*map(_without_fusion, _GENERATED)])
