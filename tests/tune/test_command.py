"""`tensmith tune`, and the cost model in `plan` and `bench`."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import tensmith
from tensmith.cache.tuning import load_records, store_records
from tensmith.cli import main
from tensmith.targets import host_cpu
from tensmith.tune import peaks
from tensmith.tune.tuner import Tuner
from tensmith_runtime.cpu import CpuProgram
from tests.tune.samples import NEGATION, PEAKS

X = np.ones((3, 40), "f")
MEASURE, TIME_LAUNCHES = peaks._measure, CpuProgram.time_launches


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch, cache):
    """One on which a launch takes as many microseconds as its schedule has lanes."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(peaks, "_measure", lambda threads: PEAKS)
    monkeypatch.setattr(
        CpuProgram,
        "time_launches",
        lambda self, inputs: [1e-6 * x["schedule"]["lanes"] for x in self.plan["launches"]],
    )
    monkeypatch.setitem(Tuner.__init__.__kwdefaults__, "patience", 0)
    Path("neg.mlir").write_text(str(NEGATION))


def tensmith_(line, status=0):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def launch_of(program):
    (launch,) = program.plan["launches"]
    return launch["schedule"]["lanes"], launch["tuned"]


def test_later_compilations_take_the_winner_in_any_process_unless_the_text_says_otherwise():
    default, tuned = launch_of(tensmith.compile("neg.mlir"))
    assert not tuned
    assert "none left" in tensmith_("tune neg.mlir --at T=9").stdout
    program = tensmith.compile("neg.mlir")
    assert launch_of(program) == (max(default // 4, 2), True)
    assert np.array_equal(program(X), -X)
    command = [sys.executable, "-m", "tensmith", "plan", "neg.mlir"]
    assert "(tuned)" in subprocess.run(command, capture_output=True, text=True).stdout
    stated = tensmith.parse(str(NEGATION).replace("neg %x", "neg %x {schedule = {lanes = 32}}"))
    assert launch_of(tensmith.compile(stated)) == (32, False)


def test_ctrl_c_keeps_the_best_so_far(monkeypatch):
    rounds = Tuner.rounds

    def interrupted(self):
        for _ in rounds(self):
            if self.best:
                raise KeyboardInterrupt
            yield

    monkeypatch.setattr(Tuner, "rounds", interrupted)
    assert "none left" not in tensmith_("tune neg.mlir").stdout
    assert launch_of(tensmith.compile("neg.mlir"))[1]


def test_a_record_that_the_recipe_no_longer_takes_is_passed_over():
    tensmith_("tune neg.mlir --budget 0")
    (key,) = load_records(host_cpu())
    store_records(host_cpu(), {key: {"no_such_setting": 1}})
    assert not launch_of(tensmith.compile("neg.mlir"))[1]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--at N=3", "unknown size 'N'"), ("--device cuda-sim", "cannot be timed on this device")],
)
def test_tune_refuses(flags, cause):
    assert cause in tensmith_(f"tune neg.mlir {flags}", status=1).stderr


def test_plan_and_bench_hold_a_launch_against_the_roofline():
    (launch,) = json.loads(tensmith_("plan neg.mlir --dim T=1000 --json").stdout)["launches"]
    assert (launch["operations"], launch["bytes"], launch["intensity"]) == (40_000, 320_000, 1 / 8)
    assert launch["bound_by"] == "memory"
    assert launch["roofline_seconds"] == pytest.approx(320_000 / 1e11)
    share = 100 * 3.2 / launch["schedule"]["lanes"]
    assert f" {share:.1f}   memory" in tensmith_("bench neg.mlir --dim T=1000 --seconds 0").stdout
    for flags in ("", "--dim T=1000 --target sm_80"):
        (launch,) = json.loads(tensmith_(f"plan neg.mlir --json {flags}").stdout)["launches"]
        assert launch["roofline_seconds"] is None


def test_the_peaks_are_measured_once_and_then_read(monkeypatch):
    monkeypatch.setattr(peaks, "_measure", MEASURE)
    monkeypatch.setattr(CpuProgram, "time_launches", TIME_LAUNCHES)
    monkeypatch.setattr(peaks, "_FOOTPRINTS", (2**18, 2**20))
    monkeypatch.setattr(peaks, "_SAMPLES", 3)
    measured = peaks.machine_peaks(3)
    assert 0 < measured.flops < np.inf and all(rate > 0 for _, rate in measured.bandwidths)
    monkeypatch.setattr(peaks, "_measure", None)
    assert peaks.machine_peaks(3) == measured
