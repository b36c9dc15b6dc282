"""What a kernel with loops and stores may not do, and what is proved of one that behaves."""

import numpy as np
import pytest

import tensmith
from tensmith.analysis.legality import doubts, findings_in
from tensmith_dialect.interpreter import Interpreter
from tests.support.kernels import CASES, ZERO, kernel_module

SWEEP = f"""{ZERO}
graph.repeat {{index = "$t", steps = "T-1"}} iter_args() {{
  %a = kernel.load {{at = ["$t", "$j"]}} : tensor<f32>
  %w = w[$k]
  %b = graph.add %a, 1.0
  kernel.store %b {{at = ["$t+1", "$j"]}}
  graph.yield
}}"""
INPUTS = {"x": "[T]x[N]xf32", "w": "3xf32"}
ADD, LOAD, STORE = "%b = graph.add %a, 1.0", '["$t", "$j"]', '["$t+1", "$j"]'
SPREAD = '%c = kernel.load {at = ["$k", "$j"]} : tensor<f32>; kernel.store %a {at = [0, "$j"]}'


def sweep(body=SWEEP, more=", into = 0", **options):
    return kernel_module(INPUTS, "[T]x[N]xf32", {"j": "N", "k": 3}, body, more, **options)


# fmt: off
REFUSED = [
    (STORE, '["$t+2", "$j"]', r"store of a .* is out of bounds"),
    (LOAD, '["$t-1", "$j"]', r"load of a .* is out of bounds"),
    (LOAD, '["$t", "N-1-$j"]', "result 0 has a race"),
    (STORE, '["$t+1", "min($j, 1)"]', "result 0 has a race"),
    (ADD, "%b = graph.add %a, %w", "result 0 has a race"),
    (ADD, "%b = x[$t, $j]", "take it with kernel.load"),
    (ADD, '%b = kernel.reduce %a {kind = "sum", axes = ["$j"]}', r"each point of \$j stores"),
    (ADD, '%b = kernel.scan %a {kind = "sum", axes = ["$k"]}', "cannot stand in a loop"),
    (ADD, f'{SPREAD}; %b = kernel.reduce %c {{kind = "sum", axes = ["$k"]}}', "before any store"),
    (STORE, f"{STORE}, result = 1", "it has no result 1"),
    (STORE, '["$j"]', r"it stores f32 at \[\$j\]"),
    (ADD, f"{ADD}; [$t, $j] = %b", "must end in one kernel.write for each result that"),
    (ZERO, "graph.yield", "cannot stand here"),
    (ZERO, "graph.condition true", "needs a loop"),
    (ADD, "%b = func.call @sum(%a)", "cannot stand in a kernel"),
]
# fmt: on
SUM = """func.func @sum(%x: tensor<f32>) -> tensor<f32> {
  %row = graph.broadcast %x {shape = [4]}
  %y = graph.reduce_sum %row {keepdims = false}
  return %y
}"""


@pytest.mark.parametrize(("old", "new", "cause"), REFUSED)
def test_a_fault_is_named(old, new, cause):
    with pytest.raises(tensmith.CompileError, match=cause):
        tensmith.compile(sweep(SWEEP.replace(old, new), functions=SUM))


@pytest.mark.parametrize("into", ["[1]", "[0, 0]", "[-2]", "[]", "[5]"])
def test_into_lists_operands_of_the_results_types(into):
    with pytest.raises(tensmith.CompileError, match="'into' must list"):
        sweep(more=f", into = {into}")


def test_without_into_every_cell_is_stored_before_it_is_needed():
    with pytest.raises(tensmith.CompileError, match="is not written in full"):
        tensmith.compile(sweep(more=""))
    whole = SWEEP.replace("T-1", "T").replace("$t+1", "$t")
    with pytest.raises(tensmith.CompileError, match="reads what nothing has stored"):
        tensmith.compile(sweep(whole, more=""))


def test_a_sum_cannot_join_points_that_loop_apart():
    body = """%w = w[$k]
    %y = graph.for %t to 2 iter_args(%u = %w) {
      %s = kernel.reduce %u {kind = "sum", axes = ["$k"]}; graph.yield %s
    }
    [$k] = %y"""
    with pytest.raises(tensmith.CompileError, match=r"each point of \$k runs the loop"):
        kernel_module({"w": "3xf32"}, "3xf32", {"k": 3}, body)


@pytest.mark.parametrize("name", ["running_sums_in_place", "backward_sweep", "forces"])
def test_bounds_and_races_are_proved(name):
    module = tensmith.run_passes(next(x.module for x in CASES if x.name == name), "inline")
    ((_, findings),) = findings_in(module)
    assert not doubts(findings)


def test_what_data_decides_is_declined():
    module = tensmith.run_passes(next(x.module for x in CASES if x.name == "ragged_rows"), "inline")
    ((_, findings),) = findings_in(module)
    assert ["depends on data" in str(doubt) for doubt in doubts(findings)] == [True]


@pytest.mark.parametrize("device", ["cpu", "cuda-sim", None])
def test_an_index_check_fails_only_in_a_branch_that_is_taken(device):
    module = next(x.module for x in CASES if x.name == "guarded_gather")
    program = tensmith.compile(module, device=device) if device else Interpreter(module)
    at, x = np.arange(40), np.ones(3, "f")
    assert np.sum(program(at, x)) == 3
    with pytest.raises(tensmith.InputError, match="out of range"):
        program(at - 4, x)
