"""All that a recipe is given, and so, with the target, all that decides a kernel's code."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tensmith.analysis.kernel import Kernel
from tensmith.passes.discardable import ALGORITHM
from tensmith_dialect import sizes
from tensmith_dialect.attributes import identity, map_sizes
from tensmith_dialect.ir import Block, Op, Value
from tensmith_dialect.sizes import Call, Expr, Shape, Size
from tensmith_dialect.support.lazy import cached_property
from tensmith_dialect.types import TensorType, size_names
from tensmith_dialect.verifier import size_names_in

# A polynomial's terms are in the order of their text, so it matters how a name sorts beside these.
_CALLS = ("max(", "min(")


@dataclass(frozen=True, eq=False)
class Request:
    op: Op  # a kernel.compute
    parallel: bool  # whether it is proved to have no race where it stands
    steps: Shape  # of the loops around it, which a failed check reports

    @cached_property
    def kernel(self) -> Kernel:
        return Kernel.of(self.op)

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Of the program's sizes that it mentions, in order."""
        op = self.op
        found = sizes.names_of(self.steps).union(
            *map(size_names_in, (op, *op.regions[0].walk())),
            *(size_names(operand.type) for operand in op.operands),
        )
        return tuple(sorted(name for name in found if not name.startswith("$")))

    def structure(self) -> object:
        """Its `repr` is equal for requests that differ only in locations, and in what values and
        sizes are called, as long as their `names` correspond."""
        ranks = {name: at for at, name in enumerate(sorted((*self.names, *_CALLS)))}
        numbers: dict[Value, int] = {}

        def described(value: Any) -> object:
            match value:
                case int() | None:
                    return value
                case Expr():
                    return [(factor, *map(atom, monomial)) for monomial, factor in value.terms]
                case tuple():
                    return tuple(map(described, value))
                case str():  # it may bind a size
                    return {value: ranks.get(value)}
                case TensorType():
                    return value.element, described(value.shape)
                case dict():
                    return {key: described(item) for key, item in value.items()}
            return identity(value)

        def atom(atom: str) -> object:
            if isinstance(atom, Call):
                return atom.function, described(atom.left), described(atom.right)
            return ranks.get(atom, atom)

        def defined(values: Iterable[Value]) -> object:
            return [(numbers.setdefault(x, len(numbers)), described(x.type)) for x in values]

        def of(op: Op, operands: object) -> object:
            regions = [
                (
                    defined(block.arguments),
                    [of(x, [*map(numbers.get, x.operands)]) for x in block.ops],
                )
                for block in op.regions
            ]
            stated = described(op.meaning), op.attributes.get(ALGORITHM)
            return op.name, operands, stated, regions, defined(op.results)

        kernel = of(self.op, [described(operand.type) for operand in self.op.operands])
        return kernel, self.parallel, described(self.steps), [ranks[call] for call in _CALLS]

    def detached(self) -> Request:
        """With no tie to the program or its text, so that it can go to another process."""
        op = copied(self.op)
        for each in (op, *op.regions[0].walk()):
            each.location = None
        return replace(self, op=op)


def copied(op: Op, change: Callable[[Size], Size] = lambda size: size) -> Op:
    """A copy of a kernel, with each symbolic size changed. It stands in no function."""
    values: dict[Value, Value] = {}
    changed = partial(map_sizes, change=change)

    def fresh(old: Value) -> Value:
        return Value(old.tensor.with_shape(changed(old.tensor.shape)), old.name)

    def block(old: Block) -> Block:
        values.update({argument: fresh(argument) for argument in old.arguments})
        ops = [copy(inner, [values[x] for x in inner.operands]) for inner in old.ops]
        return Block([values[x] for x in old.arguments], ops)

    def copy(old: Op, operands: Iterable[Value]) -> Op:
        types, regions = [fresh(result).type for result in old.results], map(block, old.regions)
        new = Op(old.name, operands, changed(old.attributes), types, regions, old.location)
        values.update(zip(old.results, new.results, strict=True))
        return new

    return copy(op, map(fresh, op.operands))
