"""Resize gives the sizes and the pixels of ONNX Runtime, or of PyTorch if that wrote the model."""

import io
import pickle
import warnings

import numpy as np
import pytest

import tensmith
import tensmith_runtime
from tests.frontend.onnx.texts import model, normal, onnx, onnx_runtime

F = np.float32
SCALES = [0.1, 0.3, 0.6, 0.7, 0.9, 1.05, 1.1, 1.2, 1.3, 2.1, 2.3, 2.6, 3.3, 1 / 3, 2 / 3]
TRANSFORMS = ["asymmetric", "half_pixel", "half_pixel_symmetric", "tf_half_pixel_for_nn"]


def resizes(node, opset, width="W", scales=SCALES):
    """An output for each scale. `node` reads it as `{}`."""
    nodes = " ".join(f"y{at} = {node.format(f's{at}')}" for at in range(len(scales)))
    outputs = ", ".join(f"y{at}" for at in range(len(scales)))
    weights = {f"s{at}": F([1, 1, 1, scale]) for at, scale in enumerate(scales)}
    graph = f"(float[1, 1, 2, {width}] x) => ({outputs}) {{ {nodes} }}"
    return model(graph, opset, roi=F([0, 0, 0, 0.1, 1, 1, 1, 0.9]), **weights)


def resize(mode, transform, rounding="floor"):
    attributes = f'coordinate_transformation_mode = "{transform}", nearest_mode = "{rounding}"'
    return f'Resize<mode = "{mode}", {attributes}>(x, roi, {{}})'


def assert_same(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4, strict=True)


def test_seven_tenths_of_ten_pixels_are_seven():
    source = resizes(resize("nearest", "asymmetric"), 19, 10, [0.7])
    x = np.arange(20, dtype=F).reshape(1, 1, 2, 10)
    assert tensmith.compile(source)(x)[0, 0, 0].tolist() == [0, 1, 2, 4, 5, 7, 8]


@pytest.mark.parametrize(
    ("node", "opset"),
    [
        *(
            (resize("nearest", transform, rounding), 11 if "tf" in transform else 19)
            for transform in TRANSFORMS
            for rounding in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
        ),
        (resize("linear", "half_pixel"), 19),
        (resize("cubic", "align_corners"), 19),
        ("Resize(x, {})", 10),
        ('Resize<mode = "linear">(x, {})', 10),
    ],
)
def test_inexact_scales_as_onnx_runtime(node, opset):
    for width in (10, 90):
        source, x = resizes(node, opset, width), normal(1, 1, 2, width)
        assert_same(tensmith.interpret(source, {"x": x}), onnx_runtime(source)(x=x))


@pytest.mark.parametrize(
    ("node", "opset", "profile"),
    [
        (resize("nearest", "asymmetric"), 19, "approximate"),
        (resize("nearest", "half_pixel", "round_prefer_floor"), 19, "default"),
        (resize("nearest", "half_pixel_symmetric", "round_prefer_ceil"), 19, "default"),
        (resize("nearest", "tf_half_pixel_for_nn"), 11, "reproducible"),
        (resize("nearest", "tf_crop_and_resize", "round_prefer_ceil"), 19, "default"),
        (resize("linear", "half_pixel"), 19, "default"),
    ],
)
def test_generated_code_for_any_width(node, opset, profile):
    source = resizes(node, opset, scales=[0.7, 1.3] if "crop" in node else [0.7, 1.1, 1.3])
    program, theirs = tensmith.compile(source, profile=profile), onnx_runtime(source)
    for width in range(4, 101):
        assert_same(program(x := normal(1, 1, 2, width)), theirs(x=x))
    assert len(program.variants) == 1  # though in f32, 90 * 1.3 is less than 117


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_an_export_gives_what_pytorch_gave(mode):
    torch = pytest.importorskip("torch")

    class Resizes(torch.nn.Module):
        def forward(self, x):
            ways = [{"scale_factor": (1.5, s)} for s in (0.7, 1.05, 2.3)] + [{"size": (2, 22)}]
            return [torch.nn.functional.interpolate(x, mode=mode, **way) for way in ways]

    file, axes = io.BytesIO(), {"input_names": ["x"], "dynamic_axes": {"x": {3: "W"}}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(Resizes(), (torch.zeros(1, 1, 2, 10),), file, dynamo=False, **axes)
    source = onnx.load_from_string(file.getvalue())
    program = tensmith.compile(source)
    for width in (10, 26, 50, 70, 90):  # in f64, 50 * 2.3 is less than 115
        x = normal(1, 1, 2, width)
        theirs = [y.numpy() for y in Resizes()(torch.from_numpy(x))]
        assert_same(tensmith.interpret(source, {"x": x}), theirs)
        assert_same(program(x), theirs)


def exported(call, rank):
    """PyTorch's function on arrays, and its export with every size open."""
    torch = pytest.importorskip("torch")
    module = type("Resizes", (torch.nn.Module,), {"forward": lambda self, x: call(torch, x)})()
    file, axes = io.BytesIO(), {"input_names": ["x"], "dynamic_axes": {"x": [*range(2, rank)]}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module, (torch.zeros(1, 3, *[9] * (rank - 2)),), file, dynamo=False, **axes
        )
    return lambda x: module(torch.from_numpy(x)).numpy(), file.getvalue()


@pytest.mark.parametrize(
    "shapes", [[(4, 8), (4, 104), (4, 105), (224, 4)], [(4,)], [(4, 4, 16)]], ids=str
)
def test_pytorch_copies_an_axis_that_gains_no_pixel_only_in_a_small_image(shapes):
    theirs, source = exported(
        lambda torch, x: torch.nn.functional.interpolate(x, scale_factor=1.2), 2 + len(shapes[0])
    )
    program = tensmith.compile(source)
    for x in (normal(1, 3, *shape) for shape in shapes):
        assert_same([program(x), tensmith.interpret(source, {"x": x})], [theirs(x)] * 2)


@pytest.mark.parametrize("scale", [0.7, 2.3])
def test_a_saved_program_takes_the_sizes_at_which_the_product_falls_short(scale):
    theirs, source = exported(
        lambda torch, x: torch.nn.functional.interpolate(x, scale_factor=scale), 3
    )
    program = pickle.loads(pickle.dumps(tensmith.compile(source)))
    for x in (normal(1, 3, width) for width in range(2, 2049)):
        assert program(x).shape == theirs(x).shape


def test_a_saved_program_takes_images_with_a_short_product_on_either_axis(tmp_path):
    theirs, source = exported(
        lambda torch, x: torch.nn.functional.interpolate(x, scale_factor=0.7), 4
    )
    tensmith.compile(source).save(path := tmp_path / "resize.tsm")
    for x in normal(1, 3, 360, 640), normal(1, 3, 640, 360):
        assert_same([tensmith_runtime.load(path)(x)], [theirs(x)])


def test_a_chain_of_resizes_gives_pytorchs_sizes():
    def pyramid(torch, x):
        for _ in range(4):
            x = torch.nn.functional.interpolate(x, scale_factor=0.7, mode="linear")
        return x

    theirs, source = exported(pyramid, 3)
    program = tensmith.compile(source)
    for x in (normal(1, 3, width) for width in (90, 129, 186, 360)):
        assert_same([program(x)], [theirs(x)])


def test_the_graph_op_alone_takes_a_scale_as_f32_holds_it():
    text = """func.func @main(%x: tensor<10xf32>) -> tensor<6xf32> {
      %y = graph.resize %x {scales = [0.7]}
      return %y }"""
    module, x = tensmith.parse(text), np.arange(10, dtype=F)
    assert tensmith.interpret(module, {"x": x}).tolist() == [0, 2, 3, 5, 6, 7]
    op = module.entry.body.ops[0]  # as a pickle from before there were conventions holds it
    op.attributes = {name: value for name, value in op.attributes.items() if name != "convention"}
    assert tensmith.compile(pickle.loads(pickle.dumps(module)))(x).tolist() == [0, 2, 3, 5, 6, 7]
