"""The built-in passes, and the order in which a compilation runs them.

Each pass leaves alone what a later one has already made, so the text printed after any of them
compiles from the top again.
"""

from __future__ import annotations

from ..analysis.legality import verify_legality
from ..fuse.channels_last import channels_last
from ..fuse.complex_sums import split_complex
from ..fuse.crop import crop
from ..fuse.decompose import decompose
from ..fuse.fusion import fuse
from ..fuse.hoist import hoist_constants
from ..fuse.in_place import write_in_place
from ..fuse.layers import expand_layers
from ..fuse.long_concats import split_concats
from ..fuse.long_reductions import split_reductions
from ..fuse.long_scans import split_scans
from ..fuse.narrow import store_narrow, widen
from ..fuse.neighbors import expand_searches
from ..fuse.packing import pack_weights
from ..fuse.tensor_cores import use_tensor_cores
from ..fuse.transforms import expand_transforms
from ..lower.lowering import lower
from ..lower.memory import plan_memory
from ..lower.schedules import schedule
from ..plan.planner import group_kernels, select_capsules
from ..rewrite.tier import ALGEBRAIC, STRUCTURAL, rewrite
from ..simplify.bind import bind
from ..simplify.canonicalize import canonicalize
from ..simplify.fold import fold
from ..simplify.inline import inline
from ..simplify.numbering import number_nodes
from ..simplify.redundancy import cse, dce
from .manager import Step, registry

FRONT = tuple(map(Step, (inline, bind, number_nodes)))
_SIMPLIFYING = tuple(map(Step, (fold, canonicalize, cse, dce)))
# Up to here a pass may change bits, under its licence. None after it does.
REWRITTEN = (*FRONT, *_SIMPLIFYING, Step(rewrite))
PLANNED = (*REWRITTEN, Step(select_capsules), Step(group_kernels))
_FUSING = (
    crop,
    widen,
    split_complex,
    expand_transforms,
    expand_searches,
    expand_layers,
    channels_last,
    pack_weights,
    store_narrow,
    hoist_constants,
    decompose,
    split_concats,
    split_reductions,
    split_scans,
    fuse,
    use_tensor_cores,
    write_in_place,
)
BACK = tuple(map(Step, (verify_legality, *_FUSING, schedule, lower, plan_memory)))
PIPELINE = (*PLANNED, *BACK)
PASSES = registry((step.transform for step in PIPELINE), STRUCTURAL, ALGEBRAIC)
