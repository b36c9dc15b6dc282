"""3x3 convolution by Winograd's minimal filtering, F(m x m, 3 x 3).

A patch d of (m + 2)^2 inputs and a filter g give a tile of m^2 outputs as

    A^T [(G g G^T) * (B^T d B)] A

where * multiplies element by element, and the channels are summed inside the brackets. It is
Toom-Cook multiplication, transposed: G and A evaluate polynomials at m + 1 points and at infinity,
and B interpolates.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tensmith_dialect import sizes
from tensmith_dialect.attributes import Attribute, Dense
from tensmith_dialect.backward import Through
from tensmith_dialect.definition import Concrete, Definition
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.numerics import IMAGES, ErrorModel, Probe, Promise
from tensmith_dialect.ops.arithmetic import convert, widen
from tensmith_dialect.site import Site
from tensmith_dialect.types import FLOATS, Array, TensorType
from tensmith_dialect.views import OpBuilder, padded, reshaped, with_shape

# Besides 0, each tile's points are these and their negatives. Every power of them is exact in f32.
# Points whose product is near 1 keep the transforms' entries small: the customary 1 and 2 give
# several times the error.
POINTS = {2: (1.0,), 4: (0.625, 1.5)}
TILE = Attribute("2 or 4", lambda value: value if type(value) is int and value in POINTS else None)


@dataclass(frozen=True)
class Transforms:
    input: Array  # B^T
    filter: Array  # G
    output: Array  # A^T

    @staticmethod
    def of(tile: int) -> Transforms:
        points = np.array([0, *(sign * point for point in POINTS[tile] for sign in (1, -1))])
        others = [np.delete(points, at) for at in range(len(points))]

        def evaluation(terms: int) -> Array:
            """At infinity, a polynomial's value is its leading coefficient."""
            return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

        basis = [np.append(np.poly(roots)[::-1], 0) for roots in others]
        scales = [np.prod(point - roots) for point, roots in zip(points, others, strict=True)]
        return Transforms(
            np.vstack([*basis, np.poly(points)[::-1]]),
            evaluation(3) / np.array([*scales, 1])[:, None],
            evaluation(tile).T,
        )

    def magnitudes(self) -> Transforms:
        return Transforms(np.abs(self.input), np.abs(self.filter), np.abs(self.output))

    def convolve(self, images: Array, filters: Array) -> Array:
        """[..., C, H, W] and transformed [..., side^2, C] give [..., H - 2, W - 2], in float64."""
        (tile, side), (height, width) = self.output.shape, (n - 2 for n in images.shape[-2:])
        to_whole_tiles = [(0, 0)] * (images.ndim - 2) + [(0, -height % tile), (0, -width % tile)]
        windows = sliding_window_view(np.pad(widen(images), to_whole_tiles), (side, side), (-2, -1))
        patches = self.input @ windows[..., ::tile, ::tile, :, :] @ self.input.T
        filters = widen(filters).reshape(*filters.shape[:-2], side, side, filters.shape[-1])
        sums = np.einsum("...cyxij,...ijc->...yxij", patches, filters)
        tiles = (self.output @ sums @ self.output.T).swapaxes(-2, -3)
        *batch, down, _, across, _ = tiles.shape
        return np.asarray(tiles.reshape(*batch, down * tile, across * tile)[..., :height, :width])

    def convolve_batch(self, x: Array, filters: Array) -> Array:
        """With the operands of `graph.winograd`."""
        return self.convolve(x[:, None], np.moveaxis(filters, -1, 0))


def _infer(site: Site) -> TensorType:
    x, filters = site.tensors
    element, products = site.element(site.tensors, FLOATS), (site["tile"] + 2) ** 2
    if x.rank != 4 or filters.rank != 3:
        raise CompileError("it takes a batch of 2-D images, and transformed filters of rank 3")
    site.unify(filters.shape[0], products, f"a transformed filter has {products} elements")
    site.unify(x.shape[1], filters.shape[1], f"{x} and {filters} must agree in channels")
    for size in x.shape[2:]:
        site.at_least(size - 3, 0, "the filter must fit in the padded image")
    return TensorType((x.shape[0], filters.shape[2], x.shape[2] - 2, x.shape[3] - 2), element)


def _reference(op: Concrete, x: Array, filters: Array) -> Array:
    return convert(Transforms.of(op["tile"]).convolve_batch(x, filters), op.element)


def _by_einsum(b: OpBuilder, op: Op, x: Value, filters: Value) -> Value:
    tile, side, (*leading, height, width) = op["tile"], op["tile"] + 2, op.result.tensor.shape
    whole = [sizes.ceildiv(n, tile) * tile for n in (height, width)]
    x = padded(b, x, [0, 0, whole[0] - height, whole[1] - width])
    for axis in 2, 4:
        x = b.graph("frame", x, axis=axis, size=side, step=tile)
    transforms = Transforms.of(tile)
    to_points, to_tile = (
        b.graph("constant", value=Dense.of(convert(matrix, x.tensor.element)))
        for matrix in (transforms.input, transforms.output)
    )
    x = b.graph("einsum", x, to_points, to_points, equation="ncypxq,ip,jq->ncyixj")
    x = b.graph("einsum", x, reshaped(b, filters, 0, 1, side, side), equation="ncyixj,ijcm->nmyixj")
    x = b.graph("einsum", x, to_tile, to_tile, equation="nmyixj,pi,qj->nmypxq")
    crops = [0, 0, height - whole[0], width - whole[1]]
    return padded(b, with_shape(b, x, (*leading, *whole)), crops)


def _bound(e: ErrorModel) -> Array:
    """As a sum of products, of the magnitudes that the transforms can reach. Along each of its
    two axes a tile of m has m / 2 roundings on the way in, and m / 2 + 1 on the way out."""
    (x, filters), tile = map(np.abs, e.inputs), e.attributes["tile"]
    reach = Transforms.of(tile).magnitudes().convolve_batch
    steps = e.summing(x.shape[1]) + (2 * tile + 2) * (2 if e.is_double else 1) + 2
    faint = e.tiny / e.unit
    allowed = steps * e.unit * (reach(x + faint, filters) + 64 * (x.shape[1] + 1) * faint)
    if e.multiplied:  # the patches and the filters are rounded, and they and the sums may flush
        unit, tiny, _ = e.multiplied
        flushed = reach(x + tiny, filters + tiny) - reach(x, filters)
        allowed = allowed + 2.1 * (unit * reach(x, filters) + flushed)
        allowed = allowed + tiny * reach(1 + 0 * x, 2 + filters)
    # No entry of A^T x A^T is below 1/32. What is not finite may spread over its tile.
    largest = 32 * reach(x + bool(e.multiplied), filters + 1)
    return e.unless_overflow(allowed, np.where(np.isnan(largest), np.inf, largest))


# fmt: off
OPS = (
    Definition("graph.winograd",
               "3x3 convolution of images [N, C, H, W] without padding, by Winograd's F(tile x "
               "tile, 3 x 3), with filters that are already transformed to [(tile + 2)^2, C, M]. "
               "A NaN or an infinity may spread over a tile.", ("x", "filters"), _infer,
               _reference, {"tile": TILE}, form="contraction",
               promises=[Promise("tiles", "blocks", 0)], bound=_bound,
               probes=[Probe(["N 5 H W", f"{(m + 2) ** 2} 5 3"], {"tile": m}, IMAGES)
                       for m in POINTS], derivative=Through(_by_einsum)),
)
# fmt: on
