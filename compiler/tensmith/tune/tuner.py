"""Times candidate schedules where they will run: inside the whole program.

A kernel timed alone would find its weights in the cache, and would need made-up operands. So the
graph is fused once, and each round builds it with a new candidate for every kernel at the same
time. That program and the best so far take turns, which cancels the machine's drift.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tensmith.analysis.fingerprints import fingerprint
from tensmith.analysis.kernel import Kernel
from tensmith.audit.verdicts import difference
from tensmith.driver import compile_lowered, compile_module, results_of
from tensmith.lower.schedules import Settings, schedule, stated_schedules
from tensmith.options import Options
from tensmith.passes.discardable import is_launch, nodes_of
from tensmith.passes.manager import Step, run_pipeline
from tensmith.pipeline import PIPELINE
from tensmith_dialect.builder import Builder, rewrite
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Module, Op, Value, default_outputs
from tensmith_dialect.types import Array
from tensmith_runtime import Program
from tensmith_runtime.arrays import aligned_copy
from tensmith_runtime.gpu.driver import DeclinedCode
from tensmith_runtime.program import make_program

from .peaks import Peaks
from .search import DECLINED, ILLEGAL, Search
from .spaces import space_of

_SCHEDULING = PIPELINE.index(Step(schedule))
# Kernels with less of the call's time than this cannot repay their share of the budget.
_LEAST_SHARE = 0.005
# A candidate has to win by this much, in a short race and then in a long one.
_MARGIN = 0.985
_SHORT, _LONG = 3, 21  # turns, at the least

Schedules: TypeAlias = Mapping[str, Settings]  # by fingerprint
# A program's launches' times in one call.
Clock: TypeAlias = Callable[[Program, Mapping[str, Array]], Sequence[float]]


@dataclass(frozen=True)
class Subject:
    """A kernel that is being tuned, with all of its launches."""

    family: str
    nodes: tuple[int, ...]
    default_seconds: float
    search: Search


class Tuner:
    def __init__(
        self,
        module: Module,
        options: Options,
        make_inputs: Callable[[Program], Mapping[str, Array]],
        *,
        device: str,
        threads: int | None = None,
        peaks: Peaks | None = None,
        clock: Clock = lambda program, inputs: program.time_launches(inputs),
        patience: float = 0.03,  # the least seconds of a short race
    ) -> None:
        self.options, self.place = replace(options, tuned={}), (device, threads)
        self.clock, self.patience = clock, patience
        fused = run_pipeline(module, PIPELINE[:_SCHEDULING], self.options)
        stated = stated_schedules(fused.entry, options.target)
        launches = [x for x in fused.entry.ops if x.name == "kernel.compute" or is_launch(x)]
        self.positions: dict[str, list[int]] = {}
        for at, op in enumerate(launches):
            if op.name == "kernel.compute" and op not in stated and op["schedule"] is None:
                self.positions.setdefault(fingerprint(op, options.target), []).append(at)
        first = {key: launches[positions[0]] for key, positions in self.positions.items()}
        self.module = _showing(fused, list(first.values()))
        self.original = compile_module(module, self.options)
        self.default = self.incumbent = self._build({})
        self.arguments = list(make_inputs(self.default).values())
        names = (input.name for input in self.default.executable.signature.inputs)
        self.inputs = dict(zip(names, self._copies(), strict=True))
        self.expected = self._results(self.default)
        bound = self.default.executable.signature.bind(self.arguments)
        samples = [self.clock(self.default, self.inputs) for _ in range(_LONG)]
        times = [statistics.median(each) for each in zip(*samples, strict=True)]
        self.call_seconds = sum(times)
        self.subjects: dict[str, Subject] = {}
        for key, op in first.items():
            own = [times[at] for at in self.positions[key]]
            if sum(own) > _LEAST_SHARE * self.call_seconds:
                kernel = Kernel.of(op)
                search = Search(
                    space_of(kernel, options.target, bound, peaks), statistics.mean(own)
                )
                self.subjects[key] = Subject(kernel.family, nodes_of(op), sum(own), search)
        self.faults: list[str] = []  # candidates that changed a bit: each is a fault of a recipe

    @property
    def best(self) -> Schedules:
        searches = ((key, subject.search) for key, subject in self.subjects.items())
        return {key: search.best for key, search in searches if search.best != search.space.default}

    def rounds(self) -> Iterator[None]:
        """Tries one more candidate for each kernel at every step, until none is left."""
        while True:
            proposed = {key: subject.search.propose() for key, subject in self.subjects.items()}
            if not (candidates := {key: x for key, x in proposed.items() if x is not None}):
                return
            self._try(candidates)
            yield

    def confirmed(self) -> dict[str, float]:
        """The kernels whose best schedule beats the default once more, and their ratios of times.

        The winner of many noisy races was probably lucky, so its gain is measured afresh.
        """
        best = self.best
        ratios = self._race(self._build(best), self.default, best, _LONG) if best else {}
        return {key: ratio for key, ratio in ratios.items() if ratio < _MARGIN}

    def _try(self, candidates: Schedules) -> None:
        program, refusal = None, ILLEGAL
        try:
            program = self._build({**self.best, **candidates})
        except CompileError:  # some limits show only when a recipe runs
            pass
        except DeclinedCode:
            refusal = DECLINED
        if program is None or difference(self._results(program), self.expected):
            for key, settings in candidates.items():
                if len(candidates) > 1:
                    self._try({key: settings})
                elif program is None:
                    self.subjects[key].search.pruned[refusal] += 1
                else:
                    self.faults.append(f"a {self.subjects[key].family} with {settings}")
            return
        ratios = self._race(program, self.incumbent, candidates, _SHORT)
        if hopeful := {key: candidates[key] for key, ratio in ratios.items() if ratio < _MARGIN}:
            ratios |= self._race(program, self.incumbent, hopeful, _LONG)
        for key, ratio in ratios.items():
            search = self.subjects[key].search
            search.report(candidates[key], search.seconds * ratio / _MARGIN)
        if any(ratio < _MARGIN for ratio in ratios.values()):
            self.incumbent = self._build(self.best)
            # Gains that were measured one on top of another add up their luck too.
            for key, ratio in self._race(self.incumbent, self.default, hopeful, _LONG).items():
                subject = self.subjects[key]
                subject.search.seconds = ratio * subject.default_seconds / len(self.positions[key])

    def _build(self, schedules: Schedules) -> Program:
        options = replace(self.options, tuned=schedules)
        lowered = run_pipeline(self.module, PIPELINE[_SCHEDULING:], options)
        return make_program(compile_lowered(lowered, options, self.original.constants), *self.place)

    def _copies(self) -> list[Array]:
        """A call may write its arguments, if they are donated."""
        return [aligned_copy(array, array.dtype) for array in self.arguments]

    def _results(self, program: Program) -> list[Array]:
        return results_of(program, self._copies())

    def _race(
        self, program: Program, rival: Program, keys: Schedules, length: int
    ) -> dict[str, float]:
        """For each of these kernels, the median of its time in `program` over that in `rival`."""
        ratios: dict[str, list[float]] = {key: [] for key in keys}
        turns, deadline = 0, time.perf_counter() + self.patience * length / _SHORT
        while turns < length or time.perf_counter() < deadline:
            order = -1 if turns % 2 else 1
            ours, theirs = [self.clock(x, self.inputs) for x in [program, rival][::order]][::order]
            for key, found in ratios.items():
                at = self.positions[key]
                found.append(sum(ours[n] for n in at) / max(sum(theirs[n] for n in at), 1e-12))
            turns += 1
        return {key: statistics.median(found) for key, found in ratios.items()}


def _showing(module: Module, kernels: Sequence[Op]) -> Module:
    """The module with these kernels' results among its own, so that no later op hides a change.

    That leaves out the tensors of loops, and those that another one aliases.
    """
    entry, parents, fleeting = module.entry, module.entry.parents(), set(module.entry.results)
    for op in entry.ops:
        if op in parents or op.is_control_flow or op.attributes.get("into") is not None:
            fleeting.update(op.operands, op.results)
    hidden = [x for kernel in kernels for x in kernel.results if x not in fleeting]

    def extend(b: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        return b.keep(op, [*operands, *hidden]) if op.name == "func.return" else None

    outputs = default_outputs(len(entry.results) + len(hidden))
    return module.with_functions(replace(rewrite(entry, extend), outputs=outputs))
