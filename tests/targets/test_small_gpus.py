"""The GPU recipes on targets with few threads, little shared memory, wide subgroups or none.

An NVIDIA target with their limits runs on the PTX simulator, which finds any missing barrier.
"""

from dataclasses import replace

import numpy as np
import pytest

import tensmith
from tensmith.backends.cuda.nvptx import shared_bytes
from tensmith.pipeline import PIPELINE
from tensmith.targets import TARGETS
from tests.ops.agreement import assert_agrees
from tests.ops.cases import CASES
from tests.recipes.gpu_programs import attention, inputs_of, matmul, workload
from tests.recipes.test_gpu_splits import decoding
from tests.support.bits import assert_same_bits
from tests.support.devices import WORKLOAD_NAMES, assert_workload_agrees
from tests.support.programs import module_of
from tests.support.uniformity import divergent_barriers

LIMITS = ("subgroup", "most_threads", "shared_bytes", "multiprocessors", "thread_registers")
EVERY_PASS = ",".join(step.transform.name for step in PIPELINE)
SCALAR = {"tensor-cores": "off"}


@pytest.fixture(params=["webgpu", "apple7", "gfx942"])
def small(request, monkeypatch):
    limits = {name: getattr(TARGETS[request.param], name) for name in LIMITS}
    monkeypatch.setitem(TARGETS, "sm_75", replace(TARGETS["sm_75"], **limits))
    return TARGETS[request.param]


def compiled(module, **options):
    return tensmith.compile(module, device="cuda-sim", target="sm_75", settings=SCALAR, **options)


def assert_fits(module, target, **options):
    lowered = tensmith.run_passes(module, EVERY_PASS, target="sm_75", settings=SCALAR, **options)
    for kernel in (x for x in lowered.functions.values() if x.is_kernel):
        assert kernel.attributes["loop.threads"] <= target.most_threads
        assert shared_bytes(kernel) <= target.shared_bytes
        if target.subgroup == 1:
            assert not divergent_barriers(kernel)
            assert all(op.name != "loop.exchange" for op in kernel.body.walk())


def test_the_barriers_of_suppression_in_subgroups_are_found_to_diverge():
    module = next(case for case in CASES if "suppress" in case.name).module
    lowered = tensmith.run_passes(module, EVERY_PASS, target="sm_75")
    assert any(divergent_barriers(x) for x in lowered.functions.values() if x.is_kernel)


@pytest.mark.sampled(40, always=True)
@pytest.mark.parametrize("case", [case for case in CASES if not case.pointwise], ids=str)
def test_the_op_table_fits_and_agrees(case, small):
    case = replace(case, uses=tuple(x for x in case.uses if x.element.part not in small.lacks))
    assert_fits(case.module, small, constants=case.constants)
    assert_agrees(case, compiled(case.module, constants=case.constants), case.calls()[-1])


@pytest.mark.sampled(12, always=True)
@pytest.mark.parametrize("name", WORKLOAD_NAMES)
def test_workloads_fit_and_have_the_bits_of_the_cpu(name, small):
    assert_fits(tensmith.parse(workload(name)), small)
    assert_workload_agrees(name, compiled)


def on_rows(op, shape, result="?x?xf32", element="f32"):
    return str(module_of(f"%y = graph.{op}; return %y", result, x=f"{shape}x{element}"))


LARGE = {
    "softmax": on_rows("softmax %x", "2x5000"),
    "open softmax": on_rows("softmax %x", "3x[S]"),
    "scan": on_rows('scan %x {kind = "sum", axis = 1, exclusive = true}', "2x5000"),
    "short scans": on_rows('scan %x {kind = "sum", axis = 1}', "700x70"),
    "fft": on_rows("fft %x", "2x4096", "?x?xcomplex<f32>", "complex<f32>"),
    "attention": attention(depth=128),
    "matmul": matmul(130, 300, 130),
    "winograd": workload("conv3x3", "128", "40", "56", "16"),
}


@pytest.mark.sampled(4, always=True)
@pytest.mark.parametrize("name", LARGE)
def test_what_outgrows_shared_memory_keeps_its_bits(name, small):
    module = tensmith.parse(LARGE[name])
    options = {"profile": "approximate" if name == "winograd" else "reproducible"}
    assert_fits(module, small, **options)
    on_cpu = tensmith.compile(module, **options)
    inputs = inputs_of(on_cpu, S=70 if name == "attention" else 2500)
    assert_same_bits(compiled(module, **options).run(inputs), on_cpu.run(inputs))


SPLIT = {
    "column sums": (on_rows('reduce %x {kind = "sum", axes = [0]}', "[S]x3"), 11000),
    "softmax": (on_rows("softmax %x", "1x[S]"), 8300),
    "column scans": (on_rows('scan %x {kind = "sum", axis = 0}', "[S]x3"), 5500),
    "few rows": (matmul("[S]", 1100, 20), 3),
    "one row": (matmul(1, 300, "[S]"), 20),
    "decoding": (str(decoding("f32")), 1100),
}


@pytest.mark.sampled(6, always=True)
@pytest.mark.parametrize("name", SPLIT)
def test_what_is_shared_among_blocks_fits_and_agrees(name, small):
    module, length = tensmith.parse(SPLIT[name][0]), SPLIT[name][1]
    assert_fits(module, small)
    on_cpu, program = tensmith.compile(module), compiled(module)
    inputs = inputs_of(on_cpu, S=length)
    if name == "decoding":
        np.testing.assert_allclose(program(**inputs), on_cpu(**inputs), atol=1e-6)
    else:
        assert_same_bits(program.run(inputs), on_cpu.run(inputs))
    assert len(program.driver.launches) > 1 or name == "one row"
