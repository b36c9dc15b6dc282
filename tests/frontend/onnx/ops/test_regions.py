import numpy as np
import pytest

import tensmith
from tests.frontend.onnx.texts import assert_as_onnx_runtime, model, normal

# Inside, across the edge, outside, a point, and upside down.
BOXES = np.float32([[1, 2, 17, 9], [-5, -3, 6, 30], [40, 40, 50, 44], [3, 3, 3, 3], [9, 8, 2, 1]])
BATCHES = np.array([1, 0, 1, 0, 1])


def roi_align(attributes, opset=19):
    graph = f"""(float[N, C, H, W] x, float[R, 4] boxes, int64[R] batches) => (y) {{
      y = RoiAlign<output_height = 2, output_width = 3, spatial_scale = 0.5, {attributes}>
        (x, boxes, batches)
    }}"""
    return model(graph, opset)


@pytest.mark.parametrize(
    ("attributes", "opset"),
    [("sampling_ratio = 2", 19), ("sampling_ratio = 0", 19), ('mode = "max"', 10)],
)
def test_roi_align_takes_any_sizes(attributes, opset):
    program = tensmith.compile(source := roi_align(attributes, opset))
    for count, x in (5, normal(2, 11, 7, 9)), (1, normal(2, 1, 1, 1)), (0, normal(1, 3, 4, 4)):
        boxes, batches = BOXES[:count], BATCHES[:count]
        assert_as_onnx_runtime(source, program, x=x, boxes=boxes, batches=batches)
    assert len(getattr(program, "variants", [program])) == 1
    with pytest.raises(tensmith.InputError, match="index"):
        program(normal(1, 3, 4, 4), BOXES, BATCHES)


def test_roi_align_on_a_gpu_and_in_the_interpreter():
    source = roi_align("sampling_ratio = 0")
    inputs = {"x": normal(2, 3, 7, 9), "boxes": BOXES[:2], "batches": BATCHES[:2]}
    assert_as_onnx_runtime(source, tensmith.compile(source, device="cuda-sim"), **inputs)
    assert_as_onnx_runtime(source, lambda **given: tensmith.interpret(source, given), **inputs)


def test_max_roi_pool():
    graph = """(float[N, 5, H, W] x, float[R, 5] boxes) => (y) {
      y = MaxRoiPool<pooled_shape = [2, 3], spatial_scale = 0.5>(x, boxes)
    }"""
    source, boxes = model(graph, 19), np.column_stack([BATCHES, BOXES]).astype(np.float32)
    assert_as_onnx_runtime(source, tensmith.compile(source), x=normal(2, 5, 7, 9) - 3, boxes=boxes)


def test_deform_conv_with_groups_strides_and_far_offsets():
    graph = """(float[N, 12, H, W] x, float[N, 36, P, Q] offsets, float[N, 18, P, Q] mask) => (y) {
      y = DeformConv<group = 2, offset_group = 3, strides = [2, 1], dilations = [1, 2],
                     pads = [1, 0, 0, 2]>(x, w, offsets, bias, mask)
    }"""
    source = model(graph, 19, w=normal(4, 6, 3, 2), bias=normal(4))
    offsets = normal(2, 36, 3, 5) * 2
    offsets[0, :4, 0, 0] = 1e30, -1e30, -1, 5
    inputs = {"x": normal(2, 12, 7, 5), "offsets": offsets, "mask": normal(2, 18, 3, 5)}
    assert_as_onnx_runtime(source, tensmith.compile(source), **inputs)


def test_det_pivots_at_any_size():
    program = tensmith.compile(model("(double[B, N, N] x) => (y) { y = Det(x) }"))
    swapped, singular = np.eye(4)[[1, 2, 3, 0]], np.outer([0, 1, 2, 4], [0, 1, 2, 4])
    tiny = np.array([[[1e-20, 1], [1, 1]]])
    for x in (
        np.stack([swapped, singular]),
        tiny,
        normal(3, 40, 40),
        normal(2, 0, 0),
        normal(0, 3, 3),
    ):
        np.testing.assert_allclose(
            program(wide := x.astype(float)), np.linalg.det(wide), rtol=1e-10
        )
