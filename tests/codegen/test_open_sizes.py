"""Kernels that differ only in their sizes share their code, and give the same bits."""

import numpy as np
import pytest

import tensmith
from tensmith.backends.llvm.code_cache import KERNELS
from tensmith.codegen import generator
from tests.backends.c.compilers import assert_as_the_jit, compiled

SHAPES = (24, 40), (56, 8), (8, 72)
WORK = {
    "transpose": ("transpose %w {perm = [1, 0]}", lambda w: w.T),
    "arithmetic": ("mul %w, %w", lambda w: w * w),
    "pad": ("pad %w {pads = [0, 0, 3, 0]}", lambda w: np.pad(w, ((0, 3), (0, 0)))),
}


@pytest.mark.parametrize("element", ["f32", "i8"])
@pytest.mark.parametrize(("op", "reference"), WORK.values(), ids=WORK)
def test_one_kernel_serves_every_shape(op, reference, element):
    rng, dtype = np.random.default_rng(0), {"f32": "f", "i8": "b"}[element]
    weights = {f"w{n}": rng.integers(-9, 9, shape).astype(dtype) for n, shape in enumerate(SHAPES)}
    expected = [*map(reference, weights.values())]

    def type_of(array):
        return f"tensor<{'x'.join(map(str, array.shape))}x{element}>"

    body = "".join(
        f'%{name} = graph.parameter {{name = "{name}"}} : {type_of(w)}\n'
        f"%t{name} = graph.{op.replace('%w', f'%{name}')}\n"
        f"%m{name} = graph.materialize %t{name}\n"
        f"%y{name} = graph.add %m{name}, %x\n"
        for name, w in weights.items()
    )
    module = tensmith.parse(f"""
    func.func @main(%x: tensor<{element}>) -> ({", ".join(map(type_of, expected))}) {{
      {body} return %yw0, %yw1, %yw2
    }}""")
    KERNELS.clear()
    program = tensmith.compile(module, constants=weights)
    assert all(map(np.array_equal, program(np.zeros((), dtype)), expected))
    assert program.timing.kernels_compiled == len({*program.executable.objects.values()}) + 1


def layers(op, result_of, shapes):
    """A program with a layer for each (input, weight), its weights and its arguments."""
    rng = np.random.default_rng(1)

    def type_of(shape):
        return f"tensor<{'x'.join(str(n) if isinstance(n, int) else f'[{n}]' for n in shape)}xf32>"

    arguments = ", ".join(f"%x{at}: {type_of(x)}" for at, (x, _) in enumerate(shapes))
    body = "".join(
        f'%w{at} = graph.parameter {{name = "w{at}"}} : {type_of(w)}\n'
        f"%p{at} = graph.{op.format(f'%x{at}, %w{at}')}\n"
        f"%y{at} = graph.relu %p{at}\n"
        for at, (_, w) in enumerate(shapes)
    )
    results = ", ".join(f"%y{at}" for at in range(len(shapes)))
    types = ", ".join(type_of(result_of(x, w)) for x, w in shapes)
    module = tensmith.parse(
        f"func.func @main({arguments}) -> ({types}) {{ {body} return {results} }}"
    )
    weights = {f"w{at}": rng.standard_normal(w, "f") for at, (_, w) in enumerate(shapes)}

    def inputs(size):
        given = ([n if isinstance(n, int) else size for n in x] for x, _ in shapes)
        return [rng.standard_normal(shape, "f") for shape in given]

    return module, weights, inputs


def codes_of(program, family):
    return {code for name, code in program.executable.objects.items() if family in name}


def products(*sizes):
    return "matmul {}", lambda x, w: (x[0], w[1]), [((m, k), (k, n)) for m, k, n in sizes]


def convolutions(window, stride, pad, *sizes):
    op = f"conv {{}} {{{{strides = [{stride}, {stride}], pads = {[pad] * 4}}}}}"
    shapes = [(("N", c, side, side), (m, c, window, window)) for side, c, m in sizes]
    return op, lambda x, w: ("N", w[0], *[(x[2] + 2 * pad - window) // stride + 1] * 2), shapes


# The layers, and how many codes their products need.
LAYERS = {
    "deep": (products((35, 256, 128), (21, 768, 192), (70, 512, 256)), 1),
    "partial blocks": (products((35, 144, 128), (21, 592, 192)), 1),
    "any rows": (products(("M", 256, 128), ("size0", 512, 192), ("size1", 768, 128)), 1),
    "one row": (products((1, 256, 128), (1, 512, 192)), 1),
    "one row and many": (products((1, 256, 128), (35, 512, 192)), 2),
    "rows without a divisor": (products((35, 256, 128), (36, 512, 192)), 2),
    "shallow": (products((35, 64, 128), (21, 64, 192), (35, 96, 128)), 2),
    "partial panels": (products((35, 256, 1000), (21, 512, 1064)), 2),
    "windows": (convolutions(3, 1, 1, (6, 48, 128), (9, 80, 192)), 1),
    "unpadded": (convolutions(3, 1, 0, (8, 48, 128), (11, 80, 192)), 1),
    "strided": (convolutions(1, 2, 0, (6, 144, 128), (12, 160, 192)), 1),
}


@pytest.mark.parametrize(("kind", "count"), LAYERS.values(), ids=LAYERS)
def test_products_share_code_that_has_the_bits_and_the_plan_of_their_own(kind, count, monkeypatch):
    module, weights, inputs = layers(*kind)
    shared = tensmith.compile(module, constants=weights)
    monkeypatch.setattr(generator, "with_open_sizes", lambda *_, **__: {})
    apart = tensmith.compile(module, constants=weights)
    assert len(codes_of(shared, "contraction")) == count
    assert len(codes_of(apart, "contraction")) == len(weights)
    assert shared.executable.plan == apart.executable.plan
    for arguments in map(inputs, (0, 1, 7)):
        assert [y.tobytes() for y in shared(*arguments)] == [y.tobytes() for y in apart(*arguments)]


def test_emitted_code_has_launches_of_its_own():
    module, weights, inputs = layers(*products((35, 256, 128), (21, 768, 192)))
    program = compiled(module, constants=weights)
    assert len(codes_of(program, "contraction")) == 1
    assert_as_the_jit(program, [dict(zip(("x0", "x1"), inputs(0), strict=True))])
