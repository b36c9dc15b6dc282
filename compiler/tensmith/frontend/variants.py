"""Compiles a source, and later a variant of it for each call that no earlier variant takes."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from tensmith.cache.keys import module_digest
from tensmith.cache.programs import recall, remembered
from tensmith.cache.slots import import_slot
from tensmith.options import Options
from tensmith.passes.progress import progress
from tensmith.weights.blueprint import Blueprint
from tensmith.weights.named import merged
from tensmith.weights.reserve import Reserve
from tensmith.weights.unpacking import Layout
from tensmith_dialect import sizes
from tensmith_dialect.conditions import Condition
from tensmith_dialect.errors import CompileError, InputError, SizeConflict, counted
from tensmith_dialect.ir import Module
from tensmith_dialect.signature import Signature, Tensor, as_array
from tensmith_dialect.support.ieee import ieee_arithmetic
from tensmith_dialect.support.lazy import cached_property
from tensmith_dialect.types import Array, DType, TensorType
from tensmith_runtime import Executable, Program, Timing
from tensmith_runtime.devices import HOST
from tensmith_runtime.program import make_program
from tensmith_runtime.threads import thread_count

from .source import Declared, Failure, NeedsArguments, Source, is_assumed
from .specialize import MAX_ATTEMPTS, Variant, failure_in, import_variant, shape_of

# Each variant has code of its own, and may have weights in a new layout. The oldest makes room.
MAX_VARIANTS = 16
_MAX_LISTED = 5


@dataclass(frozen=True)
class Compilation:
    """What all the variants of one program have in common."""

    source: Source
    options: Options
    entry: str | None
    device: str
    threads: int | None
    timing: Timing

    def program(self) -> Program:
        source = self.source
        try:
            blueprint, executable = self._filled()
        except NeedsArguments as need:
            return SpecializingProgram(self._detached(), need.message)
        except SizeConflict as conflict:  # of sizes that a variant may have apart, or as 1
            if self.options.dims or all(x.type.is_static for x in self.inputs()):
                raise
            return SpecializingProgram(self._detached(), conflict.message)
        general = make_program(executable, self.device, self.threads, self.timing)
        # The source's types count, since a broadcast may have pinned a size that can also be 1.
        is_settled = not source.inputs or not (source.defaults or _assumed_late(executable))
        if is_settled and all(x.type.is_static for x in self.inputs()):
            return general
        if is_settled and self._takes_any_sizes(general):
            source.weights.keep(())
            bare = replace(self, options=replace(self.options, constants={}))
            return SpecializingProgram(bare, general, is_complete=True)
        held = [(x, y) for x, y in zip(blueprint.layouts, executable.constants, strict=True) if x]
        with self.timing.stage("weights"):
            return SpecializingProgram(self._detached(held), general)

    def inputs(self) -> tuple[Tensor, ...]:
        """Those that a call has to give, as the source states them."""
        given = {*self.source.defaults, *self.options.constants}
        return self.declared({n: x for n, x in self.source.inputs.items() if n not in given})

    def declared(self, stated: Declared) -> tuple[Tensor, ...]:
        types = (TensorType((), x) if isinstance(x, DType) else x for x in stated.values())
        return tuple(
            Tensor(
                name, type.substitute(self.options.dims), encoding=self.source.encodings.get(name)
            )
            for name, type in zip(stated, types, strict=True)
        )

    def _filled(self) -> tuple[Blueprint, Executable]:
        weights = self.source.weights
        has_idle_core = thread_count(self.threads if self.device == HOST else None) > 1
        with Reserve(weights.mapped_sizes if has_idle_core else ()) as reserve:
            blueprint, constants = self._general(), merged([weights, self.options.constants])
            return blueprint, blueprint.filled(constants, self.timing, (), reserve.allocate)

    def _general(self) -> Blueprint:
        source, options, slot = self.source, self.options, None
        if source.identity and not options.constants and self.entry is None:  # they may decide
            slot = import_slot(
                source.weights, source.identity, dict(options.dims), options.fallback
            )
        weighted = replace(options, constants=source.weights)
        if slot and (digest := slot.load()) and (found := recall(digest, weighted, self.timing)):
            return found
        variant = import_variant(source, options, entry=self.entry)
        if slot is None:
            return self._blueprint(variant, variant.module)
        with self.timing.stage("cache"), ieee_arithmetic():
            reads = variant.reads.without(source.identified)
            slot.store(digest := module_digest(variant.module), reads)
        return self._blueprint(variant, digest)

    def _blueprint(self, variant: Variant, key: Module | str) -> Blueprint:
        """`key` is the variant's module, or its digest if that is at hand."""

        def compile(options: Options) -> Blueprint:
            from tensmith.driver import new_blueprint  # late: a warm cache needs no pass

            return new_blueprint(variant.module, options, self.timing)

        return remembered(key, variant.options, self.timing, compile)

    def _detached(self, held: Sequence[tuple[Layout, Array]] = ()) -> Compilation:
        """Cuts the ties to the caller's arrays and files, and keeps what a variant may read."""
        weights, constants = self.source.weights, merged([self.options.constants])
        constants.keep({*weights, *self.source.inputs, self.source.seed or ""}, held)
        weights.keep(weights.keys() - constants.keys(), held)
        return replace(self, options=replace(self.options, constants=constants))

    def _takes_any_sizes(self, general: Program) -> bool:
        """Whether it refuses only calls that contradict the source's types, as any variant would.

        That is so without guards, if every axis that the source leaves open has a size of its own.
        """
        stated = {name: x for name, x in self.source.inputs.items() if isinstance(x, TensorType)}
        is_bound = any(name in self.options.constants for name in self.source.inputs)
        if general.executable.signature.guards or is_bound:
            return False
        open_axes = [
            sizes.as_atom(size)
            for input in general.inputs
            for size, declared in zip(input.type.shape, stated[input.name].shape, strict=True)
            if not isinstance(declared, int)
        ]
        return all(open_axes) and len(set(open_axes)) == len(open_axes)


def _assumed_late(executable: Executable) -> list[Condition]:
    return [guard.condition for guard in executable.checks if is_assumed(guard.condition.reason)]


def limits_of(executable: Executable) -> list[str]:
    """What a model's variant requires of a call, though the model may not. Guards that only an
    empty tensor breaks are left out."""
    signature = executable.signature
    early = (guard.condition for guard in signature.guards if is_assumed(guard.condition.reason))
    limits = [f"{pin.name} == {pin.to}" for pin in signature.pins if is_assumed(pin.reason)]
    for condition in (*early, *_assumed_late(executable)):
        names = sizes.names_of((condition.left, condition.right)) & signature.derivations.keys()
        filled = {name: sizes.symbol(name) + 1 for name in names}
        left, right = (sizes.substitute(side, filled) for side in (condition.left, condition.right))
        if replace(condition, left=left, right=right).decide() is not True:
            limits.append(str(condition))
    return [*dict.fromkeys(limits)]


def saving_warning(executable: Executable) -> str | None:
    if not (limits := limits_of(executable)):
        return None
    more = f", and {len(limits) - _MAX_LISTED} more" * (len(limits) > _MAX_LISTED)
    return (
        f"the saved program takes only calls with {', '.join(limits[:_MAX_LISTED])}{more}. "
        "For any other, only a program that is compiled from the model can compile a variant"
    )


def takes(program: Program, values: Mapping[str, Array], arguments: Mapping[str, Any]) -> bool:
    """Whether the names, sizes and deciding values are those that a variant was compiled for."""
    if {input.name for input in program.inputs} != arguments.keys():
        return False
    shapes = [shape_of(arguments[input.name]) for input in program.inputs]
    if [*map(len, shapes)] != [input.type.rank for input in program.inputs]:
        return False
    try:
        program.executable.signature.bind([SimpleNamespace(shape=x, dtype=None) for x in shapes])
    except InputError:
        return False
    return all(
        input.accept(arguments[input.name]).astype(input.dtype).tobytes() == value.tobytes()
        for input in program.inputs
        if (value := values.get(input.name)) is not None
    )


@dataclass(frozen=True, eq=False)
class _Compiled:
    program: Program
    values: Mapping[str, Array]  # of the inputs that it was specialized on
    digest: str  # of its module


class SpecializingProgram(Program):
    """Calls go to the general variant, if there is one, and to others where that refuses."""

    def __init__(
        self, compilation: Compilation, general: Program | str, is_complete: bool = False
    ) -> None:
        """`is_complete` if no variant could take a call that the general one refuses."""
        self._compilation, self._is_complete = compilation, is_complete
        self._source, self._options = compilation.source, compilation.options
        self.timing = compilation.timing
        self._loaded_with = compilation.device, compilation.threads
        self._general = general if isinstance(general, Program) else None
        self._why_none = general
        self._variants: list[_Compiled] = []
        # By process, since a forked child may inherit one that is held.
        self._compiling: dict[int, threading.Lock] = {}

    def __repr__(self) -> str:
        if self._general is not None:
            return repr(self._general)
        return f"<tensmith.Program for {self._source.name}, compiled at each new kind of call>"

    def __getattr__(self, name: str) -> Any:
        """What a device's programs have besides, such as `threads`."""
        if not name.startswith("_") and self.variants:
            return getattr(self._general or self.variants[-1], name)
        if name != "threads" or self._compilation.device != HOST:
            raise AttributeError(name)
        return thread_count(self._compilation.threads)

    @property
    def plan(self) -> Mapping[str, Any]:
        """The general variant's, or else the newest one's."""
        return (self.variants[-1] if self._variants and not self._general else self.executable).plan

    @property
    def executable(self) -> Executable:  # type: ignore[override]
        """Only the general variant is saved or pickled: the others need a compiler."""
        if self._general is None:
            raise CompileError(str(self._why_none))
        return self._general.executable

    @property
    def variants(self) -> tuple[Program, ...]:
        """What has been compiled so far, the general variant first."""
        special = (variant.program for variant in self._variants)
        return (*([] if self._general is None else [self._general]), *special)

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        return self._general.inputs if self._general else self._compilation.inputs()

    @cached_property
    def outputs(self) -> tuple[Tensor, ...]:
        if self._general is not None:
            return self._general.outputs
        return self._compilation.declared(self._source.outputs())

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        refusal = None
        if self._general is not None:
            try:
                return self._general(*positional, **named)
            except InputError as error:
                refusal = error
        arguments = self._arranged(positional, named)
        seed = {name: value for name, value in named.items() if name == self._source.seed}
        return self._by_others(arguments, refusal, lambda program: program.run(arguments | seed))

    def save(self, path: str | os.PathLike[str]) -> None:
        super().save(path)
        self._warn_of_limits()

    def __reduce__(self) -> tuple[object, ...]:
        self._warn_of_limits()
        return super().__reduce__()

    def _warn_of_limits(self) -> None:
        if warning := saving_warning(self.executable):
            warnings.warn(warning, stacklevel=3)
        elif self._variants:
            others = counted(len(self._variants), "variant")
            lost = f"the saved program refuses the calls for which this one has compiled {others}"
            warnings.warn(lost, stacklevel=3)

    def run(self, inputs: Mapping[str, Any], out: Any = None) -> Any:
        return self._by_variant(inputs, lambda program: program.run(inputs, out))

    def _on_device(self, array: Array) -> Any:
        return self.variants[0]._on_device(array)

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
        return self._by_others(self._arranged((), inputs), refusal, call)

    def _arranged(self, positional: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        """A call's arguments by name. Those that replace a default are optional. The seed is left
        out, since it chooses no variant."""
        named = {name: value for name, value in named.items() if name != self._source.seed}
        optional = self._source.defaults.intersection(named) - {*self._options.constants}
        needed = {name: value for name, value in named.items() if name not in optional}
        values = Signature(self.inputs).arrange(positional, needed)
        arguments = {input.name: value for input, value in zip(self.inputs, values, strict=True)}
        for input in self.inputs:
            value, stated = arguments[input.name], self._source.inputs[input.name]
            if isinstance(value, np.ndarray) and isinstance(stated, TensorType):
                input.accept(value)
            elif not hasattr(value, "shape"):
                arguments[input.name] = as_array(value, f"argument '{input.name}'", input.type)
        return arguments | {name: named[name] for name in optional}

    def _by_others(
        self,
        arguments: Mapping[str, Any],
        refusal: InputError | None,
        call: Callable[[Program], Any],
    ) -> Any:
        """After the general variant has refused the call, or without one. A variant that takes the
        arguments may still fail a guard as it runs, which tells the next import more."""
        failures, tried = list[Failure](), list[_Compiled]()
        if refusal and self._general and (self._is_complete or takes(self._general, {}, arguments)):
            failures.append(failure_in(refusal))  # it raises unless a variant may help
        for _ in range(MAX_VARIANTS + MAX_ATTEMPTS):
            if (variant := self._variant(arguments, refusal, failures, tried)) in tried:
                break
            try:
                return call(variant.program)
            except InputError as error:
                failures.append(failure_in(refusal := error))
                tried.append(variant)
        assert refusal is not None
        raise refusal

    def _variant(
        self,
        arguments: Mapping[str, Any],
        refusal: InputError | None,
        failures: Sequence[Failure],
        tried: Sequence[_Compiled],
    ) -> _Compiled:
        compilation = self._compilation
        if found := self._cached(arguments, tried):
            return found
        from tensmith.driver import compile_program  # late: a warm cache needs no pass

        with self._compiling.setdefault(os.getpid(), threading.Lock()), progress(self.timing):
            if found := self._cached(arguments, tried):
                return found
            try:
                what = self._source, self._options, arguments, compilation.entry, tuple(failures)
                _check_declared(variant := import_variant(*what), arguments)
                digest = module_digest(variant.module)
                if same := [x for x in tried if x.digest == digest]:
                    return same[0]
                where = compilation.device, compilation.threads, self.timing, self.variants
                program = compile_program(variant.module, variant.options, *where)
            except InputError as error:  # the arguments do not have the source's own types
                raise refusal or error from None
            except CompileError as error:
                if refusal is None:
                    raise InputError(error.message, error.location, error.notes) from error
                cause = CompileError(error.message, error.location)  # its notes come last
                message = f"{refusal.message}\ncompiling a variant for this call failed: {cause}"
                raise InputError(message, refusal.location, refusal.notes + error.notes) from error
            compiled = _Compiled(program, variant.values, digest)
            self._variants = [*self._variants[1 - MAX_VARIANTS :], compiled]
            return compiled

    def _cached(self, arguments: Mapping[str, Any], tried: Sequence[_Compiled]) -> _Compiled | None:
        untried = (x for x in self._variants if x not in tried)
        return next((x for x in untried if takes(x.program, x.values, arguments)), None)


def _check_declared(variant: Variant, arguments: Mapping[str, Any]) -> None:
    """No variant mends a size that the source states as a number, so none is compiled for it."""
    for input in Signature.of(variant.module.entry).inputs:
        if input.name in arguments:
            shape = shape_of(arguments[input.name])
            stated = zip(input.type.shape, shape, strict=False)
            if len(shape) != input.type.rank or any(type(n) is int and n != m for n, m in stated):
                raise input.mismatch(getattr(arguments[input.name], "dtype", input.dtype), shape)
