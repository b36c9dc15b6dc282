"""What Winograd's recipes share: the kernel's axes by their roles, and the two transforms.

The order of the operations here is the capsule's, so every target gives the same bits.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from tensmith.analysis.kernel import Kernel
from tensmith.loop.builder import Var
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.ops.layers.winograd import POINTS


class Convolution:
    """result[n, m, y, x] from image[n, c, i, j] and filters[t, c, m], where t counts a patch's
    products. Each letter stands for a list of the kernel's axes."""

    def __init__(self, kernel: Kernel) -> None:
        (op,) = kernel.sums
        self.op, (self.image, self.filters, *_) = op, op.operands
        self.tile: int = op["tile"]
        self.side = self.tile + 2  # of a patch of the input
        _, filters, row, column = map(kernel.axes_of, op.operands)
        written = kernel.written_axes()
        roles = {"n": set(written) - filters - row - column, "m": filters, "y": row, "x": column}
        groups = {name: [axis for axis in written if axis in own] for name, own in roles.items()}
        groups |= {name: [axis] for name, axis in zip("tcij", op["axes"], strict=True)}
        self.groups, self.extents = groups, {n: kernel.count(axes) for n, axes in groups.items()}
        if not self._is_regular(kernel):
            raise CompileError(
                "no recipe fits this kernel: kernel.winograd's row and column must each count an "
                "axis of the result of its own, 2 shorter than the image's",
                op.location,
            )
        down, across = (sizes.ceildiv(self.extents[name], self.tile) for name in "yx")
        self.tile_counts = self.extents["n"], down, across  # images, and the tiles of each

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


def input_line(d: Sequence[Var]) -> list[Var]:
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


def output_line(s: Sequence[Var]) -> list[Var]:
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


def transformed(
    line: Callable[[Sequence[Var]], list[Var]], side: int, get: Callable[[int, int], Var]
) -> Iterator[tuple[int, int, Var]]:
    """(row, column, element) of a square that is transformed both ways. It goes a line at a time,
    from its loads or to its stores, which keeps few values alive at once."""
    rows = [line([get(row, column) for column in range(side)]) for row in range(side)]
    for column, values in enumerate(zip(*rows, strict=True)):
        for row, value in enumerate(line(values)):
            yield row, column, value
