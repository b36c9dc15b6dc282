"""The search and its bounds, on made-up clocks: nothing here depends on how fast the machine is."""

import gc
import itertools
import math
import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensmith
from tensmith.analysis.kernel import Kernel
from tensmith.backends.cpu.backend import BACKEND
from tensmith.backends.registry import target_for
from tensmith.options import Options
from tensmith.targets import TARGETS
from tensmith.tune.search import TOO_LARGE, TOO_SLOW, Search, Space
from tensmith.tune.spaces import space_of
from tensmith.tune.tuner import Tuner
from tensmith_runtime import allocation_census
from tests.tune.samples import NEGATION, PEAKS

DENSE = tensmith.parse("""
func.func @main(%x: tensor<[T]x40xf32>, %w: tensor<40x72xf32>) -> tensor<[T]xi64> {
  %h = graph.matmul %x, %w
  %y = graph.reduce %h {kind = "argmax", axes = [1], keepdims = false}
  return %y
}""")


def every_schedule(space):
    for values in itertools.product(*space.choices.values()):
        yield {**space.default, **dict(zip(space.choices, values, strict=True))}


def run(space, seconds):
    search = Search(space, seconds(space.default))
    while (candidate := search.propose()) is not None:
        search.report(candidate, seconds(candidate))
    return search


@given(st.integers(0, 2**32))
@settings(max_examples=30)
def test_it_finds_what_exhaustive_search_finds_and_accounts_for_every_schedule(seed):
    rng = random.Random(seed)
    costs = {(name, value): rng.random() for name in "abc" for value in range(4)}
    space = Space(
        dict.fromkeys("abc", 1),
        dict.fromkeys("abc", range(4)),
        is_legal=lambda s: s["a"] + s["c"] != 5,
        fits=lambda partial: partial.get("a", 0) * partial.get("b", 0) < 9,
        floor=lambda partial: sum(costs[item] for item in partial.items()),
    )
    times = {str(s): space.floor(s) + rng.random() for s in every_schedule(space)}
    search = run(space, lambda s: times[str(s)])
    allowed = (s for s in every_schedule(space) if space.is_legal(s) and space.fits(s))
    assert search.best == min(allowed, key=lambda s: times[str(s)])
    assert search.measured + search.pruned.total() in (63, 64)  # the default may be pruned too


def product_space():
    fused = tensmith.run_passes(DENSE, "bind,decompose,fuse", dims={"T": 200})
    kernel = Kernel.of(next(op for op in fused.entry.body.ops if op.name == "kernel.compute"))
    return space_of(kernel, TARGETS["x86-64-v3"], {}, PEAKS)


def test_a_products_bound_holds_for_all_below_it_and_prunes():
    space = product_space()
    for schedule in random.Random(0).sample(list(every_schedule(space)), 200):
        prefixes = ({n: schedule[n] for n in list(space.choices)[:at]} for at in range(7))
        floors = list(map(space.floor, prefixes))
        assert floors == sorted(floors)
        assert floors[0] >= 0.9 * PEAKS.arithmetic_seconds(2 * 200 * 40 * 72)

    def seconds(schedule):
        return space.floor(schedule) * (1.05 + 0.1 * random.Random(str(schedule)).random())

    search = run(space, seconds)
    assert search.best == min(filter(space.fits, every_schedule(space)), key=seconds)
    assert search.pruned[TOO_LARGE] and search.pruned[TOO_SLOW] > search.measured


@pytest.mark.parametrize(
    ("op", "setting", "values"),
    [("neg", "layout", {"packets", "rows", "apart", "tiles"}), ("softmax", "team", {0, 32, 64})],
)
def test_a_setting_that_is_no_multiple_of_its_default_is_searched_too(op, setting, values):
    module = tensmith.parse(f"""
        func.func @main(%x: tensor<8x[T]xf32>) -> tensor<8x[T]xf32> {{
          %y = graph.{op} %x
          return %y
        }}""")
    fused = tensmith.run_passes(module, "bind,decompose,fuse", target="sm_80")
    space = space_of(Kernel.of(fused.entry.body.ops[-2]), TARGETS["sm_80"], {"T": 64}, None)
    assert values <= {schedule[setting] for schedule in every_schedule(space)}
    assert run(space, lambda schedule: 1).measured >= len(values)


def tuner(module, seconds, device="cpu"):
    """`seconds` gives a launch's time from its schedule."""
    x = np.random.default_rng(0).standard_normal((50, 40), "f")
    weights = {"w": np.random.default_rng(1).standard_normal((40, 72), "f")}
    options = Options(machine=target_for(device, None), constants=weights)

    def clock(program, inputs):
        return [seconds(launch["schedule"]) for launch in program.plan["launches"]]

    return Tuner(module, options, lambda _: {"x": x}, device=device, clock=clock, patience=0)


def live_bytes():
    gc.collect()
    return {kind: usage.live for kind, usage in allocation_census().items()}


def test_the_tuner_ends_at_the_best_of_a_kernels_whole_space():
    def seconds(schedule):
        return 1 + abs(math.log(schedule["task_elements"] / 2048)) + 0.1 * schedule["lanes"]

    before = live_bytes()
    tuning = tuner(NEGATION, seconds)
    assert len(list(tuning.rounds())) > 15
    ((key, subject),) = tuning.subjects.items()
    legal = filter(subject.search.space.is_legal, every_schedule(subject.search.space))
    assert tuning.best == {key: min(legal, key=seconds)}
    assert tuning.confirmed()[key] < 0.5 and not tuning.faults
    assert live_bytes() != before
    del tuning
    assert live_bytes() == before


@pytest.mark.parametrize("device", ["cpu", "cuda-sim"])
def test_candidates_keep_the_bits_and_one_that_gains_nothing_is_not_kept(device):
    tuning = tuner(DENSE, lambda schedule: 1.0, device)
    list(itertools.islice(tuning.rounds(), 3))
    assert all(subject.search.measured for subject in tuning.subjects.values())
    assert not (tuning.faults or tuning.best or tuning.confirmed())


def test_a_candidate_that_changes_a_bit_is_dropped_though_the_result_hides_it(monkeypatch):
    recipe = BACKEND.recipes["contraction"]

    def lower(frame, schedule):
        (product,) = frame.kernel.sums
        meant, default = product.attributes, recipe.default_schedule(frame.kernel, Options().target)
        product.attributes = meant if schedule == default else {**meant, "block": 8}
        try:
            return recipe.lower(frame, schedule)
        finally:
            product.attributes = meant

    monkeypatch.setitem(BACKEND.recipes, "contraction", replace(recipe, lower=lower))
    clock = itertools.count(1)
    tuning = tuner(DENSE, lambda schedule: 1 / next(clock))
    next(tuning.rounds())
    assert len(tuning.faults) == 1 and "a contraction with" in tuning.faults[0]
    assert not any("tile_rows" in schedule for schedule in tuning.best.values())
