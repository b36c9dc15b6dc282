"""The emitted files as a user's host meets them."""

import re
import zlib
from pathlib import Path

import numpy as np
import pytest

import tensmith
from benchmarks.emitted_c import CProgram, build, compile_c, emit
from tensmith.targets import host_cpu
from tensmith_dialect.builder import Builder
from tensmith_dialect.ir import Block, Function, Module, Port, Value
from tensmith_dialect.types import F32, TensorType
from tests.backends.c.compilers import (
    BUILDS,
    CI_ONLY,
    HERE,
    ISO,
    SANITIZED,
    command,
    compiled,
    gcc_for,
)
from tests.support.command import tensmith_
from tests.support.decisions import DECISIONS
from tests.support.native import run, succeeds
from tools.write_reference import DOCS

LOOKUP = """
func.func @main(%ids: tensor<[N]xi64>, %total: tensor<[N]x2xf32> {graph.donate = 1})
    -> (tensor<[N]x2xf32> {graph.name = "rows"}, tensor<[N]x2xf32> {graph.name = "sum"}) {
  %table = graph.parameter {name = "table"} : tensor<5x2xf32>
  %rows = graph.gather %table, %ids
  %sum = graph.add %total, %rows
  return %rows, %sum
}"""
TABLE = np.arange(10, dtype="f").reshape(5, 2)
MESSAGES = """\
'total' is a tensor<[N]x2xf32>: total.shape[0] == N fails for total.shape[0] = 3, N = 2
'ids' has the size -1 on axis 0
the call's sizes overflow 64 bits
'ids' has no data
'total' is written, so it cannot overlap 'ids'
'rows' must have the size 2 on axis 1, not 0
'rows' is written, so it cannot overlap 'total'
only the run gives the size of 'output0', so its data must be null
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("emitted")
    (folder / "lookup.mlir").write_text(LOOKUP)
    (folder / "grow.mlir").write_text(str(DECISIONS["growing"].module()))
    np.savez(folder / "table.npz", table=TABLE)
    for name, more in ("lookup", f"--constants {folder}/table.npz"), ("grow", ""):
        listed = tensmith_(f"emit {folder}/{name}.mlir --format c --name {name} -o {folder} {more}")
        assert [Path(x).suffix for x in listed.stdout.split()] == [".c", ".weights", ".h"]
    return folder


@pytest.mark.parametrize(
    "flags",
    [
        ("cc", *ISO),
        ("gcc", "-O1", *SANITIZED),
        ("gcc", "-O1", "-fsanitize=thread"),
        pytest.param(("clang", "-O1", *SANITIZED), marks=pytest.mark.sampled(CI_ONLY)),
        pytest.param(
            ("clang", "-fsanitize=thread", "-DTENSMITH_THREADS=0"),
            marks=pytest.mark.sampled(CI_ONLY),
        ),
    ],
    ids=" ".join,
)
def test_two_programs_in_one_host(flags, folder, monkeypatch):
    monkeypatch.chdir(folder)
    sources = HERE / "host.c", "lookup.c", "grow.c"
    succeeds(run(*command(*flags), "-pthread", "-I.", *sources, "-lm", "-o", "host"))
    assert succeeds(run("./host")) == MESSAGES


def test_the_manuals_host(tmp_path, monkeypatch):
    def block(page, language):
        return re.search(f"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1]

    monkeypatch.chdir(tmp_path)
    Path("model.mlir").write_text(block("tutorial.md", "mlir"))
    Path("host.c").write_text(block("guide/deployment.md", "c"))
    np.savez("weights.npz", weight=np.ones((10, 64), "f"), bias=np.ones(10, "f"))
    tensmith_("emit model.mlir --constants weights.npz --format c --name model -o out")
    succeeds(run(*command("cc", *ISO), "host.c", "out/model.c", "-lm"))
    assert succeeds(run("./a.out")) == "5 x 10\n"
    Path("out/model.weights").unlink()
    assert run("./a.out").stderr == "cannot read out/model.weights\n"


def test_a_host_in_cpp(folder, monkeypatch):
    monkeypatch.chdir(folder)
    succeeds(run(*command("cc", *ISO), "-c", "lookup.c", "grow.c"))
    sources = "lookup.o", "grow.o", "-xc++", HERE / "host.c"
    succeeds(run(*command("g++", "-std=c++17"), "-pthread", "-I.", *sources, "-o", "host"))
    assert succeeds(run("./host")) == MESSAGES


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("flag", ["-ffast-math", "-Ofast", "-ffinite-math-only"])
def test_fast_math_is_refused(compiler, flag, folder):
    done = run(*command(compiler, flag, "-Wno-deprecated"), "-E", folder / "grow.c")
    assert done.returncode and "needs IEEE 754 arithmetic" in done.stderr


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "flags",
    [
        ("-ffp-contract=fast", "-march=native"),
        ("-funsafe-math-optimizations",),
        ("-freciprocal-math",),
        ("-fno-signed-zeros",),
    ],
    ids=" ".join,
)
def test_what_no_macro_tells_is_found_when_opening(flags):
    host = host_cpu()
    if "-march=native" in flags and host.architecture == "x86_64" and "fma" not in host.requires:
        pytest.skip("needs a CPU with FMA")
    module = tensmith.parse("func.func @main(%x: tensor<f32>) -> tensor<f32> { return %x }")
    with pytest.raises(tensmith.ResourceError, match="changed the arithmetic"):
        compile_c(module, command("clang", "-O1", "-DTENSMITH_VECTORS=0", *flags))


def test_excess_precision_is_refused(folder):
    done = run(*command(gcc_for("x86_64"), "-mfpmath=387"), "-E", folder / "grow.c")
    assert done.returncode and "cannot have excess precision" in done.stderr


@pytest.fixture(scope="module")
def lookup(tmp_path_factory):
    """What loads it with the weights of a file that has these bytes."""
    folder = tmp_path_factory.mktemp("lookup")
    executable = emit(tensmith.parse(LOOKUP), folder, constants={"table": TABLE})
    library = build(folder, command(*BUILDS["iso"]))

    def load(weights):
        (folder / "program.weights").write_bytes(weights)
        return CProgram(executable, library)

    return load, (folder / "program.weights").read_bytes()


def test_the_weights_are_as_the_manual_says(lookup):
    _, weights = lookup
    assert weights[:12] == b"\x89TSW\r\n\x1a\n\1\0\0\0" and len(weights) == 128
    assert int.from_bytes(weights[12:16], "little") == zlib.crc32(weights[64:])
    assert weights[64:104] == TABLE.tobytes()


def flipped(at):
    return lambda data: data[:at] + bytes([data[at] ^ 3]) + data[at + 1 :]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "no weights that Tensmith wrote"),
        (flipped(1), "no weights that Tensmith wrote"),
        (flipped(8), "have version 2, and this code reads version 1"),
        (flipped(16), "written for other code"),
        (flipped(63), "does not end in zeros"),
        (lambda data: data[:-1], "too short"),
        (lambda data: data + b"\0" * 99, "too long"),
        (flipped(70), "checksum is wrong"),
        (flipped(127), "checksum is wrong"),
    ],
)
def test_bad_weights_are_refused(lookup, damage, cause):
    load, weights = lookup
    with pytest.raises(tensmith.ResourceError, match=cause):
        load(damage(weights))


def test_new_weights_need_no_new_code_but_another_program_does(lookup, tmp_path):
    load, _ = lookup
    emit(tensmith.parse(f"\n\n{LOOKUP}"), tmp_path, constants={"table": -TABLE})
    program = load((tmp_path / "program.weights").read_bytes())
    assert program(np.array([4]), np.zeros((1, 2), "f"))[0].tolist() == [[-8, -9]]
    emit(tensmith.parse(LOOKUP.replace("add", "sub")), tmp_path, constants={"table": TABLE})
    with pytest.raises(tensmith.ResourceError, match="written for other code"):
        load((tmp_path / "program.weights").read_bytes())


def test_memory_that_cannot_be_had_is_an_error():
    program = compiled(
        """func.func @main(%n: tensor<i64> {graph.size = "N"}, %x: tensor<f32>) -> tensor<[N]xf32> {
          %y = graph.expand %x {shape = ["N"]}
          return %y
        }"""
    )
    assert program(3, 2.0).tolist() == [2, 2, 2]
    for size, cause in (2**56, "do not fit"), (2**62, "overflow 64 bits"), (-1, "N is a size"):
        with pytest.raises(tensmith.InputError, match=cause):
            program(size, 2.0)


NAMES = [
    *("int", "class", "errno", "linux", "NULL", "int64_t", "wchar_t", "data", "shape", "none"),
    *("x", "X", "x_2", "0", "", "é名", "a*/b/*c", 'a"b\\', "a\nb\\\n", "%s%n%", "??/", "??)", "{}"),
    *("$a ${b}", "program_run", "/* @tensors */", "a\0b", "\ud800", "long" * 2000),
]


def test_names_stay_text(tmp_path):
    b, vector = Builder(), TensorType((2,), F32)
    arguments = [Value(vector) for _ in NAMES]
    b.create("func.return", [b.graph("neg", x) for x in arguments])
    ports = tuple(map(Port, NAMES))
    module = Module.of(Function("main", Block(arguments, b.ops), ports, ports))
    executable = emit(module, tmp_path)
    program = CProgram(executable, build(tmp_path, command(*BUILDS["iso"])))
    given = [np.array([at, 1], "f") for at in range(len(NAMES))]
    assert np.array_equal(program(*given), np.negative(given))
    for at, name in enumerate(NAMES):
        with pytest.raises(tensmith.InputError) as failure:
            program(*given[:at], np.zeros(3, "f"), *given[at + 1 :])
        assert name[:300] in failure.value.message or not name.isprintable()
    (tmp_path / "host.cc").write_text('#include <cerrno>\n#include "program.h"\n')
    succeeds(run(*command("g++"), "-fsyntax-only", tmp_path / "host.cc"))


def test_a_name_that_c_takes_is_kept(tmp_path):
    names = "X", "x", "a.b", "a_b", "x_t", "x_2", "uint8_t"
    b, arguments = Builder(), [Value(TensorType((), F32)) for _ in names]
    b.create("func.return", arguments[:1])
    function = Function("main", Block(arguments, b.ops), tuple(map(Port, names)), (Port("y"),))
    emit(Module.of(function), tmp_path)
    members = re.findall(r"\*data; } (\w+);", (tmp_path / "program.h").read_text())
    assert members == ["x_3", "x", "a_b_2", "a_b", "x_t", "x_2", "input_uint8_t", "y"]


def test_a_program_may_be_called_x(folder, monkeypatch):
    """unistd.h has F_OK, R_OK, W_OK and X_OK."""
    monkeypatch.chdir(folder)
    tensmith_("emit grow.mlir --format c --name x -o .")
    Path("main.c").write_text(
        '#include <unistd.h>\n#include "x.h"\nint main(void) { return !x_open(NULL, 1, NULL); }\n'
    )
    succeeds(run(*command("cc", "-DTENSMITH_VECTORS=0"), "-pthread", "main.c", "x.c", "-lm"))
    succeeds(run("./a.out"))


def test_a_file_name_stays_text(tmp_path):
    path = tmp_path / '%n "??) *\\\n.mlir'
    path.write_text(LOOKUP)
    program = compiled(path, constants={"table": TABLE})
    with pytest.raises(tensmith.InputError, match=re.escape('%n "??) *\\\\n.mlir:5:11: index -6')):
        program(np.array([-6]), np.zeros((1, 2), "f"))


def test_what_cannot_be_emitted_is_refused(folder):
    assert "add -o DIR" in tensmith_(f"emit {folder}/grow.mlir --format c", 2).stderr
    refused = tensmith_(f"emit {folder}/grow.mlir --format c --target sm_80 -o {folder}", 1)
    assert "--format c needs another target" in refused.stderr


@pytest.mark.parametrize("name, taken", [("shm", "shm_open"), ("Exit", "EXIT_SUCCESS")])
def test_a_name_of_the_c_library_is_refused(name, taken, folder):
    refused = tensmith_(f"emit {folder}/grow.mlir --format c --name {name} -o {folder}", 1)
    assert f"would define {taken}" in refused.stderr and not (folder / f"{name}.c").exists()
