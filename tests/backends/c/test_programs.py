"""Emitted C has the JIT's bits: the op table, the workloads, control flow and random programs."""

import platform
import shutil
from random import Random

import numpy as np
import pytest

import tensmith
from benchmarks.emitted_c import emit
from tests.backends.c.compilers import BUILDS, ISO, SANITIZED, Process, assert_as_the_jit, compiled
from tests.ops.cases import CASES
from tests.support import decisions
from tests.support.devices import WORKLOAD_NAMES, reduced
from tests.support.graphs import STEPS, random_graph
from tests.support.state import with_host_loops
from tests.support.steps import control


@pytest.mark.sampled(60, always=True)
@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_op_table(case, build):
    assert_as_the_jit(compiled(case.module, build, constants=case.constants), case.calls())


@pytest.mark.sampled(12, always=True)
@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("name", WORKLOAD_NAMES)
def test_the_workloads(name, build):
    module, inputs = reduced(name)
    assert_as_the_jit(compiled(module, build, profile="reproducible"), [inputs])


@pytest.mark.sampled(5)
@pytest.mark.parametrize("name", decisions.DECISIONS)
def test_the_host_decides_as_it_runs(name):
    program = compiled(with_host_loops(decisions.DECISIONS[name].module()))
    assert_as_the_jit(program, ({"x": x, "n": n} for x, n in decisions.calls()))


@pytest.mark.sampled(60, always=True)
@pytest.mark.parametrize("seed", range(300))
def test_random_programs(seed):
    random = Random(seed)
    graph = random_graph(random, STEPS, control.STEPS * (random.random() < 0.3))
    profile = random.choice(("default", "reproducible", "approximate"))
    build, threads = [*BUILDS][seed % 3], random.choice((1, 2, 3, 7))
    program = compiled(graph.module, build, threads, profile=profile, constants=graph.weights())
    assert_as_the_jit(program, [graph.inputs(graph.dims, special) for special in (False, True)])


@pytest.mark.sampled(140, always=True)
@pytest.mark.parametrize("build", [("gcc", *ISO), ("clang", "-march=native")], ids=lambda x: x[0])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_sanitizers_find_nothing_in_kernels(case, build, tmp_path):
    executable = emit(case.module, tmp_path, constants=case.constants)
    assert_as_the_jit(Process(executable, tmp_path, (*build, *SANITIZED)), case.calls())


@pytest.mark.sampled(140, always=True)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_other_architecture(case, tmp_path):
    is_x86 = platform.machine() == "x86_64"
    other, target, flag = ("x86_64", "x86-64-v3", "-march=x86-64-v3")
    if is_x86:
        other, target, flag = "aarch64", "neoverse-v1", "-march=armv8.4-a+bf16+i8mm"
    emulator = shutil.which(f"qemu-{other}") or pytest.skip(f"needs qemu-{other}")
    options = {"constants": case.constants, "profile": "reproducible"}
    executable = emit(case.module, tmp_path, target=target, **options)
    build = f"{other}-linux-gnu-gcc", "-O2", flag, "-static", "-pthread"
    program = Process(executable, tmp_path, build, (emulator, "-cpu", "max"))
    assert_as_the_jit(program, case.calls(), tensmith.compile(case.module, **options))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("build", ["gcc", "clang"])
@pytest.mark.parametrize("element", ["f32", "f64"])
def test_a_product_and_a_sum_round_apart(element, build):
    """Both compilers would fuse these by default."""
    type = f"tensor<[N]x{element}>"
    program = compiled(
        f"""func.func @main(%x: {type}, %y: {type}) -> {type} {{
          %square = graph.mul %x, %x
          %z = graph.sub %square, %y
          return %z
        }}""",
        build,
        profile="reproducible",
    )
    x = np.random.default_rng(0).normal(size=99).astype(program.inputs[0].dtype)
    assert not program(x, x * x).any()
