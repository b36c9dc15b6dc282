"""Where a GPU block's shared buffers lie, and whether the block fits its target."""

from __future__ import annotations

from tensmith.targets import Gpu
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Function, Op
from tensmith_dialect.limits import MAX_GPU_PARAMETERS
from tensmith_dialect.ops.block import VECTOR_BYTES
from tensmith_dialect.types import BufferType


def allocated_bytes(op: Op) -> int:
    type = op.result.type
    assert isinstance(type, BufferType)
    if not isinstance(type.count, int):
        raise CompileError("a GPU buffer needs a fixed size", op.location)
    return -(-type.count * type.element.bytes // VECTOR_BYTES) * VECTOR_BYTES


def is_shared(op: Op) -> bool:
    return op.name == "loop.alloc" and getattr(op.result.type, "space", "") == "shared"


def shared_layout(kernel: Function) -> tuple[dict[Op, int], int]:
    """The offset of each shared `loop.alloc` if they follow each other, and the bytes of all."""
    offsets, end = {}, 0
    for op in filter(is_shared, kernel.body.walk()):
        offsets[op], end = end, end + allocated_bytes(op)
    return offsets, end


def shared_bytes(kernel: Function) -> int:
    return shared_layout(kernel)[1]


def check_parameters(kernel: Function) -> None:
    count = len(kernel.arguments) + len(kernel.attributes.get("loop.sizes", ()))
    if count > MAX_GPU_PARAMETERS:
        raise CompileError(
            f"a GPU kernel takes at most {MAX_GPU_PARAMETERS} tensors and sizes, not {count}",
            kernel.location,
        )


def block_threads(kernel: Function, target: Gpu) -> int:
    """The threads of a block, which is checked against the target."""
    threads: int | None = kernel.attributes.get("loop.threads")
    if threads is None:
        raise CompileError(
            f"@{kernel.name} was lowered for a CPU: it lacks loop.threads", kernel.location
        )
    most, limit, needed = target.most_threads, target.shared_bytes, shared_bytes(kernel)
    if threads > most or needed > limit:
        raise CompileError(
            f"a block on {target.name} has at most {most} threads and {limit} bytes of "
            f"shared memory, not {threads} and {needed}",
            kernel.location,
        )
    return threads
