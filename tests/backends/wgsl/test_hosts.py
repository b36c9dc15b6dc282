"""What the device and the JavaScript loader do between launches, and with bad input."""

import importlib.util
import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pytest

import tensmith
from tensmith_runtime import load
from tensmith_runtime.webgpu.adapter import best_adapter
from tests.runtime.cuda.programs import CENTERED, COLUMNS
from tests.support.bits import assert_same_bits
from tests.support.browser import PageError
from tests.support.command import tensmith_
from tests.support.programs import module_of

FAILURE = (tensmith.Error, PageError)
_CONTROL = """
func.func @main(%x: tensor<[N]xi32>, %flip: tensor<i1>, %n: tensor<i64>)
    -> (tensor<[N]xi32>, tensor<1x[K]xi64>) {
  %small = graph.while iter_args(%u = %x) {
    %top = graph.reduce_max %u {keepdims = false}
    %again = graph.greater %top, 9
    graph.condition %again
  } do {
    %half = graph.div %u, 2
    graph.yield %half
  }
  %rolled = graph.for %i to %n iter_args(%u = %small) {
    %back = graph.slice %u {starts = [-1], ends = [-9223372036854775807], steps = [-1]}
    %next = graph.sub %back, %small
    graph.yield %next
  }
  %y = graph.if %flip {
    %negated = graph.neg %rolled
    graph.yield %negated
  } else {
    graph.yield %rolled
  }
  %places = graph.nonzero %small {binds = ["K"]}
  return %y, %places
}"""
_GATHER = module_of("%y = graph.gather %x, %i; return %y", "[K]xf32", x="[N]xf32", i="[K]xi64")
_X, _I = np.arange(5, dtype="f"), np.array([4, -5])


def test_loops_branches_and_sizes_from_data(compile):
    module = tensmith.parse(_CONTROL)
    program = compile(module)
    for x, flip, steps in ([700, 0, 90, 3, 333], True, 3), ([0], False, 0), ([5, 1], False, 301):
        inputs = {"x": np.int32(x), "flip": np.bool_(flip), "n": np.int64(steps)}
        assert_same_bits(program.run(inputs), tensmith.interpret(module, inputs))


def test_each_call_takes_the_launches_that_its_sizes_need(compile):
    program = compile(tensmith.parse(CENTERED))
    for head in COLUMNS[:4], COLUMNS:
        assert_same_bits(program.run({"x": COLUMNS, "n": np.int64(len(head))}), head - head.sum(0))


def test_a_bad_index_fails_the_call_and_not_the_next(compile):
    program = compile(_GATHER)
    with pytest.raises(FAILURE, match=f"index {-(2**32)} is out of range for an axis of size 5"):
        program.run({"x": _X, "i": np.array([1, -(2**32)])})
    assert program.run({"x": _X, "i": _I}).tolist() == [4, 0]


def test_a_donated_argument_is_written_in_place(compile):
    text = """func.func @main(%x: tensor<7xi8> {graph.donate = 0}, %i: tensor<2x1xi64>,
                              %new: tensor<2xi8>) -> tensor<7xi8> {
      %y = graph.scatter_nd %x, %i, %new
      return %y
    }"""
    inputs = {"x": np.arange(7, dtype="i1"), "i": np.array([[6], [1]]), "new": np.int8([-1, -2])}
    assert compile(tensmith.parse(text)).run(inputs).tolist() == [0, -2, 2, 3, 4, 5, -1]


def test_a_tensor_in_f64_passes_through(compile):
    program = compile(module_of("return %x", "2xf64", x="2xf64", unused="1xcomplex<f64>"))
    assert program.run({"x": np.array([0.1, 3]), "unused": np.array([1j])}).tolist() == [0.1, 3]


def test_a_fault_is_named_on_a_server_that_answers_everything_with_a_page(browser):
    program = browser.compile(_GATHER)
    (program.folder / "faults.json").write_text("<!doctype html>")
    with pytest.raises(PageError, match="out of range"):
        program.run({"x": _X, "i": np.array([5])})


def test_saved_pickled_and_cached_programs_run(webgpu, cache, tmp_path):
    first, second = (tensmith.compile(_GATHER, device="webgpu") for _ in range(2))
    assert second.timing.disk_cache == "hit"
    first.save(tmp_path / "gather.tsm")
    saved = [load(tmp_path / "gather.tsm", device) for device in ("webgpu", None)]
    for program in second, *saved, pickle.loads(pickle.dumps(first)):
        assert program(_X, _I).tolist() == [4, 0]


def test_triton_loads_after_the_device_has_opened(webgpu):
    if not importlib.util.find_spec("triton"):
        pytest.skip("Triton is not installed")
    opens = "from tensmith_runtime.webgpu.adapter import best_adapter; best_adapter()"
    subprocess.run([sys.executable, "-c", f"{opens}; import triton"], check=True)


def test_threads_share_the_device(webgpu):
    program = tensmith.compile(_GATHER, device="webgpu")
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda n: program(_X + n, np.full(n, n % 5)), range(40))
        assert [x.tolist() for x in results] == [[n + n % 5] * n for n in range(40)]


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "wgpu", None)
    with pytest.raises(tensmith.ResourceError, match="pip install wgpu"):
        best_adapter()


def test_the_emitted_folder_follows_its_schema(tmp_path):
    (tmp_path / "control.mlir").write_text(_CONTROL)
    tensmith_(f"emit {tmp_path / 'control.mlir'} --format wgsl -o {tmp_path / 'out'}")
    manifest, schema = (
        json.loads((tmp_path / "out" / name).read_text())
        for name in ("launch.json", "launch.schema.json")
    )
    jsonschema.validate(manifest, schema)
    assert all((tmp_path / "out" / name).exists() for name in manifest["files"].values())


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ("{ x }", "the input 'i' is missing"),
        ("{ x, i, j: i }", "there is no input 'j'"),
        ("{ x: i, i }", "the data of 'x' must be a Float32Array"),
        ("{ x: { ...x, shape: [1, 2] }, i }", "the shape of 'x' must list 1 sizes"),
        ("{ x: { ...x, shape: [3] }, i }", "'x' has 2 numbers, and its shape needs 3"),
        ("{ x, i: { data: new BigInt64Array(2), shape: [2] } }", "'i' is a tensor<1xi64>"),
    ],
)
def test_the_loader_refuses_bad_arguments(browser, inputs, message):
    module = module_of("%y = graph.gather %x, %i; return %y", "1xf32", x="[N]xf32", i="1xi64")
    script = f"""async (folder) => {{
      const x = {{ data: new Float32Array(2), shape: [2] }};
      const i = {{ data: new BigInt64Array(1), shape: [1] }};
      await (await (await import(`/${{folder}}/tensmith.js`)).load(folder)).run({inputs});
    }}"""
    with pytest.raises(PageError, match=message):
        browser.call(script, browser.compile(module).folder.name)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("launch.json", lambda x: x.replace(b'"version": 3', b'"version": 4'), "in version 3"),
        ("constants.bin", lambda x: x[:-4], r"constants.bin has \d+ bytes, not \d+"),
        ("kernels.wgsl", lambda x: x[:-3], r"kernels.wgsl:\d+: "),
        ("kernels.wgsl", None, "kernels.wgsl: status 404"),
    ],
)
def test_the_loader_refuses_a_damaged_folder(browser, name, damage, message):
    program = browser.compile(_GATHER, constants={"x": _X})
    path = program.folder / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(PageError, match=message):
        program.run({"i": _I})
