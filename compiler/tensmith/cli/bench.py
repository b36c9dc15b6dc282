from __future__ import annotations

import json
import time

import click

from .arrays import gather_inputs, input_flags
from .job import Job, subcommand, timing_flag
from .measure import caveat_on, measure, seconds_flag
from .output import computed_by, print_table
from .roofline import peaks_for, shown


def _rate(count: int | str | None, seconds: float) -> str:
    """A count that depends on the run is an expression, and has no rate."""
    return f"{count / max(seconds, 1e-9) / 1e9:.1f}" if isinstance(count, int) else ""


@subcommand()
@timing_flag
@input_flags
@seconds_flag
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
def command(job: Job, files: dict[str, str], seed: int, seconds: float, as_json: bool) -> None:
    """Time a program: the median call, and each launch with its share of the roofline."""
    start = time.perf_counter()
    program = job.compile()
    compiling = time.perf_counter() - start
    inputs = gather_inputs(program.executable.signature, job, files, seed)
    program, _ = job.call(program, inputs)
    bound, whole, launches = measure(program, inputs, seconds, peaks_for(job))
    if caveat := caveat_on(program):
        click.echo(f"note: {caveat}", err=True)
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
