"""Whatever lies between two convolutions runs along the channels, and changes no bit for that."""

import numpy as np
import pytest

import tensmith
from tensmith.analysis.kernel import Kernel
from tensmith.backends.registry import source_of
from tensmith.targets import TARGETS
from tests.support.bits import assert_same_bits
from tests.support.programs import module_of

TO_KERNELS = "expand-layers,channels-last,decompose,fuse"
# Each makes %b of %a, which has 32 channels of 6 x 10 pixels.
BETWEEN = {
    "a residual around a norm of the channels": """
        %d = graph.conv %a, %each, %v {group = 32, pads = [1, 1, 1, 1]}
        %t = graph.transpose %d {perm = [0, 2, 3, 1]}; %n = graph.layer_norm %t
        %m = graph.matmul %n, %square; %u = graph.transpose %m {perm = [0, 3, 1, 2]}
        %r = graph.add %a, %u; %e = graph.conv %r, %each {group = 32, pads = [1, 1, 1, 1]}
        %b = graph.add %r, %e""",
    "a resize and a concat": """
        %p = graph.slice %a {axes = [1, 2, 3], starts = [0, 0, 0], ends = [19, 3, 5]}
        %r = graph.resize %p {mode = "linear", sizes = [1, 19, 6, 10]}
        %s = graph.slice %a {axes = [1], starts = [19], ends = [32]}
        %b = graph.concat %r, %s {axis = 1}""",
    "an instance norm with two users": """
        %n = graph.layer_norm %a {axis = 2}; %p = graph.pad %n {axes = [2], pads = [1, -1]}
        %b = graph.add %n, %p""",
}


def around(body):
    body = f"%a = graph.conv %x, %w; {body}; %y = graph.conv %b, %w; return %y"
    shapes = {"w": (32, 32, 1, 1), "each": (32, 1, 3, 3), "v": (32,), "square": (32, 32)}
    shapes["x"], rng = (1, 32, 6, 10), np.random.default_rng(0)
    types = {name: "x".join([*map(str, shape), "f32"]) for name, shape in shapes.items()}
    inputs = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return module_of(body, "?x?x?x?xf32", **types), inputs


def assert_keeps_bits(module, inputs, device):
    as_written = tensmith.run_passes(module, "expand-layers,decompose,fuse")
    laid_out = tensmith.compile(module, device=device)
    assert_same_bits(laid_out(**inputs), tensmith.compile(as_written)(**inputs))


def stored_shapes(module):
    kernels = tensmith.run_passes(module, TO_KERNELS).entry.ops
    return [op.result.tensor.shape for op in kernels if op.name == "kernel.compute"]


@pytest.mark.parametrize("name", BETWEEN)
def test_what_is_stored_between_layers_has_its_channels_last(name, device):
    module, inputs = around(BETWEEN[name])
    *images, result = (x for x in stored_shapes(module) if len(x) == 4 and x[0] == 1)
    assert {shape[-1] for shape in images} <= {19, 32} and result == (1, 32, 6, 10)
    assert_keeps_bits(module, inputs, device)


def test_each_part_of_a_concat_has_code_of_its_own_which_gathers_nothing():
    module, _ = around(BETWEEN["a resize and a concat"])
    lowered = tensmith.run_passes(module, f"{TO_KERNELS},schedule,lower", target="x86-64-v4")
    launches = [op for op in lowered.entry.ops if op.name == "loop.launch"]
    name = [str(op["kernel"]) for op in launches if op.result.tensor.shape == (1, 6, 10, 32)][-2]
    assert name.startswith("map")
    assert "gather" not in source_of(lowered, TARGETS["x86-64-v4"], {name: name})


def test_a_group_norm_reads_rows_that_lie_in_order(device):
    module, inputs = around("""%g = graph.reshape %a {shape = [1, 4, 480]}
        %n = graph.layer_norm %g; %b = graph.reshape %n {shape = [1, 32, 6, 10]}""")
    fused = tensmith.run_passes(module, TO_KERNELS).entry.ops
    kernels = (Kernel.of(op) for op in fused if op.name == "kernel.compute")
    norms = [kernel for kernel in kernels if kernel.family == "reduction"]
    steps = {x.stride(read, x.summed[-1]) for x in norms for read in x.reads(x.sums[0].operands[0])}
    assert steps - {0} == {1}
    (turns_back,) = (Kernel.of(op) for op in fused if norms[-1].op.results[0] in op.operands)
    assert [op.name for op in turns_back.ops] == ["kernel.read", "kernel.write"]
    assert_keeps_bits(module, inputs, device)


@pytest.mark.parametrize(
    ("attributes", "gathers"),
    [
        ("scales = [1.0, 1.0, 2.0, 3.0]", 0),
        ('scales = [1.0, 1.0, 2.0, 2.0], nearest_mode = "ceil"', 2),
        ("scales = [1.0, 1.0, 2.0, 1.5]", 1),
    ],
)
def test_a_resize_that_repeats_each_element_looks_nothing_up(attributes, gathers):
    module = module_of(
        f"%y = graph.resize %x {{{attributes}}}; return %y", "?x?x?x?xf32", x="1x2x4x22xf32"
    )
    assert str(tensmith.run_passes(module, "expand-layers")).count("graph.gather") == gathers
    x = np.arange(176, dtype="f").reshape(1, 2, 4, 22)
    assert_same_bits(tensmith.compile(module)(x), tensmith.interpret(module, {"x": x}))


def test_a_resize_that_shrinks_interpolates_only_the_lines_that_it_needs():
    body = '%y = graph.resize %x {mode = "linear", sizes = [1, 2, 5, 9]}; return %y'
    module = module_of(body, "?x?x?x?xf32", x="1x2x[H]x30xf32")
    heights = [str(shape[2]) for shape in stored_shapes(module) if len(shape) == 4]
    assert heights == ["min(10, H)", "5"]
    program, rng = tensmith.compile(module), np.random.default_rng(0)
    for x in (rng.standard_normal((1, 2, height, 30), np.float32) for height in (1, 9, 10, 40)):
        np.testing.assert_allclose(program(x), tensmith.interpret(module, {"x": x}), atol=1e-6)


@pytest.mark.parametrize(
    ("scale", "convention", "gathers"),
    [(2.0, "pytorch", 0), (3.0, "exact", 0), (3.0, "onnxruntime", 2), (1.5, "exact", 2)],
)
def test_images_of_any_size_repeat_their_pixels(scale, convention, gathers):
    body = f"""%y = graph.resize %x {{scales = [1.0, 1.0, {scale}, {scale}], nearest_mode = "floor",
        coordinate_transformation_mode = "asymmetric", convention = "{convention}"}}; return %y"""
    module = module_of(body, "?x?x?x?xf32", x="1x2x[H]x[W]xf32")
    assert str(tensmith.run_passes(module, "expand-layers")).count("graph.gather") == gathers
    program = tensmith.compile(module)
    for x in np.arange(222, dtype="f").reshape(1, 2, 3, 37), np.zeros((1, 2, 3, 0), "f"):
        assert_same_bits(program(x), tensmith.interpret(module, {"x": x}))


@pytest.mark.parametrize(
    ("body", "copies"),
    [
        ("%r = graph.relu %a; %c = graph.conv %r, %w; %b = graph.add %c, %a", 0),
        ("%m = graph.global_average_pool %a; %b = graph.mul %a, %m", 0),
        (
            """%p = graph.pad %a {axes = [2, 3], pads = [0, 0, 1, 1]}
            %b = graph.conv %p, %each {group = 32, strides = [2, 2]}""",
            0,
        ),
        ('%b = graph.pad %a {axes = [2, 3], pads = [1, 1, 1, 1], mode = "reflect"}', 1),
        ("%s = graph.tanh %a; %c = graph.conv %s, %w; %b = graph.add %c, %a", 1),
    ],
)
def test_a_layer_computes_what_is_cheap_as_it_reads(body, copies):
    module, inputs = around(body)
    kernels = tensmith.run_passes(module, f"canonicalize,{TO_KERNELS}").entry.ops
    maps = [op for op in kernels if op.name == "kernel.compute" and Kernel.of(op).family == "map"]
    shapes = [op.result.tensor.shape for op in maps]
    assert sum(len(x) == 4 and x[0] == 1 < x[1] and x[-1] == 32 for x in shapes) == 1 + copies
    assert_keeps_bits(module, inputs, "cpu")


def test_a_few_channels_stay_first_up_to_the_layer_that_needs_them_last():
    body = """%p = graph.pad %x {axes = [2, 3], pads = [1, 1, 1, 1], mode = "reflect"}
        %b = graph.conv %p, %blur {group = 3}; %m = graph.max_pool %b {kernel_shape = [2, 2]}
        %y = graph.conv %m, %w; return %y"""
    module = module_of(body, "?x?x?x?xf32", x="1x3x4x99xf32", blur="3x1x3x3xf32", w="8x3x2x2xf32")
    images = [shape for shape in stored_shapes(module) if len(shape) == 4 and shape[1] > 1]
    assert images[:4] == [(1, 3, 6, 101), (1, 3, 4, 99), (1, 3, 3, 98), (1, 3, 98, 3)]
    rng = np.random.default_rng(0)
    shapes = {"x": (1, 3, 4, 99), "blur": (3, 1, 3, 3), "w": (8, 3, 2, 2)}
    inputs = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    assert_keeps_bits(module, inputs, "cpu")


def test_heads_that_become_channels_stay_a_batch_of_matrices():
    module, _ = around("""%h = graph.reshape %a {shape = [4, 8, 60]}
        %t = graph.transpose %h {perm = [0, 2, 1]}; %s = graph.matmul %t, %h
        %o = graph.matmul %h, %s; %r = graph.reshape %o {shape = [1, 32, 6, 10]}
        %b = graph.add %r, %a""")
    assert (4, 8, 60) in stored_shapes(module)


@pytest.mark.parametrize("over", ['kind = "max"', 'kind = "min", axes = [1, 2, 3]'])
def test_an_extreme_of_whole_images_reads_them_as_they_lie(over):
    module, inputs = around(f"%m = graph.reduce %a {{{over}}}; %b = graph.div %a, %m")
    ops = tensmith.run_passes(module, TO_KERNELS).entry.ops
    kernels = [Kernel.of(op) for op in ops if op.name == "kernel.compute"]
    (kernel,) = (x for x in kernels if any(op.name == "kernel.reduce" for op in x.sums))
    assert kernel.stride(kernel.reads(kernel.sums[0].operands[0])[0], kernel.summed[-1]) == 1
    assert_keeps_bits(module, inputs, "cpu")
