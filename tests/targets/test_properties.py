"""Passes and recipes follow a target's properties, which made-up targets vary one at a time."""

from dataclasses import replace

import pytest

import tensmith
from tensmith.analysis import legality
from tensmith.targets import TARGETS, Cpu
from tensmith.targets.register_tiles import register_tile
from tensmith_dialect.numerics import HALVES
from tensmith_dialect.types import F32
from tests.recipes.gpu_programs import attention, matmul
from tests.support.programs import checked_program, module_of

ROWS = {
    "sum": 'graph.reduce %x {kind = "sum", axes = [1]}',
    "softmax": "graph.softmax %x",
    "scan": 'graph.scan %x {kind = "sum", axis = 1}',
}
HISTOGRAM = """
func.func @main(%x: tensor<100000xi32>, %i: tensor<2000000xi64>, %u: tensor<2000000xi32>)
    -> tensor<100000xi32> {
  %y = graph.scatter_elements %x, %i, %u {reduction = "add"}
  return %y
}"""


def rows(op, shape):
    return module_of(f"%y = {ROWS[op]}; return %y", "?x?xf32", x=f"{shape}xf32")


@pytest.fixture
def made_up(monkeypatch):
    def listed(like, **changes):
        monkeypatch.setitem(TARGETS, like, replace(TARGETS[like], **changes))
        return like

    return listed


@pytest.mark.parametrize("shape", ["5x20", "3x700", "5x[N]"])
@pytest.mark.parametrize("op", ROWS)
def test_rows_keep_their_bits_in_waves_of_64(made_up, op, shape):
    module, options = rows(op, shape), {"target": made_up("sm_80", subgroup=64)}
    options["profile"] = "reproducible"
    lowered = tensmith.run_passes(module, "decompose,canonicalize,fuse,schedule,lower", **options)
    findings = [x for _, found in legality.findings_in(lowered) for x in found]
    assert findings and not any(x.is_fault for x in findings)
    (kernel,) = (x for x in lowered.functions.values() if "loop.threads" in x.attributes)
    assert kernel.attributes["loop.threads"] % 64 == 0
    assert {x["mask"] for x in kernel.body.walk() if x.name == "loop.exchange"} == {*HALVES}
    if op != "softmax":  # which the interpreter does not round alike
        checked_program(module, {"N": 77}, device="cuda-sim", **options)


@pytest.mark.parametrize("module", [rows("sum", "5x700"), rows("scan", "5x700"), attention()])
def test_a_subgroup_that_holds_no_cluster_is_not_used(made_up, module):
    module, target = tensmith.parse(str(module)), made_up("sm_80", subgroup=16)
    assert b"shfl" not in tensmith.compile(module, device="cuda-sim", target=target).executable.code


@pytest.mark.parametrize("text", [matmul(64, 64, 64, "f16"), attention("f16")])
def test_tensor_cores_are_refused_in_waves_of_64(made_up, text):
    target = made_up("sm_80", subgroup=64)
    with pytest.raises(tensmith.CompileError, match="fragments over 32 threads, and not 64"):
        tensmith.compile(tensmith.parse(text), device="cuda-sim", target=target)


def test_a_histogram_has_private_tables_only_if_they_fit_in_the_cache(made_up):
    def has_tables(l2_bytes):
        target = made_up("x86-64-v3", l2_bytes=l2_bytes)
        module = tensmith.run_passes(tensmith.parse(HISTOGRAM), "decompose", target=target)
        return any(op.name == "graph.reduce" for op in module.entry.ops)

    assert has_tables(400_000) and not has_tables(399_999)


def test_a_long_reduction_is_split_if_its_rows_leave_tasks_idle(monkeypatch):
    module = rows("sum", "20x65536")
    assert "graph.pad" not in str(tensmith.run_passes(module, "split-reductions"))
    monkeypatch.setattr(Cpu, "parallel_tasks", 32)
    assert "graph.pad" in str(tensmith.run_passes(module, "split-reductions"))


@pytest.mark.parametrize("rate", ["lane_operations_per_cycle", "bytes_per_cycle"])
def test_a_launch_costs_fewer_cycles_on_a_faster_core(monkeypatch, rate):
    def cycles():
        lowered = tensmith.run_passes(rows("sum", "64x4096"), "decompose,fuse,schedule,lower")
        return sum(x.attributes["loop.cycles"] for x in lowered.functions.values() if x.is_kernel)

    before = cycles()
    monkeypatch.setattr(Cpu, rate, 2 * getattr(Cpu, rate))
    assert 0 < cycles() < before


@pytest.mark.parametrize("columns", [16, 32, 48, 64, 80, 96, 144, 160, 768])
def test_the_usual_layer_widths_fill_their_register_tiles(columns):
    for name in "haswell", "x86-64-v4", "neoverse-n1":
        target = TARGETS[name]
        tile = register_tile(target, F32, columns)
        assert columns % tile.columns == 0
        assert (tile.rows + 1) * tile.vectors < target.vectors.registers
