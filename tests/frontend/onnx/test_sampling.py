import pytest

import tensmith
from tests.frontend.onnx.texts import assert_as_onnx_runtime, model, normal


@pytest.mark.parametrize(
    ("channels", "mode", "padding"),
    [(3, "linear", "zeros"), (19, "linear", "zeros"), (19, "cubic", "reflection")],
)
def test_channels_share_their_taps_and_no_index_is_checked(channels, mode, padding):
    source = model(
        f"""(float[B, {channels}, H, W] x, float[B, M, N, 2] at) => (y) {{
          y = GridSample<mode = "{mode}", padding_mode = "{padding}">(x, at) }}"""
    )
    program = tensmith.compile(source)
    assert_as_onnx_runtime(source, program, x=normal(2, channels, 5, 7), at=normal(2, 3, 11, 2))
    fused = str(tensmith.run_passes(tensmith.load(source), "fold,canonicalize,decompose,fuse"))
    assert "check_index" not in fused
    assert (f"x[H*W]x{channels}xf32>" in fused) == (channels > 3)


def test_an_image_is_not_transposed_for_a_few_points():
    source = model("(float[1, 19, H, W] x, float[1, 1, 9, 2] at) => (y) { y = GridSample(x, at) }")
    assert_as_onnx_runtime(
        source, tensmith.compile(source), x=normal(1, 19, 5, 7), at=normal(1, 1, 9, 2)
    )
    assert "x[H*W]x19xf32>" not in str(tensmith.load(source))
