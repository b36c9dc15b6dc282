"""An ONNX model, opened: its graph, its weights by name, and the types of its inputs."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tensmith.frontend.source import Declared, Source
from tensmith_dialect.errors import CompileError, did_you_mean
from tensmith_dialect.ir import fresh_name
from tensmith_dialect.support.lazy import cached_property

from .attributes import attribute_of
from .files import Contents
from .package import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
)
from .tensors import Stored
from .types import stated_encoding, stated_type


def opsets_of(owner: ModelProto | FunctionProto) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in owner.opset_import}


def domain_of(spelled: str) -> str:
    return "" if spelled == "ai.onnx" else spelled


class Model(Source):
    """It takes `proto` over: each tensor in it gets a name of its own."""

    weights: Stored
    # Sequences among its inputs, as the names of their items. None is an optional that is absent.
    lists: Mapping[str, Sequence[str] | None] = {}

    def __init__(self, proto: ModelProto, name: str, file: Contents | None = None) -> None:
        if not proto.HasField("graph") or not proto.opset_import:
            raise CompileError(f"{name} is not a whole ONNX model: it lacks a graph or an opset")
        self.proto, self.opsets, weights = proto, opsets_of(proto), Stored(file)
        self.functions = {(domain_of(f.domain), f.name, f.overload): f for f in proto.functions}
        sparse = (tensor.values for tensor in proto.graph.sparse_initializer)
        self.initializers = {tensor.name for tensor in (*proto.graph.initializer, *sparse)}
        self.input_infos = {info.name: info for info in proto.graph.input}
        # Protobuf gives bytes for a string that is not UTF-8.
        names = (*self.input_infos, *self.initializers, *(x.name for x in proto.graph.output))
        if not all(isinstance(each, str) for each in (*names, *self.opsets)):
            raise CompileError(f"{name} is damaged: a name in it is not UTF-8")
        try:
            _make_dense(proto.graph, weights)
            for tensor in proto.graph.initializer:
                weights.add(tensor)
            for owner in (proto.graph, *proto.functions):
                for stem, tensor in _tensors_in(owner.node, weights):
                    tensor.name = fresh_name(stem, weights, self.input_infos)
                    weights.add(tensor)
        except CompileError as error:
            raise CompileError(f"{name}: {error.message}") from None
        if sum(weights.mapped_sizes) > sum(len(each.data) for each in weights.files.values()):
            weights.mapped_sizes.clear()  # they overlap, and so say nothing of the memory needed
        weights.files.clear()  # a file stays open only for the tensors in it
        self.name, self.weights = name, weights
        self._declare_inputs()

    def taking(
        self, infos: dict[str, ValueInfoProto], lists: Mapping[str, Sequence[str] | None]
    ) -> Model:
        """The model with other inputs, of which some are the items of `lists`."""
        other = copy.copy(self)
        other.input_infos, other.lists, other.identity = infos, lists, None
        other._declare_inputs()
        return other

    def _declare_inputs(self) -> None:
        inputs, size_names, self.faults = {}, dict[str, str](), list[str]()
        for input, info in self.input_infos.items():
            try:
                inputs[input] = stated_type(info, size_names)
            except CompileError as error:
                if input not in self.initializers:
                    self.faults.append(f"input '{input}': {error.message}")
        super().__init__(self.name, self.weights, inputs)
        ports = (self.input_infos | self.output_infos).items()
        self.encodings = {port: x.name for port, info in ports if (x := stated_encoding(info))}
        self.seed = fresh_name("seed", self.input_infos, self.weights)

    def outputs(self) -> Declared:
        names: dict[str, str] = {}
        return {name: stated_type(info, names) for name, info in self.output_infos.items()}

    def saving(self, names: Sequence[str], entry: str | None) -> Source:
        graph = self.proto.graph
        known = {*self.input_infos, *self.initializers, *(x for n in graph.node for x in n.output)}
        for name in names:
            if name not in known:
                bodies = (node for function in self.proto.functions for node in function.node)
                if name in _tensor_names([*graph.node, *bodies]):
                    raise CompileError(
                        f"'{name}' is inside a subgraph or a function, so it has no one value to "
                        "save: save an output of the node that runs it"
                    )
                hint = did_you_mean(name, filter(None, known))
                raise CompileError(f"{self.name} has no tensor '{name}' to save{hint}")
            if name not in self.output_infos:
                graph.output.add(name=name)
        self.identity = self.identity and (*self.identity, *names)
        return self

    @property
    def output_infos(self) -> dict[str, ValueInfoProto]:
        """An output that is listed again gets a name of its own: `y`, then `y_1`."""
        stated, found = {x.name for x in self.proto.graph.output}, dict[str, ValueInfoProto]()
        for info in self.proto.graph.output:
            found[fresh_name(info.name, stated, found) if info.name in found else info.name] = info
        return found

    @cached_property
    def inferred(self) -> dict[str, ValueInfoProto]:
        """What ONNX's own inference says of the graph's values. Only a failure needs it."""
        from onnx import shape_inference  # late: see package.py

        try:
            graph = shape_inference.infer_shapes(self.proto).graph
        except Exception:  # it has error types of its own, and the model is refused anyway
            graph = self.proto.graph
        return {info.name: info for info in (*graph.value_info, *graph.output)}


def _tensor_names(nodes: Iterable[NodeProto]) -> Iterator[str]:
    for node in nodes:
        yield from node.output
        for body in (each.g for each in node.attribute if each.type == AttributeProto.GRAPH):
            yield from (*(info.name for info in body.input), *_tensor_names(body.node))


def _make_dense(graph: GraphProto, weights: Stored) -> None:
    graph.initializer.extend(map(weights.dense, graph.sparse_initializer))
    del graph.sparse_initializer[:]


def _tensors_in(nodes: Iterable[NodeProto], weights: Stored) -> Iterator[tuple[str, TensorProto]]:
    """The tensors inside nodes and their subgraphs, each with the name that it goes by there."""
    for node in nodes:
        for attribute in node.attribute:
            if node.op_type == "Constant" and attribute.HasField("sparse_tensor"):
                dense = weights.dense(attribute.sparse_tensor)
                attribute.CopyFrom(attribute_of("value", dense))
            if attribute.type == AttributeProto.GRAPH:
                _make_dense(attribute.g, weights)
                # A subgraph's nodes know an initializer by its name, which may not be unique.
                for tensor in reversed(attribute.g.initializer):
                    constant = NodeProto(op_type="Constant", output=[tensor.name])
                    constant.attribute.append(attribute_of("value", tensor))
                    attribute.g.node.insert(0, constant)
                del attribute.g.initializer[:]
                yield from _tensors_in(attribute.g.node, weights)
            elif attribute.HasField("t"):
                yield str(next(iter(node.output), attribute.name)), attribute.t
