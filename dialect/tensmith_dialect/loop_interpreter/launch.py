"""Runs one `loop.launch`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from tensmith_dialect import sizes
from tensmith_dialect.details import filled
from tensmith_dialect.errors import InputError, ResourceError
from tensmith_dialect.ir import Function, Module, Op, Value
from tensmith_dialect.ops.kernel import overwritten
from tensmith_dialect.ops.loop import FAULT, WORKERS, passed_to
from tensmith_dialect.support.ieee import ieee_arithmetic
from tensmith_dialect.types import Array, BufferType, element_in

from .memory import Pointer
from .tasks import Allowance, LoopFault, Reads, Tasks
from .undefined import UNWRITTEN

# Tasks run together until they have this many threads, or bytes of their own memory.
_THREADS, _BYTES = 4096, 2**26


def run_launch(
    module: Module,
    op: Op,
    operands: Sequence[Array],
    bound: Mapping[str, int],
    allowance: Allowance | None = None,
) -> list[Array]:
    """Its results. No bit depends on `$workers`, so any number stands for that."""
    kernel, supplied = module.functions[op["kernel"]], {**bound, WORKERS: 2, FAULT: 1}
    numbers = (sizes.evaluate(size, supplied) for size in passed_to(kernel))
    passed = dict(zip(kernel.attributes.get("loop.sizes", ()), numbers, strict=True))
    try:
        buffers, reads = _buffers(kernel, op, operands, passed), Reads(kernel)
        with np.errstate(all="ignore"), ieee_arithmetic():
            for tasks in _batches(kernel, {**supplied, **passed}):
                Tasks(kernel, tasks, buffers, passed, allowance or Allowance(), reads).run(
                    kernel.body
                )
        match buffers[len(operands) + len(op.results) :]:
            case [status] if status.cells[0]:
                raise InputError(op["fault"], op.location)
            case [status, details] if status.cells[0]:
                raise InputError(filled(op["details"], details.cells.tolist()), op.location)
        pairs = zip(op.results, buffers[len(operands) :], strict=False)
        return [_result(module, result, buffer, bound, reads) for result, buffer in pairs]
    except LoopFault as fault:
        fault.location = fault.location or op.location
        raise
    except MemoryError:
        raise ResourceError(f"@{kernel.name} does not fit in memory", op.location) from None


def _result(
    module: Module, result: Value, buffer: Pointer, bound: Mapping[str, int], reads: Reads
) -> Array:
    marks, type = buffer.marks_at(slice(buffer.count)), result.tensor.stored
    if marks.any() and is_read(result, module):
        place = f"element {(at := np.flatnonzero(marks)[0])} of %{buffer.name}"
        if marks[at] == UNWRITTEN:
            raise LoopFault(f"@{reads.kernel.name} leaves {place} unwritten")
        raise reads.fault(int(marks[at]), f"reaches {place}")
    return buffer.cells[: buffer.count].view(type.element.dtype).reshape(type.concrete_shape(bound))


def _buffers(
    kernel: Function, op: Op, operands: Sequence[Array], passed: Mapping[str, int]
) -> list[Pointer]:
    buffers, into = list[Pointer](), overwritten(op.attributes)
    for at, (port, argument) in enumerate(zip(kernel.inputs, kernel.arguments, strict=True)):
        type = argument.type
        assert isinstance(type, BufferType)
        count, element = sizes.evaluate(type.count, passed), type.element
        if at < len(operands):
            buffer = Pointer.to_array(port.name, operands[at], element, at in into.values())
        elif at - len(operands) in into:
            buffer = buffers[into[at - len(operands)]]
        elif at < len(operands) + len(op.results):
            buffer = Pointer.to_new(port.name, count, element, np.zeros((1, 1), np.int64))
        else:  # the status and the details
            buffer = Pointer.to_array(port.name, np.zeros(count, element.dtype), element, True)
        buffers.append(buffer)
    return buffers


def _batches(kernel: Function, names: Mapping[str, int]) -> list[range]:
    """The last tasks come second: they have the tails, and the allowance may end early."""
    made = (op.result.type for op in kernel.body.walk() if op.name == "loop.alloc")
    counts = ((x.count, element_in(x).bytes) for x in made if isinstance(x, BufferType))
    own = sum(sizes.evaluate(count, names) * size for count, size in counts)
    step = max(min(_THREADS, _BYTES // max(own, 1)) // kernel.attributes.get("loop.threads", 1), 1)
    tasks = range(sizes.evaluate(kernel.attributes["loop.tasks"], names))
    batches = [tasks[at : at + step] for at in tasks[::step]]
    return [*batches[:1], *batches[:0:-1]]


def is_read(result: Value, module: Module) -> bool:
    """A result that nothing reads is memory for its kernel to work in."""
    return any(result in op.operands for f in module.functions.values() for op in f.ops)
