"""What threads do together: barriers, shuffles and votes."""

from __future__ import annotations

import numpy as np

from tensmith_dialect.errors import CompileError
from tensmith_dialect.types import Array
from tensmith_runtime.cuda.sim.batch import Batch, Step
from tensmith_runtime.cuda.sim.decoder import Decoder, Family
from tensmith_runtime.cuda.sim.faults import violation
from tensmith_runtime.cuda.sim.lanes import EVERYONE, Mask, both, some
from tensmith_runtime.cuda.sim.types import B32, PRED, WARP

_LANES = np.arange(WARP, dtype=np.uint32)
_UNDEFINED = np.uint32(0xFFFFFFFF)


def _by_warp(batch: Batch, value: Array) -> Array:
    return batch.lanes.spread(value).reshape(len(value), -1, WARP)


def _ballot(batch: Batch, mask: Mask) -> Array:
    """For each thread, a bit for each lane of its warp that is in `mask`."""
    if mask is None:
        return np.full((1, 1), 0xFFFFFFFF, np.uint32)
    words = np.bitwise_or.reduce(_by_warp(batch, mask).astype(np.uint32) << _LANES, axis=2)
    ballot: Array = words.repeat(WARP, axis=1)
    return ballot


def _lane(batch: Batch) -> Array:
    return np.arange(batch.lanes.threads, dtype=np.uint32)[None] % WARP


def _meet(batch: Batch, members: Array, what: str) -> None:
    """Each thread has to be among its own `members`, and all of these have to be here."""
    if batch.mask is None and not some(~members):
        return
    if some(strangers := both(batch.mask, members >> _lane(batch) & 1 == 0)):
        raise violation("divergence", f"a thread executes {what} outside its mask", strangers)
    missing = members & _ballot(batch, batch.present) & ~_ballot(batch, batch.mask)
    if some(stranded := both(batch.mask, missing != 0)):
        fault = violation("divergence", "", stranded)
        lanes = int(batch.lanes.full(missing)[fault.block, fault.thread])
        fault.message = f"{what} waits for lanes {lanes:#010x} of the warp, which do not reach it"
        raise fault


def require_whole_warps(batch: Batch, what: str) -> None:
    if batch.mask is not None and some(part := batch.mask & (~_ballot(batch, batch.mask) != 0)):
        raise violation("divergence", f"only a part of the warp reaches {what}", part)


def _block_barrier(batch: Batch) -> None:
    arrived = EVERYONE
    if batch.mask is not None:
        arrived = np.logical_or.reduce(batch.mask, axis=1, keepdims=True)
        if some(absent := both(batch.present, arrived & ~batch.mask)):
            message = "a thread does not reach a barrier at which others of its block wait"
            raise violation("divergence", message, absent)
    batch.shared.barrier(arrived[:, 0])


def _barrier(d: Decoder) -> Step:
    if d.flag("warp"):
        d.choice("sync")
        return _warp_barrier(d)
    d.flag("cta"), d.flag("aligned")
    if d.choice("sync", "red") == "sync":
        number, *count = d.operands(1, 2)
        if count:
            raise CompileError("the simulator knows only barriers of the whole block")
        d.number(number)
        return _block_barrier
    operation = d.choice("popc", "and", "or")
    destination, number, source = d.operands(3)
    d.number(number)
    write = d.target(destination, d.type("u32" if operation == "popc" else "pred"))
    read = d.source(source, PRED)

    def step(batch: Batch) -> None:
        _block_barrier(batch)
        votes = both(batch.present, ~read(batch) if operation == "and" else read(batch))
        count = batch.lanes.spread(votes).sum(axis=1, keepdims=True, dtype=np.uint32)
        write(batch, {"popc": count, "and": count == 0, "or": count > 0}[operation])

    return step


def _warp_barrier(d: Decoder) -> Step:
    read = d.source(d.operands(1)[0], B32)

    def step(batch: Batch) -> None:
        members = read(batch)
        _meet(batch, members, "bar.warp.sync")
        # Only a barrier of the whole warp is credited with ordering its accesses.
        is_whole = both(batch.mask, _ballot(batch, batch.present) & ~members == 0)
        batch.shared.warp_barrier(np.logical_or.reduce(_by_warp(batch, is_whole), axis=2))

    return step


def _shuffle(d: Decoder) -> Step:
    d.choice("sync"), d.type("b32")
    mode, (destination, *operands) = d.choice("up", "down", "bfly", "idx"), d.operands(5)
    names = d.elements(destination, (1, 2))
    writers = [d.target(*typed) for typed in zip(names, (B32, PRED), strict=False)]
    readers = [d.source(operand, B32) for operand in operands]

    def step(batch: Batch) -> None:
        value, operand, control, members = (read(batch) for read in readers)
        _meet(batch, members, "shfl.sync")
        lane, operand = _lane(batch).astype(np.int64), operand & 31
        segment = control >> 8 & 31
        first = lane & segment
        limit = first | control & 31 & ~segment
        match mode:
            case "up":
                partner = lane - operand
            case "down":
                partner = lane + operand
            case "bfly":
                partner = lane ^ operand
            case _:
                partner = first | operand & ~segment
        is_inside = partner >= limit if mode == "up" else partner <= limit
        partner = np.where(is_inside, partner, lane)
        thread = np.arange(batch.lanes.threads) - lane + partner
        value = np.take_along_axis(batch.lanes.spread(value), thread, axis=1)
        if some(is_absent := (members & _ballot(batch, batch.mask)) >> partner & 1 == 0):
            value = np.where(is_absent, _UNDEFINED, value)
        for write, result in zip(writers, (value, is_inside), strict=False):
            write(batch, result)

    return step


def _vote(d: Decoder) -> Step:
    d.choice("sync")
    mode, (destination, source, mask) = d.choice("all", "any", "uni", "ballot"), d.operands(3)
    write = d.target(destination, d.type("b32" if mode == "ballot" else "pred"))
    read, read_members = d.source(source, PRED), d.source(mask, B32)

    def step(batch: Batch) -> None:
        members = read_members(batch)
        _meet(batch, members, "vote.sync")
        voters = members & _ballot(batch, batch.mask)
        ayes = voters & _ballot(batch, read(batch))
        every, none = ayes == voters, ayes == 0
        write(batch, {"ballot": ayes, "all": every, "any": ~none, "uni": every | none}[mode])

    return step


_REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _reduce(d: Decoder) -> Step:
    d.choice("sync")
    name, (destination, source, mask) = d.choice(*_REDUCTIONS), d.operands(3)
    type = d.type("u32", "s32") if name in ("add", "min", "max") else d.type("b32")
    write, read, read_members = (
        d.target(destination, type),
        d.source(source, type),
        d.source(mask, B32),
    )
    limits = np.iinfo(type.dtype)
    identity = np.array(
        {"min": limits.max, "and": limits.max, "max": limits.min}.get(name, 0), type.dtype
    )

    def step(batch: Batch) -> None:
        members, values, result = read_members(batch), _by_warp(batch, read(batch)), identity
        _meet(batch, members, "redux.sync")
        members = members & _ballot(batch, batch.mask)
        for lane in range(WARP):
            term = np.where(members >> lane & 1, values[..., lane].repeat(WARP, axis=1), identity)
            result = _REDUCTIONS[name](result, term)
        write(batch, result)

    return step


def _active_mask(d: Decoder) -> Step:
    write = d.target(d.operands(1)[0], d.type("b32"))
    return lambda batch: write(batch, _ballot(batch, batch.mask))


def _trap(d: Decoder) -> Step:
    d.operands(0)

    def step(batch: Batch) -> None:
        raise violation("trap", "the kernel traps", batch.mask)

    return step


FAMILIES: dict[str, Family] = {
    **dict.fromkeys(("bar", "barrier"), _barrier),
    "shfl": _shuffle,
    "vote": _vote,
    "redux": _reduce,
    "activemask": _active_mask,
    "trap": _trap,
}
