"""The references of the window ops against PyTorch's, and what their shape rules refuse."""

import numpy as np
import pytest

import tensmith
from tensmith_dialect.builder import Builder
from tensmith_dialect.evaluation import evaluate
from tensmith_dialect.ir import Value
from tensmith_dialect.types import F64, TensorType


def reference(name, *arrays, **attributes):
    operands = [Value(TensorType(array.shape, F64)) for array in arrays]
    return evaluate(Builder().graph(name, *operands, **attributes).op, arrays, {})[0]


def test_references_agree_with_pytorch():
    torch = pytest.importorskip("torch")
    rng, peer = np.random.default_rng(0), torch.nn.functional
    for _ in range(60):
        size, taps, strides, dilations = (
            rng.integers(*bounds, 2).tolist() for bounds in ((5, 9), (1, 4), (1, 4), (1, 3))
        )
        pads, extra = (
            [int(rng.integers(n)) for n in top] for top in (np.add(taps, 2) // 2, strides)
        )
        ceil, counts = rng.integers(2, size=2).astype(bool).tolist()
        x, w, bias = (rng.standard_normal(s) for s in ((2, 4, *size), (4, 3, *taps), 6))
        tx, tw, tbias = map(torch.from_numpy, (x, w, bias))
        sliding = {"kernel_shape": taps, "strides": strides, "pads": pads * 2}
        np.testing.assert_allclose(
            reference(
                "conv_transpose",
                x,
                w,
                bias,
                **sliding,
                dilations=dilations,
                group=2,
                output_padding=extra,
            ),
            peer.conv_transpose2d(tx, tw, tbias, strides, pads, extra, 2, dilations),
        )
        np.testing.assert_array_equal(
            reference("max_pool", x, **sliding, dilations=dilations, ceil_mode=ceil),
            peer.max_pool2d(tx, taps, strides, pads, dilations, ceil),
        )
        np.testing.assert_allclose(
            reference("average_pool", x, **sliding, ceil_mode=ceil, count_include_pad=counts),
            peer.avg_pool2d(tx, taps, strides, pads, ceil, counts),
        )


@pytest.mark.parametrize(("name", "shapes", "attributes", "cause"), [
    ("max_pool", [(1, 1, 4)], {"kernel_shape": [2, 2]}, "'kernel_shape' needs 1 sizes"),
    ("max_pool", [(1, 1, 4)], {"kernel_shape": [5]}, "the window must fit"),
    ("average_pool", [(1, 1, 4)], {"kernel_shape": [2], "pads": [0, 2]}, "shorter than the window"),
    ("global_max_pool", [(3, 4)], {}, "a batch of images"),
    ("conv_transpose", [(1, 2, 4), (3, 1, 2)], {}, "must agree in channels"),
    ("conv_transpose", [(1, 2, 1), (2, 1, 2)], {"pads": [2, 1]}, "cannot remove more"),
    ("conv_transpose", [(1, 2, 4), (2, 1, 2)], {"output_shape": [4, 4]}, "need 1 sizes"),
    ("batch_norm", [(2, 3), (3,), (3,), (2,), (3,)], {}, "one element for each channel"),
    ("frame", [(4,)], {"size": 3, "dilation": 2}, "a frame must fit"),
])  # fmt: skip
def test_a_mistake_is_named(name, shapes, attributes, cause):
    with pytest.raises(tensmith.CompileError, match=cause):
        reference(name, *map(np.zeros, shapes), **attributes)
