"""Finalizers that do not swallow Ctrl-C, as `__del__` and `weakref.finalize` do.

Python discards what a finalizer raises, and a signal's handler raises in whichever frame comes
next. So a release is entered from C, which raises the interrupt after it: see interrupts.h.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

from . import _native

_P = ParamSpec("_P")
_T = TypeVar("_T")


class _Watch(weakref.ref[Any]):
    """A key of its own, whatever it refers to."""

    __slots__ = ()
    __hash__, __eq__ = object.__hash__, object.__eq__


_actions: dict[_Watch, Callable[[], object]] = {}
_release = partial(_native.release, _actions)


def on_collection(owner: object, action: Callable[[], object]) -> Callable[[], None]:
    """Runs `action` once: when `owner` is collected, or when the result is called. Not at exit.

    What only `action` holds goes with it, and may have finalizers of its own.
    """
    _actions[watch := _Watch(owner, _release)] = action
    return partial(_release, watch)


def interruptible(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """For a function that drops other libraries' objects, such as llvmlite's or threads. An
    interrupt that lands in one of their finalizers is raised again after it."""

    @wraps(function)
    def call(*positional: _P.args, **named: _P.kwargs) -> _T:
        return _native.call_interruptibly(function, positional, named)

    return call
