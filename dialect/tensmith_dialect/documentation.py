"""An op's record as Markdown, for the reference and for an editor."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable

from .attributes import REQUIRED, Attribute
from .definition import Definition
from .types import DType

# Names that mean the same wherever they stand, so that a summary need not explain them.
_CONVENTIONS = {
    "allowzero": "Whether a 0 in `shape` is a size of 0, and no copy of the operand's size.",
    "at": "The position, as an expression of sizes and indices.",
    "auto_pad": "Chooses the padding by ONNX's rules, in place of `pads`.",
    "axes": "The axes that it works along.",
    "axis": "The axis that it works along. A negative one counts from the end.",
    "binds": "Names for the sizes that only running the op gives.",
    "dilations": "The distance between a window's elements, for each spatial axis.",
    "ends": "Where the slice stops along each axis. That element is left out.",
    "epsilon": "A small number that keeps the divisor from being 0.",
    "extents": "The length of each of the `axes`.",
    "group": "The number of groups that the channels are divided into.",
    "keepdims": "Whether a reduced axis stays, with the size 1.",
    "kernel_shape": "A window's size along each spatial axis.",
    "noop_with_empty_axes": "Whether an empty list of `axes` reduces over none, and not over all.",
    "output_dtype": "The result's element type.",
    "pads": "The padding at the start of each axis, and then at the end of each.",
    "perm": "For each axis of the result, the operand's axis that it is.",
    "select_last_index": "Whether the last of equal extremes wins.",
    "starts": "Where the slice begins along each axis.",
    "strides": "The distance between windows, for each spatial axis.",
}


def as_code(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def op_meaning(op: Definition) -> str:
    sentences = [_summary(op)]
    if not op.exact:
        sentences.append(f"Within {op.ulps:g} ulp." if op.ulps else "Inexact.")
    if op.aliases:
        sentences.append(f"Also {as_code(op.aliases)}.")
    return " ".join(sentences)


def _summary(op: Definition) -> str:
    return op.summary.replace("*", "\\*")


def attribute_kind(name: str, kind: Attribute) -> str:
    if kind.default is REQUIRED:
        return f"`{name}`: {kind.description}"
    if kind.default is None:
        return f"`{name}`: {kind.description}, optional"
    default = kind.default if isinstance(kind.default, DType) else json.dumps(kind.default)
    return f"`{name} = {default}`: {kind.description}"


def attribute_meaning(name: str, kind: Attribute, op: Definition | None) -> str:
    """The sentences of the op's summary that name it, or else all of them."""
    if kind.meaning or op is None or name not in op.attributes:
        return kind.meaning
    naming = [x for x in re.split(r"(?<=[^.]\.) ", _summary(op)) if f"`{name}`" in x]
    usual = [_CONVENTIONS[name]] if name in _CONVENTIONS else []
    return " ".join([*usual, *naming]) or _summary(op)
