"""Checks one case against ONNX Runtime, and times both."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, TypeVar

import numpy as np

import tensmith
from benchmarks.engines import onnxruntime_session
from tensmith.cli.roofline import with_roofline
from tensmith.tune.peaks import machine_peaks
from tensmith_dialect.types import Array
from tensmith_runtime.program import Program

from . import SWEEP_ROUNDS
from .cases import Model, cases_of, model_of

_T = TypeVar("_T")
# Of the largest value, for floats of so many bytes. ONNX Runtime adds some sums in one chain, and
# rounds to f16 in other places.
_TOLERANCES = {2: 4e-3, 4: 2e-4, 8: 1e-9}
_TURN_SECONDS = 0.012


@dataclass(frozen=True)
class Launch:
    kernel: str
    runs: int
    seconds: float  # of all its runs, as the roofline is
    roofline: float | None


@dataclass(frozen=True)
class Measured:
    case: str
    seconds: float
    peer_seconds: float
    launches: Sequence[Launch]

    @property
    def ratio(self) -> float:
        return self.peer_seconds / self.seconds

    @property
    def slowest(self) -> Launch | None:
        return max(self.launches, key=lambda launch: launch.seconds, default=None)

    @property
    def of_roofline(self) -> float:
        """A launch whose work only the run decides counts as being at its roofline."""
        least = sum(x.seconds if x.roofline is None else x.roofline for x in self.launches)
        return least / sum(x.seconds for x in self.launches) if least else 1


class WrongResult(Exception):
    pass


def check(results: Sequence[Array], expected: Sequence[Array]) -> None:
    for number, (x, y) in enumerate(zip(results, expected, strict=True)):
        if (x.shape, x.dtype) != (y.shape, y.dtype):
            raise WrongResult(f"result {number} is {x.dtype}{x.shape}, not {y.dtype}{y.shape}")
        if x.dtype.kind == "f":
            limit = _TOLERANCES[x.itemsize] * float(np.abs(y).max(initial=0, where=np.isfinite(y)))
            same = np.isclose(x, y, rtol=0, atol=limit, equal_nan=True)
        else:
            same = x == y
        if not same.all():
            raise WrongResult(f"result {number} differs in {(~same).sum()} of {x.size} elements")


def _turn(action: Callable[[], _T]) -> Iterator[tuple[float, _T]]:
    """At least two calls with their times, since the first fills the caches."""
    deadline, calls = perf_counter() + _TURN_SECONDS, 0
    while (start := perf_counter()) < deadline or calls < 2:
        result, calls = action(), calls + 1
        yield perf_counter() - start, result


def _least(action: Callable[[], object]) -> float:
    return min(seconds for seconds, _ in _turn(action))


def _launches(program: Program, model: Model, threads: int) -> Iterator[Launch]:
    bound, peaks = (
        program.executable.signature.bind([*model.inputs.values()]),
        machine_peaks(threads),
    )
    samples = [times for _, times in _turn(lambda: program.time_launches(model.inputs))]
    each = (
        program.plan["launches"],
        program.count_launches(model.inputs),
        zip(*samples, strict=True),
    )
    for launch, runs, times in zip(*each, strict=True):
        roofline = with_roofline(launch, bound, peaks)["roofline_seconds"]
        yield Launch(launch["kernel"], runs, min(times), roofline and roofline * runs)


def measure(
    case: str, threads: int, rounds: int = SWEEP_ROUNDS, with_launches: bool = True
) -> Measured:
    model = model_of(case)
    data, arrays = model.proto.SerializeToString(), tuple(model.inputs.values())
    program = tensmith.compile(data, threads=threads)

    def peer_turn(results: Sequence[Array] | None) -> float:
        """The session ends with its turn, since its threads would spin through ours."""
        peer = onnxruntime_session(data, tuple(model.inputs), threads)
        if results is not None:
            check(results, peer(*arrays))
        return _least(lambda: peer(*arrays))

    results = program(*arrays)
    results = results if isinstance(results, tuple) else (results,)
    turns = [
        (peer_turn(None if number else results), _least(lambda: program(*arrays)))
        for number in range(rounds)
    ]
    theirs, ours = map(min, zip(*turns, strict=True))
    launches = [*_launches(program, model, threads)] if with_launches else []
    return Measured(case, ours, theirs, launches)


def family_figures(family: str, threads: int, rounds: int) -> dict[str, Any]:
    """Its ratios in rising order, the case with the lowest, and those that failed."""
    ratios, failed = {}, []
    for case in cases_of(family):
        try:
            ratios[case] = measure(case, threads, rounds, with_launches=False).ratio
        except Exception:  # `python -m benchmarks.sweep` shows why
            failed.append(case)
    slowest = min(ratios, key=ratios.__getitem__)
    return {"ratios": sorted(ratios.values()), "slowest": slowest, "failed_cases": failed}
