"""Runs a launch, many blocks at a time, with one mask of threads for each basic block."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensmith_dialect.types import Array

from .batch import Batch
from .counters import Counters, LaunchRecord
from .faults import KernelFault, Violation
from .lanes import Lanes, Mask, both, simplified, some
from .memory.copies import Copies
from .memory.heap import Heap
from .memory.layout import Layout
from .memory.local import LocalMemory
from .memory.shared import SharedMemory
from .parser import Module
from .program import BasicBlock, Program
from .types import WARP, Triple, unsigned

# With this many threads NumPy's cost per call no longer matters, and operands still fit in L2.
_BATCH_THREADS = 1 << 14
_BATCH_BYTES = 1 << 22  # of shared and local memory


@dataclass(frozen=True)
class Launch:
    grid: Triple
    block: Triple
    arguments: Sequence[int]
    dynamic_shared_bytes: int
    sample: Sequence[int] | None = None  # the numbers of the blocks that run, if not all do
    budget: float = math.inf  # blocks that run together stop after so many instructions


def _coordinates(number: int | Array, extents: Triple) -> tuple[int | Array, ...]:
    x, y, _ = extents
    return number % x, number // x % y, number // (x * y)


def _special(name: str, launch: Launch, blocks: Array, threads: Array) -> Array | int:
    name, _, axis = name.partition(".")
    at, lane = "xyz".find(axis), threads % WARP
    match name:
        case "%tid":
            return _coordinates(threads, launch.block)[at] if launch.block[at] > 1 else 0
        case "%ctaid":
            return _coordinates(blocks, launch.grid)[at] if launch.grid[at] > 1 else 0
        case "%ntid":
            return launch.block[at]
        case "%nctaid":
            return launch.grid[at]
        case "%laneid":
            return lane
        case "%warpid":
            return threads // WARP
        case "%dynamic_smem_size":
            return launch.dynamic_shared_bytes
    own = 1 << lane
    masks: dict[str, Array] = {
        "eq": own,
        "lt": own - 1,
        "le": 2 * own - 1,
        "gt": -2 * own,
        "ge": -own,
    }
    return masks[name.removeprefix("%lanemask_")]


def _registers(program: Program, launch: Launch, blocks: Array, threads: Array) -> list[Array]:
    registers = list(program.frame.initial)
    for name, slot in program.frame.specials.items():
        registers[slot] = np.atleast_2d(_special(name, launch, blocks, threads)).astype(np.uint32)
    for (position, offset, size), slot in program.frame.arguments.items():
        value = (launch.arguments[position] >> 8 * offset) % (1 << 8 * size)
        registers[slot] = np.array([[value]], unsigned(8 * size))
    return registers


def _run(blocks: Sequence[BasicBlock], batch: Batch, budget: float) -> bool:
    """Whether the threads came to their end."""
    waiting: dict[int, Mask] = {0: batch.present}
    # Threads at a collective instruction that others have not reached. It begins its basic block,
    # and is tried again when more arrive. If none ever do, the fault stands.
    stalled: dict[int, tuple[Mask, Violation]] = {}
    lanes = batch.lanes

    def send(position: int, mask: Mask) -> None:
        earlier = stalled.pop(position)[0] if position in stalled else waiting.get(position)
        waiting[position] = mask if earlier is None or mask is None else simplified(earlier | mask)

    while waiting:
        position = min(waiting)
        block, mask = blocks[position], waiting.pop(position)
        if (budget := budget - len(block.steps) - 1) < 0:
            return False
        batch.mask = mask
        try:
            for line, step in block.steps:
                lanes.line = line
                step(batch)
        except Violation as fault:
            if fault.kind != "divergence":
                raise
            stalled[position] = mask, fault
            continue
        if block.condition is None:
            for successor in block.successors:
                send(successor, mask)
            continue
        condition = block.condition(batch)
        if not some(taken := both(mask, condition)):
            send(block.successors[1], mask)
        elif not some(others := both(mask, ~condition)):
            send(block.successors[0], mask)
        else:
            send(block.successors[0], taken)
            send(block.successors[1], others)
    for position, (_, unmet) in stalled.items():
        lanes.line = blocks[position].steps[0][0]
        raise unmet
    return True


def run(module: Module, program: Program, launch: Launch, heap: Heap) -> LaunchRecord:
    numbers = range(math.prod(launch.grid)) if launch.sample is None else launch.sample
    size, has_ended = math.prod(launch.block), True
    threads = np.arange(-(-size // WARP) * WARP)[None]
    present = simplified(threads < size)
    layout = Layout("shared", program.shared.variables, launch.dynamic_shared_bytes)
    block_bytes = layout.size + threads.size * program.local.size
    at_once = max(min(_BATCH_THREADS // threads.size, _BATCH_BYTES // block_bytes), 1)
    counters = defaultdict[int, Counters](Counters)
    for first in range(0, len(numbers), at_once):
        blocks = np.array(numbers[first : first + at_once])[:, None]
        lanes = Lanes(blocks.size, threads.size, counters)
        registers = _registers(program, launch, blocks, threads)
        shared = SharedMemory(lanes, layout, program.frame.narrowest_shared_access)
        local = LocalMemory(lanes, program.local)
        batch = Batch(lanes, registers, present, present, heap, shared, local, Copies(shared))
        try:
            with np.errstate(all="ignore"):
                has_ended &= _run(program.blocks, batch, launch.budget)
        except Violation as cause:
            x, y, z = map(int, _coordinates(numbers[first + cause.block], launch.grid))
            i, j, k = map(int, _coordinates(cause.thread, launch.block))
            location = module.location(lanes.line)
            raise KernelFault(cause, program.name, location, (x, y, z), (i, j, k)) from None
    by_line = dict(sorted(counters.items()))
    return LaunchRecord(program.name, launch.grid, launch.block, by_line, not has_ended)
