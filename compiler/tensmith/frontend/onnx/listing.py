"""A model's nodes as text, for a reader."""

from __future__ import annotations

from tensmith.frontend.source import ListedNode
from tensmith_dialect.errors import counted, printable

from .attributes import attribute_value
from .package import NodeProto

_LISTED = 8  # the items of the longest list that is spelled out


def _text(name: object) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return printable(str(name))


def _value(value: object) -> str:
    match value:
        case float():
            return f"{value:g}"
        case int():
            return str(value)
        case str():
            return f'"{_text(value)}"'
        case list() if len(value) <= _LISTED:
            return f"[{', '.join(map(_value, value))}]"
        case list():
            return f"[{counted(len(value), 'item')}]"
    if hasattr(value, "node"):
        return f"<graph of {counted(len(value.node), 'node')}>"
    return f"<tensor {list(value.dims)}>" if hasattr(value, "dims") else "<…>"


def listed(node: NodeProto) -> ListedNode:
    inputs, outputs = ([_text(x) for x in names if x] for names in (node.input, node.output))
    stated = ", ".join(f"{_text(x.name)} = {_value(attribute_value(x))}" for x in node.attribute)
    return ListedNode(_text(node.op_type), _text(node.name), inputs, outputs, stated)
