"""32-bit indices behind a guard, division by multiplying, and loads through the read-only path."""

import re
from dataclasses import replace

import numpy as np
import pytest

import tensmith
from tensmith.backends.cuda.language import cuda_source
from tensmith.driver import lower_module
from tensmith.options import Options
from tensmith.targets import TARGETS
from tensmith_dialect import sizes
from tensmith_runtime.cuda.sim import Simulator
from tensmith_runtime.cuda.sim.scheduler import Launch
from tensmith_runtime.program import make_program

OUTER = """
func.func @main(%a: tensor<[M]x1xi32>, %b: tensor<[N]xi32>) -> tensor<[M]x[N]xi32> {
  %y = graph.add %a, %b
  return %y
}"""
TURNED = """
func.func @main(%x: tensor<[A]x[B]x[C]xf32>) -> tensor<[C]x[A]x[B+3]xf32> {
  %wide = graph.pad %x {axes = [1], pads = [2, 1]}
  %y = graph.transpose %wide {perm = [2, 0, 1]}
  return %y
}"""
QUOTIENTS = """
func.func @main(%n: tensor<i64> {graph.size = "N"}, %d: tensor<i64> {graph.size = "D"})
    -> tensor<4xi64> {
  %y = loop.launch {kernel = @divide} : tensor<4xi64>
  return %y
}
func.func @divide(%out: !loop.buffer<4xi64>) attributes {loop.tasks = 1, loop.threads = 4,
    loop.sizes = ["N", "D", "r"], loop.reciprocals = {r = "D"}, NARROW
    loop.derived = {r = "9223372036854775807 floordiv D"}} {
  %q = loop.index {of = "(N - $thread) floordiv D"} : i64
  loop.store %out, %q {at = "$thread"}
  return
}"""


def simulated(text):
    return tensmith.compile(tensmith.parse(text), device="cuda-sim")


def ptx_of(text):
    return simulated(text).executable.code.decode()


def with_wide_indices(executable):
    """As in a call that is too large for the guard."""

    def failing(size):
        return -1 if sizes.constant_term(size) > 2**30 else size

    launches = tuple(replace(x, sizes=tuple(map(failing, x.sizes))) for x in executable.launches)
    assert launches != executable.launches
    return make_program(replace(executable, launches=launches), "cuda-sim")


@pytest.mark.parametrize("text", [OUTER, TURNED])
def test_a_map_over_symbolic_sizes_divides_nothing(text):
    assert not re.search(r"\b(div|rem)\.", ptx_of(text))


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 7, 5), (2, 30, 67), (0, 4, 2), (5, 0, 33)])
def test_both_versions_of_a_kernel_agree_with_numpy(shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    expected, program = np.pad(x, ((0, 0), (2, 1), (0, 0))).transpose(2, 0, 1), simulated(TURNED)
    np.testing.assert_array_equal(program(x), expected)
    np.testing.assert_array_equal(with_wide_indices(program.executable)(x), expected)


@pytest.mark.parametrize(("rows", "length"), [(30_011, 7_001), (46_349, 46_349), (90_001, 70_001)])
def test_the_last_block_of_a_huge_call_finds_its_elements(rows, length):
    """Only the end of the result has memory."""
    executable, gpu, call = simulated(OUTER).executable, Simulator(), {"M": rows, "N": length}
    (launch,), room = executable.launches, 4096 + rows * length % 4
    arrays = [np.arange(rows, dtype=np.int32) << 12, np.arange(length, dtype=np.int32)]
    arrays.append(end := np.zeros(room, np.int32))
    addresses = [gpu.allocate(array.nbytes) for array in arrays]
    for address, array in zip(addresses, arrays, strict=True):
        gpu.upload(address, array)
    passed = [*addresses[:2], addresses[2] - 4 * (rows * length - room)]
    passed += [sizes.evaluate(size, call) for size in launch.sizes]
    blocks = sizes.evaluate(launch.tasks, call)
    last = Launch((blocks, 1, 1), (launch.threads, 1, 1), passed, 0, [blocks - 2, blocks - 1])
    gpu.run(gpu.load(executable.code.decode()), launch.kernel, last)
    gpu.download(end, addresses[2])
    np.testing.assert_array_equal(end[-256:], arrays[0][-1] + arrays[1][-256:])


@pytest.mark.parametrize(("bits", "narrow"), [(31, "loop.narrow_if = 0,"), (63, "")])
def test_quotients_are_exact_up_to_the_last_index(bits, narrow):
    program, top = simulated(QUOTIENTS.replace("NARROW", narrow)), 2**bits - 1
    assert "div." not in program.executable.code.decode()
    random = np.random.default_rng(bits)
    divisors = [0, 1, 2, 3, 7, 641, 2**16 + 1, 2**30, top // 2, top // 2 + 1, top - 1, top]
    for d in divisors + [int(random.integers(1, top >> shift)) for shift in range(0, bits - 2, 3)]:
        for n in (1, min(d + 1, top), min(top // max(d, 1) * max(d, 1) + 1, top), top):
            assert program(n, d).tolist() == [(n - at) // max(d, 1) for at in range(4)], (n, d)


def test_an_index_from_data_into_a_huge_iota_keeps_its_bits():
    program = simulated("""
    func.func @main(%at: tensor<[N]xi64>) -> tensor<[N]xi64> {
      %all = graph.iota {axis = 0} : tensor<1099511627776xi64>
      %y = graph.gather %all, %at
      return %y
    }""")
    assert program(np.array([5, 2**39 + 1])).tolist() == [5, 2**39 + 1]


def test_what_a_launch_leaves_alone_is_read_only():
    ptx = ptx_of(OUTER)
    assert ptx.count("ld.global.nc") == ptx.count("ld.global") > 0
    gpu = TARGETS["sm_80"]
    source = cuda_source(lower_module(tensmith.parse(OUTER), Options(machine=gpu)), gpu)
    assert re.findall(r"__restrict__ (\w+)", source) == ["in0", "in1"]


def test_elements_that_lie_apart_are_read_only_too():
    program = simulated("""
    func.func @main(%u: tensor<[N]x[M]xf32>) -> tensor<[N]x[M]xf32> {
      %y = graph.stencil %u {kind = "laplacian", axes = [1], boundary = "zero"}
      return %y
    }""")
    ptx, u = program.executable.code.decode(), np.arange(3000, dtype="f").reshape(30, 100) ** 2 % 17
    assert ptx.count("ld.global.nc") == ptx.count("ld.global") > 0
    wide = np.pad(u, ((0, 0), (1, 1)))
    np.testing.assert_array_equal(program(u), wide[:, :-2] + wide[:, 2:] - 2 * u)


def test_what_a_launch_overwrites_is_not_read_only_under_any_name():
    ptx = ptx_of("""
    func.func @main(%x: tensor<32xf32> {graph.donate = 0}, %z: tensor<32xf32>) -> tensor<32xf32> {
      %y = loop.launch %x, %z {kernel = @add, into = 0} : tensor<32xf32>
      return %y
    }
    func.func @add(%x: !loop.buffer<32xf32>, %z: !loop.buffer<32xf32>, %out: !loop.buffer<32xf32>)
        attributes {loop.tasks = 1, loop.threads = 32} {
      %a = loop.load %x {at = "$thread"}
      %b = loop.load %z {at = "$thread"}
      %c = loop.load %out {at = "$thread"}
      %y = loop.fma %a, %b, %c
      loop.store %out, %y {at = "$thread"}
      return
    }""")
    assert (ptx.count("ld.global"), ptx.count("ld.global.nc")) == (3, 1)
