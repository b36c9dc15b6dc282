"""The derivatives of Fourier transforms, sorts and neighbour searches."""

from __future__ import annotations

from collections.abc import Sequence

from tensmith_dialect.backward import Backward, Share, summed
from tensmith_dialect.ir import Value
from tensmith_dialect.ops.movement.index_derivatives import added_at
from tensmith_dialect.sizes import Size
from tensmith_dialect.terms import Terms
from tensmith_dialect.views import OpBuilder, iota, resized

from .fourier_factors import length_of

# The transform in the other direction has the same scale under this `norm`.
_OPPOSITE = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


def of_transform(d: Backward, x: Value) -> Value:
    """The conjugate transpose. In half a spectrum, most frequencies stand for a mirror image too:
    irfft counts those twice, and rfft gives them once."""
    b, g, n, axis = d.b, d.cotangent, length_of(d.op), d["axis"] % x.tensor.rank
    how = {"axis": axis, "norm": _OPPOSITE[d["norm"]]}
    if d.op.name == "graph.fft":
        share = b.graph("fft", g, inverse=not d["inverse"], **how)
    elif d.op.name == "graph.rfft":
        share = b.graph("irfft", _with_mirrored_scaled(b, g, axis, n, 0.5), n=n, **how)
    else:
        share = _with_mirrored_scaled(b, b.graph("rfft", g, **how), axis, n, 2)
    return resized(b, share, axis, x.tensor.shape[axis])


def _with_mirrored_scaled(b: OpBuilder, half: Value, axis: int, n: Size, factor: float) -> Value:
    m, shape = Terms(b), half.tensor.shape
    k = m(iota(b, (shape[axis], *[1] * len(shape[axis + 1 :])), 0))
    is_alone = k.eq(0) | (k + k).eq(m.size(of=n))
    scale = m.select(is_alone, 1, b.scalar(factor, half.tensor.element.part))
    return m.complex(m.real(half) * scale, m.imag(half) * scale).value


def of_sort(d: Backward, x: Value) -> Value:
    return added_at(d.b, "scatter_elements", x.tensor, d.results[1], d.cotangent, axis=d["axis"])


def of_neighbor(d: Backward, points: Value, queries: Value) -> Sequence[Share]:
    """A distance grows along the line between its ends. A place left over has the index -1, which
    is a row added here, and sends back nothing, nor does a distance of 0."""
    b, m, count = d.b, Terms(d.b), points.tensor.shape[0]
    distance, index, g = (m.unsqueeze(x, axes=[-1]) for x in (*d.results[:2], d.cotangent))
    table, counts = resized(b, points, 0, count + 1), (index >= 0) & (distance > 0)
    gaps = m.select(counts, m.gather(table, d.results[1]) - m.unsqueeze(queries, axes=[1]), 0)
    pull = d.times(m.select(counts, g, 0).value, (gaps / m.select(counts, distance, 1)).value)
    return (
        lambda: resized(b, added_at(b, "scatter", table.tensor, d.results[1], pull), 0, count),
        lambda: b.graph("neg", summed(b, pull, [1], keepdims=False)),
    )
