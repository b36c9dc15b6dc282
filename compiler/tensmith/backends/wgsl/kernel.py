"""What a WGSL kernel has that no template says: its arrays, and indices in pairs of words."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tensmith.backends.source.kernel import KernelPrinter
from tensmith.backends.source.language import Speller, Term, is_primary
from tensmith.backends.source.uses import root_of
from tensmith_dialect.ir import Function, Op
from tensmith_dialect.ops.legal import in_memory
from tensmith_dialect.ops.loop import TASK, THREAD
from tensmith_dialect.types import I32, I64, UI32, element_in

from .memory import ACCESSES, Layout


class WgslPrinter(KernelPrinter):
    def __init__(self, function: Function, symbol: str, speller: Speller) -> None:
        super().__init__(function, symbol, speller)
        self.layout = Layout(function, symbol)
        self.outside += self.layout.outside
        self.lines += self.layout.inside

    def op(self, op: Op, operands: list[Term]) -> Sequence[Term]:
        results = super().op(op, operands)
        if op.name == "loop.size" and op["name"] in (TASK, THREAD) and op.result.type is I64:
            return [self.speller.apply("convert", I64, Term(results[0].text, UI32))]
        return results

    def advance(self, counter: Term, step: int) -> str:
        if counter.type is not I64:
            return super().advance(counter, step)
        by = self.speller.integer(step, I64)
        return f"{counter.text} = {self.speller.apply('add', I64, counter, by).text}"

    def allocate(self, op: Op, operands: list[Term]) -> Term:
        return self.buffer(op.result, op.name)

    def instruction(self, op: Op, operands: list[Term]) -> Sequence[Term]:
        if op.name == "loop.barrier":
            self.lines += ["storageBarrier();"] * self.layout.rereads_storage
            self.lines.append("workgroupBarrier();")
            return []
        if op.name not in ACCESSES:
            return super().instruction(op, operands)
        place = self.layout.places[root_of(op.operands[0])]
        element = element_in(in_memory(element_in(op.operands[0].type)))
        # A constant index out of bounds is an error, even in code that never runs.
        at = replace(operands[0], buffer="")
        if at.number is not None and at.number < 0:
            at = self.declare(self.language.variable, at)
        operands[0] = self.speller.apply("convert", I32, at) if at.type is I64 else at
        texts = [x.text if place.is_plain else self.primary(x).text for x in operands]
        if op.name == "loop.atomic":
            old = self.declare(self.language.unset, Term("", op.result.type), "old")
            self.lines += place.join(op["kind"], element_in(op.result.type), old.text, *texts)
            return [old]
        if op.results:
            x = Term(place.read(element, *texts), op.result.type)
            return [self.declare(self.language.constant, x, op.result.name)]
        self.lines += place.write(element, *texts)
        return []

    def primary(self, x: Term) -> Term:
        return x if is_primary(x.text) and "(" not in x.text else self.named(x)
