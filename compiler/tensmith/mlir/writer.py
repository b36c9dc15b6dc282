"""The text of one MLIR function: values, nested regions, and index arithmetic."""

from __future__ import annotations

import functools
import itertools
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from tensmith_dialect import sizes
from tensmith_dialect.attributes import Dense
from tensmith_dialect.sizes import Call, Shape, Size
from tensmith_dialect.text.literals import print_scalar, print_string
from tensmith_dialect.types import I1, DType, TensorType


def scalar_type(element: DType) -> str:
    """The `arith` dialect's integers have no sign: each op says how it reads them."""
    return element.name.removeprefix("u")


def tensor_type(type: TensorType) -> str:
    extents = (size if isinstance(size, int) else "?" for size in type.stored.shape)
    return f"tensor<{''.join(f'{n}x' for n in extents)}{scalar_type(type.stored.element)}>"


def listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


class Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.depth = 1
        self._numbers = itertools.count()
        # The values of size names and axes, and of what has been computed, in the open regions.
        self.known = ChainMap[str, str]()

    def fresh(self) -> str:
        return f"%{next(self._numbers)}"

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    def value(self, text: str) -> str:
        """The result of an op without effects, which is made once."""
        if text not in self.known:
            self.known[text] = self.fresh()
            self.line(f"{self.known[text]} = {text}")
        return self.known[text]

    @contextmanager
    def region(self, head: str, tail: str = "") -> Iterator[None]:
        self.line(f"{head} {{")
        self.depth, self.known = self.depth + 1, self.known.new_child()
        yield
        self.depth, self.known = self.depth - 1, self.known.parents
        self.line(f"}} {tail}".rstrip())

    def constant(self, number: float | Dense, element: DType) -> str:
        literal = number if isinstance(number, Dense) else Dense.scalar(number, element)
        if element.is_complex:
            parts = literal.array().real, literal.array().imag
            joined = listed(self.constant(Dense.of(part), element.part) for part in parts)
            return self.value(f"complex.create {joined} : {element}")
        type = "" if element is I1 else f" : {scalar_type(element)}"
        return self.value(f"arith.constant {print_scalar(literal.array(), element)}{type}")

    def index(self, size: Size) -> str:
        if isinstance(size, int):
            return self.value(f"arith.constant {size} : index")
        terms = []
        for monomial, coefficient in sizes.terms(size):
            factors = [*map(self._atom, monomial)]
            factors += [self.index(coefficient)] * (coefficient != 1 or not factors)
            terms.append(functools.reduce(functools.partial(self._on_indices, "muli"), factors))
        return functools.reduce(functools.partial(self._on_indices, "addi"), terms)

    def indices(self, at: Shape) -> str:
        return listed(map(self.index, at))

    def _on_indices(self, name: str, a: str, b: str) -> str:
        return self.value(f"arith.{name} {a}, {b} : index")

    def _atom(self, atom: str) -> str:
        if not isinstance(atom, Call):
            return self.known[atom]
        a, b = self.index(atom.left), self.index(atom.right)
        if atom.function != "floordiv":
            return self._on_indices(f"{atom.function}si", a, b)
        divisor = b if isinstance(atom.right, int) else self._on_indices("maxsi", b, self.index(1))
        return self._on_indices("floordivsi", a, divisor)

    def holds(self, where: Sequence[Size]) -> str:
        """Whether no size in `where` is negative."""
        least = functools.partial(self._on_indices, "minsi")
        slack = functools.reduce(least, map(self.index, where or [0]))
        return self.value(f"arith.cmpi sge, {slack}, {self.index(0)} : index")

    def check(self, condition: str, message: str) -> None:
        self.line(f"cf.assert {condition}, {print_string(message)}")

    def empty(self, type: TensorType) -> str:
        open_sizes = self.indices(tuple(size for size in type.shape if not isinstance(size, int)))
        self.line(f"{(result := self.fresh())} = tensor.empty({open_sizes}) : {tensor_type(type)}")
        return result

    def _results(self, types: Sequence[str]) -> tuple[str, list[str]]:
        """What an op with results of these types starts with, and their names."""
        name = self.fresh()
        if len(types) < 2:
            return f"{name} = " * len(types), [name] * len(types)
        return f"{name}:{len(types)} = ", [f"{name}#{at}" for at in range(len(types))]

    def _yield(self, values: Sequence[str], types: Sequence[str], op: str = "scf.yield") -> None:
        self.line(f"{op} {listed(values)} : {listed(types)}" if types else op)

    def _carry(self, carried: list[str]) -> str:
        """Puts a region's arguments in their place, and gives what initializes those."""
        initial, carried[:] = carried[:], [self.fresh() for _ in carried]
        return listed(f"{name} = {x}" for name, x in zip(carried, initial, strict=True))

    def loop(self, stop: str, carried: list[str], types: Sequence[str]) -> Iterator[str]:
        """Yields the index once, for the body to be written. The body updates `carried`."""
        index, initial = self.fresh(), self._carry(carried)
        targets, results = self._results(types)
        head = f"{targets}scf.for {index} = {self.index(0)} to {stop} step {self.index(1)}"
        with self.region(f"{head} iter_args({initial}) -> ({listed(types)})" if types else head):
            yield index
            self._yield(carried, types)
        carried[:] = results

    def repeat(
        self, carried: list[str], types: Sequence[str]
    ) -> Iterator[tuple[str, Callable[[str], None]]]:
        """As `loop`, but the body ends by telling what is yielded whether to run again."""
        state, types, again = [self.index(0), *carried], ["index", *types], list[str]()
        initial, (targets, results) = self._carry(state), self._results(types)
        kinds, (index, *carried[:]) = f"({listed(types)})", state
        with self.region(f"{targets}scf.while ({initial}) : {kinds} -> {kinds}"):
            yield index, again.append
            following = self._on_indices("addi", index, self.index(1))
            self._yield([following, *carried], types, f"scf.condition({again[0]})")
        names = [self.fresh() for _ in types]
        with self.region("do"):
            self.line(f"^bb0({listed(f'{x}: {t}' for x, t in zip(names, types, strict=True))}):")
            self._yield(names, types)
        carried[:] = results[1:]

    def branch(self, condition: str, values: list[str], types: Sequence[str]) -> Iterator[bool]:
        """Yields True and then False, for the two sides. Each leaves its results in `values`."""
        before, (targets, results) = values[:], self._results(types)
        for head in (f"{targets}scf.if {condition} -> ({listed(types)})", "else"):
            with self.region(head):
                values[:] = before
                yield head != "else"
                self._yield(values, types)
        values[:] = results

    def loops(self, extents: dict[str, Size], carried: list[str], *types: str) -> Iterator[None]:
        """A nest over named axes, in their order."""
        if not extents:
            yield
            return
        (axis, extent), *inner = extents.items()
        for index in self.loop(self.index(extent), carried, types):
            self.known[axis] = index
            yield from self.loops(dict(inner), carried, *types)
