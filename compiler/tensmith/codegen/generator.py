"""Takes fused modules to their launches and their code.

Where each kernel is an object file, the passes `schedule` and `lower` never see a whole module.
Each kernel is looked up in the cache first, and only a new one gets its loops. The module gets a
declaration in their place. The code is what those passes give, apart from the sizes that
`open_sizes` leaves to the launches.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from tensmith.backends.artifacts.symbols import symbols_of
from tensmith.backends.declaration import Declaration
from tensmith.backends.llvm.backlog import Backlog
from tensmith.backends.registry import backend_for
from tensmith.cache.kernels import CompiledKernel, KernelStore, key_of
from tensmith.lower.lowering import with_launches
from tensmith.lower.open_sizes import with_open_sizes
from tensmith.lower.request import Request
from tensmith.lower.schedules import has_choices, schedule
from tensmith.memory.slots import plan_memory
from tensmith.options import Options
from tensmith.passes import manager
from tensmith.passes.manager import Step, run_pipeline
from tensmith.pipeline import LOWERING
from tensmith.targets import Target
from tensmith_dialect.ir import Function, Module
from tensmith_runtime import Timing

from .job import printed
from .workers import Job, Workers

# A guess at a model's distinct kernels, before it is fused.
_OPS_PER_KERNEL = 8


@dataclass(frozen=True)
class _Started:
    """A `CompiledKernel` whose code may still be under way."""

    declaration: Declaration
    names: tuple[str, ...]
    code: Callable[[], bytes]

    @staticmethod
    def of(kernel: CompiledKernel) -> _Started:
        return _Started(kernel.declaration, kernel.names, lambda: kernel.code)


class Generator:
    """One compilation's kernels. Its threads and processes end with it."""

    def __init__(self, threads: int, timing: Timing) -> None:
        self._timing, self._store = timing, KernelStore()
        self._backlog, self._workers = Backlog(threads, timing), Workers(threads)
        self._started: dict[str, _Started] = {}
        self._new: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self._backlog, contextlib.closing(self._workers):
            pass

    def expect(self, module: Module, target: Target) -> None:
        """Workers take a while to start, so a large program gets them before it has kernels."""
        if backend_for(target).has_objects:
            self._workers.start_for(len(module.entry.ops) // _OPS_PER_KERNEL)

    def start(
        self, fused: Module, options: Options, runs_once: bool = False
    ) -> tuple[Module, Callable[[], dict[str, Any]]]:
        """The lowered module, and what waits for the `Executable`'s fields that hold its code."""
        target, timing, backend = options.target, self._timing, backend_for(options.target)
        if not backend.has_objects:
            lowered = run_pipeline(fused, LOWERING, options, timing)
            return lowered, backend.generate(lowered, target, self._backlog)
        keys: dict[str, str] = {}

        def declare(requests: Mapping[str, Request]) -> dict[str, Function]:
            with timing.stage("cache"):
                found = {x: key_of(x.structure(), target) for x in set(requests.values())}
                keys.update({name: found[x] for name, x in requests.items()})
            self._start_kernels({keys[name]: (name, requests[name]) for name in keys}, target)
            timing.kernels_reused += len(keys) - len(set(keys.values()))
            return {name: self._declared(name, requests[name], keys[name]) for name in keys}

        if has_choices(fused, options):
            fused = run_pipeline(fused, [Step(schedule)], options, timing)
        with timing.stage("lower"):
            shared = partial(with_open_sizes, target=target, runs_once=runs_once)
            # A user's own kernels have been through `verify-legality`.
            launched = with_launches(fused, target, declare, shared, manager.VERIFY_EVERY_STEP)
        lowered = run_pipeline(launched, [Step(plan_memory)], options, timing)
        written = backend.generate(lowered, target, self._backlog)  # the loop functions of its text

        def fields() -> dict[str, Any]:
            own = written()["objects"]
            objects = {
                symbol: self._started[keys[name]].code() if name in keys else own[symbol]
                for name, symbol in symbols_of(lowered).items()
            }
            return {"objects": objects}

        return lowered, fields

    def finish(self) -> None:
        """Waits for the new kernels, and keeps them."""
        new = {key: self._started[key] for key in self._new}
        kernels = {key: CompiledKernel(x.declaration, x.names, x.code()) for key, x in new.items()}
        with self._timing.stage("cache"):
            self._store.store(kernels)

    def _declared(self, name: str, request: Request, key: str) -> Function:
        kernel = self._started[key]
        names = dict(zip(kernel.names, request.names, strict=True))
        return kernel.declaration.renamed(names).function(name)

    def _start_kernels(self, wanted: Mapping[str, tuple[str, Request]], target: Target) -> None:
        timing, started = self._timing, self._started
        with timing.stage("cache"):
            for key in wanted.keys() - started.keys():
                if kernel := self._store.load(key):
                    started[key] = _Started.of(kernel)
        missing = [key for key in wanted if key not in started]
        timing.kernels_reused += len(wanted) - len(missing)
        self._new += missing
        # This thread takes kernels from one end, and workers from the other.
        queue = deque((key, wanted[key][1], target) for key in missing)
        with self._workers.taking(queue) as done:
            while job := _first_of(queue):
                started[job[0]] = self._start_here(*wanted[job[0]], target)
        timing.kernels_compiled += len(done)
        started |= {key: _Started.of(kernel) for key, kernel in done.items()}
        for key in missing:
            if key not in started:  # its worker has died, or has met an error that it cannot place
                started[key] = self._start_here(*wanted[key], target)

    def _start_here(self, name: str, request: Request, target: Target) -> _Started:
        declaration, text = printed(name, request, target, self._timing)
        return _Started(declaration, request.names, self._backlog.add(lambda: text, target))


def _first_of(queue: deque[Job]) -> Job | None:
    try:
        return queue.popleft()
    except IndexError:
        return None
