from __future__ import annotations

import click

from tensmith.frontend.specialize import variables_in
from tensmith.passes.manager import run_steps
from tensmith_dialect.ir import Module
from tensmith_dialect.text.printer import print_module

from .job import Job, passes_flag, subcommand, timing_flag
from .output import print_table, write_file


@subcommand(needs_file=False)
@passes_flag
@click.option("--all-passes", is_flag=True, help="Then run the whole pipeline, down to loop IR.")
@click.option("--list-passes", is_flag=True, help="List the passes and their options.")
@click.option("--print-after-all", is_flag=True, help="Print the IR after each pass, to stderr.")
@click.option("--remarks", is_flag=True, help="Say where rewrites fired or declined, to stderr.")
@timing_flag
@click.option("--generic", is_flag=True, help="Print MLIR's generic form.")
@click.option("--locations", is_flag=True, help="Print where each op came from.")
@click.option("-o", "--output", default="-", metavar="FILE", help="By default, standard output.")
def command(
    job: Job,
    passes: str,
    all_passes: bool,
    list_passes: bool,
    print_after_all: bool,
    remarks: bool,
    generic: bool,
    locations: bool,
    output: str,
) -> None:
    """Print the IR after a pipeline of passes. FILE may be - for standard input."""
    if list_passes:
        rows = (
            (name, " ".join(f"{key}={value}" for key, value in each.defaults.items()), each.summary)
            for name, each in job.passes.items()
        )
        print_table("Passes, in the pipeline's order", ("pass", "options", "what it does"), rows)
        return
    steps = job.steps(passes)
    variant = job.imported(variables_in(steps))
    module = variant.module
    if all_passes:
        from tensmith.pipeline import PIPELINE  # late: printing IR needs none of the back end

        steps += PIPELINE
    if job.dims and all(step.transform.name != "bind" for step in steps):
        click.echo("note: --dim takes effect in the pass 'bind', which is not run", err=True)
    for outcome in run_steps(module, steps, variant.options, job.timing):
        module = outcome.module
        if print_after_all:
            text = print_module(module, generic, locations)
            click.echo(f"// ----- after {outcome.name} -----\n{text}", err=True)
    write_file(output, print_module(module, generic, locations))
    if remarks:
        _print_remarks(module)


def _print_remarks(module: Module) -> None:
    from tensmith.report.plan import remarks_in

    for remark in remarks_in(module):
        outcome_word = "applied" if remark["applied"] else "declined"
        click.echo(
            f"{remark['location']}: remark: {remark['name']} {outcome_word}: {remark['reason']}",
            err=True,
        )
