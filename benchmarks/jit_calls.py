"""What a cached call of a jitted function costs."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

import tensmith

from .worker import seconds_per_call

_X, _Y, _MATRIX = np.ones(8), np.ones(8), np.eye(8)


def _accumulate(total: Any, x: Any) -> None:
    total += x


# A function, and the arguments of its calls, of which the last is timed.
CALLS: dict[str, tuple[Callable[..., Any], list[tuple[Any, ...]]]] = {
    "two_arrays": (lambda x, y: np.sin(x) + y, [(_X, _Y)]),
    "varying_float": (lambda x, rate: x * rate, [(_X, 0.1), (_X, 0.2)]),
    "closed_over_array": (lambda x: x @ _MATRIX, [(_X,)]),
    "dict_of_arrays": (lambda p, x: p["w"] * x + p["b"], [({"w": _X, "b": _Y}, _X)]),
    "two_results": (lambda x, y: (x + y, x - y), [(_X, _Y)]),
    "write_to_argument": (_accumulate, [(np.zeros(8), _Y)]),
}


def cached_call(name: str, rounds: int) -> dict[str, float]:
    function, calls = CALLS[name]
    fast = tensmith.jit(function)
    for arguments in calls:
        fast(*arguments)
    return {"seconds": statistics.median(seconds_per_call(fast, calls[-1]) for _ in range(rounds))}
