"""A compiled program as one plain value: code, buffers, size guards and launches."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensmith_dialect import sizes
from tensmith_dialect.details import filled
from tensmith_dialect.errors import CompileError, InputError, Location
from tensmith_dialect.signature import Guard, Signature
from tensmith_dialect.sizes import Size
from tensmith_dialect.support.lazy import cached_property
from tensmith_dialect.types import Array, TensorType

from . import instructions as host
from .instructions import Buffer as Buffer
from .instructions import Instruction
from .instructions import Loop as Loop

ALIGNMENT = 64
ENTRY_POINT = "tsm_entry"
# A saved one starts so. As in PNG, a transfer in text mode or over seven bits changes it.
MAGIC = b"\x89TSM\r\n\x1a\n"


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
    details: str | None = None  # a fuller `fault`, with the numbers in its last buffer
    # Whether it asks the runtime when to stop. An earlier runtime, which cannot answer, refuses
    # a saved program with this field.
    polls: bool = False


@dataclass(frozen=True, eq=False)
class Executable:
    """A compiled program as data, which `load` makes callable."""

    device: str  # the name of its back end
    target: str
    architecture: str  # such as "x86_64" or "nvptx64"
    features: tuple[str, ...]  # that the CPU must have
    code: bytes  # for a GPU: PTX, or source that its driver compiles
    signature: Signature
    constants: tuple[Array, ...]
    launches: tuple[Launch, ...]
    workspace_bytes: Size  # without the threads' scratch
    plan: Mapping[str, Any] = field(default_factory=dict)
    loops: tuple[Loop, ...] = ()  # for a host that follows no instructions, as in the first release
    # For a CPU, each kernel's object file. They all call their one function ENTRY_POINT.
    # For WGSL, each kernel's bindings.
    objects: Mapping[str, bytes] = field(default_factory=dict)
    instructions: tuple[Instruction, ...] = ()  # none for one run of each launch, in order

    @property
    def externals(self) -> list[str]:
        """The capsules that other providers run."""
        return sorted({launch.kernel for launch in self.launches if launch.external is not None})

    @cached_property
    def host_program(self) -> tuple[Instruction, ...]:
        """Its instructions, also where it has none because it is a straight line, or is old."""
        return self.instructions or tuple(host.from_ranges(0, len(self.launches), self.loops))

    @cached_property
    def every_instruction(self) -> list[Instruction]:
        return list(host.flattened(self.host_program))

    @property
    def has_loops(self) -> bool:
        return any(isinstance(each, host.Repeat) for each in self.every_instruction)

    @cached_property
    def run_time_names(self) -> frozenset[str]:
        return frozenset(x for each in self.every_instruction for x in host.names_given_by(each))

    def is_planned(self, position: int, *needs: Size) -> bool:
        """Whether to provide for these sizes of a launch before the call. They may not be known
        then, or belong to a branch that is not taken."""
        names = sizes.names_of(needs)
        return not names or (
            position not in self._optional and names.isdisjoint(self.run_time_names)
        )

    @cached_property
    def _optional(self) -> set[int]:
        branches = [each for each in self.every_instruction if isinstance(each, host.Branch)]
        return {x.launch for x in host.flattened(branches) if isinstance(x, host.Run)}

    @property
    def buffers(self) -> list[Buffer]:
        named = [buffer for launch in self.launches for buffer in launch.buffers]
        named += [buffer for each in self.every_instruction for buffer in host.buffers_in(each)]
        return list(dict.fromkeys(named))

    @property
    def temporaries(self) -> list[Buffer]:
        """The tensors in the workspace."""
        return [buffer for buffer in self.buffers if buffer.kind == "workspace"]

    def walk(
        self,
        addresses: dict[Buffer, int],
        count_at: Callable[[int], int],
        bound: dict[str, int] | None = None,
    ) -> Iterator[int]:
        """The position of each launch as its turn comes, where all loops are counted and nothing
        is on the heap. Rotations change `addresses`, and loops the sizes in `bound`."""

        def refuse(address: int, length: int) -> int:
            raise CompileError("this program decides as it runs: follow it with a Walk")

        def read(address: int, length: int) -> int:
            return count_at(address) if length == 8 else refuse(address, length)

        walk = host.Walk({} if bound is None else bound, addresses, read, refuse, {})
        return walk.launches(self.host_program)

    @cached_property
    def checks(self) -> list[Guard]:
        """Those that are made as the call goes. Their numbers follow the launches'."""
        return [each.guard for each in self.every_instruction if isinstance(each, host.Check)]

    def failure(self, status: int, words: Sequence[int] = ()) -> InputError:
        """The error that a status other than 0 stands for. `words` are the launch's details."""
        if status > len(self.launches):
            guard = self.checks[status - len(self.launches) - 1]
            return InputError(guard.condition.reason, guard.location)
        launch = self.launches[status - 1]
        if launch.details is not None and words:
            return InputError(filled(launch.details, words), launch.location)
        return InputError(launch.fault or f"{launch.kernel} failed", launch.location)
