"""The nodes on which ONNX Runtime is no measure, since it departs from the specification."""

import numpy as np


def is_disputed(op, inputs, attributes):
    """`inputs` are arrays, lists of them, or None."""
    match op:
        case "Scan" | "Einsum":  # it divides by a size, and the process dies
            return any(x.size == 0 for x in inputs[-1 if op == "Scan" else 0 :])
        case "InstanceNormalization":  # the mean of nothing kills the process
            return 0 in inputs[0].shape[1:]
        case "RNN" | "GRU" | "LSTM":  # so does an empty batch or sequence
            return inputs[0].size == 0
        case "ArgMax" | "ArgMin":  # the reference refuses an empty axis, even for an empty result
            return inputs[0].shape[attributes["axis"]] == 0
        case "ConvTranspose" if 0 in inputs[0].shape[2:]:  # it makes an image out of no pixels
            return True
        case "ConvTranspose" if b"SAME" in attributes.get("auto_pad", b""):
            # The output is the input times the stride. It cuts off the end that no tap reaches.
            sizes = zip(attributes["kernel_shape"], attributes.get("strides", ()), strict=False)
            return any(taps < stride for taps, stride in sizes)
        case "Squeeze":  # an empty list names no axis, but it squeezes all
            return len(inputs) > 1 and inputs[1].size == 0
        case "MaxPool" | "AveragePool" if not attributes.get("ceil_mode"):
            # Where no window fits, it rounds a negative quotient up, and may pool a part of one.
            return b"SAME" not in attributes.get("auto_pad", b"") and _overhangs(
                inputs[0], attributes
            )
        case "ReduceMean":  # of no elements it is undefined
            return inputs[0].size == 0
        case "Reshape" if attributes.get("allowzero"):  # it takes both, which is invalid
            return 0 in inputs[1] and -1 in inputs[1]
        case "Concat" | "ConcatFromSequence":  # it does not check the shapes of empty tensors
            parts = inputs if op == "Concat" else inputs[0]
            free = [] if attributes.get("new_axis") else [attributes["axis"]]
            return len({_shape_without(x, free) for x in parts}) > 1
        case "Slice" if len(inputs) == 5 and inputs[4] is not None:
            # Backwards, the greatest end is clamped to the last element. It goes to the first.
            return ((inputs[2] >= 2**31 - 1) & (inputs[4] < 0)).any()
    return False


def _shape_without(x, axes):
    return tuple(-1 if {at, at - x.ndim} & {*axes} else n for at, n in enumerate(x.shape))


def _overhangs(image, window):
    taps = np.array(window["kernel_shape"])
    padding = np.reshape(window.get("pads", [0, 0]), (2, -1)).sum(axis=0)
    return ((taps - 1) * window.get("dilations", 1) >= image.shape[2:] + padding).any()
