"""Which recipe a kernel needs. The general one takes what fits none of the special ones."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tensmith.passes.discardable import ALGORITHM
from tensmith.targets.dot_instructions import needs_register_tile
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.kernels.verifier import WHOLE_OPS
from tensmith_dialect.ops import ROUTINES
from tensmith_dialect.ops.kernel import is_routine

from .tiles import tiled_products

if TYPE_CHECKING:
    from .kernel import Kernel

# Up to an 8 x 8 window, the direct recipe reduces in registers, and neighbours share their loads.
UNROLLED_POOL = 64
RANGED = "ranged"
_RUN_UNIT = 64  # elements of any type that fill whole vectors


def fits_special_recipe(kernel: Kernel) -> bool:
    if kernel.has_stores or kernel.has_control_flow:
        return False
    if kernel.routine:
        return not kernel.sums and _routine_fits(kernel)
    if len(kernel.writes) - len(kernel.statistic_writes) > 1 and not _siblings_fit(kernel):
        return False
    if kernel.statistics and not _statistics_fit(kernel):
        return False
    if not kernel.sums:
        return True
    *before, last = kernel.sums
    if last.name == "kernel.scan":
        is_trivial = kernel.count(kernel.summed) == 1 or kernel.op.result.tensor.count == 0
        return not before and (kernel.writes_summed_axes or is_trivial)
    if before and (last.name == "kernel.winograd" or kernel.multiplies_pairs):
        return False
    products = [op for op in before if op.name == "kernel.contract"]
    inner = products[:1] if last.name != "kernel.reduce" else []
    rows = [op for op in before if op not in inner]
    if any(op.name != "kernel.reduce" or kernel.over[op] != kernel.summed for op in rows):
        return False
    if last.name == "kernel.reduce":
        return True
    # The values, the mask and the scores' factors need no sum, and the epilogue only the last.
    others = [*last.operands[1:], *(x for op in inner for x in op.operands), kernel.root]
    used = {x for value in others for op in kernel.cone(value) for x in op.operands}
    return (
        not (rows and last.name == "kernel.attend")
        and all(op.result not in used and op.result not in others for op in before)
        and all(set(kernel.over[op]).isdisjoint(kernel.summed) for op in inner)
        and all(op.result.type == last.result.type for op in inner)
        and not kernel.writes_summed_axes
    )


def _siblings_fit(kernel: Kernel) -> bool:
    """A map's results have the same axes. A reduction's have whole rows, or one element of each."""
    every, summed = kernel.axes_in(kernel.write), set(kernel.summed)
    return (
        all(op.name == "kernel.reduce" for op in kernel.sums)
        and all(kernel.axes_in(write) == every - summed for write in kernel.row_writes)
        and not any(map(kernel.positions_in, kernel.writes))
    )


def _statistics_fit(kernel: Kernel) -> bool:
    """They are written as they are, and attention's result beside them."""
    return (
        kernel.write not in kernel.statistic_writes
        and kernel.used_by(kernel.root).isdisjoint(op.result for op in kernel.statistics)
        and not any(map(kernel.positions_in, kernel.statistic_writes))
    )


def _routine_fits(kernel: Kernel) -> bool:
    """Each write follows the routine, at the points where that gives its elements. One without
    an epilogue has its results written as they are, and all of them."""
    routines = [op for op in kernel.ops if is_routine(op)]
    if len(routines) != 1 or routines[0].name not in ROUTINES:
        return False
    taken = [x.operands[0] for write in kernel.writes for x in kernel.elements_in(write)]
    if not ROUTINES[routines[0].name].epilogue and tuple(taken) != routines[0].results:
        return False
    for write in kernel.writes:
        elements = kernel.elements_in(write)
        if len({(x["at"], x.operands[0].tensor.shape) for x in elements}) != 1:
            return False
        at, shape = elements[0]["at"], elements[0].operands[0].tensor.shape
        axes = [sizes.as_atom(index) or "" for index in at if index != 0]
        extents = [kernel.extents.get(sizes.as_atom(x) or "") if x != 0 else 1 for x in at]
        is_plain = write.operands[0].op is elements[0] and write["at"] == at
        if (
            len(set(axes)) != len(axes)
            or extents != list(shape)
            or not kernel.depends[write].issubset(axes)
            or not (is_plain or ROUTINES[routines[0].name].epilogue)
        ):
            return False
    return True


def finds_extremes(kernel: Kernel, write: Op, x: Value) -> bool:
    """Whether it writes the greatest of x's bits, as integers, along one axis of whole vectors."""
    reduce = write.operands[0].op
    if not (reduce and reduce.name == "kernel.reduce" and reduce["kind"] == "max"):
        return False
    (terms,), axes = reduce.operands, kernel.over[reduce]
    is_bits = terms.op is not None and terms.op.name == "graph.bitcast" and x in terms.op.operands
    length = kernel.count(axes)
    is_whole = isinstance(length, int) and length > 0 and length % _RUN_UNIT == 0
    return is_bits and terms.tensor.element.is_integer and len(axes) == 1 and is_whole


def _is_ranged(kernel: Kernel) -> bool:
    """Whether it writes a product, and otherwise only the extremes of runs of its columns."""
    if kernel.has_stores or kernel.has_control_flow or kernel.routine or not kernel.row_writes:
        return False
    if [op.name for op in kernel.sums[:1]] != ["kernel.contract"] or len(kernel.full_writes) > 1:
        return False
    product, *reduces = kernel.sums
    run, (a, b) = kernel.written_axes()[-1], map(kernel.axes_of, product.operands)
    written, used = kernel.axes_in(kernel.write), kernel.used_by((kernel.root, *product.operands))
    return (
        run in a ^ b
        and kernel.stride(kernel.write, run) == 1
        and written.isdisjoint(kernel.over[product])
        and {op.result for op in reduces} == {op.operands[0] for op in kernel.row_writes}
        and all(kernel.over[op] == (run,) and op.result not in used for op in reduces)
        and all(kernel.axes_in(op) == written - {run} for op in kernel.row_writes)
        and all(finds_extremes(kernel, op, kernel.root) for op in kernel.row_writes)
        and not any(map(kernel.positions_in, kernel.writes))
    )


def family_of(kernel: Kernel) -> str:
    if len(kernel.op.results) > 1 and _is_ranged(kernel):
        return RANGED
    if tiled_products(kernel):
        return "tiled"
    if not fits_special_recipe(kernel):
        if any(op.name in WHOLE_OPS for op in kernel.ops):
            raise CompileError(
                "no recipe fits this kernel: a scan or an op on whole tensors has it to itself, "
                "and each write follows that op at the points where it gives its elements",
                kernel.op.location,
            )
        return "general"
    if kernel.routine:
        return ROUTINES[kernel.routine.name].family(kernel.routine)
    match [op.name.removeprefix("kernel.") for op in kernel.sums]:
        case []:
            return "map"
        case ["scan"]:
            return "scan"
        case ["contract"] | ["reduce"] if len(kernel.writes) == 1 and _is_direct(kernel):
            return "direct"
        case ["contract"]:
            return "contraction"
        case ["winograd"]:
            return "winograd"
        case [*_, "reduce"]:
            return "reduction"
    return "attention"


def _is_direct(kernel: Kernel) -> bool:
    """Whether its one sum has a fixed length, and is either stated to be direct or runs best along
    the result's last axis."""
    (op,), last = kernel.sums, kernel.written_axes()[-1:]
    lengths = [kernel.extents[axis] for axis in kernel.summed]
    taps = sizes.limit(sizes.product(lengths))
    if not last or not all(isinstance(n, int) for n in lengths) or not taps:
        return False
    if ALGORITHM in op.attributes:
        return op[ALGORITHM] == "direct" and not kernel.writes_summed_axes
    if needs_register_tile(op.attributes.get("instruction")):
        return False
    reads = [read for operand in op.operands for read in kernel.reads(operand)]
    # A window slides where one index has both a summed axis and another.
    mixed = [sizes.names(at).intersection(kernel.extents) for read in reads for at in read["at"]]
    slides = any(axes & kernel.all_summed and axes - kernel.all_summed for axes in mixed)
    in_vectors = slides and all(kernel.stride(read, last[0]) in (0, 1, 2) for read in reads)
    if op.name == "kernel.contract":  # no operand can be broadcast across a register tile
        a, b = map(kernel.axes_of, op.operands)
        is_window = slides or taps <= op["block"]
        return is_window and (last[0] in a & b or in_vectors) and (a <= b or b <= a)
    return taps <= UNROLLED_POOL and not kernel.writes_summed_axes and in_vectors
