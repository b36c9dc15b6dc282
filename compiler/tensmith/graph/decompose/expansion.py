"""The one way from an op to its parts, and the passes that take it.

An op's record has a decomposition that suits any target. A lowering is a faster way for the target
at hand, and takes its place. The passes differ only in which ops' turn it is.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from enum import IntEnum, auto
from functools import cache, partial

from tensmith.analysis.constants import constant_values
from tensmith.graph.convolution import stores_padding
from tensmith.graph.layout.byte_pools import in_integers
from tensmith.graph.layout.few_bits import in_words, suits_words
from tensmith.options import Options
from tensmith.passes.discardable import rewrite_generated
from tensmith.passes.manager import define_pass
from tensmith.targets import Target
from tensmith_dialect.builder import Builder, rewrite_block
from tensmith_dialect.definition import Expansion
from tensmith_dialect.ir import Module, Op, Value
from tensmith_dialect.ops import definition_of
from tensmith_dialect.ops.flow import run_time_names
from tensmith_dialect.signature import Signature
from tensmith_dialect.types import F64, NARROW, DType

from .complex_parts import by_parts, reduces_complex
from .dynamic_ranges import in_range_of_bits
from .fourier import in_kernels
from .index_checks import with_safe_indices
from .integer_products import in_bytes
from .narrow import in_f32, needs_f32
from .neighbors import search
from .rotations import with_f32_waves
from .scatters import shared_scatter
from .sorts import in_runs

_TRANSFORMS = ("graph.fft", "graph.rfft", "graph.irfft")


class Stage(IntEnum):
    NARROW = auto()
    COMPLEX = auto()
    TRANSFORMS = auto()
    SEARCHES = auto()
    LAYERS = auto()  # before layouts are chosen, and work on constants is hoisted
    REST = auto()


def expand(
    module: Module, stages: Sequence[Stage], target: Target | None, counts_in_tensors: bool = False
) -> Module:
    """Expands the ops of these stages, and then their parts, unless those have a turn to come.
    Without a target, every op is written as its record says."""
    due = [stage for stage in Stage if stage <= max(stages)]
    constant = cache(lambda: constant_values(module.entry))

    def way(op: Op, stages: Sequence[Stage]) -> Expansion | None:
        if (definition := definition_of(op.name)).form == "structure":
            return None
        if Stage.NARROW in stages and needs_f32(op):
            return in_f32
        if Stage.COMPLEX in stages and reduces_complex(op):
            return by_parts
        stage = Stage.LAYERS if definition.form == "layer" else Stage.REST
        lowering = _lowering(op, target, constant, counts_in_tensors) if target else None
        stage, expansion = lowering or (stage, definition.decompose)
        return expansion if stage in stages else None

    def expanded(
        b: Builder, op: Op, operands: Sequence[Value], expansion: Expansion | None
    ) -> Sequence[Value] | None:
        made, b.taken_sizes = len(b.ops), taken
        if expansion is None or (results := expansion(b, op, *operands)) is None:
            return None
        parts, b.ops[made:] = b.ops[made:], []
        for part in parts:
            given, origin = [*map(b.current, part.operands)], (b.location, b.discardable)
            b.regions |= {x: rewrite_block(b, x, expanded_part) for x in part.regions}
            b.location, b.discardable = origin
            new = expanded_part(b, part, given) or b.keep(part, given)
            b.renamed.update(zip(part.results, new, strict=True))
        return [*map(b.current, [results] if isinstance(results, Value) else results)]

    def expanded_part(b: Builder, part: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        return expanded(b, part, operands, way(part, due))

    def is_early(op: Op) -> bool:
        """A convolution's pad needs a layout, if it is to be stored."""
        return Stage.LAYERS in stages and target is not None and stores_padding(op, target)

    ways = {op: way(op, [Stage.REST] if is_early(op) else stages) for op in module.entry.ops}
    if not any(ways.values()):
        return module
    taken = {*Signature.of(module.entry).derivations, *run_time_names(module.entry)}
    return rewrite_generated(module, lambda b, op, xs: expanded(b, op, xs, ways[op]), ways.get)


def _lowering(
    op: Op, target: Target, constant: Callable[[], set[Value]], counts_in_tensors: bool
) -> tuple[Stage, Expansion | None] | None:
    match op.name.removeprefix("graph."):
        case _ if op.name in _TRANSFORMS:
            return Stage.TRANSFORMS, in_kernels
        case "neighbor":
            return Stage.SEARCHES, partial(search, constant(), target, counts_in_tensors)
        case "matmul_integer" | "conv_integer" if all(x.tensor.rank > 1 for x in op.operands[:2]):
            return Stage.LAYERS, partial(in_bytes, target)
        case "matmul" if target.packs_panels and suits_words(op, constant):
            return Stage.LAYERS, in_words
        case "dynamic_quantize_linear":
            return Stage.LAYERS, partial(in_range_of_bits, target)
        case "rope" if F64 in target.lacks:
            return Stage.LAYERS, with_f32_waves
        case "average_pool":
            return Stage.REST, in_integers
        case "scatter" | "scatter_elements" | "scatter_nd":
            return Stage.REST, partial(shared_scatter, target)
        case "sort" | "top_k":
            return Stage.REST, partial(in_runs, target)
        case name if name == "attend" or definition_of(op.name).routine:  # it has recipes
            return Stage.REST, None
    return None


def _dtypes_in(module: Module) -> set[DType]:
    ops = () if module.entry.is_kernel else module.entry.ops
    return {x.tensor.element for op in ops for x in (*op.operands, *op.results)}


def _has(module: Module, names: Collection[str]) -> bool:
    return any(op.name in names for op in module.entry.ops)


@define_pass("widen")
def widen(module: Module, options: Options) -> Module:
    """Puts reductions, products and composite ops on f16 or bf16 between casts to f32 and back."""
    if _dtypes_in(module).isdisjoint(NARROW):
        return module
    return expand(module, [Stage.NARROW], options.target)


@define_pass("split-complex")
def split_complex(module: Module, options: Options) -> Module:
    """Writes complex reductions, scans and matrix products in terms of real ones."""
    if not any(dtype.is_complex for dtype in _dtypes_in(module)):
        return module
    return expand(module, [Stage.COMPLEX], options.target)


@define_pass("expand-transforms")
def expand_transforms(module: Module, options: Options) -> Module:
    """Expands Fourier transforms that are long, or have a large prime factor."""
    if not _has(module, _TRANSFORMS):
        return module
    return expand(module, [Stage.TRANSFORMS], options.target)


@define_pass("expand-searches")
def expand_searches(module: Module, options: Options) -> Module:
    """Splits a neighbour search into the work on the points, and that on the queries."""
    if not _has(module, ["graph.neighbor"]):
        return module
    return expand(module, [Stage.SEARCHES], options.target, options.counts_in_tensors)


@define_pass("expand-layers")
def expand_layers(module: Module, options: Options) -> Module:
    """Expands batch norm, global pools, transposed convolutions, rope, einsum, resize and so on."""
    return expand(module, [Stage.LAYERS], options.target)


@define_pass("decompose")
def decompose(module: Module, options: Options) -> Module:
    """Expands composite ops, such as softmax, pools and sorts, and checks gathers' indices."""
    return with_safe_indices(expand(module, [Stage.REST], options.target))
