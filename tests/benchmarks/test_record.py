import json
import pickle

import pytest
from click.testing import CliRunner

from benchmarks import record
from benchmarks.figures import Figures
from benchmarks.race import Entry, NoTime


@pytest.fixture
def file(tmp_path):
    return tmp_path / "figures.json"


@pytest.fixture
def run(file):
    def run(*arguments):
        return CliRunner().invoke(record.main, [f"--file={file}", "--commit=abc", *arguments])

    return run


@pytest.fixture
def calls(monkeypatch):
    """A suite of three rows. It gives those that were measured, and what each is to raise."""
    measured, faults = [], {}

    def measure(row, rounds, workers):
        measured.append(row)
        if row in faults:
            raise faults.pop(row)
        return {"seconds": len(measured) / 3e6}

    monkeypatch.setitem(record.SUITES, "calls", record.Suite(["a", "b", "c"], 7, measure))
    return measured, faults


def test_a_failing_row_is_recorded_and_tried_again(run, calls, file):
    measured, faults = calls
    faults["b"] = OSError("no /home/someone/model.onnx")
    result = run("calls")
    assert result.exit_code == 1 and "It failed on b." in result.stdout
    assert Figures.read(file).suites["calls"] == {
        "a": {"commit": "abc", "rounds": 7, "seconds": 3.333e-7},
        "b": {"commit": "abc", "rounds": 7, "failed": "OSError: no model.onnx"},
        "c": {"commit": "abc", "rounds": 7, "seconds": 1e-6},
    }
    assert run("calls").exit_code == 0 and measured == [*"abcb"]


def test_it_resumes_after_an_interruption(run, calls, file):
    measured, faults = calls
    faults["b"] = KeyboardInterrupt()
    run("calls")
    assert [row is None for row in Figures.read(file).suites["calls"].values()] == [0, 1, 1]
    assert run("calls").exit_code == 0 and measured == [*"abbc"]


def test_a_row_is_measured_again_on_request_or_for_another_commit(run, calls, file):
    measured, _ = calls
    run("calls")
    assert "in 2 to 7 rounds" in run("calls", "--only=b", "--rounds=2").stdout
    run("calls", "--commit=def")
    assert measured == [*"abcbabc"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"machine": "other"}, "are for machine other, not"),
        ({"packages": {"numpy": "0.1"}}, "are for numpy 0.1, not"),
        ({"version": 2}, "not in version 1"),
        ({"workloads": {}}, "not from `benchmarks.record`"),
    ],
)
def test_figures_that_do_not_belong_together_are_refused(run, calls, file, change, message):
    run("calls")
    file.write_text(before := json.dumps(json.loads(file.read_text()) | change))
    result = run("calls", "--only=a")
    assert result.exit_code == 1 and message in result.output and file.read_text() == before
    assert run("calls", "--only=a", "--anew").exit_code == 0
    assert [*Figures.read(file).tried("calls")] == ["a"]


def test_a_misspelt_row_gets_a_hint(run, file):
    result = run("zoo", "--only=pipper")
    assert result.exit_code == 2 and "did you mean 'piper'" in result.output and not file.exists()


def test_a_race_is_recorded_and_a_missing_peer_leaves_it_unfinished(run, file, monkeypatch):
    (file.parent / "jax.py").write_text("raise ModuleNotFoundError('no JAX here')")
    monkeypatch.setenv("PYTHONPATH", str(file.parent))
    result = run("science", "--only=cdist", "--rounds=1")
    assert result.exit_code == 1 and "xla missing: no JAX here" in result.stderr
    (cdist,) = Figures.read(file).results("science")
    assert [*cdist.seconds] == ["tensmith-default", "tensmith-jit"]


def test_a_row_keeps_its_times_if_its_peak_cannot_be_measured(run, file, monkeypatch):
    def add_peaks(workload, entries):
        raise NoTime("failed", "it ran out of memory")

    entries = {name: Entry(rounds=[1.0]) for name in ("tensmith-default", "onnxruntime")}
    monkeypatch.setattr(record, "race", lambda *_: entries)
    monkeypatch.setattr(record, "add_peaks", add_peaks)
    assert "it ran out of memory" in run("zoo", "--only=unet").stderr
    assert Figures.read(file).results("zoo")[0].ratio("tensmith-default") == 1


def test_the_reason_for_no_time_survives_the_way_from_a_rows_process():
    arrived = pickle.loads(pickle.dumps(NoTime("missing", "it needs gcc")))
    assert (arrived.status, str(arrived)) == ("missing", "it needs gcc")
