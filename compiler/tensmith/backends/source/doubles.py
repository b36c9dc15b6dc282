"""The spellings of f64 for a language that declares it as a ui64. Each op is a function, which is
printed once from the loop IR that `legalize/soft_doubles.py` builds."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache, partial

from tensmith.backends.legalize.soft_doubles import NAMES, in_integers
from tensmith.loop.builder import LoopBuilder
from tensmith.targets import Target
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.elementwise.pointwise import COMPARISONS
from tensmith_dialect.types import ELEMENTS, F32, F64, I1, UI64, Type

from .kernel import helper_body
from .language import Helper, Speller, Spelling, Term


@lru_cache(maxsize=64)  # a kernel asks for the same few again and again
def _helper(target: Target, speller: Speller, name: str, kind: str | None, *types: Type) -> Helper:
    *given, result = types
    b, op = LoopBuilder(target), Op(name, map(Value, given), {"kind": kind}, [result])
    arguments = [Value(UI64 if type is F64 else type) for type in given]
    computed = in_integers(op, [*map(b.here, arguments)])
    parameters = {x: Term(letter, x.type) for x, letter in zip(arguments, "abc", strict=False)}
    return Helper(helper_body(b.ops, parameters, computed.value, speller))


def _spell(target: Target, op: Op, speller: Speller) -> Helper:
    types = (x.type for x in (*op.operands, op.result))
    return _helper(target, speller, op.name, op.attributes.get("kind"), *types)


def spellings(target: Target) -> Mapping[str, Spelling]:
    others = (F32, I1, *(x for x in ELEMENTS.values() if x.is_integer))
    keys = [f"{name}.f64" for name in (*NAMES, *(f"compare.{kind}" for kind in COMPARISONS))]
    keys += (f"convert.{old}.{new}" for x in others for old, new in ((F64, x), (x, F64)))
    return dict.fromkeys(keys, partial(_spell, target))
