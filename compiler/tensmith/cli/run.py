from __future__ import annotations

import io
import zipfile

import click
import numpy as np

from tensmith_dialect.errors import InputError, printable
from tensmith_dialect.types import Array

from .arrays import gather_inputs, input_flags
from .job import Job, subcommand, timing_flag
from .output import write_file

_LONGEST_NAME = 2**16 - 1 - len(".npy")


@subcommand()
@timing_flag
@input_flags
@click.option(
    "-o", "--output", metavar="FILE.npz", help="Save the results, by name; .npy takes one."
)
@click.option(
    "--save",
    "saves",
    multiple=True,
    metavar="NAME",
    help="Add an intermediate tensor to the results: a %name in the text, or a model's tensor.",
)
def command(job: Job, files: dict[str, str], seed: int, output: str | None) -> None:
    """Run a program, from its source or saved."""
    if job.saves and job.is_saved:
        raise click.UsageError(f"{job.file} holds no intermediates: give --save its source")
    program, is_one_array = job.compile(), (output or "").lower().endswith(".npy")
    if is_one_array and len(program.outputs) != 1:
        raise InputError(f"{output} can hold one array, not {len(program.outputs)}: use .npz")
    _, returned = job.call(program, gather_inputs(program.executable.signature, job, files, seed))
    arrays = returned if isinstance(returned, tuple) else (returned,)
    results = {tensor.name: array for tensor, array in zip(program.outputs, arrays, strict=True)}
    if output is not None:
        write_file(output, _saved(results, archive=not is_one_array))
    for tensor, array in zip(program.outputs, arrays, strict=True):
        click.echo(
            f"{printable(tensor.name)}: {tensor.type.with_shape(array.shape)}", err=output == "-"
        )
        if output is None:
            click.echo(np.array2string(array, threshold=200, edgeitems=3, max_line_width=100))


def _npy(array: Array) -> bytes:
    data = io.BytesIO()
    np.save(data, array, allow_pickle=False)
    return data.getvalue()


def _saved(results: dict[str, Array], archive: bool) -> bytes:
    if not archive:
        return _npy(*results.values())
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as file:  # np.savez would take some names for its own options
        for name, array in results.items():
            if "\0" in name or len(name.encode()) > _LONGEST_NAME:
                raise InputError(f"an archive cannot hold the name '{name[:80]}'")
            file.writestr(f"{name}.npy", _npy(array))
    return data.getvalue()
