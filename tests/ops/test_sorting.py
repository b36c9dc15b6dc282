"""Sorts and top-k: the stated order, and every length at which the algorithm changes."""

from functools import cache

import numpy as np
import pytest
from numpy import inf, nan

import tensmith
from tests.support.bits import assert_same_bits
from tests.support.guard_pages import run_guarded
from tests.support.programs import module_of

ODD = np.float32([0.0, nan, -inf, -0.0, -nan, inf, 1, 0.0])


@cache
def top_k(element):
    """The K largest of each row, which is a descending sort where K = N."""
    body = '%v, %i = graph.top_k %x {k = "K"}; return %v, %i'
    results = f"[M]x[K]x{element}, [M]x[K]xi64"
    return module_of(body, results, x=f"[M]x[N]x{element}", k="[K]x0xf32")


@cache
def compiled(element, **options):
    return tensmith.compile(top_k(element), **options)


def arguments(x, k):
    return {"x": x, "k": np.zeros((k, 0), np.float32)}


def orders(rows, length, dtype):
    """Random, with few distinct values, and the orders that cost a top-k most and least."""
    random, ramp = np.random.default_rng(length), np.arange(rows * length).reshape(rows, length)
    few = random.choice(ODD, (rows, length))
    return [x.astype(dtype) for x in (random.standard_normal((rows, length)), few, ramp, -ramp)]


@pytest.mark.parametrize("engine", ["interpreter", "cpu", "cuda-sim"])
def test_nan_is_greatest_and_zeros_tie(engine):
    body = (
        "%a, %i = graph.sort %x; %b, %j = graph.sort %x {descending = true};"
        "%c, %k = graph.top_k %x {k = 3, largest = false}; return %a, %i, %j, %k"
    )
    module = module_of(body, "8xf32, 8xi64, 8xi64, 3xi64", x="8xf32")
    values, up, down, least = (
        tensmith.interpret(module, {"x": ODD})
        if engine == "interpreter"
        else tensmith.compile(module, device=engine)(ODD)
    )
    assert up.tolist() == [2, 0, 3, 7, 6, 5, 1, 4]
    assert down.tolist() == [1, 4, 5, 6, 0, 3, 7, 2]
    assert least.tolist() == [2, 0, 3]
    assert values.tobytes() == ODD[up].tobytes()


@pytest.mark.parametrize(("element", "threads"), [("f32", 3), ("f64", 1)])
def test_lengths_around_chunks_and_runs(element, threads):
    program = compiled(element, threads=threads)
    for rows, length in (2, 0), (0, 3), (700, 7), (3, 32), (3, 33), (2, 257), (1, 66000):
        for x in orders(rows, length, f"float{element[1:]}"):
            for k in {0, min(1, length), length // 20, length}:
                expected = tensmith.interpret(top_k(element), arguments(x, k))
                actual = run_guarded(program, arguments(x, k), expected, at_end=k % 2)
                assert_same_bits(actual, expected, (rows, length, k))


@pytest.mark.parametrize("schedule", ["lanes = 2, registers = 8", "lanes = 32, registers = 2"])
def test_a_schedule_changes_no_bit(schedule):
    module = module_of("%v, %i = graph.sort %x; return %i", "2x300xi64", x="2x300xf32")
    text = str(tensmith.run_passes(module, "decompose,fuse"))
    scheduled = text.replace("extents =", f"schedule = {{{schedule}}}, extents =")
    x = orders(2, 300, np.float32)[1]
    assert scheduled != text
    assert_same_bits(tensmith.compile(tensmith.parse(scheduled))(x), np.argsort(x, stable=True))


def test_a_gpu_merges_runs():
    program = compiled("f32", device="cuda-sim")
    x = orders(1, 4200, np.float32)[1]
    for k in 3, 2100, 4200:
        expected = tensmith.interpret(top_k("f32"), arguments(x, k))
        assert_same_bits(program.run(arguments(x, k)), expected)


@pytest.mark.parametrize(
    ("shape", "k", "count"),
    [("1x50000", 50, 1), ("1x50000", 50000, 2), ("64x50000", 50000, 1), ("1x[N]", 50, 2)],
)
def test_only_few_long_rows_are_merged(shape, k, count):
    body, rows = f"%v, %i = graph.top_k %x {{k = {k}}}; return %i", shape.partition("x")[0]
    steps = tensmith.run_passes(module_of(body, f"{rows}x{k}xi64", x=f"{shape}xf32"), "decompose")
    assert str(steps).count("routine.") == count


def test_a_merge_of_unsorted_runs_stays_inside_its_tensors():
    body = (
        "%v, %i = routine.merge_runs %x, %y {length = 9000, sorted = 8, run = 9000, keep = 9000};"
        "return %v, %i"
    )
    program = tensmith.compile(module_of(body, "9000xf32, 9000xi64", x="9000xf32", y="9000xi64"))
    x, y = orders(1, 9000, np.float32)[0][0], np.arange(9000)
    values, indices = run_guarded(program, {"x": x, "y": y}, (x, y), at_end=True)
    assert_same_bits(values, x[indices])


@pytest.mark.parametrize(
    ("op", "type", "cause"),
    [
        ("top_k %x {k = 5}", "4xf32", "k cannot exceed the length"),
        ("top_k %x {k = -1}", "4xf32", "k cannot be negative"),
        ("sort %x {axis = 1}", "4xf32", "axis 1 is out of range"),
        ("sort %x", "f32", "axis -1 is out of range"),
        ("sort %x", "4xcomplex<f32>", "not complex<f32>"),
        ("sort %x", "4294967296xi8", r"shorter than 2\^32"),
    ],
)
def test_refusals(op, type, cause):
    with pytest.raises(tensmith.CompileError, match=cause):
        module_of(f"%v, %i = graph.{op}; return %v", type, x=type)


def test_a_k_that_is_too_large_fails_the_call():
    with pytest.raises(tensmith.InputError, match="k cannot exceed the length"):
        compiled("f32", threads=3).run(arguments(np.zeros((1, 4), np.float32), 5))
