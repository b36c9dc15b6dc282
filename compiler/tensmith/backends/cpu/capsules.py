"""What a CPU's generated code promises."""

from __future__ import annotations

from tensmith.capsules.providers.generated import generated_capsules
from tensmith.capsules.registry import CapsuleModule

_SAME_BITS = {
    "for any number of threads": "test_threads_change_no_bit",
    "for a row in any batch": "test_batch_changes_no_bit",
    "on every CPU target": "test_cpu_target_changes_no_bit",
}
MODULE = CapsuleModule("cpu", generated_capsules("cpu", _SAME_BITS))
