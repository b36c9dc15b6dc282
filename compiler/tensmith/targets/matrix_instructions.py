"""Which instruction multiplies matrices on a GPU. Capsules, recipes and schedules all ask here."""

from __future__ import annotations

from dataclasses import dataclass

from tensmith_dialect.ops.block import BYTE_FORMATS
from tensmith_dialect.types import BF16, F16, F32, I32, NARROW, DType


@dataclass(frozen=True)
class MatrixInstruction:
    """It adds the product of a (rows x depth) and a (depth x columns) tile to accumulators."""

    format: str  # of the operands as it multiplies them
    operand: DType  # as they lie in memory; of two kinds of bytes, the left one
    accumulator: DType
    rows: int = 1
    columns: int = 1
    depth: int = 1
    capability: int = 75  # the lowest that has it
    setting: str = "off"  # the strictest value of `tensor-cores` that allows it

    @property
    def on_tensor_cores(self) -> bool:
        return self.rows > 1

    @property
    def takes_bytes(self) -> bool:
        return self.format in BYTE_FORMATS

    @property
    def sums_in_blocks(self) -> bool:
        """Whether it keeps the fixed order. Integers come to the same sum in any."""
        return self.accumulator.is_float and not self.on_tensor_cores

    @property
    def limits(self) -> tuple[float, float, float]:
        """The unit roundoff of its format, the least positive number, and the greatest."""
        fraction, exponent = {"f16": (10, 15), "bf16": (7, 127), "tf32": (10, 127)}[self.format]
        last = 2.0**-fraction
        return last / 2, last * 2.0 ** (1 - exponent), (2 - last) * 2.0**exponent

    @property
    def name(self) -> str:
        if self.on_tensor_cores:
            return f"mma.m{self.rows}n{self.columns}k{self.depth}.{self.format}"
        if self.takes_bytes:
            return f"dp4a.{self.format}"
        return f"{'fma' if self.accumulator.is_float else 'mad'}.{self.accumulator}"


# On tensor cores, online softmax takes the keys in blocks whose scores fit in registers.
KEY_BLOCK = 64
_SETTINGS = ("off", "half", "tf32")
# The fastest first.
MATRIX_INSTRUCTIONS = (
    MatrixInstruction("f16", F16, F32, 16, 8, 16, 80, "half"),
    MatrixInstruction("f16", F16, F32, 16, 8, 8, 75, "half"),
    MatrixInstruction("bf16", BF16, F32, 16, 8, 16, 80, "half"),
    MatrixInstruction("tf32", F32, F32, 16, 8, 8, 80, "tf32"),
)
BY_NAME = {instruction.name: instruction for instruction in MATRIX_INSTRUCTIONS}
# These are exact, so they need no capsule and no licence. Again the fastest first.
BYTE_INSTRUCTIONS = tuple(
    MatrixInstruction(format, left, I32, *shape)
    for shape in ((16, 8, 32, 80), (8, 8, 16, 75), (1, 1, 4, 75))
    for format, (left, _) in BYTE_FORMATS.items()
)


def byte_instruction(format: str, tensor_cores: bool, capability: int) -> MatrixInstruction:
    """For one of the `BYTE_FORMATS`."""
    return next(
        instruction
        for instruction in BYTE_INSTRUCTIONS
        if instruction.format == format and instruction.on_tensor_cores == tensor_cores
        if instruction.capability <= capability
    )


def scalar_instruction(element: DType) -> MatrixInstruction:
    """The multiply-add that serves where no tensor core does."""
    wide = F32 if element in NARROW else element
    return MatrixInstruction(wide.name, wide, wide)


def matrix_instruction(operand: DType, tensor_cores: str, capability: int) -> MatrixInstruction:
    """For operands of one type, the value of `tensor-cores`, and a capability like 80."""
    allowed = _SETTINGS[: _SETTINGS.index(tensor_cores) + 1]
    fitting = (
        instruction
        for instruction in MATRIX_INSTRUCTIONS
        if instruction.operand is operand and instruction.setting in allowed
        if instruction.capability <= capability
    )
    return next(fitting, scalar_instruction(operand))
