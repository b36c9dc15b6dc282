from __future__ import annotations

import json
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import click

from .arrays import gather_inputs, input_flags
from .job import Job, subcommand, timing_flag
from .output import computed_by, print_table
from .roofline import peaks_for, shown, with_roofline

_T = TypeVar("_T")


def _repeat(action: Callable[[], _T], seconds: float) -> Iterator[_T]:
    deadline = time.perf_counter() + seconds
    yield action()
    while time.perf_counter() < deadline:
        yield action()


def _rate(count: int | str | None, seconds: float) -> str:
    """A count that depends on the run is an expression, and has no rate."""
    return f"{count / max(seconds, 1e-9) / 1e9:.1f}" if isinstance(count, int) else ""


@subcommand()
@timing_flag
@input_flags
@click.option(
    "--seconds",
    type=click.FloatRange(0),
    default=1.0,
    show_default=True,
    help="How long to measure.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def command(job: Job, files: dict[str, str], seed: int, seconds: float, as_json: bool) -> None:
    """Time a program: the median call, and each launch with its share of the roofline."""
    start = time.perf_counter()
    program = job.compile()
    compiling = time.perf_counter() - start
    inputs = gather_inputs(program.executable.signature, job, files, seed)
    program, _ = job.call(program, inputs)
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
    peaks, launches = peaks_for(job), list[dict[str, Any]]()
    counts = program.count_launches(inputs)
    for launch, times, runs in zip(program.plan["launches"], samples, counts, strict=True):
        each = statistics.median(times) / max(runs, 1)
        launches.append({**with_roofline(launch, bound, peaks), "seconds": each, "runs": runs})
    if as_json:
        figures = {
            "sizes": bound,
            "compile_seconds": compiling,
            "call_seconds": whole,
            "launches": launches,
        }
        click.echo(
            json.dumps({"version": 1, "target": program.executable.target, **figures}, indent=2)
        )
        return
    rows = (
        (
            number,
            launch["kernel"],
            computed_by(launch, program.plan["groups"]),
            launch["runs"],
            f"{1e6 * launch['seconds']:.1f}",
            _rate(launch["operations"], launch["seconds"]),
            _rate(launch["bytes"], launch["seconds"]),
            shown(launch["roofline_seconds"], 100 / max(launch["seconds"], 1e-9)),
            launch["bound_by"] or "",
        )
        for number, launch in enumerate(launches)
        if launch["runs"]
    )
    print_table(
        f"Launches on {program.executable.target}",
        (
            ">launch",
            "kernel",
            "operations",
            ">runs",
            ">µs",
            ">GFLOP/s",
            ">GB/s",
            ">% of roofline",
            "bound by",
        ),
        rows,
    )
    click.echo(f"call: {1e6 * whole:.1f} µs    compile: {1e3 * compiling:.0f} ms")
