"""Weights that are mapped from a file do not stay resident beside their packed copies."""

import mmap
import re
from pathlib import Path

import numpy as np
import pytest

import tensmith
from tensmith.backends.code_cache import KERNELS
from tensmith.driver import compile_module
from tensmith.options import Options
from tensmith_runtime.program import make_program

MODULE = tensmith.parse("""
func.func @main(%x: tensor<1x512xf32>, %packed: tensor<512x512xf32>, %copied: tensor<512x512xf32>)
    -> tensor<512x512xf32> {
  %y = graph.matmul %x, %packed
  %z = graph.add %y, %copied
  return %z
}""")


def resident_kib(path):
    (size,) = re.findall(rf"{path}\n.*?Rss: *(\d+)", Path("/proc/self/smaps").read_text(), re.S)
    return int(size)


@pytest.mark.parametrize("access", [mmap.ACCESS_READ, mmap.ACCESS_COPY])
def test_only_a_read_only_mapping_is_evicted(tmp_path, access):
    np.ones((2, 512, 512), "f").tofile(path := tmp_path / "weights")
    with path.open("rb") as file:
        weights = np.frombuffer(mmap.mmap(file.fileno(), 0, access=access), "f").reshape(
            2, 512, 512
        )
    value = 1 if access == mmap.ACCESS_READ else 2
    if value != 1:
        weights[...] = value
    program = tensmith.compile(MODULE, constants={"packed": weights[0], "copied": weights[1]})
    if Path("/proc/self/smaps").exists():
        assert (resident_kib(path) <= 1024) == (access == mmap.ACCESS_READ)
    assert (program(np.ones((1, 512), "f")) == 513 * value).all() and (weights == value).all()


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="it needs Linux")
def test_the_compiler_leaves_memory_before_large_weights_and_still_compiles(monkeypatch):
    def llvm_kib():
        text = Path("/proc/self/smaps").read_text()
        return sum(map(int, re.findall(r"lib(?:llvmlite|LLVM).*\n(?:.*\n)*?Rss: *(\d+)", text)))

    weights = dict.fromkeys(("packed", "copied"), np.ones((512, 512), "f"))
    KERNELS.clear()
    compile_module(MODULE, Options(constants=weights))
    before = llvm_kib()
    monkeypatch.setattr("tensmith_runtime.cpu.LARGE_WEIGHTS", 1 << 20)
    for _ in range(2):
        KERNELS.clear()
        program = make_program(compile_module(MODULE, Options(constants=weights)))
        assert llvm_kib() < before / 4
        assert (program(np.ones((1, 512), "f")) == 513).all()
