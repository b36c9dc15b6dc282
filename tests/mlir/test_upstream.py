"""Upstream MLIR as a second compiler, for the whole table of ops."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import tensmith
from tensmith.cli import main
from tensmith.mlir import scalars
from tensmith.mlir.export import export
from tensmith.mlir.run import run_in_mlir
from tensmith.options import Options
from tensmith_dialect.interpreter import Interpreter
from tests.ops.cases import CASES
from tests.support import kernels
from tests.support.decisions import DECISIONS
from tests.support.upstream import REFUSED, assert_row_agrees, inputs_of, skip_without_bindings

WAVES = """
func.func @main(%u0: tensor<[H]x[W]xf32>, %w: tensor<[W]x3xf32>, %steps: tensor<i64>)
    -> tensor<[H]x3xf32> {
  %last, %before = graph.for %i to %steps iter_args(%u = %u0, %previous = %u0) {
    %lap = graph.stencil %u {kind = "laplacian", axes = [0, 1], boundary = "periodic"}
    %time = graph.cast %i {to = f32}
    %coast = graph.sub %time, %previous
    %next = graph.fma %lap, 0.25, %coast
    graph.yield %next, %u
  }
  %y = graph.matmul %last, %w
  return %y
}"""


@pytest.fixture(scope="module")
def mlir():
    skip_without_bindings()


@pytest.fixture
def waves(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("waves.mlir").write_text(WAVES)
    np.savez("weights.npz", w=np.arange(15, dtype="f").reshape(5, 3))
    return lambda line: CliRunner().invoke(main, line.split(), catch_exceptions=False)


@pytest.mark.parametrize("decision", DECISIONS.values(), ids=DECISIONS)
def test_mlir_decides_as_it_runs(decision, mlir):
    inputs = {"x": np.float32([1, 6, 11, 5, 10, 4, 9]), "n": np.array(3)}
    expected = decision.meaning(**inputs)
    actual = run_in_mlir(export(decision.module(), Options()), inputs, {})
    np.testing.assert_equal(actual, list(expected) if isinstance(expected, tuple) else [expected])


@pytest.mark.sampled(2, always=True)
@pytest.mark.parametrize("case", [x for x in CASES if x.name not in REFUSED], ids=str)
def test_mlir_computes_what_the_interpreter_does(case, mlir):
    exported = export(case.module, Options(constants=case.constants))
    inputs = inputs_of(case)
    expected = Interpreter(case.module)(**inputs, **case.constants)
    actual = run_in_mlir(exported, inputs, case.constants)
    assert_row_agrees(case, actual, expected)


@pytest.mark.parametrize("case", [x for x in CASES if x.name in REFUSED], ids=str)
def test_what_has_no_form_is_refused_by_name(case):
    with pytest.raises(tensmith.CompileError, match=f"{case.name} has no form in MLIR"):
        export(case.module, Options(constants=case.constants))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("case", kernels.CASES, ids=str)
def test_mlir_runs_a_kernel_that_is_written_by_hand(case, mlir):
    *_, (_, inputs, expected) = (run for run in case.runs() if max(run[0].values()) < 1000)
    actual = run_in_mlir(export(case.module, Options()), inputs, {})
    for got, wanted in zip(actual, expected, strict=True):
        assert got.dtype == wanted.dtype
        np.testing.assert_allclose(got, wanted, 1e-5, 1e-5 * np.abs(wanted).max())


def test_emit_needs_no_mlir_and_keeps_a_matmuls_structure_and_its_weights_outside(waves):
    text = waves("emit waves.mlir --format mlir --constants weights.npz").stdout
    dialects = set(re.findall(r"\b([a-z]+)\.[a-z_]+ ", text)) - {"graph"}
    assert dialects == {"func", "linalg", "tensor", "arith", "math", "scf", "cf"}
    assert '%arg2: tensor<5x3xf32> {graph.name = "w"}' in text
    maps = (f"affine_map<(d0, d1, d2) -> ({axes})>" for axes in ("d0, d2", "d2, d1", "d0, d1"))
    assert all(each in text for each in maps)
    assert '["parallel", "parallel", "reduction"]' in text


def test_a_weight_that_both_branches_read_is_one_argument():
    side = '{{\n%{0} = graph.parameter {{name = "w"}} : tensor<2xf32>\ngraph.yield %{0}\n}}'
    head = "func.func @main(%c: tensor<i1>) -> tensor<2xf32> {"
    text = f"{head}\n%y = graph.if %c {side.format('a')} else {side.format('b')}\nreturn %y\n}}"
    exported = export(tensmith.parse(text), Options())
    assert exported.text.count('graph.name = "w"') == len(exported.parameters) == 1


def test_check_against_mlir_passes_and_can_fail(waves, mlir, monkeypatch):
    command = "check waves.mlir --against mlir --constants weights.npz"
    assert waves(command).stdout == "ok: MLIR agrees on 1 result\n"
    monkeypatch.setitem(scalars._ON_FLOATS, "sub", "arith.addf")
    failed = waves(command)
    assert failed.exit_code == 1 and "'output0' differs from MLIR's" in failed.stderr


def test_without_the_bindings_it_says_how_to_get_them(waves, monkeypatch, tmp_path):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
    python.chmod(0o755)
    monkeypatch.setenv("TENSMITH_MLIR_PYTHON", str(python))
    assert "conda-forge mlir-python-bindings" in waves("check waves.mlir --against mlir").stderr


def test_a_narrow_result_may_differ_from_mlirs_by_its_own_rounding(waves, monkeypatch):
    Path("narrow.mlir").write_text("""
func.func @main(%x: tensor<4xbf16>) -> tensor<4xbf16> {
  %y = graph.exp %x
  return %y
}""")

    def off_by(places):
        def run(exported, inputs, constants):
            y = tensmith.interpret("narrow.mlir", inputs)
            return [(y.view("u2") + places).view(y.dtype)]

        monkeypatch.setattr("tensmith.cli.check.run_in_mlir", run)
        return waves("check narrow.mlir --against mlir").exit_code

    assert (off_by(1), off_by(64)) == (0, 1)
