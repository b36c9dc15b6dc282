from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import click

from tensmith.backends.artifacts.symbols import check_name
from tensmith.backends.backend import Format
from tensmith.backends.registry import backend_for, backend_named
from tensmith.cache.tuning import with_tuning
from tensmith.driver import blueprint_for, lower_again, lower_module
from tensmith.mlir.export import export
from tensmith.passes.discardable import CAPSULE, is_external
from tensmith.targets import TARGETS, Target, host_cpu
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Module
from tensmith_dialect.ops.flow import IF, REPEAT, WHILE, names_bound_by
from tensmith_runtime import Executable
from tensmith_runtime.devices import backend_names

from .job import Job, subcommand, timing_flag
from .output import print_table, write_file

_FORMATS = {kind: x for name in backend_names() for kind, x in backend_named(name).formats.items()}


@subcommand()
@timing_flag
@click.option(
    "--format",
    "kind",
    type=click.Choice([*_FORMATS, "mlir"]),
    help="By default the target's own: asm, ptx, hip, metal or wgsl.",
)
@click.option(
    "--cubin", is_flag=True, help="Also assemble with ptxas, and report registers and spills."
)
@click.option(
    "-o", "--output", metavar="DIR", help="Without it, only the code is printed, to stdout."
)
@click.option(
    "--name", default="program", show_default=True, help="Names a CPU's files and C symbols."
)
@click.option(
    "--new-host",
    is_flag=True,
    help="Allow version 3 of launch.json, in which a graph.for runs faster.",
)
def command(
    job: Job, kind: str | None, cubin: bool, output: str | None, name: str, new_host: bool
) -> None:
    """Write the generated code. For a GPU: its kernels, launch.json and the packed constants. As c:
    portable source, a header and the weights. As obj: an object file with the constants, and a C
    header. As mlir: the graph in upstream dialects."""
    check_name(name)
    if kind in _FORMATS and not (job.target or job.device or job.is_saved):
        job = job.for_target(_FORMATS[kind].target)
    target, output = job.options.target, None if output == "-" else output
    if kind == "mlir" and not cubin:
        _write(export(job.module, job.options).text, output, f"{name}.mlir")
        return

    def lower() -> tuple[Module, Executable]:
        return lower_again(job.module, with_tuning(job.options), job.executable, job.timing)

    format = _format_of(target, kind, cubin)
    if format.files and output is not None:
        executable = job.executable
        if format.needs_new_host(executable) and not (new_host or job.is_saved):
            executable = _for_earlier_hosts(job) or executable
        for path in format.files(executable, lower, target, Path(output), name):
            click.echo(path)
        if format.report:
            headings, *rows = format.report(Path(output))
            print_table("Kernels", headings, rows)
        return
    if format.text is None:
        what = "cubin" if cubin else kind
        raise click.UsageError(f"{what} is written as several files, so add -o DIR")
    lowered = lower_module(job.module, with_tuning(job.options), job.timing)
    if keys := {op[CAPSULE] for op in lowered.entry.ops if is_external(op)}:
        click.echo(f"note: the code leaves out what these run: {', '.join(sorted(keys))}", err=True)
    _write(format.text(lowered, target), output, name + format.suffix)


def _for_earlier_hosts(job: Job) -> Executable | None:
    """The program with loops that only repeat launches, unless it has to decide as it runs."""
    ops = (op for function in job.module.functions.values() for op in function.ops)
    if any(names_bound_by(op) or op.name in (IF, WHILE, REPEAT) for op in ops):
        return None
    options = replace(job.options, counts_in_tensors=True)
    return blueprint_for(job.module, options, job.timing).filled(options.constants, job.timing)


def _format_of(target: Target, kind: str | None, cubin: bool) -> Format:
    def offered_by(target: Target) -> Format | None:
        formats = backend_for(target).formats
        format = formats.get(kind or next(iter(formats)))
        return format.assembled if format and cubin else format

    if format := offered_by(target):
        return format
    if (other := next((x.name for x in TARGETS.values() if offered_by(x)), None)) is None:
        raise CompileError(f"--cubin assembles PTX, so it does not go with --format {kind}")
    flag, own = "--cubin" if cubin else f"--format {kind}", backend_for(target).formats
    described = f"this machine's CPU, {target.name}" if target == host_cpu() else target.name
    raise CompileError(
        f"{flag} needs another target, such as --target {other}: the code is for {described}, "
        f"whose formats are {', '.join(sorted(own))}"
    )


def _write(code: str | bytes, folder: str | None, name: str) -> None:
    if folder is None:
        write_file("-", code)
    else:
        path = Path(folder, name)
        write_file(path, code)
        click.echo(path)
