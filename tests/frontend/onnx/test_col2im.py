"""Col2Im adds each pixel's elements in the order of the taps, whichever way it runs."""

import numpy as np
import pytest

import tensmith
from tests.frontend.onnx.texts import model, normal
from tests.support.bits import assert_same_bits


@pytest.mark.parametrize(
    ("image", "block", "strides", "dilations", "pads", "scatters"),
    [
        ([6, 21], [3, 3], [1, 1], [1, 2], [1, 2, 0, 1], False),
        ([9, 20], [3, 5], [2, 3], [1, 1], [1, 0, 1, 2], False),
        ([7, 11], [2, 2], [3, 4], [1, 1], [0, 0, 0, 0], False),  # with gaps
        ([30], [3], [2], [3], [1, 1], True),
    ],
)
def test_columns_are_summed_in_order(image, block, strides, dilations, pads, scatters):
    rank = len(image)
    padded = np.add(image, pads[:rank]) + pads[rank:]
    counts = (padded - (np.array(block) - 1) * dilations - 1) // strides + 1
    x, expected = normal(2, 3, *block, *counts), np.zeros((2, 3, *padded), np.float32)
    for tap in np.ndindex(*block):
        axes = zip(np.multiply(tap, dilations), counts, strides, strict=True)
        expected[:, :, *(slice(at, at + n * s, s) for at, n, s in axes)] += x[:, :, *tap]
    inside = (slice(at, at + n) for at, n in zip(pads, image, strict=False))
    x = x.reshape(2, -1, counts.prod())
    node = f"Col2Im<strides = {strides}, dilations = {dilations}, pads = {pads}>(x, image, block)"
    graph = f"(float{list(x.shape)} x) => (y) {{ y = {node} }}"
    program = tensmith.compile(model(graph, 18, image=np.array(image), block=np.array(block)))
    assert any("scatter" in launch["kernel"] for launch in program.plan["launches"]) == scatters
    assert_same_bits(program(x), expected[:, :, *inside])
