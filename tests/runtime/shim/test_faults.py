"""What the shim catches, in kernels that are written for it and in spoiled ones of the compiler."""

import functools
import re
from dataclasses import replace

import numpy as np
import pytest

import tensmith
import tensmith_runtime
from tensmith.driver import compile_module
from tensmith.options import Options
from tensmith_runtime.gpu.shim.library import KernelFault, Library
from tensmith_runtime.hip.simulated import dialect_for
from tensmith_runtime.metal.simulated import DIALECT as METAL
from tests.support.devices import reduced
from tests.support.shim import CLANG, SHIMS, launched, needs_clang, needs_compiler

pytestmark = needs_compiler

# Each has x, of 64 ints, a shared array s as long, and its thread's number t.
SOUND = {
    "reverses": ("s[t] = x[t]; SYNC; x[t] = s[63 - t];", lambda x: x[::-1]),
    "stores_alike": ("s[0] = 7; SYNC; x[t] = s[0];", lambda x: 0 * x + 7),
    "finds_bits_set": ("x[t] = s[t];", lambda x: 0 * x - 1),
    "shuffles": ("x[t] = FROM(t ^ 5, x[t]);", lambda x: x ^ 5),
    "shuffles_apart": (
        "int y = t; if (t & 16) y = FROM(t ^ 1, y); x[t] = FROM(t ^ 16, y);",
        lambda x: x ^ 16 ^ (x & 16 == 0),
    ),
    "reads_a_table": ("x[t] = table[t % 2];", lambda x: 3 + x % 2),
}
FAULTY = {
    "reads_early": ("s[t] = t; x[t] = s[63 - t];", "race", "writes byte 128 of s, which thread 31"),
    "reads_late": ("s[t] = t; x[t] = s[0];", "race", "reads byte 0 of s, which thread 0 wrote"),
    "overwrites": ("s[t] = t; SYNC; x[t] = s[63]; s[t] = 0;", "race", "thread 63"),
    "stores_unlike": ("s[0] = t;", "race", "changes byte 0 of s"),
    "skips": ("if (t != 40) SYNC;", "divergence", "not reach the barrier .* thread 40"),
    "takes_another": ("if (t < 32) sync(); else sync();", "divergence", "thread 32"),
    "loops_longer": ("for (int i = 0; i < 1 + t / 32; i++) SYNC;", "divergence", "barrier"),
    "shuffles_alone": ("if (t & 1) x[t] = FROM(t ^ 1, t);", "divergence", "lane 0 does not reach"),
    "overruns": ("x[t + 1] = 0;", "out-of-bounds", "write of 4 bytes at offset 256 of buffer 0"),
    "underruns": ("s[t] = x[t - 1];", "out-of-bounds", "read of 4 bytes at offset -4 of buffer 0"),
    "strays": ("s[t] = x[1ll << 44];", "out-of-bounds", "read of 4 bytes"),
    "overruns_shared": ("s[t + 1] = 0;", "out-of-bounds", "offset 256 of s, which has 256"),
    "is_askew": ("*(long *)(x + 1) = 0;", "misaligned", "8 bytes at offset 4"),
}
SOURCE = """
#define SYNC __builtin_amdgcn_s_barrier()
#define FROM(lane, word) __builtin_amdgcn_ds_bpermute(4 * (lane), word)
static const int table[2] = {3, 4};
static void sync() { SYNC; }
__global__ void halves(int *x) {
    int t = __builtin_amdgcn_workitem_id_x();
    x[t] = FROM(t ^ 32, t);
}
__global__ void hoards(int *x) { __shared__ int s[16385]; }
""" + "".join(
    f"__global__ void {name}(int *x) {{ __shared__ int s[64];"
    f"int t = __builtin_amdgcn_workitem_id_x(); {body} }}\n"
    for name, (body, *_) in (SOUND | FAULTY).items()
)
X = np.arange(64, dtype=np.int32)


@functools.cache
def library_for(target, compiler):
    with pytest.MonkeyPatch.context() as patch:
        if compiler:
            patch.setenv("CXX", compiler)
        return Library(SOURCE, dialect_for(target))


@pytest.fixture(params=["usual", pytest.param("clang", marks=needs_clang)])
def library(request):
    """Each compiler calls other hooks."""
    return library_for("gfx1100", CLANG if request.param == "clang" else "")


def test_faults_are_found_and_leave_sound_kernels_sound(library):
    for name, (_, kind, message) in FAULTY.items():
        with pytest.raises(KernelFault, match=message) as caught:
            launched(library, name, 1, 64, X)
        assert (caught.value.kind, caught.value.kernel) == (kind, name)
    for name, (_, expected) in SOUND.items():
        assert launched(library, name, 1, 64, X)[0].tolist() == expected(X).tolist(), name


def test_a_shuffle_stays_within_the_targets_subgroup():
    for target, expected in ("gfx1100", X), ("gfx942", X ^ 32):
        assert (launched(library_for(target, ""), "halves", 1, 64, X)[0] == expected).all()


def test_a_launch_has_to_fit():
    library = library_for("gfx1100", "")
    with pytest.raises(tensmith.ResourceError, match=r"65540 bytes of shared memory, .* 65536"):
        launched(library, "hoards", 1, 64, X)
    with pytest.raises(tensmith.InputError, match="1024 threads, not 1025"):
        launched(library, "halves", 1, 1025, X)
    with pytest.raises(tensmith.InputError, match=r"no kernel 'halve'.*halves"):
        launched(library, "halve", 1, 64, X)


@pytest.mark.parametrize(
    ("target", "barrier", "spoiled", "kind"),
    [
        ("gfx942", r" synchronize\(\);", "", "race"),
        ("gfx1100", r" synchronize\(\);", r" if (thread) \g<0>", "divergence"),
        ("apple7", r"mem_flags::mem_threadgroup \| ", "", "race"),
    ],
)
def test_a_spoiled_product_is_caught(target, barrier, spoiled, kind):
    module, inputs = reduced("matmul")
    executable = compile_module(module, Options(machine=target))
    code, count = re.subn(barrier, spoiled, executable.code.decode(), count=1)
    program = tensmith_runtime.load(replace(executable, code=code.encode()), SHIMS[target])
    with pytest.raises(KernelFault) as caught:
        program.run(inputs)
    assert count == 1 and caught.value.kind == kind


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("kernel void f(device float *x [[buffer(31)]]) {}", "31 slots"),
        ("kernel void f(uint x [[thread_index_in_quadgroup]]) {}", "has no .*quadgroup"),
        ("kernel void f(device float *x) {\n\n double y; }", r"source:3:.*poisoned"),
    ],
)
def test_what_metal_lacks_does_not_compile(source, message):
    with pytest.raises(tensmith.CompileError, match=message):
        Library(source, METAL)


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler -O2")
    with pytest.raises(tensmith.ResourceError, match="'no-such-compiler', which is not installed"):
        Library("", METAL)
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(tensmith.ResourceError, match=r"need a C\+\+ compiler"):
        Library("", METAL)
