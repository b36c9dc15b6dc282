"""The shim's lane layouts, calibrated on products that tinygrad renders. Its kernels have run on
the hardware, and know nothing of Tensmith's tables."""

import re
import sys
from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np
import pytest

from tensmith_runtime.gpu.shim.library import KernelFault, Library
from tensmith_runtime.hip.simulated import dialect_for
from tensmith_runtime.metal.simulated import DIALECT as METAL
from tests.support.shim import AMD, CLANG, launched, needs_clang, needs_compiler

pytestmark = needs_compiler

DTYPES = {"half": np.float16, "bfloat16": ml_dtypes.bfloat16, "float": np.float32}
# AMD's device library has this.
LOCAL_ID = (
    'extern "C" unsigned long __ockl_get_local_id(unsigned) { return shim::thread_index(); }\n'
)


def rendered(architecture, element):
    """The source, name and threads of a 16 x 32 x 16 product, which takes one subgroup."""
    tinygrad = pytest.importorskip("tinygrad")
    from tinygrad.codegen import to_program
    from tinygrad.device import Compiler
    from tinygrad.helpers import Target
    from tinygrad.renderer import cstyle

    # Its renderers would load the vendors' compilers.
    none = SimpleNamespace(
        MetalCompiler=Compiler, HIPCompiler=lambda arch: Compiler(), HIPCCCompiler=None
    )
    modules = ("tinygrad.runtime.ops_metal", "tinygrad.runtime.support.compiler_amd")
    with mock.patch.dict(sys.modules, dict.fromkeys(modules, none)):
        make = cstyle.MetalRenderer if architecture == "Apple7" else cstyle.HIPRenderer
        renderer = make(Target(arch=architecture))
    a, b = (tinygrad.Tensor.empty(*x, dtype=element, device="NULL") for x in ((16, 32), (32, 16)))
    (call,) = a.matmul(b, dtype="float").schedule_linear().src
    program = to_program(call.src[0], renderer)
    (source,) = (x.arg for x in program.src if x.op.name == "SOURCE")
    assert program.arg.global_size == (1, 1, 1) and program.arg.local_size[1:] == (1, 1)
    return source, program.arg.function_name, program.arg.local_size[0]


def multiplies(source, name, threads, element, dialect):
    """Small integers keep every sum exact."""
    random = np.random.default_rng(0)
    a, b = (random.integers(-8, 8, shape) for shape in ((16, 32), (32, 16)))
    arrays = np.zeros((16, 16), np.float32), *(x.astype(DTYPES[element]) for x in (a, b))
    return (launched(Library(source, dialect), name, 1, threads, *arrays)[0] == a @ b).all()


@pytest.mark.parametrize("element", DTYPES)
def test_simdgroup_matrices(element):
    source, *launch = rendered("Apple7", element)
    assert "simdgroup_multiply_accumulate" in source
    assert multiplies(source, *launch, element, METAL)


def test_the_calibration_sees_another_layout():
    source, *launch = rendered("Apple7", "half")
    # It exchanges bits 0 and 1 of each lane's number.
    swapped = source.replace("lid.x", "(lid.x & ~3 | lid.x % 2 * 2 | lid.x / 2 % 2)")
    assert swapped != source and not multiplies(swapped, *launch, "half", METAL)


@pytest.mark.sampled(3)
@needs_clang  # for its vector types
@pytest.mark.parametrize("element", ["half", "bfloat16"])
@pytest.mark.parametrize("target", AMD)
def test_wmma_and_mfma(target, element, monkeypatch):
    source, *launch = rendered(target, element)
    assert re.search(r"__builtin_amdgcn_(wmma|mfma)_f32_16x16x16", source)
    monkeypatch.setenv("CXX", CLANG)
    source = re.sub(r"__attribute__\(\(global\)\) void .*?\)\)\)", "__global__ void", source)
    assert multiplies(LOCAL_ID + source, *launch, element, dialect_for(target))


def test_a_matrix_instruction_needs_its_whole_subgroup():
    source = """
    typedef _Float16 halves __attribute__((vector_size(32)));
    typedef float sums __attribute__((vector_size(32)));
    __global__ void product(const int *x) {
        unsigned lane = __builtin_amdgcn_workitem_id_x();
        halves a = {(_Float16)(lane % x[0])};
        if (lane < x[1]) __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(a, a, sums{});
    }"""
    library = Library(source, dialect_for("gfx1100"))
    launched(library, "product", 1, 32, np.int32([16, 32]))
    with pytest.raises(KernelFault, match="lane 16 must have the operands of lane 0"):
        launched(library, "product", 1, 32, np.int32([32, 32]))
    for threads, arriving in (32, 31), (48, 48):
        with pytest.raises(KernelFault, match="not all of the subgroup"):
            launched(library, "product", 1, threads, np.int32([16, arriving]))
