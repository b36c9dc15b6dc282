"""The driver of `device="hip"`, against a stand-in for ROCm."""

import gc
from dataclasses import replace

import numpy as np
import pytest

import tensmith
import tensmith_runtime
from tensmith_dialect import dlpack
from tensmith_dialect.types import F32
from tensmith_runtime.gpu.array import DeviceArray, export
from tensmith_runtime.hip import libraries, native
from tests.runtime.cuda.programs import (
    DOUBLE,
    EMBED,
    WEIGHTS,
    assert_embeds,
    compiled,
    embed_inputs,
)
from tests.runtime.hip.fake import Rocm
from tests.support.shim import needs_compiler

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def forget_the_libraries():
    for cached in libraries.runtime, libraries.compiler, native._gpu:
        cached.cache_clear()


@pytest.fixture
def rocm(monkeypatch):
    fake = Rocm()
    monkeypatch.setattr(libraries, "_open", lambda name: fake)
    forget_the_libraries()
    yield fake
    gc.collect()
    forget_the_libraries()
    assert fake.misuses == []


def double():
    return tensmith.compile(tensmith.parse(DOUBLE), device="hip")


@needs_compiler
def test_a_program_runs_fails_is_timed_saved_and_released(rocm, tmp_path):
    program = tensmith.compile(tensmith.parse(EMBED), device="hip", constants=WEIGHTS)
    assert program.executable.target == "gfx1100"
    for count in 5, 0, 70:
        assert_embeds(program(*embed_inputs(count)), *embed_inputs(count))
    ids, scale = embed_inputs(3)
    with pytest.raises(tensmith.InputError, match="99"):
        program(np.int32([0, 99, 1]), scale)
    inputs = {"ids": ids, "scale": scale}
    assert program.time_launches(inputs) == [n / 1000 for n in program.count_launches(inputs)]
    assert sum(program.count_launches(inputs)) > 1
    program.save(tmp_path / "embed.tsm")
    assert_embeds(tensmith_runtime.load(tmp_path / "embed.tsm")(ids, scale), ids, scale)
    del program
    gc.collect()
    assert rocm.owners == rocm.objects == {}


@needs_compiler
def test_a_program_without_kernels_compiles_nothing(rocm):
    rocm.failing["hiprtcCreateProgram"] = 1
    module = tensmith.parse("func.func @main(%x: tensor<0xf32>) -> tensor<0xf32> { return %x }")
    executable = replace(tensmith.compile(module, device="hip-sim").executable, launches=())
    assert tensmith_runtime.load(executable, "hip")(np.zeros(0, np.float32)).shape == (0,)


@needs_compiler
def test_arrays_stay_on_the_gpu_through_dlpack(rocm):
    class Foreign:
        def __init__(self, view):
            self.view = view

        def __dlpack_device__(self):
            return 10, 0

        def __dlpack__(self, *, stream, max_version):
            assert stream == 0  # ROCm's default stream
            return export(self.view, (10, 0), max_version)

    program = double()
    memory = program._upload(np.concatenate([[np.float32(9)], X.ravel()]))
    # It starts off a multiple of 16 bytes, so it is moved first.
    result = program(Foreign(dlpack.View(memory, memory.address + 4, F32, X.shape)))
    assert isinstance(result, DeviceArray) and result.__dlpack_device__() == (10, 0)
    assert (program(result).numpy() == 4 * X).all()


@needs_compiler
def test_a_program_keeps_its_gpu_and_a_thread_its_own(rocm):
    rocm.architectures, rocm.thread.device = ("gfx942", "gfx1101"), 1
    program, rocm.thread.device = double(), 0
    assert (program(X) == 2 * X).all()
    assert set(rocm.owners.values()) == {1} and rocm.device == 0


@pytest.mark.parametrize(
    ("architecture", "target"),
    [("gfx1151", "gfx1100"), ("gfx1200", "gfx1201"), ("gfx942", "gfx942"), ("gfx950", "gfx942")],
)
def test_the_target_is_the_gpus(rocm, architecture, target):
    rocm.architectures = (architecture,)
    assert native.current_device().target == target


@pytest.mark.parametrize(
    ("architectures", "message"),
    [
        ((), 'there is no AMD GPU; device="hip-sim"'),
        (("gfx1030",), "this is a gfx1030, and Tensmith compiles for RDNA 3"),
        (("gfx942",), "the code is for gfx1100, and this GPU is a gfx942: compile for gfx942"),
    ],
)
def test_the_wrong_gpu_is_named(rocm, architectures, message):
    rocm.architectures = architectures
    with pytest.raises(tensmith.ResourceError, match=message):
        tensmith_runtime.load(compiled(DOUBLE, "gfx1100"))


@needs_compiler
def test_failures_are_explained(rocm):
    executable = compiled(DOUBLE, "gfx1100")
    with pytest.raises(tensmith.ResourceError, match=r"(?s)HIPRTC_ERROR_COMPILATION.*nonsense"):
        tensmith_runtime.load(replace(executable, code=b"nonsense;"))
    assert rocm.objects == {}
    program = double()
    for function, status, message in [
        ("hipMalloc", 2, "out of memory"),
        ("hipModuleLaunchKernel", 1, "^hipModuleLaunchKernel failed with hipErrorInvalidValue"),
        ("hipStreamSynchronize", 700, "a kernel has faulted"),
    ]:
        rocm.failing = {function: status}
        with pytest.raises(tensmith.ResourceError, match=message):
            program(X)
    rocm.failing = {}
    assert (program(X) == 2 * X).all()


def test_missing_libraries_are_named(monkeypatch, tmp_path):
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    forget_the_libraries()
    with pytest.raises(tensmith.ResourceError, match=f"(?s)ROCm.*{tmp_path}/lib/libamdhip64"):
        double()
