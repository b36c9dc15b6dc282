import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import tensmith
from benchmarks.__main__ import main
from benchmarks.engines import ENGINES
from benchmarks.nearby import NEARBY
from benchmarks.race import Entry, NoTime, checked_error, has_lost, race
from benchmarks.report import Result, as_json, markdown
from benchmarks.searches import SEARCHES
from benchmarks.suite import WORKLOADS
from benchmarks.transforms import TRANSFORMS

TINY = WORKLOADS["tiny"]


def engines(*names):
    return [ENGINES[name] for name in names]


def test_times_every_engine_in_every_round():
    entries = race(TINY, engines("tensmith", "numpy"), rounds=2)
    assert {name: (e.status, len(e.rounds)) for name, e in entries.items()} == {
        "tensmith": ("timed", 2),
        "numpy": ("timed", 2),
    }
    assert Result(TINY, entries).fastest_peer == "numpy"


def test_a_wrong_result_is_not_timed():
    # The engine's process takes `tiny` from the suite, so only the reference changes.
    without_relu = replace(TINY, numpy=lambda a, b: a * b + a)
    entry = race(without_relu, engines("numpy"), rounds=1)["numpy"]
    assert (entry.status, entry.rounds) == ("wrong", [])
    assert "against float64" in entry.reason


@pytest.mark.parametrize("result", [[1, np.nan], [1, np.inf], [1, 1.0001], [1], [[1, 1]]], ids=str)
def test_the_check_refuses(result):
    with pytest.raises(NoTime):
        checked_error(np.array(result, np.float32), np.ones(2))


@pytest.mark.parametrize(
    ("error", "status"), [("ModuleNotFoundError", "missing"), ("RuntimeError", "failed")]
)
def test_a_peer_that_cannot_run_is_reported(tmp_path, monkeypatch, error, status):
    (tmp_path / "jax.py").write_text(f"raise {error}('no JAX here')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    entries = race(TINY, engines("xla"), rounds=1)
    note = markdown([Result(TINY, entries)]).splitlines()[-1]
    assert note.startswith(f"- xla {status}: ") and note.endswith("no JAX here (tiny)")


def test_an_outlier_does_not_hide_a_wrong_neighbour():
    with pytest.raises(NoTime):
        checked_error(
            np.array([2, 1e12]), np.array([1, 1e12]), check=SEARCHES["knn_outliers"].check
        )


def test_an_engine_that_hangs_is_ended(tmp_path, monkeypatch):
    (tmp_path / "jax.py").write_text("import time; time.sleep(1000)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr("benchmarks.race.PATIENCE", 0.1)
    entry = race(TINY, engines("xla"), rounds=1)["xla"]
    assert (entry.status, entry.reason) == ("failed", "no answer in 0.1 s")


def test_the_ratio_is_the_median_round_of_the_fastest_timed_peer_over_ours():
    entries = {
        "tensmith": Entry(rounds=[0.002, 0.009, 0.001], startup=0.25),
        "tensmith-default": Entry(rounds=[0.0025] * 3, startup=0.25),
        "numpy": Entry(rounds=[0.005] * 3, startup=0.01),
        "torch": Entry("wrong", "it is off"),
        "xla": Entry(rounds=[0.003, 0.0144, 0.002], startup=1.0),
    }
    results = [Result(TINY, entries)]
    lines = markdown(results).splitlines()
    running, startup = (line.replace("|", " ").split() for line in lines if "| tiny" in line)
    assert " ".join(running) == "tiny 2.00 2.50 5.00 wrong 3.00 xla 1.60 1.20 1.50"
    assert " ".join(startup) == "tiny 250 250 10.0 wrong 1000"
    stored = json.loads(json.dumps(as_json(results)))["workloads"]["tiny"]
    assert stored["engines"]["tensmith"]["ratio"] == pytest.approx(1.6)


@pytest.mark.parametrize(
    ("rounds", "lost"), [([4, 7], True), ([4], False), ([4, 5], False), ([2, 9, 9], False)]
)
def test_a_peer_has_lost_if_it_is_far_behind_in_both_first_rounds(rounds, lost):
    peers = {"numpy": Entry(rounds=rounds), "xla": Entry(rounds=[1, 2, 1])}
    assert has_lost("numpy", peers) == lost
    assert not has_lost("xla", peers) and not has_lost("tensmith", peers)


def test_a_named_peer_counts_however_slow_and_the_ratios_have_a_mean():
    def result(name, xla):
        entries = {"tensmith": 1, "numpy": 0.5, "xla": xla}
        timed = {engine: Entry(rounds=[seconds]) for engine, seconds in entries.items()}
        return Result(replace(TINY, name=name, peer="xla"), timed)

    report = markdown([result("one", 8), result("two", 2)])
    assert "tensmith: a geometric mean of 4.00 over 2 of 2 workloads" in report
    assert "at least 2.00 (two)" in report


@pytest.mark.parametrize("name", [n for n, w in WORKLOADS.items() if isinstance(w.source, Path)])
def test_a_workload_gives_its_program_every_argument(name):
    workload = WORKLOADS[name]
    arguments = [port.name for port in tensmith.load(workload.source).entry.inputs]
    assert arguments == [*workload.inputs, *workload.constants]


@pytest.mark.parametrize(
    ("arguments", "hint"), [(["matmull"], "'matmul'"), (["--engines", "numpi"], "'numpy'")]
)
def test_a_misspelt_name_gets_a_hint(arguments, hint):
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 2 and f"did you mean {hint}" in result.output


@pytest.mark.parametrize(
    "workload",
    [w for w in (NEARBY | SEARCHES | TRANSFORMS).values() if isinstance(w.source, Path | str)],
    ids=lambda w: w.name,
)
def test_a_nearby_workload_gives_its_program_every_argument(workload):
    program = workload.program()
    module = tensmith.load(program) if isinstance(program, Path) else program
    assert [port.name for port in module.entry.inputs] == [*workload.inputs, *workload.constants]


def test_nearby_workloads_share_their_processes(tmp_path):
    figures = tmp_path / "figures.json"
    options = ["--nearby", "--rounds=1", "--engines=tensmith,numpy", f"--json={figures}"]
    result = CliRunner().invoke(main, ["matmul_64x64*", "scan_1021", *options])
    assert result.exit_code == 0 and "first result" not in result.output
    raced = json.loads(figures.read_text())["workloads"]
    assert list(raced) == ["matmul_64x64x64", "scan_1021"]
    assert all(workload["engines"]["tensmith"]["ratio"] > 0 for workload in raced.values())
