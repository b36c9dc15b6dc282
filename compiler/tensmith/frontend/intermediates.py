"""Makes further results of a module's named values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tensmith.graph.simplify.inline import inline
from tensmith.options import Options
from tensmith_dialect.errors import CompileError, did_you_mean
from tensmith_dialect.ir import Function, Module, Op, Port, Value
from tensmith_dialect.ops.flow import LOOPS


def with_intermediates(module: Module, names: Sequence[str]) -> Module:
    """`h` is the entry function's `%h`, or else that of a function that it calls. `@f%h` says which
    function's. Several calls give the results `h.0`, `h.1` and so on."""
    wanted = {name.removeprefix("%"): _find(module, name) for name in names}
    in_callees = any(function is not module.entry for function, _ in wanted.values())
    whole = inline.run(module, Options()) if in_callees else module
    entry, parents = whole.entry, whole.entry.parents()
    results = dict(zip(entry.outputs, entry.results, strict=True))
    for name, (function, value) in wanted.items():
        copies = [*_copies(value, entry)] if in_callees else [value]
        if not copies:
            raise CompileError(
                f"%{value.name} is an argument of @{function.name}, or a call's result there: "
                "save it where it is computed",
                function.location,
            )
        for number, copy in enumerate(copies):
            if around := parents.get(copy.op or copy):
                place, way = ("loop", "carry") if around.name in LOOPS else ("branch", "yield")
                raise CompileError(
                    f"%{value.name} is inside a {place}, so it has no one value to save: {way} it, "
                    f"and save the {place}'s result",
                    (copy.op or around).location,
                )
            port = Port(name if len(copies) == 1 else f"{name}.{number}")
            if results.setdefault(port, copy) is not copy:
                raise CompileError(f"another result is named '{port.name}' already")
    *ops, end = entry.body.ops
    end = Op(end.name, results.values(), end.attributes, (), (), end.location)
    return whole.with_functions(replace(entry.with_ops([*ops, end]), outputs=tuple(results)))


def _named(function: Function) -> dict[str, Value]:
    """Regions may use a name again. The function's own block comes last, and so wins."""
    inner = (x for op in function.ops if op.is_control_flow for x in op.regions)
    blocks = [*inner, function.body]
    values = (x for b in blocks for x in (*b.arguments, *(x for op in b.ops for x in op.results)))
    return {value.name: value for value in values if value.name}


def _called(module: Module, function: Function, found: dict[str, Function]) -> dict[str, Function]:
    found[function.name] = function
    for op in function.ops:
        if op.name == "func.call" and not op["once"] and op["callee"] not in found:
            _called(module, module.functions[op["callee"]], found)
    return found


def _find(module: Module, spelled: str) -> tuple[Function, Value]:
    owner, _, name = spelled.rpartition("%")
    functions, name = _called(module, module.entry, {}), name.replace("#", "_")
    if owner:
        if (owner := owner.removeprefix("@")) not in functions:
            raise CompileError(f"the program runs no @{owner}{did_you_mean(owner, functions)}")
        functions = {owner: functions[owner]}
    values = {function: _named(function) for function in functions.values()}
    having = [function for function, named in values.items() if name in named]
    if not having:
        hint = did_you_mean(name, {known for named in values.values() for known in named})
        raise CompileError(f"there is no value %{name} to save{hint}")
    if len(having) > 1 and module.entry not in having:
        choices = " or ".join(f"@{function.name}%{name}" for function in having)
        raise CompileError(f"several functions have a %{name}: write {choices}")
    return having[0], values[having[0]][name]


def _copies(value: Value, inlined: Function) -> Iterator[Value]:
    """Inlining keeps each op's location, and its results' names."""
    if value.op is None:
        yield from [value] * (value in inlined.arguments)
    else:
        ops = (op for op in inlined.ops if op.location == value.op.location)
        yield from (x for op in ops for x in op.results if x.name == value.name)
