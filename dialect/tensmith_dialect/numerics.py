"""What an op promises of its results, and the means to test that: error bounds and probes.

The bounds are the usual forward ones. With unit roundoff u, a sum whose longest chain has d
additions errs by at most d * u * (the sum of the magnitudes). They hold barring overflow on the
way, so an element whose intermediate results can overflow in some order is not judged.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from .ir import Attributes, Op
from .types import Array, DType

LEAST_NORMAL = 2.0**-126  # of f32 and of bf16
# The orders of summation, which docs/reference/numerics.md describes.
Order: TypeAlias = Literal[
    "none", "lanes", "blocks", "prefix", "stages", "tiles", "pairs", "groups", "unspecified"
]
# In the order "lanes", term k goes to lane k mod LANES. A tree then joins lanes this far apart.
LANES, HALVES = 32, (16, 8, 4, 2, 1)


@dataclass(frozen=True)
class Promise:
    """How generated code computes one operation. An op has several where its meaning turns on an
    attribute or a type, and the last one that covers a use of it counts."""

    method: str  # names its capsule
    order: Order
    ulps: float  # the error of its elementary functions, in units in the last place
    operation: str = ""  # by default the op's name, and then the values of `attributes`
    attributes: Attributes = field(default_factory=dict)
    when: Callable[[Op], bool] = lambda op: True

    @property
    def is_exact(self) -> bool:
        """Whether IEEE 754 or integer arithmetic fixes every bit."""
        return self.order == "none" and not self.ulps

    def covers(self, op: Op) -> bool:
        return all(op[name] == value for name, value in self.attributes.items()) and self.when(op)


def exact(method: str) -> Promise:
    return Promise(method, "none", 0)


MOVES = exact("index")  # it does no arithmetic on its operands' elements


def by_choice(attribute: str, promises: Mapping[str, Promise]) -> list[Promise]:
    return [replace(promise, attributes={attribute: word}) for word, promise in promises.items()]


def sizes_of(names: str, *values: tuple[int, ...]) -> list[dict[str, int]]:
    return [dict(zip(names, row, strict=True)) for row in values]


# Empty, one element, primes, and one past a vector, a register tile and each kind of block.
PLAIN = sizes_of("MN", (0, 3), (1, 1), (3, 17), (31, 67))
ROWS = sizes_of("MN", (2, 0), (0, 2), (1, 1), (7, 33), (37, 5), (2, 4097), (1, 12301))
PRODUCTS = sizes_of(
    "MKN", (0, 3, 2), (3, 0, 5), (1, 1, 1), (1, 300, 70), (7, 257, 17), (67, 19, 65)
)
IMAGES = sizes_of("NHW", (0, 4, 4), (1, 3, 3), (2, 7, 19))


class Probe(NamedTuple):
    """A use of an op for `certify` to try. `runs` gives the sizes' values for each call."""

    shapes: Sequence[str]  # of the operands, such as "M N+2"
    attributes: Mapping[str, Any] = {}
    runs: Sequence[Mapping[str, int]] = PLAIN
    elements: Mapping[int, DType] = {}  # of the operands that are not of the type under test
    result: str | None = None  # the shape of an op that has no operand to give it


def finite_magnitude(x: Array) -> Array:
    return np.where(np.isfinite(x), np.abs(x), 0)


@dataclass(frozen=True)
class ErrorModel:
    """One op on given inputs, as its bound sees it: under what a capsule states, in some type."""

    attributes: Attributes
    inputs: Sequence[Array]  # as float64
    expected: Array
    reference: Callable[..., Array]  # of other inputs, in float64
    order: Order
    ulps: float
    relative_to_operand: bool
    unit: float
    tiny: float  # the least positive number
    huge: float
    # With an instruction: those three of the format that it multiplies, whether the operands are
    # rounded to it, and the keys in a block of online softmax.
    multiplied: tuple[float, float, float] | None = None
    rounds_operands: bool = False
    key_block: int = 256
    flushes: bool = False  # subnormal operands and sums to 0
    result: int = 0  # which of the op's results is `expected`

    @property
    def is_double(self) -> bool:
        """Whether the reference, which computes in f64, rounds as coarsely as the capsule."""
        return self.unit == 2.0**-53

    def spacing(self, x: Array) -> Array:
        return np.asarray(np.maximum(np.ldexp(self.unit, np.frexp(x)[1]) * (x != 0), self.tiny))

    def unless_overflow(self, allowed: Array, reach: Array) -> Array:
        """`reach` is the largest that finite operands can make an intermediate result."""
        return np.where(reach > self.huge / 2, np.inf, allowed)

    def summing(self, length: int) -> float:
        """The additions on the longest path through a sum of `length` terms."""
        chain: float = length
        if self.order in ("lanes", "prefix"):
            chain = min(length, min(length, 4096) / 32 + 6 + math.log2(length / 4096 + 1) + 1)
        elif self.order == "blocks":
            chain = min(length, 256) + length / 256
        elif self.order == "pairs":  # rounding to odd doubles each error
            chain = 2 * min(length, 512) + length / 512
        elif self.order == "tiles":  # terms are aligned and truncated, which doubles each error
            chain = 2 * length + 2
        return chain + length * self.is_double  # there the reference's own sum errs as much again

    def on_magnitudes(self) -> Array:
        return self.reference(*map(finite_magnitude, self.inputs))

    def in_ulps(self, magnified: Array | float = 0) -> Array:
        """In f64 the reference rounds too, and its own error may be `magnified` by so many ulps."""
        scale = np.abs(self.expected)
        if self.relative_to_operand:
            scale = np.maximum(np.maximum(scale, np.abs(self.inputs[0])), 2 * self.unit)
        ulps = self.ulps + (2 + magnified if self.is_double else 0)
        return np.asarray(ulps * self.spacing(scale))

    def products(self, length: int) -> Array:
        """For sums of `length` products of the first two operands, and any bias."""
        reach = self.on_magnitudes()
        allowed = (self.summing(length) + 2) * self.unit * reach + length * self.tiny
        if self.multiplied and (self.rounds_operands or self.flushes):
            unit, tiny, huge = self.multiplied
            allowed = allowed + self._rounded_operands(unit * self.rounds_operands, tiny, huge)
            allowed = allowed + 2 * length * tiny * self.flushes
        return self.unless_overflow(allowed, reach)

    def rounds_to_infinity(self, x: Array) -> Array:
        huge = self.multiplied[2] if self.multiplied and self.rounds_operands else np.inf
        return np.asarray(finite_magnitude(x) > huge)

    def _rounded_operands(self, unit: float, tiny: float, huge: float) -> Array:
        """One may overflow, or become 0 beside an infinity. What it enters is not judged."""
        a, b, *bias = map(finite_magnitude, self.inputs)

        def product(*operands: Array) -> Array:
            return self.reference(*map(finite_magnitude, operands), *(0 * x for x in bias))

        grown = product(*(x * (1 + unit) + tiny * (x > 0) for x in (a, b))) - product(a, b)
        odd_a, odd_b = (1.0 * ((x > huge) | (x < tiny) & (x > 0)) for x in (a, b))
        is_exposed = product(odd_a, 1 + 0 * b) + product(1 + 0 * a, odd_b) > 0
        return np.where(is_exposed, np.inf, grown)


Bound: TypeAlias = Callable[[ErrorModel], Array]


class Normwise(NamedTuple):
    """A bound on the 2-norm of each row's error: (attributes, operand, got, expected) -> for each
    element, its row's error as a share of the bound, and in units of roundoff."""

    errors: Callable[[Attributes, Array, Array, Array], tuple[Array, Array]]


def share_of(error: Array, allowed: Array, is_judged: Array) -> Array:
    share = np.nan_to_num(error / allowed, nan=np.inf, posinf=np.inf)
    return np.where(is_judged & (error != 0), share, 0)
