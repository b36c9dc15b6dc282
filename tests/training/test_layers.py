"""How the layers of a backward pass run."""

import numpy as np
import pytest

import tensmith
from tensmith.analysis.kernel import Kernel
from tests.support.bits import assert_same_bits


def graph(build, *shapes):
    b, random = tensmith.FunctionBuilder(), np.random.default_rng(0)
    arrays = {f"x{at}": random.standard_normal(x, np.float32) for at, x in enumerate(shapes)}
    values = [b.argument(name, tensmith.tensor_type(x.shape, "f")) for name, x in arrays.items()]
    results = build(b.graph, *values)
    return b.finish(*(results if isinstance(results, tuple) else [results])), arrays


def kernels(module, passes):
    ops = tensmith.run_passes(module, passes).entry.ops
    return [op for op in ops if op.name == "kernel.compute"]


@pytest.mark.parametrize(("stride", "taps"), [(1, 3), (2, 3), (2, 1), (3, 5), (2, 4)])
def test_a_transposed_convolution_leaves_out_what_it_crops(stride, taps):
    for before, after, extra, n in np.ndindex(taps + 1, taps + 1, 2, 3):
        how = {"strides": [stride], "pads": [before, after], "output_padding": [extra]}
        if (size := n * stride + taps - before - after + extra) < 0:
            continue
        module, given = graph(
            lambda g, x, w, how=how: g("conv_transpose", x, w, **how), (1, 2, n + 1), (2, 1, taps)
        )
        parts = tensmith.run_passes(module, "expand-layers")
        expected = tensmith.interpret(module, given)
        np.testing.assert_allclose(tensmith.interpret(parts, given), expected, 1e-5, 1e-6)
        computed = sum(op.result.tensor.count for op in parts.entry.ops if op.name == "graph.conv")
        if n == 2 and max(before, after) <= taps // 2 and taps < 2 * stride + 2:
            assert computed <= size + 2 * (stride > 2 or taps == 4)


@pytest.mark.parametrize(
    ("image", "outputs", "how"),
    [
        ((3, 16, 9, 11), 20, {"pads": [1, 1, 1, 1]}),
        ((2, 3, 33, 17), 5, {"strides": [2, 1], "dilations": [1, 2]}),
        pytest.param((3, 8, 11, 11), 272, {}, marks=pytest.mark.sampled(2)),
    ],
)
def test_a_filter_gradient_is_a_product_with_the_windows(image, outputs, how):
    def gradient(g, x, w):
        return g("conv_filter_gradient", x, g("conv", x, w, **how), kernel_shape=[3, 3], **how)

    module, given = graph(gradient, image, (outputs, image[1], 3, 3))
    result, expected = (
        (program := tensmith.compile(module))(**given),
        tensmith.interpret(module, given),
    )
    np.testing.assert_allclose(result, expected, atol=1e-5 * np.abs(expected).max())
    packs = [x["schedule"]["pack_a"] for x in program.plan["launches"] if "pack_a" in x["schedule"]]
    assert packs[-1] == (outputs > 256)


def test_rows_in_runs_are_packed_from_any_first_row():
    """A part of its rows starts inside a vector's worth of channels."""

    def gradient(g, x, dy):
        return g("conv_filter_gradient", x, dy, kernel_shape=[2, 2])

    module, given = graph(gradient, (2, 88, 4, 5), (2, 300, 3, 4))
    program = tensmith.compile(module, threads=3)
    assert [x["schedule"]["pack_a"] for x in program.plan["launches"] if x["products"]] == [True]
    np.testing.assert_allclose(program(**given), tensmith.interpret(module, given), atol=1e-4)


def test_threads_share_a_few_long_columns_and_change_no_bit():
    module, given = graph(lambda g, x: g("reduce", x, kind="sum", axes=[0, 1]), (90, 100, 24))
    first, _ = kernels(module, "split-reductions,fuse")
    assert first.result.tensor.shape == (3, 24)
    whole = tensmith.compile(tensmith.run_passes(module, "fuse"))
    assert_same_bits(tensmith.compile(module)(**given), whole(**given))


@pytest.mark.parametrize(("rows", "stored"), [(8, 1), (1 << 16, 0)])
def test_a_large_rescaled_tensor_is_computed_by_each_reader(rows, stored):
    def sums(g, x, mean):
        centred = g("mul", g("sub", x, mean), 2.0)
        return tuple(g("reduce", centred, kind="sum", axes=[axis]) for axis in (0, 1))

    module, _ = graph(sums, (rows, 16), (16,))
    assert [Kernel.of(op).family for op in kernels(module, "fuse")].count("map") == stored


@pytest.mark.parametrize(("axis", "reduction"), [(1, "add"), (0, "none")])
def test_one_update_for_each_row_of_a_constant_is_a_map(axis, reduction):
    b, shape = tensmith.FunctionBuilder(), (3, 1) if axis else (1, 5)
    index, updates = (b.argument(n, tensmith.tensor_type(shape, t)) for n, t in ("il", "uf"))
    filled = b.graph("broadcast", b.scalar(2, updates.tensor.element), shape=[3, 5])
    module = b.finish(
        b.graph("scatter_elements", filled, index, updates, axis=axis, reduction=reduction)
    )
    program, u = tensmith.compile(module), np.arange(max(shape), dtype="f").reshape(shape)
    given = {"i": np.resize([2, -1, 0], shape), "u": u}
    assert_same_bits(program(**given), tensmith.interpret(module, given))
    assert not any("scatter" in launch["kernel"] for launch in program.plan["launches"])
    with pytest.raises(tensmith.InputError, match="index 5 is out of range"):
        program(np.full(shape, 5), u)


@pytest.mark.parametrize(
    ("element", "target", "instruction"),
    [("f16", "sm_80", "mma.m16n8k16.f16"), ("f32", "znver4", "vdpbf16ps")],
)
def test_a_filter_gradient_takes_the_matrix_instruction(element, target, instruction):
    b = tensmith.FunctionBuilder()
    x, dy = (
        b.argument(name, tensmith.tensor_type(shape, element))
        for name, shape in (("x", ("N", 4, 5, 5)), ("dy", ("N", 16, 3, 3)))
    )
    module = b.finish(b.graph("conv_filter_gradient", x, dy, kernel_shape=[3, 3]))
    passes = "number-nodes,select-capsules,group-kernels,widen,round-operands,decompose,fuse"
    how = {"target": target, "settings": {"bf16-dots": True}}
    fused = tensmith.run_passes(module, f"{passes},use-tensor-cores", **how)
    assert f'instruction = "{instruction}"' in str(fused)
