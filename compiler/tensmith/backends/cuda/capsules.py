"""What PTX promises. A product on tensor cores has a capsule for each instruction, which promises a
bound, and the same bits on one architecture. Those are never portable."""

from __future__ import annotations

from tensmith.capsules.capsule import GENERATED, Capsule, Contract, Evidence, Numerics
from tensmith.capsules.providers.generated import CONTIGUOUS, SIZES_GUARDED, generated_capsules
from tensmith.capsules.registry import CapsuleModule
from tensmith.targets.matrix_instructions import MATRIX_INSTRUCTIONS

_TESTS = "tests/recipes/contraction/test_tensor_cores.py"
# The operations, and the error of the exponential in the one that has any: `ex2.approx`.
_ULPS = {"matmul": 0, "conv": 0, "conv_transpose": 0, "attend": 2}
_CONTRACTS = (
    Contract(
        "value",
        "Results lie within the bound, on the PTX interpreter.",
        Evidence("test", f"{_TESTS}::test_capsules_keep_their_bounds"),
    ),
    Contract(
        "value",
        "The bits are the same under every schedule.",
        Evidence("test", f"{_TESTS}::test_schedules_change_no_bit"),
    ),
)


_TENSOR_CORES = [
    Capsule(
        instruction.name,
        operation,
        GENERATED,
        "cuda",
        (instruction.operand.name, *["i1"] * (operation == "attend")),
        "checked",
        Numerics("tiles", instruction.accumulator.name, ulps, instruction=instruction.name),
        (SIZES_GUARDED, CONTIGUOUS, *_CONTRACTS),
    )
    for operation, ulps in _ULPS.items()
    for instruction in MATRIX_INSTRUCTIONS
]
_SAME_BITS = {"as the CPU's, on the PTX interpreter": "test_ptx_has_the_bits_of_the_cpu"}
# Tensor cores come first, where the policy admits them.
MODULE = CapsuleModule("ptx", [*_TENSOR_CORES, *generated_capsules("cuda", _SAME_BITS)])
