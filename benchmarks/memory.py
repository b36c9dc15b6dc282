"""The peak resident set of a process that loads a model and calls it, on Linux."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping

from .processes import ONNXRUNTIME, TENSMITH, run_process
from .race import Entry
from .workload import Workload

_CALLS = 3  # ONNX Runtime's arena grows in the second too


def peaks(workload: Workload, profile: str = "approximate") -> Iterator[int]:
    """In bytes: ONNX Runtime's, and then Tensmith's with an empty and with a warm cache."""
    path, inputs = str(workload.path()), workload.draw().inputs
    with tempfile.TemporaryDirectory() as cache:
        for engine in (ONNXRUNTIME, TENSMITH, TENSMITH):
            yield run_process(engine, path, inputs, cache, profile, _CALLS).peak


def add_peaks(workload: Workload, entries: Mapping[str, Entry]) -> None:
    """To a race's entries: ONNX Runtime's, and the `default` profile's with an empty cache."""
    pair = [entries.get(engine) for engine in ("onnxruntime", "tensmith-default")]
    if workload.model_file and all(entry and entry.status == "timed" for entry in pair):
        for entry, peak in zip(filter(None, pair), peaks(workload, "default"), strict=False):
            entry.peak = peak
