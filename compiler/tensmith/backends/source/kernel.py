"""One legal kernel as statements: names, control flow and memory.

A value that is used once is written in place, unless that would move it into a loop or past a
write. Any other gets a name. A pointer is a buffer and an integer. WGSL has no other kind, and C
forbids one that leaves its array, as that of a masked access may.
"""

from __future__ import annotations

import contextlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tensmith.backends.legalize.translate import translate
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Block, Function, Op, Value
from tensmith_dialect.ops import definition_of
from tensmith_dialect.ops.legal import as_pointer, in_memory
from tensmith_dialect.ops.loop import TASK, THREAD
from tensmith_dialect.types import I1, I64, BufferType, DType, VectorType, element_in

from .language import WORD, Head, Parameter, Speller, Term, filled, indented, is_memory
from .uses import Uses

_LONGEST_IN_PLACE = 48  # characters, so that most lines stay under 100
_MOST_IN_PLACE = 3  # operands, likewise
_NAME = re.compile(r"[\w.]+")
_TABLE_ROW = 8
_UNUSED = Term("", I1)


class KernelPrinter:
    def __init__(self, function: Function, symbol: str, speller: Speller) -> None:
        self.function, self.symbol, self.speller = function, symbol, speller
        self.language = speller.language
        self.uses = Uses(function.body)
        self.values: dict[Value, Term] = defaultdict(lambda: _UNUSED)
        self.outside: list[str] = []
        self.lines: list[str] = []
        self.counts = Counter[str]()
        stated = [op.result.type for op in function.body.ops if op.name == "loop.size"]
        self.index: DType = element_in(stated[0]) if stated else I64
        self.sizes = {name: self.fresh(name) for name in function.attributes.get("loop.sizes", ())}
        self.places = {TASK: "", THREAD: ""}

    def text(self) -> str:
        arguments = self.function.arguments
        for x in arguments:
            is_plain = re.fullmatch(r"(in|out)\d*", x.name or "") and not self.counts[x.name or ""]
            self.counts[x.name or ""] += bool(is_plain)
            self.buffer(x, x.name if x.name and is_plain else self.fresh(x.name))
        self.block(self.function.body)
        buffers = [
            Parameter(self.values[x].buffer, self.speller.type(x.type), x, x in self.uses.written)
            for x in arguments
        ]
        sizes, places = [*self.sizes.values()], self.places.values()
        opening, *start = self.language.head(
            Head(self.symbol, self.function, buffers, sizes, *places)
        )
        return "\n".join([*self.outside, opening, *map(indented, [*start, *self.lines]), "}"])

    # Names

    def fresh(self, hint: str | None) -> str:
        """The number at its end keeps it from every keyword, macro and helper."""
        stem = "_".join(re.findall(r"[a-z][a-z0-9]*", (hint or "").lower()))[:24].rstrip("_")
        self.counts[f"{stem}_"] += 1
        return f"{stem}_{self.counts[f'{stem}_'] - 1}" if stem else f"v{self.counts['_'] - 1}"

    def declare(self, template: str, x: Term, hint: str | None = None) -> Term:
        name = self.fresh(hint)
        self.lines.append(filled(template, T=self.speller.type(x.type), name=name, a=x))
        return Term(name, x.type, None, x.buffer)

    def named(self, x: Term, hint: str | None = None) -> Term:
        is_named = x.number is not None or _NAME.fullmatch(x.text)
        return x if is_named else self.declare(self.language.constant, x, hint)

    def result(self, value: Value, x: Term) -> Term:
        """An op's result, in place or under a name."""
        is_shared = self.uses.counts[value] > 1 or value in self.uses.in_loops or value.name
        is_long = len(x.text) > _LONGEST_IN_PLACE or isinstance(x.type, VectorType)
        return self.named(x, value.name) if is_shared or is_long else x

    # Ops

    def block(self, block: Block) -> list[Term]:
        """Prints a block's ops, and gives what its terminator yields."""
        ops = [op for op in block.ops[:-1] if op in self.uses.ops]
        return translate(Block(block.arguments, [*ops, block.ops[-1]]), self.values, self.op)

    def op(self, op: Op, operands: list[Term]) -> Sequence[Term]:
        speller = self.speller
        match op.name:
            case "loop.constant" if isinstance(op.result.type, DType):
                return [speller.literal(op["value"].data, op.result.type)]
            case "loop.constant":
                scalar = speller.literal(op["value"].data, element_in(op.result.type))
                return [self.named(speller.apply("splat", op.result.type, scalar))]
            case "loop.size":
                if op["name"] in self.places:
                    self.places[op["name"]] = (
                        self.language.thread if op["name"] == THREAD else "task"
                    )
                return [Term({**self.sizes, **self.places}[op["name"]], op.result.type)]
            case "loop.offset":
                return [self.result(op.result, self.offset(*operands))]
            case "loop.alloc" | "loop.table" | "loop.view":
                return [self.allocate(op, operands)]
            case "loop.opaque" if is_memory(op.result.type):
                return [self.result(op.result, operands[0])]
            case "loop.range" | "loop.repeat":
                return self.loop(op, operands)
            case "loop.if":
                return self.branch(op, operands[0])
            case "loop.bitcast" | "loop.convert" if self.changes_nothing(op):
                return [self.result(op.result, self.retyped(operands[0], op))]
        return self.instruction(op, operands)

    def changes_nothing(self, op: Op) -> bool:
        old, new = op.operands[0].type, op.result.type
        keeps_bits = op.name == "loop.bitcast" or element_in(old).is_integer
        is_alike = element_in(old).bits == element_in(new).bits
        is_float = op.name == "loop.convert" and element_in(new).is_float
        same = self.speller.type(old) == self.speller.type(new)
        return keeps_bits and is_alike and not is_float and same

    def retyped(self, x: Term, op: Op) -> Term:
        if x.number is None:
            return Term(x.text, op.result.type)
        element = element_in(op.result.type)
        data = (x.number % (1 << 8 * element.bytes)).to_bytes(element.bytes, "little")
        return self.speller.literal(data, element)

    def instruction(self, op: Op, operands: list[Term]) -> Sequence[Term]:
        if operands and all(x.is_literal for x in operands):
            # Or the compiler would work it out, and refuse an overflow or an infinity.
            operands[0] = self.declare(self.language.constant, operands[0])
        if len(operands) > _MOST_IN_PLACE:
            operands = [*map(self.named, operands)]
        if op.name in ("loop.add", "loop.mul") and op.result.type is self.index:
            combine = self.speller.sum if op.name == "loop.add" else self.speller.product
            return [self.result(op.result, combine(*operands))]
        if len(op.results) == 1:
            x = Term(self.speller.spell(op, operands), op.result.type)
            if op.name == "loop.atomic" and not self.uses.counts[op.result]:
                self.lines.append(f"(void){x.text};")
                return [_UNUSED]
            can_wait = op.name != "loop.read" or op.result in self.uses.yielded
            if can_wait and not definition_of(op.name).effects:
                return [self.result(op.result, x)]
            return [self.declare(self.language.constant, x, op.result.name)]
        results = [self.declare(self.language.unset, Term("", x.type)) for x in op.results]
        names = {f"y{at}": x.text for at, x in enumerate(results)}
        self.lines += self.speller.spell(op, operands, **names).splitlines()
        return results

    # Memory

    def buffer(self, value: Value, name: str) -> Term:
        if as_pointer(value.type).space in self.language.outer_spaces:
            name = f"{self.symbol}_{name}"
        self.values[value] = replace(self.speller.integer(0, self.index), buffer=name)
        return self.values[value]

    def offset(self, pointer: Term, by: Term) -> Term:
        start = replace(pointer, buffer="")
        if element_in(by.type).bits != self.index.bits:
            raise CompileError(f"an offset has to be an {self.index}")
        if start.number is not None and by.number is not None:
            by = self.speller.integer(start.number + by.number, self.index)
        elif start.number != 0 or isinstance(by.type, VectorType):
            type = start.type if isinstance(start.type, VectorType) else by.type
            both = (
                x if x.type == type else self.speller.apply("splat", type, x) for x in (start, by)
            )
            by = self.speller.sum(*both)
        return replace(by, buffer=pointer.buffer)

    def allocate(self, op: Op, operands: list[Term]) -> Term:
        """Its spelling declares $name, of $count elements, and a table's $values."""
        type, speller = op.result.type, self.speller
        assert isinstance(type, BufferType)
        x = self.buffer(op.result, self.fresh(op.result.name or op.name.removeprefix("loop.")))
        fields: dict[str, object] = {"name": x.buffer}
        if isinstance(type.count, int):
            fields["count"] = max(type.count, 1)
        elif not operands:
            raise CompileError("this buffer needs a fixed size")
        if op.name == "loop.table":
            stored = element_in(in_memory(type.element))
            values = [
                speller.literal(v.tobytes(), stored).text for v in op["value"].array().ravel()
            ]
            rows = (values[at : at + _TABLE_ROW] for at in range(0, len(values), _TABLE_ROW))
            fields["values"] = "\n" + "".join(f"    {', '.join(row)},\n" for row in rows)
        is_outside = type.space in self.language.outer_spaces
        (self.outside if is_outside else self.lines).append(speller.spell(op, operands, **fields))
        return x

    # Control flow

    @contextlib.contextmanager
    def nested(self, opening: str) -> Iterator[None]:
        outer, self.lines = self.lines, []
        yield
        self.lines = [*outer, opening, *map(indented, self.lines), "}"]

    def variables(self, op: Op, template: str, initial: Sequence[Term]) -> list[Term]:
        """For those of its results that are used."""
        hint = None if op.name == "loop.if" else "carried"
        pairs = zip(op.results, initial, strict=True)
        return [
            self.declare(template, x, hint) if self.uses.counts[y] else _UNUSED for y, x in pairs
        ]

    def assign(self, variables: Sequence[Term], values: Sequence[Term]) -> None:
        """All at once: what needs the old value of an earlier variable is computed first."""
        changed: dict[str, Term] = {}
        for variable, x in zip(variables, values, strict=True):
            if variable is not _UNUSED and x.text != variable.text:
                is_stale = not changed.keys().isdisjoint(WORD.findall(x.text))
                changed[variable.text] = self.declare(self.language.constant, x) if is_stale else x
        self.lines += (f"{name} = {x.text};" for name, x in changed.items())

    def branch(self, op: Op, condition: Term) -> list[Term]:
        (then, otherwise), language = op.regions, self.language
        has_else = not self.uses.ops.isdisjoint(otherwise.ops)
        if has_else:
            results = self.variables(op, language.unset, [Term("", x.type) for x in op.results])
        else:
            results = self.variables(op, language.variable, self.block(otherwise))
        with self.nested(f"if ({condition.text}) {{"):
            self.assign(results, self.block(then))
        if has_else:
            with self.nested(f"{self.lines.pop()} else {{"):
                self.assign(results, self.block(otherwise))
        return results

    def advance(self, counter: Term, step: int) -> str:
        by = self.language.integer(step, element_in(counter.type), False, True)
        return f"{counter.text} += {by}"

    def loop(self, op: Op, operands: list[Term]) -> list[Term]:
        (region,), language, speller = op.regions, self.language, self.speller
        is_counted = op.name == "loop.range"
        carried = self.variables(op, language.variable, operands[2 * is_counted :])
        self.values.update(zip(region.arguments[is_counted:], carried, strict=True))
        if not is_counted:
            with self.nested(language.endless_loop):
                again, *yielded = self.block(region)
                again = self.declare(language.constant, again, "again")
                self.assign(carried, yielded)
                self.lines.append(f"if (!{again.text}) {{ break; }}")
            return carried
        start, stop, index = operands[0], self.named(operands[1], "stop"), region.arguments[0]
        self.values[index] = counter = Term(self.fresh(index.name or "i"), index.type)
        element = element_in(index.type)
        test = speller.apply("compare", I1, counter, stop, kind="lt").text
        first = language.integer(start.number, element, False, True) if start.number == 0 else start
        step = self.advance(counter, op["step"])
        fields = {"T": speller.type(element), "name": counter.text, "test": test, "step": step}
        with self.nested(filled(language.counted_loop, a=first, **fields)):
            self.assign(carried, self.block(region))
        return carried


def helper_body(
    ops: Sequence[Op], parameters: Mapping[Value, Term], result: Value, speller: Speller
) -> str:
    """The statements of a helper function that is written in legal loop IR."""
    body = Block([*parameters], [*ops, Op("func.return", [result], {}, ())])
    printer = KernelPrinter(Function("", body, (), ()), "", speller)
    printer.values |= parameters
    (returned,) = printer.block(body)
    return "\n".join([*printer.lines, f"return {returned.text};"])
