"""The capsules of products on a GPU's tensor cores: one for each operation and instruction.

They promise a bound, and the same bits on one architecture. They are never portable.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensmith.capsules.capsule import GENERATED, Capsule, Contract, Evidence, Numerics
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


def tensor_core_capsules(guards: Sequence[Contract]) -> list[Capsule]:
    return [
        Capsule(
            instruction.name,
            operation,
            GENERATED,
            "cuda",
            (instruction.operand.name, *["i1"] * (operation == "attend")),
            "checked",
            Numerics("tiles", instruction.accumulator.name, ulps, instruction=instruction.name),
            (*guards, *_CONTRACTS),
        )
        for operation, ulps in _ULPS.items()
        for instruction in MATRIX_INSTRUCTIONS
    ]
