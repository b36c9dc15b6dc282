"""Runs some tasks of a kernel, all their threads in lockstep, so that one NumPy call serves many.

Where threads disagree about a branch or a loop's end, those that are not `active` touch no memory
and keep their carried values. In lockstep a barrier has nothing to wait for and a copy ends at
once, so a missing barrier or wait goes unnoticed here. The PTX simulator finds those.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensmith_dialect import sizes
from tensmith_dialect.errors import Error
from tensmith_dialect.ir import Block, Function, Op, Value
from tensmith_dialect.ops.block import VECTOR_BYTES
from tensmith_dialect.ops.loop import LANE, TASK, THREAD
from tensmith_dialect.sizes import Call, Size
from tensmith_dialect.types import Array, BufferType, element_in, lanes_in

from . import warps
from .memory import Pointer, Violation
from .undefined import UNWRITTEN, Marked, Register, computed, marked, marks_of, numbers_of, selected

# An op on this many elements takes NumPy twice as long as an op on one.
_ELEMENTS_PER_OP = 1024
_JOINS = {"add": np.add, "max": np.maximum, "min": np.minimum}
_MULTIPLIED, _BRANCHES = "goes to the tensor cores", "decides a branch"


class LoopFault(Error):
    """A kernel did what the loop dialect leaves undefined."""


class OutOfWork(Exception):
    """A launch has used up its `Allowance`."""


@dataclass
class Allowance:
    """The work that is left, in ops on short vectors."""

    left: float = np.inf


class Reads:
    """The reads of unwritten memory in a launch, by their marks."""

    def __init__(self, kernel: Function) -> None:
        self.kernel, self.reads = kernel, list[tuple[Op, str]]()

    def mark(self, op: Op, buffer: str) -> int:
        """Where marks run out, reads share the last."""
        if (op, buffer) not in self.reads:
            self.reads.append((op, buffer))
        return min(self.reads.index((op, buffer)) + 1, UNWRITTEN - 1)

    def fault(self, mark: int, consequence: str) -> LoopFault:
        op, buffer = self.reads[mark - 1]
        cause = f"it reads a part of %{buffer} that nothing has written, and that {consequence}"
        return LoopFault(f"{op.name}: {cause} (in @{self.kernel.name})", op.location)


class Tasks:
    def __init__(
        self,
        kernel: Function,
        tasks: Sequence[int],
        buffers: Sequence[Pointer],
        passed: Mapping[str, int],
        allowance: Allowance,
        reads: Reads,
    ) -> None:
        self.kernel, self.allowance, self.reads = kernel, allowance, reads
        self.threads: int = kernel.attributes.get("loop.threads", 1)
        self.rows = np.arange(len(tasks) * self.threads)[:, None]
        self.active: Array = np.ones((1, 1), bool)
        self.values: dict[Value, Any] = dict(zip(kernel.arguments, buffers, strict=True))
        self.names = {name: np.array([[size]]) for name, size in passed.items()}
        self.names[TASK] = np.array(tasks)[self.rows // self.threads]
        self.counters = [TASK]  # the names that say where a thread is
        if "loop.threads" in kernel.attributes:
            self.names[THREAD] = self.rows % self.threads
            self.counters.append(THREAD)

    def run(self, block: Block, arguments: Iterable[Register] = ()) -> list[Register]:
        """What the block yields."""
        values = self.values
        values.update(zip(block.arguments, arguments, strict=False))
        self.allowance.left -= len(block.ops)
        if self.allowance.left < 0:
            raise OutOfWork
        for op in block.ops[:-1]:
            try:
                results = self.op(op, *[values[operand] for operand in op.operands])
            except Violation as violation:
                raise self.fault(op, violation) from None
            for result, value in zip(op.results, results, strict=True):
                values[result] = value
                self.allowance.left -= getattr(value, "size", 0) / _ELEMENTS_PER_OP
        return [values[operand] for operand in block.ops[-1].operands]

    def fault(self, op: Op, violation: Violation) -> LoopFault:
        numbers = (self.each(self.names[name])[violation.row, 0] for name in self.counters)
        where = ", ".join(map("{} = {}".format, self.counters, numbers))
        message = f"{op.name}: {violation.message} (in @{self.kernel.name}, with {where})"
        return LoopFault(message, op.location)

    def each(self, x: Array) -> Array:
        return np.broadcast_to(x, (len(self.rows), x.shape[1]))

    def defined(self, x: Register, consequence: str) -> Array:
        if isinstance(x, Marked) and (mark := (x.marks * self.active).max()):
            raise self.reads.fault(int(mark), consequence)
        return numbers_of(x)

    def op(self, op: Op, *operands: Any) -> Sequence[Any]:
        type = op.results[0].type if op.results else None
        match op.name:
            case "loop.load" | "loop.store" | "loop.read" | "loop.write":
                return self.access(op, *operands)
            case "loop.atomic":
                return [self.atomic(op, *operands)]
            case "loop.index" | "loop.size" | "loop.holds":
                assert type is not None
                lanes = lanes_in(type)
                if op.name == "loop.holds":
                    x = self.holds(op["where"], lanes)
                elif op.name == "loop.index":
                    x = self.index(op["of"], lanes)
                else:
                    x = self.names[op["name"]]
                return [np.broadcast_to(x, (len(x), lanes)).astype(element_in(type).dtype)]
            case "loop.let":
                self.names[op["name"]] = self.defined(operands[0], "becomes an index")
            case "loop.offset":
                return [
                    operands[0].moved(self.defined(operands[1], "becomes an index").astype(int))
                ]
            case "loop.alloc" | "loop.view" | "loop.table":
                assert isinstance(type, BufferType)
                return [self.values.get(op.result) or self.buffer(op, type, *operands)]
            case "loop.for" | "loop.range":
                return self.counted(op, list(operands))
            case "loop.repeat":
                return self.repeat(op, list(operands))
            case "loop.if":
                return self.branch(op, *operands)
            case "loop.copy" | "loop.copy_bytes":
                self.copy(op, *operands)
            case "loop.barrier":
                self.together(self.threads, "block")
            case "loop.exchange" | "loop.load_matrices" | "loop.mma":
                return self.of_warp(op, *operands)
            case "loop.prefetch" | "loop.poll" | "loop.commit" | "loop.wait":
                pass
            case "loop.div" | "loop.rem" if element_in(op.result.type).is_integer:
                a, b = numbers_of(operands[0]), self.defined(operands[1], "becomes a divisor")
                if (undefined := self.active & (b == 0)).any():
                    raise Violation("it divides by 0", undefined)
                if (undefined := self.active & (b == -1) & (a == np.iinfo(a.dtype).min)).any():
                    raise Violation("its quotient overflows", undefined)
                return [computed(op, *operands)]
            case _:
                return [computed(op, *operands)]
        return ()

    # Indices

    def index(self, size: Size, lanes: int = 1) -> Array:
        total = np.zeros((1, 1), np.int64)
        for monomial, coefficient in sizes.terms(size):
            term: Any = (coefficient + 2**63) % 2**64 - 2**63
            for atom in monomial:
                term = term * self.atom(atom, lanes)
            total = total + term
        return total

    def atom(self, atom: str, lanes: int) -> Array:
        if atom == LANE:
            return np.arange(lanes)[None]
        if not isinstance(atom, Call):
            if (named := self.names[atom]).shape[1] not in (1, lanes):
                message = f"the index {atom} has {named.shape[1]} lanes, not {lanes}"
                raise Violation(message, self.active)
            return named
        if atom.function == "floordiv" and isinstance(by := atom.right, int):
            # Rounding up adds nearly the divisor, which may be nearly 2^63.
            over = int(sizes.constant_term(atom.left) >= 2**62)
            return np.asarray(self.index(atom.left - over * by, lanes) // by + over)
        a, b = self.index(atom.left, lanes), self.index(atom.right, lanes)
        if atom.function == "floordiv":
            return a // np.maximum(b, 1)
        return np.minimum(a, b) if atom.function == "min" else np.maximum(a, b)

    def holds(self, where: Sequence[Size], lanes: int = 1) -> Array:
        mask = np.ones((1, lanes), bool)
        for condition in where:
            mask = mask & (self.index(condition, lanes) >= 0)
        return mask

    # Memory

    def buffer(self, op: Op, type: BufferType, *operands: Any) -> Pointer:
        name, count = op.result.name or type.space, int(self.index(type.count).max())
        if op.name == "loop.table":
            return Pointer.to_array(name, op["value"].array(), type.element)
        if op.name == "loop.view":
            shared: Pointer = operands[0]
            return shared.viewed(count, type.element)
        owners = self.rows // self.threads if type.space == "shared" else self.rows
        return Pointer.to_new(name, count, type.element, owners)

    def read(self, op: Op, pointer: Pointer, mask: Array) -> Register:
        if isinstance(x := pointer.read(mask), Marked) and (fresh := x.marks == UNWRITTEN).any():
            return Marked(x.numbers, np.where(fresh, self.reads.mark(op, pointer.name), x.marks))
        return x

    def access(self, op: Op, pointer: Pointer, *rest: Register) -> list[Register]:
        type = (op.result if op.results else op.operands[1]).type
        lanes, masks = lanes_in(type), rest if op.results else rest[1:]
        if "at" in op.attributes:
            pointer = pointer.moved(self.index(op["at"], lanes))
            mask = self.active & self.holds(op["where"], lanes)
        else:
            mask = self.active & (
                self.defined(masks[0], "becomes a mask") if masks else self.holds((), lanes)
            )
            pointer.check_aligned(op["align"], mask)
            pointer = pointer.moved(np.arange(lanes) if pointer.at.shape[1] == 1 else 0)
        self.allowance.left -= 4 + 4 * max(mask.size, pointer.at.size) / _ELEMENTS_PER_OP
        if op.results:
            x, dtype = self.read(op, pointer, mask), element_in(type).dtype
            return [
                Marked(x.numbers.astype(dtype), x.marks)
                if isinstance(x, Marked)
                else x.astype(dtype, copy=False)
            ]
        pointer.write(rest[0], mask)
        return []

    def atomic(self, op: Op, pointer: Pointer, x: Register) -> Array:
        pointer, active = pointer.moved(self.index(op["at"])), self.each(self.active)
        self.defined(self.read(op, pointer, active), "is changed atomically")
        self.allowance.left -= np.count_nonzero(active)
        values = self.each(self.defined(x, "is joined atomically"))
        return pointer.join(_JOINS[op["kind"]], values, active)

    def copy(self, op: Op, source: Pointer, target: Pointer, length: Any = None) -> None:
        size = source.cells.itemsize
        if length is None:
            source = source.moved(self.index(op["origin"]))
            target = target.moved(self.index(op["at"]))
            length = self.index(op["count"]) * size * self.holds(op["where"])
        places = np.arange(VECTOR_BYTES // size)
        source.check_aligned(VECTOR_BYTES, self.active & (length > 0))
        target.check_aligned(VECTOR_BYTES, self.active)
        copied = self.read(op, source.moved(places), self.active & (places * size < length))
        target.moved(places).write(copied, self.active)

    # Threads that act together

    def together(self, count: int, group: str) -> None:
        if self.threads % count:
            raise Violation(f"a block of {self.threads} threads has no whole warps", self.active)
        here = self.each(self.active).reshape(-1, count)
        if (missing := here.any(1, keepdims=True) & ~here).any():
            raise Violation(f"a thread of the {group} does not reach it", missing.ravel())

    def of_warp(self, op: Op, *operands: Any) -> Sequence[Register]:
        width = op["width"] if op.name == "loop.exchange" else warps.WARP
        self.together(warps.fragments_of(op).threads if op.name == "loop.mma" else width, "warp")
        if op.name == "loop.exchange":
            partners = self.rows[:, 0] ^ op["mask"] % width
            return [marked(*(self.each(x(*operands))[partners] for x in (numbers_of, marks_of)))]
        if op.name == "loop.mma":
            return warps.mma(op, [self.each(self.defined(x, _MULTIPLIED)) for x in operands])
        rows: Pointer = operands[0].moved(self.index(op["at"]))
        mask = self.active & (self.rows % warps.WARP < 8 * op["count"])
        rows.check_aligned(VECTOR_BYTES, mask)
        places = np.arange(VECTOR_BYTES // rows.cells.itemsize)
        return warps.load_matrices(
            op, self.defined(self.read(op, rows.moved(places), mask), _MULTIPLIED)
        )

    # Control flow

    def under(
        self, mask: Array, region: Block, arguments: Iterable[Register] = ()
    ) -> list[Register]:
        outer, self.active = self.active, mask
        yielded = self.run(region, arguments)
        self.active = outer
        return yielded

    def merged(self, mask: Array, new: list[Register], old: list[Register]) -> list[Register]:
        if mask.all():
            return new
        return [selected(mask, a, b) for a, b in zip(new, old, strict=True)]

    def branch(self, op: Op, given: Register) -> list[Register]:
        condition = self.defined(given, _BRANCHES)
        sides = zip(op.regions, (self.active & condition, self.active & ~condition), strict=True)
        first, *second = [self.under(mask, region) for region, mask in sides if mask.any()]
        return self.merged(condition, first, *second) if second else first

    def counted(self, op: Op, carried: list[Register]) -> list[Register]:
        (body,), has_argument = op.regions, op.name == "loop.range"
        if has_argument:
            at, stop = (self.defined(x, _BRANCHES) for x in carried[:2])
            carried = carried[2:]
            name = f"%{body.arguments[0].name or len(self.counters)}"
        else:
            at, stop, name = self.index(op["start"]), self.index(op["stop"]), op["index"]
        self.counters.append(name)
        mask = self.active
        while (mask := mask & (at < stop)).any():
            self.names[name] = at
            yielded = self.under(mask, body, [at, *carried] if has_argument else carried)
            carried, at = self.merged(mask, yielded, carried), at + op["step"]
        self.counters.pop()
        return carried

    def repeat(self, op: Op, carried: list[Register]) -> list[Register]:
        mask = self.active
        while mask.any():
            again, *yielded = self.under(mask, op.regions[0], carried)
            carried = self.merged(mask, yielded, carried)
            mask = mask & self.defined(selected(mask, again, mask), _BRANCHES)
        return carried
