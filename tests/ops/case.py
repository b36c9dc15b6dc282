"""Many uses of ops as one program, with inputs for it."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

import tensmith
from tensmith.capsules import Numerics
from tensmith_dialect import sizes
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Block, Function, Module, Port, Value, default_outputs
from tensmith_dialect.text.size_syntax import parse_size
from tensmith_dialect.types import F32, DType, TensorType


@dataclass(frozen=True)
class Operand:
    shape: str  # such as "2, N+1", or "" for a scalar
    element: DType | None = None  # by default the use's
    transposed: bool = False  # it is passed with its axes reversed, and a transpose undoes that
    constant: bool = False
    indexes: str | None = None  # the size of the axis that its values point into

    def type(self, element):
        shape = tuple(parse_size(size) for size in self.shape.split(",") if size)
        return TensorType(shape[::-1] if self.transposed else shape, self.element or element)


@dataclass(frozen=True)
class Use:
    op: str
    operands: tuple[Operand, ...]
    attributes: dict
    element: DType
    domain: tuple[float, float] = (-2, 2)  # of ordinary floats
    declared: str | None = None  # the result's shape, where nothing else gives it

    def build(self, builder, arguments):
        operands = [
            builder.graph("transpose", argument) if operand.transposed else argument
            for operand, argument in zip(self.operands, arguments, strict=True)
        ]
        types = self.declared and [Operand(self.declared).type(self.element)]
        builder.name_size = lambda result, axis: str(builder.fresh_size("found"))
        return builder.create(f"graph.{self.op}", operands, self.attributes, types).results

    def __str__(self):
        types = ", ".join(str(operand.type(self.element)) for operand in self.operands)
        return f"graph.{self.op} {types} {self.attributes}"


def edge_values(element):
    if element.is_complex:
        parts = edge_values(element.part)
        return np.stack([parts, np.roll(parts, 5)], -1).view(element.dtype).ravel()
    if element.is_float:
        limits = np.finfo(element.dtype)
        magnitudes = [0, 1, 0.5, 2, 2.5, 3, np.inf, limits.max, limits.tiny]
        magnitudes += [limits.smallest_subnormal, 128, 2.0**31, 2.0**63, 2.0**64]
        return np.array([np.nan, *magnitudes, *(-np.array(magnitudes, float))], element.dtype)
    low, high = element.limits
    numbers = (0, 1, -1, 2, -2, 3, 7, -7, element.bits - 1, element.bits, low, low + 1, high)
    return np.array(sorted({n for n in numbers if low <= n <= high}), element.dtype)


def _ordinary(rng, use, count, element):
    if element.is_complex:
        return _ordinary(rng, use, 2 * count, element.part).view(element.dtype)
    if element.is_float:
        return rng.uniform(*use.domain, count).astype(element.dtype)
    low, high = element.limits
    any_size = rng.integers(low, high, count, element.dtype, endpoint=True)
    # Odd, so that a long product does not wrap to 0.
    small = (2 * rng.integers(-4, 4, count) + 1).astype(element.dtype)
    return any_size if high == 1 else np.where(rng.random(count) < 0.5, any_size | 1, small)


def _with_edge_pairs(rng, values, element, position):
    """Operands 0 and 1 begin with every pair of edge values, as far as they are long enough."""
    edges = edge_values(element)
    grid = [np.tile(edges, edges.size), np.repeat(edges, edges.size)]
    front = (grid[position] if position < 2 else rng.permutation(grid[0]))[: values.size]
    values[: front.size] = front
    return values


def _with_stray_edges(rng, values, element):
    strays = [np.nan, np.inf, -np.inf, -0.0] if element.part.is_float else edge_values(element)
    if values.size:
        values[rng.integers(values.size, size=len(strays))] = strays
    return values


@dataclass(frozen=True, eq=False)
class Case:
    """`module` has each use's operands as arguments, and each use's results as results."""

    name: str
    uses: tuple[Use, ...]
    dims: tuple[dict[str, int], ...]  # the sizes to run it at
    pointwise: bool = False
    # By operation, how far the tests let it err, whatever it promises. Any other has to be exact.
    limits: dict[str, Numerics] = field(default_factory=dict)

    def __repr__(self):
        return self.name

    def _operands(self):
        for number, use in enumerate(self.uses):
            for position, operand in enumerate(use.operands):
                yield f"u{number}_{position}", use, position, operand

    @cached_property
    def _built(self):
        builder, results = Builder(), {}
        arguments = [Value(x.type(use.element), name) for name, use, _, x in self._operands()]
        unused = iter(arguments)
        for use in self.uses:
            made = use.build(builder, [next(unused) for _ in use.operands])
            results |= dict.fromkeys(made, use)
        builder.create("func.return", list(results))
        # A size that no operand has needs an argument to come from.
        arguments += [Value(Operand(f"{n}, 0").type(F32), f"size{n}") for n in self.dims[0]]
        ports = tuple(Port(argument.name) for argument in arguments)
        main = Function("main", Block(arguments, builder.ops), ports, default_outputs(len(results)))
        return Module.of(main), list(results.values())

    @property
    def module(self):
        return self._built[0]

    @property
    def use_of_each_result(self):
        return self._built[1]

    def _arrays(self, dims, edges, constant, indexed=None):
        rng, arrays = np.random.default_rng(list(dims.values())), {}
        for name, use, position, operand in self._operands():
            if operand.constant != constant:
                continue
            type = operand.type(use.element).substitute(dims)
            values = _ordinary(rng, use, type.count, type.element)
            if operand.indexes is not None:
                size = min(sizes.evaluate(parse_size(operand.indexes), indexed or dims), 127)
                low = -size if type.element.kind == "signed" else 0
                values = rng.integers(low, size, type.count, type.element.dtype)
            elif edges and self.pointwise:
                values = _with_edge_pairs(rng, values, type.element, position)
            elif edges:
                values = _with_stray_edges(rng, values, type.element)
            arrays[name] = values.reshape(type.shape)
        return arrays

    @cached_property
    def constants(self):
        return self._arrays({}, edges=False, constant=True)

    def inputs(self, dims, edges=False, indexed=None):
        """With `indexed`, indices are in range at those sizes."""
        given = {f"size{name}": np.zeros((size, 0), np.float32) for name, size in dims.items()}
        return self._arrays(dims, edges, False, indexed) | given

    def calls(self):
        """Inputs at each of the sizes, and again at the last with edge values among them."""
        return [*map(self.inputs, self.dims), self.inputs(self.dims[-1], edges=True)]

    def compile(self, **options):
        return tensmith.compile(self.module, constants=self.constants, **options)

    def in_first_element(self):
        uses = tuple(use for use in self.uses if use.element is self.uses[0].element)
        return replace(self, uses=uses)
