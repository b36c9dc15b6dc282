"""Moves between registers, and conversions between types and between address spaces."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from tensmith_dialect.types import Array
from tensmith_runtime.cuda.sim.batch import Batch, Step
from tensmith_runtime.cuda.sim.decoder import Decoder, Family
from tensmith_runtime.cuda.sim.memory.heap import WINDOWS
from tensmith_runtime.cuda.sim.rounding import narrow, narrow_toward, widen, without_payload
from tensmith_runtime.cuda.sim.types import BITS, INTEGERS, TYPES, Type

from .floating import flushed, saturated
from .packed import pack, unpack

_Conversion = Callable[[Array], Array]
_NUMBERS = ("u8", "s8", *INTEGERS, "f16", "bf16", "f32", "f64")
_TO_INTEGRAL: dict[str, _Conversion] = {
    "rni": np.rint,
    "rzi": np.trunc,
    "rmi": np.floor,
    "rpi": np.ceil,
}


def _move(d: Decoder) -> Step:
    type = d.type("pred", *BITS, *INTEGERS, "f32", "f64")
    destination, source = d.operands(2)
    vector = source if isinstance(source, tuple) else destination
    if not isinstance(vector, tuple):
        return d.compute(lambda x: x, type, type)
    counts = [count for count in (1, 2, 4) if type.bits >= 8 * count]
    elements = d.elements(vector, counts)
    part = TYPES[f"b{type.bits // len(elements)}"]
    if vector is source:
        write, readers = d.target(destination, type), [d.source(e, part) for e in elements]
        return lambda batch: write(batch, pack([read(batch) for read in readers]))
    read, writers = d.source(source, type), [d.target(e, part) for e in elements]

    def step(batch: Batch) -> None:
        for write, value in zip(writers, unpack(read(batch), part.bits), strict=True):
            write(batch, value)

    return step


def _between_integers(d: Decoder, to: Type, source: Type) -> _Conversion:
    if not d.flag("sat"):
        return lambda x: x.astype(to.dtype)
    old, new = np.iinfo(source.dtype), np.iinfo(to.dtype)
    return lambda x: x.clip(max(old.min, new.min), min(old.max, new.max)).astype(to.dtype)


def _to_integer(d: Decoder, to: Type, source: Type) -> _Conversion:
    """It saturates. NaN gives 0, but the top bit alone if either type has 64 bits."""
    integral, limits = _TO_INTEGRAL[d.choice(*_TO_INTEGRAL)], np.iinfo(to.dtype)
    d.flag("sat")
    is_wide = source.name == "f64" or to.bits == 64
    for_nan = np.array(is_wide << to.bits - 1, np.uint64).astype(to.dtype)
    most = np.array(limits.max, to.dtype)

    def convert(x: Array) -> Array:
        whole = integral(x.astype(np.float64))
        inside = np.maximum(whole, limits.min).astype(to.dtype)
        return np.where(np.isnan(x), for_nan, np.where(whole >= limits.max + 1.0, most, inside))

    return convert


def _from_integer(d: Decoder, to: Type, source: Type) -> _Conversion:
    mode = d.choice("rn", "rz", "rm", "rp") if source.bits < 64 else d.choice("rn")
    if mode != "rn":
        return lambda x: narrow_toward(x.astype(np.float64), to, mode)
    if to.name != "bf16":
        return lambda x: x.astype(to.dtype)

    def convert(x: Array) -> Array:
        if source.bits == 64:  # Bits that f64 might lose stand in one sticky bit.
            is_large = np.abs(x.astype(np.float64)) >= 2.0**52
            x = np.where(is_large & (x & 0xFFF != 0), x >> 12 << 12 | 0x800, x)
        return narrow(x.astype(np.float64), to)

    return convert


def _between_floats(d: Decoder, to: Type, source: Type) -> _Conversion:
    if to.name == "tf32":
        ties_away = d.choice("rna", "rn") == "rna"

        def to_tf32(x: Array) -> Array:
            bits = x.view(np.uint32)
            half = 0x1000 if ties_away else 0xFFF + (bits >> 13 & 1)
            return np.where(np.isnan(x), 0x7FFFE000, (bits + half) & 0xFFFFE000)

        return to_tf32
    if to is source and (integral := d.option(*_TO_INTEGRAL)):
        return lambda x: narrow(_TO_INTEGRAL[integral](x), to)
    modes = ("rn", "rz", "rm", "rp")
    mode = d.choice(*modes) if to.bits < source.bits else d.option(*modes) or "rn"
    if mode == "rn":
        return lambda x: narrow(x, to)
    return lambda x: narrow_toward(x, to, mode)


def _convert(d: Decoder) -> Step:
    result, source = d.type(*_NUMBERS, "f16x2", "bf16x2", "tf32"), d.type(*_NUMBERS)
    to = result.part or result
    if result.name not in _NUMBERS and source.name != "f32":
        raise d.unknown("it converts from .f32 only")
    if not source.is_float:
        convert = (_from_integer if to.is_float else _between_integers)(d, to, source)
        return d.compute(convert, to, source, may_be_wider=True)
    convert = (_between_floats if to.is_float else _to_integer)(d, to, source)
    flushes, saturates, rectifies = d.flag("ftz"), d.flag("sat"), to.is_float and d.flag("relu")

    def adapted(x: Array) -> Array:
        x = flushed(x, source) if flushes and source.name == "f32" else widen(x, source)
        x = saturated(x) if saturates else np.where(x <= 0, 0, x) if rectifies else x
        y = flushed(convert(x), to) if flushes and to.name == "f32" else convert(x)
        return without_payload(y, to) if to.is_float and to.name != "tf32" else y

    if result.part:
        return d.compute(
            lambda high, low: pack([adapted(low), adapted(high)]), result, source, source
        )
    return d.compute(adapted, to, source, may_be_wider=True)


def _convert_address(d: Decoder) -> Step:
    sign, type = -1 if d.flag("to") else 1, d.type("u64")
    shift = np.uint64(sign * WINDOWS.get(d.choice("global", "const", *WINDOWS), 0) % 2**64)
    return d.compute(lambda address: address + shift, type, type)


FAMILIES: dict[str, Family] = {"mov": _move, "cvt": _convert, "cvta": _convert_address}
