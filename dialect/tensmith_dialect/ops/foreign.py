"""A node of another framework, which only that framework can run."""

from __future__ import annotations

from tensmith_dialect.attributes import STRING, choice
from tensmith_dialect.definition import Definition
from tensmith_dialect.numerics import Promise

FOREIGN = "foreign.onnx"

OPS = (
    Definition(
        FOREIGN,
        "The ONNX node `op`, as a `model` of its own in base64. Its result types are stated. Where "
        'only running it gives their sizes, one that `gives` "shapes" comes first, with a ticket '
        'and then all those shapes in an i64 vector. One that gives "kept" takes that vector last.',
        ("inputs*",),
        lambda site: site.declared_tensors(),
        attributes={
            "op": STRING,
            "gives": choice("results", "shapes", "kept").optional("results"),
            "model": STRING,
        },
        promises=[Promise("session", "unspecified", 0, operation="onnx")],
    ),
)
