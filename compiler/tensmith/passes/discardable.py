"""The discardable attributes that hold the plan, such as each node's number and capsule."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensmith.capsules.capsule import GENERATED
from tensmith_dialect.builder import Rule, rewrite
from tensmith_dialect.ir import Function, Module, Op
from tensmith_dialect.ops import DEFINITIONS

NODES, CAPSULE, SLOTS = "plan.nodes", "plan.capsule", "plan.slots"
COPY = "plan.copy"  # on a kernel that only copies: why it is needed
MATERIALIZED = "plan.materialized"  # on a kernel that no other joins
SPLIT = "plan.split"  # on the kernels among which one kernel's sums are shared
NEEDED = "plan.needed"  # on a kernel: 0 for the sizes at which another gives its results, else 1
ALGORITHM = "plan.algorithm"  # on a convolution or a pool, and its sum: the recipe chosen for it
CHANNELS_LAST = "plan.channels_last"  # on an op whose result, if stored, has axis 1 innermost
RECOMPUTED = "plan.recomputed"  # on an op that a gradient runs again, so as not to keep its result
STATED, TUNED = "plan.schedule", "plan.tuned"
AUDIT, REMARK, SCHEDULE = "graph.audit", "graph.remark", "graph.schedule"
_OURS = f"{GENERATED}/"  # how the key of a generated capsule starts
_NODES = {
    name
    for name, definition in DEFINITIONS.items()
    if name.startswith(("graph.", "foreign.")) and definition.form != "structure"
}


def nodes_of(op: Op) -> tuple[int, ...]:
    return tuple(op.attributes.get(NODES, ()))


def scheduled_nodes(function: Function) -> set[int]:
    """Those for which the text states a schedule."""
    return {node for op in function.ops if op.name == SCHEDULE for node in op["nodes"]}


def spans(numbers: Sequence[int]) -> str:
    """0-3, 7"""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][-1] == number - 1:
            runs[-1][1:] = [number]
        else:
            runs.append([number])
    return ", ".join("-".join(map(str, run)) for run in runs)


def is_node(op: Op) -> bool:
    """Whether an op on whole tensors computes something."""
    return op.name in _NODES


def is_external(op: Op) -> bool:
    """Whether another provider runs it. Such an op stays whole, as it is, through every pass."""
    return CAPSULE in op.attributes and not op.attributes[CAPSULE].startswith(_OURS)


def is_launch(op: Op) -> bool:
    return op.name == "loop.launch" or is_external(op)


def rewrite_generated(
    module: Module, rule: Rule, among: Callable[[Op], object] = lambda op: True
) -> Module:
    """`rewrite` over the entry function's ops, except for those of other providers."""
    entry = rewrite(module.entry, rule, among=lambda op: among(op) and not is_external(op))
    return module.with_functions(entry)
