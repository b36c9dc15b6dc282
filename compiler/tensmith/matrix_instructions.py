"""Which instruction multiplies matrices on a GPU. It is defined in `tensmith.targets`."""

from tensmith_dialect.fragments import NVIDIA

from .targets.matrix_instructions import (
    BY_NAME,
    MatrixInstruction,
    matrix_instruction,
    scalar_instruction,
)

MATRIX_INSTRUCTIONS = tuple(x for x in BY_NAME.values() if x.unit == NVIDIA)
__all__ = ["MATRIX_INSTRUCTIONS", "MatrixInstruction", "matrix_instruction", "scalar_instruction"]
