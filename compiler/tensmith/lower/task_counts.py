"""Has the host pass a CPU's kernel its counts of tasks that depend on the number of threads.

They take a dozen divisions, which the host has made already to start the launch. In the kernel they
were an eighth of LLVM's time, and each task would make them again.
"""

from __future__ import annotations

from tensmith_dialect import sizes
from tensmith_dialect.ir import Function
from tensmith_dialect.ops.loop import WORKERS

from .reciprocals import passing


def with_task_counts(kernel: Function) -> Function:
    """Its ops stay as they are, for the proofs. `legalize` takes the passed value for an index."""
    passed = set(kernel.attributes["loop.sizes"])
    if WORKERS not in passed:
        return kernel
    indices = dict.fromkeys(op["of"] for op in kernel.body.walk() if op.name == "loop.index")
    counts = [x for x in indices if {WORKERS} <= sizes.names(x) <= passed and sizes.clamps_in(x)]
    return (
        passing(kernel, {f"$passed{at}": x for at, x in enumerate(counts)}, {})
        if counts
        else kernel
    )
