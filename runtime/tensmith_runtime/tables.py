"""Describes an Executable to the native runtime."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from ctypes import c_int64, c_void_p
from typing import Any

from tensmith_dialect import sizes
from tensmith_dialect.details import WORDS, WORKERS, spelled_with
from tensmith_dialect.errors import ResourceError, printable
from tensmith_dialect.signature import observed_name
from tensmith_dialect.sizes import Call, Size

from . import instructions as host
from . import structures as native
from .executable import Buffer, Executable

THREADS_REGISTER = 0  # it is made first
_SCRATCH = Buffer("heap", -1)


class _Registers:
    """Turns sizes into steps over registers. Equal parts are computed once: before the call if
    the inputs give them, and else by instructions, where they are needed."""

    def __init__(self, definitions: Mapping[str, Size], later: Iterable[str], threads: int) -> None:
        self.definitions = definitions
        self.initial: list[int] = []
        self.steps: list[Any] = []
        self.instructions: list[Any] = []
        self.known: dict[object, int] = {WORKERS: self.new(threads)}
        self.known |= {name: self.new() for name in sorted(later)}
        self.varying = set(self.known.values()) - {THREADS_REGISTER}
        self.current: dict[object, int] = {}  # what holds at the next instruction, beside `known`
        self.in_branch = False

    def new(self, value: int = 0) -> int:
        if not -(2**63) <= value < 2**63:
            raise ResourceError("the program's sizes overflow 64 bits")
        self.initial.append(value)
        return len(self.initial) - 1

    def do(self, operation: str, result: int, left: int = 0, right: int = 0) -> Any:
        self.instructions.append(
            native.Step(native.OPERATIONS.index(operation), result, left, right)
        )
        return self.instructions[-1]

    def _remembered(self, key: object, make: Callable[[], int]) -> int:
        if (found := self.known.get(key, self.current.get(key))) is None:
            found = make()
            (self.current if found in self.varying else self.known)[key] = found
        return found

    def step(self, operation: str, left: int, right: int) -> int:
        def make() -> int:
            result = self.new()
            if self.in_branch or not self.varying.isdisjoint((left, right)):
                self.varying.add(self.do(operation, result, left, right).result)
            else:
                self.steps.append(
                    native.Step(native.OPERATIONS.index(operation), result, left, right)
                )
            return result

        return self._remembered((operation, left, right), make)

    def atom(self, atom: str) -> int:
        if isinstance(atom, Call):
            return self.step(atom.function, self(atom.left), self(atom.right))
        if atom in self.definitions:
            return self(self.definitions[atom])
        return self._remembered(atom, self.new)

    def term(self, monomial: Sequence[str], coefficient: int) -> int:
        factors = [*map(self.atom, monomial)]
        factors += [self(coefficient)] if coefficient != 1 or not factors else []
        return functools.reduce(functools.partial(self.step, "mul"), factors)

    def __call__(self, size: Size) -> int:
        def make() -> int:
            if isinstance(size, int):
                return self.new(size)
            terms = (self.term(*term) for term in size.terms)
            return functools.reduce(functools.partial(self.step, "add"), terms)

        return self._remembered(size, make)


class _Assembler:
    """Flattens the host program into jumps. A buffer that moves is found through a register."""

    def __init__(
        self, executable: Executable, addresses: Sequence[int | None], r: _Registers
    ) -> None:
        self.executable, self.addresses, self.r = executable, addresses, r
        self.launches: list[Any] = [native.Launch() for _ in addresses]
        self.faults = len(addresses)
        every, launches = executable.every_instruction, executable.launches
        allocated = (b for b in executable.buffers if b.kind == "heap")
        returned = (Buffer("output", at) for at in executable.signature.open_outputs)
        self.blocks = {buffer: self.block() for buffer in (*allocated, *returned)}
        rotated = (b for each in every if isinstance(each, host.Rotate) for b in each.buffers)
        self.offsets = {b: r.new() for b in dict.fromkeys(rotated) if b.kind == "workspace"}
        for buffer, offset in self.offsets.items():
            r.do("move", offset, r(buffer.offset))
        # Scratch follows the workspace's tensors, or if it is not planned has a block of its own.
        needs = [(at, launch.scratch_bytes) for at, launch in enumerate(launches)]
        self.unplanned = {at for at, need in needs if not executable.is_planned(at, need)}
        planned = (r(need) for at, need in needs if at not in self.unplanned)
        self.scratch = functools.reduce(functools.partial(r.step, "max"), planned, r(0))
        if self.unplanned:
            self.blocks[_SCRATCH] = self.block()

    def block(self) -> int:
        """The register of its address. That of its length follows."""
        return (self.r.new(), self.r.new())[0]

    def buffer(self, b: Buffer) -> tuple[int, int]:
        if b in self.blocks:
            return native.BUFFER_KINDS.index("heap"), self.blocks[b]
        index = self.offsets.get(b) or self.r(b.offset) if b.kind == "workspace" else b.index
        return native.BUFFER_KINDS.index(b.kind), index

    def launch(self, position: int) -> None:
        r, launch = self.r, self.executable.launches[position]
        scratch, each = Buffer("workspace", 0, self.executable.workspace_bytes), self.scratch
        if position in self.unplanned:
            scratch, each = _SCRATCH, r(launch.scratch_bytes)
            r.do("allocate", self.blocks[scratch], r.step("mul", each, THREADS_REGISTER))
        buffers = [*map(self.buffer, launch.buffers)]
        if launch.details is not None:  # the registers outlast the workspace
            buffers[-1] = native.BUFFER_KINDS.index("registers"), details_register(self.executable)
        self.launches[position] = native.Launch(
            self.addresses[position],
            r(launch.tasks),
            r(launch.cycles),
            *native.array(native.Buffer, buffers),
            *native.array(c_int64, [*map(r, launch.sizes)]),
            self.buffer(scratch),
            each,
        )
        r.do("launch", position)

    def jump_if_less(self, left: int, right: int) -> Any:
        """Its target is still to be set."""
        return self.r.do("jump", 0, left, right)

    def jump_unless(self, condition: Buffer) -> Any:
        self.r.do("read_flag", flag := self.r.new(), *self.buffer(condition))
        return self.jump_if_less(flag, self.r(1))

    def land(self, *jumps: Any) -> None:
        """They go to the next instruction, where what one way has computed may be missing."""
        self.r.current.clear()
        for jump in jumps:
            jump.result = len(self.r.instructions)

    def repeat(self, loop: host.Repeat) -> None:
        r, index = self.r, self.r.new() if loop.index is None else self.r.atom(loop.index)
        # The body may give the names in `steps` other values.
        r.do("move", last := r.new(), r(2**63 - 1 if loop.steps is None else loop.steps))
        r.do("move", index, r(0))
        skip = self.jump_if_less(last, r(1))
        self.land()
        start, exits = len(r.instructions), self.assemble(loop.body)
        r.do("add", index, index, r(1))
        self.jump_if_less(index, last).result = start
        self.land(skip, *exits)

    def branch(self, branch: host.Branch) -> None:
        r, skip, was_in_branch = self.r, self.jump_unless(branch.condition), self.r.in_branch
        r.in_branch = True
        self.assemble(branch.then)
        leave = self.jump_if_less(r(0), r(1))
        self.land(skip)
        self.assemble(branch.otherwise)
        r.in_branch = was_in_branch
        self.land(leave)

    def assemble(self, program: Sequence[host.Instruction]) -> list[Any]:
        """Gives the jumps that leave it."""
        r, exits = self.r, []
        for each in program:
            match each:
                case host.Run(position):
                    self.launch(position)
                case host.Repeat():
                    self.repeat(each)
                case host.Branch():
                    self.branch(each)
                case host.Continue(condition):
                    exits.append(self.jump_unless(condition))
                case host.Rotate(buffers):
                    places = (self.buffer(buffer)[1] for buffer in buffers)
                    for a, b in itertools.pairwise(places):
                        for word in range(2 if buffers[0].kind == "heap" else 1):
                            r.do("swap", 0, a + word, b + word)
                case host.Read(name, buffer):
                    r.do("read", r.atom(name), *self.buffer(buffer))
                    r.current.clear()
                case host.Assign(names, values):
                    held = [r.do("move", r.new(), r(value)).result for value in values]
                    for name, value in zip(names, held, strict=True):
                        r.do("move", r.atom(name), value)
                    r.current.clear()
                case host.Allocate(buffer, length):
                    r.do("allocate", self.blocks[buffer], r(length))
                case host.Check(guard):
                    self.faults += 1
                    sides = r(guard.condition.left), r(guard.condition.right)
                    for order in (sides, sides[::-1])[: 1 + (guard.condition.relation == "eq")]:
                        r.do("check", self.faults, *order)
        return exits


def run_time_sizes(executable: Executable, registers: bytes) -> dict[str, int]:
    """The sizes that a run has given, in its registers. They follow the number of threads."""
    values = memoryview(registers).cast("q")[THREADS_REGISTER + 1 :]
    return dict(zip(sorted(executable.run_time_names), values, strict=False))


def details_register(executable: Executable) -> int:
    """The first of those that hold a fault's details. They follow the sizes that a run gives."""
    return THREADS_REGISTER + 1 + len(executable.run_time_names)


def details_in(executable: Executable, registers: bytes) -> list[int]:
    return memoryview(registers).cast("q")[details_register(executable) :][:WORDS].tolist()


def explanations(executable: Executable, table: Any) -> Iterator[str]:
    """What each positive status of a `tsm_program` means, with registers where `tsm_image` says."""
    first, names = details_register(executable), sorted(executable.run_time_names)

    def number(register: int, is_signed: bool = True) -> str:
        return f"{chr(1 if is_signed else 2)}{register};"

    for status, launch in enumerate(executable.launches, 1):
        if launch.details is None:
            yield printable(executable.failure(status).message)
        else:
            details = printable(launch.details)
            yield spelled_with(details, lambda x: number(first + x.at, x.is_signed))
    steps = table.instructions[: table.instruction_count]
    checks = {x.result: x for x in steps[::-1] if native.OPERATIONS[x.operation] == "check"}
    for status, guard in enumerate(executable.checks, len(executable.launches) + 1):
        condition, check = guard.condition, checks[status]
        used = sizes.names_of((condition.left, condition.right))
        registers = enumerate(names, THREADS_REGISTER + 1)
        given = (f", {name} = {number(at)}" for at, name in registers if name in used)
        sides = f"{number(check.left)} and {number(check.right)}"
        yield f"{printable(condition.reason)}: {condition} fails for {sides}{''.join(given)}"


def describe(executable: Executable, addresses: Sequence[int | None], threads: int) -> Any:
    """A `tsm_program`. It keeps its own tables alive, but not the code or the constants."""
    signature = executable.signature
    register = _Registers(signature.derivations, executable.run_time_names, threads)
    register.initial += [0] * WORDS * any(x.details is not None for x in executable.launches)
    inputs = [
        native.Tensor(
            input.type.rank,
            tuple(register.atom(observed_name(position, axis)) for axis in range(input.type.rank)),
            register(input.type.bytes) if signature.donors else -1,
            -1 if input.size is None else register.atom(observed_name(position, None)),
            -1,
        )
        for position, input in enumerate(signature.inputs)
    ]
    checks = [register(check.left - check.right) for check in signature.checks]
    checks += [register(c.right - c.left) for c in signature.checks if c.relation == "eq"]
    code = _Assembler(executable, addresses, register)
    code.assemble(executable.host_program)
    outputs = [
        native.Tensor(
            output.type.rank,
            tuple(map(register, output.type.shape)),
            register(output.type.bytes),
            -1,
            code.blocks.pop(Buffer("output", at), -1),
        )
        for at, output in enumerate(signature.outputs)
    ]
    scratch = register.step("mul", code.scratch, THREADS_REGISTER)
    workspace = register.step("add", register(executable.workspace_bytes), scratch)
    is_straight = len(register.instructions) == len(addresses)
    costs = (launch.cycles for launch in executable.launches)
    cycles = register(sizes.total(costs) if is_straight else 2**63 - 1)
    return native.Program(
        *native.array(c_int64, register.initial),
        *native.array(native.Step, register.steps),
        *native.array(c_int64, checks),
        *native.array(native.Tensor, inputs),
        *native.array(native.Tensor, outputs),
        native.array(c_void_p, [constant.ctypes.data for constant in executable.constants])[1],
        *native.array(native.Launch, code.launches),
        threads,
        workspace,
        cycles,
        *native.array(
            native.Pair, [native.Pair(donor, output) for output, donor in signature.donors.items()]
        ),
        *native.array(native.Step, register.instructions),
        *native.array(c_int64, [*code.blocks.values()]),
        code.faults,
    )
