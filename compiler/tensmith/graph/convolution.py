"""Chooses how a convolution runs: its algorithm, its layout, and whether its padding is stored.

The `winograd` rewrite, `expand-layers` and `channels-last` each carry out their part. The last one
states the algorithm on the op, from where it reaches the kernel and selects its recipe.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tensmith.capsules.policy import Policy
from tensmith.plan.bf16_dots import has_whole_pairs
from tensmith.plan.few_filters import FEW_FILTERS
from tensmith.targets import Target
from tensmith.targets.dot_instructions import WORD
from tensmith_dialect import sizes
from tensmith_dialect.ir import Op
from tensmith_dialect.ops.kernel import CHAIN
from tensmith_dialect.ops.layers.convolution import is_padded
from tensmith_dialect.ops.layers.filter_gradient import FILTER_GRADIENT
from tensmith_dialect.ops.layers.windows import Window
from tensmith_dialect.sizes import Shape
from tensmith_dialect.types import F32

# With fewer tiles than this, the products wait for the transformed filters to come from memory.
_TILES_PER_FILTER_LOAD = 12
# With fewer channels or filters the transforms take most of the time, and those of the larger
# tile are no cheaper for each output.
_MIN_CHANNELS_OF_LARGE_TILE = 16
# A group whose filters fill half a panel at most is summed directly, if vectors hold whole groups.
_GROUPS_IN_VECTORS = (4, 8)
# Vectors along fewer pixels than these lose more to their tails and edges than converting costs.
_WIDE_LINE, _WIDE_LINE_WITHOUT_MASKS, _LARGE_IMAGE = 24, 96, 512
# Along a line each tap is a load of its own, and mostly not aligned. With more taps than these,
# that costs more than converting, unless the channels would leave most lanes idle.
_TAPS_PER_CONVERSION, _COLOURS = 40, 3
# With fewer channels, a tap is less than a vector or two. The image is then stored with its
# padding, so that a whole row of taps is one run of memory.
_FEW_CHANNELS = 16
# A depthwise window at the edge checks each tap, and shares no load with its neighbours. So many
# such taps for each pixel take as long as a launch that copies the image with its padding.
_CHECKS_PER_COPY = 9
# Of an image whose size only the call gives: a network's middle stage. A needless copy of a large
# image costs a fraction of the layer, and a small one without its padding several times the layer.
_USUAL_PIXELS = 28 * 28


@dataclass(frozen=True)
class Choice:
    algorithm: str  # "winograd", "contraction" or "direct": the recipe that runs it
    reason: str  # for the rewrite's remark: what it becomes, or why Winograd does not apply
    tile: int = 0  # Winograd's
    matrices: int = 0  # its groups, if each is laid out as a matrix of its own
    # It wants the channels last. If a recipe runs it as well on [N, C, ...], this is that recipe.
    channels_first: str | None = None
    stores_padding: bool = False


def choose(conv: Op, target: Target, policy: Policy | None = None, stated: bool = False) -> Choice:
    """Winograd changes bits, so it takes a `policy`, and never depends on the target. A schedule
    that is `stated` for the node is one of Winograd's wherever that applies, gainful or not."""
    image, filters = (operand.tensor.shape for operand in conv.operands[:2])
    window, groups = Window.of(conv.attributes, image, filters), conv["group"]
    reason = _against_winograd(conv, window, policy) if policy else "it needs a licence"
    if reason is None and filters[1] == 1 and not stated:
        reason = "with one channel, the transforms take longer than the products that they save"
    if reason is None:
        # The large tile's transforms would magnify the rounding of bf16 too much.
        is_narrow = policy and not policy.against_bf16_dots and has_whole_pairs(filters[1])
        tile = 2 if is_narrow else _tile_for(conv)
        return Choice("winograd", f"a convolution became F({tile}x{tile}, 3x3)", tile)
    count, depth = sizes.limit(filters[0]) // groups, sizes.product(filters[1:])
    (batch, _, *pixels), matrices = conv.result.tensor.shape, groups
    is_fixed = isinstance(depth, int) and depth > 0
    is_chain = is_fixed and sizes.at_most(depth, CHAIN)
    if groups > 1:
        has_dots = conv.result.tensor.element.is_integer and not sizes.at_most(filters[1], WORD - 1)
        fills_vectors = target.packs_panels and is_chain and count in _GROUPS_IN_VECTORS
        fills_vectors = fills_vectors and not has_dots  # even half a panel of those does more
        matrices = 0 if count < FEW_FILTERS or fills_vectors else groups
        is_direct = not matrices or (is_chain and sizes.product([batch, *pixels]) == 1)
        is_stored = filters[1] == 1 and _checks_many_taps(image, window, target)
    else:  # a lone filter's vectors run along the pixels, if those lie near enough
        moving = [at for at, side in enumerate(pixels) if side != 1][-1:]
        steps = (window.strides[at] * sizes.product([image[1], *image[3 + at :]]) for at in moving)
        is_direct = count == 1 and next(steps, 0) in (1, 2)
        is_stored = sizes.at_most(image[1], _FEW_CHANNELS - 1)
    channels_first = None
    if groups == 1 and set(window.taps) == {1} and [*image[2:]] == pixels:
        if sizes.limit(sizes.product(pixels)) >= _LARGE_IMAGE:  # the filters times the image
            channels_first = "direct" if count == 1 and is_chain else "contraction"
    elif groups == image[1] == filters[0] and runs_along_lines(conv, target):
        channels_first = "direct"
    algorithm = "direct" if is_direct and is_fixed else "contraction"
    return Choice(algorithm, reason, 0, matrices, channels_first, is_stored and is_padded(conv))


def stores_padding(op: Op, target: Target) -> bool:
    if op.name == FILTER_GRADIENT:  # a CPU's register tile then reads the image in place
        return is_padded(op) and target.packs_panels
    return op.name == "graph.conv" and choose(op, target).stores_padding


def pads_in_place(op: Op) -> bool:
    """Whether it is the padding of an integer image, which the op after it adds as it reads."""
    if op.name != "graph.pad" or len(op.operands) < 2 or not op.result.tensor.element.is_integer:
        return False
    shape = op.operands[0].tensor.shape
    is_spatial = len(shape) > 2 and shape[:2] == op.result.tensor.shape[:2]
    return is_spatial and not sizes.at_most(shape[1], _FEW_CHANNELS - 1)


def pools_directly(pool: Op, target: Target) -> bool:
    """A GPU's threads share a large window as any reduction, unless it has padding to skip."""
    return not target.is_simt or is_padded(pool) or bool(pool["ceil_mode"])


def runs_along_lines(op: Op, target: Target) -> bool:
    """Whether vectors along a line of pixels suit a pool, or a convolution of single channels."""
    taps = sizes.product(op.operands[1].tensor.shape[2:] if op.operands[1:] else op["kernel_shape"])
    wide = _WIDE_LINE if target.vectors.masked_loads else _WIDE_LINE_WITHOUT_MASKS
    return (
        isinstance(taps, int)
        and taps > 1
        and (taps <= _TAPS_PER_CONVERSION or leaves_lanes_idle(op, target) or target.is_simt)
        and (op["strides"] or [1])[-1] <= 2
        and sizes.limit(op.result.tensor.shape[-1]) >= wide
    )


def leaves_lanes_idle(op: Op, target: Target) -> bool:
    """Whether its channels would fill a quarter of a vector at most, as an image's colours do."""
    most = max(target.vectors.lanes(F32) // 4, _COLOURS)
    return not target.is_simt and sizes.at_most(op.result.tensor.shape[1], most)


def _checks_many_taps(image: Shape, window: Window, target: Target) -> bool:
    usual = round(_USUAL_PIXELS ** (1 / len(window.taps)))
    lengths = (max(n, 1) if isinstance(n, int) else usual for n in image[2:])
    sides = zip(lengths, window.before, window.after, strict=True)
    edges = (sizes.limit(before + after) / n for n, before, after in sides)
    inside = math.prod(max(1 - share, 0) for share in edges)  # the windows that meet no padding
    checked = (1 - inside) * sizes.limit(sizes.product(window.taps))
    return not target.is_simt and checked > _CHECKS_PER_COPY


def _against_winograd(conv: Op, window: Window, policy: Policy) -> str | None:
    if (element := conv.result.tensor.element) is not F32:
        return f"it is for f32, not {element}"
    if tuple(window.taps) != (3, 3):
        return f"the filters are {'x'.join(map(str, window.taps))}, not 3x3"
    for name, steps in ("strides", window.strides), ("dilations", window.dilations):
        if tuple(steps) != (1, 1):
            return f"the {name} are {list(steps)}, not 1"
    if conv["group"] != 1:
        return "the channels are in groups, which share no transformed input"
    if policy.instruction_for(F32).on_tensor_cores:
        return "the direct form runs on tensor cores, which gain more than it saves"
    if policy.matrix_unit and not policy.against_bf16_dots:
        return "the direct form multiplies bf16, which gains more than it saves"
    return None


def _tile_for(conv: Op) -> int:
    """A function of the shapes alone, and not of the batch: it decides the result's bits."""
    shape = (*conv.operands[1].tensor.shape[:2], *conv.result.tensor.shape[2:])
    filters, channels, height, width = map(sizes.limit, shape)

    def products(tile: int) -> int:
        tiles = -(-height // tile) * -(-width // tile)
        return (tile + 2) ** 2 * max(tiles, _TILES_PER_FILTER_LOAD)

    return 2 if min(filters, channels) < _MIN_CHANNELS_OF_LARGE_TILE else min(2, 4, key=products)
