import signal
from functools import partial

import numpy as np
import pytest

import tensmith
from tests.fuse.loop_cases import CASES, EARLY, TN, N, repeated
from tests.support.bits import assert_same_bits
from tests.support.guard_pages import run_guarded
from tests.support.oracle import expected_bits
from tests.support.programs import launches, module_of

SIZES = [(0, 0, 0), (0, 3, 2), (5, 0, 0), (1, 1, 1), (3, 2, 0), (19, 6, 5), (70, 23, 3), (2, 3, 4)]
# One case for each mechanism. The others vary these.
PRINCIPAL = {
    *("shared scalar", "rk4 of many", "large matrix", "sum in blocks", "earlier products"),
    *("shuffled", "lookup in a prefix", "ring buffer", "own row of most", "two rows before"),
    *("mirrored row", "frozen with rows", "thawing", "any live, and how long"),
    *("any live, unmasked", "greatest float", "loop in a branch", "rows of an inner loop"),
    *("row's neighbours", "checked index", "all pairs"),
}
ROWS = [pytest.param(x, marks=[] if x in PRINCIPAL else pytest.mark.sampled(16)) for x in CASES]


def module_for(arguments, results, body, words):
    return module_of(body, results, **arguments)


def inputs_for(module, length, rows, steps):
    random, inputs = np.random.default_rng(0), {}
    for port, argument in zip(module.entry.inputs, module.entry.arguments, strict=True):
        shape = argument.tensor.concrete_shape({"N": length, "T": rows})
        drawn = steps if port.name == "n" else random.uniform(-1.5, 1.5, shape)
        inputs[port.name] = np.asarray(drawn).astype(argument.tensor.element.dtype)
    return inputs


def remark_of(program):
    return next(x for x in program.plan["rewrites"] if x["name"] == "fuse-loops")


def assert_agrees(module, program, sizes, run):
    inputs = inputs_for(module, *sizes)
    try:
        expected = expected_bits(module, inputs)
    except tensmith.InputError:
        with pytest.raises(tensmith.InputError):
            program.run(inputs)
    else:
        assert_same_bits(run(program, inputs, expected), expected, f"at {sizes}")


@pytest.mark.parametrize("name", ROWS)
def test_a_loop_keeps_its_bits_wherever_it_runs(name):
    module, words = module_for(*CASES[name]), CASES[name][-1]
    program = tensmith.compile(module)
    reason = remark_of(program)["reason"]
    assert words in reason and (EARLY in reason) == (words == EARLY)
    for sizes in SIZES:
        assert_agrees(module, program, sizes, partial(run_guarded, at_end=sum(sizes) % 2))


@pytest.mark.sampled(16)
@pytest.mark.parametrize("name", CASES)
def test_a_loop_keeps_its_bits_on_a_gpu(name):
    module = module_for(*CASES[name])
    program = tensmith.compile(module, device="cuda-sim")
    for sizes in (5, 0, 0), (35, 4, 3):
        assert_agrees(module, program, sizes, lambda program, inputs, _: program.run(inputs))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("device", ["cpu", "cuda-sim"])
@pytest.mark.parametrize(
    "name", ["independent", "rk4 of many", "stacked", "column before", "frozen"]
)
def test_the_whole_program_is_one_launch(name, device):
    program = tensmith.compile(module_for(*CASES[name]), device=device, dims={"N": 40})
    assert launches(program) == 1 and not program.plan["loops"]


def test_long_rows_stream_on_the_host():
    module, sizes = module_for(*CASES["stacked"]), {"N": 2048, "T": 600}
    assert "it streams long rows" in remark_of(tensmith.compile(module, dims=sizes))["reason"]
    program = tensmith.compile(module)
    assert "unless the call's rows are long" in remark_of(program)["reason"]
    assert_agrees(module, program, (*sizes.values(), 0), partial(run_guarded, at_end=True))


ENDLESS = {
    "while": "%y = graph.while iter_args(%u = %x) { %live = graph.greater %u, 0.0; "
    "%go = graph.reduce_max %live {keepdims = false}; graph.condition %go } do { "
    "%a = graph.sqrt %u; %v = graph.select %live, %a, %u; graph.yield %v }",
    "nested": "%y = graph.for %i to %n iter_args(%a = %x) { %b = graph.for %j to 999 "
    "iter_args(%u = %a) { %v = graph.sqrt %u; graph.yield %v }; graph.yield %b }",
}


@pytest.mark.parametrize("length", [1, 5000])
@pytest.mark.parametrize("name", ENDLESS)
def test_ctrl_c_stops_a_loop_in_a_kernel_on_any_thread(name, length):
    module = module_of(ENDLESS[name] + "; return %y", "[N]xf32", x="[N]xf32", n="i64")
    program, x = tensmith.compile(module, threads=2), np.zeros(length, np.float32)
    assert remark_of(program)["applied"]
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            program(np.append(x[1:], np.float32(1)), 2**40)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert not program(x, 2).any()


def test_a_row_that_is_always_out_of_range_fails_no_loop_without_steps():
    module = module_for(*CASES["two rows before"])
    assert tensmith.compile(module, dims={"T": 1})(np.float32([7])) == 7


def test_a_row_out_of_range_fails_at_its_step():
    program = tensmith.compile(module_for(*CASES["stacked in part"]))
    assert remark_of(program)["applied"]
    with pytest.raises(tensmith.InputError, match=r"step = 3"):
        program(np.ones((3, 2), np.float32), 9)


def test_a_gather_out_of_range_names_its_index():
    case = repeated(N, "%i = graph.add %t, 2; %v = graph.gather %w, %i", w=TN)
    program, rows = tensmith.compile(module_for(*case)), np.ones((3, 2), np.float32)
    assert remark_of(program)["applied"]
    with pytest.raises(tensmith.InputError, match=r"the index step\+2 is out .* T = 3, step = 1"):
        program(rows[0], 9, rows)
