"""PyTorch exports an assignment to a slice as a ScatterND at a grid of indices."""

import numpy as np
import pytest

import tensmith
from tests.frontend.onnx.texts import assert_as_onnx_runtime, model, normal, ops_in

SHAPE = (5, 40, 3)
ROWS, COLUMNS = np.arange(1, 4)[:, None], np.arange(4, 40)


def scatter(*columns, how=""):
    """The model, and the shape of its updates."""
    grid = np.broadcast_shapes(*map(np.shape, columns))
    shape, numbers = (*grid, *SHAPE[len(columns) :]), range(len(columns))
    steps = "".join(f"e{n} = Expand(c{n}, grid)  u{n} = Unsqueeze(e{n}, last)  " for n in numbers)
    text = f"""(float{list(SHAPE)} x, float{list(shape)} new) => (float{list(SHAPE)} y) {{
        {steps} at = Concat<axis = -1>({", ".join(f"u{n}" for n in numbers)})
        y = ScatterND{how}(x, at, new)
    }}"""
    return model(text, grid=grid, last=[-1], **{f"c{n}": columns[n] for n in numbers}), shape


@pytest.mark.parametrize(
    ("columns", "how", "op"),
    [
        ((ROWS, COLUMNS), "", "dynamic_update"),
        (([[-1]], COLUMNS - 40), "", "dynamic_update"),
        ((ROWS, 7, np.arange(2)), "", "dynamic_update"),
        ((ROWS - 2, COLUMNS), "", "scatter_nd"),  # it wraps around
        ((ROWS, COLUMNS[::2]), "", "scatter_nd"),
        ((ROWS, COLUMNS[::-1]), "", "scatter_nd"),
        ((ROWS, [1, 2, 4]), "", "scatter_nd"),
        ((ROWS.T, COLUMNS[:, None]), "", "scatter_nd"),
        ((np.arange(4), np.arange(4)), "", "scatter_nd"),  # a diagonal
        ((ROWS, COLUMNS), '<reduction = "add">', "scatter_nd"),
    ],
)
def test_only_a_block_in_order_is_an_update(columns, how, op):
    source, shape = scatter(*columns, how=how)
    assert ops_in(source)[-1] == op
    assert_as_onnx_runtime(source, tensmith.compile(source), x=normal(*SHAPE), new=normal(*shape))


def test_a_block_past_the_end_fails_the_call():
    source, shape = scatter(ROWS, COLUMNS + 1)
    with pytest.raises(tensmith.InputError, match="index 40"):
        tensmith.compile(source)(normal(*SHAPE), normal(*shape))


def test_a_slice_of_a_symbolic_axis_is_an_update():
    text = """(float[N, 3] x) => (float[N, 3] y) {
        shape = Shape(x)  n = Gather(shape, zero)  all = Range(zero, n, one)
        rows = Slice(all, start, end)  at = Unsqueeze(rows, last)
        old = Slice(x, start, end)  new = Neg(old)  y = ScatterND(x, at, new)
    }"""
    source = model(text, zero=0, one=1, start=[2], end=[6], last=[-1])
    assert ops_in(source)[-1] == "dynamic_update"
    program = tensmith.compile(source)
    for rows in (9, 4, 1):
        assert_as_onnx_runtime(source, program, x=normal(rows, 3))
