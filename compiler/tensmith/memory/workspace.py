"""Where the slots that `plan-memory` gave out lie in the workspace.

Sizes are symbolic, so a slot has no fixed length: at each call it is as long as its largest tenant.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from tensmith.analysis.liveness import Lifetimes, check_places
from tensmith.passes.discardable import NEEDED, SLOTS, is_launch
from tensmith_dialect import sizes
from tensmith_dialect.ir import Function, Value
from tensmith_dialect.ops.flow import run_time_names
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.sizes import Size
from tensmith_runtime.executable import ALIGNMENT

# A CPU holds a load back behind a store to the same place in another page, as a residual's is
# behind the result's. So no slot is a whole number of pages long. The gap suits a GPU's segments.
_PAGE, _STAGGER = 4096, 256
_MAX_TERMS = 16  # more than a model with a few sizes has in its whole workspace


def workspace_layout(function: Function) -> tuple[dict[Value, Size], Size]:
    """The offset in bytes of each owner in the workspace, and the length of the whole. For an owner
    on the heap, it is the number of its slot."""
    lifetimes, tenants = Lifetimes(function), dict[int, list[Value]]()
    results = {lifetimes.owner(x): at for at, x in enumerate(function.results)}
    places = {donor: f"result {at}" for donor, at in lifetimes.donated.items()}
    for op in filter(is_launch, function.ops):
        for value, slot in zip(op.results, op[SLOTS], strict=True):
            if lifetimes.owner(value) is value and slot >= 0:
                tenants.setdefault(slot, []).append(value)
                places[value] = f"slot {slot}"
            elif value in results:
                places[value] = f"result {results[value]}"
    check_places(lifetimes, places)
    heap: dict[Value, Size] = {
        x: at for at in tenants for x in tenants[at] if x in lifetimes.on_heap
    }
    planned = ([x for x in values if x not in heap] for _, values in sorted(tenants.items()))
    slots, lengths, bytes_of = [*filter(None, planned)], list[Size](), bytes_in(lifetimes)
    for values in slots:
        longest = longest_of([*dict.fromkeys(map(bytes_of, values))], Ranges())
        is_pages = longest != 0 and sizes.divide(longest, _PAGE)[1] == 0
        lengths.append(sizes.round_up(longest, ALIGNMENT) + is_pages * _STAGGER)
    *starts, end = _running_totals(lengths)
    offsets = {value: at for values, at in zip(slots, starts, strict=True) for value in values}
    return offsets | heap, end


def bytes_in(lifetimes: Lifetimes) -> Callable[[Value], Size]:
    """Those of a tensor. An owner has none in a call that leaves out every launch that touches it,
    if the sizes that say so are known by the time that it gets its memory."""
    optional = (op for op in lifetimes.time if NEEDED in op.attributes)
    needs = {x: [op[NEEDED]] for op in optional for x in op.results if lifetimes.owner(x) is x}
    for op in lifetimes.time if needs else ():
        for owner in needs.keys() & map(lifetimes.owner, op.operands):
            needs[owner].append(op.attributes.get(NEEDED, 1))
    later, shares = set(run_time_names(lifetimes.function) if needs else ()), dict[Value, Size]()
    for x, needed in needs.items():
        unknown = later - sizes.names(needed[0]) if x in lifetimes.on_heap else later
        if 1 not in needed and unknown.isdisjoint(sizes.names_of(needed)):
            shares[x] = longest_of([*dict.fromkeys(needed)], Ranges())
    return lambda value: shares.get(value, 1) * value.tensor.bytes


def longest_of(lengths: Sequence[Size], ranges: Ranges) -> Size:
    """A balanced tree of maxima, since whatever reads a size recurses on its depth."""
    if len(lengths) == 1:
        return ranges.simplify(lengths[0])
    halves = lengths[: len(lengths) // 2], lengths[len(lengths) // 2 :]
    return ranges.simplify(sizes.maximum(*(longest_of(half, ranges) for half in halves)))


def _running_totals(lengths: Sequence[Size]) -> Iterator[Size]:
    """The sums of the first 0, 1, 2, ... lengths.

    Spelled out, n unlike lengths would take n^2 terms. So a sum of many terms is wrapped in
    max(sum, 0), one atom that later totals share, and carried to the next level as in counting.
    """
    levels: list[Size] = []
    yield 0
    for carry in lengths:
        for at, held in enumerate((*levels, 0)):
            levels[at : at + 1] = [held + carry]
            if len(sizes.terms(levels[at])) <= _MAX_TERMS:
                break
            carry, levels[at] = sizes.maximum(levels[at], 0), 0
        yield sizes.total(levels)
