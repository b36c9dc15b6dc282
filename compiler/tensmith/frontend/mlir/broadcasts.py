"""A graph in which pointwise ops come before the broadcasts and reshapes of their operands.

StableHLO spells every broadcast out, and drops the axes that it reduces. Here ops broadcast by
themselves and reductions keep their axes, which is the form that norms and softmax are known by.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from tensmith.frontend.graph import Graph
from tensmith.graph.simplify.fold import literal_of, made_by
from tensmith_dialect.conditions import Condition
from tensmith_dialect.ir import Value
from tensmith_dialect.ops import definition_of
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.views import inverse, with_shape

from .idioms import less_own_peak, mean

_IDIOMS = {"div": mean, "sub": less_own_peak}


def _significant(shape: Shape) -> Shape:
    return tuple(itertools.dropwhile(lambda size: size == 1, shape))


def _before_squeeze(x: Value) -> Value | None:
    """What x is, with more axes of size 1."""
    source = op.operands[0] if (op := made_by(x, "reshape")) else x
    ours, theirs = ([size for size in each.tensor.shape if size != 1] for each in (x, source))
    return source if source.tensor.rank > x.tensor.rank > 0 and ours == theirs else None


class Broadcasting(Graph):
    def core(self, x: Value) -> Value:
        """The least tensor that is known to broadcast to x."""
        if (literal := literal_of(x)) and literal.is_splat and x.tensor.rank:
            return self.literal(literal.elements.reshape(()))
        return self.core(op.operands[0]) if (op := made_by(x, "broadcast")) else x

    def number_in(self, x: Value) -> Any:
        """Its element, if it is a literal whose elements are all the same."""
        literal = literal_of(self.core(x))
        return literal.elements[0].item() if literal and literal.is_splat else None

    def spread(self, x: Value, shape: Sequence[Size]) -> Value:
        if x.tensor.rank and _significant(x.tensor.shape) == _significant(tuple(shape)):
            return self.reshaped(x, shape)
        return x if x.tensor.shape == tuple(shape) else self.broadcast(self.core(x), shape=shape)

    def reshaped(self, x: Value, shape: Sequence[Size]) -> Value:
        if x.tensor.shape == tuple(shape):
            return x
        if not (core := self.core(x)).tensor.rank:
            return self.spread(core, shape)
        return with_shape(self, op.operands[0] if (op := made_by(x, "reshape")) else x, shape)

    def permuted(self, x: Value, order: Sequence[int]) -> Value:
        shape = [x.tensor.shape[axis] for axis in order]
        moving = [axis for axis, size in zip(order, shape, strict=True) if size != 1]
        if moving == sorted(moving) or not self.core(x).tensor.rank:
            return self.reshaped(x, shape)
        return self.transpose(x, perm=order)

    def placed(self, x: Value, axes: Sequence[int], shape: Sequence[Size]) -> Value:
        """Broadcast to a shape in which its own axes are these."""
        if not (core := self.core(x)).tensor.rank:
            return self.spread(core, shape)
        axes = axes[len(axes) - core.tensor.rank :]
        own = dict(zip(axes, core.tensor.shape, strict=True))
        kept = [own.get(axis, 1) for axis in range(len(shape))]
        return self.spread(self.reshaped(self.arranged(core, axes), kept), shape)

    def arranged(self, x: Value, order: Sequence[int]) -> Value:
        """Undoes `permuted`."""
        return self.permuted(x, inverse(order))

    def fitted(self, x: Value, shape: Sequence[Size]) -> Value:
        """With a shape that has to be its own, however that is spelled."""
        for have, want in zip(x.tensor.shape, shape, strict=True):
            if have != want:
                self.require(Condition(have, "eq", want, "the op's shapes have to agree"))
        return self.reshaped(x, shape)

    def sliced(
        self, x: Value, starts: Sequence[Size], ends: Sequence[Size], steps: Sequence[int] = ()
    ) -> Value:
        rows = enumerate(zip(starts, ends, steps or [1] * len(ends), strict=True))
        if not (cuts := {n: row for n, row in rows if row != (0, x.tensor.shape[n], 1)}):
            return x
        starts, ends, strides = zip(*cuts.values(), strict=True)
        return self.slice(x, axes=[*cuts], starts=starts, ends=ends, steps=strides)

    def padded(self, x: Value, fill: Value, low: Sequence[Size], high: Sequence[Size]) -> Value:
        return x if {*low, *high} <= {0} else self.pad(x, fill, pads=[*low, *high])

    def reduced(self, x: Value, kind: str, axes: Sequence[int]) -> Value:
        shape = [size for axis, size in enumerate(x.tensor.shape) if axis not in axes]
        if not axes:
            return x
        return self.reshaped(self.reduce(x, kind=kind, axes=axes, keepdims=bool(shape)), shape)

    def graph(self, name: str, /, *operands: Value | float, **attributes: Any) -> Value:
        tensors = [x for x in operands if isinstance(x, Value) and x.tensor.rank]
        if not tensors or not definition_of(f"graph.{name}").pointwise:
            return super().graph(name, *operands, **attributes)
        inner = {x: self.core(x) for x in tensors}
        if any(core is not x for x, core in inner.items()):
            y = self.graph(name, *(inner.get(x, x) for x in operands), **attributes)  # type: ignore[arg-type]
            columns = itertools.zip_longest(*(x.tensor.shape[::-1] for x in (y, *tensors)))
            shape = [next((n for n in each if n not in (1, None)), 1) for each in columns]
            return self.spread(y, shape[::-1])
        sources = {x: source for x in tensors if (source := _before_squeeze(x))}
        shapes = {(x.tensor.shape, source.tensor.shape) for x, source in sources.items()}
        if len(sources) == len(inner) and len(shapes) == 1:
            y = self.graph(name, *(sources.get(x, x) for x in operands), **attributes)  # type: ignore[arg-type]
            return self.reshaped(y, tensors[0].tensor.shape)
        values = [x for x in operands if isinstance(x, Value)]
        named = name in _IDIOMS and len(values) == 2 and _IDIOMS[name](self, *values)
        return named or super().graph(name, *operands, **attributes)
