"""Fusion is composition of index functions.

The graph is walked from its results. Each kernel asks for elements of the values that it needs.
When the walk reaches an op, every request for its result is known. Either the op is computed
inside the kernels that asked, which then ask for its operands' elements, or its result is stored
and opens a kernel of its own.
"""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensmith.analysis.blocks import bytes_at
from tensmith.analysis.cost import codes_of, op_cycles
from tensmith.analysis.index_maps import (
    CONTRACTIONS,
    PIECEWISE,
    IndexedValue,
    pieces,
    reshape_index,
    shifted,
    view_source,
)
from tensmith.analysis.liveness import donations
from tensmith.graph.decompose.index_checks import with_safe_indices
from tensmith.graph.simplify.redundancy import without_dead_ops
from tensmith.options import Options
from tensmith.passes.discardable import CHANNELS_LAST, COPY, NODES, nodes_of
from tensmith.passes.manager import define_pass
from tensmith.plan.planner import nodes_on_host
from tensmith.targets import Target
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder, rewrite
from tensmith_dialect.ir import Function, Module, Op, Value
from tensmith_dialect.limits import MAX_GPU_PARAMETERS
from tensmith_dialect.ops import ROUTINES, definition_of
from tensmith_dialect.ops.elementwise.pointwise import narrow_source
from tensmith_dialect.ops.movement.dynamic import SLICE, UPDATE, offsets_of
from tensmith_dialect.ops.movement.views import BIJECTIONS, VIEWS, broadcast_index, permutation
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.support.lazy import cached_property
from tensmith_dialect.types import I1

from .analysis import (
    GENERATED,
    REDUCING,
    STORING_CYCLES,
    FusionAnalysis,
    is_given,
    stays,
)
from .group import Computed, Group
from .outsized import outsized_values, recomputes
from .overwrites import Overwrites, with_fresh_fills
from .reductions import (
    add_statistics,
    contraction_fits,
    join_contraction,
    join_reduction,
    join_routine,
    join_scan,
    nest_reduction,
    reduction_fits,
    routine_fits,
    scan_fits,
    scores_fit,
    tiles_fit,
)
from .updates import with_joined_updates
from .walk import from_results
from .windows import Window, known_position

# Views of views can double the requests, and the length of an index, at every level.
_MAX_REQUESTS_PER_KERNEL = 16
_MAX_INDEX_TERMS = 96
_MAX_PEELED_VIEWS = 4
# Behind a pad, each repeat brings masks or folded indices, which take this much longer.
_AT_EDGES = 4
# An outsized value's code is repeated for each request, in whichever kernel.
_MAX_RECOMPUTATIONS = 16
# Each concat or pad around a value adds a condition to all that is read for it.
_MAX_CONDITIONS = 16
_MAX_READS = MAX_GPU_PARAMETERS // 2  # the rest is for one more op's operands, and for sizes
_TILES = "tiles"


@define_pass("fuse")
def fuse(module: Module, options: Options, *, max_cycles: int = 400) -> Module:
    """Groups the entry function's ops into kernels of at most about `max-cycles` per element."""
    if all(map(stays, module.entry.ops)) and not _needs_copies(module.entry):
        return module
    function = with_fresh_fills(with_joined_updates(with_safe_indices(module).entry))
    if copied := _needs_copies(function):
        function = rewrite(function, functools.partial(_copy_results, copied))
    function = _Fusion(function, max_cycles, options.target).run()
    if hosted := nodes_on_host(module, options):
        function = rewrite(function, functools.partial(_without_nodes, hosted))
    return module.with_functions(function)


def _without_nodes(
    hosted: set[int], b: Builder, op: Op, operands: Sequence[Value]
) -> Sequence[Value] | None:
    """A kernel that only reads a node's result through its last views does not compute it."""
    if op.name != "kernel.compute" or hosted.isdisjoint(nodes_of(op)):
        return None
    return b.keep(op, operands, True, **{NODES: tuple(n for n in nodes_of(op) if n not in hosted)})


def _is_scalar_literal(op: Op) -> bool:
    return op.name == "graph.constant" and op.result.tensor.rank == 0


def _literal_factors(function: Function) -> set[Value]:
    products = (op for op in function.ops if op.name == "graph.mul")
    return {x for op in products for x in op.operands if x.op and _is_scalar_literal(x.op)}


def _needs_copies(function: Function) -> dict[int, str]:
    """Every result needs a kernel that writes it and nothing else, unless it is its own donor.
    Gives the reason for each position that has none."""
    results, donated = function.results, donations(function)
    first = {value: position for position, value in reversed([*enumerate(results)])}
    return {
        position: f"result {position} is "
        + ("an argument or a constant" if is_given(value) else f"also result {first[value]}")
        for position, value in enumerate(results)
        if donated.get(value) != position
        if is_given(value) or first[value] < position
    }


def _copy_results(
    copied: Mapping[int, str], b: Builder, op: Op, operands: Sequence[Value]
) -> Sequence[Value] | None:
    if op.name != "func.return":
        return None
    results = list(operands)
    for at, reason in copied.items():
        results[at] = b.graph("materialize", results[at], **{COPY: reason})
    return b.keep(op, results)


class _Use(NamedTuple):
    """How a kernel uses an element: in which loops, and whether to feed its contraction or scan."""

    loops: frozenset[str]
    contracted: bool = False
    weights: str = ""  # the attention op whose row of weights it is a part of, or `_TILES`


class _Fusion:
    def __init__(self, function: Function, max_cycles: int, target: Target) -> None:
        self.function, self.max_cycles, self.target = function, max_cycles, target
        self.analysis, self.overwrites = FusionAnalysis(function), Overwrites(function)
        self.analysis.in_memory |= self.overwrites.staged
        self.outsized = outsized_values(function.ops, target.private_cache_bytes)
        self.results = set(function.results)
        # What runs once reads these from memory, so that layers with other scales share kernels.
        self.factors = set() if function.arguments else _literal_factors(function) - self.results
        self.requests: dict[Value, dict[tuple[Group, IndexedValue], _Use]] = {}
        self.groups: dict[Value, Group] = {}
        # What each kernel would read from memory if it grew no further.
        self.unplaced: dict[Group, set[Value]] = defaultdict(set)

    @cached_property
    def order(self) -> dict[Op, int]:
        return {op: at for at, op in enumerate(self.function.ops)}

    @cached_property
    def staying_readers(self) -> dict[Value, list[Op]]:
        readers = defaultdict[Value, list[Op]](list)
        for op in filter(stays, self.function.ops):
            for operand in op.operands:
                readers[operand].append(op)
        return readers

    def run(self) -> Function:
        for op in from_results(self.function.ops):
            if op.name in ROUTINES and not stays(op):
                self.place_routine(op)
            elif op.attributes.get("statistics"):
                self.place_with_statistics(op)
            elif not stays(op):
                self.place(op)
        return without_dead_ops(rewrite(self.function, self.build))

    def build(self, b: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        """An op that was fused leaves nothing behind."""
        if stays(op) or (_is_scalar_literal(op) and op.result not in self.groups):
            return None
        stored: dict[Value, Value] = {}
        for group in filter(None, map(self.groups.get, op.results)):
            stored |= group.build(b, self.groups)
        b.renamed |= stored  # an attention's statistics come with the end of its epilogue
        return [stored.get(result, result) for result in op.results]

    def place(self, op: Op) -> None:
        value = op.result
        requests = self.requests.pop(value, {})
        if value in self.factors:
            return
        if _is_scalar_literal(op) and value not in self.results:
            # It stays as it is for whoever reads it from memory.
            self.analysis.in_memory.discard(value)
        if value not in self.analysis.in_memory and self.fits(op, requests):
            for (group, element), use in requests.items():
                self.compute(group, element, use)
        elif requests or value in self.analysis.in_memory:
            (self.open_update if op.name == UPDATE else self.open)(value)

    def place_with_statistics(self, op: Op) -> None:
        """An attention joins a kernel only if that runs before all that read its statistics."""
        value, *rows = op.results
        requests = self.requests.pop(value, {})
        readers = [group.result.op for x in rows for group, _ in self.requests.pop(x, {})]
        readers += [reader for x in rows for reader in self.staying_readers[x]]
        first = min((self.order[x] for x in readers if x), default=len(self.order))

        def is_early(group: Group) -> bool:
            return group.result.op is not None and self.order[group.result.op] < first

        if (
            value not in self.analysis.in_memory
            and all(is_early(group) and not group.channels_last for group, _ in requests)
            and self.fits(op, requests)
        ):
            (((group, element), use),) = requests.items()
            self.compute(group, element, use)
        else:
            self.open(value)
            group = self.groups[value]
        add_statistics(group, op)

    def place_routine(self, op: Op) -> None:
        """It joins the one kernel that asks for its results at one index, or else stores them."""
        asked = [key for value in op.results for key in self.requests.pop(value, {})]
        stored = [x for x in op.results if x in self.analysis.in_memory]
        if (
            ROUTINES[op.name].epilogue
            and not stored
            and len({(group, x.index, x.value.tensor.shape) for group, x in asked}) == 1
            and all(routine_fits(*key) and self.analysis.runs_as_often(op, key[0]) for key in asked)
        ):
            group, elements = asked[0][0], [element for _, element in asked]
        elif needed := [x for x in op.results if x in (*stored, *(y.value for _, y in asked))]:
            if not ROUTINES[op.name].epilogue:  # it may work in a result that nobody uses
                needed = list(op.results)
            group = self.groups[needed[0]] = Group(needed[0])
            elements = [group.everywhere(x, may_be_empty=len(needed) > 1) for x in needed]
            group.root, *group.siblings = elements
            group.at = group.root.index
            if (into := ROUTINES[op.name].into) is not None and needed[0] is op.results[0]:
                group.into = op.operands[into]
        else:
            return
        axes, sources = join_routine(group, op)
        for source in sources:
            self.request(group, source, _Use(group.axes_in(source.index), contracted=True))
        group.steps += [Computed(element, sources, axes) for element in elements]

    def open(self, value: Value, peel: int = _MAX_PEELED_VIEWS) -> None:
        """Starts the kernel that stores `value`.

        It runs over the shape that a matmul or a reduction gave, and the reshapes and transposes
        after that become the index of its store, as far as threads are proved not to collide there.
        """
        group = self.groups[value] = Group(value, channels_last=self.wants_channels_last(value))
        while (op := value.op) and op.name in BIJECTIONS and value in self.analysis.anchor:
            if self.analysis.users[op.operands[0]] > 1 or len(group.peeled) == peel:
                break
            if value.tensor.count == 0:  # an empty reshape maps no index to another
                break
            group.peeled.append(op)
            value = op.operands[0]
        group.root = group.everywhere(value)
        group.at = group.root.index
        for op in reversed(group.peeled):
            if op.name == "graph.transpose":
                order = permutation(op.attributes, len(group.at))
                group.at = tuple(group.at[axis] for axis in order)
            else:
                moved = reshape_index(group.at, op.operands[0].tensor.shape, op.result.tensor.shape)
                group.at = tuple(map(group.ranges.simplify, moved))
        use = _Use(frozenset(group.extents))
        if group.peeled and not group.pairs_off(use.loops, group.at, value.tensor.count):
            self.open(group.result, len(group.peeled) - 1)
        elif group.peeled:
            self.request(group, group.root, use)
        else:
            self.compute(group, group.root, use)

    def wants_channels_last(self, value: Value) -> bool:
        """Only kernels know of a layout, so nothing else may read it."""
        is_marked = value.op is not None and value.op.attributes.get(CHANNELS_LAST, False)
        return is_marked and value.tensor.rank > 2 and value not in self.analysis.in_memory

    def open_update(self, value: Value) -> None:
        """Its kernel runs over the update alone, and leaves the rest as it is."""
        op = value.op
        assert op is not None
        group = self.groups[value] = Group(value, into=op.operands[0], peeled=[op])
        group.root = group.everywhere(op.operands[1])
        starts, at = _in_whole(group, op, group.root)
        group.at = tuple(map(group.ranges.simplify, at))
        for element in (group.root, *starts):
            self.request(group, element, _Use(frozenset(group.extents)))

    def request(self, group: Group, element: IndexedValue, use: _Use) -> None:
        self.unplaced[group].add(element.value)
        uses = self.requests.setdefault(element.value, {})
        earlier = uses.get((group, element), use)
        contracted, weights = use.contracted or earlier.contracted, use.weights or earlier.weights
        uses[group, element] = _Use(use.loops | earlier.loops, contracted, weights)

    # Whether to fuse

    def is_full(self, group: Group, element: IndexedValue) -> bool:
        """A cut between two transposes makes both real, so a kernel may run over to pass them."""
        if len(self.unplaced[group]) > _MAX_READS:
            return True
        if group.cycles <= self.max_cycles:
            return False
        root = group.root.index
        is_turned = element.index != root and Counter(element.index) == Counter(root)
        return not is_turned or group.cycles > 2 * self.max_cycles

    def fits(self, op: Op, requests: dict[tuple[Group, IndexedValue], _Use]) -> bool:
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
            return _joins_rows(group, op, element, use)
        is_cheaper_later = value in self.analysis.turned and op_cycles(op) == 1
        if use.contracted and value in self.analysis.anchor and not is_cheaper_later:
            return False  # an epilogue runs once, and a prologue once for each block of columns
        repeated = not group.axes_in(element.index) >= use.loops
        is_cheap = op_cycles(op) == 1 or _is_hoisted(element, use)
        return not repeated or is_cheap or self.analysis.anchor.get(value) == "graph.reduce"

    def is_as_quickly_read(self, value: Value) -> bool:
        """Whether its readers wait for memory, and would read no less if it were stored."""
        is_large = sizes.smallest(value.tensor.bytes) >= self.target.private_cache_bytes
        return is_large and value in self.analysis.rescaled

    def is_cheaper_again(self, op: Op, requests: dict[tuple[Group, IndexedValue], _Use]) -> bool:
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

    def is_recomputed(self, op: Op, requests: dict[tuple[Group, IndexedValue], _Use]) -> bool:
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

    # How to fuse

    def compute(self, group: Group, element: IndexedValue, use: _Use) -> None:
        op, index = element.value.op, element.index
        assert op is not None
        reduced: tuple[str, ...] = ()
        uses: list[_Use] = []  # of the sources, where they differ from this one
        sources: Sequence[IndexedValue]
        if op.name in VIEWS:
            sources = [view_source(op, index)]
        elif op.name in PIECEWISE:
            sources = pieces(op, index)
        elif op.name == "graph.gather":
            sources = _gather_sources(group, op, element)
        elif op.name == SLICE:
            starts, moved = _in_whole(group, op, element)
            sources = [*starts, IndexedValue(op.operands[0], moved)]
        elif op.name == "graph.dequantize":
            row = bytes_at(op["format"], index[-1])
            sources = [IndexedValue(op.operands[0], (*index[:-1], at)) for at in row]
        elif (
            op.name == "graph.reduce" and group.reduced and not _joins_rows(group, op, element, use)
        ):
            reduced, sources = nest_reduction(group, op, index)
            uses = [_Use(use.loops.union(reduced))]
        elif op.name == "graph.reduce":
            reduced, sources = join_reduction(group, op, index)
            uses = [use._replace(loops=group.kept.union(reduced))]
        elif op.name == "graph.scan":
            reduced, sources = join_scan(group, op, index)
            uses = [use._replace(contracted=True)]
        elif op.name in CONTRACTIONS:
            is_outer = not group.contraction
            reduced, sources = join_contraction(group, op, index)
            uses = [_Use(group.axes_in(source.index), contracted=True) for source in sources]
            if is_outer and group.is_tiled:
                uses[0] = _Use(uses[0].loops, weights=_TILES)
            elif is_outer and (op.name == "graph.attend" or self.analysis.weighs_by_softmax(op)):
                uses[0] = _Use(uses[0].loops, weights=op.name)
        else:
            sources = [IndexedValue(x, broadcast_index(index, x.tensor.shape)) for x in op.operands]
        existing = []
        for source, source_use in zip(sources, uses or [use] * len(sources), strict=True):
            source = group.simplified(source, element.where)
            own = source.where[len(element.where) :]
            if not any(group.ranges.nonnegative(-1 - condition) for condition in own):
                existing.append(source)
                self.request(group, source, source_use)
        self.unplaced[group].discard(element.value)
        group.steps.append(Computed(element, existing, reduced))
        if op.name not in (*VIEWS, *GENERATED):
            # A GPU's thread has few elements over which to spread a scalar's cost.
            is_shared = _is_hoisted(element, use) and not self.target.is_simt
            group.cycles += 1 if is_shared else op_cycles(op)


def _is_hoisted(element: IndexedValue, use: _Use) -> bool:
    """A scalar, such as a step's random key, is computed outside the loops. Behind a pad or a
    concat it is not, since what it reads has a condition on their indices."""
    return not element.index and not element.where and bool(use.loops)


def _stays_in_tiles(op: Op, requests: dict[tuple[Group, IndexedValue], _Use]) -> bool:
    """What a product `in_tiles` is made from is computed again by it, and by any attention."""
    uses = requests.values()
    if (
        not all(use.weights and not use.contracted for use in uses)
        or len(uses) > _MAX_RECOMPUTATIONS
    ):
        return False
    if all(use.weights != _TILES for use in uses):
        return False
    if op.name in CONTRACTIONS:
        return all(scores_fit(group, op, element) for group, element in requests)
    is_once = all(group.axes_in(x.index) >= use.loops for (group, x), use in requests.items())
    return definition_of(op.name).pointwise and (is_once or op_cycles(op) == 1)


def _attends(group: Group, use: _Use) -> bool:
    return bool(use.weights or (group.contraction and group.contraction.name == "graph.attend"))


def _joins_rows(group: Group, op: Op, element: IndexedValue, use: _Use) -> bool:
    in_rows = use.weights == "graph.matmul" and not use.contracted
    return (in_rows or not group.contraction) and reduction_fits(group, op, element)


def _gather_sources(group: Group, op: Op, element: IndexedValue) -> list[IndexedValue]:
    (x, positions), index = op.operands, element.index
    first = op["axis"] % x.tensor.rank
    end = first + positions.tensor.rank
    position = IndexedValue(positions, index[first:end], element.where)
    read, at = _position(group, position, x.tensor.shape[first] - 1)
    return [*read, IndexedValue(x, (*index[:first], at, *index[end:]))]


def _in_whole(group: Group, op: Op, element: IndexedValue) -> tuple[list[IndexedValue], Shape]:
    """The offsets to read for a dynamic slice or update, and where its part's element lies."""
    starts, index = list[IndexedValue](), element.index
    for offset in offsets_of(op):
        start = IndexedValue(op.operands[offset.position], (), element.where)
        read, at = _position(group, start, offset.size - offset.span)
        starts, index = starts + read, shifted(index, offset.axis, at)
    return starts, index


def _position(group: Group, element: IndexedValue, most: Size) -> tuple[list[IndexedValue], Size]:
    """What has to be read for an index, and its expression. A size stands for itself."""
    known = known_position(element.value)
    return ([element], group.position(element, most)) if known is None else ([], known)
