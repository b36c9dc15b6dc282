"""Weights that are mapped from a file do not stay resident beside their packed copies."""

import mmap
import os
import re
from pathlib import Path

import numpy as np
import pytest

import tensmith
from tensmith.weights import blueprint
from tensmith.weights.paging import evict
from tensmith_runtime.mapping import map_file

needs_linux = pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="it needs Linux")
SQUARE = "tensor<1024x1024xf32>"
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


@needs_linux
def test_each_weight_leaves_before_the_next_is_packed(tmp_path, monkeypatch):
    names, path = "abcdefgh", tmp_path / "weights"
    module = tensmith.parse(f"""
    func.func @main(%x: tensor<1x1024xf32>, {", ".join(f"%{w}: {SQUARE}" for w in names)})
        -> ({", ".join(["tensor<1x1024xf32>"] * len(names))}) {{
      {" ".join(f"%y{w} = graph.matmul %x, %{w}" for w in names)}
      return {", ".join(f"%y{w}" for w in names)}
    }}""")
    np.arange(8, dtype="f").repeat(1 << 20).tofile(path)
    with path.open("rb") as file:
        weights = np.frombuffer(map_file(file), "f").reshape(8, 1024, 1024)
    seen = []
    monkeypatch.setattr(blueprint, "evict", lambda w: (seen.append(resident_kib(path)), evict(w)))
    program = tensmith.compile(module, constants=dict(zip(names, weights, strict=True)))
    assert len(seen) == 8 and max(seen) <= 8 << 10
    assert [y.max() for y in program(np.ones((1, 1024), "f"))] == [1024 * n for n in range(8)]


@needs_linux
def test_a_mapping_keeps_no_descriptor_and_goes_with_its_last_array(tmp_path):
    (path := tmp_path / "weights").write_bytes(b"abcdefgh")
    descriptors = os.listdir("/proc/self/fd")
    with path.open("rb") as file:
        array = np.frombuffer(map_file(file), np.uint8)[2:]
    assert len(os.listdir("/proc/self/fd")) <= len(descriptors)
    assert array.tobytes() == b"cdefgh" and str(path) in Path("/proc/self/maps").read_text()
    with pytest.raises(ValueError, match="WRITEABLE"):
        array.flags.writeable = True
    del array
    assert str(path) not in Path("/proc/self/maps").read_text()


def test_a_file_that_cannot_be_mapped_raises_the_systems_error(tmp_path):
    (path := tmp_path / "weights").write_bytes(b"abcdefgh")
    with path.open("ab") as file, pytest.raises(PermissionError):
        map_file(file)
