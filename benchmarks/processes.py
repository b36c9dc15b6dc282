"""A new process that loads a program and calls it, as a user's script would.

Each imports only NumPy and its own engine, which the race's workers would not do.
"""

from __future__ import annotations

import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass

from tensmith_dialect.types import Array
from tensmith_runtime.threads import thread_count

from .race import CHILD_VARIABLES, PATIENCE, NoTime

# The monotonic clock is the same for all processes. A child's `ru_maxrss` starts at its parent's.
_PROCESS = """
import pickle, sys, time, numpy
path, threads, calls, inputs = pickle.load(sys.stdin.buffer)
compiling = lambda: 0
{}
call()
end = time.monotonic()
for _ in range(calls - 1):
    call()
import json, re
status = open("/proc/self/status").read() if sys.platform == "linux" else "VmHWM: 0"
print(json.dumps([end, compiling(), 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", status)[1])]))
"""
TENSMITH = """
import tensmith
program = tensmith.compile(path, threads=threads)
call, compiling = lambda: program.run(inputs), lambda: program.timing.total
"""
ONNXRUNTIME = """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = threads
session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
call = lambda: session.run(None, inputs)
"""
JAX_SOFTMAX = """
import jax
call = lambda: jax.jit(jax.nn.softmax)(*inputs.values()).block_until_ready()
"""


@dataclass(frozen=True)
class Outcome:
    first_result: float  # seconds from the process's start
    compiling: float  # of those, in Tensmith's stages
    peak: int  # bytes of the resident set, on Linux


def run_process(
    engine: str,
    path: str,
    inputs: Mapping[str, Array],
    cache: str,
    calls: int = 1,
    python: str = sys.executable,
) -> Outcome:
    environment = {
        **os.environ,
        "TENSMITH_CACHE_DIR": cache,
        "TENSMITH_CACHE_SIZE": "",
        **CHILD_VARIABLES,
    }
    with tempfile.TemporaryFile() as given:
        pickle.dump((path, thread_count(None), calls, inputs), given)
        given.seek(0)
        line, start = [python, "-c", _PROCESS.format(engine)], time.monotonic()
        try:
            done = subprocess.run(
                line, stdin=given, capture_output=True, env=environment, timeout=PATIENCE
            )
        except subprocess.TimeoutExpired:
            raise NoTime("failed", f"no result in {PATIENCE} s") from None
    if done.returncode:
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise NoTime("failed", last_words or f"exit status {done.returncode}")
    end, compiling, peak = json.loads(done.stdout.splitlines()[-1])
    return Outcome(end - start, compiling, peak)
