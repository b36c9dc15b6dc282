"""A compiled program as one plain value: code, buffers, size guards and launches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from tensmith_dialect.errors import InputError, Location
from tensmith_dialect.signature import Signature
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import Array, TensorType

ALIGNMENT = 64
ENTRY_POINT = "tsm_entry"
# A saved one starts so. As in PNG, a transfer in text mode or over seven bits changes it.
MAGIC = b"\x89TSM\r\n\x1a\n"


@dataclass(frozen=True)
class Buffer:
    """Where a kernel's argument lies. `index` counts inputs, outputs or constants."""

    kind: Literal["input", "output", "constant", "workspace", "status"]
    index: int = 0
    offset: Size = 0  # in bytes, into the workspace
    bytes: Size = 0  # of a tensor in the workspace


@dataclass(frozen=True)
class External:
    """An op that another provider runs: `run(inputs, outputs, attributes)`."""

    run: Callable[[Sequence[Array], Sequence[Array], Mapping[str, Any]], None]
    attributes: Mapping[str, Any]
    operands: tuple[TensorType, ...]
    results: tuple[TensorType, ...]


@dataclass(frozen=True)
class Launch:
    """One run of a kernel, which is passed `buffers` and then `sizes`."""

    kernel: str
    buffers: tuple[Buffer, ...]
    sizes: tuple[Size, ...]
    tasks: Size  # on a GPU, blocks
    threads: int = 1  # in a GPU block
    cycles: Size = 0
    scratch_bytes: Size = 0  # for each CPU thread
    shared_bytes: int = 0  # that a GPU kernel declares
    # What it means when this launch leaves its number, counted from 1, in the status word.
    fault: str | None = None
    location: Location | None = None
    external: External | None = None  # then `kernel` names its capsule


@dataclass(frozen=True)
class Loop:
    """Repeats the launches from `start` to before `stop`, with the next `inner` loops among them.

    After each step the tensors of a rotation trade places: each takes the memory that the next one
    had, and the last that of the first. They stay so for the rest of the call.
    """

    count: Buffer  # an i64, which is read before the first step
    start: int
    stop: int
    inner: int = 0
    rotations: tuple[tuple[Buffer, ...], ...] = ()


@dataclass(frozen=True, eq=False)
class Executable:
    """A compiled program as data, which `load` makes callable."""

    device: str  # the name of its back end
    target: str
    architecture: str  # "x86_64", "aarch64" or "nvptx64"
    features: tuple[str, ...]  # that the CPU must have
    code: bytes  # for a GPU, PTX
    signature: Signature
    constants: tuple[Array, ...]
    launches: tuple[Launch, ...]
    workspace_bytes: Size  # without the threads' scratch
    plan: Mapping[str, Any] = field(default_factory=dict)
    loops: tuple[Loop, ...] = ()  # in the order in which they begin
    # For a CPU, each kernel's object file. They all call their one function ENTRY_POINT.
    objects: Mapping[str, bytes] = field(default_factory=dict)

    @property
    def externals(self) -> list[str]:
        """The capsules that other providers run."""
        return sorted({launch.kernel for launch in self.launches if launch.external is not None})

    @property
    def temporaries(self) -> list[Buffer]:
        """The tensors in the workspace."""
        named = [buffer for launch in self.launches for buffer in launch.buffers]
        for loop in self.loops:
            named += [loop.count, *(buffer for rotation in loop.rotations for buffer in rotation)]
        return [buffer for buffer in dict.fromkeys(named) if buffer.kind == "workspace"]

    def walk(self, addresses: dict[Buffer, int], count_at: Callable[[int], int]) -> Iterator[int]:
        """The position of each launch as its turn comes. Rotations change `addresses`."""
        return _walk(0, len(self.launches), self.loops, addresses, count_at)

    def failure(self, status: int) -> InputError:
        """The error that a status word other than 0 stands for."""
        launch = self.launches[status - 1]
        return InputError(launch.fault or f"{launch.kernel} failed", launch.location)


def _walk(
    at: int,
    stop: int,
    loops: Sequence[Loop],
    addresses: dict[Buffer, int],
    count_at: Callable[[int], int],
) -> Iterator[int]:
    while loops:
        loop, inner = loops[0], loops[1 : 1 + loops[0].inner]
        yield from range(at, loop.start)
        for _ in range(count_at(addresses[loop.count])):
            yield from _walk(loop.start, loop.stop, inner, addresses, count_at)
            for rotation in loop.rotations:
                taken = [addresses[buffer] for buffer in (*rotation[1:], rotation[0])]
                addresses.update(zip(rotation, taken, strict=True))
        at, loops = loop.stop, loops[1 + loop.inner :]
    yield from range(at, stop)
