"""Catches the calls that NumPy's protocols do not dispatch, for as long as a trace runs.

`np.zeros(3)` has no array among its arguments, and has to give one that traced values can be written
to. `len(x)` has to give a symbolic size. So wrappers stand in for these names, in the user's code
alone.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from tensmith_dialect.errors import CompileError

from . import functions, ufuncs  # noqa: F401 - they fill the table of rules
from .arrays import Traced, dispatch, traced_in
from .places import is_users
from .tracer import RUNNING, refusal

RANDOM = (
    "the function draws random numbers, which compiled code would repeat: draw them outside, and "
    "pass them as an argument"
)
_MAKERS = [
    "arange",
    "array",
    "asanyarray",
    "asarray",
    "ascontiguousarray",
    "empty",
    "empty_like",
    "eye",
    "full",
    "full_like",
    "identity",
    "indices",
    "linspace",
    "ones",
    "ones_like",
    "tri",
    "zeros",
    "zeros_like",
]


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


_WRAPPERS = {id(x): (x, _maker(x)) for x in (getattr(np, name) for name in _MAKERS)}
_WRAPPERS[id(np.random.default_rng)] = np.random.default_rng, _generator
_ORIGINALS = {id(wrapper): original for original, wrapper in _WRAPPERS.values()}
_ORIGINALS[id(_length)] = None  # a built-in name, which the module itself lacks
_NUMPY = id(np), "__class__"
_lock, _users = threading.Lock(), Counter[tuple[int, str]]()


def unwrapped(x: Any) -> Any:
    """What a name has while no trace runs, or None."""
    return _ORIGINALS.get(id(x), x)


@functools.lru_cache(maxsize=256)
def _attributes_loaded(code: CodeType) -> dict[int, str]:
    loads = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
    return {x.offset: x.argval for x in dis.get_instructions(code) if x.opname in loads}


class _Intercepted(ModuleType):
    """NumPy's class meanwhile. An extension that looks up `empty` for a user's call needs a real
    array, so a wrapper goes only to the very instruction that names it."""

    def __getattribute__(self, name: str) -> Any:
        found = super().__getattribute__(name)
        if id(found) in _WRAPPERS and (tracer := RUNNING.tracer):
            frame = sys._getframe(1)
            if is_users(frame.f_globals, tracer.home) and frame.f_code.co_name != "<module>":
                is_named = _attributes_loaded(frame.f_code).get(frame.f_lasti) == name
                return _WRAPPERS[id(found)][1] if is_named else found
        return found


def _wrapper_for(namespace: dict[str, Any], name: str) -> Any:
    if (found := unwrapped(namespace.get(name))) is None:
        return _length if name == "len" else None
    return _WRAPPERS.get(id(found), (None, None))[1]


@contextlib.contextmanager
def intercepted(globals_read: Iterable[tuple[dict[str, Any], str]]) -> Iterator[None]:
    """In NumPy's own module, and among the given globals: `from numpy import zeros` makes one."""
    with _lock:
        _users[_NUMPY] += 1
        np.__class__ = np.random.__class__ = _Intercepted
        places = [(*place, x) for place in globals_read if (x := _wrapper_for(*place))]
        for namespace, name, wrapper in places:
            _users[id(namespace), name] += 1
            namespace[name] = wrapper
    try:
        yield
    finally:
        with _lock:
            _users[_NUMPY] -= 1
            np.__class__ = np.random.__class__ = _Intercepted if _users[_NUMPY] else ModuleType
            for namespace, name, wrapper in places:
                _users[key := (id(namespace), name)] -= 1
                if not _users[key]:
                    del _users[key]
                    if namespace.get(name) is wrapper:
                        namespace[name] = unwrapped(wrapper)
                        if namespace[name] is None:
                            del namespace[name]
