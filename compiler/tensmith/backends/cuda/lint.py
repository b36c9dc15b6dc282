"""The lint's checks on PTX: traffic by the simulator's counters, and spills by ptxas."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from tensmith.backends.artifacts.lint import Kind, Lint, Numbers, Remark
from tensmith.passes.discardable import spans
from tensmith_runtime import Executable
from tensmith_runtime.cuda.driver import dynamic_part
from tensmith_runtime.cuda.sim import KernelFault, LaunchRecord, Simulator
from tensmith_runtime.cuda.sim.memory.heap import BLANK
from tensmith_runtime.cuda.sim.scheduler import Launch

from .ptxas import assemble, find_ptxas

_WASTED_SHARE = 0.1
_SECTORS_IN_PASS = 4  # global and shared memory take turns in one cache, 128 bytes at a time
_SAMPLED_BLOCKS, _SAMPLED_INSTRUCTIONS = 3, 20_000


def measure(report: Lint, executable: Executable, busy: Mapping[Numbers, list[int]]) -> None:
    _add_traffic(report, executable.code.decode(), busy)
    _add_spills(report, executable)


def _add_traffic(report: Lint, ptx: str, launches: Mapping[Numbers, list[int]]) -> None:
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
            (BLANK,) * each.buffers + each.sizes,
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
