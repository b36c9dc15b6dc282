"""Checkpointed loops run on every back end."""

import numpy as np
import pytest

import tensmith
from tests.backends.c.compilers import compiled
from tests.support.gradients import assert_close, differences
from tests.support.shim import compiler_for, needs_compiler


def loss(x, steps):
    def step(i, u):
        return np.sin(u) + np.roll(u, 1) * x[i % 5] / 2

    return (tensmith.fori_loop(0, steps, step, x) ** 2).sum()


def assert_runs(compile):
    x = np.random.default_rng(0).normal(size=5).astype("f")
    program = compile(tensmith.trace(tensmith.grad(loss), x, tensmith.tensor_type([], "i64")))
    for steps in 0, 1, 11:
        expected = differences(lambda x, steps=steps: loss(x, steps), x.astype("d"))
        assert_close(program.run({"x": x, "steps": np.array(steps)}), expected, 1e-5)


def test_c():
    assert_runs(compiled)


@needs_compiler
@pytest.mark.sampled(1, 2)
@pytest.mark.parametrize("target", ["gfx942", "apple7"])
def test_hip_and_metal(target):
    assert_runs(compiler_for(target))


@pytest.mark.sampled(1, 1000)
def test_wgsl(webgpu):
    assert_runs(lambda module: tensmith.compile(module, device="webgpu"))
