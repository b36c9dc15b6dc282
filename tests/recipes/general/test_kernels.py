"""Kernels that are written by hand, through every way of running one."""

import random

import numpy as np
import pytest
from click.testing import CliRunner

import tensmith
from tensmith.cli import main
from tensmith.options import Options
from tensmith.pipeline import PIPELINE
from tensmith_dialect.interpreter import Interpreter
from tests.support.bits import assert_same_bits
from tests.support.guard_pages import run_guarded
from tests.support.kernels import CASES
from tests.support.schedules import rescheduled, spread

each_case = pytest.mark.parametrize("case", CASES, ids=str)
NAMES = [step.transform.name for step in PIPELINE]


def after(name, module, **options):
    return tensmith.run_passes(module, ",".join(NAMES[: NAMES.index(name) + 1]), **options)


def short_runs(case):
    return (run for run in case.runs() if max(run[0].values()) < 1000)


def assert_computes(program, case):
    for sizes, inputs, expected in case.runs():
        for at_end in (False, True):
            assert_same_bits(run_guarded(program, inputs, expected, at_end), expected, f"{sizes}")


@each_case
def test_on_the_cpu(case):
    program = tensmith.compile(case.module)
    assert any(case.family in launch["kernel"] for launch in program.plan["launches"])
    assert_computes(program, case)


@each_case
def test_in_ptx(case):
    program = tensmith.compile(case.module, device="cuda-sim")
    for sizes, inputs, expected in short_runs(case):
        assert_same_bits(program.run(inputs), expected, f"{sizes}")


@each_case
def test_in_the_interpreter(case):
    """It sums in f64."""
    for _, inputs, expected in short_runs(case):
        for got, wanted in zip(Interpreter(case.module)(**inputs), expected, strict=True):
            np.testing.assert_allclose(got, wanted, 1e-5, 1e-5 * np.abs(wanted).max(initial=0))


@pytest.mark.sampled(2)
@each_case
def test_any_schedule_gives_the_same_bits_from_the_printed_text(case):
    scheduled = after("schedule", case.module)
    module = rescheduled(scheduled, Options().target, random.Random(case.name))
    lowered = tensmith.run_passes(tensmith.parse(str(module)), "lower")
    assert_computes(tensmith.compile(spread(lowered), threads=3), case)


@pytest.mark.sampled(2)
@each_case
def test_with_fixed_sizes(case):
    *_, (sizes, inputs, expected) = short_runs(case)
    program = tensmith.compile(case.module, dims=sizes)
    assert_same_bits(run_guarded(program, inputs, expected, at_end=True), expected)


@pytest.mark.parametrize("name", ["running_sums_in_place", "backward_sweep"])
def test_check_takes_a_kernel_with_loops(name):
    text = str(next(case.module for case in CASES if case.name == name))
    result = CliRunner().invoke(main, ["check", "-"], text, catch_exceptions=False)
    assert result.exit_code == 0 and "gives the same bits" in result.output
