"""A node of another framework, which only that framework can run."""

from __future__ import annotations

from tensmith_dialect.attributes import INTEGERS, STRING, choice
from tensmith_dialect.backward import NoDerivative
from tensmith_dialect.definition import Definition
from tensmith_dialect.numerics import Promise

FOREIGN = ONNX, ATEN = "foreign.onnx", "foreign.aten"

OPS = (
    Definition(
        ONNX,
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
        derivative=NoDerivative("only ONNX Runtime knows what it computes"),
    ),
    Definition(
        ATEN,
        "PyTorch's op `op`, with its `arguments` in JSON, where the operands stand by number. It "
        "gives those of the op's `results` that are listed, and their types are stated.",
        ("inputs*",),
        lambda site: site.declared_tensors(),
        attributes={"op": STRING, "arguments": STRING, "results": INTEGERS},
        promises=[Promise("dispatcher", "unspecified", 0, operation="aten")],
        derivative=NoDerivative("only PyTorch knows what it computes"),
    ),
)
