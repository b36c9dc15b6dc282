"""The kernel dialect: what fusion makes.

A kernel has named axes. Every value in its region is a scalar (a tensor of rank 0) that is a
function of some of those axes: a read depends on the axes in its index, a pointwise graph op on
those of its operands, and a reduction on its operand's less the ones that it reduces. Softmax is

    %x = kernel.read %in {at = ["$i", "$j"]}
    %m = kernel.reduce %x {kind = "max", axes = ["$j"]}       // a function of $i alone
    ...
    kernel.write %y {at = ["$i", "$j"]}

An op that reduces no axes, such as a sort, stands in a kernel as it does in the graph. Its
operands are tabulated from scalars, and scalars are taken from its results. Neither kind of tensor
is ever in memory. One that is only a step of a graph op has a name that starts with `routine.`.

    %rows = kernel.tabulate %x {axes = ["$i", "$j"]} : tensor<8x100xf32>
    %sorted, %order = routine.sort_runs %rows {keep = 100, run = 100}
    %y = kernel.element %sorted {at = ["$m", "$n"]}

Loops, branches and calls on scalars stand in a kernel as they do in a graph, and each point runs
them for itself. A loop's `index` can stand in an index, as can a value that `kernel.let` names.

A result has either one `kernel.write` at the region's end, or any number of `kernel.store`s. The
stores and `kernel.load`s of a point happen in their order, and no point may touch a cell that
another stores. A stored result starts as its `into` operand, which is then read by loads alone.
With `into = [-1, 0]`, this gives the last sum and every running sum of each column:

    %last = graph.repeat {index = "$t", steps = "T"} iter_args(%sum = %zero) {
      %x = kernel.load {result = 1, at = ["$t", "$j"]} : tensor<f32>
      %next = graph.add %sum, %x
      kernel.store %next {result = 1, at = ["$t", "$j"]}
      graph.yield %next
    }
    kernel.write %last {at = ["$j"]}
"""

from __future__ import annotations

from collections.abc import Sequence

from tensmith_dialect.attributes import (
    BOOL,
    INTEGER,
    INTEGERS,
    POSITIVE,
    SIZE,
    SIZES,
    STRING,
    STRINGS,
    Attribute,
    choice,
)
from tensmith_dialect.definition import SETTINGS, Definition
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Attributes, Block, Op
from tensmith_dialect.site import Site
from tensmith_dialect.types import FLOATS, I1, I32, I64, NUMBERS, ORDERED, TensorType, Type

from .layers.winograd import TILE
from .products.contraction import IN_TILES, STATISTICS, ZERO_NAN_ROWS
from .reductions.reduction import BLOCK, PRIMITIVE_KINDS
from .reductions.scan import SCANNING, scanned_element

STATISTIC = "kernel.statistic"
# The ops that run along the kernel's axes that they name.
OVER_AXES = (
    *(f"kernel.{name}" for name in ("reduce", "scan", "contract", "attend", "winograd")),
    STATISTIC,
)
# Sizes that all have to be at least 0 for something to hold.
WHERE = SIZES.optional(())
WRITE, STORE, LOAD = "kernel.write", "kernel.store", "kernel.load"
INTO = Attribute(
    "an operand's position, or a list with one or -1 for each result",
    lambda value: value if type(value) is int else INTEGERS.convert(value),
).optional()


def is_routine(op: Op) -> bool:
    """Whether an op in a kernel is a graph op on whole tensors."""
    sources = (value.op for value in op.operands)
    return op.name.startswith(("graph.", "routine.")) and any(
        x and x.name == "kernel.tabulate" for x in sources
    )


def overwritten(attributes: Attributes) -> dict[int, int]:
    """For each result of a kernel or a launch that has an `into` operand, that one's position."""
    into = attributes.get("into")
    listed = () if into is None else (into,) if isinstance(into, int) else into
    return {result: operand for result, operand in enumerate(listed) if operand >= 0}


def check_into(site: Site, results: Sequence[TensorType]) -> None:
    """A result may be an operand with some cells replaced, in the same memory."""
    into, pairs = site["into"], overwritten(site.attributes)
    if isinstance(into, int) and (into < 0 or site.types[into:][:1] != results[:1]):
        raise CompileError("'into' must be the position of an operand of its first result's type")
    if isinstance(into, tuple) and not (
        len(pairs) == len(set(pairs.values()))
        and 0 < len(into) <= len(results)
        and min(into) >= -1
        and all([*site.types[at:][:1]] == [results[result]] for result, at in pairs.items())
    ):
        raise CompileError("'into' must list -1 or another operand of its type for each result")


def results_touched(body: Block, count: int) -> dict[Op, int]:
    """Each load, store and write of a kernel with so many results, with its result's position."""
    touched = {op: op["result"] for op in body.walk() if op.name in (LOAD, STORE)}
    written = (result for result in range(count) if result not in touched.values())
    return touched | dict(zip((op for op in body.ops if op.name == WRITE), written, strict=False))


def _scalars(site: Site) -> list[TensorType]:
    if any(type.rank for type in site.tensors):
        raise CompileError("its operands must have rank 0")
    return site.tensors


def _infer_compute(site: Site) -> Sequence[Type]:
    (body,) = site.regions
    if [argument.type for argument in body.arguments] != site.tensors:
        raise CompileError("its region's arguments must have its operands' types")
    if len(site["axes"]) != len(site["extents"]) or len(set(site["axes"])) != len(site["axes"]):
        raise CompileError("it needs one extent for each of its distinct axes")
    writes = [op for op in body.walk() if op.name == WRITE]
    check_into(site, results := site.declared_tensors())
    touched = results_touched(body, len(results))
    stored = {at for op, at in touched.items() if op.name == STORE}
    if missing := set(touched.values()).difference(range(len(results))):
        raise CompileError(f"it has no result {min(missing)} to load or store")
    if unstored := {at for op, at in touched.items() if op.name == LOAD} - stored:
        raise CompileError(f"it loads result {min(unstored)}, which it never stores")
    are_last = writes == [*body.ops[len(body.ops) - len(writes) :]]
    if not are_last or len(writes) + len(stored) != len(results):
        but = " that it does not store" * bool(stored)
        raise CompileError(f"its region must end in one kernel.write for each result{but}")
    for op, at in touched.items():
        element, result = (*op.operands, *op.results)[0].tensor.element, results[at]
        if (result.rank, result.element) != (len(op["at"]), element):
            verb, where = op.name.removeprefix("kernel."), "from" if op.results else "to"
            raise CompileError(f"it {verb}s {element} at {list(op['at'])} {where} a {result}")
    return results


def _infer_load(site: Site) -> TensorType:
    if (type := site.declared_tensor()).rank:
        raise CompileError("its result must have rank 0")
    return type


def _infer_read(site: Site) -> TensorType:
    (source,) = site.tensors
    if len(site["at"]) != source.rank:
        raise CompileError(f"it needs {source.rank} indices for a {source}")
    return source.stored.with_shape(())


def _infer_tabulate(site: Site) -> TensorType:
    table = site.declared_tensor()
    if (table.rank, table.element) != (len(site["axes"]), site.element(_scalars(site))):
        raise CompileError(f"a {table} needs {table.rank} axes, and a value of its element type")
    return table


def _infer_let(site: Site) -> Sequence[Type]:
    if site.element(_scalars(site)) is not I64:
        raise CompileError("an index must be i64")
    return []


def _infer_scan(site: Site) -> TensorType:
    if len(site["axes"]) != 1:
        raise CompileError("it runs along one axis")
    return TensorType(_scalars(site)[0].shape, scanned_element(site))


def _infer_contract(site: Site) -> TensorType:
    element = site.element(_scalars(site), NUMBERS)
    if site["pairs"] and element is not I32:
        raise CompileError("pairs are held in i32")
    return TensorType((), element)


def _infer_attend(site: Site) -> TensorType:
    score, value, *mask = _scalars(site)
    if any(each.element is not I1 for each in mask) or site["block"] % 64 or site["block"] > 4096:
        raise CompileError("it needs an i1 mask, and a block that is a multiple of 64 up to 4096")
    if site["partial"] and site["zero_nan_rows"]:
        raise CompileError("'zero_nan_rows' belongs to the division, which 'partial' leaves out")
    return TensorType((), site.element([score, value], FLOATS))


def _infer_statistic(site: Site) -> TensorType:
    score, *mask = _scalars(site)
    if any(each.element is not I1 for each in mask):
        raise CompileError("it needs an i1 mask")
    return TensorType((), site.element([score], FLOATS))


def _infer_winograd(site: Site) -> TensorType:
    image, filters, *position = _scalars(site)
    if site.element(position) is not I64 or len(site["axes"]) != 4:
        raise CompileError("it needs an i64 row and column, and 4 axes")
    return TensorType((), site.element([image, filters], FLOATS))


CHAIN = 256  # the steps of a contraction in one chain of FMAs
_PRODUCT = {"axes": STRINGS, "block": POSITIVE.optional(CHAIN), "instruction": STRING.optional()}

# fmt: off
OPS = (
    Definition("kernel.compute",
               "A fused kernel: an index space, a scalar region, and a schedule. `into` names an "
               "operand that the first result starts as, so unwritten elements keep that "
               "operand's values. A list names such an operand, or -1, for each result.",
               ("inputs*",), _infer_compute,
               attributes={"axes": STRINGS, "extents": SIZES, "into": INTO,
                           "schedule": SETTINGS.optional()},
               regions=1),
    Definition("kernel.read",
               "An input's element or quantized byte, or 0 where some size in `where` is negative.",
               ("input",), _infer_read, attributes={"at": SIZES, "where": WHERE}),
    Definition(WRITE, "Stores a result of the kernel at every point of the axes in `at`.",
               ("value",), lambda site: _scalars(site)[:0], attributes={"at": SIZES}, effects=True),
    Definition(STORE,
               "Changes a cell of a result, unless some size in `where` is negative. It may stand "
               "in a loop or a branch.",
               ("value",), lambda site: _scalars(site)[:0],
               attributes={"result": INTEGER.optional(0), "at": SIZES, "where": WHERE},
               effects=True),
    Definition(LOAD,
               "The current value of an element of a result, or 0 if a size in `where` is "
               "negative.",
               (), _infer_load,
               attributes={"result": INTEGER.optional(0), "at": SIZES, "where": WHERE}),
    Definition("kernel.tabulate", "The tensor of a value at every point of these axes.",
               ("value",), _infer_tabulate, attributes={"axes": STRINGS}),
    Definition("kernel.element", "An element of a result of an op on tabulated operands.",
               ("result",), _infer_read, attributes={"at": SIZES}),
    Definition("kernel.index", "The value of an index expression.", (),
               lambda site: TensorType((), I64), attributes={"of": SIZE}),
    Definition("kernel.holds", "Whether no size in `where` is negative.", (),
               lambda site: TensorType((), I1), attributes={"where": SIZES}),
    Definition("kernel.let", "Names a value, so that later indices can use it.", ("index",),
               _infer_let, attributes={"name": STRING}, effects=True),
    Definition("kernel.reduce",
               "Reduces over axes in the fixed order: blocks of `block` elements as 32 lanes and "
               "a tree, and then the blocks pairwise.",
               ("value",), lambda site: TensorType((), site.element(_scalars(site), ORDERED)),
               attributes={"kind": choice(*PRIMITIVE_KINDS), "axes": STRINGS,
                           "block": BLOCK}),
    Definition("kernel.scan", "As graph.scan, along one axis, on which its result still depends.",
               ("value",), _infer_scan, attributes={**SCANNING, "axes": STRINGS}),
    Definition("kernel.contract",
               "Sums a * b over axes: a chain of FMAs in each block, and the blocks in order. "
               "With an `instruction`, tensor cores or a CPU's bf16 dots do it in their own way. "
               "With `pairs`, it multiplies as loop.dot_pairs does. With `in_tiles`, it may give "
               "+0 for -0.",
               ("a", "b"), _infer_contract,
               attributes={**_PRODUCT, "pairs": BOOL.optional(False), **IN_TILES}),
    Definition("kernel.attend",
               "Sums value * softmax(score) over axes, by online softmax over blocks, leaving out "
               "the points where the mask is false. If `partial`, it sums value * exp(score - "
               "maximum), and leaves the division to another kernel.",
               ("score", "value", "mask?"), _infer_attend,
               attributes={**_PRODUCT, **ZERO_NAN_ROWS, "partial": BOOL.optional(False)}),
    Definition(STATISTIC,
               "A row's maximum, or its sum of exp(score - maximum), as the kernel.attend beside "
               "it finds them for the same score, mask and axes.",
               ("score", "mask?"), _infer_statistic,
               attributes={"kind": choice(*STATISTICS), "axes": STRINGS}),
    Definition("kernel.winograd",
               "The element of graph.winograd's result at a row and a column. The axes count a "
               "patch's products, the channels, and the image's rows and columns.",
               ("image", "filters", "row", "column"), _infer_winograd,
               attributes={"axes": STRINGS, "tile": TILE} | _PRODUCT),
)
# fmt: on
