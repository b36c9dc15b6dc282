"""Donated arguments and updates at run-time offsets."""

import numpy as np
import pytest

import tensmith
from tensmith.pipeline import PIPELINE
from tensmith_dialect import sizes
from tensmith_dialect.text.size_syntax import parse_size
from tests.support.state import assert_like_interpreter, module_of, ramp

LAYERS = tensmith.parse("""
func.func @layer(%k: tensor<3x1x64xf32>, %position: tensor<i64> {graph.size = "P"},
                 %cache: tensor<3x[C]x64xf32>) -> (tensor<3x1x[P+1]xf32>, tensor<3x[C]x64xf32>) {
  %turned = graph.rope %k, %position {base = 100000.0, pairs = "half"}
  %updated = graph.dynamic_update %cache, %turned, %position {axis = 1}
  %live = graph.slice %updated {axes = [1], starts = [0], ends = ["P+1"]}
  %kt = graph.transpose %live {perm = [0, 2, 1]}
  %scores = graph.matmul %k, %kt
  return %scores, %updated
}
func.func @main(%k: tensor<3x1x64xf32>, %position: tensor<i64> {graph.size = "P"},
                %a: tensor<3x[C]x64xf32> {graph.donate = 1},
                %b: tensor<3x[C]x64xf32> {graph.donate = 2})
    -> (tensor<3x1x[P+1]xf32>, tensor<3x[C]x64xf32>, tensor<3x[C]x64xf32>) {
  %s, %a1 = func.call @layer(%k, %position, %a)
  %negated = graph.neg %k
  %t, %b1 = func.call @layer(%negated, %position, %b)
  %scores = graph.add %s, %t
  return %scores, %a1, %b1
}""")


def test_decoding_fills_the_callers_caches(device):
    program, rng = tensmith.compile(LAYERS, device=device), np.random.default_rng(0)
    ours, theirs = np.ones((2, 2, 3, 5, 64), np.float32)
    a, b = ours
    for position in range(5):
        k = rng.standard_normal((3, 1, 64), np.float32)
        scores, a1, b1 = program(k, position, a, b)
        named = {"k": k, "position": position, "a": theirs[0], "b": theirs[1]}
        expected, *caches = tensmith.interpret(LAYERS, named)
        assert a1 is a and b1 is b and caches[0] is named["a"]
        np.testing.assert_allclose(ours, theirs, atol=1e-6)
        np.testing.assert_allclose(scores, expected, atol=1e-4)
    for position in 5, -1:
        with pytest.raises(tensmith.InputError, match=r"position|P = 5"):
            program(k, position, a, b)
    np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_a_step_touches_one_row_of_each_cache_and_shares_its_tables():
    launches = tensmith.compile(LAYERS).plan["launches"]
    updates = [launch for launch in launches if launch["in_place"]]
    moved = [sizes.evaluate(parse_size(str(x["bytes"])), {"C": 10**6, "P": 0}) for x in launches]
    assert len(updates) == 2 and max(moved) < 5000
    assert sum(launch["result"] == "tensor<1x64xf32>" for launch in launches) == 2


def test_rope_is_accurate_far_along(device):
    module = module_of(
        "%x: <4x64xf32>, %p: <i64>", "<4x64xf32>", "%y = graph.rope %x, %p; return %y"
    )
    x, start = np.ones((4, 64), np.float32), 10**9
    turn = np.exp(1j * np.outer(start + np.arange(4), 10000.0 ** (-np.arange(32) / 32))) * (1 + 1j)
    y = tensmith.compile(module, device=device)(x, start)
    np.testing.assert_allclose(y, np.hstack([turn.real, turn.imag]), atol=6e-7)


STATE = (
    "%a: <[N]xf32> {graph.donate = 0}, %b: <[N]xf32> {graph.donate = 1}, %u: <2xf32>, %at: <i64>"
)
UPDATE = "%new = graph.dynamic_update %a, %u, %at; "
# The body, and how many whole tensors it has to copy.
BODIES = {
    "untouched": ("return %a, %b", 0),
    "swapped": ("return %b, %a", 1),
    "twice": (UPDATE + "%r = graph.dynamic_update %new, %u, 1; return %r, %b", 0),
    "pointwise": ("%r = graph.add %a, %b; %s = graph.mul %b, 2.0; return %r, %s", 0),
    "read later": (UPDATE + "%s = graph.add %a, %b; return %new, %s", 0),
    "read with the new": (UPDATE + "%s = graph.sub %new, %a; return %new, %s", 2),
    "old returned": (UPDATE + "return %new, %a", 0),
    "crossed": (UPDATE + "%s = graph.dynamic_update %b, %u, 0; return %s, %new", 3),
    "returned twice": (UPDATE + "return %new, %new", 0),
    "shifted": (
        "%p = graph.dynamic_slice %a, 0 {size = 2}; "
        "%r = graph.dynamic_update %a, %p, %at; return %r, %b",
        0,
    ),
    "reversed": (
        "%r = graph.slice %a {starts = [-1], ends = [-4611686018427387904], steps = [-1]}; "
        "return %r, %b",
        1,
    ),
    "summed": ("%r = graph.cumsum %a; return %r, %b", 1),
}


@pytest.mark.parametrize("name", BODIES)
def test_a_donated_result_is_right_whatever_makes_it(name, device):
    body, copies = BODIES[name]
    module = module_of(STATE, "<[N]xf32>, <[N]xf32>", body)
    program = tensmith.compile(module, device=device)
    for n, at in (3, 1), (70, -9):
        assert_like_interpreter(module, program, ramp(n), -ramp(n), 100 * ramp(2), at)
    lowered = tensmith.run_passes(module, "inline,bind,decompose,fuse")
    placed = tensmith.run_passes(lowered, "write-in-place")
    assert len(placed.entry.body.ops) - len(lowered.entry.body.ops) == copies


UPDATED = module_of(
    "%a: <[N]xf32> {graph.donate = 0}, %u: <[M]xf32>, %at: <i64>",
    "<[N]xf32>",
    UPDATE + "return %new",
)


def interpreted(a, u, at):
    return tensmith.interpret(UPDATED, {"a": a, "u": u, "at": at})


def test_an_offset_out_of_range_changes_nothing(device):
    program, a = tensmith.compile(UPDATED, device=device), ramp(8)
    for at in 6, 8, -1, -2, -9, 2**63 - 1, -(2**63):
        for call in program, interpreted:
            with pytest.raises(tensmith.InputError, match=r"out of range for . elements"):
                call(a, -ramp(3), at)
    with pytest.raises(tensmith.InputError, match="must fit"):
        program(a, ramp(9), 0)
    assert program(a, ramp(0), 8).tolist() == ramp(8).tolist()
    assert program(a, -ramp(3), -3).tolist() == [1, 2, 3, 4, 5, -1, -2, -3]


def test_an_update_of_pairs_goes_to_its_offset():
    module = module_of(
        "%a: <[N]x2xf32> {graph.donate = 0}, %u: <[M]x1xf32>, %v: <2xf32>, %at: <i64>",
        "<[N]x2xf32>",
        "%w = graph.mul %u, %v; %new = graph.dynamic_update %a, %w, %at; return %new",
    )
    assert_like_interpreter(module, tensmith.compile(module), ramp(50, 2), ramp(37, 1), ramp(2), 5)


def test_a_scatter_into_a_donated_table_costs_only_its_updates():
    module = module_of(
        "%a: <[N]x8xf32> {graph.donate = 0}, %rows: <3xi64>, %u: <3x8xf32>",
        "<[N]x8xf32>",
        '%new = graph.scatter %a, %rows, %u {kind = "add"}; return %new',
    )
    program = tensmith.compile(module)
    assert_like_interpreter(module, program, ramp(5, 8), [4, 0, 4], ramp(3, 8))
    moved = (parse_size(str(launch["bytes"])) for launch in program.plan["launches"])
    assert sizes.evaluate(sizes.total(moved), {"N": 10**6}) < 1000


def test_a_large_update_runs_on_all_threads():
    program = tensmith.compile(UPDATED, threads=3)
    assert program.executable.launches[-1].cycles != 0
    assert_like_interpreter(UPDATED, program, ramp(300_001), -ramp(200_003), 77)


def test_what_cannot_be_donated(device):
    program, a, at = tensmith.compile(UPDATED, device=device), ramp(8), np.array(0)
    read_only, unaligned = ramp(8), np.zeros(33, np.uint8)[1:].view(np.float32)
    read_only.flags.writeable = False
    for call in program, interpreted:
        for bad in read_only, unaligned, ramp(16)[::2], a.astype(">f4"):
            with pytest.raises(tensmith.InputError, match="'a' is donated, so it must be writable"):
                call(bad, ramp(2), at)
        for shared in a, a[7:], a[::-4]:
            with pytest.raises(tensmith.InputError, match="cannot share memory with 'u'"):
                call(a, shared, at)
    assert a.tolist() == ramp(8).tolist()
    assert program(a[:4], a[4:], at).tolist() == [5, 6, 7, 8]
    named = {"a": a, "u": ramp(1), "at": 0}
    assert program.run(named, out=a) is a and program.run(named, out={}) is a
    with pytest.raises(tensmith.InputError, match="must be the donated argument"):
        program.run(named, out=ramp(8))
    with pytest.raises(tensmith.CompileError, match="cannot be a constant"):
        tensmith.compile(UPDATED, constants={"a": a})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("%x: <4xf32> {graph.donate = 1}", "of 1 result"),
        ("%x: <4xf32>, %y: <4xi32> {graph.donate = 0}", "must be tensor<4xf32>"),
        ("%x: <4xf32>, %y: <5xf32> {graph.donate = 0}", "must be tensor<4xf32>"),
        ("%x: <4xf32> {graph.donate = 0}, %y: <4xf32> {graph.donate = 0}", "so is another"),
    ],
)
def test_a_wrong_donation_is_refused(arguments, cause):
    with pytest.raises(tensmith.CompileError, match=cause):
        module_of(arguments, "<4xf32>", "return %x")


def test_a_donor_of_another_size_is_refused_at_the_call():
    module = module_of("%x: <[M]xf32>, %y: <[N]xf32> {graph.donate = 0}", "<[M]xf32>", "return %x")
    program = tensmith.compile(module)
    assert program(ramp(3), -ramp(3)).tolist() == [1, 2, 3]
    with pytest.raises(tensmith.InputError, match="donated to result 0"):
        program(ramp(3), ramp(2))


def test_the_text_after_each_pass_compiles():
    module = current = module_of(STATE, "<[N]xf32>, <[N]xf32>", BODIES["read with the new"][0])
    for step in PIPELINE:
        current = tensmith.parse(str(tensmith.run_passes(current, step.transform.name)))
        if step.transform.name in ("fuse", "write-in-place", "plan-memory"):
            program = tensmith.compile(current)
            assert_like_interpreter(module, program, ramp(9), -ramp(9), 100 * ramp(2), 3)


def test_a_kernel_cannot_read_cells_that_it_overwrites():
    text = """%y = kernel.compute %x {axes = ["$i"], extents = [8], into = 0} do(%in: <8xf32>) {
      %v = kernel.read %in {at = ["7-$i"]}; kernel.write %v {at = ["$i"]}
    } : <8xf32>; return %y"""
    with pytest.raises(tensmith.CompileError, match="only where it writes"):
        tensmith.compile(module_of("%x: <8xf32>", "<8xf32>", text))
