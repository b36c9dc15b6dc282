"""A kernel decoded into basic blocks of closures, in the order in which they get their turn."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tensmith_dialect.errors import CompileError

from . import flow
from .batch import Batch, Step
from .decoder import Decoder, Frame, Reader
from .instructions import COLLECTIVE, FAMILIES
from .lanes import both, simplified, some
from .memory.layout import Layout
from .parser import Address, Instruction, Kernel, Module, Scope, Variable
from .types import PRED

_JUMPS = ("bra", "ret", "exit")


@dataclass(frozen=True, slots=True)
class BasicBlock:
    """Threads go on to `successors[0]`, or if `condition` is false to `successors[1]`."""

    steps: Sequence[tuple[int, Step]]  # with their lines
    condition: Reader | None
    successors: Sequence[int]


@dataclass(frozen=True)
class Program:
    name: str
    bounds: Mapping[str, tuple[int, ...]]
    frame: Frame
    blocks: Sequence[BasicBlock]
    shared: Layout
    local: Layout


def _guarded(step: Step, guard: Reader) -> Step:
    def guarded(batch: Batch) -> None:
        outer = batch.mask
        if some(inner := both(outer, guard(batch))):
            batch.mask = simplified(inner)
            step(batch)
            batch.mask = outer

    return guarded


def _destination(decoder: Decoder, end: int) -> int:
    decoder.flag("uni")
    if decoder.opcode != "bra":
        decoder.operands(0)
        return end
    (label,) = decoder.operands(1)
    scope: Scope | None = decoder.instruction.scope
    while scope is not None:
        if isinstance(label, str) and label in scope.labels:
            return scope.labels[label]
        scope = scope.outer
    raise CompileError(f"there is no label {label}")


def _decode(instruction: Instruction, frame: Frame, end: int) -> Step | tuple[int, Reader | None]:
    """A step, or the destination and the condition of a jump."""
    decoder = Decoder(instruction, frame)
    guard = decoder.source(instruction.guard, PRED) if instruction.guard else None
    decoded: Step | tuple[int, Reader | None]
    if decoder.opcode in _JUMPS:
        decoded = _destination(decoder, end), guard
    elif decoder.opcode in FAMILIES:
        step = FAMILIES[decoder.opcode](decoder)
        decoded = step if guard is None else _guarded(step, guard)
    else:
        raise decoder.unknown()
    if decoder.modifiers:
        raise decoder.unknown(f"it does not model .{decoder.modifiers[0]} here")
    return decoded


def _basic_blocks(module: Module, kernel: Kernel, frame: Frame) -> dict[int, BasicBlock]:
    """By the number of their first instruction. The last is empty, and threads exit there."""
    steps, jumps, end = {}, {}, len(kernel.instructions)
    for at, instruction in enumerate(kernel.instructions):
        try:
            decoded = _decode(instruction, frame, end)
        except CompileError as error:
            message = f"{error.message} (kernel {kernel.name})"
            raise CompileError(message, module.location(instruction.line)) from None
        if isinstance(decoded, tuple):
            jumps[at + 1] = decoded
        else:
            steps[at] = instruction.line, decoded
    blocks = {end: BasicBlock((), None, ())}
    leaders = {0, end, *jumps, *(destination for destination, _ in jumps.values())}
    leaders |= {at for at in steps if kernel.instructions[at].opcode in COLLECTIVE}
    for start, stop in itertools.pairwise(sorted(leaders)):
        destination, condition = jumps.get(stop, (stop, None))
        successors = (destination, stop) if condition else (destination,)
        body = [steps[at] for at in range(start, stop) if at in steps]
        blocks[start] = BasicBlock(body, condition, successors)
    return blocks


def _in_order(blocks: Mapping[int, BasicBlock]) -> list[BasicBlock]:
    rank = flow.ranks({start: block.successors for start, block in blocks.items()}, entry=0)
    ranked: dict[flow.Rank, tuple[BasicBlock, list[flow.Rank]]] = {}
    for start, own in rank.items():
        following = [rank[successor] for successor in blocks[start].successors]
        for header in (r for r in following if r <= own):
            ranked[flow.latch(header)] = BasicBlock((), None, ()), [header]
        ranked[own] = blocks[start], [flow.latch(r) if r <= own else r for r in following]
    position = {r: at for at, r in enumerate(sorted(ranked))}
    return [
        BasicBlock(block.steps, block.condition, [position[r] for r in following])
        for block, following in map(ranked.__getitem__, position)
    ]


def _variables(module: Module, kernel: Kernel, space: str) -> list[Variable]:
    """The kernel's own, and those of the module that it names."""
    outer = [variable for variable in module.variables if variable.space == space]
    if outer:
        operands = (o for instruction in kernel.instructions for o in instruction.operands)
        named = {o.base if isinstance(o, Address) else o for o in operands}
        outer = [variable for variable in outer if variable.name in named]
    return outer + [variable for variable in kernel.variables if variable.space == space]


def decode(module: Module, kernel: Kernel, addresses: Mapping[str, int]) -> Program:
    """`addresses` are those of the variables in global memory."""
    shared, local = (Layout(s, _variables(module, kernel, s)) for s in ("shared", "local"))
    frame = Frame({**addresses, **shared.addresses, **local.addresses}, kernel.parameters)
    blocks = _in_order(_basic_blocks(module, kernel, frame))
    return Program(kernel.name, kernel.bounds, frame, blocks, shared, local)
