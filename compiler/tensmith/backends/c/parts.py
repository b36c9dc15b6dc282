"""Vectors as C holds them: one that is no single register is a struct of two parts.

gcc keeps a wider vector in memory, compares and shuffles it lane by lane, and has none whose
length is no power of two. So an op on such a vector is the same op on each part.
"""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tensmith.backends.source.language import Speller, Term, is_memory
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.legal import as_pointer
from tensmith_dialect.types import I1, I32, I64, Type, VectorType, element_in, lanes_in, with_lanes

GNU = "TENSMITH_VECTORS"
_WIDTH = 92  # of a helper's line, before it is indented


def halves(type: Type) -> tuple[Type, Type]:
    """The first has the greatest power of two that leaves a rest."""
    low = 1 << (lanes_in(type) - 1).bit_length() - 1
    return with_lanes(element_in(type), low), with_lanes(element_in(type), lanes_in(type) - low)


def parameters(op: Op) -> list[Term]:
    """The operands, under the names that they have in a helper."""
    return [
        Term("i", with_lanes(I64, as_pointer(x.type).lanes), buffer=name)
        if is_memory(x.type)
        else Term(name, x.type)
        for name, x in zip("abc", op.operands, strict=False)
    ]


def types_in(op: Op) -> list[Type]:
    return [*(x.type for x in parameters(op)), *(x.type for x in op.results)]


def lane_of(x: Term, at: object) -> Term:
    element = element_in(x.type)
    return Term(f"LANE({x.text}, {at})" + " != 0" * (element is I1), element)


def as_lane(x: Term) -> str:
    return f"-(i32)({x.text})" if x.type is I1 else x.text


def returning(expression: str) -> str:
    return textwrap.fill(
        f"return {expression};",
        _WIDTH,
        subsequent_indent="    ",
        break_on_hyphens=False,
        break_long_words=False,
    )


def alternatives(choices: Sequence[tuple[str, str]], otherwise: str) -> str:
    """Each choice is a condition of the preprocessor, and statements."""
    if not choices:
        return otherwise
    branches = "#el".join(f"if {condition}\n{body}\n" for condition, body in choices)
    return f"#{branches}#else\n{otherwise}\n#endif"


@dataclass(frozen=True)
class Parts:
    register_bytes: int
    speller: Speller

    def is_split(self, type: Type) -> bool:
        lanes, element = lanes_in(type), I32 if element_in(type) is I1 else element_in(type)
        return lanes.bit_count() > 1 or lanes * element.bytes > self.register_bytes

    def definition(self, type: VectorType, is_signed: bool) -> str:
        def named(type: Type) -> str:
            return self.speller.type(type, is_signed)

        if self.is_split(type):
            low, high = map(named, halves(type))
            return f"typedef struct {{ {low} low; {high} high; }} $T;"
        element = "i32" if type.element is I1 else named(type.element)
        return f"typedef VECTOR_OF({element}, {type.lanes}) $T;"

    def split(self, x: Term) -> tuple[Term, Term]:
        low, high = halves(x.type)
        if self.is_split(x.type):
            return Term(f"{x.text}.low", low), Term(f"{x.text}.high", high)
        lanes, cut = range(lanes_in(x.type)), lanes_in(low)
        return self.shuffle(x, x, lanes[:cut]), self.shuffle(x, x, lanes[cut:])

    def join(self, type: Type, low: Term, high: Term) -> str:
        if self.is_split(type):
            return f"({self.speller.type(type)}){{{low.text}, {high.text}}}"
        return self.shuffle(low, high, range(lanes_in(type))).text

    def shuffle(self, a: Term, b: Term, lanes: Sequence[int]) -> Term:
        type = with_lanes(element_in(a.type), len(lanes))
        return self.speller.apply("shuffle", type, a, b, lanes=tuple(lanes))

    def registers(self, x: Term, first: int = 0) -> Iterator[tuple[Term, int]]:
        """Each with the number of its first lane."""
        if not self.is_split(x.type):
            yield x, first
            return
        low, high = self.split(x)
        yield from self.registers(low, first)
        yield from self.registers(high, first + lanes_in(low.type))

    def needs_halves(self, op: Op) -> bool:
        return any(map(self.is_split, types_in(op)))

    def by_halves(self, op: Op) -> str:
        """The body of an op whose lanes are independent."""
        given, spelled = parameters(op), []
        for side in range(2):
            terms, types = list[Term](), list[Type]()
            for x, operand in zip(given, op.operands, strict=True):
                is_vector = isinstance(x.type, VectorType)
                term = replace(self.split(x)[side], buffer=x.buffer) if is_vector else x
                if x.buffer and not is_vector and side:
                    accessed = op.result if op.results else op.operands[1]
                    term = replace(x, text=f"i + {lanes_in(halves(accessed.type)[0])}")
                pointer = (
                    replace(as_pointer(operand.type), lanes=lanes_in(term.type))
                    if x.buffer
                    else None
                )
                terms.append(term)
                types.append(pointer or term.type)
            results = [halves(x.type)[side] for x in op.results]
            spelled.append(
                self._part(Op(op.name, [*map(Value, types)], op.attributes, results), terms)
            )
        if not op.results:
            return "\n".join(spelled)
        return returning(self.join(op.result.type, *map(Term, spelled, halves(op.result.type))))

    def _part(self, op: Op, terms: Sequence[Term]) -> str:
        """A part may be one lane, and no op on scalars splats or takes a mask."""
        if op.name == "loop.splat" and lanes_in(op.result.type) == 1:
            return terms[0].text
        if terms[0].buffer and terms[-1].type is I1:
            access = self.speller.spell(
                Op(op.name, op.operands[:-1], op.attributes, [x.type for x in op.results]),
                terms[:-1],
            )
            return (
                f"{terms[-1].text} ? {access} : 0"
                if op.results
                else f"if ({terms[-1].text}) {access}"
            )
        return self.speller.spell(op, terms)

    def shuffled(self, op: Op) -> str:
        """The body of `loop.shuffle`."""
        (a, b), lanes, type = parameters(op), op["lanes"], op.result.type
        if self.is_split(type):
            cut = lanes_in(halves(type)[0])
            return returning(
                self.join(type, self.shuffle(a, b, lanes[:cut]), self.shuffle(a, b, lanes[cut:]))
            )
        registers = [*self.registers(a), *self.registers(b, lanes_in(a.type))]
        # For each lane of the result, its register and its lane in that.
        sources = [
            next((x, lane - first) for x, first in registers[::-1] if first <= lane)
            for lane in lanes
        ]
        used = [*dict.fromkeys(x for x, _ in sources)]
        if len(lanes) == 1:
            ((x, at),) = sources
            return returning(lane_of(x, at).text if lanes_in(x.type) > 1 else x.text)
        if used[0].type == type and sources == [(used[0], at) for at in range(len(lanes))]:
            return returning(used[0].text)
        portable = returning(f"VECTOR($T, {', '.join(self._lane(x, at) for x, at in sources)})")
        if len({x.type for x in used}) > 1 or lanes_in(used[0].type) == 1:
            return portable
        if len(used) > 2:
            return returning(self._blended(sources, used).text)
        picked = (used.index(x) * lanes_in(x.type) + at for x, at in sources)
        arguments = ", ".join([used[0].text, used[-1].text, *map(str, picked)])
        return alternatives([(GNU, returning(f"__builtin_shufflevector({arguments})"))], portable)

    def _lane(self, x: Term, at: int) -> str:
        return f"LANE({x.text}, {at})" if lanes_in(x.type) > 1 else as_lane(x)

    def _blended(self, sources: Sequence[tuple[Term, int]], used: Sequence[Term]) -> Term:
        """From more than two registers: each pair puts its lanes in their places."""
        count, total = len(sources), None
        for pair in (used[at : at + 2] for at in range(0, len(used), 2)):
            lanes = [pair.index(x) * lanes_in(x.type) + at if x in pair else 0 for x, at in sources]
            placed = self.shuffle(pair[0], pair[-1], lanes)
            taken = [at + count * (x in pair) for at, (x, _) in enumerate(sources)]
            total = placed if total is None else self.shuffle(total, placed, taken)
        assert total is not None
        return total
