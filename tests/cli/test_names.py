"""Names stay data wherever they are written, and files read as people save them."""

import errno
import json
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import tensmith
from tensmith.backends.artifacts import folder
from tensmith.cli import main
from tensmith.cli.job import read_array
from tensmith_dialect.text.literals import print_string
from tests.support.native import cc, succeeds

NAME = '../é\x1b]0;title\x07\x9b2J\u202e [bold red]"; */ &amp; %s {0}\n#error ??/\\'
QUOTED = print_string(NAME)
PROGRAM = f"""
func.func @{QUOTED}(%x: tensor<[Größe]x2xf32> {{graph.name = {QUOTED}}}, %i: tensor<1xi64>)
    -> (tensor<1x2xf32> {{graph.name = {QUOTED}}}) {{
  %row = graph.gather %x, %i loc({QUOTED}:1:2)
  %y = graph.exp %row
  return %y
}}"""
PLAIN = "func.func @main(%x: tensor<2xf32>) -> tensor<2xf32> { return %x }"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    (tmp_path / "dossier à part").mkdir()
    monkeypatch.chdir(tmp_path / "dossier à part")
    Path("odd.mlir").write_text(PROGRAM, encoding="utf-8")
    Path("plain.mlir").write_text(PLAIN)


def tensmith_(*words, status=0):
    """What a terminal would get, which holds nothing that it would obey."""
    result = CliRunner().invoke(main, words, catch_exceptions=False, color=True)
    assert result.exit_code == status, result.output
    shown = (result.stdout + result.stderr).replace("\x1b[31m\x1b[1merror:\x1b[0m", "error:")
    assert re.sub("[\n\t]", "", shown).isprintable()
    assert status or "\n#error" not in shown
    return result.stdout


@pytest.mark.parametrize(
    "line",
    [
        "run",
        "plan",
        "check",
        "opt --all-passes --locations --remarks",
        "emit --format llvm",
        "emit --format mlir",
        "emit --target sm_80",
    ],
)
def test_a_name_is_never_obeyed(line):
    assert tensmith_(*line.split(), "odd.mlir")


def test_an_error_quotes_names_and_source_as_data():
    Path("bad\x1b[2J.mlir").write_text(
        PLAIN.replace("return", "// \x1b[2J\nreturn %y // \x1b[2J\n")
    )
    tensmith_("run", "bad\x1b[2J.mlir", status=1)
    tensmith_("run", "odd.mlir", "--entry", "other", "--input", "y=x.npy", status=1)
    with pytest.raises(tensmith.InputError, match=r"missing 2 arguments: '\.\./é\\x1b\]0;title"):
        tensmith.compile("odd.mlir")()


def test_a_name_comes_back_from_every_format():
    for flags in ((), ("--generic",)):
        assert tensmith.parse(tensmith_("opt", "odd.mlir", *flags)).entry.inputs[0].name == NAME
    assert json.dumps(NAME) in tensmith_("plan", "odd.mlir", "--json")
    tensmith_("emit", "odd.mlir", "--target", "sm_80", "-o", "gpu")
    assert json.loads(Path("gpu/launch.json").read_bytes())["inputs"][0]["name"] == NAME
    assert Path("gpu/kernels.ptx").read_bytes().isascii()
    tensmith_("run", "odd.mlir", "-o", "out.npz")
    assert np.load("out.npz")[NAME].shape == (1, 2)
    labels = re.findall(r'label="((?:[^"\\]|\\.)*)"[,;\]]', tensmith_("plan", "odd.mlir", "--dot"))
    assert any("&amp;amp;" in label and label.endswith("??/\\\\") for label in labels)
    assert os.listdir("..") == ["dossier à part"]


def test_the_header_compiles():
    tensmith_("emit", "odd.mlir", "--format", "obj", "-o", ".")
    succeeds(cc("-Werror", "-fsyntax-only", "-xc", "program.h"))


def test_a_name_that_an_archive_would_cut_is_refused():
    Path("nul.mlir").write_text(PROGRAM.replace(QUOTED, '"a\\00b"'), encoding="utf-8")
    tensmith_("run", "nul.mlir", "-o", "out.npz", status=1)
    assert not Path("out.npz").exists()


def test_an_onnx_models_names():
    onnx = pytest.importorskip("onnx")
    x, y = (onnx.helper.make_tensor_value_info(n, 1, [NAME, 2]) for n in (NAME, f"{NAME}y"))
    weight = onnx.numpy_helper.from_array(np.ones((2, 2), "f"), f"{NAME}w")
    node = onnx.helper.make_node("MatMul", [x.name, weight.name], [y.name], name=NAME)
    opsets = [onnx.helper.make_opsetid("", 20)]
    graph = onnx.helper.make_graph([node], NAME, [x], [y], [weight])
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets), "odd.onnx")
    for line in ("run", "plan", "plan --dot", "emit --format mlir", "emit --format obj -o ."):
        tensmith_(*line.split(), "odd.onnx")
    succeeds(cc("-Werror", "-fsyntax-only", "-xc", "program.h"))
    assert tensmith.parse(tensmith_("opt", "odd.onnx", "--locations")).entry.inputs[0].name == NAME


@pytest.mark.parametrize("encoding", ["cp1252", "mac-roman", "utf-16-le", "utf-16-be"])
def test_text_without_a_byte_order_mark(encoding):
    Path("saved.mlir").write_bytes(f'// un "café\r\n{PLAIN} // é'.encode(encoding))
    assert str(tensmith.load("saved.mlir")) == str(tensmith.parse(PLAIN))


def test_a_program_with_an_8_bit_comment_is_saved_and_cached(cache):
    Path("old.mlir").write_bytes(PLAIN.replace("{", "{ // café\n", 1).encode("cp1252"))
    for _ in "12":
        tensmith.compile("old.mlir").save("old.tsm")
        tensmith_("run", "old.tsm")


def test_tabs_and_paths_with_spaces_and_accents():
    source, x, y = (str(Path.cwd() / name) for name in ("mon modèle.mlir", "é 1.npy", "à 2.npy"))
    Path(source).write_text(PLAIN.replace(" ", "\t"))
    np.save(x, np.float32([1, 2]))
    tensmith_("run", source, "--input", f"x={x}", "-o", y)
    assert np.load(y).tolist() == [1, 2]


def test_arrays_that_cannot_be_read():
    np.save("objects.npy", np.array([{}, {}]))
    Path("pickle.npy").write_bytes(pickle.dumps(np.ones(2, "f")))
    np.savez_compressed("whole.npz", x=np.arange(1000))
    whole = Path("whole.npz").read_bytes()
    Path("damaged.npz").write_bytes(whole[:60] + b"\xff" * 40 + whole[100:])
    Path("header.npy").write_bytes(b"\x93NUMPY\x01\x00\x04\x00{'((")
    Path("empty.npy").touch()
    for name, cause in {
        "objects.npy": "pickled objects",
        "pickle.npy": "not a .npy",
        "empty.npy": "not a .npy",
        ".": "Is a directory",
        "damaged.npz": "",
        "header.npy": "",
    }.items():
        with pytest.raises(tensmith.InputError, match=f"cannot read argument 'x'.*{cause}"):
            read_array("x", name)


def test_an_object_file_never_stands_beside_another_programs_header(monkeypatch):
    def full(path, mode):
        if path.suffix == ".h":
            raise OSError(errno.ENOSPC, "No space left on device")
        return open(path, mode)

    tensmith_("emit", "plain.mlir", "--format", "obj", "-o", ".")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    monkeypatch.setattr(folder, "open", full, raising=False)
    tensmith_("emit", "odd.mlir", "--format", "obj", "-o", ".", status=1)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /dev/full")
def test_standard_output_that_is_full_or_has_another_encoding():
    def opt(stdout):
        command = [sys.executable, "-m", "tensmith", "opt", "odd.mlir"]
        environment = os.environ | {"PYTHONIOENCODING": "koi8-r"}
        return subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, env=environment)

    assert opt(subprocess.PIPE).stdout.decode() == str(tensmith.load("odd.mlir"))
    with open("/dev/full", "wb") as full:
        done = opt(full)
    assert done.returncode == 1
    assert done.stderr == b"error: cannot write the output: No space left on device\n"
