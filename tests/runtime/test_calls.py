"""Calling a program on the CPU: arguments, layouts, `out`, and what a wrong one is told."""

import gc

import numpy as np
import pytest

import tensmith

TEXT = """
func.func @main(%a: tensor<[M]x[N]xf32>, %b: tensor<[N]xf32> {graph.name = "self"})
    -> (tensor<[M]x[N]xf32> {graph.name = "difference"}, tensor<[N]xf32>) {
  %d = graph.sub %a, %b
  return %d, %b
}"""
A = np.arange(12, dtype=np.float32).reshape(3, 4) ** 2
B = np.array([1, 2, 3, 5], np.float32)


@pytest.fixture(scope="module")
def program():
    return tensmith.compile(tensmith.parse(TEXT))


def assert_right(results, a=A, b=B):
    assert isinstance(results, tuple)
    for result, wanted in zip(results, (a - b, b), strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)


def test_by_position_and_by_name(program):
    assert_right(program(A, B))
    assert_right(program(A, self=B))
    assert_right(program(self=B, a=A))
    assert_right(program.run({"self": B, "a": A}))
    assert [(i.name, i.shape) for i in program.inputs] == [("a", ("M", "N")), ("self", ("N",))]
    assert [output.name for output in program.outputs] == ["difference", "output1"]


@pytest.mark.parametrize("shape", [(0, 0), (0, 4), (3, 0), (1, 1), (300, 257)])
def test_one_program_serves_every_size(program, shape):
    a = np.random.default_rng(0).standard_normal(shape, np.float32)
    assert_right(program(a, a.sum(0)), a, a.sum(0))


def unaligned(array):
    shifted = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    shifted[...] = array
    return shifted


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


class Foreign:
    """An array of another library, which offers nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


LAYOUTS = {
    "transposed": np.asfortranarray,
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "strided": lambda array: np.repeat(array, 2, -1)[..., ::2],
    "unaligned": unaligned,
    "read-only": read_only,
    "byte-swapped": lambda array: array.astype(array.dtype.newbyteorder()),
    "subclass": lambda array: array.view(np.recarray),
    "dlpack": lambda array: Foreign(np.asfortranarray(array)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_logical_values(program, layout):
    a, b = map(LAYOUTS[layout], (A, B))
    assert_right(program(a, b))
    assert_right(tensmith.interpret(tensmith.parse(TEXT), {"a": a, "self": b}))
    assert_right(tensmith.compile(tensmith.parse(TEXT), constants={"self": b})(a))


@pytest.mark.parametrize("rows", [1, 100, 50_000])  # NumPy's memory, malloc's, and mapped blocks
def test_results_are_fresh_and_outlive_everything(rows):
    program, a = tensmith.compile(tensmith.parse(TEXT)), np.ones((rows, 4), np.float32)
    kept = program(a, B)
    row = program(a + 1, B)[0][-1]
    for _ in range(3):
        program(a + 7, B + 1)
    del program
    gc.collect()
    assert_right(kept, a)
    assert row.tolist() == [1, 0, -1, -3]
    assert kept[1].flags.writeable and not np.shares_memory(kept[1], B)


def test_python_numbers_stand_for_rank_0():
    text = """func.func @main(%x: tensor<f32>, %n: tensor<i8>) -> (tensor<f32>, tensor<i8>) {
        return %x, %n }"""
    program = tensmith.compile(tensmith.parse(text))
    assert program(0.5, -3) == program(np.float32(0.5), np.int8(-3)) == (0.5, -3)
    for wrong in (1.5, 128, np.int64(1)):
        with pytest.raises(tensmith.InputError, match="argument 'n'"):
            program(0.5, wrong)
    waves = tensmith.compile(tensmith.parse(text.replace("f32", "complex<f32>")))
    assert [waves(z, 0)[0] for z in (1 + 2j, 0.5, 3)] == [1 + 2j, 0.5, 3]
    with pytest.raises(tensmith.InputError, match="got a complex"):
        program(1j, 0)


def test_no_arguments_and_no_results():
    assert tensmith.compile(tensmith.parse("func.func @main() { return }"))() == ()


@pytest.mark.parametrize(
    ("positional", "named", "message"),
    [
        ((A,), {}, "missing 1 argument: 'self' (tensor<[N]xf32>)"),
        ((A, B, B), {}, "takes 2 arguments (a, self), but got 3"),
        ((A,), {"slef": B}, "no argument 'slef'; did you mean 'self'?"),
        ((A, B), {"a": A}, "argument 'a' was given twice"),
        ((A, [1.0]), {}, "argument 'self': expected tensor<[N]xf32>, got a list"),
        ((None, B), {}, "argument 'a': expected tensor<[M]x[N]xf32>, got a NoneType"),
        ((A, np.ones(4)), {}, "expected tensor<[N]xf32>, got an array of float64 with shape (4,)"),
        ((A, B.view(np.int32)), {}, "got an array of int32"),
        ((A, B.astype(object)), {}, "got an array of object"),
        ((B, B), {}, "'a': expected tensor<[M]x[N]xf32>, got an array of float32 with shape (4,)"),
        ((A, B[:1]), {}, "with shape (1,): expected 4 (N = 4 from 'a') on axis 0"),
        ((A, np.ma.array(B, mask=B > 2)), {}, "argument 'self' has masked elements"),
    ],
)
def test_a_wrong_call(program, positional, named, message):
    with pytest.raises(tensmith.InputError) as refusal:
        program(*positional, **named)
    assert message in str(refusal.value)
    assert_right(program(A, B))


@pytest.mark.parametrize(
    "pack", [tuple, list, lambda pair: {"output1": pair[1], "difference": pair[0]}]
)
def test_out(program, pack):
    buffers = np.empty_like(A), np.empty_like(B)
    results = program.run({"a": A, "self": B}, out=pack(buffers))
    assert all(result is buffer for result, buffer in zip(results, buffers, strict=True))
    assert_right(buffers)


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (lambda d, b: d, "a buffer for each of: difference, output1"),
        (lambda d, b: {"diference": d, "output1": b}, "did you mean 'difference'"),
        (lambda d, b: (d[:2], b), r"out 'difference': expected .* \(3, 4\), got .* \(2, 4\)"),
        (lambda d, b: (d, b.astype(">f4")), "out 'output1': expected"),
        (lambda d, b: (d, b[::-1]), "C-contiguous"),
        (lambda d, b: (d, read_only(b)), "writable"),
        (lambda d, b: (d, unaligned(b)), "aligned"),
        (lambda d, b: (d, d[1]), "overlaps"),
        (lambda d, b: (d, B), "overlaps"),
    ],
)
def test_a_wrong_out_is_left_untouched(program, out, message):
    d, b = np.zeros_like(A), np.zeros_like(B)
    with pytest.raises(tensmith.InputError, match=message):
        program.run({"a": A, "self": B}, out=out(d, b))
    assert not d.any() and not b.any()


def test_a_workspace_that_is_too_large():
    text = """func.func @main(%n: tensor<i64> {graph.size = "N"}) -> tensor<1x1xi64> {
        %i = graph.iota : tensor<[N]x[N]xi64>
        %stored = graph.materialize %i
        %y = graph.reduce %stored {kind = "sum"}
        return %y }"""
    program = tensmith.compile(tensmith.parse(text))
    with pytest.raises(tensmith.ResourceError, match=r"do not fit in memory \(N = 33554432\)"):
        program(2**25)
    with pytest.raises(tensmith.ResourceError, match="overflow 64 bits"):
        program(2**32)
    assert program(3) == 9


def test_an_input_whose_copy_is_too_large(program):
    with pytest.raises(tensmith.ResourceError, match="memory"):
        program(np.broadcast_to(B, (2**50, 4)), B)
