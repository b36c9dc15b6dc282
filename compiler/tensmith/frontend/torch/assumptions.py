"""What `torch.export` has assumed of the sizes, beyond what the graph's ops need.

A trace that passed `if n % 2` holds one side only. The program keeps such guards as Python text,
which is read here and never run.
"""

from __future__ import annotations

import ast
import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from tensmith.frontend.branches import fail_if
from tensmith.frontend.source import Unsupported
from tensmith_dialect.conditions import Condition

from .symbols import Symbols, expression_of

_REASON = "the program was exported for other sizes"
_OPERATORS: Mapping[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Mod: operator.mod,
    ast.FloorDiv: operator.floordiv,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.And: operator.and_,
    ast.Or: operator.or_,
    ast.Not: torch.sym_not,
}
_FUNCTIONS: Mapping[str, Callable[..., Any]] = {
    "max": torch.sym_max,
    "min": torch.sym_min,
    "abs": abs,
    "float": torch.sym_float,
    "math.floor": math.floor,
    "math.ceil": math.ceil,
    "math.trunc": math.trunc,
    **{f"torch.sym_{name}": getattr(torch, f"sym_{name}") for name in ("max", "min", "float")},
}


def _number(tree: ast.expr, arguments: Mapping[str, Any]) -> Any:
    of = functools.partial(_number, arguments=arguments)
    match tree:
        case ast.Constant(value):
            return value
        case ast.Name("L"):
            return arguments
        case ast.Subscript(whole, key):
            return of(whole)[of(key)]
        case ast.Call(ast.Attribute(tensor, "size"), []):
            return of(tensor).shape
        case ast.Call(function, given):
            apply, (first, *rest) = _FUNCTIONS[ast.unparse(function)], map(of, given)
            return functools.reduce(apply, rest, first) if rest else apply(first)
        case ast.Attribute(whole, name) if not name.startswith("_"):
            return getattr(of(whole), name)
        case ast.UnaryOp(op, x):
            return _OPERATORS[type(op)](of(x))
        case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]):
            return _OPERATORS[type(op)](of(a), of(b))
        case ast.BoolOp(op, parts):
            return functools.reduce(_OPERATORS[type(op)], map(of, parts))
    raise LookupError


def guards_of(program: Any, examples: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Each with its truth, from the examples of the user's inputs. A program has no strides."""
    signature = program.module_call_graph[0].signature
    positional, named = signature.in_spec.unflatten(examples)
    arguments = {"flat_args": examples, "args": positional, "kwargs": named, **named}
    arguments |= zip(signature.forward_arg_names or (), positional, strict=False)
    for text in program._guards_code:
        if ".stride()" not in text and ".storage_offset()" not in text:
            try:
                yield text, _number(ast.parse(text, mode="eval").body, arguments)
            except (AttributeError, LookupError, SyntaxError, TypeError, ValueError):
                raise Unsupported(f"the exported program has an unknown guard: {text}") from None


def require(symbols: Symbols, ranges: Mapping[Any, Any], guards: Sequence[tuple[str, Any]]) -> None:
    """PyTorch reasons as if no size were 0 or 1, and then takes such sizes too."""
    g = symbols.g
    for expression, bounds in ranges.items():
        if expression.free_symbols <= symbols.bound.keys():
            if bounds.lower.is_Integer and bounds.lower > 2:
                g.require(Condition(symbols.size(expression), "ge", int(bounds.lower), _REASON))
            if bounds.upper.is_Integer and abs(bounds.upper) < 2**62:
                g.require(Condition(int(bounds.upper), "ge", symbols.size(expression), _REASON))
    for text, truth in guards:
        if expression_of(truth) is not True:
            fail_if(g, g.not_(symbols.value(truth)), f"{_REASON}: {text}")
