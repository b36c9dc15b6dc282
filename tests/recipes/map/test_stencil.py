"""Stencils against calculus, and the interior of whatever reads through a pad."""

import numpy as np
import pytest

import tensmith
from tensmith.pipeline import PIPELINE
from tensmith_dialect import sizes
from tests.support.guard_pages import run_guarded
from tests.support.state import module_of, ramp

BOUNDARIES = {"zero": "constant", "clamp": "edge", "reflect": "reflect", "periodic": "wrap"}
PLANE = "<[H]x[W]xf32>"


def heat(boundary):
    body = f'%l = graph.stencil %u {{kind = "laplacian", boundary = "{boundary}"}}; '
    return module_of(f"%u: {PLANE}", PLANE, body + "%y = graph.fma %l, 0.25, %u; return %y")


def test_differences_approach_the_derivatives():
    plane, field = "<64x128xf64>", "<2x64x128xf64>"
    grid = f'boundary = "periodic", spacing = [{np.pi / 32}, {np.pi / 64}]'
    module = module_of(
        f"%u: {plane}, %v: <2xf64>",
        f"{plane}, {field}, {plane}, {plane}",
        f"""%l = graph.stencil %u {{kind = "laplacian", {grid}}}
        %g = graph.stencil %u {{kind = "gradient", {grid}}}
        %d = graph.stencil %g {{kind = "divergence", {grid}}}
        %a = graph.stencil %u, %v {{kind = "advection", {grid}}}
        return %l, %g, %d, %a""",
    )
    y, x = np.meshgrid(np.arange(64) * np.pi / 32, np.arange(128) * np.pi / 64, indexing="ij")
    u = np.sin(y) * np.cos(2 * x)
    slopes = np.cos(y) * np.cos(2 * x), -2 * np.sin(y) * np.sin(2 * x)
    laplacian, gradient, divergence, advection = tensmith.compile(module)(u, np.array([1.0, -0.5]))
    np.testing.assert_allclose(laplacian, -5 * u, atol=0.005)
    np.testing.assert_allclose(gradient, slopes, atol=0.005)
    np.testing.assert_allclose(divergence, -5 * u, atol=0.02)
    # Upwind differences diffuse, by half a cell times the speed. Downwind ones would sharpen.
    diffusion = (np.pi / 64 + 0.5 * 4 * np.pi / 128) * u
    np.testing.assert_allclose(advection, slopes[0] - 0.5 * slopes[1] + diffusion, atol=0.005)


@pytest.mark.parametrize("boundary", BOUNDARIES)
def test_a_step_is_one_launch_that_stays_inside_its_grid(boundary):
    program = tensmith.compile(heat(boundary), threads=2)
    assert len(program.plan["launches"]) == 1
    for shape in (1, 1), (1, 40), (40, 1), (2, 2), (3, 16), (4, 17), (5, 33), (9, 64), (3, 8209):
        u = ramp(*shape) ** 2 % 101
        p = np.pad(u, 1, BOUNDARIES[boundary])
        expected = (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:]) / 4
        for at_end in False, True:
            (y,) = run_guarded(program, {"u": u}, [expected], at_end)
            np.testing.assert_array_equal(y, expected)


def innermost_loops(module):
    """The loads and stores of each."""
    lowered = tensmith.run_passes(module, ",".join(step.transform.name for step in PIPELINE))
    (kernel,) = (function for function in lowered.functions.values() if function.is_kernel)
    for loop in (op for op in kernel.body.walk() if op.name == "loop.for"):
        if not any(op.regions for op in loop.regions[0].ops):
            yield loop, [op for op in loop.regions[0].ops if "at" in op.attributes]


PADDED = module_of(
    f"%u: {PLANE}", "<[H+3]x[W+5]xf32>", "%y = graph.pad %u, 7.0 {pads = [1, 2, 2, 3]}; return %y"
)


@pytest.mark.parametrize(
    ("module", "count"),
    [*((heat(boundary), 6) for boundary in BOUNDARIES), (PADDED, 2)],
    ids=[*BOUNDARIES, "pad"],
)
def test_the_interior_has_no_guard_and_no_folded_index(module, count):
    loop, accesses = next(innermost_loops(module))
    assert len(accesses) == count
    assert not any(op.name == "loop.holds" for op in loop.regions[0].ops)
    for op in accesses:
        step, start = sizes.linear_in(op["at"], "$lane")
        assert not op["where"] and step == 1 and sizes.linear_in(start, loop["index"])[0] > 1


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ('kind = "laplacian", axes = [2]', "out of range"),
        ('kind = "laplacian", spacing = [1, 2, 3]', "'spacing' must be one positive number, or 2"),
        ('kind = "laplacian", spacing = 0', "positive number"),
        ('kind = "laplacian", weights = [1]', "go only with"),
        ('kind = "advection"', "takes a velocity"),
        ('kind = "divergence"', "a component for each"),
        ('kind = "custom", offsets = [[0, 1]], weights = [1, 2]', "as many 'weights'"),
        ('kind = "custom", offsets = [1], weights = [1]', "needs 2 integers"),
        ('kind = "laplacian", boundary = "clamped"', "did you mean"),
    ],
)
def test_a_wrong_stencil_is_refused(attributes, cause):
    with pytest.raises(tensmith.CompileError, match=cause):
        module_of(
            "%u: <4x4xf32>", "<4x4xf32>", f"%y = graph.stencil %u {{{attributes}}}; return %y"
        )
