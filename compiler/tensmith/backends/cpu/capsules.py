"""What a CPU's generated code promises."""

from __future__ import annotations

from tensmith.capsules.capsule import Numerics
from tensmith.capsules.providers.generated import PRODUCTS, generated_capsules, product_capsule
from tensmith.capsules.registry import CapsuleModule
from tensmith.targets.dot_instructions import BF16_DOTS

_SAME_BITS = {
    "for any number of threads": "test_threads_change_no_bit",
    "for a row in any batch": "test_batch_changes_no_bit",
    "on every CPU target": "test_cpu_target_changes_no_bit",
}
_ULPS = {"attend": 2048}  # its exponential is only as exact as weights in bf16 need
_BF16_DOTS = [
    product_capsule(
        name,
        operation,
        "cpu",
        ("f32", "bf16"),
        Numerics("pairs", "f32", _ULPS.get(operation, 0), instruction=name),
        "tests/recipes/contraction/test_bf16_dots.py",
    )
    for operation in (*PRODUCTS, "winograd")
    for name in BF16_DOTS
]
# Those come first, where the policy admits them.
MODULE = CapsuleModule("cpu", [*_BF16_DOTS, *generated_capsules("cpu", _SAME_BITS)])
