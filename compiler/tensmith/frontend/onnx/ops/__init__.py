"""The importers, a file for each family of ops. An op without one is expanded from its schema."""

from . import (  # noqa: F401  # each fills IMPORTERS
    control,
    encoded,
    indexing,
    layers,
    pointwise,
    quantization,
    random,
    recurrent,
    reductions,
    regions,
    resize,
    sampling,
    selection,
    sequences,
    shapes,
    signals,
    training,
    windows,
)

_ON_STRINGS = ("RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit")


def reason_against(op: str) -> str:
    return "there are no strings" if op in _ON_STRINGS else "this op is not supported"
