"""A command's inputs: read from files, or else made up, which it says."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import click
import numpy as np

from tensmith_dialect import sizes
from tensmith_dialect.equations import solve_sizes
from tensmith_dialect.errors import CompileError, InputError, printable
from tensmith_dialect.ops import definition_of
from tensmith_dialect.ops.arithmetic import convert
from tensmith_dialect.ops.flow import COUNT, LOOPS
from tensmith_dialect.ops.products.quantized import random_blocks
from tensmith_dialect.signature import Signature, Tensor
from tensmith_dialect.support.arguments import check_choice
from tensmith_dialect.types import Array
from tensmith_runtime.program import contiguous

from .job import Job, pairs, read_array

_FREE_SIZE = 64


def input_flags(function: Callable[..., None]) -> Callable[..., None]:
    files = click.option(
        "--input",
        "files",
        multiple=True,
        metavar="NAME=FILE.npy",
        callback=pairs,
        help="An argument. The others are seeded random.",
    )
    seed = click.option("--seed", type=click.IntRange(0), default=0, help="For the random inputs.")
    return files(seed(function))


def _known_sizes(signature: Signature, given: Mapping[str, Array]) -> dict[str, int]:
    known: dict[str, int] = {}
    for (position, axis), size in signature.observed.items():
        if (array := given.get(signature.inputs[position].name)) is not None:
            actual = int(array) if axis is None else array.shape[axis]
            try:
                solved = solve_sizes([(sizes.substitute(size, known), actual)])
            except CompileError:
                continue  # it has several unknowns
            known |= {name: max(sizes.evaluate(value, {}), 0) for name, value in solved.items()}
    return known


def _random(
    input: Tensor, bound: Mapping[str, int], rng: np.random.Generator, indexes: bool, loops: bool
) -> Array:
    shape, element = input.type.concrete_shape(bound), input.type.element
    if input.size is not None:
        return np.array(bound[input.size], element.dtype)
    if element.kind == "quantized":
        return random_blocks(rng, input.type.substitute(bound))
    if input.encoding:  # some have no sign
        return np.abs(rng.standard_normal(shape)).astype(input.dtype)
    if element.is_complex:
        return convert(rng.standard_normal(shape) + 1j * rng.standard_normal(shape), element)
    if element.is_float:
        return convert(rng.standard_normal(shape), element)
    if loops and input.type == COUNT:  # it may count steps, and none would leave the loop untried
        return np.array(2, element.dtype)
    # Where integers may be indices, 0 and 1 are the ones most likely to be in range.
    low, high = (0, 1) if indexes else (max(element.limits[0], -100), min(element.limits[1], 100))
    return np.asarray(rng.integers(low, high + 1, shape)).astype(element.dtype)


def _indexes_and_loops(job: Job) -> tuple[bool, bool]:
    if job.is_saved:
        return any(launch.fault for launch in job.executable.launches), job.executable.has_loops
    ops = [op for function in job.module.functions.values() for op in function.body.walk()]
    indexes = any(definition_of(op.name).index_operand is not None for op in ops)
    is_checked = any(op.attributes.get("fault") for op in ops)
    return indexes or is_checked, any(op.name in LOOPS for op in ops)


def _given(
    signature: Signature, job: Job, files: Mapping[str, str], at: Mapping[str, int] | None
) -> tuple[dict[str, Array], dict[str, int]]:
    """The arguments in the files, and the sizes that those or `at` give."""
    at = job.dims if job.is_saved else at
    for name in at or ():
        check_choice("size", name, list(signature.derivations))
    signature.arrange((), {**dict.fromkeys(input.name for input in signature.inputs), **files})
    given = {
        i.name: i.accept(read_array(i.name, files[i.name]))
        for i in signature.inputs
        if i.name in files
    }
    return given, {**(at or {}), **_known_sizes(signature, given)}


def open_sizes(signature: Signature, job: Job, files: Mapping[str, str]) -> list[str]:
    """Those that `gather_inputs` would have to make up."""
    bound = _given(signature, job, files, None)[1]
    return [name for name in signature.derivations if name not in bound]


def gather_inputs(
    signature: Signature,
    job: Job,
    files: Mapping[str, str],
    seed: int,
    at: Mapping[str, int] | None = None,
) -> dict[str, Array]:
    """In the inputs' order, as kernels read them. `at` gives the sizes that the files leave open.
    For a saved program, --dim does."""
    given, bound = _given(signature, job, files, at)
    missing = [input for input in signature.inputs if input.name not in given]
    if free := [name for name in signature.derivations if name not in bound]:
        # A size that a value binds is often a position inside another.
        valued = {input.size for input in signature.inputs}
        bound |= {name: _FREE_SIZE // 2 if name in valued else _FREE_SIZE for name in free}
        chosen = ", ".join(f"{name} = {bound[name]}" for name in free)
        click.echo(f"note: nothing gives these sizes, so {chosen}; --dim sets them", err=True)
    if missing:
        names = ", ".join(printable(input.name) for input in missing)
        click.echo(
            f"note: random values (seed {seed}) for {names}; --input gives real ones", err=True
        )
    rng = np.random.default_rng(seed)
    hints = _indexes_and_loops(job)
    try:
        given |= {input.name: _random(input, bound, rng, *hints) for input in missing}
    except ValueError as error:
        raise InputError(f"cannot make random inputs of these sizes: {error}") from None
    return {input.name: contiguous(input, given[input.name]) for input in signature.inputs}
