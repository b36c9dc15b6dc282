"""What HIP promises. AMD's GPUs keep subnormal numbers, Clang rounds their division and square root
correctly, and the source turns contraction off. So they have the bits of every other machine."""

from __future__ import annotations

from tensmith.capsules.providers.generated import SHIM_TESTS, generated_capsules, matrix_capsules
from tensmith.capsules.registry import CapsuleModule
from tensmith.targets.amd import AMD_GPUS

_SAME_BITS = {"as the CPU's, with the source run on the host": "test_hip_has_the_bits_of_the_cpu"}
_UNITS = [gpu.matrix_unit for gpu in AMD_GPUS.values()]
# What these do with subnormal numbers differs between generations, so none is promised.
_MATRIX_UNITS = matrix_capsules(
    "hip", _UNITS, "tests/backends/test_matrix_units.py", ", on the host's shim", flushes=True
)
MODULE = CapsuleModule(
    "hip", [*_MATRIX_UNITS, *generated_capsules("hip", _SAME_BITS, tests=SHIM_TESTS)]
)
