"""What `verify-legality` and lowering refuse, and that they find no fault in generated code."""

from collections import Counter

import numpy as np
import pytest

import tensmith
from tensmith.analysis import legality
from tensmith.analysis.space import PROVED
from tensmith.memory.workspace import workspace_layout
from tensmith.pipeline import PIPELINE
from tensmith.report.plan import remarks_in
from tensmith_dialect.ir import Module
from tests.ops.cases import CASES
from tests.support.planning import ROOT
from tests.support.programs import module_of


def launched(body, tasks="N", more=""):
    lines = body.replace(";", "\n")
    return tensmith.parse(f"""
    func.func @main(%x: tensor<[N]xi64>) -> tensor<[N]xi64> {{
      %y = loop.launch %x {{kernel = @k}} : tensor<[N]xi64>
      return %y
    }}
    func.func @k(%in: !loop.buffer<[N]xi64>, %out: !loop.buffer<[N]xi64>)
        attributes {{loop.tasks = "{tasks}", loop.sizes = ["N"]{more}}} {{
      {lines}
      return
    }}""")


def copy(source="$task", target="$task", where=""):
    return f"""%v = loop.load %in {{at = "{source}", where = [{where}]}}
               loop.store %out, %v {{at = "{target}"}}"""


def strictly(module):
    return tensmith.run_passes(module, "verify-legality{strict}")


def test_a_legal_function_passes_strictly_and_runs():
    module = launched(copy(source="$task+1", where='"N-2-$task"'))
    assert str(strictly(module)) == str(module)
    assert tensmith.compile(module)(np.arange(4)).tolist() == [1, 2, 3, 0]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            copy(source="$task+1"),
            r"%in in @k is out of bounds: cell \[1\] at \(\$task = 0\) for N = 1",
        ),
        (
            copy(target="$task floordiv 2"),
            r"has a race: cell \[0\] at \(\$task = 0\) and \(\$task = 1\)",
        ),
        (copy() + '; %w = loop.load %out {at = "0"}', "has a race"),
        (
            copy().replace('%v {at = "$task"', '%v {at = "$task", where = ["98-$task"]'),
            r"is not written in full: cell \[99\] for N = 100",
        ),
        (
            '%w = loop.load %in {at = "$lane", where = ["N-$lane"]} : vector<4xi64>',
            r"out of bounds.*\$lane = 1",
        ),
    ],
    ids=["bounds", "two-writes", "write-and-read", "gap", "lane"],
)
def test_a_fault_is_refused_with_its_witness(body, message):
    with pytest.raises(tensmith.CompileError, match=message) as error:
        tensmith.run_passes(launched(body), "verify-legality")
    assert error.value.location


def test_every_compilation_checks_the_loop_functions_in_its_text():
    with pytest.raises(tensmith.CompileError, match="out of bounds"):
        tensmith.compile(launched(copy(target="$task+1")))


def test_a_loop_function_is_checked_without_a_launch():
    def alone(body):
        return Module.of(launched(body).functions["k"])

    tensmith.run_passes(alone(copy()), "verify-legality")
    with pytest.raises(tensmith.CompileError, match="has a race"):
        tensmith.run_passes(alone(copy(target="0")), "verify-legality")


def test_what_data_decides_is_a_remark_and_strictly_an_error():
    body = '%p = loop.load %in {at = "$task"}; {} loop.let %q {name = "$p"};' + copy(source="$p")
    unclamped = launched(body.replace("{}", "%q = loop.add %p, %p;"))
    (remark,) = remarks_in(tensmith.run_passes(unclamped, "verify-legality,verify-legality"))
    assert remark["reason"].endswith("of %in in @k is in bounds: it depends on data")
    with pytest.raises(tensmith.CompileError, match="cannot decide"):
        strictly(unclamped)
    clamp = """%low = loop.index {of = 0} : i64; %high = loop.index {of = "N-1"} : i64
               %r = loop.max %p, %low; %q = loop.min %r, %high;"""
    strictly(launched(body.replace("{}", clamp)))


def test_a_read_of_unwritten_scratch_is_a_remark():
    body = f"""%s = loop.alloc : !loop.buffer<4xi64, private>; {copy()}
        loop.for {{index = "$i", stop = STOP}} do {{
          loop.store %s, %v {{at = "$i"}}; loop.yield
        }}
        %w = loop.load %s {{at = "$lane"}} : vector<4xi64>"""
    strictly(launched(body.replace("STOP", "4")))
    (remark,) = remarks_in(
        tensmith.run_passes(launched(body.replace("STOP", "3")), "verify-legality")
    )
    assert "reads what nothing has written: cell [3" in remark["reason"]
    twice = body.replace("STOP", "2") + "; %x = loop.load %s {at = 3}"
    assert len(remarks_in(tensmith.run_passes(launched(twice), "verify-legality"))) == 1


@pytest.mark.parametrize("missing", [None, "FIRST", "SECOND"])
def test_threads_race_on_shared_memory_without_both_barriers(missing):
    body = """%s = loop.alloc : !loop.buffer<32xi64, shared>
        %v = loop.load %in {at = "$task"}
        loop.for {index = "$i", stop = "N"} do {
          loop.store %s, %v {at = "$thread"}; FIRST; %w = loop.load %s {at = "31-$thread"}; SECOND
          loop.yield
        }
        loop.store %out, %v {at = "$task", where = ["-$thread"]}"""
    for name in ("FIRST", "SECOND"):
        body = body.replace(name, "" if name == missing else "loop.barrier")
    module = launched(body, more=", loop.threads = 32")
    if missing is None:
        strictly(module)
    else:
        with pytest.raises(tensmith.CompileError, match=r"%s in @k has a race.*\$thread"):
            tensmith.run_passes(module, "verify-legality")


def kernel(read, write, extent="N"):
    body = f"""%y = kernel.compute %x {{axes = ["$i"], extents = ["{extent}"]}}
      do(%in: tensor<[N]xf32>) {{
        %v = kernel.read %in {{at = ["{read}"]}}; kernel.write %v {{at = ["{write}"]}}
    }} : tensor<[N]xf32>; return %y"""
    return module_of(body, "[N]xf32", x="[N]xf32")


@pytest.mark.parametrize("passes", ["verify-legality", "lower"])
@pytest.mark.parametrize(
    ("module", "message"),
    [
        (kernel("$i+1", "$i"), "read of a tensor<.N.xf32> is out of bounds"),
        (kernel("$i", "$i-1"), "write is out of bounds"),
        (kernel("$i", "$i floordiv 2"), "write has a race"),
        (kernel("$i", "2*$i", "N floordiv 2"), "not written in full"),
    ],
    ids=["read", "write", "race", "gap"],
)
def test_a_faulty_kernel_is_refused(module, message, passes):
    with pytest.raises(tensmith.CompileError, match=message):
        tensmith.run_passes(module, passes)


def test_a_scan_of_nothing_reads_nothing():
    body = """%a = graph.unsqueeze %x {axes = [1]}; %b = graph.concat %a, %a {axis = 1}
        %c = graph.reshape %b {shape = ["2*K"]}; %d = graph.pad %c {pads = [0, "-2*K"]}
        %y = graph.cumsum %d; return %y"""
    program = tensmith.compile(module_of(body, "0xf32", x="[K]xf32"))
    assert program(np.zeros(0, np.float32)).shape == (0,)


def test_a_kernel_that_may_race_runs_on_one_thread():
    riffled = kernel("$i", "min(2*$i, 2*(N-$i)-1)")
    assert tensmith.compile(riffled)(np.arange(3, dtype="f")).tolist() == [0, 2, 1]
    for module, is_serial in ((riffled, True), (kernel("$i", "N-1-$i"), False)):
        assert ("loop.cycles = 0" in str(tensmith.run_passes(module, "lower"))) == is_serial


def test_a_slot_is_not_reused_while_its_tensor_is_live():
    body = "%a = graph.materialize %x; %b = graph.materialize %a; %y = graph.add %a, %b; return %y"
    text = str(tensmith.run_passes(module_of(body, "4xf32", x="4xf32"), "fuse,lower,plan-memory"))
    assert len(set(workspace_layout(tensmith.parse(text).entry)[0].values())) == 2
    with pytest.raises(tensmith.CompileError, match="takes slot 0 while %a"):
        workspace_layout(tensmith.parse(text.replace("slots = [1]", "slots = [0]")).entry)


EVERY_PASS = ",".join(step.transform.name for step in PIPELINE)
WORKLOADS = sorted((ROOT / "benchmarks" / "workloads").glob("*.mlir"))


def _programs():
    yield from ((path.stem, tensmith.load(path)) for path in WORKLOADS)
    yield from ((case.name, case.in_first_element().module) for case in CASES[::20])


@pytest.mark.parametrize("target", ["x86-64-v3", "sm_80"])
def test_generated_code_has_no_fault(target):
    """`pytest -s` shows how much of the workloads is proved. The sample of the op table is not
    counted, since each new row changes it."""
    asked, proved, counted = Counter(), Counter(), {path.stem for path in WORKLOADS}
    for name, module in _programs():
        lowered = tensmith.run_passes(module, EVERY_PASS, target=target)
        for finding in (x for _, findings in legality.findings_in(lowered) for x in findings):
            assert not finding.is_fault, f"{name}: {finding}"
            asked[finding.question] += name in counted
            proved[finding.question] += name in counted and finding.verdict == PROVED
    for question, count in asked.items():
        print(f"{target}: {proved[question]} of {count} proved {question}")
    assert proved[legality.IN_BOUNDS] > 0.5 * asked[legality.IN_BOUNDS]
