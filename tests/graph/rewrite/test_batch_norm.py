import numpy as np
import pytest

import tensmith
from tests.support.programs import module_of

SHAPES = {
    "x": (2, 4, 9),
    "w": (6, 2, 3),
    **dict.fromkeys(("b", "scale", "bias", "mean", "var"), (6,)),
}
FOLDED = "batch norm was folded into constant filters"


def remarks(profile="approximate", own_bias="", then="relu %n", varying=()):
    """Those of the algebra, once the program has given the right result."""
    body = f"""%c = graph.conv %x, %w{own_bias} {{group = 2}}
        %n = graph.batch_norm %c, %scale, %bias, %mean, %var {{epsilon = 0.25}}
        %y = graph.{then}; return %y"""
    types = {name: "x".join([*map(str, shape), "f32"]) for name, shape in SHAPES.items()}
    module, rng = module_of(body, "2x6x7xf32", **types), np.random.default_rng(0)
    constants = {name: rng.uniform(0.5, 2, shape).astype("f") for name, shape in SHAPES.items()}
    inputs = {name: constants.pop(name) for name in ("x", *varying)}
    program = tensmith.compile(module, profile=profile, constants=constants)
    expected = tensmith.interpret(module, inputs, constants=constants)
    np.testing.assert_allclose(program.run(inputs), expected, rtol=1e-5)
    return {
        r["reason"]: r["applied"] for r in program.plan["rewrites"] if r["name"] == "fp-algebra"
    }


@pytest.mark.parametrize("own_bias", ["", ", %b"])
def test_it_folds_into_constant_filters(own_bias):
    assert remarks(own_bias=own_bias) == {FOLDED: True}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"profile": "default"}, "reassociation is off under the profile 'default'"),
        ({"then": "add %n, %c"}, "the convolution has another user"),
        ({"varying": ["w"]}, "the filters or the batch norm's vectors are not constant"),
        ({"varying": ["mean"]}, "the filters or the batch norm's vectors are not constant"),
    ],
)
def test_otherwise_it_stays(change, reason):
    assert remarks(**change) == {reason: False}
