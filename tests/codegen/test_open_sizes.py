"""Work on constants of several shapes shares one kernel, and gives the same values."""

import numpy as np
import pytest

import tensmith
from tensmith.backends.llvm.code_cache import KERNELS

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
