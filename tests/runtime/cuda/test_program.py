"""The launch code that the simulator and a real GPU share."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import tensmith
from tensmith_dialect import sizes
from tensmith_runtime import load
from tensmith_runtime.cuda.program import CudaProgram
from tensmith_runtime.cuda.sim import KernelFault, Simulator
from tests.runtime.cuda.programs import DOUBLE, EMBED, PREFIX, assert_embeds, compiled, embed_inputs


@pytest.fixture(params=["cuda-sim", "fake", pytest.param("cuda", marks=pytest.mark.gpu)])
def program(request):
    """Gives the program for a text, on each driver."""
    if request.param != "cuda-sim":
        request.getfixturevalue("cuda" if request.param == "fake" else "gpu")
    return lambda text: load(compiled(text), "cuda-sim" if request.param == "cuda-sim" else "cuda")


class Ledger(Simulator):
    """Records what is on the device."""

    def __init__(self):
        super().__init__()
        self.held, self.grids = set(), []

    def allocate(self, size):
        self.held.add(address := super().allocate(size))
        return address

    def free(self, address):
        self.held.remove(address)
        super().free(address)

    def launch(self, module, kernel, grid, *rest):
        self.grids.append(grid)
        super().launch(module, kernel, grid, *rest)


def test_one_program_serves_every_size(program):
    embed = program(EMBED)
    for count in (3, 0, 70, 1):
        assert_embeds(embed(*embed_inputs(count)), *embed_inputs(count))


def test_compile_gives_the_simulator_as_the_driver():
    double = tensmith.compile(tensmith.parse(DOUBLE), device="cuda-sim")
    assert isinstance(double.driver, Simulator)
    assert double(np.float32([[1, 2]])).tolist() == [[2, 4]]


def test_inputs_may_have_any_layout(program):
    x = np.arange(24, dtype=">f4").reshape(4, 6)[::-1, ::2].T
    np.testing.assert_array_equal(program(DOUBLE)(x), 2 * x)


def test_a_value_gives_a_size_and_guards_are_checked(program):
    prefix, x = program(PREFIX), np.arange(5, dtype=np.float32)
    assert prefix(x, 2).tolist() == [1, 2]
    with pytest.raises(tensmith.InputError, match="inside its axis"):
        prefix(x, 6)
    with pytest.raises(tensmith.InputError, match="argument 'x'"):
        prefix(x[:4], 2)


def test_a_bad_index_is_reported_and_changes_nothing(program):
    embed, (ids, scale) = program(EMBED), embed_inputs(3)
    out = [np.full((3, 5), 9, np.float32), np.full(5, 9, np.float32)]
    with pytest.raises(tensmith.InputError, match="out of range for an axis of size 7"):
        embed.run({"ids": np.int32([0, 7, 1]), "scale": scale}, out=out)
    assert all((buffer == 9).all() for buffer in out)
    assert_embeds(embed(ids, scale), ids, scale)


def test_results_go_into_the_callers_buffers(program):
    double, x = program(DOUBLE), np.ones((2, 3), np.float32)
    out = np.zeros_like(x)
    assert double.run({"x": x}, out=out) is out
    assert (out == 2).all()
    for wrong, message in [(x, "overlaps"), (out[:1], "shape"), (out[::-1], "C-contiguous")]:
        with pytest.raises(tensmith.InputError, match=message):
            double.run({"x": x}, out=wrong)


def test_threads_share_a_program(program):
    embed, calls = program(EMBED), [embed_inputs(count) for count in range(1, 9)]
    with ThreadPoolExecutor(4) as pool:
        for results, inputs in zip(pool.map(lambda x: embed(*x), calls), calls, strict=True):
            assert_embeds(results, *inputs)


def test_only_constants_stay_on_the_device_and_they_go_with_the_program():
    ledger = Ledger()
    embed = CudaProgram(compiled(EMBED), ledger)
    constants = set(ledger.held)
    assert len(constants) == len(embed.executable.constants) > 0
    embed(*embed_inputs(2))
    with pytest.raises(tensmith.InputError):
        embed(np.int32([99]), np.ones((1, 1), np.float32))
    assert ledger.held == constants
    del embed
    gc.collect()
    assert not ledger.held


def test_empty_launches_are_skipped():
    double = CudaProgram(compiled(DOUBLE), Ledger())
    assert double(np.zeros((0, 4), np.float32)).shape == (0, 4)
    assert double.driver.grids == []


def test_the_simulator_catches_an_overrun_inside_the_workspace():
    def shortened(buffer):
        shorter = sizes.maximum(buffer.bytes - 4, 0)  # an unneeded split's are empty
        return replace(buffer, bytes=shorter) if buffer.kind == "workspace" else buffer

    executable = compiled(EMBED)
    launches = [replace(x, buffers=tuple(map(shortened, x.buffers))) for x in executable.launches]
    with pytest.raises(KernelFault) as caught:
        load(replace(executable, launches=tuple(launches)), "cuda-sim")(*embed_inputs(3))
    assert caught.value.kind == "out-of-bounds"


@pytest.mark.parametrize(
    ("count", "message"), [(2**45, "blocks, and a grid holds"), (2**62, "overflow 64 bits")]
)
def test_a_call_beyond_the_limits_is_refused(count, message):
    text = """func.func @main(%x: tensor<[N]x0xi8>) -> tensor<[N]xf32> {
      %wide = graph.cast %x {to = f32}
      %y = graph.reduce %wide {kind = "sum", axes = [1], keepdims = false}
      return %y
    }"""
    total = CudaProgram(compiled(text), Ledger())
    with pytest.raises(tensmith.ResourceError, match=f"{message}.*N = {count}"):
        total(np.empty((count, 0), np.int8))
    assert total.driver.grids == []


def test_the_simulator_gives_no_times():
    with pytest.raises(tensmith.CompileError, match="cannot be timed"):
        load(compiled(DOUBLE), "cuda-sim").time_launches({"x": np.ones((1, 1), np.float32)})


def test_gpu_code_does_not_load_on_the_cpu():
    with pytest.raises(tensmith.CompileError, match="sm_75 cannot run on the device 'cpu'"):
        load(compiled(DOUBLE), "cpu")
