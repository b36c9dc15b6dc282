"""A transposed convolution as plain ones, with the filters reversed.

Along an axis of stride s, output q * s + p is the sum over j of x[q - j] * filter[j * s + p]. So
each phase p is a filter of its own, and the phases' results interleave. Where s does not divide the
taps, the first phases have one tap more than the others, and the two kinds are two convolutions.
"""

from __future__ import annotations

from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.layers.convolution import transposed_window
from tensmith_dialect.views import flipped, moved, reshaped, resized

from .windows import padded


def transposed_convolution(b: Builder, op: Op, x: Value, filters: Value) -> Value:
    rank, groups = x.tensor.rank, op["group"]
    window = transposed_window(op.attributes, x.tensor.shape, filters.tensor.shape)

    def convolve(x: Value, filters: Value) -> Value:
        """At stride 1, over all that the taps reach. Filters are [group, M, C, ...]."""
        filters = reshaped(b, filters, 0, 2, groups * filters.tensor.shape[1])
        for axis in range(2, rank):
            filters = flipped(b, filters, axis)
        taps = zip(filters.tensor.shape[2:], window.dilations, strict=True)
        pads = [(t - 1) * d for t, d in taps] * 2
        if not all(isinstance(pad, int) for pad in pads):
            x, pads = padded(b, x, pads), []
        return b.graph("conv", x, filters, pads=pads, dilations=window.dilations, group=groups)

    def along(axis: int, x: Value, filters: Value) -> Value:
        """With the strides of the axes from this one on."""
        if axis == rank:
            return convolve(x, filters)
        n, stride, taps = x.tensor.shape[axis], window.strides[axis - 2], window.taps[axis - 2]
        if stride == 1:
            return along(axis + 1, x, filters)
        if window.dilations[axis - 2] > 1 or not isinstance(taps, int):
            # The phases take no simple share of the taps, so the image is spread out with zeros.
            x = resized(b, reshaped(b, x, axis, axis + 1, n, 1), axis + 1, stride)
            x = resized(b, reshaped(b, x, axis, axis + 2, n * stride), axis, (n - 1) * stride + 1)
            return along(axis + 1, x, filters)
        outputs, length, parts = filters.tensor.shape[1], n + (taps - 1) // stride, []
        for first, end in (0, taps % stride), (taps % stride, min(stride, taps)):
            if (phases := end - first) > 0:
                own = b.graph("slice", filters, axes=[axis + 1], starts=[first], ends=[taps])
                own = b.graph("frame", own, axis=axis + 1, size=phases, step=stride)
                own = reshaped(b, moved(b, own, axis + 2, 1), 1, 3, phases * outputs)
                y = reshaped(b, along(axis + 1, x, own), 1, 2, groups, phases, outputs)
                y = reshaped(b, moved(b, y, 2, axis + 2), 1, 3, groups * outputs)
                parts.append(resized(b, y, axis, length))
        y = b.graph("concat", *parts, axis=axis + 1) if len(parts) > 1 else parts[0]
        y = reshaped(b, resized(b, y, axis + 1, stride), axis, axis + 2, length * stride)
        return resized(b, y, axis, (n - 1) * stride + taps)

    filters = reshaped(b, filters, 0, 1, groups, filters.tensor.shape[0] // groups)
    y = along(2, x, moved(b, filters, 2, 1))
    return padded(b, y, [-crop for crop in (*window.before, *window.after)])
