"""The instructions that a kernel's products use, and whether a device has them, and room."""

from __future__ import annotations

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.recipe import require
from tensmith.targets import Gpu
from tensmith.targets.matrix_instructions import (
    BY_NAME,
    MatrixInstruction,
    scalar_instruction,
    why_not_on,
)
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Op

# What a compiler takes beside the sums: fragments, addresses and counters.
_OTHER_REGISTERS = 64
# A block with so many multiply-adds outlasts its launch. Idle multiprocessors are then worth a
# smaller tile, and with twice as many, a second path in the kernel.
LONG_BLOCK = 1 << 18


def instruction_of(op: Op) -> MatrixInstruction:
    """The one that a `kernel.contract` or a `kernel.attend` states, or else the scalar one."""
    element, name = op.result.tensor.element, op["instruction"]
    if name is not None and (name not in BY_NAME or BY_NAME[name].accumulator is not element):
        known = ", ".join(BY_NAME)
        raise CompileError(f"'{name}' is no instruction that sums {element} (for f32: {known})")
    return scalar_instruction(element) if name is None else BY_NAME[name]


def instructions_in(kernel: Kernel) -> list[MatrixInstruction]:
    return [instruction_of(op) for op in kernel.sums if op.name != "kernel.reduce"]


def check_resources(
    target: Gpu, kernel: Kernel, asynchronous: bool, threads: int, sums: int, shared: int
) -> None:
    """`sums` counts the registers that a thread keeps sums in, and `shared` a block's bytes."""
    for instruction in instructions_in(kernel):
        if instruction.on_tensor_cores and (cause := why_not_on(target, instruction)):
            raise CompileError(cause)
    require(target.copies_asynchronously or not asynchronous, "asynchronous copies need sm_80")
    require(threads <= target.most_threads, f"{target.name} has {target.most_threads} threads")
    room = min(target.block_registers // threads, target.thread_registers)
    room -= _OTHER_REGISTERS // (1 + (sums < 32))
    require(sums <= room, f"a thread has {room} registers for sums, and these tiles need {sums}")
    limit = target.shared_bytes
    require(
        shared <= limit, f"it needs {shared} bytes of shared memory, and {target.name} has {limit}"
    )
