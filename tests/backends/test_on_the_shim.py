"""The emitted HIP and Metal, compiled for the host and run there."""

import itertools
import pickle
from dataclasses import replace

import numpy as np
import pytest

import tensmith
import tensmith_runtime
from tensmith.audit.certify import admitted, certify
from tensmith.audit.check import check
from tensmith.audit.subnormals import without_subnormals
from tensmith.capsules.operations import OPERATIONS
from tensmith.options import Options
from tensmith.targets import TARGETS
from tensmith_dialect.types import C64, F32, I32, UI64
from tests.runtime.cuda.programs import (
    DOUBLE,
    EMBED,
    STEPS,
    WEIGHTS,
    assert_embeds,
    embed_inputs,
    stepped,
)
from tests.support.bits import assert_same_bits
from tests.support.devices import (
    WORKLOAD_NAMES,
    assert_row_agrees,
    assert_workload_agrees,
    reduced,
    rows,
)
from tests.support.shim import SHIMS, compiler_for, needs_compiler
from tests.support.trial import Trial

pytestmark = needs_compiler
each_language = pytest.mark.parametrize("target", ["gfx942", "apple7"])

DECIDES = """
func.func @main(%x: tensor<[N]xf32>, %i: tensor<i64>) -> (tensor<[N]xf32>, tensor<f32>) {
  %y = graph.while iter_args(%u = %x) {
    %top = graph.reduce %u {kind = "max", keepdims = false}
    %again = graph.greater %top, 1.0
    graph.condition %again
  } do {
    %half = graph.mul %u, 0.5
    graph.yield %half
  }
  %inside = graph.less %i, 100
  %z = graph.if %inside {
    %a = graph.gather %y, %i
    graph.yield %a
  } else {
    %b = graph.constant dense<-1.0> : tensor<f32>
    graph.yield %b
  }
  return %y, %z
}"""


@pytest.mark.sampled(80, always=True)
@pytest.mark.parametrize(
    ("target", "case"), [(x, case) for x in SHIMS for case in rows(TARGETS[x].lacks)], ids=str
)
def test_the_op_table(target, case):
    assert_row_agrees(case, compiler_for(target))


@pytest.mark.sampled(12, always=True)
@pytest.mark.parametrize("name", WORKLOAD_NAMES)
@pytest.mark.parametrize("target", SHIMS)
def test_workloads(target, name):
    assert_workload_agrees(name, compiler_for(target), reproducible=target != "apple7")


@pytest.mark.sampled(48, always=True)
@pytest.mark.parametrize("operation", OPERATIONS)
@each_language
def test_capsules_keep_their_bounds(target, operation):
    """In the first of these types that the operation takes. The op table has the others."""
    options = Options(machine=target)
    offered = [each for each in admitted(options) if each.operation == operation]
    (subject,) = [each for each in offered if not each.numerics.instruction]
    entries = (certify(subject, [x], options, SHIMS[target]) for x in (F32, I32, C64, UI64))
    entry = next(entry for entry in entries if entry["elements"])
    assert entry["holds"], entry["elements"]


@pytest.mark.sampled(48, always=True)
@pytest.mark.parametrize("number", range(32))
@pytest.mark.parametrize("target", SHIMS)
def test_random_programs(target, number):
    """The oracle has IEEE's bits, so Metal gets no extreme values, and nothing that it refuses."""
    is_metal, first = target == "apple7", 1000 * (4 * number + [*SHIMS].index(target))
    for seed in itertools.count(first):
        trial = Trial.draw(seed, gpu=1, **{"special": 0} if is_metal else {})
        refused = ("f64", "reproducible") if is_metal else ()
        if not any(word in repr(trial) for word in refused):
            break
    replace(trial, target=target).run(SHIMS[target])


@pytest.mark.sampled(2)
@each_language
def test_check_follows_a_program(target):
    module, inputs = reduced("softmax")
    report = check(module, Options(machine=target), SHIMS[target], inputs)
    assert report.failure is None
    assert {node.capsule.split("/")[1] for node in report.nodes} == {TARGETS[target].device}


@each_language
def test_loops_branches_and_a_bad_index(target):
    module, x = tensmith.parse(DECIDES), np.arange(70, dtype=np.float32)
    program = compiler_for(target)(module)
    for i in map(np.int64, (3, -1, 100)):
        assert_same_bits(program(x, i), tensmith.interpret(module, {"x": x, "i": i}))
    with pytest.raises(tensmith.InputError, match=r"\b70\b"):
        program(x, np.int64(70))
    assert program(x, np.int64(69))[1] == 69 / 128


@pytest.mark.sampled(2)
@each_language
def test_a_donated_argument_is_updated(target):
    a = np.arange(9, dtype=np.float32)
    expected = stepped(a, 5)
    assert compiler_for(target)(tensmith.parse(STEPS))(a, np.int64(5)) is a
    assert_same_bits(a, expected)


@each_language
def test_it_is_cached_saved_and_pickled(target, cache, tmp_path):
    module, inputs = tensmith.parse(EMBED), embed_inputs(5)
    first, second = (compiler_for(target)(module, constants=WEIGHTS) for _ in range(2))
    assert (first.timing.disk_cache, second.timing.disk_cache) == ("miss", "hit")
    second.save(path := tmp_path / "embed.tsm")
    for program in tensmith_runtime.load(path, SHIMS[target]), pickle.loads(pickle.dumps(second)):
        assert_embeds(program(*inputs), *inputs)


def test_hip_keeps_subnormal_numbers_and_metal_does_not():
    x = np.array([[2.0**-130, 1]], np.float32)
    hip, metal = (compiler_for(target)(tensmith.parse(DOUBLE)) for target in ("gfx1201", "apple7"))
    assert hip(x).tolist() == [[2.0**-129, 2]] and metal(x).tolist() == [[0, 2]]
    assert (x + x)[0, 0] > 0  # the host's own modes are as they were
    for program, keeps in (hip, True), (metal, False):
        (capsule,) = program.plan["capsules"].values()
        assert capsule["numerics"]["subnormals"] == capsule["numerics"]["portable"] == keeps
    with pytest.raises(tensmith.CompileError, match="'reproducible' forbids"):
        compiler_for("apple7")(tensmith.parse(DOUBLE), profile="reproducible")


def test_metals_remainder_needs_no_subnormal_number_on_the_way():
    module = tensmith.parse("""
    func.func @main(%a: tensor<999xf32>, %b: tensor<999xf32>) -> tensor<999xf32> {
      %y = graph.rem %a, %b
      return %y
    }""")
    a, b = np.random.default_rng(0).uniform(1, 40, (2, 999)).astype(np.float32)
    b *= np.float32(2.0**-126)
    assert_same_bits(compiler_for("apple7")(module)(a, b), without_subnormals(np.fmod(a, b)))


@each_language
def test_a_grid_is_limited_in_threads(target):
    text = """func.func @main(%n: tensor<i64> {graph.size = "N"}) -> tensor<[N]xi8> {
      %y = graph.constant dense<1> : tensor<[N]xi8>
      return %y
    }"""
    with pytest.raises(tensmith.ResourceError, match=r"blocks, and a grid holds \d{7,8}\b"):
        compiler_for(target)(tensmith.parse(text))(np.int64(2**39))
