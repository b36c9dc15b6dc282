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

_REASONS = {
    "the shape of its result depends on the data": "ImageDecoder",
    "there are no strings": "RegexFullMatch StringConcat StringNormalizer StringSplit",
}


def reason_against(op: str) -> str:
    reasons = (reason for reason, names in _REASONS.items() if op in names.split())
    return next(reasons, "this op is not supported")
