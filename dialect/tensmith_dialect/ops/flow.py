"""Loops and branches over tensors, and sizes that only a run gives.

A region may read the values around it. Tensors pass from a `graph.yield` to the next step, or to
the op's results. A name among the op's `binds` stands for a size that may change as they pass: it
takes that of the first axis on which it stands alone, and stays in scope after the op.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from tensmith_dialect import sizes
from tensmith_dialect.attributes import BOOL, SIZE, STRING
from tensmith_dialect.conditions import Condition
from tensmith_dialect.definition import BINDS, Definition
from tensmith_dialect.errors import CompileError, counted
from tensmith_dialect.ir import Block, Function, Op, Value
from tensmith_dialect.site import Site
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import I1, I64, TensorType

FOR, REPEAT, WHILE, IF = "graph.for", "graph.repeat", "graph.while", "graph.if"
YIELD, CONDITION, BIND, FAIL = "graph.yield", "graph.condition", "graph.bind_size", "graph.fail"
BEGIN, END = "flow.begin", "flow.end"
LOOPS = (FOR, REPEAT, WHILE)
COUNT, FLAG = TensorType((), I64), TensorType((), I1)
# What `flow.begin` gives first. It holds nothing, and an op that takes it belongs to the loop.
STEP = TensorType((0,), I1)

_N = TypeVar("_N", bound=Size)


def initial_of(loop: Op) -> Sequence[Value]:
    return loop.operands[loop.name == FOR :]


def carried_by(loop: Op) -> Sequence[Value]:
    """The carried tensors as a step sees them."""
    return loop.regions[0].arguments[loop.name == FOR :]


def last_step(steps: Size) -> Size:
    """The greatest index of a loop that has a step, in which a count of max(0, n) is n."""
    match sizes.as_atom(steps):
        case (
            sizes.Call(function="max", left=0, right=n)
            | sizes.Call(function="max", left=n, right=0)
        ):
            return n - 1
    return steps - 1


def in_branches(function: Function) -> set[Op]:
    """The ops that lie inside a `graph.if`, at any depth."""
    found = set[Op]()
    for op in function.ops:
        if op.name == IF or (op in found and op.is_control_flow):
            found.update(*(region.ops for region in op.regions))
    return found


def late_requirements(function: Function) -> set[Op]:
    """Each `graph.require` that is checked where it stands, and not before the call."""
    optional, later = in_branches(function), set(run_time_names(function))
    return {
        op
        for op in function.ops
        if op.name == "graph.require"
        if op in optional or not later.isdisjoint(sizes.names_of((op["left"], op["right"])))
    }


def yields_of(op: Op) -> list[Op]:
    """The last op of each region."""
    return [region.ops[-1] for region in op.regions]


def names_bound_by(op: Op) -> tuple[str, ...]:
    """The sizes that come into scope with it, for the rest of its block."""
    return (op["name"],) if op.name == BIND else op.attributes.get("binds", ())


def names_inside(op: Op) -> tuple[str, ...]:
    """The sizes that a loop gives each of its steps."""
    return (*op["binds"], *filter(None, [op.attributes.get("index")])) if op.name in LOOPS else ()


def run_time_names(function: Function) -> list[str]:
    """The sizes that do not follow from the arguments, as often as each is bound."""
    binding = [op for op in function.ops if op.name == BIND or "binds" in op.attributes]
    return [x for op in binding for x in dict.fromkeys(names_bound_by(op) + names_inside(op))]


def sizes_taken(
    names: Sequence[str], types: Sequence[TensorType], shapes: Sequence[Sequence[_N]]
) -> dict[str, _N]:
    """What `names` stand for, once tensors of these shapes have taken these types."""
    found: dict[str, _N] = {}
    for type, shape in zip(types, shapes, strict=True) if names else ():
        for size, given in zip(type.shape, shape, strict=False):
            found.setdefault(sizes.as_atom(size) or "", given)
    if missing := [name for name in names if name not in found]:
        raise CompileError(f"it binds {missing[0]}, which has to stand alone on an axis")
    return {name: found[name] for name in names}


def sizes_passed(op: Op, values: Sequence[Value]) -> dict[str, Size]:
    """What a loop or a branch binds, as it is handed these initial or yielded values."""
    types = [result.tensor for result in op.results]
    return sizes_taken(op["binds"], types, [value.tensor.shape for value in values])


def size_condition(bind: Op) -> Condition:
    """What a `graph.bind_size` checks."""
    return Condition(sizes.symbol(bind["name"]), "ge", 0, "a size cannot be negative")


def _pass(
    site: Site,
    names: Sequence[str],
    types: Sequence[TensorType],
    given: Sequence[TensorType],
    how: str,
) -> None:
    """`how` is the error, with a place for the type and for what is given."""
    for type, actual in zip(types, given, strict=True):
        if (type.rank, type.element) != (actual.rank, actual.element):
            raise CompileError(how.format(type, actual))
    taken = sizes_taken(names, types, [type.shape for type in given])
    for type, actual in zip(types, given, strict=True):
        site.unify_shapes(type.substitute(taken).shape, actual.shape, how.format(type, actual))


def _yield(
    name: str, names: Sequence[str], types: Sequence[TensorType], end: Op
) -> list[Condition]:
    site, has = Site((), {}), "gives" if name == IF else "carries"
    if len(end.operands) != len(types):
        raise CompileError(
            f"it {has} {counted(len(types), 'tensor')}, but yields {len(end.operands)}"
        )
    how = "a branch's {} cannot be a {}" if name == IF else "a carried {} cannot become a {}"
    _pass(site, names, types, [value.tensor for value in end.operands], f"{how} at {YIELD}")
    return site.conditions


def yield_conditions(op: Op, end: Op) -> list[Condition]:
    """What the yield that ends one of `op`'s regions needs of the sizes."""
    return _yield(op.name, op["binds"], [result.tensor for result in op.results], end)


def _end_of(region: Block, conditions: int = 0) -> Op:
    if not region.ops or region.ops[-1].name != YIELD:
        raise CompileError(f"its region must end in {YIELD}")
    if sum(op.name == CONDITION for op in region.ops) != conditions:
        raise CompileError(f"it needs one {CONDITION}" if conditions else f"it has no {CONDITION}")
    return region.ops[-1]


def _counted(site: Site) -> list[TensorType]:
    count, *initial = site.tensors
    if count != COUNT:
        raise CompileError(f"its number of steps must be a {COUNT}, not a {count}")
    return initial


def _infer_loop(site: Site, name: str) -> list[TensorType]:
    (body,), names = site.regions, site["binds"]
    initial = _counted(site) if name == FOR else site.tensors
    taken = Site([argument.type for argument in body.arguments], {}).tensors
    number, carried = taken[: name == FOR], taken[name == FOR :]
    if number != [COUNT] * (name == FOR) or len(carried) != len(initial):
        first = "the step's number, and then " * (name == FOR)
        raise CompileError(f"its region takes {first}the carried tensors")
    _pass(site, names, carried, initial, "a carried {} cannot start as a {}")
    _yield(name, names, carried, _end_of(body, conditions=name == WHILE))
    return carried


def _infer_if(site: Site) -> list[TensorType]:
    _infer_condition(site)
    if any(region.arguments for region in site.regions):
        raise CompileError("its regions take no arguments")
    ends = [*map(_end_of, site.regions)]
    types = Site(site.declared or [x.type for x in ends[0].operands], {}).tensors
    for end in ends:
        _yield(IF, site["binds"], types, end)
    return types


def _infer_condition(site: Site) -> list[TensorType]:
    if site.types[0] != FLAG:
        hint = "reduce or compare it first"
        raise CompileError(f"its condition must be a {FLAG}, not a {site.types[0]}: {hint}")
    return []


def _infer_bind(site: Site) -> list[TensorType]:
    if site.types[0] != COUNT:
        raise CompileError(f"a size is bound to a {COUNT}, not to a {site.types[0]}")
    return []


# fmt: off
OPS = (
    Definition(FOR,
               "Runs its region `count` times, written `graph.for %i to %n iter_args(%x = %x0) "
               "{ ... }`. Its results are the carried tensors after the last step.",
               ("count", "initial*"), lambda site: _infer_loop(site, FOR),
               attributes={"binds": BINDS}, regions=1, literals={0: I64}, form="structure"),
    Definition(REPEAT,
               "A graph.for whose number of `steps` and step number `index` are sizes.",
               ("initial*",), lambda site: _infer_loop(site, REPEAT),
               attributes={"index": STRING, "steps": SIZE, "binds": BINDS}, regions=1,
               form="structure"),
    Definition(WHILE,
               "Repeats its region until the graph.condition in it is false. Its results are the "
               "carried tensors at the start of that last step. `index` names a size that counts "
               "the steps.",
               ("initial*",), lambda site: _infer_loop(site, WHILE),
               attributes={"index": STRING.optional(), "binds": BINDS}, regions=1,
               form="structure"),
    Definition(CONDITION, "Ends a graph.while, unless its operand is true.", ("condition",),
               _infer_condition, effects=True, literals={0: I1}, form="structure"),
    Definition(IF, "Runs one of its two regions, and gives what that yields.", ("condition",),
               _infer_if, attributes={"binds": BINDS}, regions=2, literals={0: I1},
               form="structure"),
    Definition(YIELD, "Ends a step with the next carried tensors, or a branch with its results.",
               ("values*",), lambda site: site.tensors[:0], effects=True, form="structure"),
    Definition(BIND,
               "Makes a number the size `name`, for the rest of the block. A negative one fails "
               "the call, or with `clamp` counts as 0.",
               ("value",), _infer_bind, attributes={"name": STRING, "clamp": BOOL.optional(False)},
               literals={0: I64}, form="structure"),
    Definition(FAIL, "Fails the call that reaches it.", (), lambda site: [],
               attributes={"reason": STRING}, effects=True, form="structure"),
    Definition(BEGIN,
               "The start of a loop in the first release's text, which is read as a graph.for. It "
               "gives an empty tensor that stands for the step, and the carried tensors.",
               ("count", "initial*"), lambda site: [STEP, *_counted(site)], literals={0: I64}),
    Definition(END,
               "The end of such a loop: it takes the next carried tensors, and gives the last.",
               ("step", "values*"), lambda site: site.tensors[1:], effects=True),
)
# fmt: on
