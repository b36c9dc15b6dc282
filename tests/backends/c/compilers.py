"""The ways in which the tests build emitted C, and hold it against the JIT."""

import io
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tensmith
from benchmarks.emitted_c import compile_c, emit
from tensmith_runtime import Program, load
from tensmith_runtime.program import contiguous
from tests.support.bits import as_tuple, assert_same_bits
from tests.support.guard_pages import run_guarded
from tests.support.native import run, succeeds

HERE = Path(__file__).parent
CI_ONLY = 2**32  # so thin a sample has no row
WARNINGS = ("-Wall", "-Wextra", "-pedantic", "-Werror")
ISO = ("-std=c11", "-DTENSMITH_VECTORS=0", "-DTENSMITH_THREADS=0")
SANITIZED = ("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")
# Without -std=c11 gcc fuses products and sums by default, and clang does so in any case.
BUILDS = {
    "gcc": ("gcc", "-O2", "-march=native", "-pthread"),
    "clang": ("clang", "-O2", "-march=native", "-pthread"),
    "narrow": ("gcc", "-O1", "-pthread"),  # for the oldest machine, whose registers may be narrower
    "iso": ("cc", "-O0", *ISO),
}


def command(compiler, *flags):
    found = shutil.which(f"{compiler}-22") or shutil.which(compiler)
    return [found or pytest.skip(f"needs {compiler}"), *WARNINGS, *flags]


def gcc_for(architecture):
    return "gcc" if architecture == platform.machine() else f"{architecture}-linux-gnu-gcc"


def compiled(source, build="iso", threads=2, **options):
    module = tensmith.parse(source) if isinstance(source, str) else source
    return compile_c(module, command(*BUILDS[build]), threads, **options)


class Process(Program):
    """Each call is a run of driver.c, which a sanitizer or an emulator may watch."""

    def __init__(self, executable, folder, build, emulator=()):
        super().__init__(executable)
        sources = HERE / "driver.c", folder / "program.c"
        succeeds(run(*command(*build), f"-I{folder}", *sources, "-lm", "-o", folder / "driver"))
        self.command = [*emulator, folder / "driver", folder / "program.weights"]

    def _execute(self, arguments, out):
        def words(*numbers):
            return np.array(numbers, np.int64).tobytes()

        given = [words(len(arguments))]
        for x in map(contiguous, self.executable.signature.inputs, arguments):
            given += words(x.ndim, x.nbytes, *x.shape), x.tobytes()
        given += (
            words(len(self.outputs)),
            *(words(x.type.rank, x.dtype.itemsize) for x in self.outputs),
        )
        done = subprocess.run(self.command, input=b"".join(given), capture_output=True)
        if done.returncode == 3:
            raise tensmith.InputError(done.stdout.decode())
        results = io.BytesIO(succeeds(done))
        for output, buffer in zip(self.outputs, out, strict=True):
            assert results.read(8 * output.type.rank) == words(*buffer.shape)
            buffer[...] = np.frombuffer(results.read(buffer.nbytes), output.dtype).reshape(
                buffer.shape
            )
        return out


def emulated(module, folder, **options):
    """Scheduled and built for the architecture that this machine is not."""
    other, target, flag = "x86_64", "x86-64-v3", "-march=x86-64-v3"
    if platform.machine() == other:
        other, target, flag = "aarch64", "neoverse-v1", "-march=armv8.4-a+bf16+i8mm"
    emulator = shutil.which(f"qemu-{other}") or pytest.skip(f"needs qemu-{other}")
    executable = emit(module, folder, target=target, **options)
    build = gcc_for(other), "-O2", flag, "-static", "-pthread"
    return Process(executable, folder, build, (emulator, "-cpu", "max"))


def assert_as_the_jit(program, calls, jit=None):
    """Its results have the JIT's bits, against guard pages, and its failures the JIT's words."""
    jit = jit or load(program.executable)
    for at, inputs in enumerate(calls):
        copies = [{name: np.array(x) for name, x in inputs.items()} for _ in range(2)]
        try:
            expected = as_tuple(jit.run(copies[0]))
        except tensmith.InputError as error:
            with pytest.raises(tensmith.InputError) as failure:
                program._execute(program._by_name(copies[1]), None)
            assert error.message in failure.value.message
            continue
        if isinstance(program, Process):
            results = program._execute(program._by_name(inputs), [*map(np.empty_like, expected)])
        else:
            results = run_guarded(program, copies[1], expected, at_end=at % 2 == 0)
        assert_same_bits(tuple(results), expected)
