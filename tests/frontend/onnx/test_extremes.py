"""Coordinates far outside an image, and tensors and sequences with nothing in them."""

import numpy as np
import pytest

import tensmith
from tests.frontend.onnx.texts import assert_as_onnx_runtime, model, normal

F = np.float32
FAR = [2**24 + 2, 2**31, -(2**31), 2**70, 3e38, np.inf, -np.inf, np.nan]
# A reflection repeats after 4, and all but the first of the finite ones are multiples of 4.
SAMPLES = {
    "zeros": [0] * 8,
    "border": [30, 30, 10, 30, 30, 30, 10, 10],
    "reflection": [20, 20, 20, 20, 20, 10, 10, 10],
}


@pytest.mark.parametrize("padding", SAMPLES)
@pytest.mark.parametrize(
    ("mode", "corners", "profile"),
    [("nearest", 0, "reproducible"), ("linear", 0, "approximate"), ("cubic", 1, "default")],
)
def test_grid_sample_far_outside(mode, corners, profile, padding):
    attributes = f'mode = "{mode}", padding_mode = "{padding}", align_corners = {corners}'
    source = model(
        f"""(float[1, 1, H, W] x, float[1, 1, N, 2] at) => (y) {{
          y = GridSample<{attributes}>(x, at) }}"""
    )
    program = tensmith.compile(source, profile=profile)
    row, at = F([[10, 20, 30]] * 3), F([[[[far, 0] for far in FAR]]])
    for image, grid in (row, at), (row.T, at[..., ::-1]):
        samples = program(image[None, None].copy(), grid.copy())
        np.testing.assert_allclose(samples.ravel(), SAMPLES[padding], atol=1e-5)
    if mode != "cubic":  # whose weights round differently
        assert_as_onnx_runtime(source, program, x=normal(1, 1, 3, 4), at=normal(1, 1, 40, 2) * 2)


@pytest.mark.parametrize(
    ("given", "to", "allowzero", "expected"),
    [
        ((0, 2), "rest, rows", 0, (0, 2)),
        ((2, 0), "columns, rest", 0, (2, 0)),
        ((2, 0), "rest, rows", 0, (0, 2)),
        ((0, 2), "columns, rows", 1, (2, 0)),
        ((0, 2), "rest, columns", 0, (0, 2)),
        ((0, 2), "rows, rows", 0, (0, 2)),
    ],
)
def test_a_size_that_is_0_only_in_a_call_copies_the_inputs(given, to, allowzero, expected):
    source = model(
        f"""(float[M, N] x) => (y) {{ rows = Shape<end = 1>(x)  columns = Shape<start = 1>(x)
          to = Concat<axis = 0>({to})  y = Reshape<allowzero = {allowzero}>(x, to) }}""",
        rest=[-1],
    )
    program = tensmith.compile(source)
    assert program(np.zeros(given, F)).shape == expected
    np.testing.assert_array_equal(program(x := normal(3, 3)), x)


def test_merging_axes_of_an_empty_tensor_needs_no_variant():
    source = model(
        """(float[B, T, 4] x) => (y) { b = Shape<end = 1>(x)  t = Shape<start = 1, end = 2>(x)
          rows = Mul(b, t)  to = Concat<axis = 0>(rows, four)  y = Reshape(x, to) }""",
        four=[4],
    )
    program = tensmith.compile(source)
    assert {program(normal(*shape, 4)).shape for shape in [(2, 0), (0, 2), (0, 0)]} == {(0, 4)}
    assert len(program.variants) == 1


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_an_empty_sequence_ends_in_zeros(op, gates):
    states, initial = ("h, c", "s, s") if op == "LSTM" else ("h", "s")

    def layer(steps, lengths):
        return model(
            f"""(float[{steps}, 3, 2] x, int32[3] lengths) => (y, {states}) {{ y, {states} =
              {op}<hidden_size = 2, direction = "bidirectional">
                  (x, w, w, , {lengths}, {initial}) }}""",
            w=normal(2, 2 * gates, 2),
            s=normal(2, 3, 2),
        )

    source, lengths = layer("T", "lengths"), np.int32([0, 4, 1])
    assert_as_onnx_runtime(source, tensmith.compile(source), x=normal(4, 3, 2), lengths=lengths)
    for steps in ("T", 0):
        y, *finals = tensmith.compile(layer(steps, ""))(normal(0, 3, 2), lengths)
        assert y.shape == (0, 2, 3, 2)
        assert all(state.shape == (2, 3, 2) and not state.any() for state in finals)
