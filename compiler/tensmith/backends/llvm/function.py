"""One legal kernel as LLVM IR: control flow and memory. A subclass supplies the device's ABI."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import ClassVar

from tensmith.backends.legalize.translate import translate
from tensmith.targets import Target
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Block, Function, Module, Op, Value
from tensmith_dialect.ops.legal import as_pointer, in_memory
from tensmith_dialect.types import I64, element_in, lanes_in

from .instructions import instruction
from .text import (
    Body,
    bytes_literal,
    llvm_type,
    mangled,
    scalar_literal,
    splat_literal,
    vector_literal,
)


class FunctionEmitter:
    spaces: ClassVar[Mapping[str, int]] = {}  # LLVM's address spaces, where they are not 0

    def __init__(
        self, function: Function, symbol: str, target: Target, declarations: dict[str, None]
    ) -> None:
        self.function, self.symbol, self.target = function, symbol, target
        self.body = Body(declarations)
        self.values: dict[Value, str] = {}
        self.sizes: dict[str, str] = {}  # each an i64

    @classmethod
    def render(cls, kernels: Iterable[tuple[str, Function]], target: Target, module: Module) -> str:
        """A module with each kernel under its symbol."""
        declarations: dict[str, None] = {}
        functions = [cls(kernel, symbol, target, declarations).text() for symbol, kernel in kernels]
        return "\n".join([f'target triple = "{target.triple}"', *declarations, *functions, ""])

    def header(self) -> str:
        """The `define` line. It binds the buffers and sizes that the kernel is passed."""
        raise NotImplementedError

    def text(self) -> str:
        header = self.header()
        self.block(self.function.body)
        return "\n".join([f"{header} {{", "entry:", *self.body.lines, "ret void", "}"])

    def block(self, block: Block) -> list[str]:
        """Emits a block's ops, and gives what its terminator yields."""
        return translate(block, self.values, self.op)

    def op(self, op: Op, operands: Sequence[str]) -> list[str]:
        body = self.body
        match op.name:
            case "loop.offset":
                pointer, by = op.operands
                element = llvm_type(in_memory(element_in(pointer.type)))
                step = f"{self.pointer(pointer)} {operands[0]}, {llvm_type(by.type)} {operands[1]}"
                return [body.value(f"getelementptr {element}, {step}")]
            case "loop.read" | "loop.write":
                return self.access(op, operands)
            case "loop.constant":
                type = op.result.type
                return [splat_literal(scalar_literal(op["value"].data, element_in(type)), type)]
            case "loop.lanes":
                return [vector_literal(op["values"], element_in(op.result.type).bits)]
            case "loop.splat" if not operands[0].startswith("%"):
                return [splat_literal(operands[0], op.result.type)]
            case "loop.bitcast" if llvm_type(op.operands[0].type) == llvm_type(op.result.type):
                return [operands[0]]
            case "loop.size":
                size, type = self.sizes[op["name"]], op.result.type
                is_whole = llvm_type(type) == llvm_type(I64)
                return [size if is_whole else body.value(f"trunc i64 {size} to {llvm_type(type)}")]
            case "loop.table":
                return [self.table(op)]
            case "loop.range" | "loop.repeat":
                return self.loop(op, operands)
            case "loop.if":
                return self.branch(op, operands[0])
        if not op.operands or len(op.results) != 1:
            raise CompileError("this target has no such instruction")
        return [body.value(instruction(body, op, operands))]

    # Control flow

    def branch(self, op: Op, condition: str) -> list[str]:
        body, label, yields = self.body, self.body.fresh("if"), []
        body.line(f"br i1 {condition}, label %{label}.0, label %{label}.1")
        for side, arm in enumerate(op.regions):
            body.line(f"{label}.{side}:")
            yielded, last = self.block(arm), body.label
            yields.append([f"[{value}, %{last}]" for value in yielded])
            body.line(f"br label %{label}.join")
        body.line(f"{label}.join:")
        return [
            body.value(f"phi {llvm_type(result.type)} {a}, {b}")
            for result, a, b in zip(op.results, *yields, strict=True)
        ]

    def loop(self, op: Op, operands: Sequence[str]) -> list[str]:
        body, label, (region,) = self.body, self.body.fresh("loop"), op.regions
        names = [f"%{body.fresh()}" for _ in region.arguments]
        self.values.update(zip(region.arguments, names, strict=True))
        counted, initial, enter = op.name == "loop.range", list(operands), None
        if counted:
            index, stop = llvm_type(op.operands[0].type), initial.pop(1)
            if "%" in initial[0] + stop or int(initial[0]) >= int(stop):
                enter = body.value(f"icmp slt {index} {initial[0]}, {stop}")
        entering = (
            f"i1 {enter}, label %{label}, label %{label}.after" if enter else f"label %{label}"
        )
        before = body.label
        body.line(f"br {entering}", f"{label}:")
        top, yielded = len(body.lines), self.block(region)
        if counted:
            yielded.insert(0, body.value(f"add nsw {index} {names[0]}, {op['step']}"))
        again = body.value(f"icmp slt {index} {yielded[0]}, {stop}") if counted else yielded.pop(0)
        latch = body.label
        merges = [
            f"phi {llvm_type(argument.type)} [{first}, %{before}], [{later}, %{latch}]"
            for argument, first, later in zip(region.arguments, initial, yielded, strict=True)
        ]
        body.lines[top:top] = (f"{name} = {phi}" for name, phi in zip(names, merges, strict=True))
        body.line(f"br i1 {again}, label %{label}, label %{label}.after", f"{label}.after:")
        return [body.value(phi) for phi in merges[counted:]] if enter else yielded[counted:]

    # Memory

    def pointer(self, value: Value) -> str:
        """The LLVM type of a pointer or a buffer."""
        type = as_pointer(value.type)
        scalar = f"ptr addrspace({self.spaces[type.space]})" if type.space in self.spaces else "ptr"
        return scalar if type.lanes == 1 else f"<{type.lanes} x {scalar}>"

    def table(self, op: Op) -> str:
        data, name = op["value"].array().tobytes(), f"@{self.symbol}_{self.body.fresh('table')}"
        space = self.pointer(op.result).removeprefix("ptr")
        value = f"[{len(data)} x i8] {bytes_literal(data)}"
        self.body.declarations[f"{name} = private{space} constant {value}, align 16"] = None
        return name

    def access(self, op: Op, operands: Sequence[str]) -> list[str]:
        body, reads, align = self.body, bool(op.results), op["align"]
        type, pointer = (op.result if reads else op.operands[1]).type, self.pointer(op.operands[0])
        spelled, is_masked = llvm_type(type), len(operands) > (1 if reads else 2)
        if not is_masked and reads:
            return [body.value(f"load {spelled}, {pointer} {operands[0]}, align {align}")]
        if not is_masked:
            body.line(f"store {spelled} {operands[1]}, {pointer} {operands[0]}, align {align}")
            return []
        place = as_pointer(op.operands[0].type)
        kind, space = "load" if reads else "store", f"p{self.spaces.get(place.space, 0)}"
        if place.lanes > 1:
            kind, space = "gather" if reads else "scatter", f"v{place.lanes}{space}"
        name = f"llvm.masked.{kind}.{mangled(type)}.{space}"
        where = (
            (f"{pointer} align {align}", operands[0]),
            (f"<{lanes_in(type)} x i1>", operands[-1]),
        )
        if reads:
            return [body.value(body.call(spelled, name, *where, (spelled, "zeroinitializer")))]
        body.line(body.call("void", name, (spelled, operands[1]), *where))
        return []
