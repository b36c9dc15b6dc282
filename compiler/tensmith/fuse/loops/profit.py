"""Whether a loop is faster inside its kernel than as the host's loop of launches."""

from __future__ import annotations

from tensmith.analysis.cost import op_cycles
from tensmith.passes.discardable import is_node
from tensmith.targets import Target
from tensmith_dialect import sizes
from tensmith_dialect.ops import definition_of
from tensmith_dialect.sizes import Size

from .draft import Draft
from .terms import Declined, Term

# A launch on a CPU, in scalar instructions of which a core takes three in a cycle.
_LAUNCH = 120


def require_profit(draft: Draft, target: Target) -> None:
    """A launch on a GPU costs more than any step that fits in a kernel."""
    if target.is_simt or draft.is_flat:
        return
    if not draft.lanes and draft.cycles > _host_cycles(draft):
        raise Declined("its step is faster in vectors than unrolled into scalars")
    if any(sizes.smallest(x) >= target.page_bytes for x in row_lengths(draft)):
        raise Declined("each step reads whole pages, which a kernel would cross at a long stride")


def _host_cycles(draft: Draft) -> int:
    """Each carried tensor and each sum takes a launch, and a short tensor a few vectors."""
    ops = [op for op in draft.nest.ops if is_node(op)]
    sums = sum(definition_of(op.name).form in ("reduction", "contraction") for op in ops)
    return _LAUNCH * (len(draft.nest.carried) + sums) + 3 * sum(map(op_cycles, ops))


def row_lengths(draft: Draft) -> list[Size]:
    """In bytes, of the rows that lie in one piece and that each step takes another of."""

    def is_row(access: Term) -> bool:
        moving = [
            sizes.names(at) & {draft.loop.step, *draft.lanes} for at in access.attributes["at"]
        ]
        last = next((names for names in reversed(moving) if names), set[str]())
        return draft.loop.step in access.mentions and draft.loop.step not in last

    return [
        x.element.bytes * sizes.product(n for name, n in draft.lanes.items() if name in x.mentions)
        for x in draft.terms
        if "at" in x.attributes and is_row(x)
    ]
