"""`python -m benchmarks.jit_calls`: what a cached call of a jitted function costs."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from typing import Any

import numpy as np

import tensmith

from .worker import seconds_per_call

_ROUNDS = 9
_X, _Y, _MATRIX = np.ones(8), np.ones(8), np.eye(8)


def _accumulate(total: Any, x: Any) -> None:
    total += x


# A function, and the arguments of its calls, of which the last is timed.
_CALLS: dict[str, tuple[Callable[..., Any], list[tuple[Any, ...]]]] = {
    "Two arrays": (lambda x, y: np.sin(x) + y, [(_X, _Y)]),
    "A float that varies": (lambda x, rate: x * rate, [(_X, 0.1), (_X, 0.2)]),
    "A closed-over array": (lambda x: x @ _MATRIX, [(_X,)]),
    "A dict of arrays": (lambda p, x: p["w"] * x + p["b"], [({"w": _X, "b": _Y}, _X)]),
    "Two results": (lambda x, y: (x + y, x - y), [(_X, _Y)]),
    "A write to an argument": (_accumulate, [(np.zeros(8), _Y)]),
}


def main() -> None:
    print("| Cached call | Microseconds |\n|---|--:|")
    for name, (function, calls) in _CALLS.items():
        fast = tensmith.jit(function)
        for arguments in calls:
            fast(*arguments)
        seconds = statistics.median(seconds_per_call(fast, calls[-1]) for _ in range(_ROUNDS))
        print(f"| {name} | {seconds * 1e6:.1f} |")


if __name__ == "__main__":
    main()
