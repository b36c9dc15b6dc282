"""Fusion, schedules and printing change no bit of any graph. tools/random_programs.py runs more."""

from functools import partial
from random import Random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tensmith.options import Options
from tensmith.passes.discardable import AUDIT, REMARK, SCHEDULE
from tensmith.passes.manager import run_pipeline
from tensmith.pipeline import REWRITTEN
from tensmith.report.plan import remarks_in
from tensmith_dialect.ir import Block
from tensmith_dialect.ops import DEFINITIONS
from tensmith_dialect.ops.flow import REPEAT
from tensmith_dialect.pins import PIN
from tensmith_dialect.types import F32
from tests.support.draft import Draft
from tests.support.graphs import STEPS, random_graph
from tests.support.steps import patterns, table
from tests.support.steps.pointwise import any_function, unary
from tests.support.trial import SHARES, Trial

# Hypothesis's own draws favour the first of every choice, which leaves most graphs trivial.
seeds = st.randoms(use_true_random=True).map(lambda random: random.getrandbits(32))
# A device's name has no state to reset between examples.
ON_DEVICES = settings(
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture]
)


def test_the_generator_has_every_op():
    drawn = {AUDIT, REMARK, SCHEDULE, PIN, REPEAT}  # only the compiler writes these
    rows = {use.op: partial(table.composite, use=use) for use in table.USES[::-1]}
    for step in dict.fromkeys((*STEPS, *rows.values())):
        for seed in range(600 if step is any_function else 24):
            g = Draft(Random(seed), [unary])
            g.values.append(g.argument([2, g.choose(1, 4), 4, 4], F32))
            g.step(step)
            drawn |= {op.name for op in Block((), g.b.ops).walk()}
    assert {name for name in DEFINITIONS if name.startswith("graph.")} - drawn == set()


@pytest.mark.parametrize(
    ("step", "rewrite"),
    [
        (patterns.convolution, "winograd"),
        (patterns.convolution, "fp-algebra"),
        (patterns.attention, "online-softmax"),
        (patterns.masked_reduction, "prefix-scan"),
        (patterns.algebra, "fp-algebra"),
        (patterns.scaled_layer, "fp-algebra"),
        (patterns.quantized_layer, "integer-dots"),
        (patterns.linear_layer, "integer-dots"),
        (patterns.between_quantizations, "qdq"),
    ],
)
def test_a_pattern_is_rewritten_or_just_missed(step, rewrite):
    outcomes = set()
    for seed in range(100):
        module = random_graph(Random(seed), [step]).module
        remarks = remarks_in(run_pipeline(module, REWRITTEN, Options("approximate")))
        outcomes |= {remark["applied"] for remark in remarks if remark["name"] == rewrite}
        if len(outcomes) == 2:
            break
    assert outcomes == {False, True}


@settings(ON_DEVICES, max_examples=20)
@given(seed=seeds)
def test_a_program_has_the_oracles_bits(device, seed):
    Trial.draw(seed, gpu=device != "cpu", target=0).run(device)


@pytest.mark.parametrize("way", [way for way, share in SHARES.items() if share < 0.2])
@settings(max_examples=3)
@given(seed=seeds)
def test_each_rare_way_of_compiling(way, seed):
    Trial.draw(seed, **{way: 1}).run()
