"""Whether an op is computed inside the kernels that ask for its elements, or is stored."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import NamedTuple, TypeAlias

from tensmith.analysis.cost import codes_of, op_cycles
from tensmith.analysis.index_maps import CONTRACTIONS, PIECEWISE, IndexedValue
from tensmith.targets import Target
from tensmith_dialect import sizes
from tensmith_dialect.ir import Function, Op, Value
from tensmith_dialect.limits import MAX_GPU_PARAMETERS
from tensmith_dialect.ops import definition_of
from tensmith_dialect.ops.elementwise.pointwise import narrow_source
from tensmith_dialect.ops.movement.dynamic import SLICE
from tensmith_dialect.ops.movement.views import VIEWS
from tensmith_dialect.types import I1

from .analysis import GENERATED, REDUCING, STORING_CYCLES, FusionAnalysis
from .group import Group
from .outsized import outsized_values, recomputes
from .overwrites import Overwrites
from .reductions import contraction_fits, reduction_fits, scan_fits, scores_fit, tiles_fit
from .windows import Window

# Views of views can double the requests, and the length of an index, at every level.
_MAX_REQUESTS_PER_KERNEL = 16
_MAX_INDEX_TERMS = 96
# Behind a pad, each repeat brings masks or folded indices, which take this much longer.
_AT_EDGES = 4
# An outsized value's code is repeated for each request, in whichever kernel.
_MAX_RECOMPUTATIONS = 16
# Each concat or pad around a value adds a condition to all that is read for it.
_MAX_CONDITIONS = 16
_MAX_READS = MAX_GPU_PARAMETERS // 2  # the rest is for one more op's operands, and for sizes
TILES = "tiles"


class Use(NamedTuple):
    """How a kernel uses an element: in which loops, and whether to feed its contraction or scan."""

    loops: frozenset[str]
    contracted: bool = False
    weights: str = ""  # the attention op whose row of weights it is a part of, or `TILES`


# The elements of one value that kernels ask for.
Requests: TypeAlias = dict[tuple[Group, IndexedValue], Use]


class Profit:
    def __init__(self, function: Function, max_cycles: int, target: Target) -> None:
        self.max_cycles, self.target = max_cycles, target
        self.analysis, self.overwrites = FusionAnalysis(function), Overwrites(function)
        self.analysis.in_memory |= self.overwrites.staged
        self.outsized = outsized_values(function.ops, target.private_cache_bytes)
        # What each kernel would read from memory if it grew no further.
        self.unplaced: dict[Group, set[Value]] = defaultdict(set)

    def is_full(self, group: Group, element: IndexedValue) -> bool:
        """A cut between two transposes makes both real, so a kernel may run over to pass them."""
        if len(self.unplaced[group]) > _MAX_READS:
            return True
        if group.cycles <= self.max_cycles:
            return False
        root = group.root.index
        is_turned = element.index != root and Counter(element.index) == Counter(root)
        return not is_turned or group.cycles > 2 * self.max_cycles

    def fits(self, op: Op, requests: Requests) -> bool:
        value, asking = op.results[0], Counter(group for group, _ in requests)
        if not requests or self.analysis.is_always_stored(op):
            return False
        if any(self.overwrites.holds_back(value, group.result) for group in asking):
            return False
        if op.name in (*GENERATED, "graph.dequantize"):
            return True
        if _stays_in_tiles(op, requests):
            return all(self.analysis.runs_as_often(op, group) for group in asking)
        if (
            max(asking.values()) > _MAX_REQUESTS_PER_KERNEL
            or any(self.is_full(group, element) for group, element in requests)
            or any(sum(map(sizes.complexity, at.index)) > _MAX_INDEX_TERMS for _, at in requests)
        ):
            return False
        if op.name in PIECEWISE and any(len(x.where) >= _MAX_CONDITIONS for _, x in requests):
            return False
        if op.name in VIEWS or value in self.analysis.generated or narrow_source(value):
            return True
        if op.name == SLICE and self.analysis.is_stored(Window.of(value).whole):
            return True
        if self.is_recomputed(op, requests):
            return True
        if len(requests) == len(asking) > 1 and (codes_of(value) or self.is_as_quickly_read(value)):
            return all(
                self.analysis.runs_as_often(op, group) and group.axes_in(x.index) >= use.loops
                for (group, x), use in requests.items()
            )
        if len(requests) > 1:
            return self.is_cheaper_again(op, requests)
        (((group, element), use),) = requests.items()
        if not self.analysis.runs_as_often(op, group):
            return False
        if (group.has_routine or group.into) and op.name in REDUCING:
            return False
        if op.name == "graph.winograd":
            return tiles_fit(group, element)
        if op.name in CONTRACTIONS and use.weights and not use.contracted:
            return scores_fit(group, op, element)
        if op.name in CONTRACTIONS:
            return contraction_fits(group, element)
        if op.name == "graph.scan":
            return scan_fits(group, op, element)
        if op.name == "graph.reduce":
            return joins_rows(group, op, element, use)
        is_cheaper_later = value in self.analysis.turned and op_cycles(op) == 1
        if use.contracted and value in self.analysis.anchor and not is_cheaper_later:
            return False  # an epilogue runs once, and a prologue once for each block of columns
        repeated = not group.axes_in(element.index) >= use.loops
        is_cheap = op_cycles(op) == 1 or is_hoisted(element, use)
        return not repeated or is_cheap or self.analysis.anchor.get(value) == "graph.reduce"

    def is_as_quickly_read(self, value: Value) -> bool:
        """Whether its readers wait for memory, and would read no less if it were stored."""
        is_large = sizes.smallest(value.tensor.bytes) >= self.target.private_cache_bytes
        return is_large and value in self.analysis.rescaled

    def is_cheaper_again(self, op: Op, requests: Requests) -> bool:
        """Whether one map should compute it at several indices, as a stencil of a stencil does."""
        (group, *others) = {group for group, _ in requests}
        extra = (len(requests) - 1) * self.analysis.cycles(op.results[0])
        if any(x.where or not group.is_affine(x.index) for _, x in requests):
            extra *= _AT_EDGES
        return (
            not (others or group.reduced or group.has_routine)
            and extra <= STORING_CYCLES
            and self.analysis.runs_as_often(op, group)
            and all(group.axes_in(x.index) >= use.loops for (_, x), use in requests.items())
        )

    def is_recomputed(self, op: Op, requests: Requests) -> bool:
        if op.results[0] not in self.outsized:
            return False
        # A comparison of a query's position with a key's costs no more than reading its result.
        is_mask = op.result.tensor.element is I1 and op_cycles(op) == 1
        if is_mask and all(_attends(group, use) for (group, _), use in requests.items()):
            return True
        return len(requests) <= _MAX_RECOMPUTATIONS and all(
            self.analysis.runs_as_often(op, group) and recomputes(group, element, use.loops)
            for (group, element), use in requests.items()
        )


def is_hoisted(element: IndexedValue, use: Use) -> bool:
    """A scalar, such as a step's random key, is computed outside the loops. Behind a pad or a
    concat it is not, since what it reads has a condition on their indices."""
    return not element.index and not element.where and bool(use.loops)


def _stays_in_tiles(op: Op, requests: Requests) -> bool:
    """What a product `in_tiles` is made from is computed again by it, and by any attention."""
    uses = requests.values()
    if (
        not all(use.weights and not use.contracted for use in uses)
        or len(uses) > _MAX_RECOMPUTATIONS
    ):
        return False
    if all(use.weights != TILES for use in uses):
        return False
    if op.name in CONTRACTIONS:
        return all(scores_fit(group, op, element) for group, element in requests)
    is_once = all(group.axes_in(x.index) >= use.loops for (group, x), use in requests.items())
    return definition_of(op.name).pointwise and (is_once or op_cycles(op) == 1)


def _attends(group: Group, use: Use) -> bool:
    return bool(use.weights or (group.contraction and group.contraction.name == "graph.attend"))


def joins_rows(group: Group, op: Op, element: IndexedValue, use: Use) -> bool:
    in_rows = use.weights == "graph.matmul" and not use.contracted
    return (in_rows or not group.contraction) and reduction_fits(group, op, element)
