"""What WGSL promises. A device may flush subnormal numbers and need not fuse an FMA, so no capsule
is portable, and `reproducible` is refused."""

from __future__ import annotations

from dataclasses import replace

from tensmith.capsules.capsule import Capsule, Contract, Evidence
from tensmith.capsules.providers.generated import generated_capsules
from tensmith.capsules.registry import CapsuleModule

_ARITHMETIC = Contract(
    "value",
    "The device's sums, products and conversions round to nearest, and keep infinities and NaN.",
    Evidence("boundary", "the GPU's driver: WGSL itself leaves both open"),
)
_TESTED = Contract(
    "value",
    "Results lie within the bound, on a software GPU.",
    Evidence("test", "tests/backends/wgsl/test_numerics.py::test_capsules_keep_their_bounds"),
)


def _without_fusion(capsule: Capsule) -> Capsule:
    """Polynomials whose steps round twice lose less than one more ulp."""
    ulps = capsule.numerics.ulps and capsule.numerics.ulps + 1
    guards = (x for x in capsule.contracts if x.evidence.kind != "test" or x.kind != "value")
    return replace(
        capsule,
        numerics=replace(capsule.numerics, ulps=ulps),
        contracts=(*guards, _TESTED, _ARITHMETIC),
    )


MODULE = CapsuleModule(
    "wgsl", [*map(_without_fusion, generated_capsules("wgsl", {}, flushes=True))]
)
