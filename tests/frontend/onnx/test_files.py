"""Model files, their weights, and the commands on them."""

import ctypes
import hashlib
import importlib
import json
import os
import sys

import numpy as np
import pytest
from click.testing import CliRunner

import tensmith
from tensmith.cli import main
from tensmith_runtime.mapping import map_file
from tests.frontend.onnx.texts import model, normal, onnx

Translation = pytest.importorskip("tensmith.frontend.onnx.translate").Translation

W, X = normal(24, 40), normal(3, 24)


def dense():
    graph = "(float[N, 24] x) => (float[N, 40] y) { p = MatMul(x, w)  y = Add(p, b) }"
    return model(graph, w=W, b=np.float32(0.5))


@pytest.fixture
def path(tmp_path):
    onnx.save(dense(), tmp_path / "dense.onnx")
    return tmp_path / "dense.onnx"


def with_external_data(folder, location="weights.bin"):
    """The data lies in weights.bin, whatever the model says."""
    folder.mkdir(parents=True, exist_ok=True)
    proto = dense()
    (folder / "weights.bin").write_bytes(b"odd" + W.tobytes())
    onnx.external_data_helper.set_external_data(proto.graph.initializer[0], location, 3, W.nbytes)
    proto.graph.initializer[0].ClearField("raw_data")
    (folder / "dense.onnx").write_bytes(proto.SerializeToString())
    return folder / "dense.onnx"


def assert_dense(y, w=W, b=0.5):
    np.testing.assert_allclose(y, X @ w + b, atol=1e-5)


def test_a_model_loads_in_a_process_that_locks_its_memory(path, monkeypatch):
    def locked(file):
        mapping = map_file(file)
        address = ctypes.c_void_p(np.frombuffer(mapping, np.uint8).ctypes.data)
        if ctypes.CDLL(None).mlock(address, ctypes.c_size_t(len(mapping))):
            pytest.skip("this process may lock no memory")
        return mapping

    monkeypatch.setattr("tensmith.frontend.onnx.files.map_file", locked)
    assert_dense(tensmith.compile(path)(X))


def test_a_warm_cache_spares_the_import_until_something_that_it_read_changes(
    tmp_path, cache, monkeypatch
):
    graph = "(float[N, 24] x) => (float[N, 40] y) { p = MatMul(x, w)  y = Add(p, b) }"
    path, imports, translate = tmp_path / "dense.onnx", [], Translation.module
    monkeypatch.setattr(Translation, "module", lambda x: imports.append(x) or translate(x))

    def imports_for(w, b, graph=graph, **options):
        """Only the file of weights changes with `w` and `b`."""
        (tmp_path / "weights").unlink(missing_ok=True)
        proto, where = model(graph, w=w, b=np.float32(b)), {"location": "weights"}
        onnx.save(proto, path, save_as_external_data=True, size_threshold=0, **where)
        imports.clear()
        assert_dense(tensmith.compile(path, **options)(X), w, -b if "Sub" in graph else b)
        return len(imports)

    assert [imports_for(W, 0.5), imports_for(W, 0.5), imports_for(2 * W, 0.5)] == [1, 0, 0]
    assert [imports_for(W, 1.5), imports_for(W, 1.5)] == [1, 0]  # a small weight is a literal
    assert imports_for(W, 1.5, graph.replace("Add", "Sub")) == 1
    assert imports_for(W, 1.5, dims={"N": 3}) == imports_for(W, 1.5, profile="reproducible") == 1
    assert_dense(tensmith.compile(path, constants={"b": np.float32(4)})(X), b=4)
    with pytest.raises(tensmith.CompileError, match="other"):
        tensmith.compile(path, entry="other")
    cache.clear(with_tuning=False)
    assert not [*cache.path.iterdir()]


def test_the_text_leaves_the_weights_out_and_the_module_brings_them(path):
    module = tensmith.load(path)
    assert 'graph.parameter {name = "w"} : tensor<24x40xf32>' in str(module)
    assert len(str(module)) < W.nbytes / 4
    assert_dense(tensmith.compile(module)(X))
    assert_dense(tensmith.interpret(tensmith.run_passes(module, "inline,bind,cse"), {"x": X}))
    assert_dense(tensmith.interpret(tensmith.parse(str(module)), {"x": X}, constants=path))


def test_a_rewritten_module_is_not_imported_again(path):
    def subtract(b, op, operands):
        return b.graph("sub", *operands) if op.name == "graph.add" else None

    changed = tensmith.rewrite_graphs(tensmith.load(path), subtract)
    assert_dense(tensmith.interpret(changed, {"x": X}), b=-0.5)


def test_constants_replace_weights_of_any_size(path):
    constants = {"w": 2 * W, "b": np.float32(3)}
    assert_dense(tensmith.interpret(path, {"x": X}, constants=constants), 2 * W, 3)
    with pytest.raises(tensmith.CompileError, match="the constant 'w': expected tensor<24x40xf32>"):
        tensmith.compile(path, constants={"w": W.T})


def test_a_file_that_is_written_to_during_a_compilation_stops_it(path, monkeypatch):
    translate = Translation.module
    monkeypatch.setattr(Translation, "module", lambda x: (translate(x), path.write_text(""))[0])
    with pytest.raises(tensmith.CompileError, match="has changed while the model was being read"):
        tensmith.compile(path)


@pytest.mark.parametrize("rows", [4, 24], ids=["parsed", "mapped"])
@pytest.mark.parametrize("place", [None, "DEFAULT", "EXTERNAL"])
@pytest.mark.parametrize("entries", [{}, {"location": "gone", "offset": "7", "checksum": "0"}])
def test_a_tensor_that_was_once_external(path, rows, place, entries):
    proto = model(f"(float[3, {rows}] x) => (float[3, 40] y) {{ y = MatMul(x, w) }}", w=W[:rows])
    tensor = proto.graph.initializer[0]
    if place:
        tensor.data_location = getattr(tensor, place)
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=value)
    path.write_bytes(proto.SerializeToString())
    for source in path, proto:
        y = tensmith.interpret(source, {"x": X[:, :rows]})
        np.testing.assert_allclose(y, X[:, :rows] @ W[:rows], atol=1e-5)


@pytest.mark.parametrize("form", ["model.pb", "model", "model.mlir", bytes, bytearray, memoryview])
def test_a_model_is_known_by_its_content(path, form):
    text = tensmith.parse(str(tensmith.load(path)))
    source = form(path.read_bytes()) if callable(form) else path.rename(path.with_name(form))
    assert_dense(tensmith.compile(source)(X))
    assert_dense(tensmith.interpret(tensmith.load(source), {"x": X}))
    assert_dense(tensmith.interpret(text, {"x": X}, constants=source))
    assert_dense(tensmith.interpret(text, {"x": X}, constants=[{"w": 2 * W}, source]))


def test_bytes_that_cannot_be_a_model(tmp_path):
    with pytest.raises(tensmith.CompileError, match="is not an ONNX model"):
        tensmith.compile(b"func.func @main() { return }")
    with pytest.raises(tensmith.CompileError, match="needs the model's path"):
        tensmith.compile(with_external_data(tmp_path).read_bytes())


def test_external_data_at_an_odd_offset(tmp_path):
    assert_dense(tensmith.compile(with_external_data(tmp_path))(X))


def test_a_stated_checksum_is_checked(tmp_path):
    path, data = with_external_data(tmp_path), tmp_path / "weights.bin"
    proto = onnx.load(path, load_external_data=False)
    checksum = hashlib.sha1(data.read_bytes()).hexdigest()
    proto.graph.initializer[0].external_data.add(key="checksum", value=checksum)
    path.write_bytes(proto.SerializeToString())
    tensmith.load(path)
    data.write_bytes(b"odd" + (2 * W).tobytes())
    with pytest.raises(tensmith.CompileError, match=f"the model says {checksum}"):
        tensmith.load(path)


def test_a_file_for_each_tensor_holds_no_descriptor(tmp_path):
    weights = {f"w{n}": np.full(2, n, "f") for n in range(40)}
    proto = model(f"(float[2] x) => (float[2] y) {{ y = Sum(x, {', '.join(weights)}) }}", **weights)
    apart = {"save_as_external_data": True, "all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(proto, tmp_path / "sum.onnx", **apart)
    before, module = len(os.listdir("/dev/fd")), tensmith.load(tmp_path / "sum.onnx")
    assert len(os.listdir("/dev/fd")) <= before and len(os.listdir(tmp_path)) == 41
    assert tensmith.interpret(module, {"x": np.zeros(2, "f")}).tolist() == [780, 780]


def test_a_link_that_leads_to_itself(tmp_path):
    (tmp_path / "loop.bin").symlink_to("loop.bin")
    with pytest.raises(tensmith.CompileError, match="there is no such file"):
        tensmith.load(with_external_data(tmp_path, "loop.bin"))


def test_functions_that_double_at_each_level():
    def call(level, x, y):
        return onnx.helper.make_node(
            f"F{level}" if level else "Neg", [x], [y], domain="my" * bool(level)
        )

    proto = model("(float[2] x) => (float[2] y) { y = my.F40(x) }")
    proto.opset_import.add(domain="my", version=1)
    for level in range(40):
        nodes = [call(level, "x", "t"), call(level, "t", "y")]
        proto.functions.add(
            domain="my", name=f"F{level + 1}", input=["x"], output=["y"], node=nodes
        )
    with pytest.raises(tensmith.CompileError, match="more than 1000000 nodes once inlined"):
        tensmith.load(proto)


def test_a_model_and_its_data_may_both_be_links_as_in_a_hubs_cache(tmp_path):
    with_external_data(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in ("dense.onnx", "weights.bin"):
        (tmp_path / "snapshot" / name).symlink_to(tmp_path / "blobs" / name)
    assert_dense(tensmith.interpret(tmp_path / "snapshot" / "dense.onnx", {"x": X}))


OWN, SHARED = "hub/models--a--b/blobs", "hub/blobs"


def in_a_hub_cache(root, model_in, data_in, location="weights.bin"):
    """A snapshot links to its repository's blobs, which may link to those that all share."""
    path = with_external_data(root / "hub/models--a--b/snapshots/0/onnx", location)
    for file, folder in (path, model_in), (path.with_name("weights.bin"), data_in):
        blob, own = root / folder / f"{file.stem}-blob", root / OWN / file.stem
        for each in blob, own:
            each.parent.mkdir(parents=True, exist_ok=True)
        own.symlink_to(file.rename(blob))
        file.symlink_to(os.path.relpath(own, file.parent))
    return path


@pytest.mark.parametrize("model_in", [OWN, f"{SHARED}/1a"])
@pytest.mark.parametrize("data_in", [OWN, f"{SHARED}/2b"])
def test_a_hubs_blobs_may_lie_in_several_folders(tmp_path, model_in, data_in):
    assert_dense(tensmith.interpret(in_a_hub_cache(tmp_path, model_in, data_in), {"x": X}))


@pytest.mark.parametrize(
    ("data_in", "location"),
    [
        ("hub", "weights.bin"),
        ("blobs/2b", "weights.bin"),
        ("hub/models--c--d/blobs", "weights.bin"),
        (f"{SHARED}/2b", "../../../../blobs/2b/weights-blob"),
        (f"{SHARED}/2b", "{root}/hub/blobs/2b/weights-blob"),
    ],
)
def test_a_hubs_cache_opens_no_other_way_out(tmp_path, data_in, location):
    path = in_a_hub_cache(tmp_path, f"{SHARED}/1a", data_in, location.format(root=tmp_path))
    with pytest.raises(tensmith.CompileError, match="outside the model's folder"):
        tensmith.load(path)


@pytest.mark.parametrize(
    ("location", "cause"),
    [
        ("gone.bin", "there is no such file"),
        ("short.bin", "the file has 5 bytes"),
        ("empty.bin", "the file has 0 bytes"),
        ("../other/weights.bin", "outside the model's folder"),
        ("{other}/weights.bin", "outside the model's folder"),
        ("link.bin", "outside the model's folder"),
    ],
)
def test_external_data_that_cannot_be_used(tmp_path, location, cause):
    other = with_external_data(tmp_path / "other").parent
    path = with_external_data(tmp_path / "model", location.format(other=other))
    path.with_name("short.bin").write_bytes(b"short")
    path.with_name("empty.bin").touch()
    path.with_name("link.bin").symlink_to(other / "weights.bin")
    with pytest.raises(tensmith.CompileError, match=f"cannot read 'w' from .*{cause}"):
        tensmith.load(path)


def test_external_data_needs_a_path(tmp_path):
    proto = onnx.load(with_external_data(tmp_path), load_external_data=False)
    with pytest.raises(tensmith.CompileError, match="needs the model's path"):
        tensmith.load(proto)


def test_a_file_cut_anywhere_is_refused(path):
    data = path.read_bytes()
    for length in (*range(60), *range(60, len(data), 97), len(data) - 1):
        path.write_bytes(data[:length])
        with pytest.raises(tensmith.CompileError, match=r"truncated|not a whole ONNX model"):
            tensmith.load(path)


def test_a_damaged_file_is_refused_or_read_but_crashes_nothing(path):
    data, random, refused = path.read_bytes(), np.random.default_rng(0), 0
    structure = [*range(data.index(W.tobytes())), *range(len(data) - 90, len(data))]
    for position in structure:
        path.write_bytes(data[:position] + random.bytes(1) + data[position + 1 :])
        try:
            str(tensmith.load(path))
        except tensmith.CompileError:
            refused += 1
    assert refused > len(structure) / 2


def test_a_missing_package_gives_its_install_command(path, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("tensmith.") and ".onnx" in name]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(tensmith.ResourceError, match="pip install onnx"):
        tensmith.load(path)
    with pytest.raises(tensmith.ResourceError, match="pip install onnx"):
        importlib.import_module("tensmith.onnx.backend")


def command(*arguments, input=None):
    result = CliRunner().invoke(main, list(map(str, arguments)), input)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_the_commands_take_a_model(path, tmp_path):
    np.save(tmp_path / "x.npy", X)
    given = ("--input", f"x={tmp_path / 'x.npy'}", "-o", tmp_path / "y.npz")
    command("run", path, *given)
    assert_dense(np.load(tmp_path / "y.npz")["y"])
    (tmp_path / "dense.mlir").write_text(command("opt", path))
    command("run", tmp_path / "dense.mlir", "--constants", path, *given)
    assert_dense(np.load(tmp_path / "y.npz")["y"])
    assert "tensor<5x40xf32>" in command("run", path, "--dim", "N=5")
    assert "matmul" in [g["op"] for g in json.loads(command("plan", path, "--json"))["groups"]]
    assert "ok: " in command("check", path)
    assert "launch.json" in command("emit", path, "--target", "sm_80", "-o", tmp_path / "ptx")


def test_the_commands_take_a_model_under_any_name_or_from_a_pipe(path, tmp_path):
    np.save(tmp_path / "x.npy", X)
    path, text, y = path.rename(tmp_path / "dense.pb"), tmp_path / "dense.mlir", tmp_path / "y.npz"
    text.write_text(command("opt", path))
    for source in [path], [text, "--constants", path], ["-"]:
        y.unlink(missing_ok=True)
        given = ("--input", f"x={tmp_path / 'x.npy'}", "-o", y)
        command("run", *source, *given, input=path.read_bytes())
        assert_dense(np.load(y)["y"])


def test_a_command_specializes_on_the_inputs_that_it_is_given(tmp_path):
    path = tmp_path / "reshape.onnx"
    onnx.save(model("(float[6] x, int64[2] to) => (float[?, ?] y) { y = Reshape(x, to) }"), path)
    np.save(tmp_path / "to.npy", [3, -1])
    assert "tensor<3x2xf32>" in command("run", path, "--input", f"to={tmp_path / 'to.npy'}")
    result = CliRunner().invoke(main, ["opt", str(path)])
    assert result.exit_code == 1 and "depends on the value of 'to'" in result.output
