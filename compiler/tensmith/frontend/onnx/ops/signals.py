"""Fourier transforms. ONNX keeps a complex number's two parts along a last axis."""

from __future__ import annotations

from tensmith.frontend.graph import Graph
from tensmith.frontend.onnx.node import Node, imports
from tensmith.frontend.onnx.types import element_coded
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Value
from tensmith_dialect.site import normal_axis
from tensmith_dialect.sizes import Size
from tensmith_dialect.types import F64, TensorType, float_for


def _transform(
    g: Graph, x: Value, axis: int, length: Size | None, inverse: bool, onesided: bool
) -> Value:
    element, count = x.tensor.element, g.number(x.tensor.shape[-1])
    if count not in (1, 2):
        raise CompileError("its last axis must hold a real number, or the parts of a complex one")
    wide = g.to(x, float_for(element))
    real, *imag = (
        g.shaped(g.part(wide, -1, at, at + 1), x.tensor.shape[:-1]) for at in range(count)
    )
    if onesided and not inverse and not imag:
        z = g.rfft(real, axis=axis, n=length)
    elif onesided and inverse:
        signal = g.irfft(g.complex(real, imag[0] if imag else 0), axis=axis, n=length)
        return g.to(g.unsqueeze(signal, axes=[-1]), element)
    else:
        z = g.fft(g.complex(real, imag[0] if imag else 0), axis=axis, n=length, inverse=inverse)
        z = g.part(z, axis, 0, z.tensor.shape[axis] // 2 + 1) if onesided else z
    parts = (g.unsqueeze(part, axes=[-1]) for part in (g.real(z), g.imag(z)))
    return g.to(g.concat(*parts, axis=-1), element)


@imports("DFT")
def _dft(
    g: Graph, n: Node, x: Value, length: Value | None = None, axis: Value | None = None
) -> Value:
    along = g.number(g.size_in(axis)) if axis else n["axis"] if n.version < 20 else -2
    size = g.size_in(length) if length else None
    return _transform(g, x, normal_axis(along, x.tensor.rank), size, n["inverse"], n["onesided"])


@imports("STFT")
def _stft(
    g: Graph,
    n: Node,
    signal: Value,
    step: Value,
    window: Value | None = None,
    length: Value | None = None,
) -> Value:
    signal = g.unsqueeze(signal, axes=[-1]) if signal.tensor.rank == 2 else signal
    size = g.size_in(length) if length else window.tensor.count if window else None
    if size is None or signal.tensor.rank != 3:
        raise CompileError("it takes a batch of signals, and a window or a frame's length")
    frames = g.frame(signal, axis=1, size=g.number(size), step=g.number(g.size_in(step)))
    frames = g.mul(frames, g.along(window, 2, 4)) if window else frames
    return _transform(g, frames, 2, None, False, n["onesided"])


@imports("MelWeightMatrix")
def _mel_weight_matrix(g: Graph, n: Node, bands: Value, length: Value, *given: Value) -> Value:
    """Triangles whose corners are evenly spaced in log(1 + hertz / 700), and rounded to bins."""
    count, size = g.size_in(bands), g.size_in(length)
    rate, *edges = (g.to(g.shaped(each, ()), F64) for each in given)
    low, high = (g.log1p(g.div(edge, 700)) for edge in edges)
    step = g.div(g.sub(high, low), g.to(g.size(count + 2), F64))
    hertz = g.mul(g.expm1(g.fma(g.iota(type=TensorType((count + 2,), F64)), step, low)), 700)
    corners = g.floor(g.div(g.mul(hertz, g.to(g.size(size + 1), F64)), rate))
    left, centre, right = (g.part(corners, 0, at, count + at) for at in range(3))
    bins = g.iota(type=TensorType((size // 2 + 1, 1), F64))
    foot = g.select(g.compare(bins, centre, kind="lt"), left, right)
    slope = g.max(g.div(g.sub(bins, foot), g.sub(centre, foot)), 0)
    within = g.and_(g.compare(bins, left, kind="gt"), g.compare(bins, right, kind="lt"))
    weights = g.select(g.compare(bins, centre, kind="eq"), 1, g.select(within, slope, 0))
    return g.to(weights, element_coded(n["output_datatype"]))
