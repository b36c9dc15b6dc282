"""Sorts a kernel's axes into a loop nest, and says what each loop needs before it starts."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tensmith.analysis.cost import op_cycles
from tensmith.analysis.kernel import Kernel
from tensmith.kernel.fixed_order import UNROLLED_LENGTH
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op
from tensmith_dialect.kernels.dependences import Axes
from tensmith_dialect.sizes import Size
from tensmith_dialect.support.lazy import cached_property

Index: TypeAlias = Mapping[str, Size]  # a point, or with `lane` in it a vector of points

# The points of short axes that are computed together: a 4 x 4 matrix.
_MOST_UNROLLED = 16
_FEWEST_LANES = 4
# A sum stands in the code term by term if that takes no more ops than this.
_UNROLLED_OPS = 512


def lengths_of_row(kernel: Kernel) -> list[Size]:
    """What `Nest.longest` has to bound. An empty row may still have a long axis."""
    extents = (kernel.extents[axis] for axis in kernel.summed)
    return [*dict.fromkeys((kernel.count(kernel.summed), *filter(sizes.names, extents)))]


@dataclass(frozen=True, eq=False)
class Nest:
    """Tasks, lanes and threads share out the `parallel` axes. At each of their points, the
    `unrolled` axes are computed side by side, and every other axis is a loop.

    With `keeps`, scratch can hold a costly value for the loops inside. No sum is longer than
    `longest`, where the code stands in a branch that sees to that. With `unrolls_all`, short axes
    are unrolled even if their points have no work in common.
    """

    kernel: Kernel
    keeps: bool
    longest: int | None = None
    unrolls_all: bool = False

    def is_nested(self, op: Op) -> bool:
        """Whether it runs other ops."""
        return bool(op.regions) or op in self.kernel.over

    def length(self, axes: Iterable[str]) -> Size:
        """The number of their points, or a bound on it."""
        count, is_summed = self.kernel.count(axes := list(axes)), self.kernel.all_summed >= {*axes}
        return self.longest if self.longest and is_summed and sizes.names(count) else count

    @cached_property
    def single(self) -> Axes:
        return frozenset(axis for axis, extent in self.kernel.extents.items() if extent == 1)

    @cached_property
    def axes(self) -> Mapping[Op, Axes]:
        """Those that each op varies along, and that have several steps."""
        return {op: axes - self.single for op, axes in self.kernel.depends.items()}

    @cached_property
    def stored(self) -> Axes:
        return self.kernel.dependences.stored - self.single

    @cached_property
    def written(self) -> list[str]:
        """The axes of the results, from the one with the longest stride in memory."""
        stores = sorted(self.kernel.touched, key=lambda op: -len(self.axes[op]))
        indices = [sizes.names(index) for op in stores[:1] for index in op["at"]]
        every = (axis for axis in self.kernel.extents if any(axis in self.axes[x] for x in stores))
        return sorted(
            every, key=lambda a: max((n for n, x in enumerate(indices) if a in x), default=-1)
        )

    @cached_property
    def unrolled(self) -> list[str]:
        """Short axes whose points have work in common, as the columns of a small matrix do."""
        extents, chosen = self.kernel.extents, list[str]()
        short = [x for x in self.written if extents[x] in range(2, UNROLLED_LENGTH + 1)]
        long = {*self.written} - {*short}
        if (
            self.keeps
            and short[-1:] == self.written[-1:]
            and all(map(self.fills_vectors, short[-1:]))
        ):
            short = short[:-1]
        for axis in reversed(short):
            is_shared = any(axis not in axes and axes & long for axes in self.axes.values())
            in_control_flow = any(axis in self.axes[op] for op in self.kernel.ops if op.regions)
            fits = sizes.at_most(self.kernel.count([axis, *chosen]), _MOST_UNROLLED)
            chosen[:0] = [axis] * ((is_shared or self.unrolls_all) and fits and not in_control_flow)
        return chosen

    def fills_vectors(self, axis: str) -> bool:
        """Whether a short axis has enough steps for a CPU's vector, and all sums vary along it."""
        kernel = self.kernel
        return (
            not sizes.at_most(kernel.extents[axis], _FEWEST_LANES - 1)
            and all(kernel.stride(op, axis) in (0, 1) for op in kernel.accesses)
            and all(axis in self.axes[op] for op in kernel.ops if self.is_nested(op))
        )

    @cached_property
    def parallel(self) -> list[str]:
        """The axes of every result, but for those whose points would repeat a sum or a loop."""
        taken = {*self.unrolled, *self.kernel.all_summed}
        axes = [x for x in self.written if all(x in self.axes[op] for op in self.kernel.touched)]
        axes = [axis for axis in axes if axis not in taken]
        for op in filter(self.is_nested, self.kernel.ops if self.keeps else ()):
            axes = [axis for axis in axes if axis in self.axes[op]] or axes
        return axes

    def side_by_side(self, index: Index) -> list[Index]:
        """The points that are computed together at one point of the parallel axes."""
        steps = (range(sizes.limit(self.kernel.extents[axis])) for axis in self.unrolled)
        return [
            {**index, **dict(zip(self.unrolled, at, strict=True))}
            for at in itertools.product(*steps)
        ]

    # What an op needs

    def _inside(self, op: Op) -> Iterator[Op]:
        return (inner for region in op.regions for inner in region.walk())

    def frontier(self, ops: Iterable[Op], bound: Axes) -> list[Op]:
        """The last of the ops behind these that vary along the `bound` axes alone."""
        reached, found = list(dict.fromkeys(ops)), []
        seen = set(reached)
        for op in reached:  # it grows
            if self.axes[op] <= bound:
                found.append(op)
            else:
                reached += [need for need in self.uses[op] if need not in seen]
                seen.update(self.uses[op])
        return found

    @cached_property
    def uses(self) -> Mapping[Op, Sequence[Op]]:
        """The ops that give each one's operands and names, or those of the ops inside it."""
        needs, uses = self.kernel.needs, {}
        for op in self.kernel.all_ops:
            inside = dict.fromkeys(self._inside(op))
            outside = (x for inner in (op, *inside) for x in needs[inner] if x not in inside)
            uses[op] = list(dict.fromkeys(outside))
        return uses

    @cached_property
    def before(self) -> Mapping[Op, Sequence[Op]]:
        """What is computed before each op. A sum computes what varies along its axes itself."""
        return {
            op: self.frontier(uses, self.axes[op]) if self.is_nested(op) else uses
            for op, uses in self.uses.items()
        }

    @cached_property
    def order(self) -> Mapping[Op, int]:
        return {op: at for at, op in enumerate(self.kernel.all_ops)}

    # Sums

    @cached_property
    def _code(self) -> dict[Op, int]:
        """For each sum, about how many ops one of its terms takes, with the sums inside it."""
        code: dict[Op, int] = {}
        for op in self.kernel.sums:
            inside, outside = list(self.uses[op]), self.axes[op]
            for inner in inside:  # it grows
                is_term = not self.axes[inner] <= outside
                inside += [x for x in self.uses[inner] if is_term and x not in inside]
            terms = (x for x in inside if not self.axes[x] <= outside)
            code[op] = sum(
                _UNROLLED_OPS
                if x.regions
                else UNROLLED_LENGTH * code[x]
                if x in code
                else op_cycles(x)
                for x in terms
            )
        return code

    def may_unroll(self, op: Op) -> bool:
        """Whether a sum's terms are small enough to stand in the code several times."""
        return self._code[op] * UNROLLED_LENGTH <= _UNROLLED_OPS

    def is_unrolled(self, op: Op) -> bool:
        length = self.kernel.count(self.kernel.over[op])
        return self.may_unroll(op) and sizes.at_most(length, min(UNROLLED_LENGTH, op["block"]))

    @cached_property
    def looped(self) -> Axes:
        """The axes that some loop runs along, at one point of the parallel ones."""
        sums = (axes for op, axes in self.kernel.over.items() if not self.is_unrolled(op))
        return Axes(self.written).difference(self.parallel, self.unrolled).union(*sums)

    def inner_axes(self, op: Op) -> list[str]:
        """Those of its axes that are not parallel."""
        return [x for x in self.kernel.extents if x in self.axes[op] and x not in self.parallel]

    # Scratch

    def needed_again(self, costly: Collection[Op], rows: str | None) -> list[Op]:
        """Those of the `costly` ops that would be computed again: in a later pass along their
        axes, or in each step of a loop that they do not depend on, such as that over `rows`."""
        stage, users = dict[Op, int](), {op: list[Op]() for op in self.kernel.ops}
        for op in self.kernel.ops:
            stage[op] = max((stage[x] + self.is_nested(x) for x in self.uses[op]), default=0)
            for need in self.uses[op]:
                users[need].append(op)
        kept = list[Op]()
        for op in (op for op in reversed(self.kernel.ops) if op in costly):
            inner = self.inner_axes(op)
            reached, passes = list(users[op]), set[int]()
            for user in reached:  # it grows
                if user in kept or not user.results or self.axes[user].isdisjoint(inner):
                    passes.add(stage[user])
                else:
                    reached += [x for x in users[user] if x not in reached]
            again = any(x.regions or self.axes[x] & self.looped - self.axes[op] for x in reached)
            is_reused = again or (len(passes) > 1 and not self.looped.isdisjoint(inner))
            if (inner and is_reused) or (rows is not None and rows not in self.axes[op]):
                kept.append(op)
        return kept[::-1]
