"""A node's attributes as Python's values, and back."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any

from .package import AttributeProto

_SINGLE = {
    AttributeProto.INT: "i",
    AttributeProto.FLOAT: "f",
    AttributeProto.STRING: "s",
    AttributeProto.TENSOR: "t",
    AttributeProto.SPARSE_TENSOR: "sparse_tensor",
    AttributeProto.GRAPH: "g",
    AttributeProto.TYPE_PROTO: "tp",
}
_REPEATED = {
    AttributeProto.INTS: "ints",
    AttributeProto.FLOATS: "floats",
    AttributeProto.STRINGS: "strings",
    AttributeProto.TENSORS: "tensors",
    AttributeProto.SPARSE_TENSORS: "sparse_tensors",
    AttributeProto.GRAPHS: "graphs",
    AttributeProto.TYPE_PROTOS: "type_protos",
}


def attribute_value(attribute: AttributeProto) -> Any:
    def plain(item: object) -> object:
        return item.decode(errors="replace") if isinstance(item, bytes) else item

    if attribute.type in _REPEATED:
        return [*map(plain, getattr(attribute, _REPEATED[attribute.type]))]
    return plain(getattr(attribute, _SINGLE[attribute.type])) if attribute.type else None


def attribute_of(name: str, value: Any) -> AttributeProto:
    """Of a number, a string or a tensor, or of a list of numbers or of strings."""
    is_list = isinstance(value, Sequence) and not isinstance(value, str)
    items = [x.encode() if isinstance(x, str) else x for x in (value if is_list else [value])]
    if all(isinstance(item, Integral) for item in items):
        kind, items = "INT", [*map(int, items)]
    elif isinstance(items[0], bytes):
        kind = "STRING"
    else:
        kind = "TENSOR" if hasattr(value, "dims") else "FLOAT"
    code = getattr(AttributeProto, f"{kind}S" if is_list else kind)
    field = {_REPEATED[code]: items} if is_list else {_SINGLE[code]: items[0]}
    return AttributeProto(name=name, type=code, **field)
