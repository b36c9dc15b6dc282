"""Which instruction multiplies matrices on a GPU. It is defined in `tensmith.targets`."""

from .targets.matrix_instructions import (
    MATRIX_INSTRUCTIONS,
    MatrixInstruction,
    matrix_instruction,
    scalar_instruction,
)

__all__ = ["MATRIX_INSTRUCTIONS", "MatrixInstruction", "matrix_instruction", "scalar_instruction"]
