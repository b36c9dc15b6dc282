"""This machine's peak rates, measured with four small loops, and the roofline that they give."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tensmith.cache.folder import Folder
from tensmith.cache.keys import digest
from tensmith.driver import compile_module
from tensmith.loop.builder import Buffer, LoopBuilder, Var, lane
from tensmith.options import Options
from tensmith.targets import Cpu, host_cpu
from tensmith_dialect import sizes
from tensmith_dialect.attributes import Symbol
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Block, Function, Module, Port, Value, default_outputs
from tensmith_dialect.ops.loop import TASK
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import C128, F32, F64, I32, BufferType, DType, TensorType
from tensmith_runtime.arrays import aligned_copy
from tensmith_runtime.program import make_program

_N = sizes.symbol("N")
_TASK_ELEMENTS = 16384
_FOOTPRINTS = tuple(2**power for power in range(18, 29, 2))
# A sample is short enough to fall between two interruptions, and the best one counts.
_STEPS, _SAMPLES, _SAMPLED_BYTES = 10_000, 200, 2**28


@dataclass(frozen=True)
class Peaks:
    threads: int
    flops: float  # in f32, on one core
    loads: float  # from L1 into vector registers, on one core
    # (bytes, bytes per second): reading or copying so much on all threads, whichever is faster
    bandwidths: tuple[tuple[int, float], ...]

    def bandwidth(self, footprint: int) -> float:
        return float(2 ** np.interp(np.log2(max(footprint, 1)), *np.log2(self.bandwidths).T))

    def arithmetic_seconds(self, operations: float, element: DType = F32) -> float:
        return operations * (2 if element in (F64, C128) else 1) / (self.flops * self.threads)

    def memory_seconds(self, moved: int) -> float:
        return moved / self.bandwidth(moved)


# A loop over (builder, target, input, output, its task's first element).
_Loop = Callable[[LoopBuilder, Cpu, Buffer, Buffer, Size], None]


def _chains(target: Cpu) -> int:
    return target.vectors.registers * 3 // 4


def _keep(b: LoopBuilder, output: Buffer, first: Size, values: list[Var]) -> None:
    """LLVM drops what is not stored."""
    for at, value in enumerate(values):
        b.store(output, first + at * value.lanes + lane, value.bitcast(I32))


def _multiply(b: LoopBuilder, target: Cpu, x: Buffer, output: Buffer, first: Size) -> None:
    lanes = target.vectors.lanes(F32)
    factor, *sums = (b.load(x, n + lane, lanes).bitcast(F32) for n in range(_chains(target) + 1))
    for _ in b.range(_STEPS, carry=sums):
        sums[:] = [b.fma(factor, factor, total) for total in sums]
    _keep(b, output, first, sums)


def _broadcast(b: LoopBuilder, target: Cpu, x: Buffer, output: Buffer, first: Size) -> None:
    seen = [b.constant(0, I32, target.vectors.lanes(I32))] * _chains(target)
    for step in b.range(_STEPS, carry=seen):
        seen[:] = [each ^ b.load(x, step % 256 + at) for at, each in enumerate(seen)]
    _keep(b, output, first, seen)


def _read(b: LoopBuilder, target: Cpu, x: Buffer, output: Buffer, first: Size) -> None:
    lanes = target.vectors.lanes(I32)
    seen = [b.constant(0, I32, lanes)] * 4
    for step in b.range(_TASK_ELEMENTS // (4 * lanes), carry=seen):
        at = first + 4 * lanes * step + lane
        seen[:] = [each ^ b.load(x, at + n * lanes, lanes) for n, each in enumerate(seen)]
    _keep(b, output, first, seen)


def _copy(b: LoopBuilder, target: Cpu, x: Buffer, output: Buffer, first: Size) -> None:
    lanes = 4 * target.vectors.lanes(I32)
    for step in b.range(_TASK_ELEMENTS // lanes):
        at = first + lanes * step + lane
        b.store(output, at, b.load(x, at, lanes))


def _timer(loop: _Loop, threads: int) -> Callable[[int, int], float]:
    """(bytes of input, samples) -> the least time that the loop takes."""
    b, type = LoopBuilder(host_cpu()), TensorType((_N, _TASK_ELEMENTS), I32)
    source, output = (b.argument(BufferType(type.count, I32), name) for name in ("in", "out"))
    (task,) = b.split(TASK, block=_N)
    loop(b, host_cpu(), source, output, task * _TASK_ELEMENTS)
    functions = {"probe": b.finish("probe", _N)}
    entry, x = Builder(functions), Value(type, "x")
    launch = entry.create("loop.launch", [x], {"kernel": Symbol("probe")}, [type])
    entry.create("func.return", launch.results)
    functions["main"] = Function("main", Block([x], entry.ops), (Port("x"),), default_outputs(1))
    program = make_program(compile_module(Module(functions), Options()), threads=threads)

    def least(size: int, samples: int) -> float:
        zeros = np.broadcast_to(np.int32(0), (size // 4 // _TASK_ELEMENTS, _TASK_ELEMENTS))
        inputs = {"x": aligned_copy(zeros, zeros.dtype)}
        return min(program.time_launches(inputs)[0] for _ in range(samples))

    return least


def machine_peaks(threads: int) -> Peaks:
    """Measuring takes about a second, so the cache's folder keeps the result."""
    folder, name = Folder.configured(), f"{digest(host_cpu(), threads)}.peaks"
    if folder.why_off:
        return _measure(threads)
    if (peaks := folder.read(Peaks, name)) is None:
        peaks = _measure(threads)
        with contextlib.suppress(OSError):
            folder.write(name, peaks)
    return peaks


def _measure(threads: int) -> Peaks:
    target, one_task = host_cpu(), 4 * _TASK_ELEMENTS
    issued = _STEPS * _chains(target)
    fmas = issued / _timer(_multiply, 1)(one_task, _SAMPLES)
    # Every core loads at least as often as it multiplies, which the loop's overhead may hide.
    loads = max(issued / _timer(_broadcast, 1)(one_task, _SAMPLES), fmas)
    read, copy = _timer(_read, threads), _timer(_copy, threads)
    bandwidths = []
    for size in _FOOTPRINTS:
        samples = min(max(_SAMPLED_BYTES // size, 3), _SAMPLES)
        bandwidths.append((size, size / min(read(size, samples), copy(size // 2, samples))))
    return Peaks(threads, 2 * target.vectors.lanes(F32) * fmas, loads, tuple(bandwidths))
