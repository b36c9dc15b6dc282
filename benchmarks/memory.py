"""The peak resident set of a process that loads a model and calls it, on Linux.

Each process imports only NumPy and its own engine, which the race's workers would not do.
"""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping

from tensmith_dialect.types import Array
from tensmith_runtime.cpu import thread_count

from .race import Entry, NoTime
from .workload import Workload

# ONNX Runtime's arena grows in the second call too. A child's `ru_maxrss` starts at its parent's.
_PROCESS = """
import pickle, re, sys, numpy
path, threads, profile, inputs = pickle.load(sys.stdin.buffer)
{}
for _ in range(3):
    call()
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
_TENSMITH = """
import tensmith
program = tensmith.compile(path, profile=profile, threads=threads)
call = lambda: program.run(inputs)
"""
_ONNXRUNTIME = """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = threads
session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
call = lambda: session.run(None, inputs)
"""


def _peak(code: str, cache: str, path: str, profile: str, inputs: Mapping[str, Array]) -> int:
    done = subprocess.run(
        [sys.executable, "-c", _PROCESS.format(code)],
        input=pickle.dumps((path, thread_count(None), profile, inputs)),
        capture_output=True,
        env={**os.environ, "TENSMITH_CACHE_DIR": cache, "ORT_DISABLE_TELEMETRY": "1"},
    )
    if done.returncode:
        raise NoTime("failed", done.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    return 1024 * int(done.stdout)


def peaks(workload: Workload, profile: str = "approximate") -> Iterator[int]:
    """In bytes: ONNX Runtime's, and then Tensmith's with an empty and with a warm cache."""
    path, inputs = str(workload.path()), workload.draw().inputs
    with tempfile.TemporaryDirectory() as cache:
        for code in (_ONNXRUNTIME, _TENSMITH, _TENSMITH):
            yield _peak(code, cache, path, profile, inputs)


def add_peaks(workload: Workload, entries: Mapping[str, Entry]) -> None:
    """To a race's entries: ONNX Runtime's, and the `default` profile's with an empty cache."""
    pair = [entries.get(engine) for engine in ("onnxruntime", "tensmith-default")]
    if workload.model_file and all(entry and entry.status == "timed" for entry in pair):
        for entry, peak in zip(filter(None, pair), peaks(workload, "default"), strict=False):
            entry.peak = peak
