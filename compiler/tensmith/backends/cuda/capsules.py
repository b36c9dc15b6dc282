"""What PTX promises. A product on tensor cores has a capsule for each instruction, which promises a
bound, and the same bits on one architecture. Those are never portable."""

from __future__ import annotations

from tensmith.capsules.providers.generated import generated_capsules, matrix_capsules
from tensmith.capsules.registry import CapsuleModule
from tensmith_dialect.fragments import NVIDIA

_TESTS = "tests/recipes/contraction/test_tensor_cores.py"
_TENSOR_CORES = matrix_capsules("cuda", [NVIDIA], _TESTS, ", on the PTX interpreter")
_SAME_BITS = {"as the CPU's, on the PTX interpreter": "test_ptx_has_the_bits_of_the_cpu"}
MODULE = CapsuleModule("ptx", [*_TENSOR_CORES, *generated_capsules("cuda", _SAME_BITS)])
