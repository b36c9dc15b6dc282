"""What winograd must match and leave alone, and how close its results are to the direct form's."""

import re

import numpy as np
import pytest

import tensmith
from tensmith.report.plan import remarks_in
from tensmith_dialect.ops.layers.winograd import Transforms
from tests.support.bits import assert_same_bits
from tests.support.guard_pages import run_guarded
from tests.support.programs import launches, module_of

PADDED = "%y = graph.conv %x, %w {pads = [1, 1, 1, 1]};"


def program(body, x, w, result="?x?x?x?xf32", **more):
    return module_of(f"{body} return %y", result, x=x, w=w, **more)


def rewritten(module, passes="winograd", **options):
    return tensmith.run_passes(module, passes, **{"profile": "approximate", **options})


def tiles_in(module):
    return [op["tile"] for op in module.entry.body.ops if op.name == "graph.winograd"]


def inputs_of(module, integers=False, **dims):
    rng, arrays = np.random.default_rng(0), {}
    for port, argument in zip(module.entry.inputs, module.entry.arguments, strict=True):
        shape = argument.tensor.substitute(dims).shape
        values = rng.integers(-8, 9, shape) if integers else rng.standard_normal(shape)
        arrays[port.name] = values.astype(np.float32)
    return arrays


def compiled(module, inputs, **options):
    """With every argument but %x and %r bound, and taken out of `inputs`."""
    constants = {name: inputs.pop(name) for name in inputs.keys() - {"x", "r"}}
    return tensmith.compile(module, profile="approximate", constants=constants, **options)


@pytest.mark.parametrize(
    ("x", "w", "tile"),
    [
        ("1x128x56x56", "128x128x3x3", 4),
        ("[N]x16x[H]x[W]", "16x16x3x3", 4),
        ("1x64x14x14", "64x64x3x3", 4),
        ("1x64x7x7", "64x64x3x3", 2),
        ("64x64x7x7", "64x64x3x3", 2),  # the batch changes no bit
        ("1x3x224x224", "64x3x3x3", 2),
    ],
)
def test_the_shapes_choose_the_tile(x, w, tile):
    after = rewritten(program(PADDED, f"{x}xf32", f"{w}xf32"))
    assert tiles_in(after) == [tile]
    (remark,) = remarks_in(after)
    assert remark["applied"] and f"F({tile}x{tile}, 3x3)" in remark["reason"]
    assert str(rewritten(after)) == str(after) == str(tensmith.parse(str(after)))


@pytest.mark.parametrize(
    ("attributes", "x", "w", "reason"),
    [
        ("", "1x2x9x9xf16", "2x2x3x3xf16", "for f32, not f16"),
        ("", "1x2x9x9xf64", "2x2x3x3xf64", "for f32, not f64"),
        ("", "1x2x9x9xi32", "2x2x3x3xi32", "for f32, not i32"),
        ("", "1x2x9x9xf32", "2x2x3x2xf32", "3x2, not 3x3"),
        ("", "1x2x9x9xf32", "2x2x[K]x3xf32", "Kx3, not 3x3"),
        ("", "1x2x9xf32", "2x2x3xf32", "are 3, not 3x3"),
        ("", "1x2x9x9x9xf32", "2x2x3x3x3xf32", "3x3x3, not 3x3"),
        ("strides = [1, 2]", "1x2x9x9xf32", "2x2x3x3xf32", "strides are [1, 2]"),
        ("dilations = [2, 1]", "1x2x9x9xf32", "2x2x3x3xf32", "dilations are [2, 1]"),
        ("group = 2", "1x2x9x9xf32", "2x1x3x3xf32", "in groups"),
        ("", "1x1x9x9xf32", "8x1x3x3xf32", "with one channel"),
    ],
)
def test_near_misses_decline(attributes, x, w, reason):
    result = re.sub(r"\d+x", "?x", x)
    after = rewritten(program(f"%y = graph.conv %x, %w {{{attributes}}};", x, w, result))
    (remark,) = remarks_in(after)
    assert not tiles_in(after) and not remark["applied"] and reason in remark["reason"]
    assert str(rewritten(after)) == str(after)


def test_a_stated_schedule_keeps_it_where_it_gains_nothing():
    body = "%y = graph.conv %x, %w {schedule = {tiles = 4}};"
    module = program(body, "1x1x9x9xf32", "2x1x3x3xf32")
    simulated = tensmith.compile(module, device="cuda-sim", settings={"winograd": True})
    assert simulated.plan["rewrites"][0]["applied"]


def test_it_needs_its_licence():
    module = program(PADDED, "1x2x9x9xf32", "2x2x3x3xf32")
    after = rewritten(module, profile="default")
    assert not tiles_in(after)
    assert "off under the profile 'default'" in remarks_in(after)[0]["reason"]
    assert tiles_in(rewritten(module, profile="default", settings={"winograd": True})) == [2]


@pytest.mark.parametrize(
    "attributes",
    ["", "pads = [0, 3, 2, 1]", 'auto_pad = "SAME_LOWER"', 'auto_pad = "VALID", strides = [1, 1]'],
)
def test_any_padding_and_a_bias_keep_their_meaning_down_to_the_kernel(attributes):
    body = f"%y = graph.conv %x, %w, %b {{{attributes}}};"
    module = program(body, "2x3x6x7xf32", "4x3x3x3xf32", b="4xf32")
    inputs = inputs_of(module, integers=True)
    for passes in "winograd", "winograd,decompose,fuse":
        after = rewritten(module, passes)
        assert ("kernel.winograd" if "fuse" in passes else "graph.winograd") in str(after)
        np.testing.assert_array_equal(
            tensmith.interpret(after, inputs), tensmith.interpret(module, inputs)
        )


def test_the_small_tile_is_exact_on_small_integers_at_any_size():
    """260 channels take two chains of FMAs. Nothing is constant, and nothing is overrun."""
    module = program("%y = graph.conv %x, %w;", "[N]x[C]x[H]x[W]xf32", "3x[C]x3x3xf32")
    program_ = tensmith.compile(module, profile="approximate")
    for n, c, h, w in (1, 2, 73, 73), (3, 260, 3, 4), (5, 9, 8, 21), (0, 1, 3, 3), (1, 0, 5, 5):
        inputs = inputs_of(module, integers=True, N=n, C=c, H=h, W=w)
        expected = tensmith.interpret(module, inputs)
        assert expected.shape == (n, 3, h - 2, w - 2)
        for at_end in False, True:
            (got,) = run_guarded(program_, inputs, [expected], at_end)
            np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize(("end", "tile"), [("H floordiv 32", 4), ("min(H, 7)", 2)])
def test_an_open_image_is_large_unless_it_is_bounded(end, tile):
    body = f"""%s = graph.slice %x {{axes = [2, 3], starts = [0, 0], ends = ["{end}", "{end}"]}}
        %y = graph.conv %s, %w {{pads = [1, 1, 1, 1]}};"""
    assert tiles_in(rewritten(program(body, "1x16x[H]x[H]xf32", "16x16x3x3xf32"))) == [tile]


@pytest.mark.parametrize(("tile", "gain"), [(2, 64), (4, 564)])
def test_the_documented_gain_is_what_the_transforms_reach(tile, gain):
    transforms = Transforms.of(tile).magnitudes()
    filters = np.kron(transforms.filter, transforms.filter).sum(1, keepdims=True)
    assert np.ceil(transforms.convolve(np.ones((1, tile + 2, tile + 2)), filters).max()) == gain


LAYER = """
    %s = graph.mul %x, %x;
    %t = graph.transpose %s {{perm = {0}}};
    %c = graph.conv %t, %w, %b {{pads = [1, 2, 1, 0]}};
    %u = graph.transpose %c {{perm = {1}}};
    %a = graph.add %u, %r;
    %y = graph.relu %a;
"""


@pytest.mark.parametrize(
    ("orders", "x", "r", "device"),
    [
        (([0, 1, 2, 3], [0, 1, 2, 3]), "2x19x13x22", "2x21x13x22", "cpu"),
        (([0, 3, 1, 2], [0, 2, 3, 1]), "2x13x22x19", "2x13x22x21", "cpu"),
        (([0, 3, 1, 2], [0, 1, 2, 3]), "1x13x14x19", "1x21x13x14", "cuda-sim"),
    ],
)
def test_a_layer_is_one_launch_within_the_bound_in_either_layout(orders, x, r, device):
    module = program(LAYER.format(*orders), f"{x}xf32", "21x19x3x3xf32", b="21xf32", r=f"{r}xf32")
    inputs = inputs_of(module)
    expected = tensmith.interpret(module, inputs)
    layer = compiled(module, inputs, device=device, settings={"tensor-cores": "half"})
    assert "F(4x4, 3x3)" in layer.plan["rewrites"][0]["reason"]
    assert launches(layer) == 1 and layer.plan["workspace_bytes"] == 0
    # The usual error, which is far inside the capsule's bound.
    assert np.abs(layer(**inputs) - expected).max() < 4e-6 * expected.max()


@pytest.mark.parametrize(
    ("x", "filters", "tile", "element", "tiles", "target"),
    [
        ("2x5x9x8", "16x5x3", 2, "f32", 2, "sm_80"),
        ("1x261x4x7", "16x261x18", 2, "f32", 4, "sm_80"),  # two chains
        ("1x9x13x15", "36x9x21", 4, "f32", 8, "sm_75"),
        ("[N]x[C]x[H]x11", "36x[C]x[M]", 4, "f32", 16, "sm_86"),
        ("1x3x7x7", "36x3x9", 4, "f64", 8, "sm_75"),
        ("1x0x5x5", "16x0x2", 2, "f32", 8, "sm_80"),
    ],
)
def test_a_gpu_gives_the_bits_of_a_cpu_with_any_schedule(x, filters, tile, element, tiles, target):
    def module(schedule):
        body = f"%u = graph.add %w, 1.0; %y = graph.winograd %x, %u {{tile = {tile}{schedule}}};"
        return program(body, *(f"{shape}x{element}" for shape in (x, filters, "?x?x?x?")))

    arrays = inputs_of(module(""), N=2, C=10, H=12, M=17)
    inputs = {name: array.astype(element.replace("f", "float")) for name, array in arrays.items()}
    scheduled = module(f", schedule = {{tiles = {tiles}}}")
    simulated = tensmith.compile(scheduled, device="cuda-sim", target=target)
    assert_same_bits(simulated.run(inputs), tensmith.compile(module("")).run(inputs))


def test_a_block_of_threads_reads_each_transformed_filter_once():
    module = program("%y = graph.winograd %x, %w {tile = 4};", "1x8x18x18xf32", "36x8x32xf32")
    simulated = tensmith.compile(module, device="cuda-sim")
    simulated.run(inputs_of(module))
    # Each of two blocks takes half of the filters, and 16 patches with a sector for each pixel.
    assert simulated.driver.launches[-1].total.load_sectors <= 36 * 8 * 32 // 8 + 2 * 16 * 36 * 8


def test_a_nan_stays_inside_its_tiles():
    module = program("%y = graph.conv %x, %w;", "1x2x8x8xf32", "1x2x3x3xf32")
    inputs = inputs_of(module, integers=True)
    expected = tensmith.interpret(module, inputs)
    inputs["x"][0, 0, 2, 7] = np.nan
    got = compiled(module, inputs)(**inputs)
    assert np.isnan(got[0, 0, :3, 5]).all()
    got[0, 0, :4, 4:] = expected[0, 0, :4, 4:]
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize(
    ("tail", "result", "kernels"),
    [
        ("%f = graph.flatten %c; %y = graph.relu %f;", "?x?xf32", 2),
        ("%f = graph.relu %c; %y = graph.flatten %f;", "?x?xf32", 1),
        ("%y = graph.slice %c {starts = [1], ends = [4], axes = [3]};", "?x?x?x?xf32", 2),
        (
            "%f = graph.reshape %c {shape = [2, 2, 2, 4, 5]}; %y = graph.relu %f;",
            "?x?x?x?x?xf32",
            1,
        ),
    ],
)
def test_it_fuses_only_where_rows_and_columns_stay_axes(tail, result, kernels):
    module = program("%c = graph.conv %x, %w;" + tail, "2x3x6x7xf32", "4x3x3x3xf32", result)
    inputs = inputs_of(module, integers=True)
    fused = rewritten(module, "winograd,fuse")
    assert str(fused).count("kernel.compute") == 1 + kernels  # after the filters' transform
    np.testing.assert_array_equal(
        tensmith.interpret(fused, inputs), tensmith.interpret(module, inputs)
    )


def test_a_kernel_with_another_position_is_refused():
    module = program("%y = graph.conv %x, %w;", "1x2x6x6xf32", "2x2x3x3xf32")
    text = str(rewritten(module, "winograd,fuse"))
    moved, count = re.subn(r'(kernel.index \{of = "\$i\d)"', r'\1 floordiv 2"', text, count=1)
    assert count
    with pytest.raises(tensmith.CompileError, match="row and column must each count an axis"):
        rewritten(tensmith.parse(moved), "schedule")


@pytest.mark.parametrize(
    ("w", "tile", "message"),
    [
        ("16x2x3", 3, "2 or 4"),
        ("16x2x3", 4, "36 elements"),
        ("16x3x3", 2, "agree in channels"),
        ("3x2x3x3", 2, "transformed filters of rank 3"),
    ],
)
def test_the_op_refuses_what_is_not_a_transformed_filter(w, tile, message):
    with pytest.raises(tensmith.CompileError, match=message):
        program(f"%y = graph.winograd %x, %w {{tile = {tile}}};", "1x2x6x6xf32", f"{w}xf32")


def test_a_pointwise_convolution_after_it_keeps_the_channels_last():
    module = tensmith.parse("""
    func.func @main(%x: tensor<1x4x6x6xf32>, %w: tensor<5x4x3x3xf32>, %p: tensor<7x5x1x1xf32>)
        -> tensor<1x7x4x4xf32> {
      %h = graph.conv %x, %w
      %y = graph.conv %h, %p
      return %y
    }""")
    laid_out = tensmith.run_passes(module, "winograd,channels-last", profile="approximate")
    stored = [op.result.type for op in laid_out.entry.body.ops if op.name == "graph.materialize"]
    assert "tensor<1x4x4x5xf32>" in map(str, stored)
