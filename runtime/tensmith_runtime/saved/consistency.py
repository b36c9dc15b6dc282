"""Checks that an Executable from a file is one that the compiler could have written.

A checksum finds damage on the way. This finds what a faulty writer made, before the native runtime
follows an index out of its tables. The machine code itself cannot be checked.
"""

from __future__ import annotations

import dataclasses
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from tensmith_dialect import sizes
from tensmith_dialect.details import WORDS, WORKERS
from tensmith_dialect.errors import CompileError
from tensmith_dialect.limits import MAX_NESTING
from tensmith_dialect.signature import Signature
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I64, DType, TensorType
from tensmith_runtime import instructions as host
from tensmith_runtime.devices import HOST, backend_names
from tensmith_runtime.executable import Buffer, Executable, Loop

_hints_of = cache(typing.get_type_hints)


def _conforms(value: Any, hint: Any) -> bool:
    if isinstance(hint, type) and hint is not Any:
        if type(value) is not hint:
            return False
        if hint is DType or not dataclasses.is_dataclass(hint):
            return not isinstance(value, int) or -(2**63) <= value < 2**63
        for name, wanted in _hints_of(hint).items():
            _need(_conforms(getattr(value, name), wanted), f"{hint.__name__}.{name} is malformed")
        return True
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return any(_conforms(value, part) for part in parts)
    if origin is typing.Literal:
        return type(value) is str and value in parts
    if origin is not None and not isinstance(value, origin):
        return False
    if origin is tuple:
        return all(_conforms(item, parts[0]) for item in value)
    if origin is Mapping:
        return all(_conforms(k, parts[0]) and _conforms(x, parts[1]) for k, x in value.items())
    return True


def _need(holds: object, fault: str) -> None:
    if not holds:
        raise CompileError(fault)


def _check_signature(signature: Signature) -> None:
    for tensor in (*signature.inputs, *signature.outputs):
        tensor.type.check_limits()
        is_negative = any(isinstance(size, int) and size < 0 for size in tensor.type.shape)
        has_blocks = tensor.type.rank or tensor.type.element.block == 1
        _need(has_blocks and not is_negative, f"'{tensor.name}' cannot be a {tensor.type}")
    for at, input in enumerate(signature.inputs):
        _need(input.size is None or input.type == TensorType((), I64), "a size is no tensor<i64>")
        if input.donate is not None:
            is_free = 0 <= input.donate < len(signature.outputs)
            _need(is_free and signature.donors[input.donate] == at, "a donation has no result")


def _check_loops(loops: Sequence[Loop], start: int, stop: int, depth: int) -> None:
    at = 0
    while at < len(loops):
        loop = loops[at]
        is_inside = start <= loop.start <= loop.stop <= stop and 0 <= loop.inner < len(loops) - at
        _need(is_inside and depth <= MAX_NESTING, "its loops do not nest")
        _check_loops(loops[at + 1 : at + 1 + loop.inner], loop.start, loop.stop, depth + 1)
        at, start = at + 1 + loop.inner, loop.stop


def _check_instructions(
    executable: Executable, program: Sequence[host.Instruction], depth: int, in_loop: bool = False
) -> None:
    _need(depth <= MAX_NESTING, "its instructions nest too deeply")
    for each in program:
        match each:
            case host.Repeat(body):
                _check_instructions(executable, body, depth + 1, in_loop=True)
            case host.Branch(_, then, otherwise):
                _check_instructions(executable, (*then, *otherwise), depth + 1)
            case host.Continue():
                _need(in_loop, "it leaves a loop where there is none")
            case host.Rotate(buffers):
                kinds = {buffer.kind for buffer in buffers}
                _need(
                    kinds in ({"workspace"}, {"heap"}),
                    "a loop rotates what is not in the workspace",
                )
            case host.Assign(names, values):
                _need(len(names) == len(values), "a size is assigned no value")
            case host.Allocate(buffer):
                is_open = (
                    buffer.kind == "output" and buffer.index in executable.signature.open_outputs
                )
                _need(buffer.kind == "heap" or is_open, "it allocates what has its memory")


def _sizes_in(executable: Executable) -> Iterator[Size]:
    yield executable.workspace_bytes
    for output in executable.signature.outputs:
        yield from output.type.shape
    for guard in (*executable.signature.guards, *executable.checks):
        yield from (guard.condition.left, guard.condition.right)
    for launch in executable.launches:
        yield from (launch.tasks, launch.cycles, launch.scratch_bytes, *launch.sizes)
    for buffer in executable.buffers:
        yield from (buffer.offset, buffer.bytes)
    for each in executable.every_instruction:
        match each:
            case host.Allocate(_, size) | host.Repeat(_, _, size) if size is not None:
                yield size
            case host.Assign(_, values):
                yield from values


def check_consistent(executable: Executable) -> None:
    """Raises a CompileError that says what does not fit."""
    _conforms(executable, Executable)
    signature, launches = executable.signature, executable.launches
    _need(executable.device in backend_names(), "it is for an unknown device")
    _check_signature(signature)
    _check_loops(executable.loops, 0, len(launches), 0)
    _need(executable.code.isascii(), "its code is not text")
    # Objects run on the host's threads, whichever back end made them.
    is_linked = executable.device == HOST or bool(executable.objects)
    for launch in launches if is_linked else ():
        _need(launch.kernel in executable.objects, f"{launch.kernel} has no code")
    counts = {
        "input": len(signature.inputs),
        "output": len(signature.outputs),
        "constant": len(executable.constants),
    }
    _check_instructions(executable, executable.host_program, 0)
    runs = [each.launch for each in executable.every_instruction if isinstance(each, host.Run)]
    _need(runs == [*range(len(launches))], "its instructions do not run each launch in turn")
    filled = {x.buffer for x in executable.every_instruction if isinstance(x, host.Allocate)}
    for buffer in (*executable.buffers, *(Buffer("output", at) for at in signature.open_outputs)):
        is_there = 0 <= buffer.index < counts.get(buffer.kind, 1)
        if buffer.kind == "heap" or (
            buffer.kind == "output" and buffer.index in signature.open_outputs
        ):
            is_there = buffer in filled and buffer.index >= 0
        _need(is_there, f"it has no {buffer.kind} {buffer.index}")
    for last in (launch.buffers[-1:] for launch in launches if launch.details is not None):
        _need(
            [(x.kind, x.bytes) for x in last] == [("workspace", 8 * WORDS)], "details have no room"
        )
    known = {*signature.derivations, *executable.run_time_names, *[WORKERS] * is_linked}
    _need(
        executable.run_time_names.isdisjoint([*signature.derivations, WORKERS]),
        "it sets a given size",
    )
    unknown = sizes.names_of(_sizes_in(executable)) - known
    _need(not unknown, f"nothing gives the size {min(unknown, default='')}")
