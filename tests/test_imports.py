"""What a new process imports. Each module that it does not need delays its first result."""

import subprocess
import sys

import numpy as np
import pytest

SCRIPT = """
import sys, numpy, tensmith
program = tensmith.compile(sys.argv[1])
assert program(numpy.ones((2, 3), "f")).tolist() == [[3.0] * 4] * 2
print(program.timing.disk_cache, *sys.modules)
"""
NEVER = [
    *("onnx.helper", "ml_dtypes", "click", "importlib.metadata"),
    *("tensmith.cli", "tensmith.audit", "tensmith.tune", "tensmith.mlir"),
    *("tensmith.frontend.numpy", "tensmith.frontend.torch", "tensmith.frontend.mlir"),
    *("tensmith.backends.cuda.backend", "tensmith.backends.source", "tensmith.backends.c"),
    *("tensmith.frontend.onnx.microsoft", "tensmith.frontend.onnx.ml"),
    *("tensmith.fuse.loops.choice", "tensmith.graph.gradient.sweep"),
    "tensmith_dialect.interpreter",
    *("tensmith.recipes.fft", "tensmith_runtime.gpu", "tensmith_runtime.cuda"),
]
ONLY_TO_COMPILE = [
    *("tensmith.driver", "tensmith.pipeline", "tensmith.graph", "tensmith.fuse"),
    *("tensmith.analysis", "tensmith.recipes", "tensmith.backends.cpu", "tensmith.loop"),
    *("tensmith.capsules.providers", "tensmith.targets.nvidia"),
]


def run(script, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def among(modules, packages):
    return [x for x in modules if any(f"{x}.".startswith(f"{each}.") for each in packages)]


@pytest.fixture
def model(tmp_path):
    onnx = pytest.importorskip("onnx", reason="needs onnx: pip install onnx")
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 20]> '
        "main (float[2, 3] x) => (float[2, 4] y) { h = Gemm(x, w)  y = LeakyRelu(h) }"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((3, 4), "f"), "w"))
    onnx.save(model, path := tmp_path / "model.onnx")
    return path


def test_a_model(model, cache):
    outcome, *modules = run(SCRIPT, model)
    assert outcome == "miss"
    assert among(modules, [*NEVER, "lark"]) == []
    assert all(among(modules, [package]) for package in ("tensmith.fuse", "tensmith_dialect.ops"))
    outcome, *modules = run(SCRIPT, model)
    assert outcome == "hit"
    importer = ["tensmith.frontend.onnx.translate", "onnx", "tensmith_dialect.definition"]
    assert among(modules, [*NEVER, *ONLY_TO_COMPILE, *importer, "lark"]) == []


def test_every_late_importer_is_found_by_its_op():
    pytest.importorskip("onnx", reason="needs onnx: pip install onnx")
    script = """
import importlib, pkgutil
from tensmith.frontend.onnx import node, ops
ops.importer_of("Unknown", "")
found = set(node.IMPORTERS)
assert ops.importer_of("TfIdfVectorizer", "")
for module in pkgutil.iter_modules(ops.__path__, f"{ops.__name__}."):
    importlib.import_module(module.name)
print(*node.IMPORTERS.keys() - found)
"""
    assert [x for x in run(script) if not x.startswith("ai.onnx.ml.")] == ["TfIdfVectorizer"]


def test_cached_text(tmp_path, cache):
    (path := tmp_path / "main.mlir").write_text("""
    func.func @main(%x: tensor<2x3xf32>) -> tensor<2x4xf32> {
      %w = graph.constant dense<1.0> : tensor<3x4xf32>
      %y = graph.matmul %x, %w
      return %y
    }""")
    assert run(SCRIPT, path)[0] == "miss"
    outcome, *modules = run(SCRIPT, path)
    assert outcome == "hit"
    assert among(modules, [*NEVER, *ONLY_TO_COMPILE, "google"]) == []


def test_onnx_is_whole_when_it_is_imported_after_a_model(model):
    script = """
import pickle, sys, tensmith
module = tensmith.load(sys.argv[1])
assert "onnx" not in sys.modules
import onnx
proto = pickle.loads(pickle.dumps(onnx.load(sys.argv[1])))
onnx.checker.check_model(proto, full_check=True)
assert onnx.onnx_cpp2py_export.checker.ValidationError is onnx.checker.ValidationError
assert onnx.defs.get_schema("Gemm").attributes["alpha"].default_value.f == 1
print(str(tensmith.load(proto)) == str(module))
"""
    assert run(script, model) == ["True"]


def test_threads_that_need_onnx_at_once_load_its_native_module_once(model):
    script = """
import threading, time
from importlib.machinery import ExtensionFileLoader
from tensmith.frontend.onnx import package
create, loads, loading = ExtensionFileLoader.create_module, [], threading.Event()
def slowly(loader, spec):
    if spec.name == "onnx.onnx_cpp2py_export":
        loads.append(spec)
        loading.set()
        time.sleep(0.2)
    return create(loader, spec)
ExtensionFileLoader.create_module = slowly
threads = [threading.Thread(target=package.schemas) for _ in range(2)]
for thread in threads:
    thread.start()
loading.wait(60)
import onnx
for thread in threads:
    thread.join()
print(len(loads), onnx.onnx_cpp2py_export.defs is package.schemas())
"""
    assert run(script) == ["1", "True"]
