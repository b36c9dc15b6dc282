"""Runs one node in ONNX Runtime, after it has vetted each node that its subgraphs would run.

A body is drawn on the values of its first step. A later step may meet a disputed node, round where
the first did not, or grow without bound.
"""

import itertools

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support.onnx_models.quirks import is_disputed
from tests.support.onnx_models.runtime import Refused, model_of, reads_of, session

_MAX_ELEMENTS = 5000


def is_short(array):
    """Whether its numbers have so few bits that their sums and products are exact in any order."""
    if array.dtype.kind != "f":
        return bool((np.abs(array.astype(float)) <= 2**20).all())
    unit, limit = (8, 32) if array.dtype == np.float16 else (64, 1024)
    return bool((np.abs(array) <= limit).all()) and not (array.astype(float) * unit % 1).any()


def arrays_in(item):
    return item if isinstance(item, list) else [item]


class Replay:
    def __init__(self, opset, values):
        self.opset, self.values, self.sessions = opset, values, {}

    def run(self, node, scope):
        inputs = [scope[name] if name else None for name in node.input]
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        if node.op_type == "Constant":
            return [numpy_helper.to_array(attributes["value"])]
        if is_disputed(node.op_type, inputs, attributes):
            raise Refused
        match node.op_type:
            case "If":
                self.graph(attributes["then_branch" if inputs[0] else "else_branch"], [], scope)
            case "Loop":
                self._loop(attributes["body"], scope, *inputs)
            case "Scan":
                self._scan(attributes, scope, *inputs)
        results = self._session(node)(scope)
        if any(sum(x.size for x in arrays_in(item)) > _MAX_ELEMENTS for item in results):
            raise Refused
        return results

    def _session(self, node):
        if (key := node.SerializeToString()) not in self.sessions:
            inputs = [self.values[name].info() for name in reads_of(node)]
            outputs = [onnx.ValueInfoProto(name=name) for name in node.output]
            self.sessions[key] = session(model_of([node], inputs, outputs, self.opset))
        return self.sessions[key]

    def graph(self, body, arguments, outer):
        scope = outer | {x.name: item for x, item in zip(body.input, arguments, strict=True)}
        scope |= {x.name: numpy_helper.to_array(x) for x in body.initializer}
        for node in body.node:
            for name, item in zip(node.output, self.run(node, scope), strict=True):
                scope[name], value = item, self.values[name]
                if value.is_short and not all(map(is_short, arrays_in(item))):
                    raise Refused
        return [scope[x.name] for x in body.output]

    def _loop(self, body, scope, trips, condition, *carried):
        goes_on = np.array(True) if condition is None else condition
        for number in itertools.count() if trips is None else range(trips):
            if not goes_on:
                break
            goes_on, *results = self.graph(body, [np.array(number), goes_on, *carried], scope)
            carried = results[: len(carried)]

    def _scan(self, attributes, scope, *inputs):
        *carried, x = inputs
        rows = np.moveaxis(x, attributes["scan_input_axes"][0], 0)
        for row in rows[::-1] if "scan_input_directions" in attributes else rows:
            *carried, result = self.graph(attributes["body"], [*carried, np.array(row)], scope)
            if result.size == 0:  # as for an empty input
                raise Refused
