"""PyTorch's symbolic numbers, as sizes and as tensors of rank 0.

The graph spells out its arithmetic on sizes, but each node also carries its value as a SymPy
expression. Only those are read, so two sizes that PyTorch knows to be equal are spelled alike.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from tensmith.frontend.graph import Graph
from tensmith.frontend.source import Unsupported
from tensmith_dialect import sizes
from tensmith_dialect.ir import Value
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import F64, I1, I64, TensorType

from .tensors import element_of

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

# By the name of SymPy's or PyTorch's function.
_ON_SIZES: Mapping[str, Callable[[Size, Size], Size]] = {
    "Add": lambda a, b: a + b,
    "Mul": lambda a, b: a * b,
    "Max": sizes.maximum,
    "Min": sizes.minimum,
    "CeilDiv": sizes.ceildiv,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), sizes.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), lambda a, b: a - sizes.floordiv(a, b) * b),
}
_OPS = {
    **{name: name.lower() for name in ("Add", "Mul", "Max", "Min", "And", "Or", "Not", "Abs")},
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), "pow"),
    **dict.fromkeys(("Mod", "PythonMod"), "mod"),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), "div"),
    **dict.fromkeys(("FloorToInt", "floor"), "floor"),
    **dict.fromkeys(("CeilToInt", "ceiling"), "ceil"),
    **dict.fromkeys(("TruncToInt", "TruncToFloat"), "trunc"),
    "RoundToInt": "round",
    **{f"OpaqueUnaryFn_{name}": name for name in ("sqrt", "exp", "log", "sin", "cos", "tanh")},
}
_RELATIONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}


def expression_of(number: Any) -> Any:
    return number.node.expr if isinstance(number, SYMBOLIC) else number


def symbol_of(number: Any) -> Any:
    """The symbol, if it is no more than one."""
    expression = expression_of(number)
    return expression if getattr(expression, "is_Symbol", False) else None


def size_from(expression: Any, named: Callable[[Any], Size]) -> Size | None:
    """None if the algebra of sizes cannot say it."""
    if isinstance(expression, int) or expression.is_Integer:
        return int(expression)
    if expression.is_Symbol:
        return named(expression) if expression.is_integer else None
    name = type(expression).__name__
    if name not in _ON_SIZES and name not in ("Pow", "PowByNatural"):
        return None
    found = [size_from(operand, named) for operand in expression.args]
    if len(operands := [size for size in found if size is not None]) < len(found):
        return None
    if name in _ON_SIZES:
        return functools.reduce(_ON_SIZES[name], operands)
    base, power = operands
    return sizes.product([base] * power) if isinstance(power, int) and power >= 0 else None


class Symbols:
    def __init__(self, g: Graph, names: Mapping[Any, str]) -> None:
        self.g = g
        # A number from data stays a tensor, until a shape needs it.
        self.bound: dict[Any, Size | Value] = {
            symbol: sizes.substitute(sizes.symbol(name), g.facts.fixed)
            for symbol, name in names.items()
        }

    def type(self, tensor: torch.Tensor) -> TensorType:
        return TensorType(tuple(map(self.size, tensor.shape)), element_of(tensor.dtype))

    def is_new(self, number: Any) -> bool:
        """Whether it is a symbol that nothing has given a value yet."""
        return (symbol := symbol_of(number)) is not None and symbol not in self.bound

    def size(self, number: Any) -> Size:
        size = size_from(expression_of(number), self._size_named)
        return self.g.size_in(self.value(number)) if size is None else size

    def value(self, number: Any) -> Value:
        g, expression = self.g, expression_of(number)
        if isinstance(expression, int | float):
            return g.scalar(expression, {bool: I1, int: I64, float: F64}[type(expression)])
        if expression.is_Symbol:
            bound = self._bound(expression)
            return bound if isinstance(bound, Value) else g.size(bound)
        if expression.is_Atom:
            kind = bool if expression.is_Boolean else int if expression.is_Integer else float
            return self.value(kind(expression))
        if expression.is_Piecewise:
            *cases, (result, _) = ([*map(self.value, case.args)] for case in expression.args)
            for chosen, condition in reversed(cases):
                result = g.select(condition, chosen, result)
            return result
        return self._applied(expression, [self.value(x) for x in expression.args])

    def _applied(self, expression: Any, operands: list[Value]) -> Value:
        g, name = self.g, type(expression).__name__
        is_real = name in ("IntTrueDiv", "ToFloat") or name.startswith("Opaque")
        if is_real or any(x.tensor.element.is_float for x in operands):
            operands = [g.to(x, F64) for x in operands]
        if expression.is_Relational:
            return g.compare(*operands, kind=_RELATIONS[expression.rel_op])
        if name in ("FloorDiv", "CleanDiv"):
            return g.div(g.sub(operands[0], g.mod(*operands)), operands[1])
        if name in ("ToFloat", "Identity"):
            return operands[0]
        if name not in _OPS:
            raise Unsupported(f"it needs the number {expression}")
        op = functools.partial(g.graph, _OPS[name])
        result = functools.reduce(op, operands) if len(operands) > 1 else op(*operands)
        return g.to(result, I64) if expression.is_integer else result

    def _bound(self, symbol: Any) -> Size | Value:
        if symbol not in self.bound:
            raise Unsupported(f"nothing gives the size {symbol}")
        return self.bound[symbol]

    def _size_named(self, symbol: Any) -> Size:
        bound = self._bound(symbol)
        return self.g.size_in(bound) if isinstance(bound, Value) else bound
