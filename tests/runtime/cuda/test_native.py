"""The real driver's code, over a fake of the bindings and over the bindings with a mock driver."""

import gc
import sys

import numpy as np
import pytest

import tensmith
from tensmith.backends.cuda.backend import BACKEND
from tensmith_runtime import load
from tensmith_runtime.cuda import native
from tests.runtime.cuda.fake import PRIMARY_CONTEXT, FakeCuda, Result
from tests.runtime.cuda.programs import DOUBLE, EMBED, assert_embeds, compiled, embed_inputs
from tests.runtime.cuda.remote import run_on_mock
from tests.support.native import cc, succeeds

NARROW = """
.version 6.5
.target sm_75
.address_size 64
.visible .entry store(.param .u32 value, .param .u64 target)
{
  .reg .b32 %r<2>;
  .reg .b64 %rd<2>;
  ld.param.u32 %r1, [value];
  ld.param.u64 %rd1, [target];
  st.global.u32 [%rd1], %r1;
  ret;
}
"""


def test_the_default_target_is_the_current_gpus(cuda):
    cuda.capabilities = (86, 120)
    assert BACKEND.default_target("cuda") == "sm_86"
    cuda.stack.append(PRIMARY_CONTEXT + 1)
    assert BACKEND.default_target("cuda") == "sm_120"


def test_missing_bindings_give_their_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(tensmith.ResourceError, match="pip install cuda-bindings"):
        native.current_device()


@pytest.mark.parametrize(
    ("missing", "message"), [("cuInit", "no NVIDIA driver"), ("cuCtxGetCurrent", "too old")]
)
def test_a_missing_or_old_driver_is_named(cuda, missing, message):
    def fail(function):
        if function == missing:
            raise RuntimeError(f"{function} was not found")

    cuda.fail = fail
    with pytest.raises(tensmith.ResourceError, match=message):
        load(compiled(DOUBLE))


@pytest.mark.parametrize(
    ("capabilities", "message"),
    [
        ((), "no NVIDIA GPU.*cuda-sim"),
        ((70,), "sm_70, and sm_75 is the oldest"),
        ((86,), r"sm_90, newer than this GPU \(sm_86\)"),
    ],
)
def test_an_unfit_gpu_is_named(cuda, capabilities, message):
    cuda.capabilities = capabilities
    with pytest.raises(tensmith.ResourceError, match=message):
        load(compiled(DOUBLE, "sm_90"))


def test_the_drivers_complaint_about_ptx_is_passed_on(cuda):
    cuda.complaint = b"line 3; error: unknown symbol"
    with pytest.raises(
        tensmith.ResourceError, match=r"INVALID_PTX\nline 3; error: unknown symbol$"
    ):
        load(compiled(DOUBLE))


def test_every_return_code_is_checked(monkeypatch):
    def session(cuda):
        monkeypatch.setattr(native, "_bindings", lambda: cuda)
        device, word = native.current_device(), np.zeros(1, np.uint32)
        module, address = device.load(NARROW), device.allocate(4)
        device.upload(address, word)
        device.time(
            [lambda: device.launch(module, "store", (1,) * 3, (1,) * 3, [7, address], 50_000)]
        )
        device.download(word, address)
        device.free(address)
        device.unload(module)
        return word[0]

    complete = FakeCuda()
    assert session(complete) == 7
    for number, function in enumerate(complete.calls, 1):
        cuda = FakeCuda()
        cuda.fail = lambda _, c=cuda, n=number: len(c.calls) == n and Result.CUDA_ERROR_UNKNOWN
        with pytest.raises(tensmith.ResourceError, match=f"^{function} failed with CUDA_ERROR_UNK"):
            session(cuda)


def test_after_a_fault_in_any_call_nothing_has_leaked_and_the_next_call_works(cuda):
    def session():
        assert_embeds(load(executable)(*inputs), *inputs)

    executable, inputs = compiled(EMBED), embed_inputs(2)
    session()  # the first also opens the device
    start, held = len(cuda.calls), tensmith.allocation_census()["device"].live
    session()
    # What gives a resource back, or leads to that, cannot fail without a leak.
    releasing = ("cuCtx", "cuMemFree", "cuModuleUnload")
    for at, function in list(enumerate(cuda.calls[start:], 1)):
        if not function.startswith(releasing):
            failing = len(cuda.calls) + at
            cuda.fail = lambda _, n=failing: len(cuda.calls) == n and Result.CUDA_ERROR_UNKNOWN
            with pytest.raises(tensmith.ResourceError, match=function):
                session()
            gc.collect(1)
            assert not (cuda.allocations or cuda.modules or cuda.stack)
            assert tensmith.allocation_census()["device"].live <= held
    session()


@pytest.mark.filterwarnings("error")
def test_a_program_goes_quietly_once_the_driver_refuses_everything(cuda):
    embed = load(compiled(EMBED))
    cuda.fail = lambda function: Result.CUDA_ERROR_UNKNOWN
    del embed
    assert cuda.calls[-1] == "cuCtxPushCurrent"


def test_a_card_with_less_shared_memory_than_the_target_is_named(cuda):
    device = native.current_device()
    cuda.fail = lambda function: (
        function == "cuFuncSetAttribute" and Result.CUDA_ERROR_INVALID_VALUE
    )
    with pytest.raises(tensmith.ResourceError, match=r"needs 160000 bytes .* compile for sm_86"):
        device.launch(device.load(NARROW), "store", (1,) * 3, (1,) * 3, [7, 0], 160_000)


def test_a_call_that_runs_out_of_memory_leaves_the_program_usable(cuda):
    embed, inputs = load(compiled(EMBED)), embed_inputs(4)
    cuda.fail = lambda function: function == "cuMemAlloc" and Result.CUDA_ERROR_OUT_OF_MEMORY
    with pytest.raises(tensmith.ResourceError, match="the GPU is out of memory"):
        embed(*inputs)
    cuda.fail = lambda function: None
    assert_embeds(embed(*inputs), *inputs)


@pytest.mark.parametrize("contexts", [[], [0x7770]])
def test_the_callers_context_stays_current(cuda, contexts):
    cuda.stack.extend(contexts)
    load(compiled(EMBED))(*embed_inputs(2))
    assert cuda.stack == contexts


def test_a_later_call_allocates_nothing_and_uploads_no_constant(cuda):
    embed = load(compiled(EMBED))
    embed(*embed_inputs(9))
    allocations, cuda.uploaded, inputs = cuda.calls.count("cuMemAlloc"), 0, embed_inputs(4)
    assert_embeds(embed(*inputs), *inputs)
    assert cuda.calls.count("cuMemAlloc") == allocations
    assert cuda.uploaded == sum(array.nbytes for array in inputs) + 4  # and the status word


def test_everything_goes_with_the_program(cuda):
    embed = load(compiled(EMBED))
    for count in (1, 40):
        embed(*embed_inputs(count))
    assert cuda.allocations and cuda.modules
    del embed
    gc.collect()
    assert not cuda.allocations and not cuda.modules


def test_each_launch_gets_its_own_time(cuda):
    embed = load(compiled(EMBED))
    for count in (70, 0):
        cuda.launched.clear()
        seconds = embed.time_launches(dict(zip(("ids", "scale"), embed_inputs(count), strict=True)))
        blocks = {launch.kernel: launch.grid[0] for launch in cuda.launched}
        assert seconds == [blocks.get(x.kernel, 0) / 1000 for x in embed.executable.launches]
    assert 0 in seconds and not cuda.events


THROUGH_THE_BINDINGS = f"""
import numpy as np
import tensmith
from tensmith_runtime import load
from tensmith_runtime.cuda.native import current_device
from tensmith_runtime.gpu.streams import Stream
from tests.runtime.cuda.programs import EMBED, assert_embeds, compiled, embed_inputs

try:
    load(compiled(EMBED))
except tensmith.ResourceError as error:
    print(error)
embed, (ids, scale) = load(compiled(EMBED)), embed_inputs(3)
assert_embeds(embed(ids, scale), ids, scale)
print(current_device().capability, max(embed.time_launches(dict(ids=ids, scale=scale))) > 0)
for count in 3, 3, 30, 3:  # recorded, replayed, and changed for a workspace that has moved
    with current_device().on(Stream(7, None, None)):
        current_device().synchronize()
    assert_embeds(embed(*embed_inputs(count)), *embed_inputs(count))
del embed

device, word = current_device(), np.zeros(1, np.int32)
address = device.allocate(4)
device.launch(device.load({NARROW!r}), "store", (1, 1, 1), (1, 1, 1), [-7, address], 50_000)
device.move(address, address, 4)
device.download(word, address)
device.free(address)
print(word[0])
"""


def test_a_driver_that_the_bindings_cannot_reach_is_named(bindings, tmp_path):
    source, library = tmp_path / "old.c", tmp_path / "libcuda.so.1"
    source.write_text("int cuDriverGetVersion(int *version) { *version = 11080; return 0; }")
    succeeds(cc("-shared", "-fPIC", f"-Wl,-soname,{library.name}", source, "-o", library))
    script = f"from {native.__name__} import current_device; current_device()"
    _, output = run_on_mock([sys.executable, "-c", script], library, FakeCuda())
    assert "it is for CUDA 11.8, and Tensmith needs 12.0 (driver 525)" in output.splitlines()[-1]


def test_nvidias_own_bindings_accept_every_call(bindings, mock_libcuda, monkeypatch, pytestconfig):
    def complain_once(function):
        first = function == "cuModuleLoadDataEx" and cuda.calls.count(function) == 1
        cuda.complaint = b"a complaint" if first else b""

    cuda = FakeCuda()
    cuda.fail = complain_once
    monkeypatch.chdir(pytestconfig.rootpath)
    status, output = run_on_mock([sys.executable, "-c", THROUGH_THE_BINDINGS], mock_libcuda, cuda)
    assert status == 0, output
    assert output.splitlines() == [
        "cuModuleLoadDataEx failed with CUDA_ERROR_INVALID_PTX",
        "a complaint",
        "86 True",
        "-7",
    ]
    assert not (cuda.allocations or cuda.stack or cuda.graphs or cuda.runnable)
    assert {"cuStreamIsCapturing", "cuGraphExecKernelNodeSetParams"} <= {*cuda.calls}
