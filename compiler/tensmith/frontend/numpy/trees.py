"""Nested tuples, lists and dicts, taken apart into their leaves and put together again."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

_MAPPINGS = (dict, OrderedDict)


def is_branch(tree: Any) -> bool:
    kind = type(tree)
    return kind in (tuple, list, *_MAPPINGS) or (issubclass(kind, tuple) and hasattr(kind, "_make"))


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if not is_branch(tree):
        return function(tree)
    if (kind := type(tree)) in _MAPPINGS:
        return kind({key: mapped(function, x) for key, x in tree.items()})
    return getattr(kind, "_make", kind)([mapped(function, x) for x in tree])


def flatten(tree: Any, leaves: list[Any]) -> Hashable:
    """Appends its leaves, and gives all else about it."""
    if not is_branch(tree):
        leaves.append(tree)
        return None
    if (kind := type(tree)) in _MAPPINGS:
        return kind, *tree, *[flatten(x, leaves) for x in tree.values()]
    return kind, *[flatten(x, leaves) for x in tree]


def leaves_of(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    flatten(tree, leaves)
    return leaves


def rebuilt(like: Any, leaves: Iterable[Any]) -> Any:
    rest = iter(leaves)
    return mapped(lambda _: next(rest), like)


def arranged(like: Any, tree: Any) -> Any:
    """`tree` with its keys in the order of `like`, and a tuple where `like` has one for a list."""
    if not (is_branch(like) and is_branch(tree) and len(like) == len(tree)):
        return tree
    if (kind := type(like)) in _MAPPINGS:
        is_alike = type(tree) in _MAPPINGS and tree.keys() == like.keys()
        return kind({key: arranged(like[key], tree[key]) for key in like}) if is_alike else tree
    if type(tree) in _MAPPINGS:
        return tree
    return getattr(kind, "_make", kind)([*map(arranged, like, tree)])


def paths_in(tree: Any, stem: str) -> Iterator[str]:
    """A name for each leaf, such as `layers.0.bias`."""
    if not is_branch(tree):
        yield stem
        return
    keys = tree if type(tree) in _MAPPINGS else getattr(tree, "_fields", range(len(tree)))
    for key, x in zip(keys, tree.values() if type(tree) in _MAPPINGS else tree, strict=True):
        yield from paths_in(x, f"{stem}.{key}")
