"""The importers, a file for each family of ops. An op without one is expanded from its schema."""

from tensmith.frontend.onnx.node import IMPORTERS, Importer

from . import (  # noqa: F401  # each fills IMPORTERS
    encoded,
    indexing,
    layers,
    pointwise,
    quantization,
    reductions,
    sequences,
    shapes,
    windows,
)

_ON_STRINGS = ("RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit")


def importer_of(op: str, domain: str) -> Importer | None:
    """The families that most models do without are imported when an op is not among the others."""
    name = f"{domain}.{op}" if domain else op
    if domain == "ai.onnx.ml" or op == "TfIdfVectorizer":
        from tensmith.frontend.onnx import ml  # noqa: F401
    elif name not in IMPORTERS:
        from . import (  # noqa: F401
            control,
            random,
            recurrent,
            regions,
            resize,
            sampling,
            selection,
            signals,
            training,
        )
    return IMPORTERS.get(name)


def reason_against(op: str) -> str:
    return "there are no strings" if op in _ON_STRINGS else "this op is not supported"
