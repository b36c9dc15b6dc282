"""The option `keep_past`: a decoder as a source whose past keys and values lie in buffers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from tensmith.graph.simplify.inline import inline
from tensmith.options import Options
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError, hint_among
from tensmith_dialect.ir import Function, Module
from tensmith_dialect.signature import PAST_CAPACITY, PAST_LENGTH, Signature
from tensmith_dialect.support.arguments import check_type
from tensmith_dialect.types import TensorType

from .appends import past_of
from .past_buffers import marker_type, with_buffers, with_length
from .source import Facts, Source
from .specialize import import_variant


class KeepingPast(Source):
    def __init__(
        self, source: Source, wanted: bool | Mapping[str, str], options: Options, entry: str | None
    ) -> None:
        check_type("keep_past", wanted, bool | Mapping, "True, or a mapping of inputs to outputs")
        self._source, self._entry, self.seed = source, entry, source.seed
        self.encodings = source.encodings
        # Without pairs it is the source as it stands, which shows them.
        self._pairs: dict[str, tuple[str, int]] = {}
        super().__init__(source.name, source.weights, source.inputs)
        function = import_variant(self, options, entry=entry).module.entry
        self._pairs = _pairs(function, wanted if isinstance(wanted, Mapping) else None)
        _check_lengths(function, self._pairs, options, is_renamed=bool(source.inputs))
        inputs = {name: type for name, type in source.inputs.items() if name not in self._pairs}
        for name, (_, axis) in self._pairs.items() if source.inputs else ():
            type = source.inputs[name]
            assert isinstance(type, TensorType)
            inputs[name] = with_length(type, axis, sizes.symbol(PAST_CAPACITY))
        inputs |= {PAST_LENGTH: marker_type(sizes.symbol(PAST_LENGTH))} if inputs else {}
        self.inputs = inputs

    def module(self, facts: Facts) -> Module:
        """The source sees each past with the one length, whatever it called that."""
        types = {name: facts.inputs[name] for name in self._source.inputs if name in facts.inputs}
        for name, (_, axis) in self._pairs.items() if types else ():
            types[name] = with_length(types[name], axis, facts.inputs[PAST_LENGTH].shape[0])
        kept = frozenset(self._pairs or types)
        module = self._source.module(replace(facts, inputs=types, kept=kept))
        if self._entry is not None:
            module = module.with_entry(self._entry.removeprefix("@"))
        module = inline.run(module, Options()) if len(module.functions) > 1 else module
        if not self._pairs:
            return module
        return module.with_functions(with_buffers(module.entry, self._pairs))


def _pairs(function: Function, named: Mapping[str, str] | None) -> dict[str, tuple[str, int]]:
    """Each past's present, and the axis along which it grows."""
    inputs = {x: port.name for port, x in zip(function.inputs, function.arguments, strict=True)}
    results = {port.name: x for port, x in zip(function.outputs, function.results, strict=True)}
    found = {
        (inputs[past.value], name): past.axis
        for name, value in results.items()
        if (past := past_of(value)) and past.value in inputs
    }
    for pair in (named or {}).items():
        sides = zip(("input", "output"), pair, ([*inputs.values()], [*results]), strict=True)
        for side, name, known in sides:
            if name not in known:
                hint = hint_among(str(name), known)
                raise CompileError(f"keep_past: there is no {side} '{name}'{hint}")
        if pair not in found:
            raise CompileError(f"keep_past: '{pair[1]}' is not '{pair[0]}' with rows appended")
    pairs = {
        past: (present, axis)
        for (past, present), axis in found.items()
        if named is None or named.get(past) == present
    }
    if not pairs:
        cause = "no output is an input with rows appended" if named is None else "it names no pair"
        raise CompileError(f"keep_past: {cause}")
    return pairs


def _check_lengths(
    function: Function, pairs: Mapping[str, tuple[str, int]], options: Options, is_renamed: bool
) -> None:
    signature = Signature.of(function)
    names = {*signature.derivations, *(x.name for x in (*signature.inputs, *signature.outputs))}
    for name in sorted(names & {PAST_LENGTH, PAST_CAPACITY}):
        raise CompileError(f"keep_past needs the name '{name}', which the program has taken")
    if signature.donors:
        raise CompileError("keep_past: the program donates arguments already")
    lengths = {x.name: x.type.shape[pairs[x.name][1]] for x in signature.inputs if x.name in pairs}
    first = next(iter(lengths))
    for name, length in lengths.items():
        if name in options.constants:
            raise CompileError(f"keep_past: '{name}' is among the constants")
        if sizes.as_atom(length) in (None, *options.dims):
            raise CompileError(f"keep_past: '{name}' cannot grow, since its length is {length}")
        if not is_renamed and length != lengths[first]:
            raise CompileError(f"keep_past: '{first}' and '{name}' need one name for their length")
