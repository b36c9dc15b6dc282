"""Finds the stand-ins that a trace leaves in the user's objects, where they would outlive it."""

from __future__ import annotations

import gc
from collections import deque
from collections.abc import Collection, Iterator, MutableMapping
from types import FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from .arrays import Traced, traced_in
from .tracer import current, refusal
from .trees import mapped


def stand_ins_within(root: Any) -> Iterator[Traced]:
    """Those of this trace, at any depth and in objects of any class."""
    pending, seen = [root], set[int]()
    while pending:
        if id(x := pending.pop()) in seen:
            continue
        seen.add(id(x))
        if issubclass(kind := type(x), Traced):
            yield from [x] * (x.buffer.tracer is current())
        elif kind is FunctionType:
            pending += x.__closure__, x.__defaults__
        elif not issubclass(kind, type | ModuleType | FrameType):
            pending += gc.get_referents(x)


def _own(x: Any) -> Any:
    plain = x.plain() if isinstance(x, Traced) else None
    return x if plain is None else plain.copy() if type(plain) is np.ndarray else plain


def _settled(item: Any, name: str) -> Any:
    if not all(x.is_settled for x in stand_ins_within(item)):
        raise refusal(f"the function leaves a traced value in {name}: return it")
    return mapped(_own, item) if traced_in(item) else item


def settle(container: Any, before: Collection[Any], name: str) -> None:
    """A table that was added under a new key or position becomes a plain array. Data is refused."""
    if isinstance(container, list | deque):
        for at in range(len(before), len(container)):
            container[at] = _settled(container[at], name)
        return
    for key, item in [(key, item) for key, item in container.items() if key not in before]:
        new_key, new_item = _settled(key, name), _settled(item, name)
        if isinstance(container, MutableMapping) and (new_key is not key or new_item is not item):
            del container[key]
            container[new_key] = new_item
