"""Runs the ONNX nodes that have no importer through ONNX Runtime, each in a session of its own."""

from __future__ import annotations

import base64
import functools
import importlib.util
import itertools
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensmith.capsules.capsule import (
    ANY_SHAPES,
    ONNX_RUNTIME,
    Capsule,
    Contract,
    Evidence,
    Numerics,
)
from tensmith.capsules.registry import CapsuleModule
from tensmith_dialect.errors import InputError
from tensmith_dialect.types import BF16, ELEMENTS, Array
from tensmith_runtime.devices import HOST

from .checked_results import TYPES_CHECKED, check_result

_TICKETS = itertools.count()
_FATAL = 4  # ONNX Runtime logs each error that it also raises


class _Kept(threading.local):
    """A node's results with their ticket, from when it gave their shapes until they are fetched."""

    def __init__(self) -> None:
        self.by_model: dict[str, tuple[int, list[Array]]] = {}


_KEPT = _Kept()


def unavailable() -> str | None:
    is_there = importlib.util.find_spec(ONNX_RUNTIME)
    return None if is_there else "it needs a package: pip install onnxruntime"


def new_session(model: bytes) -> Any:
    """On the calling thread alone, since a pool for each node would outnumber the cores."""
    runtime: Any = importlib.import_module(ONNX_RUNTIME)
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, _FATAL
    return runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


@functools.lru_cache(maxsize=1024)
def _session(model: str) -> Any:
    return new_session(base64.b64decode(model))


def _results(inputs: Sequence[Array], attributes: Mapping[str, Any]) -> list[Array]:
    try:
        session = _session(attributes["model"])
        feeds = {info.name: x for info, x in zip(session.get_inputs(), inputs, strict=True)}
        return [*session.run(None, feeds)]
    except Exception as error:  # it has error types of its own
        raise InputError(f"{attributes['op']}: {error}") from None


def _run(inputs: Sequence[Array], outputs: Sequence[Array], attributes: Mapping[str, Any]) -> None:
    if attributes["gives"] == "kept":
        *inputs, shapes = inputs
        # A pass may have moved the two apart, as out of a loop. Then the node runs again.
        ticket, results = _KEPT.by_model.pop(attributes["model"], (None, []))
        results = results if ticket == shapes[0] else _results(inputs, attributes)
    else:
        results = _results(inputs, attributes)
    if attributes["gives"] == "shapes":
        _KEPT.by_model[attributes["model"]] = (ticket := next(_TICKETS)), results
        results = [np.array([ticket, *(size for x in results for size in x.shape)], np.int64)]
    for output, result in zip(outputs, results, strict=True):
        check_result(attributes["op"], result, output)
        output[...] = result


_CONTRACTS = (
    TYPES_CHECKED,
    Contract(
        "value",
        "The results are ONNX Runtime's. Nothing here bounds their error.",
        Evidence("boundary", "the installed ONNX Runtime"),
    ),
)
_ELEMENTS = tuple(name for name, x in ELEMENTS.items() if not x.is_complex and x is not BF16)
CAPSULE = Capsule(
    "session",
    "onnx",
    ONNX_RUNTIME,
    HOST,
    _ELEMENTS,
    "external",
    Numerics("unspecified", special_values=False),
    _CONTRACTS,
    ANY_SHAPES,
    _run,
)
MODULE = CapsuleModule(ONNX_RUNTIME, [CAPSULE], unavailable)
