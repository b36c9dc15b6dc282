"""Which instruction multiplies matrices on a GPU. Capsules, recipes and schedules all ask here."""

from __future__ import annotations

from dataclasses import dataclass

from tensmith_dialect.errors import CompileError
from tensmith_dialect.fragments import BYTE_FORMATS, FORMATS, FRAGMENTS, NVIDIA, Fragments
from tensmith_dialect.ir import Op
from tensmith_dialect.types import BF16, F16, F32, I32, NARROW, DType

from .description import Target

# The bits of each format's fraction, and its greatest exponent.
_FLOATS = {"f16": (10, 15), "bf16": (7, 127), "tf32": (10, 127), "f32": (23, 127)}


@dataclass(frozen=True)
class MatrixInstruction:
    """It adds the product of a (rows x depth) and a (depth x columns) tile to accumulators."""

    format: str  # of the operands as it multiplies them
    operand: DType  # as they lie in memory; of two kinds of bytes, the left one
    accumulator: DType
    rows: int = 1
    columns: int = 1
    depth: int = 1
    capability: int = 75  # the lowest of NVIDIA's that has it
    setting: str = "off"  # the strictest value of `tensor-cores` that allows it
    unit: str = NVIDIA  # the kind of matrix unit that a target has, if it has this instruction

    @property
    def fragments(self) -> Fragments:
        return FRAGMENTS[self.unit, self.format, self.depth]

    @property
    def attributes(self) -> dict[str, str | int]:
        """Of its `loop.mma`."""
        return {"format": self.format, "depth": self.depth, "unit": self.unit}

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
        fraction, exponent = _FLOATS[self.format]
        last = 2.0**-fraction
        return last / 2, last * 2.0 ** (1 - exponent), (2 - last) * 2.0**exponent

    @property
    def name(self) -> str:
        if self.on_tensor_cores:
            return f"{self.unit}.m{self.rows}n{self.columns}k{self.depth}.{self.format}"
        if self.takes_bytes:
            return f"{'dp4a' if self.unit else 'dot4'}.{self.format}"
        return f"{'fma' if self.accumulator.is_float else 'mad'}.{self.accumulator}"


# On tensor cores, online softmax takes the keys in blocks whose scores fit in registers.
KEY_BLOCK = 64
TENSOR_CORES = ("off", "half", "tf32")  # the values of that setting, from the strictest
# The fastest first.
MATRIX_INSTRUCTIONS = (
    MatrixInstruction("f16", F16, F32, 16, 8, 16, 80, "half"),
    MatrixInstruction("f16", F16, F32, 16, 8, 8, 75, "half"),
    MatrixInstruction("bf16", BF16, F32, 16, 8, 16, 80, "half"),
    MatrixInstruction("tf32", F32, F32, 16, 8, 8, 80, "tf32"),
    *(
        MatrixInstruction(format, FORMATS[format][0], F32, side, side, side, 0, "half", unit)
        for unit, side in (("wmma11", 16), ("wmma12", 16), ("mfma", 16), ("simdgroup", 8))
        for format in ("f16", "bf16")
    ),
    # It rounds no operand, but gives up the fixed order of f32, as only that setting allows.
    MatrixInstruction("f32", F32, F32, 8, 8, 8, 0, "tf32", "simdgroup"),
)
BY_NAME = {instruction.name: instruction for instruction in MATRIX_INSTRUCTIONS}
# These are exact, so they need no capsule and no licence. Again the fastest first.
BYTE_INSTRUCTIONS = tuple(
    MatrixInstruction(format, left, I32, *shape)
    for shape in ((16, 8, 32, 80), (8, 8, 16, 75))
    for format, (left, _) in BYTE_FORMATS.items()
)


def why_not_on(target: Target, instruction: MatrixInstruction) -> str | None:
    """For an instruction on matrix units."""
    name, threads = instruction.name, instruction.fragments.threads
    if instruction.unit != target.matrix_unit:
        return f"{target.name} has no {name}"
    if instruction.capability > target.capability:
        return f"{name} needs sm_{instruction.capability}"
    if target.subgroup != threads:
        return f"{name} spreads its fragments over {threads} threads, and not {target.subgroup}"
    return None


def instruction_in(mma: Op, target: Target) -> MatrixInstruction:
    """That of a `loop.mma`. A code generator may abort on one that its target lacks."""
    stated = {key: mma[key] for key in ("format", "depth", "unit")}
    instruction = next(
        x for x in (*MATRIX_INSTRUCTIONS, *BYTE_INSTRUCTIONS) if x.attributes == stated
    )
    if cause := why_not_on(target, instruction):
        raise CompileError(cause)
    return instruction


def byte_instruction(format: str, tensor_cores: bool, target: Target) -> MatrixInstruction:
    """For one of the `BYTE_FORMATS`. Without tensor cores it is `loop.dot`."""
    fitting = (x for x in BYTE_INSTRUCTIONS if x.format == format and not why_not_on(target, x))
    unit = NVIDIA if target.matrix_unit == NVIDIA else ""
    dot = MatrixInstruction(format, BYTE_FORMATS[format][0], I32, depth=4, unit=unit)
    return next(fitting, dot) if tensor_cores else dot


def scalar_instruction(element: DType) -> MatrixInstruction:
    """The multiply-add that serves where no tensor core does."""
    wide = F32 if element in NARROW else element
    return MatrixInstruction(wide.name, wide, wide)


def matrix_instruction(
    operand: DType, tensor_cores: str, capability: int, unit: str = NVIDIA
) -> MatrixInstruction:
    """For operands of one type, the value of `tensor-cores`, and a capability like 80. Another
    vendor's GPU has a capability of 0, and names its matrix unit."""
    allowed = TENSOR_CORES[: TENSOR_CORES.index(tensor_cores) + 1]
    fitting = (
        instruction
        for instruction in MATRIX_INSTRUCTIONS
        if instruction.operand is operand and instruction.setting in allowed
        if instruction.unit == unit and instruction.capability <= capability
    )
    return next(fitting, scalar_instruction(operand))
