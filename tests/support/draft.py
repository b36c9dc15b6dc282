"""A random graph in the making: its values so far, and the choices that every step needs."""

import math

import numpy as np

import tensmith
from tensmith_dialect import sizes
from tensmith_dialect.attributes import Dense
from tensmith_dialect.builder import Builder, conditions_of
from tensmith_dialect.ir import Port, Value
from tensmith_dialect.ops.flow import names_bound_by
from tensmith_dialect.types import (
    BF16,
    C64,
    C128,
    F16,
    F32,
    F64,
    I1,
    I8,
    I16,
    I32,
    I64,
    UI8,
    UI16,
    UI32,
    UI64,
    TensorType,
)

FLOATS = (F32, F32, F32, F32, F16, F16, BF16, F64)
COMPLEX = (C64, C64, C128)
INTEGERS = (I32, I32, I32, I64, I64, I8, I8, I16, UI8, UI16, UI32, UI64)
ELEMENTS = (*FLOATS * 4, *INTEGERS, *COMPLEX, I1, I1)
# Empty, single, primes, and one past a vector, a tile, a contraction's block and a reduction's.
_EXTENTS = (*(1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 12, 16, 17, 33) * 2, 0, 1, 32, 64, 65, 70, 257, 4097)
NAMES = "ABC"
MAX_ELEMENTS = 20_000


def random_array(rng, type, special=False):
    """With `special`, some elements are the values at the edges of their type."""
    shape, element = type.stored.shape, type.element
    if element.block > 1:
        data = rng.integers(0, 256, shape, np.uint8)
        data[..., 1::2] &= 0xFF if special else 0xB3  # an f16 scale is then finite and small
        return data
    if element.is_complex:
        parts = random_array(rng, TensorType((*shape, 2), element.part), special)
        return parts.view(element.dtype).reshape(shape)
    if element.is_float:
        array, exponents = rng.standard_normal(shape), _EXPONENTS[element]
        edges = [np.nan, np.inf, 0, 0, 1, 0.5, *(2.0**n for n in exponents)]
        edges += [-edge for edge in edges]
    else:
        array, (low, high) = (
            rng.integers(*((0, 2) if element is I1 else (-9, 10)), shape),
            element.limits,
        )
        edges = [low, high, 0, 1, min(high, element.bits)]
    array = np.asarray(array).astype(element.dtype)
    if special:
        strays = rng.random(shape) < rng.choice([0, 0.01, 0.1, 0.6])
        array[strays] = rng.choice(np.array(edges, element.dtype), strays.sum())
    return array


# Of the least subnormal, the least normal number and the greatest power of two.
_EXPONENTS = {
    F16: (-24, -14, 15),
    BF16: (-133, -126, 127),
    F32: (-149, -126, 127),
    F64: (-1074, -1022, 1023),
}


class Draft:
    """A step is a function of a draft and an earlier value, which gives one new value or several.
    It need not be careful: one that inference refuses is taken back."""

    def __init__(self, random, steps):
        self.random, self.steps = random, steps
        self.dims = {name: random.choice(_EXTENTS) for name in NAMES}
        self.found = {}  # a guess at each size that the data decides
        self.symbolic = random.choice((0, 0, 0.3, 0.8))
        self.functions, self.parameters = {}, {}
        self.b = Builder(self.functions)
        self.ports, self.values, self.depth = {}, [], 0
        # The sizes in scope that only the run gives. `dims` has about the greatest value of each.
        self.later = []
        self.drawn = []  # the steps that stand

    # Choices

    def choose(self, *options):
        return self.random.choice(options)

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def shuffled(self, items):
        return self.random.sample(list(items), len(items))

    def extent(self, *numbers, new=True):
        """One of some numbers, or a name. Only an argument can bring in a `new` one."""
        if self.later and self.chance(0.2):
            return self.choose(*self.later)
        names = [size for size in map(sizes.symbol, NAMES) if new or self.bound([size])]
        named = names and self.chance(self.symbolic)
        return self.random.choice(names if named else numbers or _EXTENTS)

    def axis(self, x):
        return self.random.randrange(-x.tensor.rank, max(x.tensor.rank, 1))

    def some_axes(self, x):
        rank = x.tensor.rank
        return self.random.sample(range(rank), self.random.randint(min(rank, 1), rank))

    def earlier(self):
        return self.values[-1] if self.chance(0.8) else self.choose(*self.values)

    # Sizes

    def length(self, size):
        return sizes.evaluate(size, self.dims | self.found)

    def count(self, shape):
        return math.prod(max(self.length(size), 1) for size in shape)

    def new_size(self, most):
        """A name for an op to bind."""
        self.dims[name := f"K{len(self.dims) - len(NAMES)}"] = most
        return name

    def bound(self, shape):
        given = {port.size for port in self.ports.values()} | sizes.names_of(self.later)
        given |= sizes.names_of(size for x in self.ports for size in x.tensor.shape)
        return sizes.names_of(shape) <= given

    # Values

    def op(self, name, /, *operands, **attributes):
        return self.b.graph(name, *operands, **attributes)

    def results(self, name, /, *operands, **attributes):
        return self.b.create(f"graph.{name}", operands, attributes).results

    def argument(self, shape, element, size=None):
        if sizes.names_of(shape) & self.found.keys():
            raise tensmith.CompileError("only the run gives that size")
        if self.count(shape) > 4 * MAX_ELEMENTS or any(self.length(n) < 0 for n in shape):
            raise tensmith.CompileError("no such argument")
        later = {at: n for at, n in enumerate(shape) if not sizes.names(n) <= set(NAMES)}
        given = [max(self.length(n), 1) if at in later else n for at, n in enumerate(shape)]
        value = Value(TensorType(tuple(given), element), f"x{len(self.ports)}")
        self.ports[value] = Port(value.name, size)
        for at, length in later.items():
            if self.chance():
                value = self.op("slice", value, axes=[at], starts=[0], ends=[length])
            else:
                counted = self.op("iota", type=TensorType((length,), I64), axis=0)
                value = self.op("gather", value, self.op("rem", counted, given[at]), axis=at)
        return value

    def parameter(self, shape, element):
        """A weight, if its sizes are fixed."""
        type, name = TensorType(tuple(shape), element), f"w{len(self.parameters)}"
        if not type.is_static or self.count(shape) > 4 * MAX_ELEMENTS:
            return self.argument(shape, element)
        self.parameters[name] = type
        return self.op("parameter", type=type, name=name)

    def operand(self, shape, element):
        """A value of this type: an earlier one, a constant, an iota, or an argument."""
        type = TensorType(tuple(shape), element)
        known = [value for value in self.values if value.type == type]
        how = self.choose(*["known"] * 4, "permuted", "literal", "iota", "weight", "narrow")
        if how == "known" and known:
            return self.choose(*known)
        if how == "literal" and type.is_static and self.count(shape) < 500:
            rng = np.random.default_rng(len(self.b.ops))
            return self.op("constant", value=Dense.of(random_array(rng, type, self.chance(0.2))))
        if how == "iota" and shape and element in FLOATS + INTEGERS and self.bound(shape):
            return self.op("iota", type=type, axis=self.random.randrange(len(shape)))
        if how == "permuted":
            order = self.shuffled(range(len(shape)))
            source = self.choose(self.argument, self.argument, self.parameter)
            turned = source([shape[order.index(at)] for at in range(len(shape))], element)
            return self.op("transpose", turned, perm=order)
        if how == "narrow" and element is F32 and self.chance():
            return self.op("cast", self.parameter(shape, self.choose(F16, BF16)), to=F32)
        return (self.parameter if how == "weight" else self.argument)(shape, element)

    def beside(self, x, element=None):
        """An operand that broadcasts against `x`."""
        shape = x.tensor.shape
        if self.chance():
            shape = [self.choose(size, size, 1) for size in shape[self.choose(0, 0, 1, 2) :]]
        return self.operand(shape, element or x.tensor.element)

    def index(self, shape, size):
        """Indices into an axis of this size. A few are left as they come, and may be outside."""
        index = self.operand(shape, self.choose(I64, I64, I32, I8, UI8))
        if self.chance(0.5 if self.length(size) > 9 and index.tensor.element is not UI8 else 0.02):
            return index
        limit = self.op("size", of=sizes.minimum(size, 127))
        return self.op("rem", index, self.op("cast", limit, to=index.tensor.element))

    def typed(self, x, elements):
        """`x` if it has one of these types, or else converted to one."""
        if x.tensor.element in elements:
            return x
        if x.tensor.element.is_complex:
            return self.typed(self.op(self.choose("real", "imag"), x), elements)
        return self.op("cast", x, to=self.choose(*elements))

    def ranked(self, x, least, most=8):
        """`x` with axes joined or added until its rank is in this range."""
        shape = list(x.tensor.shape)
        while len(shape) > most:
            at = self.random.randrange(len(shape) - 1)
            shape[at : at + 2] = [shape[at] * shape[at + 1]]
        if len(shape) < x.tensor.rank:
            return self.op("reshape", x, shape=shape, allowzero=True)
        if len(shape) < least:
            return self.op(
                "unsqueeze", x, axes=self.random.sample(range(least), least - len(shape))
            )
        return x

    def floats(self, x, least=0, most=8):
        return self.ranked(self.typed(x, FLOATS), least, most)

    # Steps

    def runs(self, op):
        """Whether the op is small, and its conditions hold at the chosen sizes."""
        for condition in conditions_of(op, self.functions):
            slack = self.length(condition.left - condition.right)
            if slack < 0 or (slack and condition.relation == "eq"):
                return False
        return all(self.count(value.tensor.shape) <= MAX_ELEMENTS for value in op.results)

    def step(self, make=None):
        """Tries a step, and says whether it stands."""
        if self.depth > 2:  # loops and calls take steps of their own
            return False
        self.depth += 1
        ops, ports, values = len(self.b.ops), dict(self.ports), list(self.values)
        b, functions, later, drawn = self.b, set(self.functions), self.later, self.drawn
        try:
            made = (make := make or self.choose(*self.steps))(self, self.earlier())
            stands = all(map(self.runs, b.ops[ops:]))
        except tensmith.CompileError:
            stands = False
        self.b, self.values, self.depth = b, values, self.depth - 1
        self.later, self.drawn = later, [*self.drawn, make] if stands else drawn
        if stands:
            self.later = later + [sizes.symbol(x) for op in b.ops[ops:] for x in names_bound_by(op)]
            self.values += [made] if isinstance(made, Value) else self.shuffled(made)
        else:
            self.ports = ports
            del b.ops[ops:]
            for name in set(self.functions) - functions:
                del self.functions[name]
        return stands
