"""Times a program's call and each of its launches, for `bench` and `explore`."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import click

from tensmith.tune.peaks import Peaks
from tensmith_dialect.types import Array
from tensmith_runtime import Program
from tensmith_runtime.gpu.driver import Device

from .roofline import with_roofline

_T = TypeVar("_T")
seconds_flag = click.option(
    "--seconds",
    type=click.FloatRange(0),
    default=1.0,
    show_default=True,
    help="How long to measure.",
)


class Measurement(NamedTuple):
    sizes: Mapping[str, int]
    call_seconds: float
    launches: list[dict[str, Any]]  # the plan's, with their roofline, `runs` and `seconds` of one


def caveat_on(program: Program) -> str | None:
    """Why its times would mislead, if they would."""
    if isinstance(gpu := getattr(program, "driver", None), Device) and gpu.is_software:
        return "this machine's GPU is software, whose time says nothing of a real one's"
    return None


def _repeat(action: Callable[[], _T], seconds: float) -> Iterator[_T]:
    deadline = time.perf_counter() + seconds
    yield action()
    while time.perf_counter() < deadline:
        yield action()


def measure(
    program: Program, inputs: Mapping[str, Array], seconds: float, peaks: Peaks | None
) -> Measurement:
    """Medians. `inputs` are in the order of a call's arguments."""
    arrays = list(inputs.values())
    bound = program.executable.signature.bind(arrays)

    def call(times: int) -> float:
        start = time.perf_counter()
        for _ in range(times):
            program(*arrays)
        return (time.perf_counter() - start) / times

    # Short calls are timed in batches of about 100 microseconds, since the clock costs one too.
    batch = max(int(1e-4 / max(min(_repeat(lambda: call(1), seconds / 10)), 1e-7)), 1)
    whole = statistics.median(_repeat(lambda: call(batch), seconds / 2))
    samples = zip(*_repeat(lambda: program.time_launches(inputs), seconds / 2), strict=True)
    launches, counts = list[dict[str, Any]](), program.count_launches(inputs)
    for launch, times, runs in zip(program.plan["launches"], samples, counts, strict=True):
        each = statistics.median(times) / max(runs, 1)
        launches.append({**with_roofline(launch, bound, peaks), "seconds": each, "runs": runs})
    return Measurement(bound, whole, launches)
