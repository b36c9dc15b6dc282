"""Random numbers against published vectors, JAX and their distributions."""

import math

import numpy as np
import pytest

import tensmith
from tensmith_dialect.types import ELEMENTS
from tests.support.bits import assert_same_bits
from tests.support.programs import launches, module_of

# (key, counter, result) of threefry2x32 with 20 rounds, from the file tests/kat_vectors of
# D. E. Shaw Research's Random123. The first word of each is the upper half here.
KNOWN_ANSWERS = (
    (0x00000000_00000000, 0x00000000_00000000, 0x6B200159_99BA4EFE),
    (0xFFFFFFFF_FFFFFFFF, 0xFFFFFFFF_FFFFFFFF, 0x1CB996FC_BB002BE7),
    (0x13198A2E_03707344, 0x243F6A88_85A308D3, 0xC4923A9C_483DF7A0),
)
SEED, DRAWS = np.uint64(2**40 + 17), 1 << 20


def sampler(name, to, operands=""):
    body = f'%y = graph.random_{name} %key{operands} {{shape = ["N"], to = {to}}}; return %y'
    return module_of(body, f"[N]x{to}", key="ui64", n="[N]x0xi1")


def drawn(name, to, operands="", count=DRAWS, key=SEED, **options):
    program = tensmith.compile(sampler(name, to, operands), **options)
    return program(key, np.empty((count, 0), bool))


def test_the_published_vectors(device):
    keys, counters, answers = np.array(KNOWN_ANSWERS, np.uint64).T.copy()
    body = "%y = graph.random_fold_in %key, %data; return %y"
    module = module_of(body, "3xui64", key="3xui64", data="3xui64")
    assert_same_bits(tensmith.interpret(module, {"key": keys, "data": counters}), answers)
    assert_same_bits(tensmith.compile(module, device=device)(keys, counters), answers)


def test_bits_uniform_numbers_and_keys_are_jaxs():
    jax = pytest.importorskip("jax")
    ours = {"key": SEED, "n": np.empty((35, 0), bool)}
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        key = jax.random.key(int(SEED))
        for name, elements in ("bits", "ui8 ui16 ui32 ui64"), ("uniform", "f16 bf16 f32 f64"):
            for to in elements.split():
                theirs = getattr(jax.random, name)(key, (5, 7), ELEMENTS[to].dtype)
                assert_same_bits(tensmith.interpret(sampler(name, to), ours), np.ravel(theirs), to)
        keys = [*jax.random.split(key), jax.random.fold_in(key, 9)]
        words = [jax.random.key_data(each).tolist() for each in keys]
    body = "%a, %b = graph.random_split %key; %c = graph.random_fold_in %key, 9; return %a, %b, %c"
    derived = tensmith.compile(module_of(body, "ui64, ui64, ui64", key="ui64"))(SEED)
    assert [list(divmod(int(each), 2**32)) for each in derived] == words


def assert_even(bins, count):
    """Pearson's statistic, within five deviations on either side."""
    expected = bins.size / count
    assert bins.min() >= 0 and bins.max() < count
    statistic = np.sum((np.bincount(bins, minlength=count) - expected) ** 2) / expected
    assert abs(statistic - (count - 1)) < 5 * math.sqrt(2 * (count - 1))


def test_neighbours_in_a_stream_and_neighbouring_keys_are_independent():
    a, b = ((drawn("uniform", "f32", key=SEED + n) * 32).astype(int) for n in (0, 1))
    assert_even(32 * a[::2] + a[1::2], 1024)
    assert_even(32 * a + b, 1024)


@pytest.mark.parametrize("to", ["f32", "f64"])
def test_normal_numbers_have_their_distribution_and_its_tails(to):
    x = drawn("normal", to).astype(float)
    quantiles = np.fromiter((math.erfc(-z / math.sqrt(2)) / 2 for z in x[:200_000]), float)
    assert_even((quantiles * 500).astype(int), 500)
    for power, mean, variance in (1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96):
        assert abs(np.mean(x**power) - mean) < 5 * math.sqrt(variance / DRAWS)
    far = DRAWS * math.erfc(3.5 / math.sqrt(2))
    assert abs(np.sum(np.abs(x) > 3.5) - far) < 5 * math.sqrt(far)
    assert abs(np.mean(x[1:] * x[:-1])) < 5 / math.sqrt(DRAWS)


@pytest.mark.parametrize(("to", "bits"), [("i8", 8), ("i32", 32), ("i64", 64)])
def test_integers_are_not_biased_by_a_span_that_nearly_fills_their_type(to, bits):
    """A remainder would make a third of them twice as likely, and a short product every third."""
    low, third = -(2 ** (bits - 1)), 2 ** (bits - 2)
    x = drawn("integer", to, f", {low}, {third}").astype(np.int64)
    assert_even(x // (third // 16) + 32, 48)
    assert_even(x % 48, 48)


def test_threads_and_lengths_change_no_number():
    long = drawn("normal", "f32", count=100_003, threads=3)
    assert_same_bits(long[:70_001], drawn("normal", "f32", count=70_001, threads=1))


def test_a_monte_carlo_step_is_one_kernel(device):
    body = """%now = graph.random_fold_in %key, %step; %a, %b = graph.random_split %now
        %z = graph.random_normal %a {shape = ["P"]}; %u = graph.random_uniform %b {shape = ["P"]}
        %e = graph.fma %z, 0.025, 0.001; %g = graph.exp %e; %moved = graph.mul %s, %g
        %jumps = graph.less %u, 0.01; %y = graph.select %jumps, %s, %moved; return %y"""
    module = module_of(body, "[P]xf32", key="ui64", step="i64", s="[P]xf32")
    assert launches(tensmith.compile(module, device=device)) == 1


def test_a_broadcast_does_not_draw_its_numbers_again_for_each_use():
    body = "%u = graph.random_uniform %key {shape = [64]}; %y = graph.mul %x, %u; return %y"
    module = module_of(body, "512x64xf32", key="ui64", x="512x64xf32")
    assert launches(tensmith.compile(module)) == 2


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("graph.random_uniform %seed", "a key is ui64, not i64: convert a seed with graph.cast"),
        ("graph.random_normal %key {to = i32}", "it gives floats, not i32"),
        ("graph.random_bits %key {shape = [-1]}", "a size cannot be negative"),
        ("graph.random_integer %key, 0, %x {shape = [3]}", "it takes integers, not f32"),
        ("graph.random_integer %key, 0, %seed", "does not broadcast to"),
        ("graph.random_split %key {count = 1000000}", "at most 65536 results"),
        ("graph.random_fold_in %key, %x", "it takes integers, not f32"),
    ],
)
def test_errors_name_their_cause(statement, message):
    with pytest.raises(tensmith.CompileError, match=message):
        module_of(f"%y = {statement}; return %y", "f32", key="ui64", seed="3xi64", x="f32")
