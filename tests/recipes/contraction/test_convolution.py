"""Convolutions and pools keep their order's bits, in every layout and on every path."""

import math

import numpy as np
import pytest

import tensmith
from tensmith.backends.registry import source_of
from tensmith.targets import TARGETS
from tensmith_dialect.ops.layers.windows import Window
from tensmith_dialect.types import F64, I8, I32
from tests.ops.agreement import assert_agrees
from tests.ops.cases import at, row, use
from tests.support.bits import assert_same_bits
from tests.support.guard_pages import run_guarded
from tests.support.orders import matmul_in_order, reduce_in_order
from tests.support.programs import module_of

LOWERED = "expand-layers,channels-last,decompose,fuse,schedule,lower"


def spelled(shape):
    return "x".join([*map(str, shape), "f32"])


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def attributes_of(**given):
    return "{" + ", ".join(f"{name} = {value}" for name, value in given.items()) + "}"


def windows(x, taps, strides=None, dilations=None, pads=None, group=1):
    """[N, C, *positions, tap]"""
    given = {"strides": strides, "dilations": dilations, "pads": pads, "auto_pad": "NOTSET"}
    window = Window.of(given, x.shape, (0, 0, *taps))
    counts = [room // s + 1 for room, s in zip(window.room(x.shape), window.strides, strict=True)]
    x = np.pad(x, [(0, 0), (0, 0), *zip(window.before, window.after, strict=True)])
    return np.stack([x[:, :, *window.reach(tap, counts)] for tap in np.ndindex(*taps)], -1)


def conv_in_order(x, w, **attributes):
    """A matrix product whose k counts the taps, and inside each tap the channels."""
    seen, groups = windows(x, w.shape[2:], **attributes), attributes.get("group", 1)
    (batch, _, *positions, taps), (count, channels) = seen.shape, w.shape[:2]
    seen = seen.reshape(batch, groups, channels, -1, taps).transpose(0, 1, 4, 2, 3)
    filters = w.reshape(groups, -1, channels, taps).swapaxes(2, 3)
    y = matmul_in_order(
        filters.reshape(groups, -1, taps * channels),
        seen.reshape(batch, groups, taps * channels, -1),
    )
    return y.reshape(batch, count, *positions)


def families(program):
    return [launch["kernel"][4:].rstrip("0123456789") for launch in program.plan["launches"]]


# fmt: off
LAYERS = {
    "runs of whole vectors": ((1, 32, 6, 7), (20, 32, 3, 3), {"pads": [1, 1, 1, 1]}),
    "runs across blocks of k": ((1, 43, 5, 4), (17, 43, 3, 3), {"pads": [2, 0, 1, 1]}),
    "three colours": ((2, 3, 13, 12), (16, 3, 5, 5), {"pads": [2, 2, 2, 2], "strides": [2, 2]}),
    "pixels a KiB apart": ((3, 256, 3, 4), (5, 256, 3, 3), {"pads": [1, 1, 1, 1]}),
    "lines longer than a block": ((2, 17, 4, 230), (9, 17, 3, 3), {"dilations": [1, 2]}),
    "one tap": ((2, 9, 4, 5), (7, 9, 1, 1), {}),
    "one tap, strided": ((1, 16, 5, 5), (8, 16, 1, 1), {"strides": [2, 2]}),
    "one pixel": ((1, 16, 3, 3), (33, 16, 3, 3), {}),
    "one filter": ((1, 16, 9), (1, 16, 3), {"pads": [1, 1]}),
    "groups": ((2, 16, 11), (12, 8, 3), {"group": 2, "dilations": [2], "pads": [3, 0]}),
    "volume": ((1, 16, 3, 4, 5), (6, 16, 2, 2, 3), {"pads": [1, 0, 1, 0, 0, 1]}),
    "depthwise": ((2, 19, 5, 14), (19, 1, 3, 3), {"group": 19, "pads": [1, 1, 1, 1]}),
    "depthwise, large": ((1, 32, 8, 23), (32, 1, 7, 7),
                         {"group": 32, "pads": [3, 3, 3, 3], "strides": [1, 2]}),
    "depthwise, mostly edge": ((1, 9, 6, 7), (9, 1, 5, 7), {"group": 9, "pads": [2, 3, 2, 3]}),
    "depthwise, along lines": ((2, 3, 11, 101), (3, 1, 3, 5), {"group": 3, "pads": [1, 2, 2, 1]}),
    "depthwise, every other": ((1, 2, 12, 193), (2, 1, 3, 3),
                               {"group": 2, "pads": [1, 1, 1, 2], "strides": [2, 2]}),
    "depthwise, one long line": ((1, 1, 17000), (1, 1, 3), {"pads": [4, 0], "dilations": [2]}),
    "depthwise, a block ends in a row": ((1, 17, 5, 19), (17, 1, 19, 17),
                                         {"group": 17, "pads": [9, 8, 9, 8]}),
    "depthwise, a long filter": ((1, 1, 700), (1, 1, 531), {"pads": [5, 0]}),
    "depthwise, doubled": ((1, 5, 300), (10, 1, 4), {"group": 5, "pads": [3, 0]}),
}
# fmt: on


@pytest.mark.parametrize(("filters", "target"), [(4, "haswell"), (8, "x86-64-v4")])
def test_a_narrow_group_broadcasts_its_channels(filters, target):
    attributes = {"group": 32 // filters, "pads": [1, 1]}
    x, w = normal((1, 96 // filters, 11), (32, 3, 3))
    body = f"%y = graph.conv %x, %w {attributes_of(**attributes)}; return %y"
    module = module_of(body, "1x32x11xf32", x=spelled(x.shape), w=spelled(w.shape))
    program = tensmith.compile(module, constants={"w": w})
    assert "direct" in families(program)
    assert_same_bits(program(x), conv_in_order(x, w, **attributes))
    lowered = tensmith.run_passes(module, LOWERED, target=target)
    (direct,) = (name for name in lowered.functions if name.startswith("direct"))
    assert "gather" not in source_of(lowered, TARGETS[target], {direct: direct})


@pytest.mark.parametrize("name", LAYERS)
def test_a_convolution_sums_channels_inside_taps(name, device):
    image, filters, attributes = LAYERS[name]
    x, w = normal(image, filters)
    expected = conv_in_order(x, w, **attributes)
    body = f"%y = graph.conv %x, %w {attributes_of(**attributes)}; return %y"
    module = module_of(body, spelled(expected.shape), x=spelled(image), w=spelled(filters))
    program = tensmith.compile(module, constants={"w": w}, device=device)
    assert ("direct" in families(program)) == name.startswith("depthwise")
    assert_same_bits(program(x), expected)
    if device == "cpu":
        program = tensmith.compile(module)
        for at_end in (False, True):
            assert_same_bits(
                run_guarded(program, {"x": x, "w": w}, [expected], at_end), (expected,)
            )


@pytest.mark.parametrize(
    ("image", "filters", "attributes", "copy"),
    [
        ((1, 64, 28, 28), (16, 64, 3, 3), {"pads": [1, 1, 1, 1]}, "strip"),
        ((1, 3, 64, 64), (16, 3, 3, 3), {"strides": [2, 2]}, "strip"),
        ((1, 64, 28, 28), (16, 64, 3, 3), {"strides": [2, 2]}, "packed_a"),
        ((1, 64, 4096), (16, 64, 3), {"dilations": [1024], "pads": [1, 0]}, "packed_a"),
    ],
)
def test_a_task_copies_its_pixels_or_its_windows_whichever_is_less(
    image, filters, attributes, copy
):
    body = f"%y = graph.conv %x, %w {attributes_of(**attributes)}; return %y"
    module = module_of(body, "?x" * len(image) + "f32", x=spelled(image), w=spelled(filters))
    lowered = str(tensmith.run_passes(module, LOWERED, target="znver3"))
    assert [name for name in ("strip", "packed_a") if f"%{name} = loop.alloc" in lowered] == [copy]


@pytest.mark.parametrize("filters", [(24, 16, 3, 3), (16, 1, 3, 3)])
def test_one_compilation_serves_every_image(filters):
    attributes = {"pads": [1, 1, 1, 1], "group": 16 // filters[1]}
    body = f"%y = graph.conv %x, %w {attributes_of(**attributes)}; return %y"
    result = f"[N]x{filters[0]}x[H]x[W]xf32"
    module = module_of(body, result, x="[N]x16x[H]x[W]xf32", w=spelled(filters))
    (w,) = normal(filters)
    program = tensmith.compile(module, constants={"w": w})
    for x in normal((1, 16, 1, 1), (2, 16, 3, 6), (1, 16, 15, 17)):
        assert_same_bits(program(x), conv_in_order(x, w, **attributes))


def test_a_large_window_meets_no_padding_and_stores_each_pixel_once():
    body = """%c = graph.conv %x, %w {group = 16, pads = [3, 3, 3, 3]}; %y = graph.add %c, %x
        %t = graph.transpose %y {perm = [0, 2, 3, 1]}; return %t"""
    module = module_of(body, "1x[H]x[W]x16xf32", x="1x16x[H]x[W]xf32", w="16x1x7x7xf32")
    assert "1x[H+6]x[W+6]x16xf32" in str(tensmith.run_passes(module, LOWERED))
    (w,) = normal((16, 1, 7, 7))
    program = tensmith.compile(module, constants={"w": w})
    for x in normal(*((1, 16, 2, width) for width in (7, 8, 9, 23))):
        expected = conv_in_order(x, w, group=16, pads=[3] * 4) + x
        assert_same_bits(program(x), expected.transpose(0, 2, 3, 1))


@pytest.mark.parametrize("taps", [3, 70, 300])
def test_a_pool_of_negative_zeros_gives_a_zero(taps):
    body = f"%y = graph.average_pool %x {{kernel_shape = [{taps}]}}; return %y"
    program = tensmith.compile(module_of(body, "1x1x?xf32", x="1x1x400xf32"))
    assert_same_bits(program(np.full((1, 1, 400), -0.0, "f")), np.zeros((1, 1, 401 - taps), "f"))


def test_padding_is_a_zero_that_is_multiplied():
    body = "%y = graph.conv %x, %w {pads = [1, 0], group = 2}; return %y"
    program = tensmith.compile(module_of(body, "1x2x3xf32", x="1x2x3xf32", w="2x1x2xf32"))
    y = program(np.ones((1, 2, 3), "f"), np.array([[[np.inf, 1]], [[2, 1]]], "f"))
    assert_same_bits(y, np.array([[[np.nan, np.inf, np.inf], [1, 3, 3]]], "f"))


@pytest.mark.parametrize(
    ("image", "taps", "pads"),
    [
        ((2, 19, 7, 13), (3, 3), [1, 1, 1, 1]),
        ((2, 19, 7, 13), (5, 7), [1, 1, 1, 1]),
        ((1, 19, 7, 13), (9, 11), [4, 5, 4, 1]),
        ((1, 2, 9, 120), (9, 11), [4, 5, 4, 1]),  # vectors along the lines
        ((1, 32, 18, 19), (17, 17), [1, 0, 2, 1]),
        ((1, 3, 5, 6), (9, 1300), [2, 1, 4, 1294]),  # three blocks, nearly all of them padding
    ],
)
def test_an_average_pool_sums_in_the_fixed_order(image, taps, pads, device):
    (x,), attributes = normal(image), {"pads": pads, "strides": [2, 1]}
    expected = reduce_in_order(windows(x, taps, **attributes), [4]) / np.float32(math.prod(taps))
    spelling = attributes_of(kernel_shape=list(taps), count_include_pad=1, **attributes)
    body = f"%y = graph.average_pool %x {spelling}; return %y"
    module = module_of(body, spelled(expected.shape), x=spelled(x.shape))
    program = tensmith.compile(module, device=device)
    assert "direct" in families(program)
    assert_same_bits(program(x), expected)


def test_a_window_takes_no_step_for_what_overhangs_the_image():
    side = 1 << 20  # its taps would take hours
    spelling = attributes_of(kernel_shape=[side] * 2, strides=[side] * 2, ceil_mode=1)
    body = f"%y = graph.average_pool %x {spelling}; return %y"
    program = tensmith.compile(module_of(body, "?x?x?x?xf32", x="1x20x[H]x[W]xf32"))
    for x in normal((1, 20, 7, 7), (1, 20, 2, 40)):
        np.testing.assert_allclose(program(x), x.mean((2, 3), keepdims=True), atol=1e-6)


@pytest.mark.parametrize(
    ("side", "stride", "passes"), [(3, 1, 1), (5, 1, 2), (5, 5, 1), (70, 1, 2)]
)
def test_overlapping_maxima_are_shared_axis_by_axis(side, stride, passes, device):
    (x,), pads = normal((1, 9, 10, 11)), [side // 2] * 4
    x[0, 0, 3, 4] = np.nan
    spelling = attributes_of(kernel_shape=[side] * 2, strides=[stride] * 2, pads=pads)
    module = module_of(
        f"%y = graph.max_pool %x {spelling}; return %y", "?x?x?x?xf32", x=spelled(x.shape)
    )
    program = tensmith.compile(module, device=device)
    assert families(program) == ["map", *["direct"] * passes, "map"]
    assert_same_bits(program(x), tensmith.interpret(module, {"x": x}))


@pytest.mark.parametrize(
    ("image", "attributes"),
    [
        ((1, 2, 300), {"kernel_shape": [103], "pads": [51, 7]}),
        ((1, 9, 5, 700), {"kernel_shape": [1, 200], "strides": [2, 3], "dilations": [1, 2]}),
        ((1, 2, 301), {"kernel_shape": [150], "strides": [2], "ceil_mode": 1}),
    ],
)
def test_a_long_maximum_is_that_of_short_ones(image, attributes):
    body = f"%y = graph.max_pool %x {attributes_of(**attributes)}; return %y"
    module, (x,) = module_of(body, "?x" * len(image) + "f32", x=spelled(image)), normal(image)
    x[0, 0] = np.sort(x[0, 0])  # each window's last tap wins, and in the next channel its first
    x[0, 1] = -x[0, 0]
    program = tensmith.compile(module)
    assert families(program).count("direct") == 2
    assert_same_bits(program(x), tensmith.interpret(module, {"x": x}))


def test_max_pool_in_ceil_mode_starts_no_window_in_the_padding(device):
    pool = "graph.max_pool %x {kernel_shape = [2], strides = [2], pads = [1, 1], ceil_mode = true}"
    module = module_of(f"%y = {pool}; return %y", "1x1x3xf32", x="1x1x5xf32")
    x = np.arange(1, 6, dtype="f").reshape(1, 1, 5)
    assert tensmith.compile(module, device=device)(x).tolist() == [[[1, 3, 5]]]


RESIDUAL = """
    %a = graph.conv %x, %w {pads = [1, 1, 1, 1]}; %b = graph.batch_norm %a, %v, %v, %v, %v
    %c = graph.relu %b; %p = graph.max_pool %c {kernel_shape = [2, 2], strides = [2, 2]}
    %d = graph.conv %p, %each {pads = [1, 1, 1, 1], group = 16}
    %s = graph.sigmoid %d; %e = graph.mul %d, %s
    %f = graph.conv %e, %one; %g = graph.conv %p, %one, %v; %h = graph.add %f, %g
    %y = graph.add %h, %p; return %y"""
WEIGHTS = {"w": (16, 16, 3, 3), "each": (16, 1, 3, 3), "one": (16, 16, 1, 1), "v": (16,)}


def residual_chain():
    types = {name: spelled(shape) for name, shape in WEIGHTS.items()}
    module = module_of(RESIDUAL, "2x16x3x4xf32", x="2x16x6x8xf32", **types)
    x, *weights = normal((2, 16, 6, 8), *WEIGHTS.values())
    return module, x, dict(zip(WEIGHTS, map(np.abs, weights), strict=True))


def test_a_chain_converts_layouts_only_at_its_ends():
    module, x, constants = residual_chain()
    program = tensmith.compile(module, constants=constants)
    layers = ["contraction", "direct", "direct", "contraction", "contraction"]
    assert families(program) == ["map", *layers, "map"]
    expected = tensmith.interpret(module, {"x": x}, constants=constants)
    np.testing.assert_allclose(program(x), expected, atol=1e-5 * np.abs(expected).max())


def test_the_layout_changes_no_bit_and_is_chosen_once():
    module, x, constants = residual_chain()
    laid_out = tensmith.run_passes(module, "expand-layers,channels-last")
    assert str(tensmith.run_passes(laid_out, "channels-last")) == str(laid_out)
    as_written = tensmith.run_passes(module, "expand-layers,decompose,fuse")
    results = [tensmith.compile(m, constants=constants)(x) for m in (laid_out, as_written)]
    assert_same_bits(*results)


@pytest.mark.parametrize(
    ("layer", "x", "w", "expected"),
    [
        ("conv %x, %w", (1, 8, 24, 24), (8, 8, 1, 1), ["contraction"]),
        ("conv %x, %w", (4, 8, 7, 7), (8, 8, 1, 1), ["map", "contraction", "map"]),
        ("conv %x, %w {group = 8}", (1, 8, 4, 99), (8, 1, 3, 3), ["direct"]),
        ("conv %x, %w {group = 8}", (1, 8, 4, 9), (8, 1, 3, 3), ["map", "direct", "map"]),
        ("max_pool %x {kernel_shape = [2, 2], strides = [2, 2]}", (1, 8, 4, 200), (1,), ["direct"]),
    ],
)
def test_a_layer_alone_is_converted_only_if_its_image_is_small(layer, x, w, expected):
    module = module_of(f"%y = graph.{layer}; return %y", "?x?x?x?xf32", x=spelled(x), w=spelled(w))
    x, w = normal(x, w)
    program = tensmith.compile(module, constants={"w": w})
    assert families(program) == expected
    np.testing.assert_allclose(program(x), tensmith.interpret(module, {"x": x, "w": w}), atol=1e-5)


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("relu %x", "relu %c", ["direct"]),
        ("exp %x", "relu %c", ["map", "direct", "map"]),
        ("relu %x", "transpose %c {perm = [0, 2, 1]}", ["map", "direct"]),
    ],
)
def test_lines_are_read_in_place_only_if_that_is_cheap(before, after, expected):
    body = f"""%i = graph.{before}; %c = graph.conv %i, %w {{group = 8}}
        %y = graph.{after}; return %y"""
    module = module_of(body, "?x?x?xf32", x="1x8x200xf32", w="8x1x3xf32")
    assert families(tensmith.compile(module, constants={"w": normal((8, 1, 3))[0]})) == expected


def test_an_image_that_has_its_channels_last_is_not_converted():
    body = """%i = graph.transpose %x {perm = [0, 3, 1, 2]}; %c = graph.conv %i, %w
        %y = graph.transpose %c {perm = [0, 2, 3, 1]}; return %y"""
    module = module_of(body, "1x3x3x8xf32", x="1x5x5x16xf32", w="8x16x3x3xf32")
    x, w = normal((1, 5, 5, 16), (8, 16, 3, 3))
    program = tensmith.compile(module, constants={"w": w})
    assert families(program) == ["contraction"]
    assert_same_bits(program(x), conv_in_order(x.transpose(0, 3, 1, 2), w).transpose(0, 2, 3, 1))


@pytest.mark.parametrize("taps", [2, 3, 4])
def test_a_strided_transposed_convolution_multiplies_no_spread_zeros(taps):
    body, side = "%y = graph.conv_transpose %x, %w {strides = [2, 2]}; return %y", 38 + taps
    x, w = normal((1, 16, 20, 20), (16, 8, taps, taps))
    module = module_of(body, f"1x8x{side}x{side}xf32", x=spelled(x.shape), w=spelled(w.shape))
    program = tensmith.compile(module, constants={"w": w})
    expected = tensmith.interpret(module, {"x": x}, constants={"w": w})
    np.testing.assert_allclose(program(x), expected, atol=1e-5 * np.abs(expected).max())
    needed = 2 * w.size * 20 * 20
    assert (
        needed <= sum(launch["operations"] for launch in program.plan["launches"]) < 1.25 * needed
    )


# The op table compiles each of its rows a dozen times, so the costlier uses stand here.
# fmt: off
LARGER = (
    row("conv_transpose", (I32,), at("NW", (1, 1), (2, 7)),
        use("conv_transpose", "N, 4, 2, W", "4, 3, 4, 3", "6", group=2, strides=[2, 2],
            pads=[1, 0, 2, 1], output_padding=[1, 0]),
        use("conv_transpose", "N, 1, W", "1, 2, 2", strides=[3]),
        use("conv_transpose", "N, 1, W", "1, 1, 2", strides=[2], dilations=[3])),
    *(row(pool, (element,), at("HW", (3, 3), (6, 11)),
          use(pool, "2, 3, 2, H, W", kernel_shape=[2, 3, 2], strides=[1, 2, 2],
              pads=[0, 1, 0, 0, 1, 1], ceil_mode=True))
      for pool, element in (("max_pool", I8), ("average_pool", F64))),
)
# fmt: on


@pytest.mark.parametrize("case", LARGER, ids=str)
def test_more_axes_and_other_elements(case, device):
    program = case.compile(device=device)
    for inputs in case.calls():
        assert_agrees(case, program, inputs)
