"""Each remark is made to appear, beside a neighbour that has none."""

import json
from dataclasses import replace

import pytest
from click.testing import CliRunner

import tensmith
from benchmarks.lint import SHAPES, lint_of
from tensmith.audit.lint.remarks import lint
from tensmith.backends.cuda.ptxas import find_ptxas
from tensmith.cli import main
from tensmith.driver import outline_module
from tensmith.options import Options
from tensmith.targets import TARGETS
from tests.runtime.cuda.sim.launching import kernel


def function(arguments, result, *lines):
    return f"func.func @main({arguments}) -> {result} {{\n" + "\n".join(lines) + "\nreturn %y\n}"


NEGATE = function("%x: tensor<[N]xf32>", "tensor<[N]xf32>", "%y = graph.neg %x")
GATHER = function(
    "%x: tensor<100000xf32>, %at: tensor<[N]xi32>",
    "tensor<[N]xf32>",
    "%y = graph.gather %x, %at {axis = 0}",
)


def outline(text, target="sm_80"):
    return outline_module(tensmith.parse(text), Options(machine=target))


def linted(executable, **call):
    return lint(executable, TARGETS[executable.target], call)


def kinds(executable, **call):
    return [remark.kind for remark in linted(executable, **call).remarks]


def with_launch(executable, **changes):
    return replace(executable, launches=(replace(executable.launches[0], **changes),))


def with_code(body):
    """A program whose kernel is this PTX."""
    program = with_launch(outline(NEGATE), kernel="k", sizes=(), threads=32, tasks=1000)
    return replace(program, code=kernel(body).encode())


@pytest.fixture(autouse=True)
def without_ptxas(monkeypatch):
    monkeypatch.setattr("tensmith.backends.cuda.lint.find_ptxas", lambda: None)


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_much_work_on_few_blocks_is_idle(target):
    program = outline(NEGATE, target)
    assert kinds(program, N=10**8) == []
    assert kinds(with_launch(program, tasks=2), N=10**4) == []
    (remark,) = linted(with_launch(program, tasks=2), N=10**8).remarks
    assert (remark.kind, remark.launches) == ("idle", [0])
    assert f"2 blocks for {TARGETS[target].multiprocessors} multiprocessors" in remark.message
    assert kinds(with_launch(program, tasks=TARGETS[target].multiprocessors), N=10**8) == []


@pytest.mark.parametrize(("step", "expected"), [(1, []), (2, ["uncoalesced"])])
def test_a_strided_load_is_uncoalesced(step, expected):
    body = f"mad.wide.u32 %d1, %r0, {4 * step}, %xs; ld.global.u32 %r1, [%d1+4];"
    assert kinds(with_code(body)) == expected


def test_a_gather_by_data_is_not_blamed():
    report = linted(outline(GATHER), N=10**6)
    assert report.remarks == []
    assert [x.split(",")[0] for x in report.unchecked] == ["spills"]


@pytest.mark.parametrize(("pitch", "expected"), [(28, []), (32, ["bank-conflicts"])])
def test_a_column_of_a_tile_conflicts_unless_its_pitch_is_odd(pitch, expected):
    body = f"mov.u32 %r2, tile; mad.lo.u32 %r2, %t, {pitch}, %r2; st.shared.u32 [%r2], 0;"
    assert kinds(with_code(body)) == expected


@pytest.mark.skipif(find_ptxas() is None, reason="needs ptxas")
@pytest.mark.parametrize(("live", "expected"), [(8, []), (80, ["spills"])])
def test_more_values_than_registers_spill(live, expected, monkeypatch):
    monkeypatch.undo()
    loads = (f"ld.volatile.global.u32 %v{n}, [%x+{128 * n}];" for n in range(live))
    stores = (f"st.volatile.global.u32 [%y], %v{n};" for n in range(live))
    program = with_code("\n".join([f".reg .b32 %v<{live}>;", *loads, *stores]))
    code = program.code.replace(b"second) {", b"second) .maxnreg 32 {")
    assert kinds(replace(program, code=code)) == expected


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("again: bra again;", "after the first 20,000 instructions"),
        ("trap;", "cannot run on zeros"),
    ],
)
def test_it_says_what_it_could_not_check(body, reason):
    access, spills = linted(with_code(body)).unchecked
    assert reason in access
    assert "pip install nvidia-cuda-nvcc" in spills


def test_open_sizes_are_assumed_large_within_the_guards():
    report = linted(outline(NEGATE))
    assert (report.sizes, report.assumed) == ({"N": 1 << 24}, ["N"])
    limited = function(
        "%table: tensor<600xf32>, %x: tensor<[T]xf32>",
        "tensor<[T]xf32>",
        '%first = graph.slice %table {starts = [0], ends = ["T"]}',
        "%y = graph.add %first, %x",
    )
    assert linted(outline(limited)).sizes == {"T": 512}
    with pytest.raises(tensmith.InputError, match="fails for T = 601"):
        linted(outline(limited), T=601)
    with pytest.raises(tensmith.InputError, match="no symbolic size 'M'"):
        linted(outline(NEGATE), M=3)


def test_plan_shows_the_remarks(tmp_path):
    column = function(
        "%x: tensor<[N]x8xf32>",
        "tensor<[N]x1xf32>",
        '%y = graph.slice %x {starts = [0, 0], ends = ["N", 1]}',
    )
    (path := tmp_path / "column.mlir").write_text(column)

    def plan(flags):
        return CliRunner().invoke(main, ["plan", str(path), *flags.split()])

    shown = plan("--target sm_80").output
    assert "uncoalesced" in shown
    assert "lint: assumed N = 2097152" in shown
    small = json.loads(plan("--target sm_80 --at N=10 --json").stdout)["lint"]
    assert (small["sizes"], small["assumed"], small["remarks"]) == ({"N": 10}, [], [])
    assert json.loads(plan("--target sm_80 --no-lint --json").stdout)["lint"] is None
    assert "only for a GPU" in plan("--at N=10").output


def recurrence(step):
    return function(
        "%x: tensor<[T]x[D]xf32>",
        "tensor<1x[D]xf32>",
        '%n = graph.size {of = "T"}',
        "%zeros = graph.constant dense<0.0> : tensor<1x[D]xf32>",
        "%y = graph.for %t to %n iter_args(%h = %zeros) {",
        "%v = graph.dynamic_slice %x, %t {size = 1}",
        step,
        "graph.yield %next\n}",
    )


def test_a_program_with_few_recurrences_gets_a_note_and_no_remark():
    program = outline(recurrence("%next = graph.fma %h, 0.9, %v"), "gfx942")
    report = linted(program, T=10**6, D=16)
    assert (report.remarks, [x.kind for x in report.notes]) == ([], ["serial"])
    assert "only 16 recurrences" in report.notes[0].message
    assert linted(program, T=10, D=16).notes == []
    crowded = linted(with_launch(program, tasks=1), T=10**6, D=128)
    assert ([x.kind for x in crowded.remarks], crowded.notes) == (["idle"], [])


def test_work_that_waits_for_no_earlier_step_is_still_idle():
    program = outline(recurrence("%e = graph.exp %v\n%next = graph.add %h, %e"), "gfx942")
    assert kinds(program, T=10**6, D=16) == ["idle"]


def test_the_chains_of_a_split_product_are_not_the_programs_own():
    body = "%turned = graph.transpose %x\n%y = graph.matmul %turned, %x"
    report = linted(
        outline(function("%x: tensor<[N]x3xf32>", "tensor<3x3xf32>", body), "gfx942"), N=10**8
    )
    assert ({x.kind for x in report.remarks}, report.notes) == ({"idle"}, [])


def test_the_sweep_gives_each_program_its_sizes():
    assert lint_of(SHAPES["outer_sum"], "sm_80").sizes == {"M": 3000, "N": 1000}


@pytest.mark.parametrize("name", ["histogram", "outer_sum"])
def test_shapes_that_once_left_the_device_idle_are_clean(name):
    assert lint_of(SHAPES[name], "sm_80").remarks == []


@pytest.mark.parametrize(
    ("type", "body"),
    [
        ("256x1024xcomplex<f32>", "%y = graph.fft %x"),
        ("512x256xcomplex<f64>", "%y = graph.fft %x"),
        ("4096x8xcomplex<f32>", "%y = graph.fft %x"),
        ("1024x60xcomplex<f32>", "%y = graph.fft %x"),
        ("512x512xf32", "%y, %order = graph.sort %x"),
        (
            "[N]x[M]xf64",
            "%left = graph.pad %x {axes = [1], pads = [1, -1]}\n%y = graph.add %x, %left",
        ),
    ],
)
def test_recipes_that_permute_or_shift_are_clean(type, body):
    assert kinds(outline(function(f"%x: tensor<{type}>", f"tensor<{type}>", body))) == []
