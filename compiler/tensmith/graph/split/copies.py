"""Copies a kernel's ops into one with other axes."""

from __future__ import annotations

from collections.abc import Mapping

from tensmith_dialect.attributes import substitute_in
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.sizes import Size


def copy_at(b: Builder, op: Op, values: dict[Value, Value], axes: Mapping[str, Size]) -> None:
    """With these indices in place of its `axes`. `values` has the copies so far."""
    b.location, types = op.location, [x.type for x in op.results]
    operands, attributes = [values[x] for x in op.operands], substitute_in({**op.attributes}, axes)
    results = b.create(op.name, operands, attributes, types).results
    values.update(zip(op.results, results, strict=True))
