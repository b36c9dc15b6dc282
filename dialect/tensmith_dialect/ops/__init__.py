"""Every op of the three dialects, by name."""

from __future__ import annotations

from collections.abc import Mapping

from tensmith_dialect.definition import Definition
from tensmith_dialect.errors import CompileError, did_you_mean

from . import block, flow, kernel, loop, structure
from .elementwise import complex, pointwise
from .layers import convolution, pooling, resize, rotary, stencil, winograd
from .movement import dynamic, indexing, sources, views
from .products import contraction, einsum, linear_quantization, quantized
from .reductions import reduction, scan
from .routines import fourier, neighbors, sorting
from .shorthands import SHORTHANDS

FAMILIES = (
    sources,
    pointwise,
    complex,
    views,
    reduction,
    scan,
    contraction,
    convolution,
    pooling,
    winograd,
    indexing,
    sorting,
    neighbors,
    resize,
    einsum,
    linear_quantization,
    fourier,
    dynamic,
    rotary,
    stencil,
    quantized,
    structure,
    flow,
    kernel,
    loop,
    block,
)
DEFINITIONS: Mapping[str, Definition] = {op.name: op for family in FAMILIES for op in family.OPS}
_SPELLINGS = {name: op for op in DEFINITIONS.values() for name in (op.name, *op.aliases)}


def definition_of(name: str) -> Definition:
    if name in _SPELLINGS:
        return _SPELLINGS[name]
    # Compare the part after the dot: the dialect alone would make every op look close.
    dialect, _, short = name.rpartition(".")
    dialects = {spelling.partition(".")[0] for spelling in DEFINITIONS}
    prefix = f"{dialect if dialect in dialects else 'graph'}."
    known = (s.removeprefix(prefix) for s in (*_SPELLINGS, *SHORTHANDS) if s.startswith(prefix))
    hint = did_you_mean(short, known).replace("'", f"'{prefix}", 1)
    raise CompileError(f"unknown op '{name}'{hint}")
