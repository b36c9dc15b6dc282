"""`torch.compile` on CUDA tensors. Without a GPU, a fake one computes on the host's tensors."""

import contextlib
import copy
import ctypes
from types import SimpleNamespace

import numpy as np
import pytest

import tensmith
from tensmith.frontend.specialize import import_variant
from tensmith.options import Options
from tensmith.weights.named import Weights
from tensmith_runtime.cuda import libraries, native
from tensmith_runtime.cuda.sim import Simulator
from tests.runtime.cuda.fake import FakeCuda

torch = pytest.importorskip("torch")

from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from tensmith.frontend.torch import on_gpu  # noqa: E402
from tensmith.frontend.torch.source import FxSource, Output, check_imported  # noqa: E402
from tests.support.torch_compile import assert_close, compiled  # noqa: E402

F = torch.nn.functional


class Mirroring(Simulator):
    """Takes the addresses of the host's storages too, and copies them in and out of a launch."""

    def __init__(self):
        super().__init__()
        self.storages = []

    def launch(self, module, kernel, grid, block, arguments, shared=0):
        arguments, mirrors = [*arguments], {}
        spans = {x.data_ptr(): x.nbytes() for x in self.storages}
        for at, address in enumerate(arguments):
            for start, size in spans.items():
                if start <= address < start + size:
                    if start not in mirrors:
                        host = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(start))
                        mirrors[start] = host, self.allocate(size)
                        self.upload(mirrors[start][1], host)
                    arguments[at] = mirrors[start][1] + address - start
        super().launch(module, kernel, grid, block, arguments, shared)
        for host, mirror in mirrors.values():
            self.download(host, mirror)


def pretend(monkeypatch):
    cuda, array = FakeCuda(), on_gpu.GpuMemory.array
    cuda.simulator = Mirroring()

    def seen(self, *arguments):
        cuda.simulator.storages.append((found := array(self, *arguments)).view.owner)
        return found

    def allocate(self, ordinal, size):
        cuda.simulator.storages.append(storage := torch.UntypedStorage(size))
        return storage, storage.data_ptr()

    monkeypatch.setattr(native, "_bindings", lambda: cuda)
    monkeypatch.setattr(on_gpu, "is_on_gpu", lambda tensor: True)
    monkeypatch.setattr(on_gpu.GpuMemory, "array", seen)
    monkeypatch.setattr(libraries.PyTorch, "allocate", allocate)
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=0))
    return cuda


@pytest.fixture(params=["pretended", pytest.param("real", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "pretended":
        pretend(monkeypatch)
        return "cpu"
    request.getfixturevalue("gpu")
    return "cuda" if torch.cuda.is_available() else pytest.skip("needs a CUDA build of PyTorch")


def test_a_later_call_is_one_graph_and_waits_for_nothing(monkeypatch):
    cuda = pretend(monkeypatch)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 4))
    fast, programs = compiled(model)
    with torch.no_grad():
        for _ in range(3):
            start = len(cuda.calls)
            assert_close(fast(x := torch.randn(3, 8)), model(x))
    made = {name for name in cuda.calls[start:] if "Current" not in name and name != "cuInit"}
    assert made == {"cuGraphExecKernelNodeSetParams", "cuGraphLaunch"}
    assert [x.executable.target for x in programs] == ["sm_86"] and not cuda.uploaded


def test_layouts_and_writes_are_eager_modes(device):
    def f(image, strided, state):
        strided.mul_(2)
        state += 1
        return image * state.sum() + strided.sum()

    image = torch.randn(2, 4, 3, 5, device=device).contiguous(memory_format=torch.channels_last)
    ours = torch.randn(4, 8, device=device), torch.randn(4, 2, device=device).T
    theirs = copy.deepcopy(ours)
    y = compiled(f)[0](image, ours[0][:, ::2], ours[1])
    assert_close(y, expected := f(image, theirs[0][:, ::2], theirs[1]))
    assert_close(ours, theirs)
    assert y.stride() == expected.stride()


@pytest.mark.parametrize("masked", [False, True])
def test_attention_trains(device, masked):
    def f(*operands):
        return checkpoint(attend, *operands, use_reentrant=False) if masked else attend(*operands)

    def attend(q, k, v):
        y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=not masked, enable_gqa=True)
        rows = y.transpose(1, 2)
        return (rows.view if rows.is_contiguous() else rows.reshape)(1, 5, -1) + 1

    mask = torch.ones(5, 5, device=device).triu().bool() if masked else None
    kind = {"dtype": torch.float64, "device": device, "requires_grad": True}
    operands = [torch.randn(1, 5, n, 8, **kind) for n in (2, 1, 1)]
    found = []
    for g in compiled(f)[0], f:
        y = g(*(x.transpose(1, 2) for x in operands)).mul_(2)
        found.append([y, *torch.autograd.grad(y.square().sum(), operands)])
    assert_close(*found)


def test_another_device_for_cuda_tensors_is_refused(device):
    with pytest.raises(Exception, match="on a GPU, and 'cpu' cannot read them"):
        compiled(torch.sin, device="cpu")[0](torch.ones(2, device=device))


def as_traced_on_cuda(function, *given):
    """Its results by the interpreter, from the graph that CUDA tensors give."""
    with FakeTensorMode():
        graph = make_fx(function)(*(torch.empty(x.shape, device="cuda") for x in given))
        check_imported("graph", graph, "none")
    results = [Output(x.name, x) for x in graph.graph.output_node().args[0]]
    source = FxSource("graph", graph, results, {}, Weights(), keeps_strides=True)
    module = import_variant(source, Options()).module
    inputs = {name: x.detach() for name, x in zip(source.inputs, given, strict=True)}
    return [*map(torch.from_numpy, tensmith.interpret(module, inputs))]


def test_a_batch_norm_gives_its_statistics_as_on_cuda():
    def norm(x, weight, mean, variance):
        op = torch.ops.aten._native_batch_norm_legit_no_training
        return op(x, weight, weight, mean, variance, 0.1, 1e-3)

    given = [torch.rand(shape) for shape in ((2, 3, 4), (3,), (3,), (3,))]
    theirs = norm(*given)[0], given[2], (given[3] + 1e-3).rsqrt()
    assert_close(as_traced_on_cuda(norm, *given), theirs)


@pytest.mark.parametrize("reads_cell", [False, True])
def test_an_lstm_cell_and_its_gradients_as_on_cuda(reads_cell):
    def fused(x, cell, bias, d):
        h, after, gates = torch.ops.aten._thnn_fused_lstm_cell(x, x, cell, bias, bias)
        backward = torch.ops.aten._thnn_fused_lstm_cell_backward_impl
        return h, after, *backward(d, d if reads_cell else None, cell, after, gates, True)

    given = [torch.randn(shape, requires_grad=True) for shape in ((3, 8), (3, 2), (8,), (3, 2))]
    (x, cell, bias, d), weights = given, (torch.eye(8), torch.zeros(8, 2))
    h, after = torch.lstm_cell(x + x.detach(), (d, cell), *weights, bias, bias.detach())
    gradients = torch.autograd.grad(h + after * reads_cell, (x, cell, bias), d)
    assert_close(as_traced_on_cuda(fused, *given), (h, after, *gradients))


class Remote(torch.Tensor):
    """It says that it is on a GPU, and has no memory that the host could read."""

    def __new__(cls, values):
        made = cls._make_wrapper_subclass(cls, values.shape, device="cuda")
        made.values = values
        return made

    @classmethod
    def __torch_dispatch__(cls, op, types, positional, named):
        assert op is torch.ops.aten._to_copy.default and named["device"].type == "cpu"
        return positional[0].values


def test_a_graphs_constant_is_fetched_from_the_gpu():
    graph = make_fx(lambda x: [x * torch.tensor([2.0, 3.0])], tracing_mode="fake")(torch.ones(2))
    graph._tensor_constant0 = Remote(graph._tensor_constant0)
    (result,) = graph.graph.output_node().args[0]
    source = FxSource("graph", graph, [Output("y", result)], {}, Weights())
    module = import_variant(source, Options()).module
    inputs = dict.fromkeys(source.inputs, np.float32([1, 2]))
    assert tensmith.interpret(module, inputs).tolist() == [2, 6]
