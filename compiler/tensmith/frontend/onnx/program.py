"""A program that compiles a variant of its model for a call that no earlier variant takes."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from onnx import ValueInfoProto

from tensmith.options import Options
from tensmith.weights.onnx.model import Model
from tensmith.weights.onnx.types import declared_type, element_coded, has_no_rank
from tensmith.weights.sharing import Held
from tensmith.weights.snapshot import snapshot
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError, InputError
from tensmith_dialect.signature import Signature, Tensor, as_array
from tensmith_dialect.support.lazy import cached_property
from tensmith_dialect.types import Array, TensorType
from tensmith_runtime import Executable, Program

from .specialize import NeedsArguments, Variant, import_variant, shape_of

# It takes the variants so far, with which the new one shares its constants.
Build: TypeAlias = Callable[[Variant, Options, Sequence[Program]], Program]
# Each variant has code of its own, and may have weights in a new layout. The oldest makes room.
_MAX_VARIANTS = 16


def compile_model(
    model: Model,
    options: Options,
    build_general: Callable[[], Program],
    build: Build,
    known: Mapping[str, object],
) -> Program:
    try:
        general = build_general()
    except NeedsArguments as need:
        options = _detach(model, options, Held(()))
        return SpecializingProgram(model, options, build, need.message, known)
    is_fixed = all(input.type.is_static for input in general.inputs)
    has_defaults = not model.initializers.isdisjoint(model.inputs)
    if is_fixed and not has_defaults:
        return general
    if not has_defaults and _takes_any_sizes(general, model, options):
        model.weights.keep(Held(()), ())
        return SpecializingProgram(model, replace(options, constants={}), None, general, known)
    with general.timing.stage("weights"):
        options = _detach(model, options, Held(general.executable.constants))
    return SpecializingProgram(model, options, build, general, known)


def _detach(model: Model, options: Options, held: Held) -> Options:
    """Cuts the ties to the caller's arrays and files, and keeps what a variant may read of them."""
    used = (name for name in options.constants if name in model.weights or name in model.inputs)
    constants = snapshot({name: options.constants[name] for name in used}, held)
    model.weights.keep(held, model.weights.keys() - constants.keys())
    return replace(options, constants=constants)


def _takes_any_sizes(general: Program, model: Model, options: Options) -> bool:
    """Whether it refuses only calls that contradict the model's own types, as any variant would.

    That is so without guards, if every axis that the model leaves open has a size of its own.
    """
    if general.executable.signature.guards or any(map(has_no_rank, model.inputs.values())):
        return False
    names: dict[str, str] = {}
    stated = {name: declared_type(info, names) for name, info in model.inputs.items()}
    open_axes = [
        sizes.as_atom(size)
        for input in general.inputs
        for size, declared in zip(input.type.shape, stated[input.name].shape, strict=True)
        if not isinstance(declared, int)
    ]
    is_bound = any(name in options.constants for name in model.inputs)
    return not is_bound and all(open_axes) and len(set(open_axes)) == len(open_axes)


@dataclass(frozen=True)
class _Shaped:
    """All that a signature asks of an argument to bind its sizes."""

    shape: tuple[int, ...]
    dtype: object = None


def _takes(program: Program, values: Mapping[str, Array], arguments: Mapping[str, Any]) -> bool:
    """Whether the names, sizes and deciding values are those that a variant was compiled for."""
    if {input.name for input in program.inputs} != arguments.keys():
        return False
    shaped = [_Shaped(shape_of(arguments[input.name])) for input in program.inputs]
    if [len(each.shape) for each in shaped] != [input.type.rank for input in program.inputs]:
        return False
    try:
        program.executable.signature.bind(shaped)
    except InputError:
        return False
    return all(
        input.accept(arguments[input.name]).astype(input.dtype).tobytes() == value.tobytes()
        for input in program.inputs
        if (value := values.get(input.name)) is not None
    )


class SpecializingProgram(Program):
    """Calls go to the general variant, if the model has one, and to others where that refuses."""

    def __init__(
        self,
        model: Model,
        options: Options,
        build: Build | None,
        general: Program | str,
        known: Mapping[str, object],
    ) -> None:
        """`build` is None if no variant could take a call that the general one refuses."""
        self._model, self._options, self._build, self._known = model, options, build, known
        self._general = general if isinstance(general, Program) else None
        self._why_none = general
        self._variants: list[tuple[Program, Mapping[str, Array]]] = []
        # By process, since a forked child may inherit one that is held.
        self._compiling: dict[int, threading.Lock] = {}

    def __repr__(self) -> str:
        if self._general is not None:
            return repr(self._general)
        return f"<tensmith.Program for {self._model.name}, compiled at each new kind of call>"

    def __reduce__(self) -> tuple[object, ...]:
        """As in a saved file, only the general variant travels: the others need a compiler."""
        if self._general is None:
            raise CompileError(str(self._why_none))
        return self._general.__reduce__()

    def __getattr__(self, name: str) -> Any:
        """What a device's programs have besides, such as `threads` and `timing`."""
        if name.startswith("_") or not (self.variants or name in self._known):
            raise AttributeError(name)
        if not self.variants:
            return self._known[name]
        return getattr(self._general or self.variants[-1], name)

    @property
    def plan(self) -> Mapping[str, Any]:
        """The general variant's, or else the newest one's."""
        return (self.variants[-1] if self._variants and not self._general else self.executable).plan

    @property
    def executable(self) -> Executable:  # type: ignore[override]
        if self._general is None:
            raise CompileError(str(self._why_none))
        return self._general.executable

    @property
    def variants(self) -> tuple[Program, ...]:
        """What has been compiled so far, the general variant first."""
        special = (program for program, _ in self._variants)
        return (*([] if self._general is None else [self._general]), *special)

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        if self._general is not None:
            return self._general.inputs
        given = (self._model.initializers, self._options.constants)
        infos = (i for name, i in self._model.inputs.items() if not any(name in g for g in given))
        return self._declared(infos)

    @cached_property
    def outputs(self) -> tuple[Tensor, ...]:
        if self._general is not None:
            return self._general.outputs
        return self._declared(self._model.proto.graph.output)

    def _declared(self, infos: Iterable[ValueInfoProto]) -> tuple[Tensor, ...]:
        names: dict[str, str] = {}
        return tuple(
            Tensor(
                info.name,
                TensorType((), element_coded(info.type.tensor_type.elem_type))
                if has_no_rank(info)
                else declared_type(info, names).substitute(self._options.dims),
            )
            for info in infos
        )

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        refusal = None
        if self._general is not None:
            try:
                return self._general(*positional, **named)
            except InputError as error:
                refusal = error
        arguments = self._arranged(positional, named)
        return self._variant(arguments, refusal).run(arguments)

    def run(self, inputs: Mapping[str, Any], out: Any = None) -> Any:
        return self._by_variant(inputs, lambda program: program.run(inputs, out))

    def _measure(self, inputs: Mapping[str, Any]) -> Sequence[tuple[float, int]]:
        return list(self._by_variant(inputs, lambda program: program._measure(inputs)))

    def _by_variant(self, inputs: Mapping[str, Any], call: Callable[[Program], Any]) -> Any:
        if not isinstance(inputs, Mapping):
            raise InputError(f"expected a mapping of names to arrays, not {type(inputs).__name__}")
        refusal = None
        if self._general is not None:
            try:
                return call(self._general)
            except InputError as error:
                refusal = error
        return call(self._variant(self._arranged((), inputs), refusal))

    def _arranged(self, positional: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        """A call's arguments by name. Those that replace an initializer are optional."""
        model = self._model
        optional = model.initializers.intersection(model.inputs, named) - {*self._options.constants}
        needed = {name: value for name, value in named.items() if name not in optional}
        values = Signature(self.inputs).arrange(positional, needed)
        arguments = {input.name: value for input, value in zip(self.inputs, values, strict=True)}
        for input in self.inputs:
            value = arguments[input.name]
            if isinstance(value, np.ndarray) and not has_no_rank(model.inputs[input.name]):
                input.accept(value)
            elif not hasattr(value, "shape"):
                arguments[input.name] = as_array(value, f"argument '{input.name}'", input.type)
        return arguments | {name: named[name] for name in optional}

    def _variant(self, arguments: Mapping[str, Any], refusal: InputError | None) -> Program:
        if refusal and self._general and (not self._build or _takes(self._general, {}, arguments)):
            raise refusal  # its cause is not the sizes, or is one that the model states
        if program := self._cached(arguments):
            return program
        with self._compiling.setdefault(os.getpid(), threading.Lock()):
            if program := self._cached(arguments):
                return program
            assert self._build
            try:
                variant = import_variant(self._model, self._options, arguments)
                _check_declared(variant, arguments)
                program = self._build(variant, self._options, self.variants)
            except InputError as error:  # the arguments do not have the model's own types
                raise refusal or error from None
            except CompileError as error:
                if refusal is None:
                    raise InputError(error.message, error.location) from error
                cause = f"compiling a variant for this call failed: {error}"
                raise InputError(f"{refusal.message}\n{cause}", refusal.location) from error
            self._variants = [*self._variants[1 - _MAX_VARIANTS :], (program, variant.values)]
            return program

    def _cached(self, arguments: Mapping[str, Any]) -> Program | None:
        return next((p for p, values in self._variants if _takes(p, values, arguments)), None)


def _check_declared(variant: Variant, arguments: Mapping[str, Any]) -> None:
    """No variant mends a size that the model states as a number, so none is compiled for it."""
    for input in Signature.of(variant.function).inputs:
        if input.name in arguments:
            shape = shape_of(arguments[input.name])
            stated = zip(input.type.shape, shape, strict=False)
            if len(shape) != input.type.rank or any(type(n) is int and n != m for n, m in stated):
                raise input.mismatch(getattr(arguments[input.name], "dtype", input.dtype), shape)
