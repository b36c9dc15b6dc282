"""The built-in passes, and the order in which a compilation runs them.

Each pass leaves alone what a later one has already made, so the text printed after any of them
compiles from the top again.
"""

from __future__ import annotations

from .fuse.fusion import fuse
from .fuse.loops.fusion import fuse_loops
from .fuse.ranges import fuse_ranges
from .fuse.siblings import fuse_siblings
from .fuse.tables import tabulate_bytes
from .fuse.tiles import fuse_tiles
from .graph.decompose.bf16_operands import explain_bf16, round_operands
from .graph.decompose.expansion import (
    decompose,
    expand_layers,
    expand_searches,
    expand_transforms,
    split_complex,
    widen,
)
from .graph.decompose.narrow import store_narrow
from .graph.gradient.differentiate import grad
from .graph.layout.channels_last import channels_last
from .graph.layout.packing import pack_weights
from .graph.rewrite.tier import ALGEBRAIC, STRUCTURAL, rewrite
from .graph.simplify.bind import bind
from .graph.simplify.canonicalize import canonicalize
from .graph.simplify.fold import fold
from .graph.simplify.hoist_constants import hoist_constants
from .graph.simplify.hoist_invariants import hoist_invariants
from .graph.simplify.inline import inline
from .graph.simplify.name_steps import name_steps
from .graph.simplify.redundancy import cse, dce
from .graph.simplify.slice_pushdown import push_down_slices
from .graph.split.concats import split_concats
from .graph.split.keys import split_keys
from .graph.split.products import split_products
from .graph.split.reductions import split_reductions
from .graph.split.rows import split_rows
from .graph.split.scans import split_scans
from .lower.legalize import legalize
from .lower.lowering import lower
from .lower.schedules import schedule
from .lower.splitting import split_kernels
from .lower.verify import verify_legality
from .memory.in_place import write_in_place
from .memory.order import hoist_updates
from .memory.slots import plan_memory
from .passes.manager import Step, registry
from .plan.numbering import number_nodes
from .plan.planner import group_kernels, select_capsules
from .plan.tensor_cores import use_tensor_cores

_BINDING = Step(inline, verified=True), Step(bind, verified=True)
FRONT = (*_BINDING, Step(name_steps), Step(number_nodes))
_SIMPLIFYING = tuple(map(Step, (fold, canonicalize, hoist_invariants, cse, dce)))
# Up to here a pass may change bits, under its licence. A later one only as a capsule says.
REWRITTEN = (*FRONT, *_SIMPLIFYING, Step(rewrite))
PLANNED = (*REWRITTEN, Step(select_capsules), Step(group_kernels))
_FUSING = (
    explain_bf16,
    push_down_slices,
    widen,
    split_complex,
    expand_transforms,
    expand_searches,
    expand_layers,
    round_operands,
    channels_last,
    pack_weights,
    store_narrow,
    hoist_invariants,
    hoist_constants,
    decompose,
    fuse_loops,
    split_concats,
    split_reductions,
    split_scans,
    hoist_invariants,
    fuse,
    split_kernels,
    hoist_updates,
    use_tensor_cores,
    fuse_tiles,
    split_keys,
    split_products,
    fuse_ranges,
    tabulate_bytes,
    write_in_place,
    fuse_siblings,
    split_rows,
)
FUSING = tuple(map(Step, (verify_legality, *_FUSING)))
LOWERING = tuple(map(Step, (schedule, lower, plan_memory)))
BACK = (*FUSING, *LOWERING)
PIPELINE = (*PLANNED, *BACK)
PASSES = registry((step.transform for step in PIPELINE), STRUCTURAL, ALGEBRAIC, [grad, legalize])
