import numpy as np
import pytest

import tensmith
from tests.frontend.onnx.texts import model, normal, onnx_runtime


def assert_lists_equal(ours, theirs):
    assert isinstance(ours, list) and len(ours) == len(theirs)
    for pair in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-6, strict=True)


@pytest.mark.parametrize("device", ["cpu", "cuda-sim"])
def test_lists_of_any_length_go_in_and_come_out(device):
    graph = """(seq(float[N, M]) xs, optional(float[1, 1]) extra)
      => (seq(float[N, M]) ys, int64 n) {
      has = OptionalHasElement(extra)
      ys = If(has) <
        then_branch = a () => (seq(float[N, M]) longer) {
          item = OptionalGetElement(extra)
          longer = SequenceInsert(xs, item)
        },
        else_branch = b () => (seq(float[N, M]) same) { same = Identity(xs) }>
      n = SequenceLength(ys)
    }"""
    program, extra = tensmith.compile(model(graph), device=device), normal(1, 1)
    for xs in [normal(2, 3), normal(4, 1)], [normal(1, 1), normal(0, 5)], []:
        for given, wanted in ({}, xs), ({"extra": None}, xs), ({"extra": extra}, [*xs, extra]):
            ys, n = program(xs, **given)
            assert_lists_equal(ys, wanted)
            assert n == len(wanted)


def test_outputs_whose_length_the_call_decides():
    graph = """(float[N, M] x, int64[K] parts) => (seq(float[M]) rows, seq(float[N, P]) cut,
                                                  optional(float[1]) none) {
      rows = SplitToSequence<keepdims = 0>(x)
      cut = SplitToSequence<axis = 1>(x, parts)
      none = Optional<type = float[1]>()
    }"""
    program = tensmith.compile(source := model(graph, 18))
    for x, parts in (normal(3, 5), [2, 0, 3]), (normal(1, 2), [2]):
        *ours, none = program(x, np.array(parts))
        for pair in zip(ours, onnx_runtime(source)(x=x, parts=np.array(parts)), strict=False):
            assert_lists_equal(*pair)
        assert none is None
    assert len(program.variants) == 1


def test_an_output_whose_items_differ_along_two_axes():
    graph = """(float[H, W] x, int64 n) => (seq(float[P, Q]) corners) {
      none = SequenceEmpty()
      corners = Loop(n, , none) <body = b (int64 i, bool on, seq(float[]) s) => (go, l) {
        go = Identity(on)  k = Add(i, zeros)  e = Slice(x, zeros, k)  l = SequenceInsert(s, e) }>
    }"""
    program, x = tensmith.compile(model(graph, zeros=[0, 0])), normal(3, 5)
    for n in 6, 0:
        assert_lists_equal(program(x, np.array(n)), [x[:at, :at] for at in range(n)])


def test_it_keeps_its_constants_and_says_what_it_cannot_do(tmp_path):
    graph = """(seq(float[N]) xs, float[2] w) => (y) {
      x = ConcatFromSequence<axis = 0>(xs)
      y = Add(x, w)
    }"""
    program = tensmith.compile(model(graph), constants={"w": (w := np.ones(2, np.float32))})
    w[:] = 0
    assert program([w[:1], w[:1]]).tolist() == [1, 1]
    with pytest.raises(tensmith.InputError, match="must be a list of arrays"):
        program(w)
    with pytest.raises(tensmith.InputError, match=r"'xs\[0\]': expected"):
        program([np.zeros(2)])
    with pytest.raises(tensmith.CompileError, match="sequences or optionals"):
        program.save(tmp_path / "lists.tsm")
    with pytest.raises(tensmith.CompileError, match="input 'xs' of the model 'main' is a sequence"):
        tensmith.load(model(graph))
