"""A back end is a folder, a row of the devices and its targets. Nothing else knows of it."""

import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import tensmith
import tensmith.backends
import tensmith_runtime
from tensmith.cli import main
from tensmith.targets import TARGETS, host_cpu
from tensmith_runtime.devices import DEVICES, HOST, Device

ROOT = Path(__file__).parents[2]
ASKS = re.compile(
    r"""["'](cpu|cuda|cuda-sim)["']|isinstance\(.*\b(Cpu|Gpu)\b|case (Cpu|Gpu)\("""
    r"|(import|from) \S*(backends|tensmith_runtime)\.cuda\b"
)
MAY_ASK = (
    "compiler/tensmith/backends/cpu/",
    "compiler/tensmith/backends/cuda/",
    "compiler/tensmith/frontend/torch/on_gpu.py",  # PyTorch's tensors bring their own device
    "compiler/tensmith/recipes/",
    "compiler/tensmith/targets/",
    "runtime/tensmith_runtime/cuda/",
    "runtime/tensmith_runtime/devices.py",
)
ROWS = """
func.func @main(%x: tensor<[N]x37xf32>, %i: tensor<5xi64>) -> tensor<5x19xf32> {
  %w = graph.parameter {name = "w"} : tensor<37x19xf32>
  %y = graph.matmul %x, %w
  %s = graph.softmax %y
  %g = graph.gather %s, %i
  return %g
}
"""
# Another back end's parts, with the 32-bit indices that some languages are confined to.
TOY = {
    "__init__.py": "",
    "backend.py": """
from dataclasses import replace
from tensmith.backends.LIKE.backend import BACKEND as OTHER
from tensmith_dialect.types import I32

BACKEND = replace(
    OTHER, legality=replace(OTHER.legality, index=I32), default_target=lambda device: "toy1"
)
""",
    "capsules.py": """
from tensmith.capsules.providers.generated import generated_capsules
from tensmith.capsules.registry import CapsuleModule

MODULE = CapsuleModule("toy", generated_capsules("toy", {}))
""",
}


def test_only_back_ends_recipes_and_targets_ask_which_device_it_is():
    paths = [x for top in ("compiler", "dialect", "runtime") for x in (ROOT / top).rglob("*.py")]
    asking = [
        f"{path.relative_to(ROOT).as_posix()}: {line.strip()}"
        for path in paths
        for line in path.read_text(encoding="utf-8").splitlines()
        if ASKS.search(line)
    ]
    assert any(line.startswith(MAY_ASK) for line in asking)
    assert [line for line in asking if not line.startswith(MAY_ASK)] == []


def test_compiling_for_the_host_imports_no_other_back_end():
    script = (
        "import sys, tensmith\n"
        "text = 'func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> { return %x }'\n"
        "tensmith.compile(tensmith.parse(text))\n"
        "print(*(name for name in sys.modules if name.endswith(('.backend', '.nvptx'))))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert sorted(done.stdout.split()) == [
        "tensmith.backends.backend",
        "tensmith.backends.cpu.backend",
    ]


@pytest.fixture(params=[HOST, "cuda-sim"])
def toy(request, tmp_path, monkeypatch):
    like, model = DEVICES[request.param], host_cpu() if request.param == HOST else TARGETS["sm_80"]

    class Toy(type(model)):
        device = "toy"

    (tmp_path / "toy").mkdir()
    for name, text in TOY.items():
        (tmp_path / "toy" / name).write_text(text.replace("LIKE", like.backend))
    target = Toy(**{field.name: getattr(model, field.name) for field in fields(model)})
    monkeypatch.setattr(tensmith.backends, "__path__", [*tensmith.backends.__path__, str(tmp_path)])
    monkeypatch.setitem(TARGETS, "toy1", target)
    monkeypatch.setitem(DEVICES, "toy", Device("toy", like.loader))
    yield
    for name in [name for name in sys.modules if name.startswith("tensmith.backends.toy")]:
        del sys.modules[name]


def test_a_new_back_end_needs_no_edit_elsewhere(toy, tmp_path):
    random = np.random.default_rng(0)
    x, w = random.normal(size=(11, 37)).astype("f"), random.normal(size=(37, 19)).astype("f")
    i = np.array([3, 0, 10, 3, 7])
    programs = {
        device: tensmith.compile(
            tensmith.parse(ROWS), device=device, constants={"w": w}, profile="reproducible"
        )
        for device in (HOST, "toy")
    }
    assert programs["toy"].executable.device == "toy"
    assert programs["toy"](x, i).tobytes() == programs[HOST](x, i).tobytes()
    programs["toy"].save(saved := tmp_path / "rows.tsm")
    assert tensmith_runtime.load(saved)(x, i).tobytes() == programs[HOST](x, i).tobytes()
    with pytest.raises(tensmith.CompileError, match="not one for the device 'cpu'"):
        tensmith.compile(tensmith.parse(ROWS), target="toy1")

    (source := tmp_path / "rows.mlir").write_text(ROWS)
    emitted = CliRunner().invoke(main, ["emit", str(source), "--target=toy1", "--format=llvm"])
    assert "add nsw i32" in emitted.stdout and "add nsw i64" not in emitted.stdout  # loop counters
