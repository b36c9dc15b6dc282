"""Catches the calls that NumPy's protocols do not dispatch, for as long as a trace runs.

`np.zeros(3)` has no array among its arguments, and has to give one that traced values can be
written to. `len(x)` has to give a symbolic size. So wrappers stand in for these names, in the
user's code alone.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import itertools
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from tensmith_dialect.errors import CompileError

from .arrays import RULES, Traced, asarray, dispatch, traced_in
from .places import is_users
from .tracer import RUNNING, refusal

RANDOM = (
    "the function draws random numbers, which compiled code would repeat: draw them outside, and "
    "pass them as an argument"
)
_MAKERS = """arange array asanyarray asarray ascontiguousarray empty empty_like eye full full_like
identity indices linspace ones ones_like tri zeros zeros_like"""
# Their first argument is a list of arrays, which NumPy looks into.
_JOINS = "column_stack concat concatenate dstack hstack multi_dot select stack vstack"
_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")


def _maker(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def make(*given: Any, **named: Any) -> Any:
        if RUNNING.tracer is None:
            return original(*given, **named)
        try:
            return dispatch(original, *given, **named)
        except CompileError:  # such as an array of strings, which may serve Python alone
            if traced_in((given, named)):
                raise
            return original(*given, **named)

    return make


def _generator(seed: Any = None) -> Any:
    if seed is None and RUNNING.tracer is not None:
        raise refusal(RANDOM)
    return np.random.default_rng(seed)


def _length(x: Any, /) -> Any:
    return x.shape[0] if isinstance(x, Traced) and x.ndim else len(x)


_WRAPPERS = {id(x): (x, _maker(x)) for x in (getattr(np, name) for name in _MAKERS.split())}
_WRAPPERS[id(np.random.default_rng)] = np.random.default_rng, _generator
_ORIGINALS = {id(wrapper): original for original, wrapper in _WRAPPERS.values()}
_ORIGINALS[id(_length)] = None  # a built-in name, which the module itself lacks
_NUMPY = id(np), "__class__"
_lock, _users = threading.Lock(), Counter[tuple[int, str]]()


def unwrapped(x: Any) -> Any:
    """What a name has while no trace runs, or None."""
    return _ORIGINALS.get(id(x), x)


def _scalar(kind: Any, *given: Any) -> Any:
    """`np.float32(x)`."""
    is_traced = len(given) == 1 and isinstance(given[0], Traced)
    return asarray(given[0], kind).copy()[()] if is_traced else kind(*given)


def _taking_lists(function: Any, /, *given: Any, **named: Any) -> Any:
    """`np.sum([x, y])`."""
    if given and type(given[0]) in (list, tuple) and traced_in(given[0]):
        given = asarray(given[0]), *given[1:]
    return function(*given, **named)


@functools.lru_cache(maxsize=256)
def _attributes_loaded(code: CodeType) -> dict[int, tuple[str, bool]]:
    """By the instruction's offset: the name, and whether a call of it follows."""
    steps = [*dis.get_instructions(code)]
    starts = [x.positions and (x.positions.lineno, x.positions.col_offset) for x in steps]
    calls = {at for x, at in zip(steps, starts, strict=True) if x.opname.startswith("CALL")}
    return {
        x.offset: (x.argval, at in calls and not (following.opname in _LOADS and then == at))
        for (x, at), (following, then) in itertools.pairwise(zip(steps, starts, strict=True))
        if x.opname in _LOADS
    }


class _Intercepted(ModuleType):
    """The class of NumPy's modules meanwhile. An extension that looks up `empty` for a user's call
    needs a real array, so a wrapper goes only to the very instruction that names it."""

    def __getattribute__(self, name: str) -> Any:
        found, tracer, frame = super().__getattribute__(name), RUNNING.tracer, sys._getframe(1)
        if tracer is None or not callable(found) or not is_users(frame.f_globals, tracer.home):
            return found
        named, is_called = _attributes_loaded(frame.f_code).get(frame.f_lasti, ("", False))
        if named != name or frame.f_code.co_name == "<module>":
            return found
        if id(found) in _WRAPPERS:
            return _WRAPPERS[id(found)][1]
        if is_called and isinstance(found, type) and issubclass(found, np.number | np.bool_):
            return functools.partial(_scalar, found)
        if is_called and found in RULES and name not in _JOINS.split():
            return functools.partial(_taking_lists, found)
        return found


def _set_class(kind: type[ModuleType]) -> None:
    for module in np, np.fft, np.linalg, np.random:
        module.__class__ = kind


def _wrapper_for(namespace: dict[str, Any], name: str) -> Any:
    if (found := unwrapped(namespace.get(name))) is None:
        return _length if name == "len" else None
    return _WRAPPERS.get(id(found), (None, None))[1]


@contextlib.contextmanager
def intercepted(globals_read: Iterable[tuple[dict[str, Any], str]]) -> Iterator[None]:
    """In NumPy's own module, and among the given globals: `from numpy import zeros` makes one."""
    with _lock:
        _users[_NUMPY] += 1
        _set_class(_Intercepted)
        places = [(*place, x) for place in globals_read if (x := _wrapper_for(*place))]
        for namespace, name, wrapper in places:
            _users[id(namespace), name] += 1
            namespace[name] = wrapper
    try:
        yield
    finally:
        with _lock:
            _users[_NUMPY] -= 1
            _set_class(_Intercepted if _users[_NUMPY] else ModuleType)
            for namespace, name, wrapper in places:
                _users[key := (id(namespace), name)] -= 1
                if not _users[key]:
                    del _users[key]
                    if namespace.get(name) is wrapper:
                        namespace[name] = unwrapped(wrapper)
                        if namespace[name] is None:
                            del namespace[name]
