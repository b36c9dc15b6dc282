from __future__ import annotations

import click

from tensmith.frontend.variants import saving_warning
from tensmith_dialect.errors import counted
from tensmith_runtime.saved import check_savable
from tensmith_runtime.saved.container import pieces_of

from .job import Job, subcommand, timing_flag
from .output import size_text, write_file


@subcommand()
@timing_flag
@click.option("-o", "--output", required=True, metavar="FILE.tsm", help="The saved program.")
def command(job: Job, output: str) -> None:
    """Save a program's code, weights and plan as one file, which runs without the compiler."""
    executable = job.executable
    with job.timing.stage("write"):
        check_savable(executable)
        write_file(output, pieces_of(executable))
    if not job.is_saved and job.opened.inputs and (warning := saving_warning(executable)):
        click.echo(f"warning: {warning}", err=True)
    kernels = counted(len({launch.kernel for launch in executable.launches}), "kernel")
    weights = size_text(sum(array.nbytes for array in executable.constants))
    click.echo(f"{output}: {kernels} for {executable.target}, {weights} of constants", err=True)
