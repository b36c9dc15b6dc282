"""Opens an `ExportedProgram`, its .pt2 file, or an `nn.Module` with examples, as a source."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.export import Dim
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from tensmith.frontend.graph import Graph
from tensmith.frontend.source import Facts, Source, Unsupported
from tensmith.options import Options
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Module, Value
from tensmith_dialect.types import TensorType
from tensmith_runtime import Program

from .assumptions import guards_of, require
from .decompositions import while_tracing, without_imported
from .source import FxSource, Output, check_imported, weights_of
from .state import StatefulProgram
from .translate import Translation

_STORED = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_WRITES = (
    OutputKind.BUFFER_MUTATION,
    OutputKind.PARAMETER_MUTATION,
    OutputKind.USER_INPUT_MUTATION,
)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def export(module: Any, examples: Any) -> torch.export.ExportedProgram:
    """`examples` are a call's arguments, or a list of calls, between which sizes may differ."""
    calls = examples if isinstance(examples, list) else [examples]
    if not calls or not all(isinstance(call, tuple | dict) for call in calls):
        raise CompileError(
            "examples must be a tuple or a dict of arguments, such as (x,), or a list of those"
        )
    pairs: list[tuple[Any, Any]] = [
        (call, {}) if isinstance(call, tuple) else ((), call) for call in calls
    ]
    if len({str(pytree.tree_structure(pair)) for pair in pairs}) > 1:
        raise CompileError("all the examples must have the same arguments")
    # PyTorch takes a size of 0 or 1 for a number, so it traces the largest.
    largest = max(pairs, key=lambda pair: sum(x.numel() for x in _tensors_in(pair)))
    shapes = torch.export.ShapesCollection()
    try:
        for tensor, *others in zip(*map(_tensors_in, (largest, *pairs)), strict=True):
            axes = zip(*(x.shape for x in others), strict=True)
            shapes[tensor] = [Dim.DYNAMIC if len({*each}) > 1 else Dim.STATIC for each in axes]
        return torch.export.export(module, *largest, dynamic_shapes=shapes if calls[1:] else None)
    except Exception as error:  # it runs the user's code
        raise CompileError(f"torch.export failed: {_first_line(error)}") from error


def _tensors_in(tree: Any) -> list[torch.Tensor]:
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]


def read(given: Any, name: str) -> Source:
    if isinstance(given, torch.nn.Module):
        raise CompileError("a torch.nn.Module needs examples, as in compile(model, examples=(x,))")
    if isinstance(given, torch.export.ExportedProgram):
        return Exported(given, "the exported program")
    try:
        with open(given, "rb") as file:
            program = torch.export.load(file)
    except OSError as error:
        raise CompileError(f"cannot read {name}: {error.strerror}") from None
    except Exception as error:  # it has many readers, each with its own errors
        cause = _first_line(error)
        raise CompileError(f"{name} is not what torch.export.save writes: {cause}") from None
    return Exported(program, name)


def _with_no_grad_detached(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """Decomposing forgets what stood under `torch.no_grad()`, so that gets detached operands."""

    def blocks(graph: torch.fx.Graph) -> list[torch.fx.Node]:
        wrapper = torch.ops.higher_order.wrap_with_set_grad_enabled
        return [x for x in graph.nodes if x.target is wrapper and x.args[0] is False]

    if not blocks(program.graph):
        return program
    graph = copy.deepcopy(program.graph)
    for block in blocks(graph):
        for x in block.all_input_nodes:
            if isinstance(example := x.meta.get("val"), torch.Tensor):
                with graph.inserting_before(block):
                    detached = graph.call_function(torch.ops.aten.detach.default, (x,))
                detached.meta = {**block.meta, "val": example}
                block.replace_input_with(x, detached)
    kept = "graph_signature state_dict range_constraints module_call_graph example_inputs constants"
    parts = {name: getattr(program, name) for name in kept.split()}
    return torch.export.ExportedProgram(
        program.graph_module, graph, **parts, verifiers=program.verifiers
    )


def _decomposed(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    table = {**without_imported(torch.export.default_decompositions()), **while_tracing()}
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of its own code
            return _with_no_grad_detached(program).run_decompositions(table)
    except Exception as error:
        raise CompileError(f"PyTorch cannot decompose it: {_first_line(error)}") from error


class Exported(FxSource):
    """Each tensor that it changes is a donated input, whose result follows the user's."""

    def __init__(self, original: torch.export.ExportedProgram, name: str) -> None:
        program = _decomposed(original)
        graph, specs = program.graph_module, program.graph_signature
        self._ranges = program.range_constraints
        placeholders = graph.graph.find_nodes(op="placeholder")
        inputs = dict(zip(placeholders, specs.input_specs, strict=True))
        given = (x.meta.get("val") for x in inputs if inputs[x].kind is InputKind.USER_INPUT)
        self._guards = [*guards_of(original, [*given])]
        by_target = {spec.target or node.name: node for node, spec in inputs.items()}
        returned, writes = list[Output](), list[Output]()
        for value, spec in zip(graph.graph.output_node().args[0], specs.output_specs, strict=True):
            if spec.kind in _WRITES:
                written = by_target[spec.target]
                writes.append(Output(f"new_{written.name}", value, replaces=written))
            elif spec.kind is not OutputKind.USER_OUTPUT:
                raise Unsupported(f"{name} has an output of the kind {spec.kind.name}")
            elif value is not None:
                returned.append(Output(f"output_{len(returned)}", value))
        tensors = {**program.constants, **program.state_dict}
        stored = {node: spec.target for node, spec in inputs.items() if spec.kind in _STORED}
        changed = [x.replaces for x in writes if x.replaces]
        self._state = {node.name: tensors[stored.pop(node)] for node in changed if node in stored}
        used = [target for node, target in stored.items() if node.users]
        if abstract := [target for target in used if not tensors[target].is_cpu]:
            raise Unsupported(f"the weight '{abstract[0]}' of {name} is not on the CPU")
        weights = weights_of({target: tensors[target] for target in used})
        super().__init__(name, graph, [*returned, *writes], stored, weights)

    def program(self, options: Options, compile: Callable[[Source, Options], Program]) -> Program:
        program = compile(self, options)
        changed = [x.replaces.name for x in self.results if x.replaces]
        return StatefulProgram(program, weights_of(self._state), changed) if changed else program

    def module(self, facts: Facts) -> Module:
        check_imported(self.name, self.graph, facts.fallback)
        return super().module(facts)

    def _weight(self, g: Graph, name: str, type: TensorType) -> Value:
        return g.stored(name, type)

    def _require(self, walk: Translation) -> None:
        require(walk.symbols, self._ranges, self._guards)
