"""Worker processes only ever help: the code is the same with them, and nothing is left behind."""

import os
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import pytest

import tensmith
import tensmith_dialect
from tensmith.backends.llvm.code_cache import KERNELS
from tensmith.codegen import generator, process, workers
from tensmith.driver import compile_module
from tensmith.options import Options
from tests.support.planning import chain

OPS = [op for n in range(3) for op in (f"add {{}}, {n}.5", "materialize {}")]


@pytest.fixture
def hired(monkeypatch):
    """Their processes. There is one for any program, and it gets all but the first kernel."""

    def recorded(*arguments, **named):
        processes.append(popen(*arguments, **named))
        return processes[-1]

    def patient(queue):
        while len(queue) > 1 and any("worker" in x.name for x in threading.enumerate()):
            time.sleep(0.001)
        return first_of(queue)

    processes, popen, first_of = [], subprocess.Popen, generator._first_of
    threads = threading.active_count()
    monkeypatch.setenv("TENSMITH_THREADS", "3")
    monkeypatch.setattr(workers, "MOST_WORKERS", 1)
    monkeypatch.setattr(workers, "_KERNELS_EACH", 1)
    monkeypatch.setattr(subprocess, "Popen", recorded)
    monkeypatch.setattr(generator, "_first_of", patient)
    monkeypatch.setattr(tensmith_dialect, "IMPORTED_AT", 2**63)  # somebody may be editing
    yield processes
    assert threading.active_count() == threads
    assert all(child.returncode is not None for child in processes)


def compiled(module=None):
    KERNELS.clear()
    timing = tensmith.Timing()
    executable = compile_module(module or chain(*OPS, type="tensor<[N]xf32>"), Options(), timing)
    assert (timing.kernels_compiled, timing.kernels_reused) == (3, 0)
    return executable.objects, executable.launches, executable.plan


def alone(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(workers, "MOST_WORKERS", 0)
        patch.setattr(generator, "_first_of", lambda queue: queue.popleft() if queue else None)
        return compiled()


def test_a_worker_gives_the_same_code(hired, monkeypatch):
    def counted(name, *rest):
        here.append(name)
        return printed(name, *rest)

    expected, here, printed = alone(monkeypatch), [], generator.printed
    monkeypatch.setattr(generator, "printed", counted)
    assert compiled() == expected and len(hired) == 1 and len(here) <= 1


def test_a_worker_loads_none_of_the_users_code(hired, monkeypatch, tmp_path):
    class Folder(str):
        __slots__ = ()

    (tmp_path / "sitecustomize.py").write_text("import os; os._exit(1)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    flags = SimpleNamespace(ignore_environment=1, no_user_site=1, no_site=0)  # as with `python -I`
    told = {"flags": flags, "path": [*sys.path, Folder("plugins"), tmp_path]}
    monkeypatch.setattr(process, "sys", SimpleNamespace(**vars(sys) | told))
    monkeypatch.setattr(process.signal, "pthread_sigmask", lambda *_: None)  # of pytest's thread
    with process.Process() as worker:
        assert worker.is_same_compiler()


@pytest.mark.parametrize(
    "change", ["w.generate = lambda *_, **__: os._exit(1)", "w.compiler_digest = lambda: 'other'"]
)
def test_a_worker_that_dies_or_has_other_source_leaves_its_kernels(hired, monkeypatch, change):
    changed = f"import os, {process.__name__} as w; {change}; w.serve()"
    monkeypatch.setattr(process, "_START", process._START.replace("; serve()", f"; {changed}"))
    assert compiled() == alone(monkeypatch) and len(hired) == 1


def test_it_compiles_where_no_process_can_start(hired, monkeypatch):
    def refuse(*arguments, **named):
        attempts.append(arguments)
        raise BlockingIOError

    attempts = []
    monkeypatch.setattr(subprocess, "Popen", refuse)
    assert compiled() == alone(monkeypatch) and len(attempts) == 1


@pytest.mark.parametrize(("name", "value"), [("executable", "/usr/bin/uwsgi"), ("frozen", True)])
def test_no_other_program_is_started(hired, monkeypatch, name, value):
    monkeypatch.setattr(sys, name, value, raising=False)
    monkeypatch.setattr(generator, "_first_of", lambda queue: queue.popleft() if queue else None)
    compiled()
    assert not hired


def test_ctrl_c_ends_them(hired, monkeypatch):
    def interrupt(queue):
        while not hired:
            time.sleep(0.001)
        raise KeyboardInterrupt

    monkeypatch.setattr(generator, "_first_of", interrupt)
    with pytest.raises(KeyboardInterrupt):
        compiled()
    with pytest.raises(ProcessLookupError):
        os.kill(hired[0].pid, 0)


def test_a_small_program_starts_none(monkeypatch):
    monkeypatch.setenv("TENSMITH_THREADS", "16")
    monkeypatch.setattr(workers, "MOST_WORKERS", 6)
    monkeypatch.setattr(workers.Workers, "_run", lambda self, start: started.append(self))
    started = []
    compiled()
    assert not started
