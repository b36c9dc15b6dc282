"""What WGSL promises."""

from __future__ import annotations

from tensmith.capsules.providers.generated import generated_capsules
from tensmith.capsules.registry import CapsuleModule

MODULE = CapsuleModule("wgsl", generated_capsules("wgsl", {}, flushes=True))
