"""The race on a GPU, and as far as it goes on a fake driver, PyTorch's CPU and a fake clock."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from benchmarks import gpu
from tensmith_runtime.cuda import native
from tests.runtime.cuda.fake import FakeCuda

SMALL = {
    "matmul": {"1024": "24"},
    "attention": {"[S]": "20", "x12x": "x1x"},
    "conv3x3": {"128": "8", "56": "5"},
    "ffn": {"[T]": "3", "768": "16", "3072": "24"},
    "gemv": {"4096": "40"},
    "softmax": {"?x?": "3x70"},
    "layer_norm": {"[T]": "2"},
    "pointwise": {"[N]": "50"},
    "scan": {"[N]": "50"},
}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def fake_card(torch, monkeypatch):
    fake = FakeCuda()
    event = SimpleNamespace(record=int, synchronize=int, elapsed_time=lambda end: 2.0)
    monkeypatch.setattr(native, "_bindings", lambda: fake)
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: event)
    monkeypatch.setattr(gpu, "open_bench", lambda n: (gpu.Bench(torch, "cpu", n, 1000), "Fake"))
    monkeypatch.setattr(gpu, "CASES", [replace(x, sizes=SMALL[x.workload]) for x in gpu.CASES])
    return fake


def race(case, rounds, record_property):
    result = gpu.open_bench(rounds)[0].race(case)
    for column, cell in gpu.cells(result).items():
        record_property(column, cell)
    assert result.is_right, result


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("case", gpu.CASES, ids=lambda case: case.name)
def test_each_case_is_right_at_its_full_size(case, torch, record_property):
    """Its times go into the report, and decide nothing."""
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    race(case, gpu.ROUNDS, record_property)


def test_a_race_in_a_test_records_its_row(fake_card):
    row = {}
    race(gpu.CASES[0], 1, row.__setitem__)
    assert (row["Case"], row["PyTorch, ms"]) == ("matmul_f16", "2.000")


def test_every_case_is_checked_timed_and_reported(fake_card, tmp_path):
    names = [case.name for case in gpu.CASES if case.format != "bf16"]  # NumPy cannot export it
    done = CliRunner().invoke(gpu.main, [*names, "--rounds=1", "--json", tmp_path / "race.json"])
    assert done.exit_code == 0, done.output
    report = json.loads((tmp_path / "race.json").read_text())
    cases = {case["name"]: case for case in report["cases"]}
    assert list(cases) == names and all(f"| {name} |" in done.output for name in names)
    assert cases["matmul_f16"]["instructions"] == ["mma.m16n8k16.f16"]
    assert cases["matmul_tf32"]["instructions"] == ["mma.m16n8k8.tf32"]
    assert report["copy_bytes_per_second"] == 2 * 1000 / 0.002
    softmax = cases["softmax_f32"]
    assert softmax["copy_share"] == pytest.approx(2 * 3 * 70 * 4 / softmax["seconds"] / 1e6)
    assert softmax["aim_is_met"] == (softmax["copy_share"] >= 0.85)


def test_a_wrong_result_fails_the_race(fake_card, monkeypatch):
    wrong = replace(gpu.WORKLOADS["softmax"], torch=lambda torch, x: x.softmax(0))
    monkeypatch.setitem(gpu.WORKLOADS, "softmax", wrong)
    done = CliRunner().invoke(gpu.main, ["softmax_f32", "--rounds=1"])
    assert done.exit_code == 1 and "WRONG" in done.output


def test_without_a_card_it_says_so(torch, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    done = CliRunner().invoke(gpu.main, [])
    assert done.exit_code == 1 and "needs an NVIDIA GPU" in done.output
    assert "did you mean" in CliRunner().invoke(gpu.main, ["matmul_f61"]).output
