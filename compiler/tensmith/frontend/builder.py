"""Types and functions for programs that generate IR."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensmith_dialect.attributes import Dense
from tensmith_dialect.builder import Builder
from tensmith_dialect.errors import CompileError, did_you_mean
from tensmith_dialect.ir import Block, Function, Module, Port, Value, default_outputs
from tensmith_dialect.sizes import Size, names_of
from tensmith_dialect.text.size_syntax import parse_size
from tensmith_dialect.text.type_syntax import check_user_size
from tensmith_dialect.types import ELEMENTS, DType, TensorType, element_of
from tensmith_dialect.verifier import verify_function


def _size(given: Any) -> Size:
    if not isinstance(given, str | Size | np.integer):
        raise CompileError(f"a size is a number or a text such as 'N+1', not {given!r}")
    size = parse_size(given) if isinstance(given, str) else given
    check_user_size(size := operator.index(size) if isinstance(size, np.integer) else size)
    if isinstance(size, int) and size < 0:
        raise CompileError(f"a size cannot be negative, as {size} is")
    return size


def _element(dtype: Any) -> DType:
    """The IR's names come first, so "i8" has 8 bits, and not NumPy's 8 bytes."""
    if isinstance(dtype, DType) or (isinstance(dtype, str) and dtype in ELEMENTS):
        return ELEMENTS[str(dtype)]
    try:
        element = element_of(np.dtype(dtype))
    except TypeError:
        element = None
    if element is None:
        raise CompileError(f"{dtype!r} is no element type{did_you_mean(str(dtype), ELEMENTS)}")
    return element


def tensor_type(shape: Sequence[int | str], dtype: Any) -> TensorType:
    """A type from sizes such as `("N", 3)`, and a NumPy dtype or a name such as `"f32"`."""
    if not isinstance(shape, tuple | list):
        raise CompileError(f"a shape is a tuple of sizes, not {shape!r}")
    (type := TensorType(tuple(map(_size, shape)), _element(dtype))).check_limits()
    return type


class FunctionBuilder(Builder):
    """Builds a function: `argument`, `constant` and `graph` give values, and `finish` a module."""

    def __init__(self, name: str = "main") -> None:
        super().__init__()
        self._name, self._arguments = name, dict[Port, Value]()

    def argument(
        self, name: str, type: TensorType, *, size: str | None = None, donate: int | None = None
    ) -> Value:
        """`size` is a size that its value binds, and `donate` the result that takes its memory."""
        if not isinstance(name, str):
            raise CompileError(f"an argument's name is a str, not {name!r}")
        if any(port.name == name for port in self._arguments):
            raise CompileError(f"there is already an argument '{name}'")
        if not isinstance(type, TensorType):
            raise CompileError(f"the type of '{name}' has to come from tensor_type, not {type!r}")
        self.taken_sizes |= names_of(type.shape) | {size or ""}
        value = Value(type, re.sub(r"\W", "_", name, flags=re.ASCII))
        return self._arguments.setdefault(Port(name, size, donate), value)

    def constant(self, array: Any) -> Value:
        array = np.asarray(array)
        return self.graph("constant", value=Dense.of(array.astype(_element(array.dtype).dtype)))

    def finish(self, *results: Value) -> Module:
        """The verified module, whose function returns these values."""
        if wrong := [type(x).__name__ for x in results if not isinstance(x, Value)]:
            raise CompileError(f"finish takes values, as in finish(a, b), and no {wrong[0]}")
        with self.nested() as ending:
            self.create("func.return", results)
        body = Block([*self._arguments.values()], [*self.ops, *ending])
        function = Function(self._name, body, (*self._arguments,), default_outputs(len(results)))
        verify_function(function, self.functions)
        return Module.of(function)
