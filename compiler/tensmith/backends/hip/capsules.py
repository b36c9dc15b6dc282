"""What HIP promises. AMD's GPUs keep subnormal numbers, Clang rounds their division and square root
correctly, and the source turns contraction off. So they have the bits of every other machine."""

from __future__ import annotations

from tensmith.capsules.providers.generated import generated_capsules
from tensmith.capsules.registry import CapsuleModule

_SAME_BITS = {"as the CPU's, with the source run on the host": "test_hip_has_the_bits_of_the_cpu"}
MODULE = CapsuleModule("hip", [*generated_capsules("hip", _SAME_BITS)])
