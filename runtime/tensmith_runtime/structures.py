"""The structures and constants of `tensmith.h`, for ctypes."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, c_int64, c_void_p
from typing import Any

from tensmith_dialect.limits import MAX_RANK

OVERFLOW = -2
OPERATIONS = (
    *("add", "mul", "floordiv", "min", "max"),
    *("move", "swap", "launch", "jump", "read", "read_flag", "check", "allocate"),
)
BUFFER_KINDS = ("input", "output", "constant", "workspace", "status", "heap", "registers")


def _structure(name: str, **fields: Any) -> Any:
    return type(name, (ctypes.Structure,), {"_fields_": list(fields.items())})


def _counted(name: str, plural: str, item: Any) -> dict[str, Any]:
    return {f"{name}_count": c_int64, plural: POINTER(item)}


Step = _structure("tsm_step", operation=c_int64, result=c_int64, left=c_int64, right=c_int64)
Tensor = _structure(
    "tsm_tensor",
    rank=c_int64,
    shape=c_int64 * MAX_RANK,
    bytes=c_int64,
    value=c_int64,
    block=c_int64,
)
Buffer = _structure("tsm_buffer", kind=c_int64, index=c_int64)
Launch = _structure(
    "tsm_launch",
    kernel=c_void_p,
    tasks=c_int64,
    cycles=c_int64,
    **_counted("buffer", "buffers", Buffer),
    **_counted("size", "sizes", c_int64),
    scratch=Buffer,
    scratch_bytes=c_int64,
)
Pair = _structure("tsm_pair", first=c_int64, second=c_int64)
Program = _structure(
    "tsm_program",
    **_counted("register", "initial_registers", c_int64),
    **_counted("step", "steps", Step),
    **_counted("check", "checks", c_int64),
    **_counted("input", "inputs", Tensor),
    **_counted("output", "outputs", Tensor),
    constants=POINTER(c_void_p),
    **_counted("launch", "launches", Launch),
    threads=c_int64,
    workspace_bytes=c_int64,
    cycles=c_int64,
    **_counted("donation", "donations", Pair),
    **_counted("instruction", "instructions", Step),
    **_counted("block", "blocks", c_int64),
    fault_count=c_int64,
)


def array(item: Any, values: Sequence[Any]) -> tuple[int, Any]:
    return len(values), (item * len(values))(*values)
