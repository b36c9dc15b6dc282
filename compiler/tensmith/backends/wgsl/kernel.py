"""What a WGSL kernel has that no template says: its arrays, and barriers that are seen to be
reached by all threads or none."""

from __future__ import annotations

from collections.abc import Sequence

from tensmith.backends.source.kernel import KernelPrinter
from tensmith.backends.source.language import Speller, Term, is_primary
from tensmith_dialect.ir import Block, Function, Op, Value
from tensmith_dialect.ops import definition_of
from tensmith_dialect.ops.legal import in_memory
from tensmith_dialect.ops.loop import THREAD
from tensmith_dialect.types import I1, element_in

from .memory import Layout


def _has_barrier(op: Op) -> bool:
    return any(x.name == "loop.barrier" for region in op.regions for x in region.walk())


def _plainly_uniform(layout: Layout) -> set[Value]:
    """Values that WGSL's uniformity analysis is sure to find the same in all threads."""
    found = {x for x, use in layout.uses.items() if not use.written}
    found -= {x for x in found if x.op is not None and x.op.name == "loop.alloc"}
    for op in layout.kernel.body.walk():
        if op.name == "loop.range" and _has_barrier(op):
            found.add(op.regions[0].arguments[0])
        elif op.name == "loop.size":
            found.update(op.results if op["name"] != THREAD else ())
        elif not definition_of(op.name).effects and found.issuperset(op.operands):
            found.update(op.results)
    return found


class WgslPrinter(KernelPrinter):
    def __init__(self, function: Function, symbol: str, speller: Speller) -> None:
        super().__init__(function, symbol, speller)
        self.layout = Layout(function, symbol)
        self.outside += self.layout.outside
        self.lines += self.layout.inside
        self.uniform = _plainly_uniform(self.layout)
        self.repeats_barrier: set[Block] = set()

    def allocate(self, op: Op, operands: list[Term]) -> Term:
        return self.buffer(op.result, op.name, self.layout.roots[op.result])

    def instruction(self, op: Op, operands: list[Term]) -> Sequence[Term]:
        if op.name == "loop.barrier":
            self.lines += ["storageBarrier();"] * self.layout.rereads_storage
            self.lines.append("workgroupBarrier();")
            return []
        if op.name not in ("loop.read", "loop.write"):
            return super().instruction(op, operands)
        place = self.layout.places[self.layout.roots[op.operands[0]]]
        element = element_in(in_memory(element_in(op.operands[0].type)))
        # A constant index out of bounds is an error, even in code that never runs.
        if (at := operands[0]).number is not None and at.number < 0:
            operands[0] = self.declare(self.language.variable, at)
        texts = [x.text if place.is_plain else self.primary(x).text for x in operands]
        if op.results:
            x = Term(place.read(element, *texts), op.result.type)
            return [self.declare(self.language.constant, x, op.result.name)]
        self.lines += place.write(element, *texts)
        return []

    def primary(self, x: Term) -> Term:
        return x if is_primary(x.text) and "(" not in x.text else self.named(x)

    # The recipes let all threads reach a barrier or none, but a browser wants to see that.

    def agreed(self, value: Value, x: Term) -> Term:
        if value in self.uniform:
            return x
        call = (
            f"agreed(u32({x.text}), thread) != 0u" if x.type is I1 else f"agreed({x.text}, thread)"
        )
        return self.declare(self.language.constant, Term(call, x.type), "agreed")

    def branch(self, op: Op, condition: Term) -> list[Term]:
        if _has_barrier(op):
            condition = self.agreed(op.operands[0], condition)
        return super().branch(op, condition)

    def loop(self, op: Op, operands: list[Term]) -> list[Term]:
        if _has_barrier(op) and op.name == "loop.range":
            operands[:2] = map(self.agreed, op.operands[:2], operands)
        elif _has_barrier(op):
            self.repeats_barrier.add(op.regions[0])
        return super().loop(op, operands)

    def block(self, block: Block) -> list[Term]:
        yielded = super().block(block)
        if block in self.repeats_barrier:
            yielded[0] = self.agreed(block.ops[-1].operands[0], yielded[0])
        return yielded
