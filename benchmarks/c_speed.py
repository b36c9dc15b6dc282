"""Emitted C against the JIT."""

from __future__ import annotations

import shutil
import statistics
import tempfile
from pathlib import Path
from time import perf_counter
from typing import Any

from tensmith_runtime import Program, load
from tensmith_runtime.threads import thread_count

from .emitted_c import CProgram, build, emit
from .race import NoTime
from .suite import WORKLOADS
from .worker import seconds_per_call

MODELS = "minilm_1x128", "resnet50"
_COMPILERS, _FLAGS = ("gcc", "clang"), ("-O2", "-march=native", "-pthread")


def against_jit(name: str, rounds: int) -> dict[str, Any]:
    """The JIT's seconds for a call, and for each installed compiler those and its build's."""
    workload, threads = WORKLOADS[name], thread_count(None)
    data, builds = workload.draw(), {}
    with tempfile.TemporaryDirectory() as where:
        executable = emit(workload.program(), folder := Path(where), constants=data.constants)
        programs: list[Program] = [load(executable, threads=threads)]
        for compiler in filter(shutil.which, _COMPILERS):
            start = perf_counter()
            library = build(folder, [compiler, *_FLAGS])
            builds[compiler] = perf_counter() - start
            programs.append(CProgram(executable, library, threads))
    if not builds:
        raise NoTime("missing", f"it needs {' or '.join(_COMPILERS)}")
    arguments = tuple(data.inputs.values())
    expected, *results = (workload.to_check(program(*arguments)) for program in programs)
    for compiler, result in zip(builds, results, strict=True):
        if [x.tobytes() for x in result] != [x.tobytes() for x in expected]:
            raise NoTime("wrong", f"the result from {compiler} lacks the JIT's bits")
    turns = [[seconds_per_call(program, arguments) for program in programs] for _ in range(rounds)]
    jit, *others = map(statistics.median, zip(*turns, strict=True))
    built = zip(builds.items(), others, strict=True)
    return {"jit": jit, "compilers": {c: {"seconds": x, "build": took} for (c, took), x in built}}
