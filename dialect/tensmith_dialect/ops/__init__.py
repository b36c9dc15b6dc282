"""Every op of the three dialects, by name."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tensmith_dialect.definition import Definition
from tensmith_dialect.errors import CompileError, did_you_mean
from tensmith_dialect.forms import Form
from tensmith_dialect.support.spelling import closest

from . import block, flow, foreign, kernel, legal, loop, structure
from .elementwise import complex, pointwise, random
from .layers import convolution, filter_gradient, pooling, resize, rotary, stencil, winograd
from .movement import dynamic, indexing, sources, views
from .products import contraction, einsum, linear_quantization, nbits, quantized
from .reductions import normalization, reduction, scan
from .routines import fourier, neighbors, sorting
from .selection import compaction, suppression, unique
from .shorthands import SHORTHANDS

FAMILIES = (
    sources,
    pointwise,
    complex,
    random,
    views,
    reduction,
    normalization,
    scan,
    contraction,
    convolution,
    filter_gradient,
    pooling,
    winograd,
    indexing,
    sorting,
    neighbors,
    compaction,
    unique,
    suppression,
    resize,
    einsum,
    linear_quantization,
    fourier,
    dynamic,
    rotary,
    stencil,
    quantized,
    nbits,
    structure,
    flow,
    foreign,
    kernel,
    loop,
    block,
    legal,
)
DEFINITIONS: Mapping[str, Definition] = {op.name: op for family in FAMILIES for op in family.OPS}
ROUTINES = {name: op.routine for name, op in DEFINITIONS.items() if op.routine}
_ALIASES = {alias: op for op in DEFINITIONS.values() for alias in op.aliases}


def names_of(*forms: Form) -> tuple[str, ...]:
    return tuple(name for name, op in DEFINITIONS.items() if op.form in forms)


def definition_of(name: str) -> Definition:
    if found := DEFINITIONS.get(name) or _ALIASES.get(name):
        return found
    # Compare the part after the dot: the dialect alone would make every op look close.
    dialect, _, short = name.rpartition(".")
    dialects = {spelling.partition(".")[0] for spelling in DEFINITIONS}
    prefix = f"{closest(dialect, dialects) or 'graph'}."
    spellings = (*DEFINITIONS, *_ALIASES, *SHORTHANDS)
    known = (s.removeprefix(prefix) for s in spellings if s.startswith(prefix))
    hint = did_you_mean(name, (alias for alias in _ALIASES if not dialect and "." not in alias))
    hint = hint or did_you_mean(short, known).replace("'", f"'{prefix}", 1)
    raise CompileError(f"unknown op '{name}'{hint}")


def definition_as_written(name: str) -> Definition:
    """A shorthand has its op's record, with a name and attributes of its own."""
    if shorthand := SHORTHANDS.get(name):
        return replace(DEFINITIONS[shorthand.op], name=name, attributes=shorthand.attributes)
    return definition_of(name)
