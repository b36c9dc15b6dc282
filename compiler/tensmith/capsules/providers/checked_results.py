"""What the providers that run a whole foreign node check of its results."""

from __future__ import annotations

from typing import Any

from tensmith.capsules.capsule import Contract, Evidence
from tensmith_dialect.errors import Error

TYPES_CHECKED = Contract(
    "shape",
    "The results have the types that the op states.",
    Evidence("guard", "each is compared before it is copied into the program's buffer"),
)


def check_result(op: str, result: Any, output: Any) -> None:
    """Both are arrays, or both tensors."""
    if (result.dtype, result.shape) != (output.dtype, output.shape):
        given, wanted = (f"{x.dtype} with shape {tuple(x.shape)}" for x in (result, output))
        raise Error(f"{op} gave {given}, where the program expects {wanted}")
