import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tensmith
from tensmith.backends.cuda.ptxas import find_ptxas
from tests.support.command import tensmith_
from tests.support.planning import DENSE, ROOT, dense_inputs

COMMANDS = ["run", "opt", "plan", "emit", "check", "certify", "bench", "tune"]
PLUGIN = '''
import tensmith

@tensmith.define_pass("swap")
def swap(module, options, *, old="max", new="min"):
    """Replaces one op by another."""
    def rule(builder, op, operands):
        return builder.graph(new, *operands) if op.name == f"graph.{old}" else None
    return tensmith.rewrite_graphs(module, rule)

@tensmith.define_pass("negate")
def negate(module, options):
    def rule(b, op, operands):
        if op.name == "graph.max":
            return b.graph("neg", b.graph("min", *(b.graph("neg", x) for x in operands)))
    return tensmith.rewrite_graphs(module, rule)
'''


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("dense.mlir").write_text(DENSE)
    Path("plugin.py").write_text(PLUGIN)
    np.save("x.npy", dense_inputs()["x"])
    np.savez("weights.npz", w=dense_inputs()["w"])


def test_the_command_runs_as_a_process():
    done = subprocess.run(
        [sys.executable, "-m", "tensmith", "opt", "-"], input=DENSE, text=True, capture_output=True
    )
    assert (done.returncode, done.stdout) == (0, str(tensmith.parse(DENSE)))


def test_run_reads_inputs_and_constants_and_saves_results():
    result = tensmith_("run dense.mlir --input x=x.npy --constants weights.npz --output out.npz")
    assert (result.stdout, result.stderr) == ("output0: tensor<5x24xf32>\n", "")
    expected = tensmith.interpret(tensmith.parse(DENSE), dense_inputs())
    np.testing.assert_allclose(np.load("out.npz")["output0"], expected, rtol=1e-5)
    tensmith_("run dense.mlir --input x=x.npy --input w=weights.npz --device cuda-sim -o out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), np.load("out.npz")["output0"])


def test_run_reads_the_bf16_that_it_saved():
    Path("negate.mlir").write_text(
        "func.func @main(%x: tensor<5xbf16>) -> tensor<5xbf16> { %y = graph.neg %x return %y }"
    )
    tensmith_("run negate.mlir -o first.NPY")
    tensmith_("run negate.mlir --input x=first.NPY -o second.npy")
    first, second = (np.load(name).view("u2") for name in ("first.NPY", "second.npy"))
    assert (first ^ second == 0x8000).all()
    np.savez("x.npz", x=np.load("first.NPY"))
    tensmith_("run negate.mlir --constants x.npz -o third.npy")
    assert (np.load("third.npy").view("u2") == second).all()


def test_run_says_what_it_made_up_and_repeats_it():
    first = tensmith_("run dense.mlir")
    assert "T = 64" in first.stderr and "random values (seed 0) for x, w" in first.stderr
    assert (
        first.stdout
        == tensmith_("run dense.mlir").stdout
        != tensmith_("run dense.mlir --seed 1").stdout
    )
    assert "tensor<3x24xf32>" in tensmith_("run dense.mlir --dim T=3").stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run nothing.mlir", "cannot read nothing.mlir: No such file"),
        ("run .", "cannot read .: Is a directory"),
        ("run x.npy", "x.npy is a binary file"),
        (
            "run dense.mlir --input w=x.npy",
            "argument 'w': expected tensor<8x24xf32>, got an array of float32 with shape (5, 8)",
        ),
        ("run dense.mlir --input xx=x.npy", "no argument 'xx'; did you mean 'x'?"),
        ("run dense.mlir --input x=dense.mlir", "it is not a .npy or .npz file"),
        ("run dense.mlir --input x=weights.npz", "no array of that name, only w"),
        ("run dense.mlir --input x=x.npy --dim T=4", "expected tensor<4x8xf32>"),
        ("run dense.mlir --dim S=4", "no size named S"),
        ("run dense.mlir --entry other", "there is no function @other"),
        ("run dense.mlir --target zenver3", "did you mean 'znver3'?"),
        ("run dense.mlir --device cpu --target sm_80", "not one for the device 'cpu'"),
        ("run dense.mlir -o dense.mlir/out.npz", "cannot write dense.mlir/out.npz"),
        ("emit dense.mlir --target sm_70 -o out", "unknown GPU architecture 'sm_70'"),
        ("emit dense.mlir --format ptx", "ptx needs another target, such as --target sm_75"),
        ("emit dense.mlir --format ptx --cubin -o out", "the code is for this machine's CPU"),
        ("emit dense.mlir --target webgpu --cubin -o out", "--cubin needs another target"),
        ("emit dense.mlir --target sm_80 --format llvm --cubin", "does not go with --format llvm"),
        ("opt dense.mlir --passes fuze", "unknown pass 'fuze'; did you mean 'fuse'?"),
        ("opt dense.mlir --passes fold{max=1}", "no option 'max'"),
        ("opt dense.mlir --load dense.mlir", "cannot load dense.mlir: SyntaxError"),
        ("plan dense.mlir --profile reproducible --set winograd=on", "pins winograd off"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(line, message):
    before = sorted(Path().iterdir())
    assert message in tensmith_(line, status=1).stderr
    assert sorted(Path().iterdir()) == before


@pytest.mark.parametrize(
    "line",
    [
        "run",
        "opt",
        "rnu dense.mlir",
        "run dense.mlir --dim T",
        "run dense.mlir --dim T=-1",
        "plan dense.mlir --json --dot",
        "emit dense.mlir --format obj",
    ],
)
def test_wrong_usage_exits_2(line):
    assert "Usage:" in tensmith_(line, status=2).stderr


def test_a_mistake_in_the_file_is_shown_in_place():
    Path("bad.mlir").write_text(DENSE.replace("matmul", "matmull"))
    assert tensmith_("run bad.mlir", status=1).stderr == (
        "bad.mlir:4:8: error: unknown op 'graph.matmull'; did you mean 'graph.matmul'?\n"
        "  %y = graph.matmull %scaled, %w\n"
        "       ^\n"
    )


def test_opt_prints_after_each_pass_with_timings():
    result = tensmith_("opt dense.mlir --passes decompose,fuse --print-after-all --timing")
    assert result.stdout.count("kernel.compute") == 2
    assert (
        result.stderr.index("after decompose")
        < result.stderr.index("after fuse")
        < result.stderr.index("total")
    )
    lowered = tensmith_("opt - --all-passes --generic", stdin=result.stdout).stdout
    assert '"loop.launch"' in lowered
    np.testing.assert_array_equal(
        *(tensmith.compile(tensmith.parse(t)).run(dense_inputs()) for t in (lowered, DENSE))
    )


def test_a_users_pass_is_listed_run_and_checked():
    listed = tensmith_("opt --list-passes --load plugin.py").stdout
    assert (
        "select-capsules" in listed and "old=max new=min" in listed and "Replaces one op" in listed
    )
    assert (
        "graph.add %y" in tensmith_("opt dense.mlir --load plugin.py --passes swap{new=add}").stdout
    )
    failure = tensmith_("check dense.mlir --load plugin.py --passes swap", status=1).stderr
    assert "dense.mlir:5:10: error: node 2 (graph.max) diverges after the pass 'swap'" in failure


def test_a_users_pass_may_make_several_ops_of_a_numbered_node():
    assert "ok: 4 nodes" in tensmith_("check dense.mlir --load plugin.py --passes negate").stdout
    text = tensmith_("opt dense.mlir --load plugin.py --passes number-nodes,negate").stdout
    nodes = tensmith.compile(tensmith.parse(text)).plan["nodes"]
    assert [node["op"] for node in nodes if node["id"] == 2] == ["graph.neg"]
    assert len({node["id"] for node in nodes}) == len(nodes) > 4


def test_check_passes_a_right_program():
    assert "ok: 4 nodes within bounds" in tensmith_("check dense.mlir --dim T=9").stdout


def test_plan_as_a_table_and_as_json():
    table = tensmith_("plan dense.mlir").stdout
    assert "generated/cpu/matmul/contraction" in table and "workspace: " in table
    plan = json.loads(tensmith_("plan dense.mlir --json --dim T=4 --target sm_80").stdout)
    assert (plan["version"], plan["rewrites"], plan["workspace_bytes"]) == (1, [], 4 * 24 * 4)
    assert plan["groups"][1] == {
        "nodes": [1],
        "op": "matmul",
        "capsule": "generated/cuda/matmul/contraction",
    }
    assert plan["capsules"][plan["groups"][1]["capsule"]]["numerics"]["order"] == "blocks"
    assert sorted(node for launch in plan["launches"] for node in launch["nodes"]) == [0, 1, 2, 3]


def test_plan_needs_no_weights():
    Path("p.mlir").write_text(
        DENSE.replace(", %w: tensor<8x24xf32>", "").replace(
            "%y =", '%w = graph.parameter {name = "w"} : tensor<8x24xf32>\n%y ='
        )
    )
    assert "once" in tensmith_("plan p.mlir").stdout
    assert "the constants lack 1 parameter" in tensmith_("run p.mlir", status=1).stderr


def test_plan_draws_launches_as_boxes_and_keeps_names_as_data():
    Path("odd.mlir").write_text(DENSE.replace("x8xf32>,", 'x8xf32> {graph.name = "a\\"];b"},'))
    dot = tensmith_("plan odd.mlir --dot").stdout
    assert 's0 [label="a\\"];b", shape=ellipse];' in dot and "n1 -> n2;" in dot
    assert 'subgraph cluster_0 { label="launch 0: tsm_contraction0"; n0; n1;' in dot


@pytest.mark.parametrize("command", COMMANDS)
def test_policy_flags_work_on_every_command(command, cache):
    example = ROOT / "examples" / "capsule_module" / "blas_capsules.py"
    Path("blas.py").write_text(example.read_text())
    extra = {"opt": "--passes select-capsules", "tune": "--budget 0"}.get(command, "")
    refused = tensmith_(
        f"{command} dense.mlir {extra} --load blas.py --provider only:blas", status=1
    )
    assert "blas/cpu/matmul/gemm: it is trusted-external" in refused.stderr
    policy = "--load blas.py --provider prefer:blas --assurance trusted"
    tensmith_(f"{command} dense.mlir {extra} {policy} --dim T=2")


def test_emit_writes_each_format():
    assert "fma" in tensmith_("emit dense.mlir --format llvm").stdout
    assert "fmla" in tensmith_("emit dense.mlir --target neoverse-n1").stdout
    assert ".target sm_86" in tensmith_("emit dense.mlir --target sm_86").stdout
    tensmith_("emit dense.mlir --format obj --target x86-64-v3 -o cpu")
    assert Path("cpu/program.o").read_bytes().startswith(b"\x7fELF")
    written = tensmith_(
        "emit dense.mlir --target sm_80 --constants weights.npz -o gpu"
    ).stdout.split()
    assert {".ptx", ".json", ".bin"} <= {
        Path(name).suffix for name in written if Path(name).exists()
    }
    assert len(json.loads(Path("gpu/launch.json").read_text())["launches"]) == 2


@pytest.mark.skipif(find_ptxas() is None, reason="needs ptxas")
def test_emit_reports_registers_and_spills():
    result = tensmith_("emit dense.mlir --target sm_80 --cubin -o gpu")
    assert (
        "registers" in result.stdout
        and "spilled bytes" in result.stdout
        and list(Path("gpu").glob("*.cubin"))
    )


def test_certify_writes_a_report_for_the_files_capsules():
    assert "ok: 4 capsules" in tensmith_("certify dense.mlir -o report.json").stdout
    report = json.loads(Path("report.json").read_text())
    assert report["version"] == 1 and report["holds"] and len(report["code_sha256"]) == 64
    assert report["target"] == tensmith.compile("dense.mlir").executable.target
    assert 0 < report["capsules"][3]["elements"]["f32"]["share_of_bound"] <= 1


def test_bench_counts_each_launchs_work():
    figures = json.loads(tensmith_("bench dense.mlir --input x=x.npy --seconds 0 --json").stdout)
    first = figures["launches"][0]
    assert first["operations"] >= 2 * 5 * 8 * 24 and first["bytes"] == 4 * (5 * 8 + 8 * 24 + 5 * 24)
    assert all(launch["seconds"] > 0 for launch in figures["launches"])
    assert "GFLOP/s" in tensmith_("bench dense.mlir --seconds 0").stdout


def test_nothing_asked_for_is_dropped_in_silence():
    assert "'bind'" in tensmith_("opt dense.mlir --dim T=3 --passes cse").stderr
    assert "reference/cpu/matmul" in tensmith_("emit dense.mlir --provider only:reference").stderr
    nothing = tensmith_("certify --provider only:reference --device cuda-sim", 1)
    assert "nothing to certify" in nothing.stderr and not Path("certificate.json").exists()
    for command in ("check", "run"):
        assert "threads must be" in tensmith_(f"{command} dense.mlir --threads 9999", 1).stderr


def test_odd_places_for_output():
    assert "cannot write /" in tensmith_("opt dense.mlir -o /", 1).stderr
    assert "define" in tensmith_("emit dense.mlir --format llvm -o -").stdout
    assert not Path("-").exists()


def test_another_providers_launch_has_bytes_but_no_count_of_operations():
    line = "bench dense.mlir --dim T=5 --provider only:reference --seconds 0"
    last = json.loads(tensmith_(f"{line} --json").stdout)["launches"][-1]
    assert (last["operations"], last["bytes"]) == (None, 2 * 5 * 24 * 4)
    assert "reference/cpu/softmax/numpy" in tensmith_(line).stdout
