"""How a host passes a WGSL kernel its arguments. `launch.json` tells other hosts the same.

Group 0 has one uniform of 32-bit numbers: a zero, the count of workgroups, the launch's sizes as
two each, and the first word of each tensor that shares its binding. Group 1 has the `Binding`s.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from tensmith_dialect.errors import CompileError

VERSION = 1
MOST_BINDINGS = 8  # WebGPU's default limit on the storage buffers of a stage
MOST_NUMBERS = 1024
LARGEST_INDEX = 2**31 - 1


@dataclass(frozen=True)
class Binding:
    """A storage buffer. It has one of the kernel's tensors, or several that the host copies into
    one buffer (and back, if it `writes`), or else the kernel's tables."""

    arguments: tuple[int, ...]
    writes: bool = False
    table: bytes = b""


def as_data(bindings: Sequence[Binding]) -> list[dict[str, Any]]:
    return [asdict(x) | {"table": base64.b64encode(x.table).decode()} for x in bindings]


def encoded(bindings: Sequence[Binding]) -> bytes:
    """What `Executable.objects` holds for a kernel."""
    return json.dumps({"version": VERSION, "bindings": as_data(bindings)}).encode()


def decoded(text: bytes) -> tuple[Binding, ...]:
    try:
        if (data := json.loads(text))["version"] != VERSION:
            raise CompileError(f"its WGSL has version {data['version']}, and not {VERSION}")
        return tuple(
            Binding(tuple(x["arguments"]), x["writes"], base64.b64decode(x["table"]))
            for x in data["bindings"]
        )
    except (KeyError, TypeError, ValueError) as error:
        raise CompileError(f"a kernel's bindings are malformed: {error!r}") from None
