"""Device arrays in and out. NumPy and PyTorch stand on the other side of each capsule."""

import ctypes
import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import tensmith
from tensmith_dialect import dlpack
from tensmith_dialect.signature import as_array
from tensmith_dialect.types import ELEMENTS
from tensmith_runtime import load
from tensmith_runtime.gpu.array import export
from tests.runtime.cuda.programs import (
    DOUBLE,
    EMBED,
    PREFIX,
    STEPS,
    assert_embeds,
    compiled,
    embed_inputs,
    stepped,
)

_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def device_field(capsule):
    """The capsule's DLDevice, by the offsets that dlpack.h gives."""
    name, offset = (b"dltensor_versioned", 40) if "versioned" in repr(capsule) else (b"dltensor", 8)
    return (ctypes.c_int32 * 2).from_address(_pointer_of(capsule, name) + offset)


class Foreign:
    """Another library's array on the fake GPU: `view` of a copy of `host`."""

    def __init__(self, cuda, host, view=lambda whole: whole, device=(2, 0)):
        self.cuda, self.host, self.device, self.streams = cuda, host, device, []
        self.address = cuda.simulator.allocate(host.nbytes)
        cuda.simulator.upload(self.address, host)
        interface = host.__array_interface__ | {"data": (self.address, not host.flags.writeable)}
        self.unread = view(np.asarray(SimpleNamespace(__array_interface__=interface)))

    def __dlpack_device__(self):
        return self.device

    def __dlpack__(self, *, stream, max_version=None):
        self.streams.append(stream)
        capsule = self.unread.__dlpack__(max_version=max_version)
        device_field(capsule)[:] = self.device
        return capsule

    def fetch(self):
        self.cuda.simulator.download(copy := np.empty_like(self.host), self.address)
        return copy


class Unversioned(Foreign):
    def __dlpack__(self, stream):
        return super().__dlpack__(stream=stream)


def matrix(rows=4, columns=6):
    return np.arange(rows * columns, dtype=np.float32).reshape(rows, columns)


@pytest.mark.parametrize(
    ("kind", "device"), [(Foreign, (2, 0)), (Unversioned, (2, 0)), (Foreign, (13, 0))]
)
def test_a_device_array_is_read_in_place_and_given_back(cuda, kind, device):
    x = kind(cuda, matrix(), lambda whole: whole[2:], device)
    y = load(compiled(DOUBLE))(x)
    assert cuda.launched[0].arguments[0] == x.address + 48 and cuda.uploaded == 0
    assert x.streams == [1]
    assert y.__dlpack_device__() == (2, 0)
    np.testing.assert_array_equal(y.numpy(), 2 * matrix()[2:], strict=True)
    lent = weakref.ref(x.unread)
    del x
    assert lent() is None


@pytest.mark.parametrize(
    "view",
    [
        lambda whole: whole.T,
        lambda whole: whole[::-1, 1::2],
        lambda whole: np.broadcast_to(whole[1], (3, 6)),
        lambda whole: whole[:0].T,
    ],
)
def test_a_strided_device_array_gives_its_logical_values(cuda, view):
    y = load(compiled(DOUBLE))(Foreign(cuda, matrix(), view))
    np.testing.assert_array_equal(y.numpy(), 2 * view(matrix()), strict=True)
    capsule = y.__dlpack__()
    assert device_field(capsule)[:] == [2, 0]


def test_host_and_device_arrays_mix_and_results_feed_other_calls(cuda):
    ids, scale = embed_inputs(3)
    doubled = load(compiled(DOUBLE))(Foreign(cuda, scale))
    results = load(compiled(EMBED))(ids, doubled)
    assert [result.__dlpack_device__() for result in results] == [(2, 0)] * 2
    assert_embeds(results, ids, 2 * scale)


def test_a_size_is_read_from_a_device_scalar(cuda):
    y = load(compiled(PREFIX))(np.float32([5, 6, 7]), Foreign(cuda, np.array(2, np.int64)))
    assert np.from_dlpack(y, device="cpu").tolist() == [6, 7]


def test_a_result_is_written_into_a_device_array(cuda):
    out = Foreign(cuda, np.zeros((4, 6), np.float32))
    assert load(compiled(DOUBLE)).run({"x": matrix()}, out=out) is out
    np.testing.assert_array_equal(out.fetch(), 2 * matrix())


def test_arrays_off_a_16_byte_boundary_are_copied_on_the_device(cuda):
    x, out = (Foreign(cuda, matrix(), lambda whole: whole[1:]) for _ in range(2))
    load(compiled(DOUBLE)).run({"x": x}, out=out)
    assert all(address % 16 == 0 for address in cuda.launched[0].arguments[:2])
    assert cuda.uploaded == 0
    np.testing.assert_array_equal(out.fetch(), matrix() * [[1], [2], [2], [2]])


@pytest.mark.parametrize("start", [0, 1])
def test_a_donated_device_array_is_updated_where_it_lies(cuda, start):
    program, whole = load(compiled(STEPS)), np.arange(9, dtype=np.float32)
    a, steps = Foreign(cuda, whole, lambda x: x[start:]), Foreign(cuda, np.array(3, np.int64))
    constants = cuda.uploaded
    assert program(a, steps) is a and cuda.uploaded == constants
    np.testing.assert_array_equal(a.fetch(), [*whole[:start], *stepped(whole[start:], 3)])
    assert sorted(set(program.count_launches({"a": a, "n": 4}))) == [1, 4, 6]
    with pytest.raises(tensmith.InputError, match="donated, so it must be writable"):
        program(Foreign(cuda, whole, lambda x: x[::2]), 3)


def test_unfit_device_arrays_are_refused(cuda):
    double, x, frozen = load(compiled(DOUBLE)), Foreign(cuda, matrix(4, 4)), matrix(4, 4)
    frozen.flags.writeable = False
    broken = Foreign(cuda, matrix(), lambda whole: whole.view(">f4"))
    for argument, out, message in [
        (Foreign(cuda, matrix().astype(np.int32)), None, "argument 'x': expected .* int32"),
        (Foreign(cuda, matrix()[0]), None, r"argument 'x': expected .* shape \(6,\)"),
        (Foreign(cuda, matrix(), device=(2, 1)), None, "on GPU 1, and the program on GPU 0"),
        (broken, None, "argument 'x' cannot be read"),
        (x, x, "overlaps"),
        (x, Foreign(cuda, matrix(4, 5)), r"with shape \(4, 4\)"),
        (x, Foreign(cuda, matrix(4, 4), np.transpose), "C-contiguous"),
        (x, Foreign(cuda, frozen), "writable"),
    ]:
        with pytest.raises(tensmith.InputError, match=message):
            double.run({"x": argument}, out=out)
    assert not cuda.launched


@pytest.mark.parametrize("max_version", [None, (1, 0)])
def test_a_capsule_keeps_its_result_alive(cuda, max_version):
    y = load(compiled(DOUBLE))(Foreign(cuda, matrix()))
    address, capsule = y.view.address, y.__dlpack__(stream=1, max_version=max_version)
    assert device_field(capsule)[:] == [2, 0]
    del y
    gc.collect()
    assert list(cuda.allocations) == [address]
    del capsule
    assert not cuda.allocations


@pytest.mark.parametrize("device", [(1, 0), (2, 0)])
def test_a_copy_is_made_on_request_and_says_so(cuda, device):
    y = load(compiled(DOUBLE))(Foreign(cuda, matrix()))
    capsule = y.__dlpack__(max_version=(1, 0), dl_device=device, copy=True)
    assert tuple(device_field(capsule)) == device
    view = dlpack.borrow(SimpleNamespace(__dlpack__=lambda **_: capsule), stream=-1)
    assert view.address != y.view.address
    assert not view.writable or "versioned" not in repr(capsule)
    if device == (1, 0):
        copy = np.frombuffer(ctypes.string_at(view.address, y.nbytes), "f")
    else:
        cuda.simulator.download(copy := np.empty(24, "f"), view.address)
    np.testing.assert_array_equal(copy, 2 * matrix().ravel())


def test_an_empty_result_has_no_address(cuda):
    y = load(compiled(DOUBLE))(Foreign(cuda, matrix(), lambda whole: whole[:0]))
    assert dlpack.borrow(y, stream=-1).address == 0


@pytest.mark.parametrize("name", ELEMENTS)
def test_a_pytorch_tensor_on_the_host_is_read_in_place(name):
    torch, element = pytest.importorskip("torch"), ELEMENTS[name]
    theirs = torch.tensor([[0, 1, 1], [1, 0, 1]]).to(getattr(torch, element.numpy_name))
    ours = as_array(theirs.T, "x")
    assert (ours.dtype, ours.ctypes.data) == (element.dtype, theirs.data_ptr())
    assert ours.tolist() == theirs.T.tolist()


def test_a_view_that_pytorch_negates_lazily_is_refused():
    negated = pytest.importorskip("torch").tensor([[1 + 2j]]).conj().imag
    with pytest.raises(tensmith.InputError, match="resolve_neg"):
        tensmith.interpret(tensmith.parse(DOUBLE), {"x": negated})


def test_a_producers_copy_cannot_be_written():
    x = matrix()
    copying = SimpleNamespace(__dlpack__=lambda **asked: x.__dlpack__(**asked, copy=True))
    assert not as_array(copying, "x").flags.writeable


@pytest.mark.parametrize("name", ELEMENTS)
def test_capsules_mean_the_same_to_pytorch(name):
    torch, element = pytest.importorskip("torch"), ELEMENTS[name]
    theirs = torch.arange(6).reshape(2, 3).to(getattr(torch, element.numpy_name))
    view = dlpack.borrow(theirs.T, stream=-1)
    assert (view.address, view.element) == (theirs.data_ptr(), element)
    assert (view.shape, view.strides) == ((3, 2), (1, 3))

    capsule = export(dlpack.View(theirs, theirs.data_ptr(), element, (2, 3)), (2, 3), (1, 0))
    assert device_field(capsule)[:] == [2, 3]
    device_field(capsule)[:] = [1, 0]
    back = torch.from_dlpack(capsule)
    assert back.dtype == theirs.dtype and torch.equal(back, theirs)


@pytest.mark.gpu
def test_pytorch_tensors_on_a_side_stream(gpu):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch was built without CUDA")
    double, base = load(compiled(DOUBLE)), torch.ones(2048, 2048, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        x = base @ base  # still running when the call begins
        y = double(x)
        assert torch.from_dlpack(y).data_ptr() == y.view.address
        assert torch.equal(torch.from_dlpack(y), torch.full_like(x, 4096))
        assert torch.equal(double.run({"x": x.T}, out=torch.empty_like(x)), 2 * x.T)


@pytest.mark.gpu
def test_cupy_arrays_on_a_side_stream(gpu):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.asarray(matrix(300, 200)) + 1
        y = cupy.from_dlpack(load(compiled(DOUBLE))(x))
        np.testing.assert_array_equal(cupy.asnumpy(y), 2 * (matrix(300, 200) + 1))


@pytest.mark.parametrize("element", ELEMENTS.values(), ids=str)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_the_host_reads_a_capsule_and_leaves_it_as_it_was(element, shape):
    x = np.ones(shape, element.dtype)
    capsule = export(dlpack.View(x, x.ctypes.data, element, shape), (dlpack.CPU, 0), (1, 0))
    producer = SimpleNamespace(__dlpack__=lambda **_: capsule)
    for _ in range(2):
        seen = as_array(producer, "x")
        assert (seen.dtype, seen.tolist()) == (x.dtype, x.tolist())
        assert seen.flags.writeable and (np.shares_memory(seen, x) or not x.size)


def test_a_host_view_keeps_its_producers_memory_until_it_dies():
    x = np.arange(6.0)
    seen, alive = dlpack.from_host(x[::-2]), weakref.ref(x)
    del x
    assert alive() is not None and seen.tolist() == [5, 3, 1]
    del seen
    assert alive() is None


def test_a_host_capsule_without_flags_is_read_only():
    x = np.zeros(3)
    assert not dlpack.from_host(SimpleNamespace(__dlpack__=lambda: x.__dlpack__())).flags.writeable


def test_the_host_refuses_a_gpus_memory():
    x = np.zeros(3)
    capsule = export(dlpack.View(x, x.ctypes.data, ELEMENTS["f64"], (3,)), (dlpack.CUDA, 0), None)
    with pytest.raises(tensmith.InputError, match="x cannot be read: it is not in the host's"):
        as_array(SimpleNamespace(__dlpack__=lambda **_: capsule), "x")


def test_a_conversation_keeps_its_past_on_the_device(cuda):
    text = """func.func @main(%x: tensor<[T]xf32>, %past: tensor<[P]xf32>)
        -> (tensor<1xf32>, tensor<?xf32>) {
      %present = graph.concat %past, %x {axis = 0}
      %total = graph.reduce_sum %present {axes = [0]}
      return %total, %present
    }"""
    talk = tensmith.compile(tensmith.parse(text), device="cuda", keep_past=True).conversation()
    for count in 2, 1, 70:
        total = talk(np.ones(count, "f"))
        assert type(total) is np.ndarray and total == talk.length
    assert talk._buffers["past"].__dlpack_device__() == (dlpack.CUDA, 0)
    assert talk.past["past"].tolist() == [1] * 73
