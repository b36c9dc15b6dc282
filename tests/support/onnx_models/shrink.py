"""The models that are one edit smaller than a given one."""

from copy import deepcopy

from onnx import helper

from tests.support.onnx_models.runtime import bodies_of, reads_of


def pruned(model):
    """Removes what no output needs, in place."""
    live = _prune(model.graph)
    _keep(model.graph.input, lambda x: x.name in live)
    return model


def _prune(graph):
    live = {x.name for x in graph.output}
    for node in graph.node[::-1]:
        if live.intersection(node.output):
            for body in bodies_of(node):
                _prune(body)
            live.update(reads_of(node))
    _keep(graph.node, lambda node: live.intersection(node.output))
    _keep(graph.initializer, lambda x: x.name in live)
    _keep(graph.value_info, lambda x: x.name in live)
    return live


def _keep(items, is_wanted):
    for at in reversed(range(len(items))):
        if not is_wanted(items[at]):
            del items[at]


def _nodes(graph):
    for node in graph.node:
        yield node
        for body in bodies_of(node):
            yield from _nodes(body)


def _with_output(model, x):
    smaller = deepcopy(model)
    del smaller.graph.output[:]
    smaller.graph.output.append(x)
    return smaller


def _one_output(model, values):
    for info in model.graph.output if len(model.graph.output) > 1 else ():
        yield _with_output(model, info)


def _no_hints(model, values):
    if model.graph.value_info:
        smaller = deepcopy(model)
        del smaller.graph.value_info[:]
        yield smaller


def _computed(model, values):
    """The nodes that give only tensors, and no output, from the end on."""
    outputs = {x.name for x in model.graph.output}
    for at, node in reversed([*enumerate(model.graph.node)]):
        results = [values[name] for name in node.output]
        if node.op_type != "Constant" and not any(
            x.is_sequence or x.name in outputs for x in results
        ):
            yield at, results


def _earlier_output(model, values):
    last = {name for node in model.graph.node[-1:] for name in reads_of(node)}
    for _, results in _computed(model, values):
        yield from (_with_output(model, x.info()) for x in results if x.name in last)


def _later_inputs(model, values):
    for at, results in _computed(model, values):
        smaller = deepcopy(model)
        del smaller.graph.node[at]
        smaller.graph.input.extend(x.info(_open_shape(x)) for x in results)
        yield smaller


def _bypasses(model, values):
    """A node, at any depth, hands on an operand that is like its result."""
    for at, node in enumerate(_nodes(model.graph)):
        y = values[node.output[0]]
        if len(node.output) > 1 or node.op_type == "Identity" or y.is_sequence:
            continue
        for x in (values[name] for name in node.input[:1] if name):
            if not x.is_sequence and (x.dtype, x.rank) == (y.dtype, y.rank):
                smaller = deepcopy(model)
                bypass = helper.make_node("Identity", [x.name], node.output)
                [*_nodes(smaller.graph)][at].CopyFrom(bypass)
                yield smaller


def _open_shape(x):
    shapes = [array.shape for array in x.arrays]
    if len({*map(len, shapes)}) > 1:
        return None
    return [each[0] if len({*each}) == 1 else None for each in zip(*shapes, strict=True)]


# Each gives the edited models. `values` has the samples of every name. The boldest come first.
EDITS = (_one_output, _no_hints, _earlier_output, _later_inputs, _bypasses)
