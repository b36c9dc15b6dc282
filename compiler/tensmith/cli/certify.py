from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import click
from rich.console import Console
from rich.progress import track

from tensmith.audit.certify import admitted, certify, named_in, report_of, used_by
from tensmith_dialect.errors import Error, counted

from .job import Job, subcommand
from .output import print_table, write_file


@subcommand(needs_file=False)
@click.option(
    "-o",
    "--output",
    default="certificate.json",
    show_default=True,
    metavar="FILE",
    help="The report.",
)
def command(job: Job, output: str) -> None:
    """Run capsules against the reference on this machine: those that FILE uses, or all that the
    policy admits."""
    options, device, console = job.options, job.runs_on, Console(stderr=True)
    if job.is_saved:
        subjects = named_in(job.executable.plan, options)
    else:
        subjects = admitted(options) if job.file is None else used_by(job.module, options)
    if not subjects:
        cause = "the policy admits" if job.file is None else f"{job.file} uses"
        raise Error(f"there is nothing to certify: {cause} no capsule")
    pending = track(
        subjects.items(),
        "Certifying",
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    entries = (certify(*subject, options, device, job.threads) for subject in pending)
    report = report_of(entries, options, device)
    write_file(output, json.dumps(report, indent=2) + "\n")
    columns = ("capsule", "elements", ">trials", ">worst ulp", ">share of bound", "verdict")
    print_table(
        f"Capsules on {report['target']}", columns, map(_row, report["capsules"]), err=output == "-"
    )
    if failed := [entry["capsule"] for entry in report["capsules"] if not entry["holds"]]:
        raise Error(f"{counted(len(failed), 'capsule')} failed: {', '.join(failed)}; see {output}")
    click.echo(
        f"ok: {counted(len(subjects), 'capsule')} within bounds; the report is {output}",
        err=output == "-",
    )


def _row(entry: Mapping[str, Any]) -> tuple[object, ...]:
    results = entry["elements"].values()

    def worst(key: str) -> str:
        numbers = [result.get(key) for result in results]
        return "inf" if None in numbers else f"{max(numbers, default=0):.3g}"

    failures = (
        f"{name}: {result['failure']}"
        for name, result in entry["elements"].items()
        if not result["holds"]
    )
    verdict = "ok" if entry["holds"] else next(failures, "no probe fits it")
    trials = sum(result["trials"] for result in results)
    return (
        entry["capsule"],
        " ".join(entry["elements"]),
        trials,
        worst("worst_ulps"),
        worst("share_of_bound"),
        verdict,
    )
