"""Where a kernel's buffers lie in WGSL's arrays, and how an element is read and written there.

An array has one type, of 32 bits or more, and a kernel binds at most eight. A buffer that has its
array to itself, and is only seen as one such type, is plain. Any other lies in 32-bit words. Those
are atomic for `loop.atomic`, or if neighbours may each write a part of one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tensmith.backends.legalize.shared_memory import allocated_bytes
from tensmith.backends.source.uses import WRITES, root_of
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Function, Value
from tensmith_dialect.ops.legal import as_pointer, in_memory
from tensmith_dialect.types import F32, BufferType, DType, element_in
from tensmith_runtime.webgpu.interface import MOST_BINDINGS, MOST_NUMBERS, Binding

from .language import FIRST_SIZE, WGSL, launch_number

ACCESSES = ("loop.read", *WRITES)


@dataclass(frozen=True)
class Place:
    """A buffer in an array. Offsets and values are text, and have to be primary expressions."""

    array: str
    is_plain: bool
    is_atomic: bool = False
    start: str = ""  # its first word, unless that is 0

    def _word(self, at: str) -> str:
        return f"{self.array}[{self.start} + {at}]" if self.start else f"{self.array}[{at}]"

    def _load(self, at: str) -> str:
        return f"atomicLoad(&{self._word(at)})" if self.is_atomic else self._word(at)

    def _store(self, at: str, x: str) -> str:
        word = self._word(at)
        return f"atomicStore(&{word}, {x});" if self.is_atomic else f"{word} = {x};"

    def read(self, element: DType, at: str) -> str:
        if self.is_plain or element.bytes == 4:
            is_word = not self.is_plain and element is F32
            return f"bitcast<f32>({self._load(at)})" if is_word else self._load(at)
        if element.bytes == 8:
            return f"vec2u({self._load(f'2u * {at}')}, {self._load(f'2u * {at} + 1u')})"
        word, shift = _part(element, at)
        return f"({self._load(word)} >> {shift}) & {_ones(element)}"

    def write(self, element: DType, at: str, x: str) -> list[str]:
        if self.is_plain or element.bytes == 4:
            is_word = not self.is_plain and element is F32
            return [self._store(at, f"bitcast<u32>({x})" if is_word else x)]
        if element.bytes == 8:
            return [self._store(f"2u * {at}", f"{x}.x"), self._store(f"2u * {at} + 1u", f"{x}.y")]
        word, shift = _part(element, at)
        return [
            f"atomicAnd(&{self._word(word)}, ~(({x} ^ {_ones(element)}) << {shift}));",
            f"atomicOr(&{self._word(word)}, {x} << {shift});",
        ]

    def join(self, kind: str, element: DType, old: str, at: str, x: str) -> list[str]:
        """The word's value before is left in the variable `old`. An array's atomics have one
        sign, so the extremes of signed words take a loop."""
        word = f"&{self._word(at)}"
        if element.bytes != 4:
            raise CompileError(f"WGSL has no atomics of {element}")
        if kind == "add" or element.kind == "unsigned":
            return [f"{old} = atomic{kind.title()}({word}, {x});"]
        return [
            f"{old} = atomicLoad({word});",
            f"while bitcast<i32>({old}) {'<' if kind == 'max' else '>'} bitcast<i32>({x}) {{",
            f"    let swap = atomicCompareExchangeWeak({word}, {old}, {x});",
            "    if swap.exchanged { break; }",
            f"    {old} = swap.old_value;",
            "}",
        ]


def _part(element: DType, at: str) -> tuple[str, str]:
    """The word that has a narrow element, and its first bit there."""
    count = 4 // element.bytes
    return f"({at} >> {count // 2}u)", f"(({at} & {count - 1}u) * {element.bits}u)"


def _ones(element: DType) -> str:
    return f"{(1 << element.bits) - 1:#x}u"


@dataclass
class _Use:
    """The types as which a buffer is accessed."""

    read: set[DType] = field(default_factory=set)
    written: set[DType] = field(default_factory=set)
    is_atomic: bool = False


class Layout:
    """Of a legal kernel. The names that it declares outside the kernel start with `symbol`."""

    def __init__(self, kernel: Function, symbol: str) -> None:
        self.kernel, self.symbol = kernel, symbol
        self.uses: dict[Value, _Use] = {}
        for op in (x for x in kernel.body.walk() if x.name in ACCESSES):
            use = self.uses.setdefault(root_of(op.operands[0]), _Use())
            element = element_in(in_memory(element_in(op.operands[0].type)))
            (use.written if op.name in WRITES else use.read).add(element)
            use.is_atomic |= op.name == "loop.atomic"
        self.places: dict[Value, Place] = {}
        self.bindings: list[Binding] = []
        self.outside: list[str] = []  # the declarations ahead of the kernel,
        self.inside: list[str] = []  # and those at its start
        self._numbers = FIRST_SIZE + 2 * len(kernel.attributes.get("loop.sizes", ()))
        tables = self._in("table")
        for group in self._groups(MOST_BINDINGS - bool(tables)):
            self._bind(group)
        if tables:
            self._bind_tables(tables)
        for at, buffer in enumerate([*self._in("shared"), *self._in("private")]):
            self._allocate(buffer, at)
        if self._numbers > MOST_NUMBERS:
            raise CompileError(
                f"a WGSL kernel has {MOST_NUMBERS} words for its sizes and the places of its "
                f"tensors, and this one needs {self._numbers}",
                kernel.location,
            )

    @property
    def rereads_storage(self) -> bool:
        """Whether threads may pass values to each other through a tensor."""
        return any(self.uses[x].read and self.uses[x].written for x in self._in("global"))

    def _in(self, space: str) -> list[Value]:
        return [x for x in self.uses if as_pointer(x.type).space == space]

    def _groups(self, room: int) -> Iterator[list[Value]]:
        """The tensors of each binding. The host copies those that share one: the smallest."""
        tensors = [x for x in self.kernel.arguments if x in self.uses]
        rest: list[Value] = []
        if len(tensors) > room:
            by_size = sorted(tensors, key=lambda x: (-_rough_bytes(x), not self.uses[x].written))
            kinds = {bool(self.uses[x].written) for x in by_size[room - 1 :]}
            rest = by_size[room - len(kinds) :]
        yield from ([x] for x in tensors if x not in rest)
        for writes in False, True:
            if group := [x for x in tensors if x in rest and bool(self.uses[x].written) == writes]:
                yield group

    def _form(self, buffers: Sequence[Value], array: str) -> tuple[str, Place]:
        """The type of the array's elements, and the place at its start."""
        uses = [self.uses[x] for x in buffers]
        first, *others = {element for use in uses for element in use.read | use.written}
        is_atomic = any(use.is_atomic or any(x.bytes < 4 for x in use.written) for use in uses)
        if len(buffers) == 1 and not others and first.bytes >= 4 and not is_atomic:
            return WGSL.types[first], Place(array, is_plain=True)
        return "atomic<u32>" if is_atomic else "u32", Place(array, False, is_atomic)

    def _declare(self, array: str, type: str, binding: Binding) -> None:
        where = f"@group(1) @binding({len(self.bindings)})"
        access = "read_write" if binding.writes else "read"
        self.outside.append(f"{where} var<storage, {access}> {array}: array<{type}>;")
        self.bindings.append(binding)

    def _bind(self, tensors: Sequence[Value]) -> None:
        positions = tuple(map(self.kernel.arguments.index, tensors))
        writes, is_shared = bool(self.uses[tensors[0]].written), len(tensors) > 1
        stem = ("out" if writes else "in") + ("s" if is_shared else str(positions[0]))
        type, place = self._form(tensors, f"{self.symbol}_{stem}")
        self._declare(place.array, type, Binding(positions, writes))
        for tensor in tensors:
            start = launch_number(self._numbers) if is_shared else ""
            self.places[tensor] = Place(place.array, place.is_plain, place.is_atomic, start)
            self._numbers += is_shared

    def _bind_tables(self, tables: Sequence[Value]) -> None:
        """In the code they would be copied to each thread, and an FFT's are too long for that."""
        array, data = f"{self.symbol}_tables", b""
        for table in tables:
            assert table.op is not None
            self.places[table] = Place(array, False, start=f"{len(data) // 4}u")
            data += table.op["value"].array().tobytes()
            data += bytes(-len(data) % 4)
        self._declare(array, "u32", Binding((), table=data or bytes(4)))

    def _allocate(self, buffer: Value, number: int) -> None:
        assert buffer.op is not None
        length, element = max(allocated_bytes(buffer.op), 16), element_in(buffer.type)
        if as_pointer(buffer.type).space == "private":  # a narrow element takes a word
            type, count = WGSL.types[element_in(in_memory(element))], length // element.bytes
            self.places[buffer] = place = Place(f"private{number}", is_plain=True)
            self.inside.append(f"var {place.array}: array<{type}, {count}>;")
            return
        type, place = self._form([buffer], f"{self.symbol}_shared{number}")
        self.places[buffer], count = place, length // (8 if type == "vec2u" else 4)
        self.outside.append(f"var<workgroup> {place.array}: array<{type}, {count}>;")


def _rough_bytes(buffer: Value) -> int:
    assert isinstance(buffer.type, BufferType)
    return sizes.limit(buffer.type.count) * buffer.type.element.bytes
