"""Fusion is composition of index functions.

The graph is walked from its results. Each kernel asks for elements of the values that it needs.
When the walk reaches an op, every request for its result is known. Either the op is computed
inside the kernels that asked, which then ask for its operands' elements, or its result is stored
and opens a kernel of its own.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from tensmith.analysis.blocks import bytes_at
from tensmith.analysis.cost import op_cycles
from tensmith.analysis.index_formulas import formula_of
from tensmith.analysis.index_maps import (
    CONTRACTIONS,
    PIECEWISE,
    IndexedValue,
    pieces,
    reshape_index,
    shifted,
    view_source,
)
from tensmith.analysis.liveness import donations, users_in
from tensmith.graph.decompose.index_checks import with_safe_indices
from tensmith.graph.simplify.redundancy import without_dead_ops
from tensmith.options import Options
from tensmith.passes.discardable import CHANNELS_LAST, COPY, NODES, nodes_of
from tensmith.passes.manager import define_pass
from tensmith.plan.planner import nodes_on_host
from tensmith.targets import Target
from tensmith_dialect.builder import Builder, rewrite
from tensmith_dialect.ir import Function, Module, Op, Value
from tensmith_dialect.ops import ROUTINES
from tensmith_dialect.ops.movement.dynamic import SLICE, UPDATE, offsets_of
from tensmith_dialect.ops.movement.views import BIJECTIONS, VIEWS, broadcast_index, permutation
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.support.lazy import cached_property

from .analysis import GENERATED, is_given, stays
from .group import Computed, Group
from .overwrites import with_fresh_fills
from .profit import TILES, Profit, Requests, Use, is_hoisted, joins_rows
from .reductions import (
    add_statistics,
    join_contraction,
    join_reduction,
    join_routine,
    join_scan,
    nest_reduction,
    routine_fits,
)
from .updates import with_joined_updates
from .walk import from_results
from .windows import known_position

_MAX_PEELED_VIEWS = 4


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


class _Fusion:
    def __init__(self, function: Function, max_cycles: int, target: Target) -> None:
        self.function, self.target = function, target
        self.profit = Profit(function, max_cycles, target)
        self.analysis = self.profit.analysis
        self.results = set(function.results)
        # What runs once reads these from memory, so that layers with other scales share kernels.
        self.factors = set() if function.arguments else _literal_factors(function) - self.results
        self.requests: dict[Value, Requests] = {}
        self.groups: dict[Value, Group] = {}

    @cached_property
    def order(self) -> dict[Op, int]:
        return {op: at for at, op in enumerate(self.function.ops)}

    @cached_property
    def staying_readers(self) -> dict[Value, list[Op]]:
        return users_in(filter(stays, self.function.ops))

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
        if value not in self.analysis.in_memory and self.profit.fits(op, requests):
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
            and self.profit.fits(op, requests)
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
            self.request(group, source, Use(group.axes_in(source.index), contracted=True))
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
        use = Use(frozenset(group.extents))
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
            self.request(group, element, Use(frozenset(group.extents)))

    def request(self, group: Group, element: IndexedValue, use: Use) -> None:
        self.profit.unplaced[group].add(element.value)
        uses = self.requests.setdefault(element.value, {})
        earlier = uses.get((group, element), use)
        contracted, weights = use.contracted or earlier.contracted, use.weights or earlier.weights
        uses[group, element] = Use(use.loops | earlier.loops, contracted, weights)

    def compute(self, group: Group, element: IndexedValue, use: Use) -> None:
        op, index = element.value.op, element.index
        assert op is not None
        reduced: tuple[str, ...] = ()
        uses: list[Use] = []  # of the sources, where they differ from this one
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
            op.name == "graph.reduce" and group.reduced and not joins_rows(group, op, element, use)
        ):
            reduced, sources = nest_reduction(group, op, index)
            uses = [Use(use.loops.union(reduced))]
        elif op.name == "graph.reduce":
            reduced, sources = join_reduction(group, op, index)
            uses = [use._replace(loops=group.kept.union(reduced))]
        elif op.name == "graph.scan":
            reduced, sources = join_scan(group, op, index)
            uses = [use._replace(contracted=True)]
        elif op.name in CONTRACTIONS:
            is_outer = not group.contraction
            reduced, sources = join_contraction(group, op, index)
            uses = [Use(group.axes_in(source.index), contracted=True) for source in sources]
            if is_outer and group.is_tiled:
                uses[0] = Use(uses[0].loops, weights=TILES)
            elif is_outer and (op.name == "graph.attend" or self.analysis.weighs_by_softmax(op)):
                uses[0] = Use(uses[0].loops, weights=op.name)
        else:
            sources = [IndexedValue(x, broadcast_index(index, x.tensor.shape)) for x in op.operands]
        existing = []
        for source, source_use in zip(sources, uses or [use] * len(sources), strict=True):
            source = group.simplified(source, element.where)
            own = source.where[len(element.where) :]
            if not any(group.ranges.nonnegative(-1 - condition) for condition in own):
                existing.append(source)
                self.request(group, source, source_use)
        self.profit.unplaced[group].discard(element.value)
        group.steps.append(Computed(element, existing, reduced))
        if op.name not in (*VIEWS, *GENERATED):
            # A GPU's thread has few elements over which to spread a scalar's cost.
            is_shared = is_hoisted(element, use) and not self.target.is_simt
            group.cycles += 1 if is_shared else op_cycles(op)


def _gather_sources(group: Group, op: Op, element: IndexedValue) -> list[IndexedValue]:
    (x, positions), index = op.operands, element.index
    first = op["axis"] % x.tensor.rank
    end = first + positions.tensor.rank
    position = IndexedValue(positions, index[first:end], element.where)
    ranges, size = group.ranges.assuming(*element.where), x.tensor.shape[first]
    read, at = list[IndexedValue](), formula_of(positions, position.index, ranges)
    if at is None or not ranges.within(at, size):
        read, at = _position(group, position, size - 1)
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
    # An index that is repeated may be so zero times, and then nothing has checked it.
    known = known_position(element.value) if element.value.tensor.is_static else None
    return ([element], group.position(element, most)) if known is None else ([], known)
