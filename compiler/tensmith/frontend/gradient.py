"""A source's gradient as a source, so that each of a model's variants is differentiated."""

from __future__ import annotations

from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from tensmith.graph.gradient.differentiate import grad
from tensmith.options import Options
from tensmith_dialect.errors import CompileError, counted
from tensmith_dialect.ir import Module
from tensmith_dialect.support.arguments import check_type

from .source import Facts, Source


@dataclass(frozen=True)
class Request:
    """What a call of `tensmith.grad` or `value_and_grad` asks for."""

    argnums: int | tuple[int, ...]
    names: tuple[str, ...] | None
    value: bool
    aux: bool

    @staticmethod
    def of(argnums: Any, wrt: Any, value: bool, aux: bool) -> Request:
        check_type("has_aux", aux, bool, "True or False")
        if argnums is not None and wrt is not None:
            raise CompileError("a gradient takes argnums or wrt, but not both")
        if wrt is not None:
            names = tuple(wrt) if isinstance(wrt, list | tuple) else (wrt,)
            for name in names:
                check_type("each of wrt", name, str, "a name")
            return Request(0, names, value, aux)
        is_many = isinstance(argnums, list | tuple | range)
        numbers = tuple(argnums) if is_many else (0 if argnums is None else argnums,)
        if not numbers or any(isinstance(n, bool) or not isinstance(n, Integral) for n in numbers):
            hint = ": names go in wrt" * any(isinstance(n, str) for n in numbers)
            raise CompileError(f"argnums must be one or more integers, not {argnums!r}{hint}")
        return Request(tuple(map(int, numbers)) if is_many else int(numbers[0]), None, value, aux)

    def positions_among(self, count: int) -> list[int]:
        numbers = self.argnums if isinstance(self.argnums, tuple) else (self.argnums,)
        if outside := [n for n in numbers if not -count <= n < count]:
            given = counted(count, "positional argument")
            raise CompileError(f"argnums has {outside[0]}, but the function gets {given}")
        if len({n % count for n in numbers}) < len(numbers):
            raise CompileError(f"argnums names an argument twice: {numbers}")
        return [n % count for n in numbers]


class Differentiated(Source):
    def __init__(self, source: Source, request: Request) -> None:
        super().__init__(source.name, source.weights, source.inputs)
        self.seed, self.encodings = source.seed, source.encodings
        self.identity = source.identity and (*source.identity, repr(request))
        self._source, self._request = source, request

    def module(self, facts: Facts) -> Module:
        request, source = self._request, self._source
        if (names := request.names) is None:
            inputs = [name for name in source.inputs if name not in source.defaults]
            inputs = inputs or [port.name for port in source.module(facts).entry.inputs]
            names = tuple(inputs[at] for at in request.positions_among(len(inputs)))
        module = source.module(replace(facts, variables=facts.variables | {*names}))
        return grad.run(module, Options(), wrt=names, value=request.value, aux=request.aux)
