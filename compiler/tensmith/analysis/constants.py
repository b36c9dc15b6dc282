"""Which values are the same in every call, and which of those are worth computing only once."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from functools import cache

from tensmith.passes.discardable import is_external
from tensmith_dialect import sizes
from tensmith_dialect.ir import Function, Op, Value
from tensmith_dialect.limits import MAX_STORED_SPLAT_BYTES
from tensmith_dialect.ops import definition_of
from tensmith_dialect.ops.movement.views import VIEWS, permutation
from tensmith_dialect.verifier import size_names_in

# A view costs nothing, and a check stays with its gather, which trusts nothing else.
_LEFT = (*VIEWS, "graph.check_index", "graph.constant", "graph.parameter")
# These are made for speed, so they may take more room than their sources.
_LAYOUTS = ("graph.materialize", "routine.build_tree")


def _is_huge_splat(op: Op) -> bool:
    if op.name == "graph.constant":
        is_splat = op["value"].is_splat
    else:
        is_splat = op.name == "graph.broadcast" and op.operands[0].tensor.count == 1
    return is_splat and sizes.evaluate(op.result.tensor.bytes, {}) > MAX_STORED_SPLAT_BYTES


def constant_values(function: Function, pinned: Collection[Op] = ()) -> set[Value]:
    """The values that are the same in every call, and can be computed ahead of them: without the
    `pinned` ops. What can fail is not taken out of a region, which may never run."""
    constant, parents = set[Value](), function.parents()
    for op in function.ops:
        if (
            constant.issuperset(op.operands)
            and op.results
            and op.name.startswith(("graph.", "routine."))
            and op not in pinned
            and not size_names_in(op)
            and not _is_huge_splat(op)
            and not op.is_control_flow
            and not (op in parents and definition_of(op.name).index_operand is not None)
        ):
            constant.update(op.results)
    return constant


def compact_constants(function: Function, constant: Collection[Value]) -> set[Value]:
    """Of its `constant` values, those that take no more room than what they are made from."""
    compact = set[Value]()
    # For each constant, the nearest compact values that it is made from, and their bytes.
    sources: dict[Value, dict[Value, int]] = {}
    for op in function.ops:
        for value in filter(constant.__contains__, op.results):
            size = sizes.evaluate(value.tensor.bytes, {})
            own = {x: n for operand in op.operands for x, n in sources[operand].items()}
            if op.name in ("graph.constant", "graph.parameter"):
                own = {value: len(op["value"].data) if op.name == "graph.constant" else size}
            if size <= sum(own.values()):
                own = {value: size}
                compact.add(value)
            sources[value] = own
    return compact


def worth_storing(function: Function, constant: Collection[Value]) -> list[Value]:
    """Of its `constant` values, those that take work to compute, and are compact or laid out for
    speed."""
    if not function.arguments:
        return []
    compact = compact_constants(function, constant)
    stored = {
        value: None
        for op in function.ops
        for value in filter(constant.__contains__, op.results)
        if op.name in _LAYOUTS or (op.name not in _LEFT and value in compact)
    }
    needed = _needed(function, _outcomes(function), stored)
    return [value for value in stored if value in needed]


def _outcomes(function: Function) -> list[Value]:
    """What the function returns, and what steers or passes through its control flow."""
    ends = (op for op in function.ops if op.is_control_flow or not op.results)
    return [value for op in ends for value in op.operands]


def _needed(
    function: Function, results: Iterable[Value], given: Collection[Value] = ()
) -> set[Value]:
    """The values that computing `results` takes, where the `given` ones need no computing."""
    needed = set(results)
    for op in reversed(function.ops):
        for value in op.results:
            if value in needed and value not in given:
                needed.update(op.operands)
    return needed


def constant_products(constant: Iterable[Value]) -> set[Op]:
    """The ops on constants whose capsules may name a matrix instruction."""
    return {value.op for value in constant if value.op and _adds_in_blocks(value.op.name)}


@cache
def _adds_in_blocks(name: str) -> bool:
    return any(promise.order == "blocks" for promise in definition_of(name).promises)


def ops_run_once(function: Function) -> set[Op]:
    """The ops that `hoist-constants` is sure to take out of the function altogether. A product that
    stays may get an instruction that only the device has, and then all that follows it stays."""
    products, pinned = constant_products(constant := constant_values(function)), set[Op]()
    while True:
        stored = set(worth_storing(function, constant))
        staying = _needed(function, _outcomes(function), stored) - stored
        moved = {value.op for value in _needed(function, stored) if value.op}
        once = {op for op in moved if staying.isdisjoint(op.results)}
        if products - once <= pinned:
            return once
        pinned |= products - once
        constant = constant_values(function, pinned)


def dequantized_rows(weight: Value) -> list[Op]:
    """The ops from a quantized parameter to `weight`, if its columns are that parameter's rows."""
    chain, is_swapped = [], False
    while (
        (op := weight.op) and op.name in ("graph.transpose", "graph.cast") and not is_external(op)
    ):
        if op.name == "graph.transpose":
            order = permutation(op.attributes, rank := weight.tensor.rank)
            if order != (*range(rank - 2), rank - 1, rank - 2):
                return []
            is_swapped = not is_swapped
        chain.append(op)
        weight = op.operands[0]
    if not (op and op.name == "graph.dequantize" and is_swapped and not is_external(op)):
        return []
    source = op.operands[0].op
    return [source, op, *chain[::-1]] if source and source.name == "graph.parameter" else []
