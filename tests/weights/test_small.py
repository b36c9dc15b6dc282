"""NumPy packs the small weights that are only moved, and kernels make all other constants."""

import numpy as np
import pytest

import tensmith
from tensmith.backends.llvm.code_cache import KERNELS

TURNED = "%r = graph.reshape %p {shape = [3, 2, 4]}  %t = graph.transpose %r {perm = [1, 2, 0]}"


def turned(x):
    return x.reshape(3, 2, 4).transpose(1, 2, 0)


# What is done to a 3 x 5 weight before it is turned, and whether that needs a kernel.
WORK = {
    "zeros after": ("pads = [0, 0, 0, 3]", lambda w: np.pad(w, ((0, 0), (0, 3))), False),
    "zeros before": ("pads = [0, 1, 0, 2]", lambda w: np.pad(w, ((0, 0), (1, 2))), True),
    "edge": (
        'pads = [0, 0, 0, 3], mode = "edge"',
        lambda w: np.pad(w, ((0, 0), (0, 3)), "edge"),
        True,
    ),
}


def compiled(text, **weights):
    """The program, and how many kernels its constants took."""
    KERNELS.clear()
    program = tensmith.compile(tensmith.parse(text), constants=weights)
    return program, program.timing.kernels_compiled - len({*program.executable.objects.values()})


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("pad", "reference", "needs_kernel"), WORK.values(), ids=WORK)
def test_a_weight_is_packed_and_copied(pad, reference, needs_kernel, order):
    w = np.arange(1, 16, dtype="f").reshape(3, 5).copy(order)
    expected = turned(reference(w))
    text = f"""func.func @main(%x: tensor<f32>) -> tensor<2x4x3xf32> {{
      %w = graph.parameter {{name = "w"}} : tensor<3x5xf32>
      %p = graph.pad %w {{{pad}}}
      {TURNED}
      %m = graph.materialize %t
      %y = graph.add %m, %x
      return %y
    }}"""
    program, kernels = compiled(text, w=w)
    w[...] = 0
    assert kernels == needs_kernel and np.array_equal(program(np.float32(0)), expected)


def test_small_and_large_and_computed_constants_keep_their_places():
    shapes = {"a": (3, 5), "b": (600, 512), "c": (5, 3), "d": (4, 4)}
    rng = np.random.default_rng(0)
    weights = {name: rng.standard_normal(shape, "f") for name, shape in shapes.items()}
    body = "".join(
        f'%{name} = graph.parameter {{name = "{name}"}} : tensor<{rows}x{columns}xf32>\n'
        f"%t{name} = graph.{'neg' if name == 'd' else 'transpose'} %{name}\n"
        f"%m{name} = graph.materialize %t{name}\n"
        f"%y{name} = graph.add %m{name}, %x\n"
        for name, (rows, columns) in shapes.items()
    )
    types = ", ".join(f"tensor<{columns}x{rows}xf32>" for rows, columns in shapes.values())
    text = f"func.func @main(%x: tensor<f32>) -> ({types}) {{ {body} return %ya, %yb, %yc, %yd }}"
    program, kernels = compiled(text, **weights)
    a, b, c, d = weights.values()
    assert kernels == 2 and all(map(np.array_equal, program(np.float32(0)), (a.T, b.T, c.T, -d)))
    with pytest.raises(tensmith.Error, match="'c'"):
        compiled(text, **weights | {"c": a})


@pytest.mark.parametrize(("shape", "needs_kernel"), [((4, 20000), True), ((20000, 4), False)])
def test_many_short_rows_are_left_to_a_kernel(shape, needs_kernel):
    w = np.random.default_rng(0).integers(-9, 9, shape, "b")
    text = """func.func @main(%x: tensor<i8>) -> tensor<{1}x{0}xi8> {{
      %w = graph.parameter {{name = "w"}} : tensor<{0}x{1}xi8>
      %t = graph.transpose %w
      %m = graph.materialize %t
      %y = graph.add %m, %x
      return %y
    }}"""
    program, kernels = compiled(text.format(*shape), w=w)
    assert kernels == needs_kernel and np.array_equal(program(np.int8(0)), w.T)
