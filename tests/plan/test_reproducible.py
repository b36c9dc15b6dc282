"""What `reproducible` promises, for every row of the op table and for a real network."""

import functools
from dataclasses import replace

import numpy as np
import pytest

import tensmith
import tensmith_runtime
from examples.minilm.embed import ENCODER
from tensmith.driver import compile_module
from tensmith.options import Options
from tensmith.targets import TARGETS, host_cpu
from tests.examples.minilm import random_tokens, random_weights
from tests.ops.cases import CASES
from tests.plan.foreign import ARCHITECTURE, Emulator
from tests.support.bits import as_tuple, assert_same_bits
from tests.support.shim import compiler_for, needs_compiler


class Encoder:
    """MiniLM, in the guise of a row of the table."""

    module = property(lambda self: tensmith.load(ENCODER))
    constants = functools.cached_property(lambda self: random_weights())

    def calls(self):
        return [random_tokens([3])] * 2

    def __repr__(self):
        return "minilm"


MINILM = Encoder()
SUBJECTS = [*CASES, MINILM]


def executable(subject, target=None):
    return compile_module(subject.module, Options("reproducible", target, {}, subject.constants))


@functools.lru_cache(maxsize=1)
def on_host(subject):
    return tensmith_runtime.load(executable(subject), threads=1)


@pytest.fixture(scope="module", params=SUBJECTS, ids=str)
def subject(request):
    """A fixture, so that all the tests of one subject run together and share its compilation."""
    return request.param


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    return Emulator(tmp_path_factory.mktemp("foreign"))


def assert_bits_of_the_host(program, subject):
    for inputs in subject.calls()[-2:]:
        assert_same_bits(program(**inputs), on_host(subject)(**inputs), subject)


def test_threads_change_no_bit(subject):
    code = on_host(subject).executable
    # However little work a launch has, it is shared out.
    code = replace(code, launches=tuple(replace(x, cycles=2**32) for x in code.launches))
    calls = [random_tokens([33, 9])] if subject is MINILM else subject.calls()
    for threads in (2, 3, 7):
        program = tensmith_runtime.load(code, threads=threads)
        for inputs in calls:
            assert_same_bits(program(**inputs), on_host(subject)(**inputs), subject)


def leading(arrays, tensors, sizes):
    """The start of each array, as far as its type reaches at these sizes."""
    # An axis that the data decides stays whole.
    types = (tensor.type.substitute(sizes) for tensor in tensors)
    shapes = ([n if isinstance(n, int) else None for n in type.shape] for type in types)
    return [x[tuple(map(slice, shape))] for x, shape in zip(arrays, shapes, strict=True)]


def test_batch_changes_no_bit(subject):
    """The batch is the subject's first size. The interpreter says which results keep rows apart."""
    program = on_host(subject)
    if subject is MINILM:
        sizes, inputs = {"B": 64, "S": 7}, random_tokens([7, 4] * 32)
    else:
        sizes = {**subject.dims[-1], next(iter(subject.dims[-1])): 64}
        # Indices that are in range for the smallest batch too.
        inputs = subject.inputs(sizes, indexed={**sizes, next(iter(sizes)): 1})
    names, arrays = (
        [input.name for input in program.inputs],
        program.executable.signature.arrange((), inputs),
    )

    def interpreted(arrays):
        given = dict(zip(names, arrays, strict=True))
        return as_tuple(tensmith.interpret(subject.module, given, constants=subject.constants))

    whole, meant = as_tuple(program(*arrays)), subject is MINILM or interpreted(arrays)
    for batch in (1, 5):
        fewer = {**sizes, next(iter(sizes)): batch}
        part = leading(arrays, program.inputs, fewer)
        got, wanted = as_tuple(program(*part)), leading(whole, program.outputs, fewer)
        apart = [True] * len(got)
        if subject is not MINILM:
            pairs = zip(interpreted(part), leading(meant, program.outputs, fewer), strict=True)
            apart = [
                a.shape == b.shape and np.allclose(a, b, 1e-6 * (a.dtype.kind in "fc"), 0, True)
                for a, b in pairs
            ]
        for is_apart, a, b in zip(apart, got, wanted, strict=True):
            if is_apart:
                assert_same_bits(a, b, subject)


@pytest.mark.sampled(2, 4, always=True)
@pytest.mark.parametrize("name", ["x86-64-v2", "x86-64-v3", "neoverse-n1"])
def test_cpu_target_changes_no_bit(subject, name, request):
    target = TARGETS[name]
    if target.architecture == ARCHITECTURE:
        program = request.getfixturevalue("emulator").load(executable(subject, target))
    elif set(target.requires) <= set(host_cpu().requires):
        program = tensmith_runtime.load(executable(subject, target))
    else:
        pytest.skip(f"this CPU cannot run {name}")
    assert_bits_of_the_host(program, subject)


@pytest.mark.sampled(4)
def test_the_widest_vector_file_changes_no_bit(subject):
    """AVX-512's recipes, on whatever instructions this machine has."""
    target = replace(host_cpu(), vectors=TARGETS["x86-64-v4"].vectors)
    assert_bits_of_the_host(tensmith_runtime.load(executable(subject, target)), subject)


@pytest.mark.parametrize(
    "gpu_device",
    [
        pytest.param("cuda-sim", marks=pytest.mark.sampled(2, 4, always=True)),
        pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.sampled(3)]),
    ],
)
def test_ptx_has_the_bits_of_the_cpu(subject, gpu_device, request):
    if gpu_device == "cuda":
        request.getfixturevalue("gpu")
    options = {"profile": "reproducible", "device": gpu_device, "constants": subject.constants}
    inputs = subject.calls()[-1]
    assert_same_bits(
        tensmith.compile(subject.module, **options)(**inputs), on_host(subject)(**inputs), subject
    )


@needs_compiler
@pytest.mark.sampled(50, always=True)
def test_hip_has_the_bits_of_the_cpu(subject):
    options = {"profile": "reproducible", "constants": subject.constants}
    assert_bits_of_the_host(compiler_for("gfx942")(subject.module, **options), subject)
