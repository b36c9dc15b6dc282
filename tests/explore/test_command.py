"""What `tensmith explore` puts into a page, held against the commands that print the same."""

import json
import re
import zlib
from pathlib import Path

import numpy as np
import pytest

from tensmith import compile
from tensmith.cli import explore as command
from tensmith.explore import page as page_module
from tensmith.explore.changes import changes
from tensmith.explore.listings import Listing
from tensmith.tune.peaks import Peaks
from tests.explore.pages import FLOW, LAYERS, PRODUCTS, Page, explore, odd_model, tensmith

NEG = "func.func @main(%x: tensor<{0}xf32>) -> tensor<{0}xf32> {{\n%y = graph.neg %x\nreturn %y }}"
GATHER = """func.func @main(%x: tensor<1xf32>, %i: tensor<64xi64>) -> tensor<64xf32> {
  %y = graph.gather %x, %i
  return %y }"""
WEIGHTED = """func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %w = graph.parameter {name = "w"} : tensor<4xf32>
  %y = graph.add %x, %w
  return %y }"""
ENDLESS = FLOW.replace("%top, 0.01", "%top, -1.0")


@pytest.fixture(autouse=True)
def known_peaks(monkeypatch):
    """Measuring them takes a second."""
    peaks = Peaks(1, 1e9, 1e9, ((1 << 18, 1e9), (1 << 28, 1e9)))
    monkeypatch.setattr("tensmith.cli.roofline.machine_peaks", lambda threads: peaks)


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    return explore(tmp_path_factory.mktemp("layers"), LAYERS, "--no-run")


def test_each_stage_is_what_opt_prints(layers):
    printed = tensmith("opt", layers.name, "--all-passes", "--print-after-all").stderr
    _, *parts = re.split(r"// ----- after (\S+) -----\n", printed)
    expected = [[x[2:] for x in text.strip().split("\n")[1:-1]] for text in parts[1::2]]
    assert [stage["name"] for stage in layers.stages] == ["input", *parts[::2]]
    assert [layers.lines(*stage["chunks"]) for stage in layers.stages[1:]] == expected


def test_changes_account_for_every_line_of_both_sides(layers):
    for before, after in zip(layers.stages, layers.stages[1:], strict=False):
        old, new = layers.lines(*before["chunks"]), layers.lines(*after["chunks"])
        assert (after["changes"] is None) == (old == new)
        for lines, marks in ((old, "=~-"), (new, "=~+")) if old != new else ():
            assert sum(n for mark, n in after["changes"] if mark in marks) == len(lines)
    assert [mark for mark, _ in layers.stage("dce")["changes"]] == ["=", "-", "="]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("%0 = a|%1 = b %0", "%0 = c|%1 = a|%2 = b %1", "+=="),  # numbers are no change
        ("%x_1 = a|b %x_1", "%x = a|b %x|c", "==+"),
        ("a %0|b %1", "a %0|b %0", "=~"),  # unless nothing else has changed
        ("a|b|c|d", "b|c|d|a", "-===+"),
        ("a|x|b|x|c", "a|b|x|c", "=-==="),  # the x that is kept is not the first
    ],
)
def test_changes(old, new, expected):
    def side(text):
        return [Listing(lines := text.split("|"), [None] * len(lines), [])]

    assert "".join(mark * count for mark, count in changes(side(old), side(new))) == expected


@pytest.mark.parametrize("target", ["haswell", "sm_80", "gfx1100", "apple7", "webgpu"])
def test_a_launch_has_the_code_that_emit_writes(tmp_path, target):
    page = explore(tmp_path, NEG.format(64), "--target", target, "--no-run")
    (launch,) = page.launches
    emitted = tensmith("emit", page.name, "--target", target).stdout
    assert page.lines(launch["code"]) == [x.rstrip() for x in emitted.splitlines()]
    assert any("loop.neg" in line for line in page.lines(launch["loops"]))


def test_products_that_run_one_code_show_one_code(tmp_path):
    page = explore(tmp_path, PRODUCTS, "--no-run")
    weights = {"v": np.ones((256, 128), "f"), "w": np.ones((768, 192), "f")}
    objects = compile(page.name, constants=weights).executable.objects
    run = [objects[x["kernel"]] for x in page.launches]
    shown = ["\n".join(page.lines(x["code"])).replace(x["kernel"], "") for x in page.launches]
    for codes in run, shown, [x["sharing"] for x in page.launches]:
        assert [*map(codes.index, codes)] == [0, 0, 2]
    first, second, _ = (x["passed"] for x in page.launches)
    assert first.keys() == second.keys() and first != second


def test_the_figures_are_those_of_bench(tmp_path):
    page = explore(tmp_path, FLOW, "--seconds", 0)
    bench = json.loads(tensmith("bench", page.name, "--seconds", 0, "--json").stdout)["launches"]
    for key in ("kernel", "nodes", "runs", "operations", "bytes", "roofline_seconds"):
        assert [x[key] for x in page.launches] == [x[key] for x in bench]
    assert {x["runs"] > 0 for x in page.launches} == {True, False}  # one side of the branch
    assert all((x["seconds"] > 0) == (x["runs"] > 0) for x in page.launches)
    assert page.untimed is None and page.call["seconds"] > 0 and page.call["isRandom"]


def test_edges_lead_through_loops_and_branches(tmp_path):
    page = explore(tmp_path, FLOW, "--no-run")
    names = [x["computes"].split()[0] for x in page.launches] + [x["name"] for x in page.ports]
    reads = {name: [names[x] for x in read] for name, read in zip(names, page.reads, strict=True)}
    assert reads["while"] == ["reduce.max"] and reads["if"] == ["flag"]
    assert reads["neg"] == reads["abs"] == ["mul"] and reads["output0"] == ["neg", "abs"]


@pytest.mark.parametrize(("step", "reader"), [("neg %u", "neg"), ("matmul %u, %u", "for")])
def test_an_edge_leads_from_a_loops_count(tmp_path, step, reader):
    """The first loop runs inside one kernel, which is passed the count as a size."""
    program = f"""func.func @main(%x: tensor<64x64xf32>, %n: tensor<i64>) -> tensor<64x64xf32> {{
      %y = graph.for %i to %n iter_args(%u = %x) {{
        %v = graph.{step}
        graph.yield %v
      }}
      return %y }}"""
    page = explore(tmp_path, program, "--no-run")
    names = [x["computes"] for x in page.launches] + [x["name"] for x in page.ports]
    count = names.index("n")
    assert [x for x, read in zip(names, page.reads, strict=True) if count in read] == [reader]


@pytest.mark.parametrize(
    ("program", "flags", "reason"),
    [
        (NEG.format(4), "--no-run", "--no-run"),
        (NEG.format(4), "--device cuda-sim", "cuda-sim is a simulator"),
        (NEG.format(4), "--device hip-sim", "hip-sim is a simulator"),
        (NEG.format("[n]"), "", "nothing gives n a size"),
        (NEG.format(2**45), "", "memory"),
        (WEIGHTED, "", "the constants lack 1 parameter"),
        (GATHER, "", "a call on random inputs fails.*out of range"),
        (ENDLESS, "", "has not ended after"),
    ],
)
def test_a_page_says_why_it_has_no_times(tmp_path, monkeypatch, program, flags, reason):
    if program is ENDLESS:
        monkeypatch.setattr(command, "_PATIENCE", 0.05)
    page = explore(tmp_path, program, *flags.split())
    assert re.search(reason, page.untimed) and page.call is None
    assert page.launches and not any("seconds" in launch for launch in page.launches)


def test_a_software_gpu_gives_no_times(tmp_path, webgpu):
    page = explore(tmp_path, NEG.format(4), "--device", "webgpu", "--seconds", 0)
    if "llvmpipe" in webgpu.name:
        assert "software" in page.untimed and page.call is None
    else:
        assert (page.call is None) == webgpu.is_software


def test_bench_says_that_a_gpu_is_software(webgpu):
    timed = tensmith("bench", "-", "--device=webgpu", "--seconds=0", "--json", input=NEG.format(4))
    assert ("GPU is software" in timed.stderr) == webgpu.is_software
    assert json.loads(timed.stdout)["call_seconds"] > 0


def test_sizes_come_from_dim_or_from_an_input(tmp_path):
    np.save(tmp_path / "x.npy", np.ones(5, "f"))
    fixed = explore(tmp_path, NEG.format("[n]"), "--dim", "n=7", "--seconds", 0)
    assert fixed.call["sizes"] == {"n": 7}
    given = explore(tmp_path, NEG.format("[n]"), "--input", f"x={tmp_path}/x.npy", "--seconds", 0)
    assert given.call["sizes"] == {"n": 5} and not given.call["isRandom"]
    assert given.launches[0]["bytes"] == 40


@pytest.mark.parametrize(
    ("program", "flags", "message"),
    [
        (NEG.format(4).replace("neg", "nge"), (), "graph.nge"),
        (NEG.format(4), ("--input", "x=absent.npy"), "cannot read argument 'x'"),
        (NEG.format(4), ("--passes", "fuze"), "unknown pass"),
        (NEG.format(4), ("--provider", "only:nobody"), "nobody"),
    ],
)
def test_a_refusal_leaves_the_page_that_was_there(tmp_path, program, flags, message):
    (page := tmp_path / "page.html").write_text("earlier")
    assert message in tensmith("explore", "-", "-o", page, *flags, input=program, status=1).stderr
    assert page.read_text() == "earlier"


def test_passes_come_before_the_pipeline_and_are_timed_with_it(tmp_path):
    loss = NEG.format(4).replace("neg %x", "reduce_sum %x {keepdims = false}")
    loss = loss.replace("-> tensor<4xf32>", "-> tensor<f32>")
    page = explore(tmp_path, loss, "--passes", "grad{wrt=x}", "--seconds", 0)
    assert [stage["name"] for stage in page.stages[:3]] == ["input", "grad", "inline"]
    assert any("4xf32" in launch["result"] and launch["runs"] for launch in page.launches)


def test_a_saved_program_has_its_graph_and_times(tmp_path):
    (source := tmp_path / "layers.mlir").write_text(LAYERS)
    tensmith("build", source, "-o", saved := tmp_path / "layers.tsm")
    page = explore(tmp_path, saved, "--seconds", 0)
    assert page.stages == [] and all(launch["seconds"] > 0 for launch in page.launches)
    assert page.reads[:3] == [[3, 4], [0, 4], [1, 4]]
    assert [row[1] for row in page.files[0]["rows"]] == LAYERS.splitlines()


def test_text_as_people_save_it(tmp_path):
    page = explore(tmp_path, "\ufeff" + NEG.format(4).replace("\n", "\r\n"), "--no-run")
    assert [row[1] for row in page.files[0]["rows"]] == NEG.format(4).splitlines()
    tensmith("explore", "-", "-o", page.path, "--no-run", input=NEG.format(4))
    assert Page(page.path).files[0]["rows"] == page.files[0]["rows"]


def test_of_the_files_that_locations_name_only_python_is_read(tmp_path):
    (tmp_path / "model.py").write_text("".join(f"line_{n} = 0\n" for n in range(1, 20)))
    (tmp_path / "private.txt").write_text("not for the page\n")
    located = LAYERS.replace("abs %c", f'abs %c loc("{tmp_path}/model.py":10:1)')
    located = located.replace("exp %a", f'exp %a loc("{tmp_path}/private.txt":1:1)')
    _, python, others = explore(tmp_path, located, "--no-run").files
    assert [row[1] for row in python["rows"]] == [f"line_{n} = 0" for n in range(8, 13)]
    assert [row[1] for row in others["rows"]] == [f"{tmp_path}/private.txt:1"]


@pytest.mark.parametrize("kind", ["model", "hexadecimal", "list"])
def test_a_page_holds_no_weights(tmp_path, kind):
    weights = np.random.default_rng(0).standard_normal(4096, "f")
    if kind == "model":
        pytest.importorskip("onnx", reason="needs onnx: pip install onnx")
        program = odd_model(tmp_path, weights)
    else:
        listed = str(weights.tolist()).replace(", ", ",\n", 3)
        spelled = listed if kind == "list" else f'"0x{weights.tobytes().hex()}"'
        literal = f"constant dense<{spelled}>"
        program = WEIGHTED.replace("4x", "4096x").replace('parameter {name = "w"}', literal)
    page = explore(tmp_path, program, "--no-run")
    assert len(zlib.compress(json.dumps(page.parts).encode())) < weights.nbytes / 2
    assert any(row[2] is not None and "add" in str(row[1]).lower() for row in page.files[0]["rows"])


def test_every_file_of_the_page_is_in_it(layers):
    for file in (Path(page_module.__file__).parent / "web").iterdir():
        assert file.suffix == ".html" or file.read_text("utf-8") in layers.html, file
