"""Long sums with a small result are shared among a GPU's blocks, by the sizes of the call."""

from dataclasses import replace

import numpy as np
import pytest

import tensmith
from benchmarks.lint import SHAPES, lint_of
from tensmith.analysis.fingerprints import fingerprint
from tensmith.audit.check import check
from tensmith.driver import compile_module
from tensmith.options import Options
from tensmith.targets import TARGETS
from tensmith_dialect import sizes
from tensmith_runtime import load
from tensmith_runtime.instructions import Allocate, flattened
from tensmith_runtime.program import make_program
from tests.recipes.gpu_programs import inputs_of, scheduled
from tests.runtime.cuda.programs import CENTERED, COLUMNS, compiled
from tests.support.bits import assert_same_bits
from tests.support.graphs import Graph
from tests.support.programs import assert_computes, module_of

PLANNED = "number-nodes,select-capsules,group-kernels"
EARLY = PLANNED + ",widen,decompose,fuse,fuse-siblings,split-rows{min-length=1}"
PRODUCT = "%y = graph.matmul %a, %b; return %y"
GRAM = "%t = graph.transpose %a; %y = graph.matmul %t, %a; return %y"
CONV = "%y = graph.conv %a, %b {pads = [1, 1, 1, 1]}; return %y"


def reduction(kind, axes, block=64):
    return f'%y = graph.reduce %x {{kind = "{kind}", axes = {axes}, block = {block}}}; return %y'


def scan(axis, **stated):
    more = "".join(f", {name} = {str(x).lower()}" for name, x in {"block": 64, **stated}.items())
    return f'%y = graph.scan %x {{kind = "sum", axis = {axis}{more}}}; return %y'


def launched(program, call):
    """How many kernels ran."""
    program.driver.launches.clear()
    call()
    return len(program.driver.launches)


NORM = """%m = graph.reduce %x {kind = "mean", axes = [1], block = 64}; %d = graph.sub %x, %m
    %n = graph.reduce %d {kind = "l2", axes = [1], block = 64}; %y = graph.div %d, %n
    return %y, %m"""
MOMENTS = """%q = graph.mul %x, %x; %a = graph.reduce %x {kind = "sum", axes = [0], block = 64}
    %b = graph.reduce %q {kind = "max", axes = [0], block = 64}; return %a, %b"""
ROWS = {
    "columns": (reduction("sum", [0]), "?x?xf32", "[N]x3xf32", 2),
    "moments": (MOMENTS, "?x?xf32, ?x?xf32", "[N]x[R]xf32", 2),
    "argmax": (reduction("argmax", [1]), "?x?xi64", "[R]x[N]xf16", 4),
    "norm": (NORM, "?x?xf32, ?x?xf32", "[R]x[N]xf32", 5),
    "scan": (scan(1, exclusive=True), "?x?xf32", "[R]x[N]xf32", 3),
    "scan_down": (scan(0, reverse=True), "?x?xf32", "[N]x[R]xf32", 3),
    "whole": (reduction("prod", []), "?x?xf32", "[N]x[R]xf32", 2),
    "outer_axes": (reduction("min", [0, 2]), "?x?x?xi32", "[N]x[R]x2xi32", 2),
    "middle": (reduction("fmax", [1]), "?x?x?xf64", "[R]x[N]x4xf64", 2),
    "scan_middle": (scan(1, block=100), "?x?x?xi64", "[R]x[N]x3xi64", 3),
}


@pytest.mark.sampled(6, always=True)
@pytest.mark.parametrize("case", ROWS)
def test_split_rows_keep_the_fixed_orders_bits(case):
    body, results, x, count = ROWS[case]
    module = module_of(body, results, x=x)
    text = str(tensmith.run_passes(module, EARLY, target="sm_75"))
    tensmith.run_passes(tensmith.parse(text), "verify-legality{strict}", target="sm_75")
    program, graph = tensmith.compile(tensmith.parse(text), device="cuda-sim"), Graph(module, {}, 0)
    for length, kernels in (7, 1), (128, count), (331, count):
        dims = {"N": length} | ({"R": 2} if "R" in x else {})
        assert launched(program, lambda d=dims: assert_computes(program, graph, d)) == kernels


def test_a_size_from_data_decides_a_split_in_a_saved_program(tmp_path):
    make_program(compiled(CENTERED), "cuda-sim").save(tmp_path / "centered.tsm")
    program = load(tmp_path / "centered.tsm", "cuda-sim")
    for head, kernels in (COLUMNS[:4], 1), (COLUMNS, 3):
        program.driver.launches.clear()
        assert_same_bits(np.asarray(program(COLUMNS, len(head))), head - head.sum(0))
        assert len(program.driver.launches) == kernels


def test_a_split_scan_still_checks_the_indices_that_it_gives():
    body = scan(0).replace("%y", "%i").replace("return %i", "%y = graph.gather %t, %i; return %y")
    module = module_of(body, "?xf32", x="[N]xi32", t="[T]xf32")
    program = tensmith.compile(
        tensmith.run_passes(module, EARLY, target="sm_75"), device="cuda-sim"
    )
    ones, table = np.ones(200, np.int32), np.arange(201, dtype=np.float32)
    assert_same_bits(np.asarray(program(ones, table)), table[1:])
    assert len(program.driver.launches) == 4
    with pytest.raises(tensmith.InputError, match="index 200 is out of range"):
        program(ones, table[:-1])


@pytest.mark.parametrize(
    ("body", "count"),
    [
        ('%y = graph.reduce %p {kind = "max", axes = [1], block = 64}; %z = graph.div %y, %s;', 4),
        ("%z = graph.div %p, %s;", 3),
    ],
    ids=["totals", "rows"],
)
def test_a_sum_over_a_broadcast_operand_is_split_for_its_own_rows(body, count):
    body = f"""%v = graph.broadcast %w {{shape = [2, "N"]}}; %p = graph.mul %x, %v
        %s = graph.reduce %v {{kind = "sum", axes = [1], block = 64}}; {body} return %z"""
    module = module_of(body, "?x?xf32", x="2x[N]xf32", w="1x[N]xf32")
    split = tensmith.run_passes(module, EARLY, target="sm_75")
    program, graph = tensmith.compile(split, device="cuda-sim"), Graph(module, {}, 0)
    for length, kernels in (7, 1), (331, count):
        assert (
            launched(program, lambda n=length: assert_computes(program, graph, {"N": n})) == kernels
        )


@pytest.mark.parametrize(("columns", "length"), [(3, 1100), (11, 70)])
def test_a_block_scans_neighbouring_rows_together(columns, length):
    module = module_of(scan(0, block=1056), "?x?xf32", x=f"{length}x{columns}xf32")
    program = tensmith.compile(module, device="cuda-sim")
    assert_computes(program, Graph(module, {}, 0), {})
    (launch,) = program.driver.launches
    assert launch.block[0] == 32 * columns
    assert launch.total.excess_sectors == launch.total.bank_conflicts == 0


PRODUCTS = {
    "few_rows": (PRODUCT, "?x?xf32", {"a": "[M]x1100xf32", "b": "1100x5xf32"}, {"M": 3}, 2),
    "open": (GRAM, "?x?xf32", {"a": "[K]x[N]xf32"}, {"K": 1030, "N": 3}, 4),
    "many_chains": (PRODUCT, "?x?xf32", {"a": "2x4700xf32", "b": "4700x3xf32"}, {}, 3),
    "integers": (PRODUCT, "?x?xi32", {"a": "2x[K]xi32", "b": "[K]x3xi32"}, {"K": 1030}, 3),
}


@pytest.mark.parametrize("case", PRODUCTS)
def test_split_products_keep_the_fixed_orders_bits(case):
    body, result, arguments, dims, count = PRODUCTS[case]
    module = module_of(body, result, **arguments)
    program = tensmith.compile(module, device="cuda-sim")
    assert launched(program, lambda: assert_computes(program, Graph(module, {}, 0), dims)) == count


@pytest.mark.parametrize(("groups", "filters"), [(1, "3x2x24x24"), (2, "2x1x35x35")])
def test_a_convolutions_steps_are_split_like_any_depth(groups, filters):
    side = filters.rpartition("x")[2]
    body = CONV.replace("{", f"{{group = {groups}, ")
    module = module_of(body, "?x?x?x?xf32", a=f"1x2x{side}x{side}xf32", b=f"{filters}xf32")
    program = tensmith.compile(module, device="cuda-sim")
    assert sum(bool(launch["instructions"]) for launch in program.plan["launches"]) == 2
    inputs = inputs_of(program)
    assert_same_bits(np.asarray(program(**inputs)), tensmith.compile(module)(**inputs))


def test_tensor_cores_are_split_alike_under_any_schedule_and_for_open_sizes(monkeypatch):
    """With one multiprocessor, a chain has several blocks, and the last of them fewer."""
    monkeypatch.setitem(TARGETS, "sm_80", replace(TARGETS["sm_80"], multiprocessors=1))
    module = module_of(PRODUCT, "?x?xf16", a="3x[K]xf16", b="[K]x16xf16")
    stated = tensmith.parse(scheduled(str(module).replace(" : tensor<3x16xf16>", ""), slab=16))
    options = {"device": "cuda-sim", "target": "sm_80"}
    programs = (
        tensmith.compile(module, **options),
        tensmith.compile(stated, dims={"K": 1300}, **options),
    )
    inputs = inputs_of(programs[0], K=1300)
    first, second = (np.asarray(program(**inputs)) for program in programs)
    assert_same_bits(first, second)
    assert [len(program.driver.launches) for program in programs] == [3, 2]
    a, b = (x.astype(np.float64) for x in inputs.values())
    assert (abs(first - a @ b) <= 2604 * 2.0**-24 * abs(a) @ abs(b) + 2.0**-11 * abs(a @ b)).all()


def test_a_record_for_a_whole_product_on_tensor_cores_serves_the_calls_that_are_not_split():
    module = module_of(PRODUCT, "?x?xf16", a="3x[K]xf16", b="[K]x16xf16")
    fused = tensmith.run_passes(module, PLANNED + ",widen,fuse,use-tensor-cores", target="sm_80")
    (kernel,) = (op for op in fused.entry.ops if op.name == "kernel.compute")
    record = {fingerprint(kernel, TARGETS["sm_80"]): {"slab": 16}}
    executable = compile_module(module, Options(machine="sm_80", tuned=record))
    assert [launch["tuned"] for launch in executable.plan["launches"]] == [
        True,
        False,
        False,
        False,
    ]
    tuned = make_program(executable, "cuda-sim")
    plain = tensmith.compile(module, device="cuda-sim", target="sm_80")
    for depth in 40, 1030:
        inputs = inputs_of(plain, K=depth)
        assert_same_bits(tuned.run(inputs), plain.run(inputs))


def test_a_call_with_few_tiles_takes_smaller_ones():
    module = module_of(PRODUCT, "?x?xf32", a="[M]x300xf32", b="300x[N]xf32")
    program = tensmith.compile(module, device="cuda-sim")
    schedule = program.plan["launches"][0]["schedule"]
    assert schedule["block_rows"] * schedule["block_columns"] == 2048
    assert_computes(program, Graph(module, {}, 0), {"M": 17, "N": 33})
    assert program.driver.launches[-1].grid[0] == 4


DECODING = """%t = graph.transpose %k {perm = [0, 2, 1]}; %s = graph.matmul %q, %t
    %m = graph.select %seen, %s, -inf; %p = graph.softmax %m {axis = -1}
    %y = graph.matmul %p, %v; return %y"""


def decoding(element, queries=1):
    shapes = {"q": f"2x{queries}x8", "k": "2x[S]x8", "v": "2x[S]x8"}
    types = {name: f"{shape}x{element}" for name, shape in shapes.items()}
    return module_of(DECODING, f"?x?x?x{element}", **types, seen="2x1x[S]xi1")


@pytest.mark.parametrize(("element", "queries", "error"), [("f32", "[M]", 1e-6), ("f16", 1, 2e-3)])
def test_decoding_takes_its_keys_in_parts(element, queries, error):
    module, passes = decoding(element, queries), ",rewrite," + PLANNED.partition(",")[2]
    passes = (
        f"number-nodes{passes},widen,decompose,fuse,use-tensor-cores,split-keys{{min-keys=257}}"
    )
    split = tensmith.parse(str(tensmith.run_passes(module, passes, target="sm_80")))
    program = tensmith.compile(split, device="cuda-sim", target="sm_80")
    for keys, kernels in (40, 1), (530, 2):
        inputs = inputs_of(program, S=keys, M=1) | {"seen": np.ones((2, 1, keys), bool)}
        # One part has no key that counts, and its values must not. Another has only -inf scores.
        inputs["seen"][0, :, 256:512], inputs["v"][0, 256:512] = False, np.nan
        inputs["q"][1, :, 0], inputs["k"][1, 512:, 0], inputs["v"][1, 520:, 3] = 1, -np.inf, np.inf
        expected = tensmith.interpret(split, inputs)
        assert np.isnan(expected).sum() == (keys > 512)
        assert launched(program, lambda x=inputs: program.run(x)) == kernels
        np.testing.assert_allclose(program(**inputs), expected, atol=error, rtol=0)
        np.testing.assert_allclose(tensmith.compile(module)(**inputs), expected, atol=error)


def test_decoding_with_plain_softmax_has_the_cpus_bits():
    module = decoding("f32", "[M]")
    program = tensmith.compile(module, device="cuda-sim", profile="reproducible")
    inputs = inputs_of(program, S=1030, M=1) | {"seen": np.arange(2060).reshape(2, 1, -1) % 7 > 0}
    expected = tensmith.compile(module, profile="reproducible").run(inputs)
    assert_same_bits(program.run(inputs), expected)
    assert len(program.driver.launches) == 3
    assert sizes.evaluate(program.executable.workspace_bytes, {"S": 10**5, "M": 10**5}) < 1024


def test_a_branch_allocates_no_scores_for_a_call_that_is_not_split():
    body = DECODING.replace("return %y", "graph.yield %y")
    body = f"%z = graph.if %c {{; {body}; }} else {{; graph.yield %q; }}; return %z"
    types = {"q": "2x[M]x8xf32", "k": "2x[S]x8xf32", "v": "2x[S]x8xf32", "seen": "2x1x[S]xi1"}
    module = module_of(body, "?x?x?xf32", **types, c="i1")
    program = compile_module(module, Options("reproducible", "sm_80")).instructions
    lengths = [x.bytes for x in flattened(program) if isinstance(x, Allocate)]
    few, many = (
        max(sizes.evaluate(x, {"S": 10**5, "M": queries}) for x in lengths)
        for queries in (1, 10**5)
    )
    assert few >= 2 * 10**5 * 4 and many <= 2 * 10**5 * 8 * 4


@pytest.mark.parametrize(("profile", "kernels"), [("default", 2), ("reproducible", 1)])
def test_only_its_licence_lets_attend_be_split(profile, kernels):
    body = "%y = graph.attend %s, %v; return %y"
    module = module_of(body, "?x?xf32", s="1x2000xf32", v="2000x8xf32")
    split = tensmith.run_passes(module, "fuse,split-keys", target="sm_80", profile=profile)
    assert str(split).count("kernel.compute") == kernels


@pytest.mark.sampled(2, always=True)
@pytest.mark.parametrize("is_online", [False, True])
def test_split_attention_on_tensor_cores_has_the_bits_of_its_nodes_alone(is_online):
    module = decoding("f32")
    settings = {"online-softmax": is_online, "tensor-cores": "tf32"}
    inputs = Graph(module, {}, 0).inputs({"S": 1030})
    options = Options(machine="sm_80", settings=settings, dims={"S": 1030})
    assert check(module, options, "cuda-sim", inputs).failure is None


@pytest.mark.sampled(4, always=True)
@pytest.mark.parametrize("name", SHAPES)
def test_lopsided_shapes_fill_the_device_and_assemble_without_spills(name, ptxas):
    report = lint_of(SHAPES[name], "sm_80")
    assert [x for x in report.remarks if x.kind in ("idle", "spills")] == []
