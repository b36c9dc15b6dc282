"""What Metal promises. Without fast math its specification rounds sums, products, FMA, division and
the square root correctly, and keeps infinities and NaN. But it lets a device flush subnormal
numbers, and Apple's do. So no capsule is portable, and `reproducible` is refused."""

from __future__ import annotations

from tensmith.capsules.providers.generated import SHIM_TESTS, generated_capsules, matrix_capsules
from tensmith.capsules.registry import CapsuleModule

_TESTS, _WHERE = "tests/backends/test_matrix_units.py", ", on the host's shim"
_MATRIX_UNITS = matrix_capsules("metal", ["simdgroup"], _TESTS, _WHERE, exp2_ulps=4, flushes=True)
MODULE = CapsuleModule(
    "metal", [*_MATRIX_UNITS, *generated_capsules("metal", {}, flushes=True, tests=SHIM_TESTS)]
)
