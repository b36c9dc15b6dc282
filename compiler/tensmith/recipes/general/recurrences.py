"""Tells a kernel that has no more independent work than its points."""

from __future__ import annotations

from tensmith.analysis.kernel import Kernel
from tensmith.kernel.gpu.vector_access import cycles_of
from tensmith_dialect.ir import Op
from tensmith_dialect.ops import flow
from tensmith_dialect.sizes import Size

from .nest import Nest


def recurrences_in(kernel: Kernel) -> Size | None:
    """The number of its points, if each is a loop over scalars in which at least half of the
    arithmetic waits for the step before. The rest hides in the latency of that half."""
    loops = [op for op in kernel.ops if op.name in (flow.REPEAT, flow.FOR, flow.WHILE)]
    if len(loops) != 1:
        return None
    nest, (body,) = Nest(kernel, keeps=False), loops[0].regions
    if {*kernel.extents} - nest.single != {*nest.parallel}:
        return None
    carried, waiting, free = {*flow.carried_by(loops[0])}, dict[Op, None](), list[Op]()
    for op in body.walk():
        carried.update(x for region in op.regions for x in region.arguments)
        needs = kernel.needs[op]
        if op.name == "kernel.load" or carried & {*op.operands} or waiting.keys() & needs:
            waiting[op] = None
        else:
            free.append(op)
    return kernel.count(nest.parallel) if cycles_of(waiting) >= max(cycles_of(free), 1) else None
