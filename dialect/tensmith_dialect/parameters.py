"""When an array can stand for a `graph.parameter`."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import Any

import numpy as np

from .errors import CompileError, Location, counted
from .types import Array, TensorType, element_of, label_of


def is_other_format(dtype: np.dtype[Any], type: TensorType) -> bool:
    return type.element.block > 1 and label_of(dtype) not in (None, type.element)


def describe_mismatch(type: TensorType, dtype: object, shape: Sequence[int]) -> str:
    stored = f" (its bytes: {type.stored})" if type.element.block > 1 else ""
    if isinstance(dtype, np.dtype) and (label := label_of(dtype)):
        dtype = f"the bytes of {label}"
    return f"expected {type}{stored}, got an array of {dtype} with shape {tuple(shape)}"


def check_given(names: Iterable[str], constants: Container[str]) -> None:
    if missing := [f"'{name}'" for name in dict.fromkeys(names) if name not in constants]:
        lacking = counted(len(missing), "parameter")
        raise CompileError(f"the constants lack {lacking}: {', '.join(missing)}")


def check_parameter(name: str, array: Array, type: TensorType, at: Location | None) -> None:
    """A narrower float widens. Any other difference in element type or fixed size is an error."""
    element, wanted = element_of(array.dtype), type.stored.element
    widens = (
        element is not None and element.is_float and wanted.is_float and element.bits < wanted.bits
    )
    fits = array.ndim == type.rank and all(
        not isinstance(size, int) or size == actual
        for size, actual in zip(type.stored.shape, array.shape, strict=True)
    )
    is_whole = fits and type.held_by(array.shape).stored.shape == array.shape
    if not is_whole or not (element is wanted or widens) or is_other_format(array.dtype, type):
        mismatch = describe_mismatch(type, array.dtype, array.shape)
        raise CompileError(f"the constant '{name}': {mismatch}", at)


def fit_parameter(name: str, array: Array, type: TensorType, at: Location | None) -> Array:
    check_parameter(name, array, type, at)
    return array.astype(type.element.dtype, copy=False)
