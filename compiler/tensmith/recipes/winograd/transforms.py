"""What Winograd's recipes share: the kernel's axes by their roles, and the two transforms.

The order of the operations here is the capsule's, so every target gives the same bits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensmith.analysis.kernel import Kernel
from tensmith.loop.builder import Var
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.layers.winograd import POINTS
from tensmith_dialect.sizes import Size


@dataclass(frozen=True)
class Convolution:
    """result[n, m, y, x] from image[n, c, i, j] and filters[t, c, m], where t counts a patch's
    products. Each letter stands for a list of the kernel's axes."""

    op: Op
    groups: dict[str, list[str]]
    extents: dict[str, Size]

    @staticmethod
    def of(kernel: Kernel) -> Convolution:
        (op,) = kernel.sums
        _, filters, row, column = map(kernel.axes_of, op.operands)
        written = kernel.written_axes()
        roles = {"n": set(written) - filters - row - column, "m": filters, "y": row, "x": column}
        groups = {name: [axis for axis in written if axis in own] for name, own in roles.items()}
        groups |= {name: [axis] for name, axis in zip("tcij", op["axes"], strict=True)}
        convolution = Convolution(op, groups, {n: kernel.count(a) for n, a in groups.items()})
        if not convolution._is_regular(kernel):
            raise CompileError(
                "no recipe fits this kernel: kernel.winograd's row and column must each count an "
                "axis of the result of its own, 2 shorter than the image's",
                op.location,
            )
        return convolution

    def _is_regular(self, kernel: Kernel) -> bool:
        def axes(names: str) -> set[str]:
            return {axis for name in names for axis in self.groups[name]}

        def counts(position: Value, name: str) -> bool:
            source, own = position.op, sizes.total(map(sizes.symbol, self.groups[name]))
            return source is not None and source.name == "kernel.index" and source["of"] == own

        extents = self.extents
        return (
            all(len(self.groups[name]) <= 1 for name in "yx")
            and sum(map(len, self.groups.values())) == len(kernel.extents)
            and all(map(counts, self.op.operands[2:], "yx"))
            and kernel.axes_of(self.image) <= axes("ncij")
            and kernel.axes_of(self.filters) <= axes("tcm")
            and [extents[name] for name in "tij"]
            == [self.side**2, extents["y"] + 2, extents["x"] + 2]
        )

    @property
    def image(self) -> Value:
        return self.op.operands[0]

    @property
    def filters(self) -> Value:
        return self.op.operands[1]

    @property
    def tile(self) -> int:
        return int(self.op["tile"])

    @property
    def side(self) -> int:
        """Of a patch of the input."""
        return self.tile + 2

    @property
    def tile_counts(self) -> tuple[Size, Size, Size]:
        """Images, rows of tiles in an image, and tiles in a row."""
        down, across = (sizes.ceildiv(self.extents[name], self.tile) for name in "yx")
        return self.extents["n"], down, across


def _input_line(d: Sequence[Var]) -> list[Var]:
    """B^T d. The rows for the points p and -p are even + p * odd and even - p * odd."""
    if len(d) == 4:
        return [d[2] - d[0], d[2] + d[1], d[2] - d[1], d[3] - d[1]]
    fma, (p, q) = d[0].b.fma, POINTS[4]
    first, last = (fma(d[k], (p * q) ** 2, fma(d[k + 2], -p * p - q * q, d[k + 4])) for k in (0, 1))
    pairs = []
    for point, other in (p, q), (q, p):
        even, odd = fma(d[2], -other * other, d[4]), fma(d[1], -other * other, d[3])
        pairs += [fma(odd, point, even), fma(odd, -point, even)]
    return [first, *pairs, last]


def _output_line(s: Sequence[Var]) -> list[Var]:
    """A^T s. Even powers of p and -p weigh the pair's sum, and odd powers its difference."""
    even, odd = s[1] + s[2], s[1] - s[2]
    if len(s) == 4:
        return [s[0] + even, odd + s[3]]
    fma, (p, q) = s[0].b.fma, POINTS[4]
    far_even, far_odd = s[3] + s[4], s[3] - s[4]
    return [
        s[0] + even + far_even,
        fma(far_odd, q, odd * p),
        fma(far_even, q**2, even * p**2),
        fma(far_odd, q**3, fma(odd, p**3, s[5])),
    ]


# An element of a square by its row and column, and where to put one.
_Get = Callable[[int, int], Var]
_Put = Callable[[int, int, Var], None]


def _both_ways(line: Callable[[Sequence[Var]], list[Var]], side: int, get: _Get, put: _Put) -> None:
    """A line at a time, from its loads or to its stores, which keeps few values alive at once."""
    rows = [line([get(row, column) for column in range(side)]) for row in range(side)]
    for column, values in enumerate(zip(*rows, strict=True)):
        for row, value in enumerate(line(values)):
            put(row, column, value)


def transform_input(side: int, get: _Get, put: _Put) -> None:
    _both_ways(_input_line, side, get, put)


def transform_output(side: int, get: _Get, put: _Put) -> None:
    _both_ways(_output_line, side, get, put)
