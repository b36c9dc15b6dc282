"""Fusion and memory planning need the whole graph, so calls are replaced by their callees."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache

from tensmith.options import Options
from tensmith.passes.manager import define_pass
from tensmith_dialect import sizes
from tensmith_dialect.attributes import Symbol
from tensmith_dialect.builder import Builder, conditions_of, rewrite, rewrite_graphs
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Function, Module, Op, Value, fresh_name
from tensmith_dialect.kernels.normal_form import normalize_kernel
from tensmith_dialect.limits import MAX_OPS
from tensmith_dialect.ops.flow import in_branches, run_time_names
from tensmith_dialect.ops.structure import call_note, callee_sizes, returned_sizes
from tensmith_dialect.pins import PIN
from tensmith_dialect.signature import Signature
from tensmith_dialect.sizes import Size

from .specialize import as_type, specialize, specialize_ops


@define_pass("inline")
def inline(module: Module, options: Options, *, max_ops: int = MAX_OPS) -> Module:
    """Inlines every call into the entry function, and drops the functions left unused."""

    @cache
    def inlined_ops(name: str) -> int:
        ops = module.functions[name].ops
        return sum(inlined_ops(op["callee"]) if _is_inlined(op) else 1 for op in ops)

    if any(op.name == "kernel.compute" for f in module.functions.values() for op in f.ops):
        module = rewrite_graphs(module, normalize_kernel)
    entry = module.entry
    if inlined_ops(entry.name) > max_ops:
        raise CompileError(f"@{entry.name} would have over {max_ops} ops inlined", entry.location)
    functions = dict(module.functions)
    kept = {entry.name: _inlined(entry, functions)}
    pending = [entry.name]
    while pending:
        for op in kept[pending.pop()].ops:
            for name in op.attributes.values():
                if isinstance(name, Symbol) and name not in kept:
                    kept[name] = _inlined(functions[name], functions)
                    pending.append(name)
    in_order = {name: kept[name] for name in functions if name in kept}
    return Module(in_order, module.attributes)


def _is_inlined(op: Op) -> bool:
    return op.name == "func.call" and not op["once"]


def _inlined(function: Function, functions: dict[str, Function]) -> Function:
    """`functions` gains the loop functions that a callee launches at other sizes."""
    if not any(map(_is_inlined, function.ops)):
        return function
    taken = {*Signature.of(function).derivations, *run_time_names(function)}

    def rule(builder: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        results = _inline_call(taken, builder, op, operands)
        if len(builder.functions) > len(functions):
            functions.update(builder.functions)
        return results

    if not any(map(_is_inlined, in_branches(function))):
        return rewrite(function, rule, functions)
    # A callee may be unable to run at its call's sizes, which fails only the branch around it.
    b = Builder(functions)

    def copy(op: Op, operands: Sequence[Value]) -> Sequence[Value]:
        b.location = op.location
        results = rule(b, op, operands)
        return b.keep(op, operands) if results is None else results

    specialize_ops(b, function.body.ops, {x: x for x in function.arguments}, copy, {})
    return function.with_ops(b.ops)


def _inline_call(
    taken: set[str], builder: Builder, call: Op, operands: Sequence[Value]
) -> Sequence[Value] | None:
    """`taken` has the caller's size names. Those that the callee binds get others."""
    if not _is_inlined(call):
        return None
    for condition in conditions_of(call, builder.functions):
        builder.require(condition)
    callee = builder.functions[call["callee"]]
    values = callee_sizes(callee, [operand.tensor for operand in operands], call["sizes"])
    names = dict(zip(returned_sizes(callee), call["binds"], strict=True))
    for name in (name for name in run_time_names(callee) if name not in names):
        taken.add(names.setdefault(name, fresh_name(name, taken)))
    renamed: dict[str, Size] = {old: sizes.symbol(new) for old, new in names.items()}
    try:
        return _copy_body(taken, builder, call, operands, values | renamed)
    except CompileError as error:
        error.notes += (call_note(call, values),)
        raise


def _copy_body(
    taken: set[str],
    builder: Builder,
    call: Op,
    operands: Sequence[Value],
    values: Mapping[str, Size],
) -> Sequence[Value]:
    callee = builder.functions[call["callee"]]
    renamed = {
        argument: as_type(builder, operand, argument.tensor.substitute(values))
        for argument, operand in zip(callee.arguments, operands, strict=True)
    }

    def copy(op: Op, inner: Sequence[Value]) -> Sequence[Value]:
        if op.name == PIN:  # it speaks of the callee's own names
            return ()
        prefixed = {"graph.parameter": "name", "func.call": "prefix"}.get(op.name)
        changes = {prefixed: call["prefix"] + op[prefixed]} if prefixed else {}
        results = specialize(builder, op, inner, values, **changes)
        if _is_inlined(op):
            return _inline_call(taken, builder, builder.ops.pop(), inner) or ()
        return results

    specialize_ops(builder, callee.body.ops[:-1], renamed, copy, values)
    return [
        as_type(builder, renamed[result], original.tensor)
        for result, original in zip(callee.results, call.results, strict=True)
    ]
