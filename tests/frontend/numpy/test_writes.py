"""A write does what NumPy's does, or is refused."""

import numpy as np
import pytest

import tensmith
from tests.frontend.numpy.agreement import assert_agrees

STATEMENTS = [
    "x[1:-1] += x[2:] - x[:-2]",
    "x[::2, ::-2] = v[0]; x[0] = v",
    "t = x.T; row = t[1]; row *= 2; r = t + 0",
    "before = x[0, 0]; row = x[0]; x += 1; before += 1; r = before, row.copy()",
    "x.reshape(-1)[3:9] = 0; x.ravel()[-1] = 5; x.flatten()[0] = 7",
    "x[x > 0] = 0; x[x < -1] *= 2; x[:, v > 0] = 3",
    "x[k] = v; x[k, k] += 1; x[:, [0, 0]] = x[:, 1:3]",
    "np.add.at(x, k, v); np.maximum.at(x, (k, k), 0.5); np.subtract.at(v, [1, 1], 2)",
    "np.add(x, 1, out=x); np.sin(v, out=v, where=v > 0); np.sum(x, 0, out=v); x.clip(0, 1, out=x)",
    "x[0], x[1] = x[1], x[0]; np.fill_diagonal(x, 9); v.sort(); k.fill(2.7)",
    "r = np.zeros(x.shape[1]); alias = r[1:]; r[:] = v; alias += 1",
    "r = np.empty((2, 3), 'f'); r[0] = v[:3]; r[1] = 2; r[1, k[0] % 3] = x.sum()",
    "r = np.arange(len(x)); r += k[0]; r[np.arange(2)] = -1",
    "r = x + 1j; r.imag[0] = v; r.real *= 2",
    "d = np.diagonal(x); b = np.broadcast_to(v, x.shape); x += 1; v -= 1; r = d + 0, b + 0",
    "np.copyto(x, v, where=x > 0); np.put_along_axis(x, x.argmin(1)[:, None], 7, 1)",
    "x[k[0]] = 1; x[k[1] : k[1] + 1, 1:] -= 1; v[k[0] :] = 0; np.asarray(v)[0] = 3",
    "x.T.flat[::3] += 1; r = x.flat[1:]; r += 1; v.conj()[0] = 2",
]


def function_of(statement):
    scope = {"np": np, "__name__": "row"}
    exec(f"def f(x, v, k):\n r = None; {statement}\n return r", scope)
    return scope["f"]


def arguments(m=4, n=5):
    random = np.random.default_rng(m)
    return random.standard_normal((m, n)), random.standard_normal(n), np.array([3, 0, 3])


@pytest.mark.sampled(3)
@pytest.mark.parametrize("statement", STATEMENTS)
def test_a_statement_does_what_it_does_in_numpy(statement):
    fast = tensmith.jit(function := function_of(statement))
    for sizes in (4, 5), (6, 9):
        assert_agrees(function, *arguments(*sizes), fast=fast)


def test_a_write_to_a_reshaped_temporary_needs_no_strides():
    assert_agrees(function_of("r = (x.T + 1).reshape(-1); r += 1"), *arguments())


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("x.T.reshape(-1)[0] = 1", "only strides would tell"),
        ("np.einsum('ii->i', x[:, :4])[0] = 1", "only strides would tell"),
        ("np.broadcast_to(v, x.shape)[0] = 1", "read-only view"),
        ("k += 0.5", "float64 cannot be written to int64"),
        ("v += x", r"shape \(4, 5\) does not broadcast to \(5,\)"),
        ("x[4] = 0", "index 4 is out of bounds for axis 0 with size 4"),
        ("x[v > 0] = 0", r"mask of shape \(5,\) cannot index"),
        ("r = np.hanning(5); r += v", "cannot be written into a plain array"),
        ("r = np.hanning(5); r[0] = v[0]", r"np.array\(plain\)"),
        ("r = np.hanning(5); r[:] = v", r"np.array\(plain\)"),
        ("r = x.T.flatten('K')", "depends on strides"),
        ("r = x.T.copy('K'); r.ravel()[0] = 1; r += 0", "only strides would tell"),
        ("np.atleast_1d(v, np.hanning(5))[1][:] = v", r"np.array\(plain\)"),
        ("np.broadcast_arrays(v, np.hanning(5))[1][:] = v", r"np.array\(plain\)"),
        ("x.shape = -1", "keeps its shape"),
        ("x.put(0, 1)", "ndarray.put cannot be traced"),
    ],
)
def test_a_write_that_cannot_be_done_is_refused(statement, message):
    with pytest.raises(tensmith.CompileError, match=message):
        tensmith.jit(function_of(statement))(*arguments())


def shift(a, b):
    a += 1
    return a * b


def test_one_array_for_two_arguments_is_one_memory():
    fast = tensmith.jit(shift)
    for b in np.ones(3), None, np.ones(3):
        a = np.arange(3.0)
        assert fast(a, a if b is None else b).tolist() == ([1, 4, 9] if b is None else [1, 2, 3])
        assert a.tolist() == [1, 2, 3]


def test_arguments_that_overlap_are_refused_before_any_write():
    fast, a = tensmith.jit(shift), np.zeros(6)
    with pytest.raises(tensmith.InputError, match="writes to 'a', but it overlaps"):
        fast(a[:3], a[2:5])
    assert not a.any()
    fast(a[::2], a[1::2])
    assert a.tolist() == [1, 0] * 3


def test_a_strided_or_empty_shaped_argument_is_written():
    fast, a, s = tensmith.jit(shift), np.zeros((2, 3)), np.array(1.0)
    fast(a.T[1:], np.ones((2, 2)))
    assert a.tolist() == [[0, 1, 1]] * 2
    assert fast(s, np.float64(3)) == 6 and s == 2
    with pytest.raises(tensmith.InputError, match="read-only"):
        fast(np.broadcast_to(1.0, 3), np.ones(3))


def test_a_write_through_a_reshape_follows_the_arguments_layout():
    fast, (x, v, k) = tensmith.jit(function_of("x.reshape(-1)[0] = 8")), arguments()
    fast(x, v, k)
    assert x[0, 0] == 8
    with pytest.raises(tensmith.CompileError, match="strides"):
        fast(np.asfortranarray(x), v, k)


def test_memory_order_is_not_taken_from_an_earlier_call():
    fast, x = tensmith.jit(lambda x: x.ravel("K") + 0), np.arange(4.0).reshape(2, 2)
    assert fast(x).tolist() == [0, 1, 2, 3]
    with pytest.raises(tensmith.CompileError, match="depends on strides"):
        fast(x.T)


def test_a_returned_argument_is_itself_and_a_returned_view_is_read_only():
    x = np.arange(4.0)
    same, view, twice, again = tensmith.jit(lambda x: (x, x[1:], y := x + 1, y))(x)
    assert same is x and twice is again
    assert view.tolist() == [1, 2, 3] and not view.flags.writeable


def test_a_change_to_a_given_container_is_refused():
    def step(state):
        state["w"] = state["w"] + 1

    with pytest.raises(tensmith.CompileError, match="changes a list or a dict"):
        tensmith.jit(step)({"w": np.ones(2)})


def test_an_array_that_is_read_as_a_constant_stays_the_callers():
    state = {"w": np.ones(2)}
    assert tensmith.jit(lambda: state["w"])() is state["w"]
    with pytest.raises(tensmith.InputError, match="also reads it by another way"):
        tensmith.jit(lambda a: shift(a, state["w"]))(state["w"])
