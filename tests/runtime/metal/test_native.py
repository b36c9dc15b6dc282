"""The driver of `device="metal"`, against a stand-in for Metal."""

import gc
import sys
from dataclasses import replace

import numpy as np
import pytest

import tensmith
import tensmith_runtime
from tensmith.options import Options
from tensmith.tune.search import DECLINED
from tensmith.tune.tuner import Tuner
from tensmith_runtime.gpu.driver import DeclinedCode
from tensmith_runtime.metal.failures import classify
from tests.runtime.cuda.programs import (
    DOUBLE,
    EMBED,
    STEPS,
    WEIGHTS,
    assert_embeds,
    compiled,
    embed_inputs,
    stepped,
)
from tests.runtime.metal.fake import Metal
from tests.support.shim import needs_compiler

X = np.arange(6, dtype=np.float32).reshape(2, 3)
OVERFLOW = "Threadgroup memory size (36864) exceeds the maximum threadgroup memory allowed (32768)"
CRASH = (
    "Compilation failed due to an interrupted connection: XPC_ERROR_CONNECTION_INTERRUPTED. "
    "This error occurred after multiple retries."
)


@pytest.fixture
def metal(monkeypatch):
    fake = Metal()
    for name in "Metal", "objc":
        monkeypatch.setitem(sys.modules, name, fake)
    return fake


def double():
    return tensmith_runtime.load(compiled(DOUBLE, "apple7"))


@needs_compiler
def test_a_program_runs_fails_is_timed_saved_and_released(metal, tmp_path):
    program = tensmith.compile(tensmith.parse(EMBED), device="metal", constants=WEIGHTS)
    for count in 5, 0, 70:
        assert_embeds(program(*embed_inputs(count)), *embed_inputs(count))
    ids, scale = embed_inputs(3)
    with pytest.raises(tensmith.InputError, match="99"):
        program(np.int32([0, 99, 1]), scale)
    inputs = {"ids": ids, "scale": scale}
    took_time = [seconds > 0 for seconds in program.time_launches(inputs)]
    assert any(took_time) and took_time == program.count_launches(inputs)
    program.save(tmp_path / "embed.tsm")
    assert_embeds(tensmith_runtime.load(tmp_path / "embed.tsm")(ids, scale), ids, scale)
    buffers = program.driver.buffers
    del program
    gc.collect()
    assert not buffers._buffers


@needs_compiler
def test_a_long_loop_goes_in_batches(metal):
    program, a = tensmith_runtime.load(compiled(STEPS, "apple7")), np.arange(9, dtype=np.float32)
    expected = stepped(a, 18)
    launches = sum(program.count_launches({"a": a.copy(), "n": np.int64(18)}))
    metal.batches = 0
    assert (program(a, np.int64(18)) == expected).all()
    assert launches > 128 and 2 < metal.batches < launches / 8


@needs_compiler
@pytest.mark.parametrize("device", ["metal", "metal-sim"])
@pytest.mark.parametrize("count", [29, 40])
def test_tensors_beyond_the_slots_go_by_address(metal, device, count):
    arguments = ", ".join(f"%x{at}: tensor<[N]xi32>" for at in range(count))
    sums = "\n".join(f"%s{at} = graph.add %s{at - 1}, %x{at}" for at in range(1, count))
    text = f"func.func @main({arguments}) -> tensor<[N]xi32> {{ {sums} return %s{count - 1} }}"
    program = tensmith.compile(tensmith.parse(text.replace("%s0", "%x0")), device=device)
    assert [len(x.buffers) for x in program.executable.launches] == [count + 1]
    inputs = np.random.default_rng(0).integers(0, 1000, (count, 37), np.int32)
    assert (program(*inputs) == inputs.sum(0)).all()


@needs_compiler
def test_an_array_stays_on_the_gpu_but_is_not_exported(metal):
    program = double()
    result = program(program(program._on_device(X)))
    assert (result.numpy() == 4 * X).all()
    with pytest.raises(BufferError, match="cannot be exported"):
        np.from_dlpack(result)
    other = type(result).empty(program.driver, result.view.element, X.shape)
    result.copy_to(other.view.address)
    assert (other.numpy() == 4 * X).all()


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        (OVERFLOW, "threadgroup overflow"),
        (CRASH, "a crash of the compiler service"),
        ("Compiler encountered an internal error", "a crash of the compiler service"),
        ("program_source:3:1: error: unknown type name 'threadgroup_memory'", "unrecognized"),
        ("", "unrecognized"),
    ],
)
def test_failures_are_classified(text, kind):
    assert classify(text) == kind


@needs_compiler
def test_failures_are_explained(metal):
    executable = compiled(DOUBLE, "apple7")
    for code, message in (b"nonsense;", r"(?s)\(unrecognized\).*nonsense"), (b"", "has no kernel"):
        with pytest.raises(tensmith.ResourceError, match=message):
            tensmith_runtime.load(replace(executable, code=code))
    program = double()
    with pytest.raises(tensmith.ResourceError, match="a Metal buffer holds 1048576 bytes"):
        program(np.zeros((512, 512), np.float32))
    metal.has_memory = False
    with pytest.raises(tensmith.ResourceError, match="no memory"):
        program(X)
    metal.has_memory, metal.execution_error = True, "Caused GPU Timeout Error"
    with pytest.raises(tensmith.ResourceError, match="the GPU failed: Caused GPU Timeout"):
        program(X)
    metal.execution_error, metal.most_threads = None, 16
    assert (program(X) == 2 * X).all()
    with pytest.raises(DeclinedCode, match=r"threadgroup overflow.*leave room for 16"):
        double()


@needs_compiler
@pytest.mark.parametrize("text", [OVERFLOW, CRASH, "no such thing"], ids=classify)
def test_the_tuner_passes_over_a_candidate_that_metal_declines(metal, text):
    options, module = Options(machine="apple7"), tensmith.parse(DOUBLE)
    tuner = Tuner(module, options, lambda _: {"x": X}, device="metal", clock=lambda *_: [1.0])
    metal.refusal, (subject,) = lambda source: text, tuner.subjects.values()
    if classify(text) == "unrecognized":
        with pytest.raises(tensmith.ResourceError, match="no such thing"):
            next(tuner.rounds())
    else:
        next(tuner.rounds())
        assert subject.search.pruned[DECLINED] == 1 and tuner.best == {} and not tuner.faults


@pytest.mark.parametrize(
    ("family", "message"), [(0, 'finds no GPU; device="metal-sim"'), (1006, "M1 .* Intel Iris")]
)
def test_the_wrong_gpu_is_named(metal, family, message):
    metal.family = family
    with pytest.raises(tensmith.ResourceError, match=message):
        double()


@pytest.mark.parametrize(
    ("platform", "message"), [("darwin", "pip install pyobjc"), ("linux", "a Mac's")]
)
def test_missing_bindings_are_named(monkeypatch, platform, message):
    executable = compiled(DOUBLE, "apple7")
    monkeypatch.setitem(sys.modules, "Metal", None)
    monkeypatch.setattr(sys, "platform", platform)
    with pytest.raises(tensmith.ResourceError, match=message):
        tensmith_runtime.load(executable)
