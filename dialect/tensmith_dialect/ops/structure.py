"""Calls, returns, and conditions on sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tensmith_dialect import sizes
from tensmith_dialect.attributes import BOOL, INTEGERS, SIZE, SIZES, STRING, STRINGS, SYMBOL, choice
from tensmith_dialect.conditions import Condition
from tensmith_dialect.definition import BINDS, SETTINGS, Definition
from tensmith_dialect.equations import solve_sizes
from tensmith_dialect.errors import CompileError, Note, counted, did_you_mean
from tensmith_dialect.ir import Attributes, Function, Op
from tensmith_dialect.pins import PIN
from tensmith_dialect.site import ShapeRule, Site
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import TensorType, Type


def function_named(site: Site, name: str) -> Function:
    if name not in site.functions:
        raise CompileError(f"there is no function @{name}{did_you_mean(name, site.functions)}")
    return site.functions[name]


def _bound_by_value(callee: Function) -> list[Size]:
    return [sizes.symbol(port.size) for port in callee.inputs if port.size is not None]


def callee_sizes(
    callee: Function, given: Sequence[TensorType], by_value: Sequence[Size]
) -> dict[str, Size]:
    """The callee's size names, in terms of the caller's."""
    if len(given) != len(callee.arguments):
        wanted = counted(len(callee.arguments), "argument")
        raise CompileError(f"@{callee.name} takes {wanted}, not {len(given)}")
    if len(by_value) != len(_bound_by_value(callee)):
        raise CompileError(f"'sizes' must list the sizes that @{callee.name} binds by value")
    equations = list(zip(_bound_by_value(callee), by_value, strict=True))
    for port, argument, type in zip(callee.inputs, callee.arguments, given, strict=True):
        if (type.rank, type.element) != (argument.tensor.rank, argument.tensor.element):
            raise CompileError(f"@{callee.name} takes {argument.type} as '{port.name}', not {type}")
        equations += zip(argument.tensor.shape, type.shape, strict=True)
    return solve_sizes(equations)


def returned_sizes(callee: Function) -> list[str]:
    """The sizes in its results that only running it gives, in the order of a call's `binds`."""
    given = sizes.names_of(n for x in callee.arguments for n in x.tensor.shape)
    given |= sizes.names_of(_bound_by_value(callee))
    shapes = [size for result in callee.results for size in result.tensor.shape]
    names = (*map(sizes.as_atom, shapes), *sorted(unknown := sizes.names_of(shapes) - given))
    return [*dict.fromkeys(name for name in names if name in unknown)]


def call_note(call: Op, bound: Mapping[str, Size]) -> Note:
    """For an error inside the callee, whose sizes are `bound`."""
    given = ", ".join(f"{name} = {size}" for name, size in bound.items())
    return Note(f"in this call of @{call['callee']}{given and f', with {given}'}", call.location)


def _infer_call(site: Site) -> list[Type]:
    callee = function_named(site, site["callee"])
    if callee.is_kernel:
        raise CompileError(f"@{callee.name} is a kernel: start it with loop.launch")
    if site["once"] and (site.types or site["prefix"]):
        raise CompileError("a call that runs once takes no operands and no prefix")
    bound = callee_sizes(callee, site.tensors, site["sizes"])
    for named, given in zip(_bound_by_value(callee), site["sizes"], strict=True):
        site.unify(sizes.substitute(named, bound), given, f"@{callee.name} has only one {named}")
    for name, size in bound.items():
        site.at_least(size, 0, f"@{callee.name}'s size {name} cannot be negative")
    for port, argument, type in zip(callee.inputs, callee.arguments, site.tensors, strict=True):
        reason = f"@{callee.name} takes {argument.type} as '{port.name}', and got {type}"
        site.unify_shapes(argument.tensor.substitute(bound).shape, type.shape, reason)
    returned = set(returned_sizes(callee))
    for at, result in enumerate(callee.results):
        for axis, size in enumerate(result.tensor.shape):
            if (name := sizes.as_atom(size) or "") in returned and name not in bound:
                bound[name] = site.new_size(at, axis)
    if hidden := returned - bound.keys():
        cause = f"its results have the size {min(hidden)}, which has to stand alone on an axis"
        raise CompileError(f"@{callee.name} cannot be called: {cause}")
    return [result.tensor.substitute(bound) for result in callee.results]


def stated_condition(require: Attributes) -> Condition:
    return Condition(*(require[name] for name in ("left", "relation", "right", "reason", "pinned")))


def _infer_require(site: Site) -> list[Type]:
    site.require(stated_condition(site.attributes))
    return []


def _infer_pin(site: Site) -> list[Type]:
    if len(site["ports"]) != len(site["axes"]):
        raise CompileError("it needs an axis for each of its ports")
    return []


def _statement(
    name: str, summary: str, infer: ShapeRule = lambda site: [], /, **attributes: Any
) -> Definition:
    """It has no operands and no results, and stays for what its attributes say."""
    return Definition(
        name, summary, (), infer, lambda op: [], attributes, form="structure", effects=True
    )


# fmt: off
OPS = (
    Definition("func.call",
               "Calls a function, with `prefix` in front of its parameters' names. "
               "With `once` it runs when the program is built, and its results are constants. "
               "The parser fills in `sizes`: the values of the operands that bind a size.",
               ("arguments*",), _infer_call, aliases=("call",),
               attributes={"callee": SYMBOL, "prefix": STRING.optional(""),
                           "once": BOOL.optional(False), "sizes": SIZES.optional(()),
                           "binds": BINDS}),
    Definition("func.return", "Ends a function, written `return`.", ("results*",),
               lambda site: site.tensors[:0], aliases=("return",), effects=True),
    _statement("graph.require",
               "A condition on sizes. It is checked before anything runs, unless it stands in a "
               "branch or has a size that only the run gives.",
               _infer_require, left=SIZE, relation=choice("eq", "ge"), right=SIZE,
               reason=STRING.optional("the program requires it"), pinned=STRINGS.optional(())),
    _statement(PIN,
               "Records for error messages that the op at this location pinned the size `name`, "
               "which was on these `axes` of these arguments and results. `through` lists the "
               "earlier pins that led to it.",
               _infer_pin, name=STRING, to=STRING, reason=STRING, through=STRINGS.optional(()),
               ports=STRINGS.optional(()), axes=INTEGERS.optional(())),
    _statement("graph.audit",
               "A row of the plan: these adjacent nodes are this operation, and this capsule runs "
               "them.", nodes=INTEGERS, op=STRING, capsule=STRING),
    _statement("graph.schedule",
               "Holds the `schedule` that was written on a node, until that node's kernel exists.",
               nodes=INTEGERS, settings=SETTINGS),
    _statement("graph.remark",
               "A line of the plan: a rewrite replaced these nodes, or declined to, for this "
               "reason.", rewrite=STRING, applied=BOOL, nodes=INTEGERS, reason=STRING),
)
# fmt: on
