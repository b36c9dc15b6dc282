"""The random programs' guard pages do catch an overrun of one element."""

import faulthandler
import os
import signal
from dataclasses import replace

import numpy as np
import pytest

from tensmith.driver import compile_module
from tensmith.options import Options
from tests.support.fences import FencedProgram, fenced_scratch
from tests.support.programs import module_of

X = np.arange(35, dtype=np.float32).reshape(5, 7)


def fenced(at_end, change=lambda executable: executable):
    """It has one tensor in the workspace, and a softmax keeps its row in scratch."""
    body = "%m = graph.materialize %x; %y = graph.softmax %m; return %y"
    with fenced_scratch(at_end):
        executable = compile_module(module_of(body, "[M]x[N]xf32", x="[M]x[N]xf32"), Options())
    return FencedProgram(change(executable), 1, at_end)


def crashes(program):
    if not (child := os.fork()):
        faulthandler.disable()
        try:
            program(X)
        finally:
            os._exit(0)
    return -os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) in (signal.SIGSEGV, signal.SIGBUS)


@pytest.mark.parametrize("at_end", [False, True])
def test_a_sound_program_runs(at_end):
    np.testing.assert_allclose(fenced(at_end)(X).sum(axis=1), 1, rtol=1e-6)


def test_a_temporary_that_is_one_element_short():
    def short(buffer):
        return replace(buffer, bytes=buffer.bytes - 4) if buffer.kind == "workspace" else buffer

    def change(executable):
        launches = (replace(x, buffers=tuple(map(short, x.buffers))) for x in executable.launches)
        return replace(executable, launches=tuple(launches))

    assert crashes(fenced(True, change))


def test_scratch_that_begins_too_early():
    program = fenced(False)
    program.scratch_address -= 64
    assert crashes(program)
