"""What PTX promises. A product on tensor cores has a capsule for each instruction, which promises a
bound, and the same bits on one architecture. Those are never portable."""

from __future__ import annotations

from tensmith.capsules.capsule import Capsule, Numerics
from tensmith.capsules.providers.generated import PRODUCTS, generated_capsules, product_capsule
from tensmith.capsules.registry import CapsuleModule
from tensmith.targets.matrix_instructions import MATRIX_INSTRUCTIONS, MatrixInstruction

_TESTS = "tests/recipes/contraction/test_tensor_cores.py"
# The operations, and the error of the exponential in the one that has any: `ex2.approx`.
_ULPS = {"matmul": 0, "conv": 0, "conv_transpose": 0, "attend": 2}


def _capsule(name: str, operation: str, element: str, instruction: MatrixInstruction) -> Capsule:
    sums, ulps = instruction.accumulator.name, _ULPS.get(operation, 0)
    numerics = Numerics("tiles", sums, ulps, instruction=instruction.name)
    where = ", on the PTX interpreter"
    return product_capsule(name, operation, "cuda", (element,), numerics, _TESTS, where)


_BF16_DOTS = [
    _capsule(f"f32.{instruction.name}", operation, "f32", instruction)
    for operation in PRODUCTS
    for instruction in MATRIX_INSTRUCTIONS
    if instruction.format == "bf16"
]
_TENSOR_CORES = [
    _capsule(instruction.name, operation, instruction.operand.name, instruction)
    for operation in _ULPS
    for instruction in MATRIX_INSTRUCTIONS
]
_SAME_BITS = {"as the CPU's, on the PTX interpreter": "test_ptx_has_the_bits_of_the_cpu"}
# Tensor cores come first, where the policy admits them.
MODULE = CapsuleModule(
    "ptx", [*_BF16_DOTS, *_TENSOR_CORES, *generated_capsules("cuda", _SAME_BITS)]
)
