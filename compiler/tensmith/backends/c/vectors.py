"""Each op on vectors as a helper function, with a body for each kind of compiler and machine."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from tensmith.backends.source.c_family import RELATIONS
from tensmith.backends.source.language import Helper, Speller, Term, scalar_op
from tensmith.targets import Cpu
from tensmith_dialect.ir import Op
from tensmith_dialect.types import ELEMENTS, I1, Type, VectorType, element_in, lanes_in, with_lanes

from .bodies import GNU, alternatives, as_lane, lane_of, listed, parameters, returning, types_in
from .formulas import by_formula
from .intrinsics import intrinsics
from .parts import Parts, halves
from .shuffles import shuffled

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^", "shl": "<<"}
_SIGNED_OPERATORS = {"div": "/", "rem": "%", "shr": ">>"}
_REGISTER_BYTES = (16, 32, 64)  # as fixed/vectors.c chooses
_PICKED = """\
const u8 *from = (const u8 *)&a;
u8 *to = (u8 *)&b;
for (int at = 0; at < (int)sizeof b; at++) to[at] = from[at / $run * $run + to[at] % $run];
return b;"""
_REINTERPRETED = "$T y;\nmemcpy(&y, {}, sizeof y);\nreturn y;"


def _with_operators(op: Op, speller: Speller) -> str | None:
    """An expression in GNU C, whose comparisons give a mask as wide as their operands."""
    name, type = op.name.removeprefix("loop."), op.operands[-1].type
    element, lanes = element_in(type), lanes_in(type)
    signed = f"({speller.type(type, signed=True)})" * (element.kind == "signed")

    def words(bits: int) -> str:
        return speller.type(with_lanes(ELEMENTS[f"i{bits}"], lanes), signed=True)

    bits = words(32 if element is I1 else element.bits)
    match name:
        case _ if name in _OPERATORS:
            return f"a {_OPERATORS[name]} b"
        case _ if name in _SIGNED_OPERATORS:
            return f"($T)({signed}a {_SIGNED_OPERATORS[name]} {signed}b)"
        case "neg":
            return "-a"
        case "abs":
            return f"($T)(({bits})a & INT{element.bits}_MAX)"
        case "compare" if element is not I1:
            return f"__builtin_convertvector({signed}a {RELATIONS[op['kind']]} {signed}b, $T)"
        case "select":
            mask = "a" if bits == words(32) else f"__builtin_convertvector(a, {bits})"
            return f"($T)((({bits})b & {mask}) | (({bits})c & ~{mask}))"
        case "convert":
            return f"($T)__builtin_convertvector({signed}a, $S)"
    return None


def _each_lane(type: Type, statement: str) -> str:
    return f"for (int at = 0; at < {lanes_in(type)}; at++) {statement};"


def _built(type: Type, lane: str) -> str:
    return f"$T y = {{0}};\n{_each_lane(type, f'LANE(y, at) = {lane}')}\nreturn y;"


def _by_lanes(op: Op, speller: Speller) -> str:
    given = parameters(op)
    place = "a[LANE(i, at)]" if lanes_in(given[0].type) > 1 else "a[i + (u64)at]"
    match op.name:
        case "loop.read":
            return _built(op.result.type, f"LANE(b, at) ? {place} : 0")
        case "loop.write":
            return _each_lane(given[1].type, f"if (LANE(c, at)) {place} = LANE(b, at)")
        case "loop.any":
            return f"i32 y = 0;\n{_each_lane(given[0].type, 'y |= LANE(a, at)')}\nreturn y != 0;"
    lane = speller.spell(scalar_op(op), [lane_of(x, "at") for x in given])
    return _built(op.result.type, as_lane(Term(lane, element_in(op.result.type))))


class Vectors:
    """The spellings for one source file. It remembers them, since most build on others."""

    def __init__(self, target: Cpu) -> None:
        self.target = target
        self.known: dict[object, Helper] = {}

    def _for_each_machine(self, spell: Callable[[Parts], str], speller: Speller) -> str:
        """The C compiler's registers may be narrower than the target's."""
        widths = [width for width in _REGISTER_BYTES if width <= self.target.vectors.bytes]
        texts = [spell(Parts(width, speller)) for width in widths]
        steps = zip(widths, texts, texts[1:], strict=False)
        return alternatives(
            [(f"REGISTER_BYTES <= {n}", x) for n, x, y in steps if x != y], texts[-1]
        )

    def definition(self, type: VectorType, is_signed: bool, speller: Speller) -> str:
        return self._for_each_machine(lambda parts: parts.definition(type, is_signed), speller)

    def helper(self, op: Op, speller: Speller) -> Helper:
        types = (x.type for x in (*op.operands, *op.results))
        if (key := (op.name, *types, *op.attributes.items())) not in self.known:
            self.known[key] = Helper(self._for_each_machine(partial(self._body, op), speller))
        return self.known[key]

    def _body(self, op: Op, parts: Parts) -> str:
        speller, name, given = parts.speller, op.name.removeprefix("loop."), parameters(op)
        is_masked, is_split = (
            I1 in map(element_in, types_in(op)),
            any(map(parts.is_split, types_in(op))),
        )
        match name:
            case "splat":
                return returning(listed([given[0]] * lanes_in(op.result.type)))
            case "shuffle":
                return shuffled(op, parts)
            case "any" if is_split:
                sides = (speller.apply("any", I1, x).text for x in parts.split(given[0]))
                return returning(" || ".join(sides))
            case "pick" if not is_split or lanes_in(halves(op.result.type)[0]) % op["run"]:
                return alternatives([] if is_split else [*intrinsics(op)], _PICKED)
            case _ if is_split and not (name == "bitcast" and is_masked):
                return parts.by_halves(op)
            case "bitcast" if not is_masked:
                return _REINTERPRETED.format("&a")
            case "read" if not is_masked:
                return _REINTERPRETED.format("&a[i]")
            case "write" if not is_masked:
                return "memcpy(&a[i], &b, sizeof b);"
        choices = [*intrinsics(op)]
        if formula := by_formula(op, speller, self.target):
            return alternatives(choices, formula)
        if not given[0].buffer and (expression := _with_operators(op, speller)):
            choices.append((GNU, returning(expression)))
        return alternatives(choices, _by_lanes(op, speller))
