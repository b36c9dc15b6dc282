"""Opens upstream MLIR as a source."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tensmith.frontend.source import Facts, Finished, Source, Unsupported, size_name
from tensmith.frontend.specialize import import_variant
from tensmith.options import Options
from tensmith.weights.named import merged
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError, Location, Note, counted
from tensmith_dialect.ir import Module, Value, fresh_name
from tensmith_dialect.support.collector import rare_collections
from tensmith_dialect.support.ieee import ieee_arithmetic
from tensmith_dialect.types import TensorType

from . import stablehlo, structured  # noqa: F401  (they register their importers)
from .broadcasts import Broadcasting
from .generic_form import CustomSyntax, read_generic
from .literals import Literal
from .nodes import Node, Region, Ssa
from .translate import IMPORTERS, Context, Translator, key_of
from .upstream import in_generic_form

# A literal with more elements is a weight, which a module's text and the cache's key leave out.
_MAX_LITERAL = 4096


def read(given: Any, name: str) -> Source:
    """Text, bytecode, or one of JAX's `Lowered` and `Exported`."""
    if isinstance(given, str | bytes):
        return _opened(given, name)
    if hasattr(given, "mlir_module_serialized"):
        return _opened(bytes(given.mlir_module_serialized), f"<{given.fun_name}>")
    return _opened(given.as_text(debug_info=True), "<lowered>")


@rare_collections()
def _opened(given: str | bytes, file: str) -> Source:
    nodes = _nodes(given, file)
    while [node.name for node in nodes] == ["builtin.module"] and nodes[0].regions:
        nodes = nodes[0].regions[0].nodes
    functions = {
        str(node.get("sym_name")): node
        for node in nodes
        if node.name == "func.func" and node.regions and node.regions[0].nodes
    }
    public = [name for name, x in functions.items() if x.get("sym_visibility") != "private"]
    entries = ["main"] if "main" in functions else public
    if not entries:
        raise CompileError(f"{file} holds no public function")
    sources = [UpstreamSource(file, functions, entry) for entry in entries]
    if len(sources) == 1:
        return sources[0]
    module = Module.of(*(import_variant(x, Options()).module.entry for x in sources))
    return Finished(replace(module, weights=merged([x.weights for x in sources])))


def _nodes(given: str | bytes, file: str) -> Sequence[Node]:
    if isinstance(given, bytes):
        return read_generic(in_generic_form(given, file), file, "")
    try:
        return read_generic(given := given.removeprefix("\ufeff"), file)
    except CustomSyntax:
        return read_generic(in_generic_form(given, file), file, given)


class UpstreamSource(Source):
    def __init__(self, file: str, functions: Mapping[str, Node], entry: str) -> None:
        self.entry, self.functions = entry, {name: x.regions[0] for name, x in functions.items()}
        nodes = [*_reached(self.functions, entry)]
        _refuse_unsupported(file, functions[entry], nodes)
        literals = (x for node in nodes if isinstance(x := node.get("value"), Literal))
        large = (x for x in literals if x.elements.size > _MAX_LITERAL)
        self.large = {x: f"{entry}.constant{at}" for at, x in enumerate(large)}
        weights = merged([{name: x.array for x, name in self.large.items()}])
        self.platform = _platform_index(functions[entry])
        super().__init__(file, weights, _inputs(functions[entry]))

    @ieee_arithmetic()
    def module(self, facts: Facts) -> Module:
        g = Broadcasting(facts)
        arguments = [g.scalar(0, x.type.dtype) for x in self.platform]
        arguments += [g.argument(name, name) for name in self.inputs]
        t = Translator(g, Context(self.functions, self.large))
        try:
            results = _flattened(t.run(self.functions[self.entry], *arguments))
            module = g.module({f"output{at}": x for at, x in enumerate(results)})
        except RecursionError:
            raise Unsupported(f"the regions and calls in {self.name} nest too deeply") from None
        return Module.of(replace(module.entry, name=self.entry))


def _flattened(items: Sequence[Any]) -> Iterator[Value]:
    for item in items:
        yield from _flattened(item) if isinstance(item, tuple) else [item]


def _platform_index(function: Node) -> Sequence[Ssa]:
    """An export for several platforms first takes which of them it runs on, as no caller does."""
    first, *_ = function.get("arg_attrs") or [{}]
    is_index = first.get("jax.global_constant") == "_platform_index"
    return function.regions[0].arguments[:is_index]


def _inputs(function: Node) -> dict[str, TensorType]:
    """Each `?` is a size of its own, until an op or an assertion says that two are equal."""
    inputs, taken = dict[str, TensorType](), list[str]()
    hidden = len(_platform_index(function))
    stated = dict(enumerate(function.get("arg_attrs", ())[hidden:]))
    for at, x in enumerate(function.regions[0].arguments[hidden:]):
        label = re.sub(r"\W+", "_", x.label or "", flags=re.ASCII).strip("_")
        name = fresh_name(str(stated.get(at, {}).get("graph.name") or label or f"arg{at}"), inputs)
        shape = []
        for axis, size in enumerate(x.type.shape):
            taken += [size_name(f"{name} {axis}", taken)] * (size is None)
            shape.append(sizes.symbol(taken[-1]) if size is None else size)
        inputs[name] = TensorType(tuple(shape), x.type.dtype)
        inputs[name].check_limits()
    return inputs


def _reached(functions: Mapping[str, Region], entry: str) -> Iterator[Node]:
    """The nodes that the entry function may run, but for the last of each region."""
    names = [entry]
    for name in names:  # it grows
        regions = [functions[name]]
        for region in regions:
            for node in region.nodes[:-1]:
                yield node
                regions += node.regions
                callee = str(node.get("callee") or node.get("decomposition"))
                names += [callee] * (callee in functions and callee not in names)


def _refuse_unsupported(file: str, entry: Node, nodes: Sequence[Node]) -> None:
    found: dict[str, list[Location | None]] = {}
    for x in entry.regions[0].arguments:
        if x.type.element is None:
            found.setdefault(f"an argument of the type {x.type.text}", []).append(entry.location)
    for node in nodes:
        types = (f"the type {x.type.text}" for x in node.results if not x.type.is_supported)
        if what := next(types, None) if key_of(node) in IMPORTERS else key_of(node):
            found.setdefault(what, []).append(node.location)
    if found:
        notes = (
            Note(f"{what} is used {counted(len(places), 'time')}, first here", places[0])
            for what, places in found.items()
        )
        raise Unsupported(f"{file} has what is not supported: {', '.join(found)}", None, notes)
