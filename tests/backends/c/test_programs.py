"""Emitted C has the JIT's bits: the op table, the workloads, control flow and random programs."""

from functools import partial

import numpy as np
import pytest

import tensmith
from benchmarks.emitted_c import CProgram, build, emit, emit_module
from tests.backends.c.compilers import (
    BUILDS,
    CI_ONLY,
    ISO,
    SANITIZED,
    Process,
    assert_as_the_jit,
    command,
    compiled,
    emulated,
)
from tests.ops.cases import CASES
from tests.support import decisions, trial
from tests.support.devices import WORKLOAD_NAMES, reduced
from tests.support.state import with_host_loops


@pytest.mark.sampled(70, CI_ONLY, always=True)
@pytest.mark.parametrize("way", BUILDS)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_op_table(case, way):
    assert_as_the_jit(compiled(case.module, way, constants=case.constants), case.calls())


@pytest.mark.sampled(36, 48, always=True)
@pytest.mark.parametrize("way", BUILDS)
@pytest.mark.parametrize("name", WORKLOAD_NAMES)
def test_the_workloads(name, way):
    module, inputs = reduced(name)
    assert_as_the_jit(compiled(module, way, profile="reproducible"), [inputs])


@pytest.mark.sampled(5)
@pytest.mark.parametrize("name", decisions.DECISIONS)
def test_the_host_decides_as_it_runs(name):
    program = compiled(with_host_loops(decisions.DECISIONS[name].module()))
    assert_as_the_jit(program, ({"x": x, "n": n} for x, n in decisions.calls()))


@pytest.mark.sampled(120, CI_ONLY, always=True)
@pytest.mark.parametrize("seed", range(300))
def test_random_programs(seed, monkeypatch, tmp_path):
    """A trial, with its schedules, targets and oracle, that runs C in place of the JIT's code."""
    compiler = command(*[*BUILDS.values()][seed % len(BUILDS)])
    monkeypatch.setattr(trial, "compile_module", partial(emit_module, folder=tmp_path))
    monkeypatch.setattr(
        trial, "load", lambda x, _, threads: CProgram(x, build(tmp_path, compiler), threads)
    )
    trial.Trial.draw(seed, gpu=0, fences=0).run()


@pytest.mark.sampled(100, CI_ONLY, always=True)
@pytest.mark.parametrize("way", [("gcc", *ISO), ("clang", "-march=native")], ids=lambda x: x[0])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_sanitizers_find_nothing_in_kernels(case, way, tmp_path):
    executable = emit(case.module, tmp_path, constants=case.constants)
    assert_as_the_jit(Process(executable, tmp_path, (*way, *SANITIZED)), case.calls())


@pytest.mark.sampled(100, CI_ONLY, always=True)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_other_architecture(case, tmp_path):
    options = {"constants": case.constants, "profile": "reproducible"}
    program = emulated(case.module, tmp_path, **options)
    assert_as_the_jit(program, case.calls(), tensmith.compile(case.module, **options))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("way", ["gcc", "clang"])
@pytest.mark.parametrize("element", ["f32", "f64"])
def test_a_product_and_a_sum_round_apart(element, way):
    """Both compilers would fuse these by default."""
    type = f"tensor<[N]x{element}>"
    program = compiled(
        f"""func.func @main(%x: {type}, %y: {type}) -> {type} {{
          %square = graph.mul %x, %x
          %z = graph.sub %square, %y
          return %z
        }}""",
        way,
        profile="reproducible",
    )
    x = np.random.default_rng(0).normal(size=99).astype(program.inputs[0].dtype)
    assert not program(x, x * x).any()
