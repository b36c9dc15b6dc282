"""Emitted objects link with the runtime library, and run with no Python."""

import shutil
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest

import tensmith
from tests.runtime.saved.programs import SOURCE, WEIGHTS, expected
from tests.support.command import tensmith_
from tests.support.decisions import DECISIONS
from tests.support.native import LIBRARY, cc, run, succeeds
from tests.support.planning import ROOT

EXAMPLE = ROOT / "examples/c_host"


def test_two_programs_link_into_one_host(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("all.mlir").write_text(SOURCE)
    np.savez("weights.npz", **WEIGHTS)
    tensmith_("emit all.mlir --constants weights.npz --format obj --name all -o .")
    shutil.copy(EXAMPLE / "classifier.mlir", ".")
    tensmith_("emit classifier.mlir --format obj -o .")
    Path("kept.mlir").write_text(str(DECISIONS["growing"].module()))
    tensmith_("emit kept.mlir --format obj --name kept -o .")
    source = Path(__file__).with_name("host_test.c")
    succeeds(
        cc("-Werror", "-I.", source, "all.o", "kept.o", "program.o", *LIBRARY, "-lm", "-o", "host")
    )
    *numbers, fault = succeeds(run("./host")).splitlines()
    rows, state = expected([4, -1, 0], 2, 3, np.zeros((6, 8), "f"))
    assert [*map(float, numbers)] == [*rows.flat, *state.flat]
    assert fault == "all.mlir:7:11: an index is out of range for an axis of size 5"


@pytest.mark.parametrize("name", ["1st", "a-b", "tsm_run", "Tensmith"])
def test_a_name_that_c_cannot_take_is_refused(name):
    assert "C identifier" in tensmith_(f"emit f.mlir --format obj --name {name} -o .", 1).stderr


def test_the_example_builds_with_cmake(tmp_path):
    scripts = sysconfig.get_path("scripts")
    if not (cmake := shutil.which("cmake") or shutil.which("cmake", path=scripts)):
        pytest.skip("needs cmake")
    settings = [f"-DTENSMITH={scripts}/tensmith", "-DCMAKE_C_FLAGS=-Werror"]
    succeeds(run(cmake, "-S", EXAMPLE, "-B", tmp_path, *settings))
    succeeds(run(cmake, "--build", tmp_path))
    features = np.random.default_rng(0).integers(8, size=(4000, 4)).astype("f")
    text = "\n".join(" ".join(map(str, row)) for row in features)
    done = subprocess.run(
        [tmp_path / "classify"], input=text, capture_output=True, text=True, env={}
    )
    wanted = tensmith.compile(EXAMPLE / "classifier.mlir")(features)
    np.testing.assert_array_equal(np.loadtxt(succeeds(done).splitlines(), "f"), wanted)
    assert b"libpython" not in (tmp_path / "classify").read_bytes()
