"""Compiles a graph once, and packs its weights once for each set of their values."""

from __future__ import annotations

import copy
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from tensmith.driver import blueprint_for, results_of
from tensmith.frontend.source import Failure
from tensmith.frontend.specialize import MAX_ATTEMPTS, failure_in, import_variant
from tensmith.frontend.variants import MAX_VARIANTS, takes
from tensmith.options import Options
from tensmith.weights.blueprint import Blueprint
from tensmith.weights.named import Weights
from tensmith.weights.reads import Reads, Watched
from tensmith_dialect.errors import InputError
from tensmith_dialect.support.collector import rare_collections
from tensmith_dialect.types import Array
from tensmith_runtime import Program, Timing
from tensmith_runtime.devices import HOST
from tensmith_runtime.program import make_program

from .source import FxSource, weights_of
from .watch import Watch, adopt

# Weights that were packed this often in a row, each time for one call, become arguments.
_MOST_WASTED = 3


@dataclass(frozen=True)
class Settings:
    options: Options
    device: str
    threads: int | None
    report: Callable[[Program], object] | None  # is given each program that is made


@dataclass(frozen=True, eq=False)
class _Code:
    """One variant of the graph, without its weights."""

    blueprint: Blueprint
    values: Mapping[str, Array]  # of the inputs that it was specialized on
    reads: Mapping[str, object]  # of the weights whose values it depends on
    timing: Timing


@dataclass(eq=False)
class _Pack:
    watch: Watch
    programs: dict[_Code, Program] = field(default_factory=dict)
    calls: int = 0
    # Only while these references live do they report a storage's end.
    storages: list[weakref.ref[Any]] = field(default_factory=list)


class Restless(Exception):
    """These weights are better passed as arguments."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = names


def _answers(names: Sequence[str], weights: Weights) -> dict[str, object]:
    return dict(zip(names, Reads((), tuple(names)).answers(weights), strict=True))


class Packs:
    """Instances of one class share a graph. Each has its pack, for as long as its weights live."""

    def __init__(self, source: FxSource, settings: Settings) -> None:
        self.source, self._settings, self._names = source, settings, [*source.stored.values()]
        self._codes: list[_Code] = []
        self._packs: dict[tuple[int, ...], _Pack] = {}
        self._wasted: list[_Pack] = []
        self._lock = threading.RLock()

    def run(self, weights: Sequence[torch.Tensor], arrays: Sequence[Array]) -> list[Array]:
        """With the first variant that takes the arguments, which it compiles if it has to."""
        pack = self._packs.get(_addresses(weights))
        if pack is None or not pack.watch.holds(weights):
            pack = self._new_pack(weights)
        pack.calls += 1
        failures, tried = list[Failure](), list[_Code]()
        while True:
            code = next((x for x in self._codes if x not in tried), None)
            is_new, code = code is None, code or self._compiled(weights, arrays, failures)
            tried.append(code)
            program = pack.programs.get(code) or self._program(pack, code, weights)
            if code.values and not takes(program, code.values, self._named(arrays)):
                continue
            try:
                return _call(program, arrays)
            except InputError as error:
                is_late = takes(program, {}, self._named(arrays))
                failure = failure_in(error) if is_late else None  # it raises what nothing avoids
                if is_new and (failure in (None, *failures) or len(failures) > MAX_ATTEMPTS):
                    raise
                failures += filter(None, [failure])

    def _named(self, arrays: Sequence[Array]) -> dict[str, Array]:
        return dict(zip(self.source.inputs, arrays, strict=True))

    def _weights(self, tensors: Sequence[torch.Tensor]) -> Weights:
        return weights_of(dict(zip(self._names, tensors, strict=True)))

    def _new_pack(self, weights: Sequence[torch.Tensor]) -> _Pack:
        with self._lock:
            adopt(weights)
            self._drop(key := _addresses(weights))
            pack = _Pack(Watch(weights))
            stamps = dict(zip(self._names, pack.watch.stamps, strict=True))
            restless = [name for name, stamp in stamps.items() if stamp is None]
            if len(self._wasted) >= _MOST_WASTED:
                before = self._wasted[-1].watch.stamps
                restless += [x for x, old in zip(stamps, before, strict=True) if stamps[x] != old]
            if restless:
                raise Restless(restless)
            # The packs must not keep themselves alive through their callbacks.
            drop = weakref.WeakMethod(self._drop)
            pack.storages = [
                weakref.ref(x.untyped_storage(), lambda _: (method := drop()) and method(key))
                for x in weights
            ]
            self._packs[key] = pack
            return pack

    def _drop(self, key: tuple[int, ...]) -> None:
        if pack := self._packs.pop(key, None):
            self._wasted = [*self._wasted, _Pack(pack.watch)] if pack.calls < 2 else []

    def _compiled(
        self, weights: Sequence[torch.Tensor], arrays: Sequence[Array], failures: Sequence[Failure]
    ) -> _Code:
        with self._lock, rare_collections():
            constants, timing = self._weights(weights), Timing()
            options = replace(self._settings.options, constants=constants)
            with timing.stage("parse"):
                variant = import_variant(self.source, options, self._named(arrays), None, failures)
            watched = Watched(constants)
            blueprint = blueprint_for(variant.module, replace(options, constants=watched), timing)
            read = [*variant.reads.values, *watched.reads.values]
            code = _Code(blueprint, variant.values, _answers(read, constants), timing)
            self._codes = [*self._codes[1 - MAX_VARIANTS :], code]
            return code

    def _program(self, pack: _Pack, code: _Code, weights: Sequence[torch.Tensor]) -> Program:
        with self._lock:
            constants, timing = self._weights(weights), copy.deepcopy(code.timing)
            now = _answers([*code.reads], constants)
            if changed := [name for name in now if now[name] != code.reads[name]]:
                raise Restless(changed)
            kept = {old: x for old, x in pack.programs.items() if old in self._codes}
            held = [array for x in kept.values() for array in x.executable.constants]
            executable = code.blueprint.filled(constants, timing, held)
            where = self._settings.device, self._settings.threads, timing, [*kept.values()]
            pack.programs = {**kept, code: (program := make_program(executable, *where))}
            if self._settings.report:
                self._settings.report(program)
            return program


def _call(program: Program, arrays: Sequence[Array]) -> list[Array]:
    """A changed argument is copied where the program cannot write it in place."""
    signature, given = program.executable.signature, [*arrays]
    if len(given) < len(signature.inputs):  # a seed, so that `torch.manual_seed` decides
        given.append(np.array(torch.randint(2**63 - 1, (), device=HOST).item(), np.uint64))
    try:
        return results_of(program, given)
    except InputError:
        unfit = [at for at in signature.donors.values() if not _is_writable(at, arrays)]
        if not unfit:
            raise
    return results_of(program, [x.copy() if at in unfit else x for at, x in enumerate(given)])


def _is_writable(at: int, arrays: Sequence[Array]) -> bool:
    if not isinstance(arrays[at], np.ndarray):
        return True  # one on a GPU has been made dense
    others = (x for x in (*arrays[:at], *arrays[at + 1 :]) if isinstance(x, np.ndarray))
    return arrays[at].flags.carray and not any(np.may_share_memory(arrays[at], x) for x in others)


def _addresses(tensors: Sequence[torch.Tensor]) -> tuple[int, ...]:
    return tuple(map(torch.Tensor.const_data_ptr, tensors))
