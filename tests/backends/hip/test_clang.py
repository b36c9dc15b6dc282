"""The emitted HIP, compiled for AMD's GPUs by a Clang that has no ROCm."""

import re
import subprocess

import pytest

import tensmith
from tests.ops.cases import CASES
from tests.recipes.gpu_programs import workload
from tests.support.devices import WORKLOAD_NAMES
from tests.support.shim import AMD, CLANG, needs_clang, source_for

pytestmark = needs_clang

ROUNDS = """
func.func @main(%a: tensor<9xf32>, %b: tensor<9xf32>) -> tensor<9xf32> {
  %p = graph.mul %a, %b
  %s = graph.add %p, %a
  %q = graph.div %s, %b
  %r = graph.sqrt %q
  return %r
}"""


def clang(source, target, *flags):
    device = f"--offload-arch={target}", "--cuda-device-only", "--no-gpu-bundle-output"
    bare = "-x", "hip", "-nogpuinc", "-nogpulib", "-O3", "-Wall", "-Wno-unused", "-Werror"
    command = [CLANG, *bare, *device, *flags, "-", "-o", "-"]
    return subprocess.run(command, input=source.encode(), capture_output=True, check=False)


def assert_compiles(source, target):
    """To a linked code object, so it needs no library."""
    done = clang(source, target, "-c")
    assert done.returncode == 0, done.stderr.decode()
    assert done.stdout.startswith(b"\x7fELF") and done.stdout[16:20] == bytes([3, 0, 224, 0])


@pytest.mark.sampled(150, always=True)
@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("target", AMD)
def test_the_op_table_compiles(target, case):
    assert_compiles(source_for(case.module, target, case.constants), target)


@pytest.mark.sampled(20, always=True)
@pytest.mark.parametrize("name", WORKLOAD_NAMES)
@pytest.mark.parametrize("target", AMD)
def test_workloads_compile(target, name):
    assert_compiles(source_for(tensmith.parse(workload(name)), target), target)


def test_each_operation_rounds_once_and_keeps_subnormal_numbers():
    source = source_for(tensmith.parse(ROUNDS), "gfx942")
    ir = clang(source, "gfx942", "-S", "-emit-llvm").stdout.decode()
    assert all(x in ir for x in ("fmul float", "fadd float", "fdiv float", "llvm.sqrt.f32"))
    assert not re.search(r"\b(contract|afn|fpmath|fmuladd|preserve-sign)\b", ir)
    # HIP's default would fuse them.
    unguarded = clang(source.replace("#pragma", "//"), "gfx942", "-S", "-emit-llvm")
    assert b"fmul contract" in unguarded.stdout


def test_a_result_is_rounded_to_f32_before_it_is_narrowed():
    ends = ("mul %a, %b", "fma %a, %b, %a", "div %a, %b", "sqrt %a", "add %a, %b")
    ops = "".join(f"%y{at} = graph.{end}\n" for at, end in enumerate(ends))
    types, results = ", ".join(["tensor<9xf16>"] * 5), ", ".join(f"%y{at}" for at in range(5))
    text = f"func.func @main(%a: tensor<9xf16>, %b: tensor<9xf16>) -> ({types}) {{ {ops}"
    source = source_for(tensmith.parse(f"{text} return {results} }}"), "gfx1201")
    assembly = clang(source, "gfx1201", "-S").stdout.decode()
    narrow = set(re.findall(r"\bv_\w*f16\w*", assembly))
    assert narrow and all(name.startswith("v_cvt_") for name in narrow)


def test_source_for_another_generation_does_not_compile():
    source = source_for(tensmith.parse(ROUNDS), "gfx1100")
    assert_compiles(source, "gfx1151")
    assert b"these kernels are for gfx1100" in clang(source, "gfx942", "-c").stderr
