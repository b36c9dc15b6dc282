"""Programs that do not fit WebGPU's limits as they stand."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tensmith
from tensmith.driver import compile_module
from tensmith.options import Options
from tensmith_dialect import sizes
from tensmith_dialect.types import ELEMENTS
from tests.support.bits import assert_same_bits
from tests.support.browser import PageError
from tests.support.programs import module_of

FAILURE = (tensmith.Error, PageError)


def shared_bindings(program):
    kernels = map(json.loads, program.executable.objects.values())
    return [x for kernel in kernels for x in kernel["bindings"] if len(x["arguments"]) > 1]


def test_a_kernel_reads_more_tensors_than_it_has_bindings(compile):
    elements = ["f32", "i8", "f16", "i64", "ui16", "i1", "bf16"] * 2
    steps = [f"%c{at} = graph.cast %x{at} {{to = f32}}" for at in range(14)]
    steps += [
        f"%s{at} = graph.add %{'s' if at > 1 else 'c'}{at - 1}, %c{at}" for at in range(1, 14)
    ]
    arguments = {f"x{at}": f"[N]x{element}" for at, element in enumerate(elements)}
    module = module_of(f"{';'.join(steps)}; return %s13", "[N]xf32", **arguments)
    program, random = compile(module), np.random.default_rng(0)
    assert [x["writes"] for x in shared_bindings(program)] == [False]
    for count in 37, 1, 0:
        values = (random.integers(-90, 90, count).astype(ELEMENTS[x].dtype) for x in elements)
        inputs = dict(zip(arguments, values, strict=True))
        assert_same_bits(program.run(inputs), tensmith.interpret(module, inputs))


def test_a_kernel_writes_more_tensors_than_it_has_bindings(compile):
    elements = ["f32", "i8", "f16", "i64", "ui16", "i1", "bf16", "i32", "ui8", "i16"]
    body = ";".join(f"%z{at} = graph.cast %y {{to = {x}}}" for at, x in enumerate(elements))
    step = "%y = graph.mul %x, 3.0"
    results = ", ".join(f"%z{at}" for at in range(10))
    types = ", ".join(f"[N]x{element}" for element in elements)
    module = module_of(f"{step}; {body}; return {results}", types, x="[N]xf32")
    program, inputs = compile(module), {"x": np.linspace(-50, 50, 1027, dtype="f")}
    assert True in [x["writes"] for x in shared_bindings(program)]
    assert_same_bits(program.run(inputs), tensmith.interpret(module, inputs))


_ROW_SUMS = module_of(
    '%y = graph.reduce %x {kind = "sum", axes = [1]}; return %y', "[N]x1xi32", x="[N]x[M]xi32"
)


def assert_sums_rows(program, most_groups):
    x = np.arange((most_groups + 2) * 9, dtype=np.int32).reshape(-1, 9)
    groups = (sizes.evaluate(y.tasks, {"N": len(x), "M": 9}) for y in program.executable.launches)
    assert max(groups) > most_groups
    assert_same_bits(program.run({"x": x}), x.sum(axis=1, keepdims=True, dtype=np.int32))


def test_a_grid_of_more_than_one_row(webgpu):
    assert_sums_rows(tensmith.compile(_ROW_SUMS, device="webgpu"), 65_535)


def test_the_loader_folds_a_grid_into_rows(browser):
    """Into short ones, since the real length takes SwiftShader a minute."""
    program = browser.compile(_ROW_SUMS)
    loader = program.folder / "tensmith.js"
    before, after = loader.read_text().split("MOST_GROUPS = 65535")
    loader.write_text(f"{before}MOST_GROUPS = 9{after}")
    assert_sums_rows(program, 9)


_LAST = """func.func @main(%n: tensor<i64> {graph.size = "N"}) -> tensor<1xi64> {
  %all = graph.iota {axis = 0} : tensor<[N]xi64>
  %last = graph.slice %all {starts = [-1], ends = [9223372036854775807]}
  %one = graph.reshape %last {shape = [1]}
  return %one
}"""


def test_a_call_whose_indices_need_more_than_32_bits_fails(compile):
    program = compile(tensmith.parse(_LAST))
    assert program.run({"n": np.int64(2**29)}).tolist() == [2**29 - 1]
    for size in 2**31 + 1, 2**32 + 5:
        with pytest.raises(FAILURE, match="must fit in 32 bits on webgpu"):
            program.run({"n": np.int64(size)})


@pytest.mark.parametrize(
    "use", ["gather %x, %i", "dynamic_slice %x, %i {axes = [0], sizes = [1]}"], ids=lambda x: x[:6]
)
def test_an_index_is_checked_before_it_loses_its_high_word(webgpu, use):
    body = f"%y = graph.{use}; %z = graph.reshape %y {{shape = [1]}}; return %z"
    program = tensmith.compile(module_of(body, "1xi32", x="4xi32", i="i64"), device="webgpu")
    for index in 2**32 + 1, 1 - 2**32:
        with pytest.raises(tensmith.Error, match=str(index)):
            program(np.arange(4, dtype=np.int32), np.int64(index))


def test_a_kernel_whose_indices_outgrow_its_tensors_keeps_64_bits(compile):
    body = """%spread = graph.broadcast %x {shape = ["N", "N"]}
        %flat = graph.reshape %spread {shape = [-1]}
        %y = graph.slice %flat {starts = [-5], ends = [9223372036854775807]}
        %five = graph.reshape %y {shape = [5]}; return %five"""
    program, x = compile(module_of(body, "5xi32", x="[N]xi32")), np.arange(70_001, dtype=np.int32)
    assert_same_bits(program.run({"x": x}), x[-5:])


def test_a_tensor_beyond_the_longest_binding_is_refused(compile):
    text = """func.func @main(%n: tensor<i64> {graph.size = "N"}) -> tensor<[N]xi64> {
      %y = graph.iota {axis = 0} : tensor<[N]xi64>
      return %y
    }"""
    program = compile(tensmith.parse(text))
    with pytest.raises(
        FAILURE, match=r"a buffer of 2147483648 bytes is beyond the \d+ that WebGPU"
    ):
        program.run({"n": np.int64(2**28)})
    assert program.run({"n": np.int64(3)}).tolist() == [0, 1, 2]


def test_names_stay_out_of_the_code():
    text = """func.func @main(%x: tensor<[loop]xf32> {graph.name = "a\\n@compute */"})
        -> tensor<[loop]xf32> {
      %let = graph.neg %x
      return %let
    }"""
    code = compile_module(tensmith.parse(text), Options(machine="webgpu")).code.decode()
    assert code.count("@compute") == 1 and "let loop_0 = " in code


_LONG_LOOP = '''
import numpy as np, tensmith
program = tensmith.compile(tensmith.parse("""
func.func @main(%x: tensor<4xi32>, %n: tensor<i64>) -> tensor<4xi32> {
  %y = graph.for %i to %n iter_args(%u = %x) {
    %v = graph.mul %u, 3
    %w = graph.add %v, 1
    graph.yield %w
  }
  return %y
}"""), device="webgpu")
for steps in 1000, 70_000, 5:
    try:
        got = int(program(np.zeros(4, "i4"), np.int64(steps))[0])
        print((got - (3**steps - 1) // 2) % 2**32)
    except tensmith.ResourceError as error:
        print(error)
'''


def test_a_driver_that_cuts_loops_short_is_caught(webgpu):
    """Debian 12's own does. A newer one has to be right."""
    if not (drivers := sorted(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"))):
        pytest.skip("needs the system's lavapipe: apt install mesa-vulkan-drivers")
    environment = os.environ | {"VK_ICD_FILENAMES": str(drivers[0])}
    lines = subprocess.check_output([sys.executable, "-c", _LONG_LOOP], env=environment, text=True)
    short, long, after = lines.splitlines()
    assert short == after == "0"
    assert long == "0" or "more than the 65,535 loop steps" in long
