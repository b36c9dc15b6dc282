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
        "The ONNX node `op`, stored as a one-node `model` in base64, with written result types. "
        'If only running it reveals their sizes, it is two ops. The first `gives` "shapes": an '
        "i64 vector with a handle and then all the shapes. The second takes that vector last, and "
        'gives the "kept" results.',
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
        "PyTorch's op `op`. `arguments` is JSON that refers to the operands by number. It gives "
        "those of the op's `results` that are listed, with written types.",
        ("inputs*",),
        lambda site: site.declared_tensors(),
        attributes={"op": STRING, "arguments": STRING, "results": INTEGERS},
        promises=[Promise("dispatcher", "unspecified", 0, operation="aten")],
        derivative=NoDerivative("only PyTorch knows what it computes"),
    ),
)
