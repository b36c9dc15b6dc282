"""Where the slots that `plan-memory` gave out lie in the workspace.

Sizes are symbolic, so a slot has no fixed length: at each call it is as long as its largest tenant.
"""

from __future__ import annotations

from tensmith_dialect import sizes
from tensmith_dialect.ir import Function, Value
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.sizes import Size
from tensmith_runtime.executable import ALIGNMENT

from ..plan.notes import SLOTS, is_launch
from .liveness import Lifetimes, check_places

# A CPU holds a load back behind a store to the same place in another page, as a residual's is
# behind the result's. So no slot is a whole number of pages long. The gap suits a GPU's segments.
_PAGE, _STAGGER = 4096, 256


def workspace_layout(function: Function) -> tuple[dict[Value, Size], Size]:
    """The offset in bytes of each owner in the workspace, and the length of the whole."""
    lifetimes, tenants = Lifetimes(function), dict[int, list[Value]]()
    results = {lifetimes.owner(x): at for at, x in enumerate(function.results)}
    places = {donor: f"result {at}" for donor, at in lifetimes.donated.items()}
    for op in filter(is_launch, function.body.ops):
        for value, slot in zip(op.results, op[SLOTS], strict=True):
            if lifetimes.owner(value) is value and slot >= 0:
                tenants.setdefault(slot, []).append(value)
                places[value] = f"slot {slot}"
            elif value in results:
                places[value] = f"result {results[value]}"
    check_places(lifetimes, places)
    offsets, ranges = dict[Value, Size](), Ranges()
    end: Size = 0
    for _, values in sorted(tenants.items()):
        longest: Size = 0
        for length in dict.fromkeys(value.tensor.bytes for value in values):
            longest = ranges.simplify(sizes.maximum(longest, length))
        offsets |= dict.fromkeys(values, end)
        is_pages = longest != 0 and sizes.divide(longest, _PAGE)[1] == 0
        end += sizes.round_up(longest, ALIGNMENT) + is_pages * _STAGGER
    return offsets, end
