from __future__ import annotations

from pathlib import Path

import click

from tensmith.backends.artifacts.folder import publish
from tensmith.backends.codegen import generate, llvm_ir
from tensmith.backends.cuda.bundle import resources_in, write_bundle
from tensmith.backends.image import check_name, header, object_file
from tensmith.cache.tuning import with_tuning
from tensmith.driver import lower_module
from tensmith.mlir.export import export
from tensmith.passes.discardable import CAPSULE, is_external
from tensmith_dialect.errors import CompileError

from .job import Job, subcommand, timing_flag
from .output import print_table, write_file

_SUFFIXES = {"ptx": ".ptx", "llvm": ".ll", "asm": ".s", "obj": ".o", "mlir": ".mlir"}


@subcommand()
@timing_flag
@click.option(
    "--format",
    "kind",
    type=click.Choice(list(_SUFFIXES)),
    help="By default, ptx for a GPU and asm for a CPU.",
)
@click.option(
    "--cubin", is_flag=True, help="Also assemble with ptxas, and report registers and spills."
)
@click.option(
    "-o", "--output", metavar="DIR", help="Without it, the code alone goes to standard output."
)
@click.option(
    "--name", default="program", show_default=True, help="For a CPU's files and the header's names."
)
def command(job: Job, kind: str | None, cubin: bool, output: str | None, name: str) -> None:
    """Write the generated code. For a GPU: the PTX, launch.json and the packed constants. As obj:
    an object file with the constants, and a C header. As mlir: the graph in upstream dialects."""
    check_name(name)
    target, output = job.options.target, None if output == "-" else output
    is_gpu = target.device == "cuda"
    kind = "ptx" if is_gpu and kind in (None, "asm") else kind or "asm"
    if kind == ("obj" if is_gpu else "ptx") or (cubin and kind != "ptx"):
        fix = (
            "--cubin gives a GPU's machine code, beside the PTX"
            if is_gpu
            else "PTX needs --target sm_80 or the like"
        )
        raise CompileError(f"{target.name} has no such output: {fix}")
    if output is None and (cubin or kind == "obj"):
        raise click.UsageError("machine code needs a folder: add -o DIR")
    if kind == "ptx" and output is not None:
        for path in write_bundle(job.executable, Path(output), cubin):
            click.echo(path)
        if cubin:
            rows = (
                (name, used.registers, used.spill_store_bytes, used.stack_bytes, used.shared_bytes)
                for name, used in resources_in(Path(output)).items()
            )
            print_table(
                "Kernels",
                ("kernel", ">registers", ">spilled bytes", ">stack bytes", ">shared bytes"),
                rows,
            )
        return
    if kind == "mlir":
        _write(export(job.module, job.options).text, output, name + _SUFFIXES[kind])
        return
    lowered = lower_module(job.module, with_tuning(job.options), job.timing)
    if kind == "obj":
        files = {
            f"{name}.o": [memoryview(object_file(lowered, job.executable, target, name))],
            f"{name}.h": [memoryview(header(job.executable, name).encode())],
        }
        for path in publish(files, Path(str(output))):
            click.echo(path)
        return
    if keys := {op[CAPSULE] for op in lowered.entry.ops if is_external(op)}:
        click.echo(f"note: the code leaves out what these run: {', '.join(sorted(keys))}", err=True)
    ir = llvm_ir(lowered, target)
    code = ir if kind == "llvm" else generate(ir, target, assembly=True)
    _write(code, output, name + _SUFFIXES[kind])


def _write(code: str | bytes, folder: str | None, name: str) -> None:
    if folder is None:
        write_file("-", code)
    else:
        path = Path(folder, name)
        write_file(path, code)
        click.echo(path)
