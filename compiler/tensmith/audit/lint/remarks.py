"""Finds idle launches, and has the back end measure the rest (docs/internals/gpu-kernels.md)."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from tensmith.backends.artifacts.lint import Lint, Numbers, Remark
from tensmith.backends.registry import backend_for
from tensmith.targets import Gpu
from tensmith_dialect import sizes
from tensmith_dialect.errors import counted
from tensmith_dialect.text.size_syntax import parse_size
from tensmith_runtime.executable import Executable

from .sizes import completed, launches_at

# What one multiprocessor of an A100 can do in a cycle: 64 FMAs, or 512 of tf32 on its tensor
# cores, and a sector from the L2 cache.
_OPERATIONS, _MATRIX_OPERATIONS, _BYTES = 128, 1024, 32
# Work is worth spreading if that saves more cycles than the further launch that it may take.
_LAUNCH_CYCLES = 8192


def lint(executable: Executable, gpu: Gpu, given: Mapping[str, int] = {}) -> Lint:
    """`given` has some or all of the sizes of a call."""
    if (call := completed(executable, given)) is None:
        report = Lint({**given}, [], [], ["all but spills: give sizes that the guards admit"])
    else:
        report = Lint(call, [name for name in call if name not in given])
    launches = defaultdict[Numbers, list[int]](list)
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
    if (measure := backend_for(gpu).measure) is None:
        report.unchecked.append("access, bank conflicts and spills: they are measured in PTX")
        return report
    # With less than a word for each thread that fills the device, a launch only waits for latency.
    busy = {x: at for x, at in launches.items() if x.bytes >= 4 * gpu.filling_threads}
    measure(report, executable, busy)
    report.remarks.sort(key=lambda remark: remark.launches)
    return report


def _numbers(executable: Executable, position: int, bound: Mapping[str, int]) -> Numbers | None:
    launch = executable.launches[position]
    if launch.external is not None:
        return None
    stated: Mapping[str, Any] = executable.plan["launches"][position]

    def number(key: str) -> int:
        return sizes.evaluate(parse_size(str(stated[key])), bound)

    operations, moved = number("operations"), number("bytes")
    rate = _MATRIX_OPERATIONS if "matrix unit" in stated.get("products", ()) else _OPERATIONS
    return Numbers(
        launch.kernel,
        sizes.evaluate(launch.tasks, bound),
        launch.threads,
        launch.shared_bytes,
        len(launch.buffers),
        tuple(sizes.evaluate(x, bound) for x in launch.sizes),
        moved,
        max(operations // rate, moved // _BYTES),
        None if stated.get("recurrences") is None else number("recurrences"),
    )


def _idleness(launch: Numbers, gpu: Gpu) -> str | None:
    if launch.cycles / launch.blocks - launch.cycles / gpu.multiprocessors <= _LAUNCH_CYCLES:
        return None
    return (
        f"{counted(launch.blocks, 'block')} for {gpu.multiprocessors} multiprocessors, "
        f"each with work for at least {launch.cycles // launch.blocks:,} cycles"
    )


def _seriality(launch: Numbers, gpu: Gpu) -> str | None:
    """A warp steps through its recurrences together, so further blocks would finish no sooner."""
    if launch.recurrences is None or launch.recurrences > launch.blocks * max(gpu.subgroup, 1):
        return None
    return (
        f"the program has only {counted(launch.recurrences, 'recurrence')} to run here, "
        "with a thread for each, and every step waits for the one before"
    )
