"""Loads, stores, atomics and asynchronous copies."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from tensmith_dialect.errors import CompileError
from tensmith_dialect.types import Array
from tensmith_runtime.cuda.sim.batch import Batch, Step
from tensmith_runtime.cuda.sim.decoder import Decoder, Family, Reader, Writer
from tensmith_runtime.cuda.sim.faults import violation
from tensmith_runtime.cuda.sim.lanes import EVERYONE, Access, both, simplified, some
from tensmith_runtime.cuda.sim.memory.heap import SLOT_BITS, WINDOWS, Heap
from tensmith_runtime.cuda.sim.memory.local import LocalMemory
from tensmith_runtime.cuda.sim.memory.shared import SharedMemory
from tensmith_runtime.cuda.sim.parser import Address, Operand
from tensmith_runtime.cuda.sim.types import PRED, STORED, TYPES, U32, WORDS, Type, unsigned

_Memory = Heap | SharedMemory | LocalMemory
_Router = Callable[[Batch], Sequence[tuple[_Memory, Access]]]

# With no caches and one order of all accesses, these change nothing.
_SCOPES = ("cta", "gpu", "sys")
_ORDERINGS = ("weak", "volatile", "relaxed", "acquire", "release", "acq_rel")
_PREFETCHES = ("L2::64B", "L2::128B", "L2::256B")
_CACHING = ("ca", "cg", "cs", "lu", "cv", "wb", "wt")
_EVICTION = tuple(f"L1::evict_{when}" for when in ("normal", "unchanged", "first", "last"))


def _generic(batch: Batch, access: Access) -> Iterator[tuple[_Memory, Access]]:
    rest = both(access.mask, EVERYONE)
    for memory, window in ((batch.shared, WINDOWS["shared"]), (batch.local, WINDOWS["local"])):
        if some(inside := rest & (access.address >> SLOT_BITS == window >> SLOT_BITS)):
            yield memory, replace(access, address=access.address - window, mask=simplified(inside))
            rest = rest & ~inside
    if some(rest):
        yield batch.heap, replace(access, mask=simplified(rest))


def route(d: Decoder, operand: Operand, type: Type, count: int, *spaces: str) -> _Router:
    """Where an instruction's access goes. Generic addresses may reach several memories at once."""
    space, address, dtype = d.option(*spaces), d.address(operand), unsigned(type.bits)
    if space not in ("global", "const", "local"):
        frame = d.frame
        frame.narrowest_shared_access = min(frame.narrowest_shared_access, type.bytes * count)
    if space is None:
        return lambda batch: [*_generic(batch, Access(address(batch), batch.mask, dtype, count))]
    name = {"global": "heap", "const": "heap", "local": "local"}.get(space, "shared")
    return lambda batch: [(getattr(batch, name), Access(address(batch), batch.mask, dtype, count))]


def _shape(d: Decoder) -> tuple[Type, int]:
    for hints in (_ORDERINGS, _SCOPES, _CACHING, _PREFETCHES, (*_EVICTION, "L1::no_allocate")):
        d.option(*hints)
    type, count = d.type(*STORED), int((d.option("v2", "v4", "v8") or "v1")[1:])
    if type.bytes * count > (32 if "global" in d.modifiers else 16):
        raise d.unknown("no access is that wide")
    return type, count


def _load_parameter(d: Decoder, source: Operand, type: Type, writers: Sequence[Writer]) -> Step:
    frame, names = d.frame, [parameter.name for parameter in d.frame.parameters]
    if (
        not isinstance(source, Address)
        or not isinstance(source.base, str)
        or source.base not in names
    ):
        raise CompileError("the simulator reads a kernel's parameter only by its name")
    position, slots = names.index(source.base), []
    end = source.offset + len(writers) * type.bytes
    if source.offset < 0 or end > (frame.parameters[position].size or 0):
        raise CompileError(f"the load reaches outside {source.base}")
    for offset in range(source.offset, end, type.bytes):
        key = position, offset, type.bytes
        slots.append(frame.arguments.setdefault(key, frame.slot(("argument", key), type.bits)))

    def step(batch: Batch) -> None:
        for write, slot in zip(writers, slots, strict=True):
            write(batch, batch.registers[slot])

    return step


def _gather(batch: Batch, router: _Router, used: Sequence[int]) -> Array:
    (memory, access), *others = router(batch)
    access.used = used
    values = memory.load(batch.lanes, access)
    for memory, access in others:
        assert access.mask is not None
        access.used = used
        values = np.where(access.mask[..., None], memory.load(batch.lanes, access), values)
    return values


def _load(d: Decoder) -> Step:
    d.flag("nc")
    (type, count), (destination, source) = _shape(d), d.operands(2)
    names = d.elements(destination, (count,))
    writers = [d.target(name, type, may_be_wider=True) for name in names]
    if d.option("param", "param::entry"):
        return _load_parameter(d, source, type, writers)
    router = route(d, source, type, count, "global", "const", "shared", "shared::cta", "local")

    @cache
    def used() -> list[int]:
        return [at for at, name in enumerate(names) if at == 0 or d.is_read(name)]

    def step(batch: Batch) -> None:
        values = _gather(batch, router, used())
        for at, write in enumerate(writers):
            write(batch, values[..., at])

    return step


def _store(d: Decoder) -> Step:
    (type, count), (destination, source) = _shape(d), d.operands(2)
    elements = d.elements(source, (count,))
    has_gaps = "global" in d.modifiers and "_" in elements and set(elements) != {"_"}
    used = [at for at, element in enumerate(elements) if element != "_"] if has_gaps else None
    readers = [d.source(elements[at], type, may_be_wider=True) for at in used or range(count)]
    router = route(d, destination, type, count, "global", "shared", "shared::cta", "local")

    def step(batch: Batch) -> None:
        parts = [read(batch) for read in readers]
        values = parts[0][..., None] if count == 1 else np.stack(np.broadcast_arrays(*parts), -1)
        for memory, access in router(batch):
            access.used = used
            memory.store(batch.lanes, access, values.view(access.dtype))

    return step


def _swap_if(old: Array, expected: Array, new: Array) -> Array:
    return np.where(old == expected, new, old)


_UPDATES: dict[str, tuple[Callable[..., Array], tuple[str, ...]]] = {
    "add": (np.add, (*WORDS, "f32", "f64")),
    "min": (np.minimum, WORDS),
    "max": (np.maximum, WORDS),
    "and": (np.bitwise_and, ("b32", "b64")),
    "or": (np.bitwise_or, ("b32", "b64")),
    "xor": (np.bitwise_xor, ("b32", "b64")),
    "inc": (lambda old, top: np.where(old >= top, 0, old + 1), ("u32",)),
    "dec": (lambda old, top: np.where((old == 0) | (old > top), top, old - 1), ("u32",)),
    "exch": (lambda old, new: new, ("b32", "b64")),
    "cas": (_swap_if, ("b16", "b32", "b64")),
}


def _turns(index: Array) -> list[Array]:
    """Splits positions into rounds with no index twice. Lower positions go first."""
    order = np.argsort(index, kind="stable")
    turn = np.arange(len(index)) - np.searchsorted(index[order], index[order])
    return np.split(order[np.argsort(turn, kind="stable")], np.cumsum(np.bincount(turn))[:-1])


def _atomic(d: Decoder) -> Step:
    d.option(*_ORDERINGS), d.option(*_SCOPES)
    name = d.choice(*_UPDATES)
    update, type = _UPDATES[name][0], d.type(*_UPDATES[name][1])
    operands = d.operands(2 + (d.opcode == "atom") + (name == "cas"))
    destination, place, *sources = operands if d.opcode == "atom" else ("_", *operands)
    write, readers = d.target(destination, type), [d.source(s, type) for s in sources]
    router = route(d, place, type, 1, "global", "shared", "shared::cta")

    def step(batch: Batch) -> None:
        lanes = batch.lanes
        old = np.zeros(lanes.blocks * lanes.threads, type.dtype)
        values = [lanes.full(read(batch)).ravel() for read in readers]
        for memory, access in router(batch):
            if isinstance(memory, LocalMemory):
                raise violation(
                    "out-of-bounds", "atomic on local memory", access.mask, access.address
                )
            for elements, index, mask in memory.atomic_cells(lanes, access):
                cells, index = elements.view(type.dtype)[:, 0], lanes.full(index).ravel()
                threads = np.arange(old.size) if mask is None else np.flatnonzero(lanes.full(mask))
                if isinstance(update, np.ufunc) and not d.is_read(destination):
                    update.at(cells, index[threads], values[0][threads])
                    continue
                for turn in _turns(index[threads]):
                    who = threads[turn]
                    old[who] = cells[index[who]]
                    cells[index[who]] = update(old[who], *(value[who] for value in values))
        write(batch, old.reshape(lanes.blocks, lanes.threads))

    return step


def _source_size(d: Decoder, operand: Operand, width: int) -> Reader:
    """The last operand of `cp.async` is a count of bytes, or a predicate for none at all."""
    name = operand.removeprefix("!") if isinstance(operand, str) else ""
    if (d.frame.register(name, d.instruction.scope) or (0, 0))[1] != PRED.bits:
        return d.source(operand, U32)
    ignores = d.source(operand, PRED)
    return lambda batch: np.where(ignores(batch), 0, width)


def _copy(d: Decoder) -> Step:
    d.choice("async")
    if d.flag("commit_group"):
        d.operands(0)
        return lambda batch: batch.copies.commit(batch.mask)
    if d.flag("wait_group"):
        newest = d.number(d.operands(1)[0])
        return lambda batch: batch.copies.wait(batch.lanes, batch.mask, newest)
    if d.flag("wait_all"):
        d.operands(0)
        return _wait_for_all
    widths = (16,) if d.choice("ca", "cg") == "cg" else (4, 8, 16)
    d.choice("shared", "shared::cta"), d.choice("global"), d.option(*_PREFETCHES)
    destination, origin, size, *rest = d.operands(3, 4)
    if (width := d.number(size)) not in widths:
        raise d.unknown(f"it cannot copy {width} bytes")
    d.frame.narrowest_shared_access = min(d.frame.narrowest_shared_access, width)
    target, source, byte = d.address(destination), d.address(origin), TYPES["b8"].dtype
    source_size = _source_size(d, rest[0] if rest else width, width)

    def step(batch: Batch) -> None:
        length = source_size(batch).astype(np.int64)
        if some(culprits := both(batch.mask, length > width)):
            message = f"the source of a cp.async of {width} bytes is longer than that"
            raise violation("out-of-bounds", message, culprits, source(batch))
        values = np.zeros((1, 1, width), byte)
        if some(reading := both(batch.mask, length > 0)):
            access = Access(source(batch), simplified(reading), byte, width)
            values = batch.heap.load(batch.lanes, access, length)
            values = values * (np.arange(width) < length[..., None])
        batch.copies.begin(batch.lanes, Access(target(batch), batch.mask, byte, width), values)

    return step


def _wait_for_all(batch: Batch) -> None:
    batch.copies.commit(batch.mask)
    batch.copies.wait(batch.lanes, batch.mask, newest=0)


def _fence(d: Decoder) -> Step:
    d.option("sc", "acq_rel"), d.choice(*_SCOPES, "gl"), d.operands(0)
    return lambda batch: None


FAMILIES: dict[str, Family] = {
    "ld": _load,
    "st": _store,
    **dict.fromkeys(("atom", "red"), _atomic),
    "cp": _copy,
    **dict.fromkeys(("fence", "membar"), _fence),
}
