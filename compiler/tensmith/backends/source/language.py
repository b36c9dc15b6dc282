"""A language is a record of spellings. A `Speller` looks them up and fills them in.

An op's spelling is found under its name and, from the most particular on, its types:
`shr.i8`, `shr.signed`, `shr.integer`, `shr`. A vector is just `vector`. A conversion has both
types, as in `convert.float.i32`. A comparison's kind, or the space of the memory that an op
touches, may come first, as in `compare.lt.signed` and `read.shared.f32`.

A spelling is a template with these fields:

    $a $b $c       the operands, also as $x0, $x1, ..., and all of them as $operands
    $sa $sb        the same, read as signed if their type is
    $i $j          for a pointer: $a or $b is its buffer, and this the offset in elements
    $T $A          the types of the result and of the first operand, or of what that points to
    $S             the result's type, signed if it is
    $name          an attribute of that name

Integers are declared unsigned, because only those wrap in C. An op with no result or with several
is spelled as a statement, and finds its variables in $y0, $y1 and so on.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Function, Op, Value
from tensmith_dialect.ops.legal import as_pointer, in_memory
from tensmith_dialect.types import (
    I1,
    NARROW,
    BufferType,
    DType,
    PointerType,
    Type,
    VectorType,
    element_in,
    with_lanes,
)

_FIELD = re.compile(r"\$(?:\{(\w+)\}|(\w+))")
_REAL = re.compile(r"-?[0-9][\w.+-]*")
WORD = re.compile(r"[A-Za-z_]\w*")
_BRACKETED = re.compile(r"\([^()\[\]]*\)|\[[^()\[\]]*\]")
# With each pair of brackets as a `#`: a name, a number or a call, perhaps after a cast.
_PRIMARY = re.compile(r"[\w.#]+(<[\w, ]+>#)?")
_STARTS, _ENDS = re.compile(r"(^|[(\[{,]|[^=!<>]=|return) *$"), re.compile(r" *($|[)\]},;])")
_PARAMETERS = "abcdefgh"
# The other operand gives a small number its type.
_MIXING = {"add", "sub", "mul", "div", "rem", "and", "or", "xor", "compare", "offset"}


@dataclass(frozen=True)
class Term:
    """A value as an expression. For a pointer that is the offset into `buffer`."""

    text: str
    type: Type
    number: int | None = None  # if it is an integer's literal
    buffer: str = ""
    negated: Term | None = None  # if that is simpler

    @property
    def is_literal(self) -> bool:
        return not self.buffer and (self.number is not None or bool(_REAL.fullmatch(self.text)))


@dataclass(frozen=True)
class Helper:
    """The statements of a function, whose call is the spelling. Only here may a field stand twice.
    It is passed the operands, and for a pointer the buffer and then the offset."""

    body: str


Spelling: TypeAlias = "str | Helper | Callable[[Op, Speller], str | Helper]"


class Parameter(NamedTuple):
    name: str
    type: str  # of an element
    value: Value
    is_written: bool


class Head(NamedTuple):
    """What a kernel is passed, under the names that its body uses."""

    symbol: str
    function: Function
    buffers: Sequence[Parameter]
    sizes: Sequence[str]
    task: str
    thread: str  # these two are empty where the body does not use them


@dataclass(frozen=True)
class Language:
    name: str
    prelude: str
    types: Mapping[DType, str]
    # (number, element, whether it is to be signed, whether its context gives it a type)
    integer: Callable[[int, DType, bool, bool], str]
    real: Callable[[np.floating], str]
    # A kernel up to its opening brace, and then the statements that give `Head`'s names.
    head: Callable[[Head], Sequence[str]]
    spellings: Mapping[str, Spelling]
    # Types and functions by name. Those that the code mentions are printed ahead of it.
    definitions: Mapping[str, str] = field(default_factory=dict)
    # Buffers in these spaces are declared outside the kernel, and have its symbol in their names.
    outer_spaces: tuple[str, ...] = ("table",)
    thread: str = "thread"  # the name of a thread's number in its block

    signed: str = "($S)$a"
    constant: str = "const $T $name = $a;"
    variable: str = "$T $name = $a;"
    unset: str = "$T $name;"
    counted_loop: str = "for ($T $name = $a; $test; $step) {"
    endless_loop: str = "for (;;) {"
    parameter: str = "$T $name"
    function: str = "static inline $T $name($parameters) {"
    procedure: str = "static inline void $name($parameters) {"
    # Defines the type $T, of $lanes elements $E and so many $bytes. A function gives that template
    # for a type and whether it is to be signed.
    vector: str | Callable[[VectorType, bool, Speller], str] = ""


def is_primary(text: str) -> bool:
    """Whether an expression can stand as an operand without parentheses."""
    count = 1
    while count:
        text, count = _BRACKETED.subn("#", text)
    return _PRIMARY.fullmatch(text) is not None


def filled(template: str, /, **fields: object) -> str:
    """A `Term` gets parentheses unless it is primary, or stands by itself, as an argument does."""

    def substitute(match: re.Match[str]) -> str:
        given = fields[match[1] or match[2]]
        given = given() if callable(given) else given
        if not isinstance(given, Term):
            return str(given)
        alone = _STARTS.search(template, 0, match.start()) and _ENDS.match(template, match.end())
        is_number = given.number is not None and not template[: match.start()].endswith("-")
        return given.text if alone or is_number or is_primary(given.text) else f"({given.text})"

    return _FIELD.sub(substitute, template)


def indented(text: str) -> str:
    return "\n".join(line if line.startswith("#") else f"    {line}" for line in text.splitlines())


def is_memory(type: Type) -> bool:
    return isinstance(type, BufferType | PointerType)


def _classes(type: Type) -> list[str]:
    if isinstance(type, VectorType):
        return ["vector", ""]
    element = element_in(type)
    if element in NARROW:  # these are only bits, until they are converted
        return [element.name, "half", ""]
    return [element.name, element.kind, *["integer"] * element.is_integer, ""]


def _keys(op: Op) -> Iterator[str]:
    name, values = op.name.removeprefix("loop."), (*op.operands, *op.results)
    memory = [as_pointer(x.type).space for x in values if is_memory(x.type)]
    registers = [x.type for x in values if not is_memory(x.type)]
    if name in ("convert", "bitcast"):
        types = registers
    elif name in ("alloc", "table", "view", "select", "splat", "pack"):
        types = [op.result.type]
    else:
        types = [op.results[0].type] if memory and op.results else registers[:1]
    first = [op["kind"]] if name == "compare" else memory[:1]
    for parts in itertools.product([*first, ""], *map(_classes, types)):
        yield ".".join(filter(None, (name, *parts)))


class Speller:
    """Spells the ops of one source file, and collects the definitions that they need."""

    def __init__(self, language: Language) -> None:
        self.language, self.definitions = language, dict(language.definitions)
        self._helpers: dict[tuple[str, str], str] = {}

    # Types and numbers

    def type(self, type: Type, signed: bool = False) -> str:
        """For memory, that of an element."""
        element = element_in(in_memory(element_in(type)) if is_memory(type) else type)
        if element not in self.language.types:
            raise CompileError(f"{self.language.name} has no {element}")
        scalar = (
            element.name if signed and element.kind == "signed" else self.language.types[element]
        )
        if not isinstance(type, VectorType):
            return scalar
        name, length = f"{scalar}x{type.lanes}", type.lanes * element.bytes
        if name not in self.definitions:
            fields = {"T": name, "E": scalar, "lanes": type.lanes, "bytes": length}
            template = self.language.vector
            template = template(type, signed, self) if callable(template) else template
            self.definitions[name] = filled(template, **fields)
        return name

    def integer(self, number: int, element: DType) -> Term:
        if element is I1:
            return Term("true" if number else "false", element, number)
        negated = self.integer(-number, element) if element.limits[0] < number < 0 else None
        text = self.language.integer(number, element, False, False)
        return Term(text, element, number, negated=negated)

    def literal(self, data: bytes, element: DType) -> Term:
        if element.is_float and element not in NARROW:
            self.type(element)
            return Term(self.language.real(np.frombuffer(data, element.dtype)[0]), element)
        return self.integer(
            int.from_bytes(data, "little", signed=element.kind == "signed"), element
        )

    def _view(self, x: Term, signed: bool, bare: bool) -> Term:
        element = element_in(x.type)
        signed = signed and element.kind == "signed"
        if x.number is not None and element is not I1:
            return replace(x, text=self.language.integer(x.number, element, signed, bare))
        if not signed:
            return x
        return Term(filled(self.language.signed, a=x, S=self.type(x.type, signed=True)), x.type)

    # Ops

    def spelling(self, op: Op) -> str | Helper:
        spellings = self.language.spellings
        found = next((spellings[key] for key in _keys(op) if key in spellings), None)
        if found is None:
            raise CompileError(f"{self.language.name} has no such instruction: {next(_keys(op))}")
        return found(op, self) if callable(found) else found

    def spell(self, op: Op, operands: Sequence[Term], /, **more: object) -> str:
        """An expression, or statements. `more` are further fields."""
        spelling = self.spelling(op)
        if isinstance(spelling, str):
            return filled(spelling, **{**self._fields(op, operands), **more})
        passed = [part for x in operands for part in (x.buffer, x.text) if part]
        call = f"{self._helper(op, spelling, operands)}({', '.join(passed)})"
        return call if op.results else f"{call};"

    def apply(self, name: str, result: Type, *operands: Term, **attributes: object) -> Term:
        """`loop.<name>`, for a spelling that builds on others."""
        op = Op(f"loop.{name}", [Value(x.type) for x in operands], attributes, [result])
        return Term(self.spell(op, operands), result)

    def sum(self, a: Term, b: Term) -> Term:
        """Of integers, as a difference where a person would write one."""
        for x, y in (a, b), (b, a):
            if y.negated:
                return self.apply("sub", a.type, x, y.negated)
        return self.apply("add", a.type, a, b)

    def product(self, a: Term, b: Term) -> Term:
        factor, x = (a, b) if a.negated else (b, a)
        if factor.number is None or not factor.negated:
            return self.apply("mul", a.type, a, b)
        negated = x if factor.number == -1 else self.apply("mul", a.type, factor.negated, x)
        zero = self.integer(0, element_in(a.type))
        return replace(self.apply("sub", a.type, zero, negated), negated=negated)

    def _fields(self, op: Op, operands: Sequence[Term]) -> dict[str, object]:
        name = op.name.removeprefix("loop.")
        fields: dict[str, object] = {**op.attributes}
        fields["operands"] = ", ".join(x.text for x in operands)
        if op.results:
            fields["T"] = self.type(op.results[0].type)
            fields["S"] = lambda: self.type(op.results[0].type, signed=True)
        if operands:
            fields["A"] = self.type(op.operands[0].type)
        for at, x in enumerate(operands):
            letter = _PARAMETERS[at : at + 1]
            if x.buffer:
                fields[letter], fields["ij"[at]] = x.buffer, self._view(x, False, True)
                continue
            mixes = name in _MIXING or (name in ("shl", "shr") and at == 1)
            bare = mixes and operands[1 - at].number is None
            fields[letter] = fields[f"x{at}"] = self._view(x, False, bare)
            fields[f"s{letter}"] = lambda x=x, bare=bare: self._view(x, True, bare)
        return fields

    def _helper(self, op: Op, helper: Helper, operands: Sequence[Term]) -> str:
        language, parameters, terms = self.language, list[str](), list[Term]()
        for at, x in enumerate(operands):
            name = _PARAMETERS[at]
            if x.buffer:
                const = "const " * (op.name != "loop.write" and at == 0)
                parameters.append(f"{const}{self.type(op.operands[at].type)} *{name}")
            terms.append(Term("ij"[at], x.type, None, name) if x.buffer else Term(name, x.type))
            parameters.append(filled(language.parameter, T=self.type(x.type), name=terms[-1].text))
        fields = {**self._fields(op, terms), "parameters": ", ".join(parameters), "name": "\0"}
        head = language.function if op.results else language.procedure
        text = filled(f"{head}\n{indented(helper.body)}\n}}", **fields)
        if (key := (stem := self._stem(op), text)) not in self._helpers:
            names = (f"{stem}_v{count}" if count > 1 else stem for count in itertools.count(1))
            self._helpers[key] = name = next(x for x in names if x not in self.definitions)
            self.definitions[name] = text.replace("\0", name)
        return self._helpers[key]

    def _stem(self, op: Op) -> str:
        def spelled(type: Type) -> str:
            name = element_in(type).name.replace("ui", "u")
            return f"{name}x{type.lanes}" if isinstance(type, VectorType) else name

        name = op.attributes.get("kind", op.name.removeprefix("loop."))
        registers = [x.type for x in (*op.operands, *op.results) if not is_memory(x.type)]
        if name in ("convert", "bitcast"):
            return ("_from_" if name == "convert" else "_of_").join(map(spelled, registers[::-1]))
        typed = registers[-1:] if name in ("select", "read", "splat", "pack") else registers[:1]
        return "_".join([name, *map(spelled, typed)])

    def needed_by(self, code: str) -> list[str]:
        """The definitions that `code` mentions, each after those that it mentions itself."""
        seen, found = set[str](), list[str]()

        def visit(text: str) -> None:
            for word in dict.fromkeys(WORD.findall(text)):
                if word in self.definitions and word not in seen:
                    seen.add(word)
                    visit(self.definitions[word])
                    found.append(self.definitions[word])

        visit(code)
        return found


def scalar_op(op: Op) -> Op:
    """The op that one lane of an elementwise op computes."""
    operands = [Value(with_lanes(element_in(x.type), 1)) for x in op.operands]
    return Op(op.name, operands, op.attributes, [element_in(x.type) for x in op.results])
