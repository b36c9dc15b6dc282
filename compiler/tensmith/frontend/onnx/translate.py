"""Walks a model's nodes, and those of its functions and subgraphs, into one graph function."""

from __future__ import annotations

import contextlib
import functools
import re
from collections import ChainMap
from collections.abc import Hashable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace

from tensmith.capsules.capsule import ONNX_RUNTIME
from tensmith.frontend.contents import Missing
from tensmith.frontend.graph import Graph
from tensmith.frontend.lists import TensorList, Tensors
from tensmith.frontend.source import Facts, NeedsArguments, Undecided, Unsupported
from tensmith.weights.reads import outline_of
from tensmith_dialect.errors import CompileError, Location, SizeConflict, counted
from tensmith_dialect.ir import Module, Value
from tensmith_dialect.limits import MAX_NESTING, MAX_OPS
from tensmith_dialect.parameters import check_parameter
from tensmith_dialect.types import TensorType

from . import ops
from .attributes import attribute_value
from .encodings import Encoded, as_stated, codes_of, held_in
from .functions import body_of, resolved_node, schema_with_body
from .legacy import upgraded
from .model import Model, domain_of, opsets_of
from .node import Item, Node
from .ops.sequences import TAKE_SEQUENCES
from .order import dependency_order
from .package import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    NodeProto,
    ValueInfoProto,
    newest_opset,
)
from .schema import schema_of
from .structures import as_tensors
from .tensors import decode
from .types import is_structured, stated_type, type_of

_NOR = "; nor can ONNX Runtime run it: "
_HINT = (
    f'\nWith fallback="{ONNX_RUNTIME}" or --fallback {ONNX_RUNTIME}, ONNX Runtime runs the nodes '
    "on numeric tensors that are not supported"
)


@dataclass(frozen=True)
class _Scope:
    values: MutableMapping[str, Item]
    opsets: Mapping[str, int]
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)
    depth: int = 0


def _inlined_nodes(
    model: Model, nodes: Iterable[NodeProto], known: dict[object, int], depth: int
) -> int:
    """A function that calls itself, or lies too deep, is refused where it is called."""
    count = 0
    for node in nodes:
        key = domain_of(node.domain), node.op_type, node.overload
        if key in model.functions and key not in known and depth < MAX_NESTING:
            known[key] = 0
            known[key] = _inlined_nodes(model, model.functions[key].node, known, depth + 1)
        bodies = (each.g.node for each in node.attribute if each.type == AttributeProto.GRAPH)
        count += 1 + known.get(key, 0)
        count += sum(_inlined_nodes(model, body, known, depth + 1) for body in bodies)
    return count


class Translation:
    def __init__(self, model: Model, facts: Facts) -> None:
        self.model, self.g, self.problems = model, Graph(facts, model.seed), [*model.faults]
        self.is_hopeless = bool(model.faults)  # whether it has a problem at any sizes
        self.lacks_ops = False
        self.undecided: list[Undecided] = []
        self.scope = _Scope({}, model.opsets)
        self._evaluated: dict[Hashable, Sequence[Item]] = {}
        # The names that failures left without a value.
        self.lost = model.input_infos.keys() - facts.inputs.keys()

    def module(self) -> Module:
        """Raises one error for all that is unsupported, or else `Undecided` for what it lacks."""
        graph, g = self.model.proto.graph, self.g
        if (opset := self.model.opsets.get("", 0)) > (newest := newest_opset()):
            known = f"the package onnx knows only those up to {newest}: pip install --upgrade onnx"
            raise CompileError(f"{self.model.name} uses opset {opset}, and {known}")
        if _inlined_nodes(self.model, graph.node, {}, 0) > MAX_OPS:
            raise CompileError(f"{self.model.name} has more than {MAX_OPS} nodes once inlined")
        for name in g.facts.inputs:
            argument = g.argument(name, _readable(name))
            self.scope.values[name] = as_stated(argument, self.model.input_infos[name])
        for name, members in self.model.lists.items():
            tensors = (self._value(self.scope, item) for item in members or ())
            listed = Tensors(tuple(x for x in tensors if isinstance(x, Value)))
            if members and len(listed.items) < len(members):
                raise CompileError(f"the sequence '{name}' has an element type that none can have")
            self.scope.values[name] = None if members is None else listed
        try:
            order = dependency_order(graph.node, self.model.input_infos, self.model.initializers)
        except CompileError as error:
            self.problems.append(error.message)
            raise self._refusal() from None
        for at in order:
            node, number = graph.node[at], at + 1
            where = f"{self.model.name}({node.name})" if node.name else self.model.name
            g.location = Location(where, number, 1)
            self._attempt(node, number)
        results = dict[str, Value | Encoded]()
        for name, info in self.model.output_infos.items():
            results.update(zip((name, f"{name}.layout"), self._result(info), strict=False))
        if self.problems and self.is_hopeless:
            raise self._refusal()
        if self.undecided:
            raise Undecided.of_all(self.undecided)
        if self.problems:
            g.reconsider()
            raise NeedsArguments(self._refusal().message)
        items = {**{name: self.scope.values[name] for name in g.facts.inputs}, **results}
        encodings = {name: x.encoding.name for name, x in items.items() if isinstance(x, Encoded)}
        return g.module({name: codes_of(x) for name, x in results.items()}, encodings)

    def _refusal(self) -> CompileError:
        lines = "\n  ".join([counted(len(self.problems), "fault"), *self.problems])
        lines += _HINT if self.lacks_ops and self.g.facts.fallback != ONNX_RUNTIME else ""
        return CompileError(f"{self.model.name} cannot be compiled: {lines}")

    def _result(self, info: ValueInfoProto) -> Sequence[Value | Encoded]:
        try:
            item = self._value(self.scope, info.name)
            if is_structured(info):
                return as_tensors(self.g, item)
            if isinstance(item, Value | Encoded):
                return [item]
            raise CompileError("it is no tensor, and the model does not state its type")
        except CompileError as error:
            self.problems.append(f"output '{info.name}': {error.message}")
            self.is_hopeless = True
        except Missing:
            pass
        return []

    def _attempt(self, node: NodeProto, number: int) -> None:
        """After a failure the walk goes on, with stand-ins for the node's outputs."""
        try:
            return self._node(self.scope, node)
        except CompileError as error:
            self.problems.append(f"{_described(node, number)}: {error.message}")
            self.is_hopeless |= not self._is_of_sizes(error)
            self.lacks_ops |= isinstance(error, Unsupported)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            # An importer takes the ranks and lengths that ONNX prescribes for granted.
            where, cause = _described(node, number), str(error).partition("\n")[0]
            self.problems.append(f"{where}: its inputs or attributes are malformed ({cause})")
            self.is_hopeless |= not self.g.deciding
        except Undecided as undecided:
            self.undecided.append(undecided)
        except Missing:
            pass
        inferred = self.model.inferred if self.problems else {}
        for name in filter(None, node.output):
            self.lost.add(name)
            with contextlib.suppress(KeyError, CompileError):
                if isinstance(type := stated_type(inferred[name], {}), TensorType):
                    self.scope.values[name] = as_stated(stand_in := Value(type), inferred[name])
                    self.g.stand_ins.add(stand_in)

    def _is_of_sizes(self, error: CompileError) -> bool:
        """Whether a variant may be without this fault. A size's name is only a hint."""
        has_names = self.g.taken_sizes > self.g.facts.fixed.keys()
        is_guessed = bool(self.g.deciding) and not isinstance(error, Unsupported)
        return is_guessed or (has_names and isinstance(error, SizeConflict))

    def _value(self, scope: _Scope, name: str) -> Item:
        if name and name not in scope.values:
            if name in self.model.initializers:
                type = type_of(self.model.weights.tensors[name])
                check_parameter(name, outline_of(self.g.weights, name), type, None)
                value = self.g.stored(name, type)
                value.name = value.name or _readable(name)
                return held_in(self.g, value, self.model.weights.tensors[name])
            if name in self.lost:
                raise Missing
            raise CompileError(f"nothing before it gives the value '{name}'")
        return scope.values[name] if name else None

    def _node(self, scope: _Scope, node: NodeProto) -> None:
        made = len(self.g.ops)
        try:
            results = self._once(node) if scope is self.scope else self._results(scope, node)
        except Unsupported as lack:
            results = self._fallen_back(scope, node, lack)
        for position, name in enumerate(node.output):
            if not name:
                continue
            if position >= len(results) or (results[position] is None and not _passes(node)):
                raise Unsupported(f"its output {position} is not supported")
            if isinstance(value := results[position], Value):
                value = self.g.shortened(value, range(value.tensor.rank))
            scope.values[name] = value
            for result in self.g.ops[-1].results if len(self.g.ops) > made else ():
                if result is value and scope is self.scope and result not in self.g.known:
                    result.name = _readable(name)

    def _once(self, node: NodeProto) -> Sequence[Item]:
        """Each layer repeats the arithmetic on shapes, which is most of a model's nodes. What a
        node has made known of known tensors serves every later node that asks the same."""
        inputs = [*map(self.scope.values.get, node.input)]
        if not self._are_known(inputs) or not (inputs or node.op_type == "Constant"):
            return self._results(self.scope, node)
        stated = map(self._content, node.attribute)
        key = node.domain, node.op_type, node.overload, *inputs, *stated, *map(bool, node.output)
        if (results := self._evaluated.get(key)) is None:
            results = self._results(self.scope, node)
            if self._are_known(results):
                self._evaluated[key] = results
        return results

    def _are_known(self, items: Iterable[Item]) -> bool:
        return all(type(x) is Value and x in self.g.known for x in items)

    def _content(self, attribute: AttributeProto) -> Hashable:
        """Each tensor has a name of its own, which counts only where the caller refers to it."""
        if attribute.type == AttributeProto.TENSOR and not attribute.ref_attr_name:
            tensor, facts = attribute.t, self.g.facts
            is_named = tensor.name in facts.given or tensor.name in facts.variables
            if (data := tensor.raw_data) and not (is_named or self.model.weights.has_sparse):
                return attribute.name, tensor.data_type, data, *tensor.dims
        serialized: bytes = attribute.SerializeToString()
        return serialized

    def _fallen_back(self, scope: _Scope, node: NodeProto, lack: Unsupported) -> Sequence[Item]:
        """If a node of a subgraph is refused there too, the node around it gets its turn."""
        is_function = (domain_of(node.domain), node.op_type, node.overload) in self.model.functions
        if self.g.facts.fallback != ONNX_RUNTIME or is_function:
            raise lack
        from .fallback import through_onnx_runtime  # late: it needs all of `onnx`

        alone = resolved_node(node, _resolved(node.attribute, scope))
        try:
            value = functools.partial(self._value, scope)
            return through_onnx_runtime(self.g, self.model, alone, scope.opsets, value)
        except CompileError as error:
            if _NOR not in lack.message:
                lack.message += f"{_NOR}{error.message}"
            raise lack from None

    def _results(self, scope: _Scope, node: NodeProto) -> Sequence[Item]:
        op, domain = node.op_type, domain_of(node.domain)
        given = _resolved(node.attribute, scope)
        if function := self.model.functions.get((domain, op, node.overload)):
            inputs = [self._value(scope, name) for name in node.input]
            defaults = {attribute.name: attribute for attribute in function.attribute_proto}
            return self._call(scope, function, inputs, defaults | given)
        schema = schema_of(op, domain, scope.opsets.get(domain, 0))
        if schema is None:
            from .microsoft import reason_against  # late: as in `schema_of`

            if reason := reason_against(op, domain):
                raise Unsupported(reason)
            owner = f"the domain '{domain}'" if domain else f"opset {scope.opsets.get('', 0)}"
            raise Unsupported(f"ONNX defines no such op in {owner}")
        importer = schema.importer or ops.importer_of(op, domain)
        if importer is None and schema_with_body(op, schema) is None:
            raise Unsupported(ops.reason_against(op))
        inputs = [self._value(scope, name) for name in node.input]
        schema.check(inputs, given)
        for position, input in enumerate(() if _passes(node) else inputs):
            if isinstance(input, TensorList) != (position == 0 and op in TAKE_SEQUENCES):
                kind = "tensor" if isinstance(input, TensorList) else "sequence"
                raise CompileError(f"its input {position} must be a {kind}")
        plain = {n: self._attribute(a) for n, a in {**schema.defaults, **given}.items()}
        run = functools.partial(self._subgraph, scope)
        call = functools.partial(self._call, scope, attributes={})
        producer = self.model.proto.producer_name
        view = Node(op, schema.version, plain, node.output, run, producer, call)
        view, operands = upgraded(self.g, view, inputs)
        importer = ops.encoded.adapted(importer, view, operands)
        if importer is not None and (results := importer(self.g, view, *operands)) is not None:
            return [results] if isinstance(results, Value | Encoded | TensorList) else results
        later = schema_with_body(op, schema)
        assert later is not None, op
        attributes = {**later.defaults, **schema.defaults, **given}
        return self._call(scope, body_of(later, node, attributes, operands), operands, attributes)

    def _attribute(self, attribute: AttributeProto) -> object:
        """Its Python value. A tensor becomes a value of the graph."""
        if attribute.type == AttributeProto.SPARSE_TENSOR:  # a function was given it
            return self.g.literal(decode(self.model.weights.dense(attribute.sparse_tensor)))
        if attribute.type != AttributeProto.TENSOR:
            return attribute_value(attribute)
        tensor, name = attribute.t, attribute.t.name
        if self.model.weights.tensors.get(name) is tensor:
            return held_in(self.g, self.g.stored(name, type_of(tensor)), tensor)
        return held_in(self.g, self.g.literal(decode(tensor)), tensor)  # in a schema's function

    def _call(
        self,
        caller: _Scope,
        function: FunctionProto,
        inputs: Sequence[Item],
        attributes: Mapping[str, AttributeProto],
    ) -> Sequence[Item]:
        if caller.depth == MAX_NESTING:
            raise CompileError("the function calls itself")
        if len(inputs) > len(function.input):
            raise CompileError(f"it cannot take {counted(len(inputs), 'input')}")
        values = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        opsets = {**caller.opsets, **opsets_of(function)}
        scope = _Scope(values, opsets, attributes, caller.depth + 1)
        self._nodes(scope, function.node)
        return [values.get(name) for name in function.output]

    def _subgraph(self, outer: _Scope, graph: GraphProto, inputs: Sequence[Item]) -> list[Item]:
        if len(inputs) != len(graph.input):
            raise CompileError(f"its subgraph must take {counted(len(inputs), 'input')}")
        own: dict[str, Item] = {i.name: x for i, x in zip(graph.input, inputs, strict=True)}
        scope = replace(outer, values=ChainMap(own, outer.values))
        if len(self.g.ops) > MAX_OPS:
            raise CompileError(f"it unrolls to more than {MAX_OPS} ops")
        self._nodes(scope, graph.node)
        return [self._value(scope, info.name) for info in graph.output]

    def _nodes(self, scope: _Scope, nodes: Sequence[NodeProto]) -> None:
        for at in dependency_order(nodes, scope.values):
            node = nodes[at]
            try:
                self._node(scope, node)
            except CompileError as error:
                if scope.depth < 4:  # the way through a recursion says nothing more
                    error.message = f"in its {node.name or node.op_type}: {error.message}"
                raise


def _described(node: NodeProto, number: int) -> str:
    return f"node {number}" + (f" '{node.name}'" if node.name else "") + f" ({node.op_type})"


def _passes(node: NodeProto) -> bool:
    """Whether it hands on values of any kind."""
    op = node.op_type
    return op.startswith("Optional") or op in ("Identity", "If", "Loop", "SequenceMap")


def _resolved(attributes: Iterable[AttributeProto], scope: _Scope) -> dict[str, AttributeProto]:
    """Inside a function, an attribute may stand for one of the call's."""
    found = (
        (each.name, scope.attributes.get(each.ref_attr_name) if each.ref_attr_name else each)
        for each in attributes
    )
    return {name: attribute for name, attribute in found if attribute is not None}


def _readable(name: str) -> str | None:
    """`/encoder/layer.0/query/Add_output_0` becomes `query_Add`."""
    tail = "_".join(name.removesuffix("_output_0").split("/")[-2:])
    return re.sub(r"^[^A-Za-z]+|[^\w.]", "", tail.replace("::", "_"), flags=re.ASCII) or None
