"""What Metal promises. Without fast math its specification rounds sums, products, FMA, division and
the square root correctly, and keeps infinities and NaN. But it lets a device flush subnormal
numbers, and Apple's do. So no capsule is portable, and `reproducible` is refused."""

from __future__ import annotations

from tensmith.capsules.providers.generated import generated_capsules
from tensmith.capsules.registry import CapsuleModule

MODULE = CapsuleModule("metal", [*generated_capsules("metal", {}, flushes=True)])
