"""A sort or a top-k is a sort of short runs, and then merges. Threads share both, even in one row.

The number of launches cannot follow a symbolic length. So all runs merge at once where a task has
the scratch memory for that, and else in as many rounds as the longest axis would need. A merge that
finds one run is a copy.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensmith.targets import Target
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.routines.sorting import WHOLE, selection_of
from tensmith_dialect.sizes import Size

# A run fills half a MiB of scratch. Picking a few from a run is ten times as quick.
_RUN, _PICKING_RUN, _FEW_KEPT = 1 << 15, 1 << 17, 256
# A merge without scratch searches every other run for each element, so it takes few at a time.
_MERGED_RUNS, _ROUNDS = 16, 5


def in_runs(target: Target, b: Builder, op: Op, x: Value) -> Sequence[Value]:
    shape, axis = x.tensor.shape, op["axis"] % x.tensor.rank
    length, rows = shape[axis], sizes.product((*shape[:axis], *shape[axis + 1 :]))
    descending, keep = selection_of(op)
    runs = _runs(rows, keep, target)
    runs = [*(run for run in runs if not isinstance(length, int) or run < length), WHOLE]
    how = {"axis": axis, "descending": descending, "keep": keep}
    step = b.create("routine.sort_runs", [x], {**how, "run": runs[0]})
    for run in runs[1:]:
        merging = {**how, "run": run, "length": length, "sorted": step["run"]}
        step = b.create("routine.merge_runs", step.results, merging)
    return step.results


def _runs(rows: Size, keep: Size, target: Target) -> Sequence[int]:
    if target.longest_sort:
        return [target.longest_sort * _MERGED_RUNS**step for step in range(_ROUNDS)]
    if isinstance(rows, int) and rows >= 4 * target.parallel_tasks:  # whole rows share out evenly
        return []
    return [_PICKING_RUN if isinstance(keep, int) and keep <= _FEW_KEPT else _RUN]
