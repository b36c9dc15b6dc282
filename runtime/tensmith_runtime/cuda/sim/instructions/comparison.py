"""Comparison and selection."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tensmith_dialect.types import Array
from tensmith_runtime.cuda.sim.batch import Batch, Step
from tensmith_runtime.cuda.sim.decoder import Decoder, Family
from tensmith_runtime.cuda.sim.rounding import widen
from tensmith_runtime.cuda.sim.types import BITS, HALVES, INTEGERS, PRED, Type

from .floating import flushed
from .packed import unpack

_Relation = Callable[[Array, Array], Array]
_EQUALITY: dict[str, _Relation] = {"eq": np.equal, "ne": np.not_equal}
_ORDER: dict[str, _Relation] = _EQUALITY | {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_UNSIGNED = _ORDER | {
    "lo": _ORDER["lt"],
    "ls": _ORDER["le"],
    "hi": _ORDER["gt"],
    "hs": _ORDER["ge"],
}
# Those that end in `u` hold if an operand is NaN, and the others do not.
_FLOAT: dict[str, _Relation] = _ORDER | {
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
_JOINS: dict[str, _Relation] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def _relation(d: Decoder, type: Type) -> _Relation:
    relations = (
        _FLOAT if type.is_float else {"b": _EQUALITY, "s": _ORDER, "u": _UNSIGNED}[type.name[0]]
    )
    relation = relations[d.choice(*relations)]
    if type.is_float and d.flag("ftz"):
        return lambda a, b: relation(flushed(widen(a, type), type), flushed(widen(b, type), type))
    if type.name in HALVES:
        return lambda a, b: relation(widen(a, type), widen(b, type))
    return relation


def _set_predicate(d: Decoder) -> Step:
    """In `p|q`, q is the complement, or for a pair the result of the upper halves."""
    type = d.type(*BITS, *INTEGERS, "f32", "f64", *HALVES)
    relation, join = _relation(d, type.part or type), d.option(*_JOINS)
    destination, left, right, *rest = d.operands(4 if join else 3)
    if not (join or type.part or isinstance(destination, tuple)):
        return d.compute(relation, PRED, type, type)
    writers = [d.target(name, PRED) for name in d.elements(destination, (1, 2))]
    a, b = d.source(left, type), d.source(right, type)
    others = [d.source(operand, PRED) for operand in rest]

    def step(batch: Batch) -> None:
        if type.part:
            results = list(map(relation, unpack(a(batch), 16), unpack(b(batch), 16)))
        else:
            results = [holds := relation(a(batch), b(batch)), ~holds]
        if join:
            results = [_JOINS[join](result, others[0](batch)) for result in results]
        for write, result in zip(writers, results, strict=False):
            write(batch, result)

    return step


def _set(d: Decoder) -> Step:
    result, type = d.type("u32", "s32", "f32"), d.type(*BITS, *INTEGERS, "f32", "f64")
    relation, true = _relation(d, type), np.uint32(0x3F800000 if result.is_float else 0xFFFFFFFF)
    return d.compute(lambda a, b: relation(a, b) * true, result, type, type)


def _select(d: Decoder) -> Step:
    type = d.type(*BITS, *INTEGERS, "f32", "f64")

    def select(a: Array, b: Array, first: Array) -> Array:
        return np.where(first, a, b)

    return d.compute(select, type, type, type, PRED)


def _test(d: Decoder) -> Step:
    type = d.type("f32", "f64")
    tests: dict[str, Callable[[Array], Array]] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda x: ~np.isnan(x),
        "notanumber": np.isnan,
        "normal": lambda x: np.isfinite(x) & (flushed(x, type) == x),
        "subnormal": lambda x: (x != 0) & (flushed(x, type) == 0),
    }
    return d.compute(tests[d.choice(*tests)], PRED, type)


FAMILIES: dict[str, Family] = {
    "setp": _set_predicate,
    "set": _set,
    "selp": _select,
    "testp": _test,
}
