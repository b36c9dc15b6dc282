"""The instructions with which a CPU's register tile multiplies. Layouts and recipes all ask here.

Each adds `depth` products to every lane of a vector of accumulators. One operand is a run of so
many elements, which all lanes share. The other has a run for each lane, side by side.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from tensmith_dialect import sizes
from tensmith_dialect.ir import Value
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import BF16, F32, I8, I16, I32, UI8, DType

from .description import Target

# The bytes in a lane. The integer ops pad their depth to a multiple, which a dot instruction takes.
WORD = 4


@dataclass(frozen=True)
class DotInstruction:
    name: str
    left: DType
    right: DType
    accumulator: DType
    depth: int = 1
    features: tuple[str, ...] = ()  # a target needs one of these
    # With 2, it takes two rows at once, and each four lanes are 2 x 2 sums.
    rows: int = 1
    is_symmetric: bool = False  # its left operand must not be -128
    # If not 0, it sums in the 16-bit halves of a lane, which hold so many steps of k.
    span: int = 0
    # How it rounds, if that is not as FMAs do. Then only a capsule can choose it.
    rounding: str = ""

    def takes(self, left: DType, right: DType) -> bool:
        """Whether its operands hold every value of these types."""
        pairs = (self.left, left), (self.right, right)
        return all(own is x or (own is I16 and x in (I8, UI8)) for own, x in pairs)

    def chain(self, block: int) -> int:
        """The steps in one chain of a product with this `block`. Narrow operands get more, which
        take as much of the cache."""
        steps = block * max(4 // self.right.bytes, 1)
        return steps + -steps % self.depth

    @property
    def turned(self) -> DotInstruction:
        return self if self.rows > 1 else replace(self, left=self.right, right=self.left)


# The fastest first. x86's `pmaddubsw` saturates, so only `code_instruction` has it.
DOT_INSTRUCTIONS = (
    DotInstruction("usmmla", UI8, I8, I32, 8, ("i8mm",), rows=2),
    DotInstruction("smmla", I8, I8, I32, 8, ("i8mm",), rows=2),
    DotInstruction("ummla", UI8, UI8, I32, 8, ("i8mm",), rows=2),
    DotInstruction("usdot", UI8, I8, I32, 4, ("i8mm",)),
    DotInstruction("sdot", I8, I8, I32, 4, ("dotprod",)),
    DotInstruction("udot", UI8, UI8, I32, 4, ("dotprod",)),
    DotInstruction("vpdpbusd", UI8, I8, I32, 4, ("avx512vnni", "avxvnni")),
    DotInstruction("pmaddwd", I16, I16, I32, 2, ("sse4.2",)),
    DotInstruction("bfmmla", BF16, BF16, F32, 4, ("bf16",), rows=2, rounding="odd"),
    DotInstruction("bfdot", BF16, BF16, F32, 2, ("bf16",), rounding="odd"),
    DotInstruction("vdpbf16ps", BF16, BF16, F32, 2, ("avx512bf16",), rounding="nearest"),
)
# Those that a capsule names. `bfmmla` has the bits of `bfdot`, and takes its place where it fits.
BF16_DOTS = {each.name: each for each in DOT_INSTRUCTIONS if each.rounding and each.rows == 1}


def needs_register_tile(instruction: str | None) -> bool:
    """Whether a product that states it has its bits only in the contraction's own recipe."""
    return instruction in BF16_DOTS


def bf16_dot(target: Target) -> str:
    """The name of the one that the target has, or nothing."""
    return next((x.name for x in BF16_DOTS.values() if {*x.features} & {*target.requires}), "")


def stated_instruction(name: str | None, depth: Size) -> DotInstruction | None:
    """The fastest one with the bits of that one, if it is among `BF16_DOTS`."""
    if (stated := BF16_DOTS.get(name or "")) is None:
        return None
    alike = (each for each in DOT_INSTRUCTIONS if each.rounding == stated.rounding)
    return next((each for each in alike if sizes.divide(depth, each.depth)[1] == 0), stated)


def multiply_add(element: DType) -> DotInstruction:
    """What serves where no other does. Narrower operands are widened for it."""
    return DotInstruction("fma" if element.is_float else "mul", element, element, element)


def in_one_row(instruction: DotInstruction) -> DotInstruction:
    """The simplest one with the same bits."""
    alike = (each for each in BF16_DOTS.values() if each.rounding == instruction.rounding)
    return next(alike, multiply_add(instruction.accumulator))


def dot_instruction(
    target: Target, left: DType, right: DType, accumulator: DType, depth: Size
) -> DotInstruction:
    """For a sum of `depth` products. Integer sums are exact, so the choice changes no bit."""
    fitting = (
        each
        for listed in DOT_INSTRUCTIONS
        if listed.accumulator is accumulator and sizes.divide(depth, listed.depth)[1] == 0
        if not listed.rounding and not set(listed.features).isdisjoint(target.requires)
        for each in (listed, listed.turned)
        if each.takes(left, right)
    )
    return next(fitting, multiply_add(accumulator))


def code_instruction(target: Target, codes: DType, largest: int) -> DotInstruction:
    """For activations from -127 to 127, and weights' codes of at most this magnitude, four at a
    time. Where the target has none, legalization expands it."""
    is_small = codes is UI8 and largest <= I8.limits[1]
    for element in (I8, UI8) if is_small else (codes,):
        if (found := dot_instruction(target, I8, element, I32, 4)).depth == 4:
            return found
    portable = DotInstruction("dot", I8, codes, I32, 4, is_symmetric=True)
    if not is_small or "sse4.2" not in target.requires:
        return portable
    words = I16.limits[1] // (2 * I8.limits[1] * largest)
    return replace(portable, name="pmaddubsw", span=4 << words.bit_length() - 1)


def instruction_for(
    target: Target, left: Value, right: Value, depth: Size, stated: str | None = None
) -> DotInstruction:
    """A product states its operands' types by casting them to its accumulator's. Its capsule may
    have `stated` an instruction."""
    # Late, since options name instructions, and a warm cache needs no op.
    from tensmith_dialect.ops.elementwise.pointwise import narrow_source

    if left.tensor.element is F32 and (instruction := stated_instruction(stated, depth)):
        return instruction
    own = ((narrow_source(x) or x).tensor.element for x in (left, right))
    return dot_instruction(target, next(own), next(own), left.tensor.element, depth)
