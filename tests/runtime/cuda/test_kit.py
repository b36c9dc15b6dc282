"""The kit, on the mock driver. It holds a small project here, and uses this Python's packages."""

import json
import os
import subprocess
import sys
import time

import pytest

from tests.runtime.cuda.fake import FakeCuda
from tests.runtime.cuda.remote import mock_driver
from tools.gpu_kit import pack, runner

CONFTEST = """
def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true")
"""
TESTS = """
import ctypes, os
import numpy as np, pytest, tensmith
from carried import FACTOR
from project.built import TEXT

pytestmark = pytest.mark.gpu

@pytest.fixture
def double():
    return tensmith.compile(tensmith.parse(TEXT), device="cuda")

@pytest.mark.parametrize("n", [1, 2])
def test_right(double, n):
    assert double(np.float32([n])) == FACTOR * n

@pytest.mark.alone
def test_timed(double, record_property):
    record_property("ms", 1000 * sum(double.time_launches({"x": np.float32([1])})))

def test_wrong(double):
    assert double(np.float32([1])) == 3

def test_fault(double):
    (launch,), device = double.executable.launches, double.driver
    module = device.load(double.executable.code.decode())
    device.launch(module, launch.kernel, (1, 1, 1), (launch.threads, 1, 1), [256, 256])

def test_after_the_fault(double):
    assert double(np.float32([1])) == 2

def test_hang():
    ctypes.PyDLL(None).pause()  # with the GIL

def test_crash():
    os.abort()
"""
DOUBLE = "func.func @main(%x: tensor<1xf32>) -> tensor<1xf32> { %y = graph.add %x, %x\nreturn %y }"
FILES = {
    "source/pytest.ini": "[pytest]\nmarkers =\n gpu\n alone",
    "source/conftest.py": CONFTEST,
    "source/any/where/project/__init__.py": "",
    "source/checks/test_all.py": TESTS,
    "source/checks/test_broken.py": "import missing",
    "source/checks/test_cpu.py": "def test_cpu(): assert False",
    "installed/project/built.py": f"TEXT = {DOUBLE!r}",
    "packages/carried.py": "FACTOR = 2",
}


@pytest.fixture
def packed(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    pack.compress(tmp_path / "packages", packages := tmp_path / "packages.tar.xz")

    def write(platform=None):
        parts = tmp_path / "source", tmp_path / "installed", packages
        pack.write_kit(tmp_path / "kit.pyz", *parts, platform or runner.this_platform())
        return [sys.executable, "kit.pyz", "report", "--workers=1"]

    return write


@pytest.fixture
def on_mock(bindings, mock_libcuda, tmp_path):
    with mock_driver(mock_libcuda, FakeCuda) as environment:
        yield {"env": environment, "cwd": tmp_path, "stdout": subprocess.PIPE, "text": True}


def results_in(folder):
    header, *results = map(json.loads, (folder / "results.jsonl").read_text().splitlines())
    assert header["version"] == 1 and "numpy" in header["machine"]
    return {result["test"].rpartition("test_")[2]: result for result in results}


def test_it_goes_on_after_a_fault_and_a_crash(packed, on_mock, tmp_path):
    done = subprocess.run([*packed(), "-k", "not hang"], **on_mock)
    results = results_in(tmp_path / "report")
    assert [(name, result["outcome"]) for name, result in results.items()] == [
        ("broken.py", "not collected"),
        ("right[1]", "passed"),
        ("wrong", "failed"),
        ("fault", "failed"),
        ("after_the_fault", "passed"),
        ("crash", "crashed"),
        ("timed", "passed"),
        ("right[2]", "passed"),
    ]
    assert "a kernel has faulted" in results["fault"]["detail"]
    assert "in test_crash" in results["crash"]["detail"]
    assert done.returncode == 1 and "4 passed, 2 failed, 1 crashed" in done.stdout
    assert "| ms |\n|---|\n| 1.0 |" in (tmp_path / "report/report.md").read_text()


def test_it_goes_on_after_a_hang(packed, on_mock, tmp_path):
    subprocess.run([*packed(), "-k", "hang or crash", "--test-seconds=2"], **on_mock)
    results = results_in(tmp_path / "report")
    assert results["hang"]["outcome"] == "hung" and "in test_hang" in results["hang"]["detail"]
    assert "crash" in results


def test_a_run_that_is_killed_leaves_its_report(packed, on_mock, tmp_path):
    report = tmp_path / "report/report.md"
    with subprocess.Popen(
        [*packed(), "-k", "right or hang", "--test-seconds=15"], **on_mock
    ) as run:
        while run.poll() is None and not (
            report.exists() and "hang: running" in report.read_text()
        ):
            time.sleep(0.02)
        run.kill()
    assert "1 passed, 1 not run, 1 running" in report.read_text()
    assert results_in(report.parent)["right[1]"]["outcome"] == "passed"


def test_it_ends_when_its_time_is_up(packed, on_mock, tmp_path):
    done = subprocess.run([*packed(), "-k", "hang", "--seconds=3"], **on_mock)
    outcomes = {result["outcome"] for result in results_in(tmp_path / "report").values()}
    assert done.returncode == 1 and outcomes <= {"cut off", "not collected"}


def test_it_stops_at_once_where_no_driver_opens(packed, tmp_path):
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(packed(), cwd=tmp_path, env=hidden, capture_output=True, text=True)
    assert done.returncode == 1 and "the driver cannot be opened" in done.stderr
    (result,) = results_in(tmp_path / "report").values()
    assert "ResourceError" in result["detail"] and result["detail"] in done.stderr


def test_it_names_the_python_that_it_is_for(packed, tmp_path):
    command = packed(("Linux", "x86_64", "3.2"))
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "is for Linux on x86_64, with Python 3.2" in done.stderr


def test_a_kit_that_is_too_large_is_refused(packed, tmp_path, monkeypatch):
    monkeypatch.setattr(pack, "MAX_BYTES", 1000)
    with pytest.raises(SystemExit, match="must stay under"):
        packed()
    assert not (tmp_path / "kit.pyz").exists()
