"""Places intermediate tensors in the workspace, reusing a slot once its tensor is dead."""

from __future__ import annotations

from collections.abc import Sequence

from tensmith.analysis.liveness import Lifetimes
from tensmith.options import Options
from tensmith.passes.discardable import SLOTS, is_launch
from tensmith.passes.manager import define_pass
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder, rewrite
from tensmith_dialect.ir import Module, Op, Value


@define_pass("plan-memory")
def plan_memory(module: Module, options: Options) -> Module:
    """Gives each launch's result a workspace slot, by liveness."""
    lifetimes = Lifetimes(module.entry)
    outside = {*module.entry.arguments, *map(lifetimes.owner, module.entry.results)}
    slots: dict[Value, int] = {}
    lengths: list[int] = []
    # By length. The most recently used, and so the most likely cached, comes last.
    # The slots on the heap are kept apart.
    pools: dict[bool, dict[int, list[int]]] = {False: {}, True: {}}
    is_on_heap: list[bool] = []
    freed: dict[int, list[int]] = {}  # by the time of the last use

    def take_slot(value: Value) -> int:
        length, free = sizes.limit(value.tensor.bytes), pools[value in lifetimes.on_heap]
        if not free or value in lifetimes.rotating:  # its memory moves, so it shares with nothing
            lengths.append(length)
            is_on_heap.append(value in lifetimes.on_heap)
            return len(lengths) - 1
        # The smallest slot that is long enough; failing that, the one that has to grow least.
        nearest = min(free, key=lambda other: (other < length, abs(other - length)))
        slot = free[nearest].pop()
        if not free[nearest]:
            del free[nearest]
        lengths[slot] = max(lengths[slot], length)
        return slot

    for op, time in lifetimes.time.items():
        for value in map(lifetimes.owner, op.results if is_launch(op) else ()):
            if value not in slots and value not in outside:
                slots[value] = take_slot(value)
                if value not in lifetimes.rotating:
                    freed.setdefault(lifetimes.last_use[value], []).append(slots[value])
        for slot in freed.pop(time, ()):
            pools[is_on_heap[slot]].setdefault(lengths[slot], []).append(slot)

    def place(builder: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        stated = {SLOTS: tuple(slots.get(lifetimes.owner(value), -1) for value in op.results)}
        return builder.keep(op, operands, True, **stated) if is_launch(op) else None

    return module.with_functions(rewrite(module.entry, place))
