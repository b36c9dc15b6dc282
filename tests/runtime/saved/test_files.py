"""Saved programs: what comes back, what is refused, and that version 1 stays readable."""

import dataclasses
import os
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tensmith
import tensmith_runtime
from tensmith.capsules import CapsuleModule
from tensmith.targets import host_cpu
from tensmith_dialect.ops.products.quantized import random_blocks
from tensmith_dialect.types import BF16, QUANTIZED, TensorType
from tensmith_runtime import saved
from tensmith_runtime.saved import container
from tests.runtime.saved.programs import WEIGHTS, assert_runs, compiled
from tests.support.planning import capsule, chain


@pytest.fixture
def path(tmp_path):
    compiled().save(tmp_path / "model.tsm")
    return tmp_path / "model.tsm"


@pytest.mark.parametrize("device", ["cpu", "cuda-sim"])
def test_every_field_comes_back(tmp_path, device):
    before = compiled(device).executable
    compiled(device).save(tmp_path / "model.tsm")
    program = tensmith_runtime.load(tmp_path / "model.tsm", device)
    assert_runs(program)
    for field in dataclasses.fields(before):
        np.testing.assert_equal(*(getattr(x, field.name) for x in (before, program.executable)))
    assert all(x.ctypes.data % 64 == 0 for x in program.executable.constants)
    assert not any(x.flags.writeable for x in program.executable.constants)


def test_errors_still_quote_the_source(path):
    program, state = tensmith_runtime.load(path), np.ones((6, 8), "f")
    with pytest.raises(tensmith.InputError, match=r"out of range.*\n  %rows = graph.gather"):
        program(np.array([5]), 0, 0, state)
    with pytest.raises(tensmith.InputError, match="P = 6"):
        program(np.array([0]), 6, 0, state)


def test_narrow_complex_and_quantized_constants_come_back(tmp_path):
    module = tensmith.parse("""
    func.func @main(%x: tensor<[M]x32xf32>, %q: tensor<3x32x!graph.q8_0>, %h: tensor<3xbf16>,
                    %z: tensor<2xcomplex<f32>>, %none: tensor<0xi8>, %one: tensor<i1>)
        -> (tensor<[M]x3xf32>, tensor<3xbf16>, tensor<2xcomplex<f32>>, tensor<0xi8>, tensor<i1>) {
      %values = graph.dequantize %q {to = f32}
      %w = graph.transpose %values
      %y = graph.matmul %x, %w
      return %y, %h, %z, %none, %one
    }""")
    constants = {
        "q": random_blocks(np.random.default_rng(0), TensorType((3, 32), QUANTIZED["q8_0"])),
        "h": np.array([1, 2, 3], BF16.dtype),
        "z": np.array([1j, 2], "F"),
        "none": np.zeros(0, "b"),
        "one": np.array(True),
    }
    program, x = tensmith.compile(module, constants=constants), np.ones((2, 32), "f")
    program.save(tmp_path / "model.tsm")
    for got, wanted in zip(
        tensmith_runtime.load(tmp_path / "model.tsm")(x), program(x), strict=True
    ):
        np.testing.assert_array_equal(got, wanted, strict=True)


def test_it_runs_without_the_compiler_or_pickle(path):
    script = f"""
import pickle, sys, numpy as np, tensmith_runtime
pickle.load = pickle.loads = pickle.Unpickler = None
program = tensmith_runtime.load({str(path)!r})
print(program(np.array([1]), 0, 0, np.ones((1, 8), "f"))[0].sum())
print([name for name in ("tensmith", "lark") if name in sys.modules])"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == f"{(WEIGHTS['table'][1] @ WEIGHTS['w']).sum()}\n[]\n", done.stderr


def test_large_weights_are_mapped_checked_and_outlive_the_file(tmp_path):
    table, path = np.arange(3 << 20, dtype="i"), tmp_path / "model.tsm"
    module = tensmith.parse("""
    func.func @main(%ids: tensor<[N]xi64>, %table: tensor<[V]xi32>) -> tensor<[N]xi32> {
      %y = graph.gather %table, %ids
      return %y
    }""")
    tensmith.compile(module, constants={"table": table}).save(path)
    program, data = tensmith_runtime.load(path), bytearray(path.read_bytes())
    if os.path.exists("/proc/self/maps"):
        assert str(path) in Path("/proc/self/maps").read_text()
    compiled().save(path)
    assert program(np.array([7, -1])).tolist() == [7, table[-1]]
    data[-(1 << 20)] ^= 1
    path.write_bytes(data)
    with pytest.raises(tensmith.CompileError, match="damaged: its checksum"):
        tensmith_runtime.load(path)


def test_any_damage_is_refused(path):
    data = path.read_bytes()
    places = [*range(64), *range(64, len(data), 211), *range(len(data) - 8, len(data))]
    flipped = [data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :] for at in places]
    cut = [data[:at] for at in (0, 7, 8, 23, 24, 100, len(data) - 4, len(data) - 1)]
    for damaged in (*flipped, *cut, data + b"\0", data.replace(b"\r\n", b"\n")):
        path.write_bytes(damaged)
        with pytest.raises(tensmith.CompileError, match=r"model.tsm is (damaged|not a|in version)"):
            tensmith_runtime.load(path)


def test_a_later_version_is_refused(path):
    data = path.read_bytes()
    path.write_bytes(data[:8] + struct.pack("<I", container.VERSION + 1) + data[12:])
    with pytest.raises(tensmith.CompileError, match=r"version 2 of the format.*upgrade"):
        tensmith_runtime.load(path)


def test_a_later_field_is_refused_only_where_it_is_used(path):
    later = dataclasses.make_dataclass(
        "Executable",
        [("novelty", int, 0)],
        bases=(tensmith_runtime.Executable,),
        frozen=True,
        eq=False,
    )
    saved.save(later(**vars(compiled().executable)), path)
    assert_runs(tensmith_runtime.load(path))
    saved.save(later(**vars(compiled().executable), novelty=1), path)
    with pytest.raises(tensmith.CompileError, match=r"uses Executable.novelty, from a later"):
        tensmith_runtime.load(path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"features": ("avx4096",)}, "lacks avx4096"), ({"architecture": "riscv64"}, "this CPU is ")],
)
def test_code_for_another_cpu_is_refused(path, changes, cause):
    saved.save(dataclasses.replace(compiled().executable, **changes), path)
    with pytest.raises(tensmith.ResourceError, match=cause):
        tensmith_runtime.load(path)


def test_an_external_provider_cannot_be_saved(tmp_path):
    modules = [CapsuleModule("mine", [capsule()])]
    program = tensmith.compile(chain("relu {}"), modules=modules, provider="prefer:mine")
    with pytest.raises(tensmith.CompileError, match=r"external provider cannot be saved.*mine"):
        program.save(tmp_path / "model.tsm")
    assert not [*tmp_path.iterdir()]


def test_wrong_paths_name_their_cause(path, tmp_path):
    for action, message in (
        (lambda: tensmith_runtime.load(tmp_path / "no.tsm"), "cannot read .*No such file"),
        (lambda: tensmith_runtime.load(tmp_path), "cannot read .*directory"),
        (lambda: tensmith_runtime.load(b"bytes"), "expected a saved program's path, not bytes"),
        (lambda: tensmith_runtime.load(path, "cuda-sim"), "cannot run on the device"),
        (lambda: tensmith.compile(path), "saved program.*tensmith_runtime.load"),
        (lambda: compiled().save(tmp_path / "no" / "model.tsm"), "cannot write .*No such file"),
        (lambda: compiled().save(3), "expected a path, not int"),
    ):
        with pytest.raises(tensmith.Error, match=message):
            action()


@pytest.mark.parametrize("target", ["x86-64-v2", "sm_80"])
def test_version_1_stays_readable(target):
    """These are `compiled(...)` as the first version saved it. They are never written again."""
    if target == "x86-64-v2" and (host_cpu().architecture, sys.platform) != ("x86_64", "linux"):
        target = "sm_80"
    file = Path(__file__).with_name(f"version_1_{target}.tsm")
    program = tensmith_runtime.load(file, "cuda-sim" if target == "sm_80" else "cpu")
    assert_runs(program)
    assert [output.name for output in program.outputs] == ["rows", "output1"]
    assert "graph.matmul" in {node["op"] for node in program.plan["nodes"]}
