"""Where the taps of a convolution or a pool lie."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Attributes, Value
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.sizes import Shape, Size
from tensmith_dialect.views import OpBuilder


@dataclass(frozen=True)
class Window:
    """For each spatial axis: output o and tap t read input o * stride + t * dilation - before."""

    taps: Sequence[Any]
    strides: Sequence[int]
    dilations: Sequence[int]
    before: Sequence[Any]
    after: Sequence[Any]

    @staticmethod
    def of(attributes: Attributes, shape: Sequence[Size], filters: Sequence[Size]) -> Window:
        taps, rank = tuple(filters[2:]), len(shape) - 2
        strides = attributes["strides"] or (1,) * rank
        dilations = attributes["dilations"] or (1,) * rank
        pads = attributes["pads"] or (0,) * 2 * rank
        if not len(strides) == len(dilations) == rank or len(pads) != 2 * rank or min(pads) < 0:
            raise CompileError(
                f"it needs {rank} strides, {rank} dilations and {2 * rank} pads from 0"
            )
        mode = attributes["auto_pad"]
        if mode != "NOTSET" and any(pads):
            raise CompileError("it takes either 'pads' or 'auto_pad'")
        if not mode.startswith("SAME"):
            return Window(taps, strides, dilations, pads[:rank], pads[rank:])
        totals = [
            Ranges().simplify(sizes.maximum((sizes.ceildiv(n, s) - 1) * s + (t - 1) * d + 1 - n, 0))
            for n, t, s, d in zip(shape[2:], taps, strides, dilations, strict=True)
        ]
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        before, after = (less, more) if mode == "SAME_UPPER" else (more, less)
        return Window(taps, strides, dilations, before, after)

    @property
    def spans(self) -> tuple[Any, ...]:
        """How many elements lie between the first tap and the last, both included."""
        return tuple((t - 1) * d + 1 for t, d in zip(self.taps, self.dilations, strict=True))

    def room(self, shape: Sequence[Size]) -> Shape:
        """How far the window can move along each padded axis."""
        axes = zip(shape[2:], self.spans, self.before, self.after, strict=True)
        return tuple(n + before + after - span for n, span, before, after in axes)

    def reach(self, tap: Sequence[int], counts: Sequence[int]) -> list[slice]:
        """The part of a padded image that one tap passes over, in `counts` moves."""
        axes = zip(tap, self.dilations, self.strides, counts, strict=True)
        return [slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in axes]


def stated_window(attributes: Attributes, shape: Sequence[Size]) -> Window:
    """Of an op that has no filters to give its taps."""
    if len(attributes["kernel_shape"]) != len(shape) - 2:
        raise CompileError(f"'kernel_shape' needs {len(shape) - 2} sizes")
    return Window.of(attributes, shape, (0, 0, *attributes["kernel_shape"]))


def frames(b: OpBuilder, x: Value, w: Window) -> Value:
    """Padded images as [N, C, moves, taps, moves, taps, ...]."""
    for at, (taps, step, dilation) in enumerate(zip(w.taps, w.strides, w.dilations, strict=True)):
        x = b.graph("frame", x, axis=2 + 2 * at, size=taps, step=step, dilation=dilation)
    return x


def frames_last(b: OpBuilder, x: Value, w: Window) -> Value:
    """Padded images as [N, moves, ..., taps, ..., C]."""
    end = 2 + 2 * len(w.taps)
    return b.graph("transpose", frames(b, x, w), perm=[0, *range(2, end, 2), *range(3, end, 2), 1])


def transposed_window(
    attributes: Attributes, shape: Sequence[Size], filters: Sequence[Size]
) -> Window:
    """Input i and tap t add to output i * stride + t * dilation - before.

    `before` and `after` crop all that the taps reach. Where they are negative, they add zeros.
    """
    window, mode = Window.of(attributes, shape, filters), attributes["auto_pad"]
    extra = attributes["output_padding"] or (0,) * len(window.taps)
    wanted = attributes["output_shape"]
    if len(extra) != len(window.taps) or len(wanted or extra) != len(extra) or min(extra) < 0:
        raise CompileError(
            f"'output_padding' and 'output_shape' need {len(window.taps)} sizes from 0"
        )
    before, after = list(window.before), list(window.after)
    for axis, (n, s, span) in enumerate(zip(shape[2:], window.strides, window.spans, strict=True)):
        if wanted or mode.startswith("SAME"):
            total = (n - 1) * s + span + extra[axis] - (wanted[axis] if wanted else n * s)
            half = total // 2 if mode == "SAME_UPPER" else total - total // 2
            before[axis] = Ranges().simplify(sizes.maximum(half, 0))
            after[axis] = total - before[axis]
        after[axis] -= extra[axis]
    return replace(window, before=before, after=after)
