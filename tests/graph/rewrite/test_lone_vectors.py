"""Which products become a matvec."""

import numpy as np
import pytest

import tensmith
from tests.support.programs import module_of

PLAIN = "%y = graph.matmul %a, %b"
FLIPPED = "%t = graph.transpose %{0} {{perm = [1, 0]}}; %y = graph.matmul %{1}, %{2}"
FLIPPED_A, FLIPPED_B = FLIPPED.format(*"atb"), FLIPPED.format(*"bat")


@pytest.mark.parametrize(
    ("body", "a", "b", "options", "is_matvec"),
    [
        (PLAIN, (2, 5, 70), (70, 1), {}, True),
        (FLIPPED_B, (1, 1, 70), (5, 70), {}, True),
        (FLIPPED_B, (70,), (5, 70), {}, True),
        (PLAIN, (5, 70), (70, 1), {"profile": "default"}, False),
        (PLAIN, (5, 7), (7, 1), {}, False),
        (PLAIN, (2049, 4096), (4096, 1), {}, False),
        (PLAIN, (1, 70), (70, 5), {}, False),
        (FLIPPED_A, (70, 5), (70, 1), {}, False),
        (FLIPPED_B, (2, 70), (5, 70), {}, False),
    ],
)
def test_only_a_matrix_along_the_sum_is_taken_by_rows(body, a, b, options, is_matvec):
    random = np.random.default_rng(0)
    inputs = {"a": random.random(a, np.float32), "b": random.random(b, np.float32)}
    types = {name: "x".join([*map(str, x.shape), "f32"]) for name, x in inputs.items()}
    module = module_of(f"{body}; return %y", "?x" * len(a) + "f32", **types)
    program = tensmith.compile(module, **{"profile": "approximate", **options})
    assert any("matvec" in capsule for capsule in program.plan["capsules"]) == is_matvec
    np.testing.assert_allclose(program(**inputs), tensmith.interpret(module, inputs), rtol=1e-5)
