"""The function that `jit` gives: it finds the variant for a call, or traces and compiles one.

The first variant has every size and Python number as a constant. Whatever a later call changes is
left open from then on.
"""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MethodType
from typing import Any

import numpy as np

from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Module
from tensmith_runtime import Program

from .captures import is_same
from .tracer import RUNNING
from .tracing import Freedom, is_array, traced
from .trees import flatten, is_branch
from .variant import NUMBERS, Variant, aliases_in

# For each kind of call. The oldest makes room.
_MAX_VARIANTS = 32
_MAX_KINDS = 256
# The shapes and integers whose variants are remembered.
_MAX_READY = 4096
_ARRAY = np.ndarray


class _ByIdentity:
    def __init__(self, x: object) -> None:
        self.x = x

    def __hash__(self) -> int:
        return id(self.x)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.x is self.x


def _key(x: Any) -> Any:
    """All of a leaf that chooses its variants, but for a float's value."""
    if (kind := type(x)) is float or kind is complex or isinstance(x, np.number | np.bool_):
        return kind
    if kind is slice:
        return kind, repr(x)
    try:
        hash(x)
    except TypeError:
        return _ByIdentity(x)
    return kind, x


def _describe(items: Iterable[Any], leaves: list[Any], keys: list[Any]) -> None:
    """`flatten` and `_key` in one pass, since every call comes through here."""
    for x in items:
        if (kind := type(x)) is _ARRAY:
            keys += x.dtype, x.shape
        elif kind is float:
            keys.append(kind)
        elif kind is dict or is_branch(x):
            is_mapping = isinstance(x, dict)
            keys.append((kind, *x) if is_mapping else (kind, len(x)))
            _describe(x.values() if is_mapping else x, leaves, keys)
            continue
        else:
            keys.append(_key(x))
        leaves.append(x)


def _outline(x: Any) -> Any:
    """What no variant leaves open."""
    if type(x) is _ARRAY:
        return x.dtype, x.ndim
    return (int, x < 0) if type(x) is int and abs(x) < 2**63 else _key(x)


@dataclass
class _Kind:
    """The calls that differ only in sizes and in Python numbers."""

    variants: list[Variant] = field(default_factory=list)
    # What the calls that were traced had at each (leaf, axis), or in each leaf that is a number.
    lengths: dict[tuple[int, int], tuple[int, ...]] = field(default_factory=dict)
    numbers: dict[int, Any] = field(default_factory=dict)
    varied: set[int] = field(default_factory=set)

    def freedom_for(self, leaves: Sequence[Any]) -> Freedom:
        """Axes that have always been equal share a size. 0 and 1 broadcast, so they stay fixed."""
        axes, labels = {}, dict[tuple[int, ...], int]()
        for at, x in enumerate(leaves):
            for axis, length in enumerate(x.shape) if is_array(x) else ():
                seen = self.lengths[at, axis] = (*self.lengths.get((at, axis), ()), length)
                if length > 1 and len({*seen}) > 1:
                    axes[at, axis] = labels.setdefault(seen, len(labels))
                self.lengths[at, axis] = (
                    seen if len(seen) <= _MAX_VARIANTS else (seen[0], *seen[2:])
                )
            if type(x) in NUMBERS and not is_same(self.numbers.setdefault(at, x), x):
                self.varied.add(at)
        return Freedom(axes, frozenset(self.varied))


class Jitted:
    def __init__(self, function: Callable[..., Any], compile: Callable[[Module], Program]) -> None:
        if not callable(function):
            raise CompileError(f"jit takes a function, not a {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function, self._compile = function, compile
        self._kinds: dict[Hashable, _Kind] = {}
        self._ready: dict[Hashable, list[Variant]] = {}
        # By process, since a forked child may inherit one that is held.
        self._locks: dict[int, threading.Lock] = {}

    def __repr__(self) -> str:
        return f"<tensmith.jit of {self._function!r}>"

    def __reduce__(self) -> str:
        """By name, as a function is pickled."""
        return str(getattr(self, "__qualname__", self))

    def __get__(self, owner: object, kind: object = None) -> Any:
        return self if owner is None else MethodType(self, owner)

    @property
    def variants(self) -> tuple[Program, ...]:
        """What has been compiled so far. Each has a `plan`, and can be saved."""
        return tuple(x.program for kind in [*self._kinds.values()] for x in kind.variants)

    def __call__(self, /, *given: Any, **named: Any) -> Any:
        if RUNNING.tracer is not None:
            return self._function(*given, **named)
        leaves: list[Any] = []
        keys: list[Any] = []
        _describe(given, leaves, keys)
        if named:
            keys.append((*named,))
            _describe(named.values(), leaves, keys)
        for variant in self._ready.get(key := (*keys,), ()):
            if (admitted := variant.admit(leaves)) is not None:
                return variant.run(admitted)
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            kind = self._kind((flatten((given, named), []), *map(_outline, leaves)))
            if len(self._ready) >= _MAX_READY:
                self._ready.clear()
            self._ready[key] = ready = [x for x in kind.variants[::-1] if x.fits(leaves)]
            found = ((x, y) for x in ready if (y := x.admit(leaves)) is not None)
            variant, admitted = next(found, None) or self._added(kind, given, named, leaves)
        return variant.run(admitted)

    def _kind(self, outline: Hashable) -> _Kind:
        if outline not in self._kinds and len(self._kinds) >= _MAX_KINDS:
            del self._kinds[next(iter(self._kinds))]
            self._ready.clear()
        return self._kinds.setdefault(outline, _Kind())

    def _added(
        self, kind: _Kind, given: Sequence[Any], named: Mapping[str, Any], leaves: Sequence[Any]
    ) -> tuple[Variant, Sequence[Any]]:
        trace = traced(self._function, given, named, freedom := kind.freedom_for(leaves))
        everything = [*leaves, *(x.value for x in trace.captures.arrays)]
        if trace.minds_aliases and (aliases := aliases_in(everything)):
            trace = traced(
                self._function, given, named, freedom := replace(freedom, aliases=aliases)
            )
        variant = Variant(trace, freedom, leaves, self._compile(trace.module))
        kind.variants = [*kind.variants[1 - _MAX_VARIANTS :], variant]
        self._ready.clear()
        return variant, everything
