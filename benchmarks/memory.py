"""The peak resident set of a process that loads a model and calls it, on Linux."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping

from .processes import ONNXRUNTIME, TENSMITH, run_process
from .race import Entry
from .workload import Workload

_CALLS = 3  # ONNX Runtime's arena grows in the second too
_SCRIPTS = {"onnxruntime": ONNXRUNTIME, "tensmith-default": TENSMITH}


def add_peaks(workload: Workload, entries: Mapping[str, Entry]) -> None:
    """To a race's entries: ONNX Runtime's, and the `default` profile's with an empty cache."""
    timed = {name for name, entry in entries.items() if entry.status == "timed"}
    if not workload.model_file or not timed >= _SCRIPTS.keys():
        return
    path, inputs = str(workload.path()), workload.draw().inputs
    for name, script in _SCRIPTS.items():
        with tempfile.TemporaryDirectory() as cache:
            outcome = run_process(script, path, inputs, cache, _CALLS)
        entries[name].peak, entries[name].compiling = outcome.peak, outcome.compiling or None


def allowance(peer_bytes: float) -> float:
    """The target for Tensmith's peak."""
    return 1.25 * peer_bytes + 100 * 2**20
