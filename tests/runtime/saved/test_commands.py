"""`tensmith build`, and the commands that take what it writes."""

import json
from pathlib import Path

import numpy as np
import pytest

import tensmith
from tests.support.command import tensmith_
from tests.support.planning import DENSE, dense_inputs


@pytest.fixture(autouse=True)
def built(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("dense.mlir").write_text(DENSE)
    np.save("x.npy", dense_inputs()["x"])
    np.savez("w.npz", w=dense_inputs()["w"])
    return tensmith_("build dense.mlir --constants w.npz --profile reproducible -o model.tsm")


def test_run_bench_and_plan_take_it_under_any_name(built):
    assert "2 kernels" in built.stderr
    Path("model.tsm").rename("model")
    Path("dense.mlir").unlink()
    tensmith_("run model --input x=x.npy -o y.npy")
    program = tensmith.compile(tensmith.parse(DENSE), profile="reproducible")
    np.testing.assert_array_equal(np.load("y.npy"), program(**dense_inputs()))
    assert "tensor<3x24xf32>" in tensmith_("run model --dim T=3").stdout
    bench = json.loads(tensmith_("bench model --dim T=3 --seconds 0 --json").stdout)
    assert (bench["sizes"], len(bench["launches"])) == ({"T": 3}, 2)
    assert "profile reproducible" in tensmith_("plan model").stdout


def test_check_holds_it_to_its_source():
    line = "check model.tsm --source dense.mlir --constants w.npz"
    assert "ok:" in tensmith_(line).stdout
    np.savez("w.npz", w=-dense_inputs()["w"])
    assert "does not give the bits of dense.mlir" in tensmith_(line, status=1).stderr


def test_certify_takes_the_capsules_in_its_plan():
    Path("not.mlir").write_text(
        "func.func @main(%x: tensor<4xi1>) -> tensor<4xi1> { %y = graph.not %x\n return %y }"
    )
    tensmith_("build not.mlir -o not.tsm")
    report = json.loads(tensmith_("certify not.tsm -o -").stdout)
    (entry,) = report["capsules"]
    assert entry["holds"] and "not" in entry["capsule"]


def test_a_gpu_program_is_built_without_a_gpu():
    saved = tensmith_("build dense.mlir --constants w.npz --target sm_80 -o -").stdout_bytes
    Path("gpu.tsm").write_bytes(saved)
    tensmith_("run gpu.tsm --device cuda-sim --input x=x.npy -o gpu.npy")
    tensmith_("run model.tsm --input x=x.npy -o cpu.npy")
    np.testing.assert_allclose(np.load("gpu.npy"), np.load("cpu.npy"), rtol=1e-5)
    assert "launch.json" in tensmith_("emit gpu.tsm -o bundle").stdout


def test_what_it_cannot_do_is_refused():
    Path("short.tsm").write_bytes(Path("model.tsm").read_bytes()[:-9])
    for line, status, message in (
        ("run model.tsm --profile approximate", 2, "compiled already: give --profile to build"),
        ("bench model.tsm --constants w.npz", 2, "give --constants to build"),
        ("check model.tsm", 2, "needs its --source"),
        ("check dense.mlir --source dense.mlir", 2, "needs its --source"),
        ("run model.tsm --dim Q=3", 1, "'Q'"),
        ("opt model.tsm", 1, "holds no IR"),
        ("emit model.tsm", 1, "holds no IR"),
        ("run short.tsm", 1, "short.tsm is damaged"),
        ("build dense.mlir -o model.tsm/inside.tsm", 1, "cannot write"),
    ):
        assert message in tensmith_(line, status).stderr, line


def test_timing_lists_the_stages_and_the_kernels():
    table = tensmith_("run dense.mlir --constants w.npz --timing").stderr
    stages = [line.split()[0] for line in table.splitlines() if line.strip()]
    wanted = ["parse", "inline", "select-capsules", "lower", "emit", "weights", "link", "total"]
    assert [stage for stage in stages if stage in wanted] == wanted
    assert " reused; disk cache: off" in table
