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
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from tensmith_dialect.errors import CompileError

from .arrays import RULES, Traced, asarray, dispatch, plain, traced_in
from .conversion import unified
from .places import is_users
from .tracer import RUNNING, refusal, running
from .trees import mapped

RANDOM = (
    "the function draws random numbers, which compiled code would repeat: draw them outside, and "
    "pass them as an argument"
)
_MAKERS = """arange array asanyarray asarray ascontiguousarray empty empty_like eye full full_like
identity indices linspace ones ones_like tri zeros zeros_like"""
# Their first argument is a list of arrays, which NumPy looks into.
_JOINS = "column_stack concat concatenate dstack hstack multi_dot select stack vstack"
_SEEDED = "MT19937 PCG64 PCG64DXSM Philox RandomState SFC64 SeedSequence"
_MEMOIZED = type(functools.cache(len))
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


def _seeded(make: Any, /, *given: Any, **named: Any) -> Any:
    if RUNNING.tracer is not None and all(x is None for x in (*given, *named.values())):
        raise refusal(RANDOM)
    return _Untraced(make)(*given, **named)


class _Untraced:
    """A function that takes and gives plain values. What a cache keeps outlives the trace."""

    def __init__(self, function: Any) -> None:
        self.function = function

    def __getattr__(self, name: str) -> Any:
        return getattr(self.function, name)

    def __call__(self, /, *given: Any, **named: Any) -> Any:
        given, named = mapped(plain, (given, named))
        with running(None):
            return self.function(*given, **named)


class _Joiner:
    """`np.r_` or `np.c_`."""

    def __init__(self, original: Any, join: Callable[..., Any]) -> None:
        self.original, self.join = original, join

    def __getitem__(self, key: Any) -> Any:
        parts = key if type(key) is tuple else (key,)
        if not traced_in(parts) or isinstance(parts[0], str):
            return self.original[key]
        arrays = [self.original[x] if type(x) is slice else x for x in parts]
        return self.join([np.atleast_1d(x) for x in unified(*arrays)])


def _length(x: Any, /) -> Any:
    return x.shape[0] if isinstance(x, Traced) and x.ndim else len(x)


def _has(x: Any, name: str, /) -> bool:
    return hasattr(x.__class__ if isinstance(x, Traced) else x, name)


_BUILT_IN = {"len": _length, "hasattr": _has}
_JOINERS = {"r_": _Joiner(np.r_, np.concatenate), "c_": _Joiner(np.c_, np.column_stack)}
_WRAPPERS = {id(x): (x, _maker(x)) for x in (getattr(np, name) for name in _MAKERS.split())}
_WRAPPERS |= {id(x): (x, functools.partial(_seeded, x)) for x in [np.random.default_rng]}
_ORIGINALS = {id(wrapper): original for original, wrapper in _WRAPPERS.values()}
_ORIGINALS |= dict.fromkeys(map(id, _BUILT_IN.values()))  # the module itself lacks those names
_NUMPY = id(np), "__class__"
_lock, _users = threading.Lock(), Counter[tuple[int, str]]()


def unwrapped(x: Any) -> Any:
    """What a name has while no trace runs, or None."""
    return x.function if type(x) is _Untraced else _ORIGINALS.get(id(x), x)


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
def _attributes_loaded(code: CodeType) -> dict[int, tuple[str, str]]:
    """By the instruction's offset: the name, and what follows it: an attribute, "()" or ""."""
    steps = [*dis.get_instructions(code)]
    starts = [x.positions and (x.positions.lineno, x.positions.col_offset) for x in steps]
    calls = {at for x, at in zip(steps, starts, strict=True) if x.opname.startswith("CALL")}
    return {
        x.offset: (
            x.argval,
            y.argval if y.opname in _LOADS and then == at else "()" * (at in calls),
        )
        for (x, at), (y, then) in itertools.pairwise(zip(steps, starts, strict=True))
        if x.opname in _LOADS
    }


class _Intercepted(ModuleType):
    """The class of NumPy's modules meanwhile. An extension that looks up `empty` for a user's call
    needs a real array, so a wrapper goes only to the very instruction that names it."""

    def __getattribute__(self, name: str) -> Any:
        found, tracer = super().__getattribute__(name), RUNNING.tracer
        if tracer is None or not is_users((frame := sys._getframe(1)).f_globals, tracer.home):
            return found
        named, use = _attributes_loaded(frame.f_code).get(frame.f_lasti, ("", ""))
        if named != name or frame.f_code.co_name == "<module>":
            return found
        if id(found) in _WRAPPERS:
            return _WRAPPERS[id(found)][1]
        if use == "reduce" and type(found) is np.ufunc:
            return SimpleNamespace(reduce=functools.partial(_taking_lists, found.reduce))
        if use != "()" or not callable(found):
            return _JOINERS.get(name, found)
        if name in _SEEDED.split():
            return functools.partial(_seeded, found)
        if isinstance(found, type) and issubclass(found, np.number | np.bool_):
            return functools.partial(_scalar, found)
        if found in RULES and name not in _JOINS.split():
            return functools.partial(_taking_lists, found)
        return found


def _set_class(kind: type[ModuleType]) -> None:
    for module in np, np.fft, np.linalg, np.random:
        module.__class__ = kind


def _wrapper_for(namespace: dict[str, Any], name: str, home: str) -> Any:
    if (found := unwrapped(namespace.get(name))) is None:
        return _BUILT_IN.get(name)
    if type(found) is _MEMOIZED and is_users(getattr(found.__wrapped__, "__globals__", {}), home):
        return _Untraced(found)
    return _WRAPPERS.get(id(found), (None, None))[1]


@contextlib.contextmanager
def intercepted(globals_read: Iterable[tuple[dict[str, Any], str]], home: str) -> Iterator[None]:
    """In NumPy's own module, and among the given globals: `from numpy import zeros` makes one."""
    with _lock:
        _users[_NUMPY] += 1
        _set_class(_Intercepted)
        places = [(*place, x) for place in globals_read if (x := _wrapper_for(*place, home))]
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
                    if name in namespace and unwrapped(namespace[name]) is unwrapped(wrapper):
                        namespace[name] = unwrapped(wrapper)
                        if namespace[name] is None:
                            del namespace[name]
