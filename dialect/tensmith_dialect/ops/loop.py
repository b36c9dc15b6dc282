"""The loop dialect: loops with carried values, flat buffers, and scalar and vector arithmetic.

Indices stay symbolic, so analyses read them as they stand and `legalize` places their arithmetic.
In an op on vectors, `$lane` counts the lanes. A kernel is a function with the attribute
`loop.tasks`: it runs once for each `$task` below that count, in any order and in parallel. On a
GPU a task is a block of `loop.threads` threads, told apart by `$thread`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tensmith_dialect import sizes
from tensmith_dialect.attributes import (
    BOOL,
    DENSE,
    INTEGER,
    INTEGERS,
    POSITIVE,
    SIZE,
    SIZES,
    STRING,
    STRINGS,
    SYMBOL,
    Attribute,
    choice,
    table_of,
)
from tensmith_dialect.definition import SETTINGS, Definition
from tensmith_dialect.details import DETAILS
from tensmith_dialect.details import FAULT as FAULT
from tensmith_dialect.details import WORKERS as WORKERS
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Block, Function
from tensmith_dialect.site import Site
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import (
    BITS,
    F32,
    FLOATS,
    I1,
    I32,
    I64,
    INTEGRAL,
    NUMBERS,
    ORDERED,
    BufferType,
    DType,
    Kind,
    PointerType,
    TensorType,
    Type,
    VectorType,
    describe_kinds,
    element_in,
    lanes_in,
    with_lanes,
)

from .elementwise.pointwise import COMPARISONS
from .kernel import INTO, WHERE, check_into
from .structure import function_named

LANE, TASK, THREAD = "$lane", "$task", "$thread"

KERNEL_ATTRIBUTES: Mapping[str, Attribute] = {
    "loop.tasks": SIZE,
    "loop.threads": POSITIVE,
    "loop.sizes": STRINGS,  # the sizes that it is passed, after its buffers
    # Those of them that the host computes from the program's sizes.
    "loop.derived": table_of(SIZE, "a table of sizes"),
    "loop.narrow_indices": BOOL,  # guards before each launch let its indices have 32 bits
    "loop.narrow_if": SIZE,  # they may have 32 bits in a launch where this is not negative
    # For a size that indices divide by, the passed one that is (2^63 - 1) floordiv it.
    "loop.reciprocals": table_of(SIZE, "a table of sizes"),
    "loop.cycles": SIZE,  # a rough cost: cheap launches stay on the calling thread
    "loop.operations": SIZE,  # for the plan: its arithmetic,
    "loop.bytes": SIZE,  # and the memory that it has to touch,
    "loop.schedule": SETTINGS,  # and the schedule that it was made with
    "loop.instructions": STRINGS,  # of its matrix products: on a CPU, only dot products
    "loop.products": STRINGS,  # how those are summed: "matrix unit", "register tile" or "scalar"
    "loop.recurrences": SIZE,  # for a GPU's lint: so many serial loops are all its work
}
_MASKS: tuple[Kind, ...] = ("bool",)
STATUS = BufferType(1, I32)


def register(type: Type, kinds: Collection[Kind] = ORDERED) -> Type:
    if not isinstance(type, DType | VectorType):
        raise CompileError(f"it takes scalars or vectors, not {type}")
    if element_in(type).kind not in kinds:
        raise CompileError(f"it takes {describe_kinds(kinds)}, not {type}")
    return type


def same(types: Sequence[Type], kinds: Collection[Kind] = ORDERED) -> Type:
    if any(type != types[0] for type in types):
        raise CompileError(f"its operands differ in type: {', '.join(map(str, types))}")
    return register(types[0], kinds)


def expect(holds: bool, cause: str) -> None:
    if not holds:
        raise CompileError(cause)


def op(
    name: str, operands: str, summary: str, infer: Callable[[Site], Any], /, **more: Any
) -> Definition:
    flags = {key: more.pop(key) for key in ("effects", "regions", "literals") if key in more}
    return Definition(f"loop.{name}", summary, tuple(operands.split()), infer, None, more, **flags)


def _arithmetic(name: str, operands: str, kinds: Collection[Kind], summary: str) -> Definition:
    return op(name, operands, summary, lambda site: same(site.types, kinds))


def _infer_constant(site: Site) -> Type:
    literal: TensorType = site["value"].type
    type = register(site.declared_type())
    expect(literal == TensorType((), element_in(type)), f"a {literal} does not fill a {type}")
    return type


def _infer_select(site: Site) -> Type:
    type = same(site.types[1:])
    expect(site.types[0] == with_lanes(I1, lanes_in(type)), "it needs an i1 for each lane")
    return type


def _infer_dot(site: Site) -> Type:
    expect(element_in(type := same(site.types)) is I32, "it takes its numbers packed in i32")
    is_whole = not site.attributes.get("tiles") or lanes_in(type) % 4 == 0
    expect(is_whole, "a tile takes four lanes")
    return type


def _infer_dot_bf16(site: Site) -> Type:
    words, sums = same(site.types[:2]), register(site.types[2])
    expect(element_in(sums) is F32, "it adds to f32")
    expect(words == with_lanes(I32, lanes_in(sums)), "it takes a pair in an i32 for each sum")
    expect(not site.attributes.get("tiles") or lanes_in(sums) % 4 == 0, "a tile takes four lanes")
    return sums


def tile_words(lanes: int, half: int) -> tuple[list[int], list[int]]:
    """For each sum of a dot product in tiles: the lanes of a and b with one half of its terms."""
    rows = [at // 2 * 2 + half for at in range(lanes)]
    return rows, [at // 4 * 4 + at % 2 * 2 + half for at in range(lanes)]


def _infer_convert(site: Site) -> Type:
    source, result = register(site.types[0]), register(site.declared_type())
    expect(lanes_in(source) == lanes_in(result), "it cannot change the number of lanes")
    return result


def _infer_bitcast(site: Site) -> Type:
    types = register(site.types[0]), register(site.declared_type())
    source, result = (lanes_in(type) * element_in(type).bits for type in types)
    expect(source == result, "it cannot change the number of bits")
    return types[1]


def _infer_splat(site: Site) -> Type:
    result = site.declared_type()
    expect(isinstance(result, VectorType), "its result must be a vector")
    expect(site.types[0] is element_in(result), f"it needs a scalar {element_in(result)}")
    return result


def _infer_shuffle(site: Site) -> Type:
    type = same(site.types)
    expect(isinstance(type, VectorType) and bool(site["lanes"]), "it picks lanes of vectors")
    expect(all(0 <= lane < 2 * lanes_in(type) for lane in site["lanes"]), "a lane is out of range")
    return with_lanes(element_in(type), len(site["lanes"]))


def _buffer(type: Type) -> BufferType:
    if not isinstance(type, BufferType):
        raise CompileError(f"expected a buffer, not {type}")
    return type


def addressed(site: Site) -> BufferType | PointerType:
    """The first operand: a buffer, or in legal IR one pointer."""
    type = site.types[0]
    return type if isinstance(type, PointerType) and type.lanes == 1 else _buffer(type)


def _infer_load(site: Site) -> Type:
    element = _buffer(site.types[0]).element
    return with_lanes(element, lanes_in(site.declared_type()) if site.declared else 1)


def _infer_store(site: Site) -> Sequence[Type]:
    buffer = _buffer(site.types[0])
    expect(element_in(register(site.types[1])) is buffer.element, f"it stores {buffer.element}")
    expect(buffer.space != "table", "a table cannot be written")
    return []


def _infer_atomic(site: Site) -> Type:
    memory, value = addressed(site), register(site.types[1], INTEGRAL)
    expect(memory.space in ("global", "shared"), "it takes global or shared memory")
    expect(
        isinstance(value, DType) and value.bits in (32, 64), "it takes an integer of 32 or 64 bits"
    )
    expect(memory.element.bits == element_in(value).bits, f"that memory holds {memory.element}")
    return value


def _infer_poll(site: Site) -> Sequence[Type]:
    if site.types[0] is not I64:
        raise CompileError(f"its work must be one i64, not {site.types[0]}")
    return []


def _infer_prefetch(site: Site) -> Sequence[Type]:
    addressed(site)
    return []


def _infer_alloc(site: Site) -> Type:
    buffer = _buffer(site.declared_type())
    expect(buffer.space in ("private", "shared"), "it makes private or shared buffers")
    expect(all(place in (I32, I64) for place in site.types), "its place is an index")
    return buffer


def _infer_table(site: Site) -> Type:
    literal: TensorType = site["value"].type
    return BufferType(literal.count, literal.element, "table")


def _infer_let(site: Site) -> Sequence[Type]:
    expect(element_in(register(site.types[0])) is I64, "an index must be i64")
    return []


def yielded(region: Block, arguments: Sequence[Type]) -> list[Type]:
    if (taken := [argument.type for argument in region.arguments]) != list(arguments):
        raise CompileError(f"its region takes {taken}, but is given {list(arguments)}")
    expect(bool(region.ops) and region.ops[-1].name == "loop.yield", "a region ends in loop.yield")
    return [register(value.type) for value in region.ops[-1].operands]


def _infer_for(site: Site) -> Sequence[Type]:
    expect(yielded(site.regions[0], site.types) == list(site.types), "a carried type changes")
    return site.types


def _infer_repeat(site: Site) -> Sequence[Type]:
    given = yielded(site.regions[0], site.types)
    expect(given == [I1, *site.types], "it must yield an i1 and then the carried values")
    return site.types


def _infer_if(site: Site) -> Sequence[Type]:
    expect(site.types[0] is I1, "its condition must be a scalar i1")
    then, otherwise = (yielded(region, ()) for region in site.regions)
    expect(then == otherwise, "its branches yield different types")
    return then


def at_launch(kernel: Function, size: Size) -> Size:
    """One of a kernel's sizes, in the names of the function that launches it."""
    return sizes.substitute(size, kernel.attributes.get("loop.derived", {}))


def passed_to(kernel: Function) -> list[Size]:
    """The sizes that a launch passes."""
    return [at_launch(kernel, sizes.symbol(x)) for x in kernel.attributes.get("loop.sizes", ())]


def _infer_launch(site: Site) -> Sequence[Type]:
    kernel = function_named(site, site["kernel"])
    expect(kernel.is_kernel, f"@{kernel.name} is not a kernel: it lacks loop.tasks")
    check_into(site, results := site.declared_tensors())
    passed = [BufferType.of(x).of_parts() for x in (*site.tensors, *results)]
    passed += [STATUS] * (site["fault"] is not None) + [DETAILS] * (site["details"] is not None)
    expect(site["details"] is None or site["fault"] is not None, "only a fault has details")
    taken = [
        replace(type, count=at_launch(kernel, type.count)) if isinstance(type, BufferType) else type
        for type in (argument.type for argument in kernel.arguments)
    ]
    expect(passed == taken, f"@{kernel.name} takes {taken}, not {passed}")
    return results


# fmt: off
OPS = (
    op("launch", "inputs*",
        "Runs a kernel on the inputs' buffers and the results'. With `fault`, the message for a "
        "failure, the status word follows. With `details`, a fuller message, so do 16 i64 that "
        "fill each `{}` in it, or `{u}` if unsigned. With `into`, a result has an operand's "
        "buffer, as in kernel.compute.",
        _infer_launch, kernel=SYMBOL, fault=STRING.optional(), details=STRING.optional(),
        into=INTO),
    op("constant", "", "A number in every lane.", _infer_constant, value=DENSE),
    op("index", "", "The value of an index expression, wrapped to the result type.",
        lambda site: register(site.declared_type(), INTEGRAL), of=SIZE),
    op("holds", "", "Whether no size in `where` is negative.",
        lambda site: register(site.declared_type(), _MASKS), where=SIZES),
    op("let", "index", "Names a value, so that later indices can use it.", _infer_let,
        name=STRING, effects=True, literals={0: I64}),
    _arithmetic("add", "a b", NUMBERS, "a + b."),
    _arithmetic("sub", "a b", NUMBERS, "a - b."),
    _arithmetic("mul", "a b", NUMBERS, "a * b."),
    _arithmetic("div", "a b", NUMBERS, "a / b. Integers must neither divide by 0 nor overflow."),
    _arithmetic("rem", "a b", INTEGRAL, "The remainder of loop.div."),
    _arithmetic("fma", "a b c", FLOATS, "a * b + c, rounded once."),
    op("dot_pairs", "a b", "The sum of two products: an i32's halves each count as an i16.",
        _infer_dot),
    _arithmetic("max", "a b", NUMBERS, "As graph.max."),
    _arithmetic("min", "a b", NUMBERS, "As graph.min."),
    _arithmetic("neg", "x", FLOATS, "Flips the sign."),
    _arithmetic("abs", "x", FLOATS, "Clears the sign."),
    _arithmetic("sqrt", "x", FLOATS, "The square root."),
    _arithmetic("floor", "x", FLOATS, "Rounds down."),
    _arithmetic("ceil", "x", FLOATS, "Rounds up."),
    _arithmetic("trunc", "x", FLOATS, "Rounds toward zero."),
    _arithmetic("round", "x", FLOATS, "Rounds to nearest, ties to even."),
    _arithmetic("and", "a b", BITS, "Bitwise and."),
    _arithmetic("or", "a b", BITS, "Bitwise or."),
    _arithmetic("xor", "a b", BITS, "Bitwise exclusive or."),
    _arithmetic("shl", "a b", INTEGRAL, "a << b, for b in [0, bits)."),
    _arithmetic("shr", "a b", INTEGRAL, "a >> b, for b in [0, bits); arithmetic if signed."),
    _arithmetic("popcount", "x", INTEGRAL, "The number of set bits."),
    op("dot", "a b sums",
        "Adds the four products of a's and b's bytes to each i32. `a` and `b` say what their "
        "bytes are: a small one is from 0 to 127, and by default b's are signed and not -128. "
        "With `tiles`, each four lanes are 2 x 2 sums, two rows of a and two columns of b.",
        _infer_dot, a=choice("signed", "unsigned", "small"),
        b=choice("signed", "unsigned").optional(), tiles=BOOL.optional(False)),
    op("dot_halves", "a b sums",
        "Adds two products of a's and b's bytes to each 16-bit half of an i32, where they wrap. "
        "Those of a are from 0 to 127, and those of b are signed.", _infer_dot),
    op("dot_bf16", "a b sums",
        "Adds the two products of a's and b's bf16 halves to each f32, and flushes subnormal "
        "operands and sums to 0. With `nearest` it is two FMAs, the high halves first, as on x86. "
        "With `odd` it rounds each product, their sum and the total to odd, as on Arm. `tiles` is "
        "as in loop.dot, and takes a row's two words in order.",
        _infer_dot_bf16, rounding=choice("nearest", "odd"), tiles=BOOL.optional(False)),
    op("compare", "a b", "As graph.compare.",
        lambda site: with_lanes(I1, lanes_in(same(site.types))), kind=choice(*COMPARISONS)),
    op("select", "condition a b", "a where the condition holds, else b.", _infer_select,
        literals={0: I1}),
    op("any", "mask", "Whether any lane is true.",
        lambda site: element_in(register(site.types[0], _MASKS))),
    op("convert", "x", "As graph.cast.", _infer_convert),
    op("bitcast", "x", "The same bits as another type.", _infer_bitcast),
    op("splat", "x", "A scalar in every lane.", _infer_splat),
    op("shuffle", "a b", "The listed lanes of a and b joined; a scalar for one lane.",
        _infer_shuffle, lanes=INTEGERS),
    op("alloc", "place?", "Uninitialized memory that lasts for the task. `legalize` may give "
        "it a place in the task's scratch, in bytes.", _infer_alloc, effects=True),
    op("table", "", "A read-only buffer in the code.", _infer_table, value=DENSE),
    op("load", "buffer", "Reads at an offset; 0 for lanes where some size in `where` is negative.",
        _infer_load, at=SIZE, where=WHERE),
    op("store", "buffer value", "Writes at an offset, in the lanes that `where` admits.",
        _infer_store, at=SIZE, where=WHERE, effects=True),
    op("atomic", "buffer value",
        "On a GPU, atomically combines an integer with the bits in memory, and gives their old "
        "value. It does not race with other atomics.",
        _infer_atomic, at=SIZE, kind=choice("add", "max", "min"), effects=True),
    op("prefetch", "buffer", "Starts to fetch a cache line, which may lie outside the buffer. "
        "With `write`, other cores give up their copies.",
        _infer_prefetch, at=SIZE, level=INTEGER.optional(1), write=BOOL.optional(False),
        effects=True),
    op("poll", "work", "Adds to the work that a CPU's task has done. After each `period` of it, "
        "ends the task if its call is being stopped.",
        _infer_poll, period=POSITIVE, effects=True),
    op("for", "carried*", "Runs its region for index = start, start + step, ... below stop.",
        _infer_for, index=STRING, start=SIZE.optional(0), stop=SIZE, step=POSITIVE.optional(1),
        regions=1, effects=True),
    op("repeat", "carried*", "Runs its region, and again while the first yielded value is true.",
        _infer_repeat, regions=1, effects=True),
    op("if", "condition", "Runs one of its two regions.", _infer_if, regions=2, effects=True),
    op("yield", "values*", "Ends a region.", lambda site: [], effects=True),
    op("barrier", "", "Waits for the block's threads, and for their writes to shared memory.",
        lambda site: [], effects=True),
    op("exchange", "x", "x from the thread whose number differs by xor with `mask`, in a subgroup "
        "of at least `width`.", lambda site: element_in(register(site.types[0])), mask=INTEGER,
        width=POSITIVE.optional(32), effects=True),
)
# fmt: on
