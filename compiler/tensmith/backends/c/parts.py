"""Vectors as C holds them: one that is no single register is a struct of two parts.

gcc keeps a wider vector in memory, compares and shuffles it lane by lane, and has none whose
length is no power of two. So an op on such a vector is the same op on each part.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tensmith.backends.source.language import Speller, Term
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.legal import as_pointer
from tensmith_dialect.types import I1, I32, I64, Type, VectorType, element_in, lanes_in, with_lanes

from .bodies import parameters, returning, types_in


def halves(type: Type) -> tuple[Type, Type]:
    """The first has the greatest power of two that leaves a rest."""
    low = 1 << (lanes_in(type) - 1).bit_length() - 1
    return with_lanes(element_in(type), low), with_lanes(element_in(type), lanes_in(type) - low)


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

    def by_halves(self, op: Op) -> str:
        """The body of an op whose lanes are independent."""
        low, high = self._half(op, 0), self._half(op, 1)
        if not op.results:
            return f"{low}\n{high}"
        type = op.result.type
        return returning(self.join(type, *map(Term, (low, high), halves(type))))

    def _half(self, op: Op, side: int) -> str:
        """It may be one lane, and no access to a scalar takes a mask."""
        given, results = parameters(op), [halves(x.type)[side] for x in op.results]
        terms = [self.split(x)[side] if lanes_in(x.type) > 1 else x for x in given]
        mask = terms.pop().text if given[0].buffer and terms[-1].type is I1 else None
        types = [x.type for x in terms]
        if given[0].buffer:
            if side and lanes_in(given[0].type) == 1:
                terms[0] = Term(f"i + {lanes_in(halves(types_in(op)[1])[0])}", I64)
            terms[0] = replace(terms[0], buffer=given[0].buffer)
            types[0] = replace(as_pointer(op.operands[0].type), lanes=lanes_in(terms[0].type))
        text = self.speller.spell(Op(op.name, [*map(Value, types)], op.attributes, results), terms)
        if mask is None:
            return text
        return f"{mask} ? {text} : 0" if results else f"if ({mask}) {text}"
