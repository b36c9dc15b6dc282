"""What the pass `legalize` leaves in place of the loop dialect's symbolic indices.

These ops take integers, masks and pointers as values, so a renderer prints each one by itself.
"""

from __future__ import annotations

from collections.abc import Sequence

from tensmith_dialect.attributes import INTEGERS, POSITIVE, STRING
from tensmith_dialect.errors import CompileError
from tensmith_dialect.site import Site
from tensmith_dialect.types import (
    BITS,
    I1,
    I8,
    I32,
    INTEGRAL,
    UI8,
    BufferType,
    DType,
    PointerType,
    Type,
    element_in,
    lanes_in,
    with_lanes,
)

from .loop import expect, op, register, same, yielded


def in_memory(type: Type) -> Type:
    """An i1 takes a byte."""
    return with_lanes(I8, lanes_in(type)) if element_in(type) is I1 else type


def as_pointer(type: Type) -> PointerType:
    """A buffer stands for the pointer to its start."""
    if isinstance(type, BufferType):
        return PointerType(1, type.element, type.space)
    if not isinstance(type, PointerType):
        raise CompileError(f"expected a pointer or a buffer, not {type}")
    return type


def _infer_size(site: Site) -> Type:
    expect(isinstance(site.declared_type(), DType), "a size is a scalar")
    return register(site.declared_type(), INTEGRAL)


def _infer_lanes(site: Site) -> Type:
    type, values = register(site.declared_type(), BITS), site["values"]
    low, high = element_in(type).limits
    expect(1 < len(values) == lanes_in(type), "it needs a value for each lane of a vector")
    expect(all(low <= x <= high for x in values), f"a value does not fit in {element_in(type)}")
    return type


def _infer_pack(site: Site) -> Type:
    expect(len(site.types) > 1, "it needs a scalar for each lane of a vector")
    expect(isinstance(element := same(site.types), DType), "it packs scalars")
    return with_lanes(element_in(element), len(site.types))


def _infer_pick(site: Site) -> Type:
    type = same(site.types)
    expect(element_in(type) is UI8 and lanes_in(type) % site["run"] == 0, "it takes runs of ui8")
    return type


def _infer_offset(site: Site) -> Type:
    pointer, by = as_pointer(site.types[0]), lanes_in(register(site.types[1], INTEGRAL))
    expect(pointer.lanes == 1 or by in (1, pointer.lanes), "its operands differ in lanes")
    return PointerType(max(by, pointer.lanes), pointer.element, pointer.space)


def _accessed(pointer: PointerType, type: Type, masks: Sequence[Type]) -> Type:
    lanes, element = lanes_in(register(type)), in_memory(pointer.element)
    expect(element_in(type) is element, f"that memory holds {element}")
    expect(pointer.lanes in (1, lanes), "it needs one pointer, or one for each lane")
    expect(pointer.lanes == 1 or bool(masks), "several pointers need a mask")
    expect(all(lanes > 1 and x == with_lanes(I1, lanes) for x in masks), "its mask does not fit")
    return type


def _infer_read(site: Site) -> Type:
    return _accessed(as_pointer(site.types[0]), site.declared_type(), site.types[1:])


def _infer_write(site: Site) -> Sequence[Type]:
    _accessed(pointer := as_pointer(site.types[0]), site.types[1], site.types[2:])
    expect(pointer.space != "table", "a table cannot be written")
    return []


def _infer_copy_bytes(site: Site) -> Sequence[Type]:
    places = [(x.lanes, x.space) for x in map(as_pointer, site.types[:2])]
    expect(places == [(1, "global"), (1, "shared")], "it copies from global to shared memory")
    expect(site.types[2] is I32, "its length is an i32")
    return []


def _infer_range(site: Site) -> Sequence[Type]:
    index, carried = same(site.types[:2], INTEGRAL), list(site.types[2:])
    expect(isinstance(index, DType), "its bounds are scalars")
    expect(yielded(site.regions[0], [index, *carried]) == carried, "a carried type changes")
    return carried


# fmt: off
OPS = (
    op("size", "", "A size that the kernel is passed, or `$task` or `$thread`.", _infer_size,
        name=STRING),
    op("lanes", "", "A vector of the listed integers.", _infer_lanes, values=INTEGERS),
    op("pack", "scalars*", "A vector of its operands.", _infer_pack),
    op("offset", "pointer by", "Adds `by` elements to a pointer. A vector gives one per lane.",
        _infer_offset),
    op("read", "pointer mask?",
        "Reads lanes that follow one pointer, or gathers from several; 0 where the mask is "
        "false. `align` is in bytes, and an i1 is read as an i8.", _infer_read, align=POSITIVE),
    op("write", "pointer value mask?", "Writes where loop.read would read.", _infer_write,
        align=POSITIVE, effects=True),
    op("copy_bytes", "source target length", "As loop.copy, with zeros after `length` bytes.",
        _infer_copy_bytes, effects=True),
    op("range", "start stop carried*", "As loop.for. The region's first argument counts.",
        _infer_range, step=POSITIVE, regions=1, effects=True),
    op("pick", "bytes positions",
        "Each lane takes the byte at its position in its own `run` of lanes. A position is below "
        "`run`.", _infer_pick, run=POSITIVE),
    op("opaque", "x", "x, hidden from the code generator's optimizations.",
        lambda site: site.types[0]),
)
# fmt: on
