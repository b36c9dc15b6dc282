"""The lint's four checks. docs/gpu-kernels.md states their rules."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from tensmith.backends.cuda.ptxas import assemble, find_ptxas
from tensmith.passes.discardable import spans
from tensmith.targets import Gpu
from tensmith_dialect import sizes
from tensmith_dialect.errors import counted
from tensmith_dialect.text.size_syntax import parse_size
from tensmith_runtime.cuda.driver import dynamic_part
from tensmith_runtime.cuda.sim import KernelFault, LaunchRecord, Simulator
from tensmith_runtime.cuda.sim.memory.heap import BLANK
from tensmith_runtime.cuda.sim.scheduler import Launch
from tensmith_runtime.executable import Executable

from .sizes import completed, launches_at

Kind = Literal["idle", "uncoalesced", "bank-conflicts", "spills", "serial"]

# What one multiprocessor of an A100 can do in a cycle: 64 FMAs, or 512 of tf32 on its tensor
# cores, and a sector from the L2 cache.
_OPERATIONS, _MATRIX_OPERATIONS, _BYTES = 128, 1024, 32
# Work is worth spreading if that saves more cycles than the further launch that it may take.
_LAUNCH_CYCLES = 8192
_WASTED_SHARE = 0.1
_SECTORS_IN_PASS = 4  # global and shared memory take turns in one cache, 128 bytes at a time
_SAMPLED_BLOCKS, _SAMPLED_INSTRUCTIONS = 3, 20_000


@dataclass(frozen=True)
class Remark:
    kind: Kind
    kernel: str
    launches: list[int]
    message: str


@dataclass(frozen=True)
class Lint:
    sizes: dict[str, int]
    assumed: list[str]  # those of them that were not given
    remarks: list[Remark] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    notes: list[Remark] = field(default_factory=list)  # on the program: no kernel could do better


@dataclass(frozen=True)
class _Numbers:
    """A launch at a call's sizes. A model's layers repeat the same few."""

    kernel: str
    blocks: int
    threads: int
    shared_bytes: int
    arguments: tuple[int, ...]
    bytes: int
    cycles: int  # on one multiprocessor
    recurrences: int | None  # if they are all its work


def lint(executable: Executable, gpu: Gpu, given: Mapping[str, int] = {}) -> Lint:
    """`given` has some or all of the sizes of a call."""
    if (call := completed(executable, given)) is None:
        report = Lint({**given}, [], [], ["all but spills: give sizes that the guards admit"])
    else:
        report = Lint(call, [name for name in call if name not in given])
    launches = defaultdict[_Numbers, list[int]](list)
    for position, bound in () if call is None else launches_at(executable, call):
        if (numbers := _numbers(executable, position, bound)) and numbers.blocks > 0:
            launches[numbers].append(position)
    for numbers, positions in launches.items():
        if not (message := _idleness(numbers, gpu)):
            continue
        if reason := _seriality(numbers, gpu):
            report.notes.append(Remark("serial", numbers.kernel, positions, reason))
        else:
            report.remarks.append(Remark("idle", numbers.kernel, positions, message))
    if executable.device != "cuda":
        report.unchecked.append("access, bank conflicts and spills: they are measured in PTX")
        return report
    # With less than a word for each thread that fills the device, a launch only waits for latency.
    busy = {x: at for x, at in launches.items() if x.bytes >= 4 * gpu.filling_threads}
    _add_traffic(report, executable.code.decode(), busy)
    _add_spills(report, executable)
    report.remarks.sort(key=lambda remark: remark.launches)
    return report


def _numbers(executable: Executable, position: int, bound: Mapping[str, int]) -> _Numbers | None:
    launch = executable.launches[position]
    if launch.external is not None:
        return None
    stated: Mapping[str, Any] = executable.plan["launches"][position]

    def number(key: str) -> int:
        return sizes.evaluate(parse_size(str(stated[key])), bound)

    operations, moved = number("operations"), number("bytes")
    rate = _MATRIX_OPERATIONS if "matrix unit" in stated.get("products", ()) else _OPERATIONS
    return _Numbers(
        launch.kernel,
        sizes.evaluate(launch.tasks, bound),
        launch.threads,
        launch.shared_bytes,
        (BLANK,) * len(launch.buffers) + tuple(sizes.evaluate(x, bound) for x in launch.sizes),
        moved,
        max(operations // rate, moved // _BYTES),
        None if stated.get("recurrences") is None else number("recurrences"),
    )


def _idleness(launch: _Numbers, gpu: Gpu) -> str | None:
    if launch.cycles / launch.blocks - launch.cycles / gpu.multiprocessors <= _LAUNCH_CYCLES:
        return None
    return (
        f"{counted(launch.blocks, 'block')} for {gpu.multiprocessors} multiprocessors, "
        f"each with work for at least {launch.cycles // launch.blocks:,} cycles"
    )


def _seriality(launch: _Numbers, gpu: Gpu) -> str | None:
    """A warp steps through its recurrences together, so further blocks would finish no sooner."""
    if launch.recurrences is None or launch.recurrences > launch.blocks * max(gpu.subgroup, 1):
        return None
    return (
        f"the program has only {counted(launch.recurrences, 'recurrence')} to run here, "
        "with a thread for each, and every step waits for the one before"
    )


def _add_traffic(report: Lint, ptx: str, launches: Mapping[_Numbers, list[int]]) -> None:
    """On blank memory every index is 0. So a gather shows its best case, whatever the data."""
    if not launches:
        return
    simulator, cut_short = Simulator(), []
    module = simulator.load(ptx)
    for each, positions in launches.items():
        steps = range(1, 2 * _SAMPLED_BLOCKS, 2)
        launch = Launch(
            (each.blocks, 1, 1),
            (each.threads, 1, 1),
            each.arguments,
            dynamic_part(each.shared_bytes),
            sorted({step * each.blocks // (2 * _SAMPLED_BLOCKS) for step in steps}),
            _SAMPLED_INSTRUCTIONS,
        )
        try:
            record = simulator.run(module, each.kernel, launch)
        except KernelFault as fault:
            report.unchecked.append(
                f"access and bank conflicts of launch {spans(positions)}, "
                f"which cannot run on zeros: {fault.message}"
            )
            continue
        cut_short += positions * record.is_cut_short
        for kind, message in _wastes(record):
            report.remarks.append(Remark(kind, each.kernel, positions, message))
    if cut_short:
        report.unchecked.append(
            f"access and bank conflicts of launch {spans(sorted(cut_short))} "
            f"after the first {_SAMPLED_INSTRUCTIONS:,} instructions"
        )


def _wastes(record: LaunchRecord) -> Iterator[tuple[Kind, str]]:
    total, lines = record.total, record.by_line
    sectors = total.load_sectors + total.store_sectors
    passes = total.shared_requests + total.bank_conflicts + sectors / _SECTORS_IN_PASS
    if total.excess_sectors > _WASTED_SHARE * sectors:
        line = max(lines, key=lambda line: lines[line].excess_sectors)
        message = (
            f"{total.excess_sectors / sectors:.0%} of its sectors are more than contiguous access "
            f"would take, most in the {'load' if lines[line].load_requests else 'store'}"
        )
        yield "uncoalesced", f"{message} at PTX line {line}"
    if total.bank_conflicts > _WASTED_SHARE * passes:
        line = max(lines, key=lambda line: lines[line].bank_conflicts)
        message = f"{total.bank_conflicts / passes:.0%} of its passes through memory are repeats"
        yield "bank-conflicts", f"{message}, most at PTX line {line}"


def _add_spills(report: Lint, executable: Executable) -> None:
    if find_ptxas() is None:
        report.unchecked.append("spills, which need ptxas: pip install nvidia-cuda-nvcc")
        return
    kernels: Sequence[str] = [launch.kernel for launch in executable.launches]
    for kernel, used in assemble(executable.code.decode(), executable.target).resources.items():
        if used.spill_store_bytes:
            positions = [at for at, name in enumerate(kernels) if name == kernel]
            message = (
                f"{used.spill_store_bytes} bytes for each thread, at {used.registers} registers"
            )
            report.remarks.append(Remark("spills", kernel, positions, message))
