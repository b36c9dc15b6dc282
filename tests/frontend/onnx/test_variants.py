"""A variant has the weights and options that its program was compiled with, and shares them."""

import gc
import os
import pickle
import tempfile

import numpy as np
import pytest

import tensmith
from tensmith_dialect.errors import Note
from tests.frontend.onnx.texts import model, normal, onnx

# Enough bytes for a snapshot to be a file.
W, X = normal(512, 520) / 16, normal(3, 512)
# The general variant takes a `z` of as many rows as `x`. One row needs another.
BROADCASTING = "(float[N, 512] x, float[M, 520] z) => (float[?, 520] y) { %s y = Add(p, z) }"
RESHAPING = "(float[N, 512] x, int64[2] to) => (float[?, ?] y) { %s y = Reshape(p, to) }"
GRAPHS = pytest.mark.parametrize("graph", [BROADCASTING, RESHAPING], ids=["general", "none"])


def product(graph=BROADCASTING, w=W):
    return model(graph % "p = MatMul(x, w)", w=w)


def assert_a_variant_has_w(program):
    before, is_reshaped = len(program.variants), program.inputs[-1].name == "to"
    y = program(X, np.array([3, 520]) if is_reshaped else np.zeros((1, 520), "f"))
    assert len(program.variants) == before + 1
    np.testing.assert_allclose(y, X @ W, atol=1e-4)


def overwrite(path):
    """In place, and with the same size and time."""
    status = path.stat()
    with open(path, "r+b") as file:
        file.write(bytes(status.st_size))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


FATES = pytest.mark.parametrize("fate", [overwrite, lambda path: path.write_text(""), os.unlink])


@GRAPHS
@pytest.mark.parametrize("kind", ["array", "strided", "torch"])
def test_the_callers_array_changes(graph, kind):
    w = np.array(W, order="F" if kind == "strided" else "C")
    constants = {"w": pytest.importorskip("torch").from_numpy(w) if kind == "torch" else w}
    program = tensmith.compile(product(graph, 0 * W), constants=constants)
    w[:] = 2
    constants.clear()
    assert_a_variant_has_w(program)


@pytest.mark.parametrize(
    ("z", "options"),
    [
        ("", {}),
        (", float[3, 512] z", {"constants": {"z": X}}),
        (", float[M, 512] z", {"constants": {"z": X}}),
        (", float[M, 512] z", {"constants": {"z": X}, "dims": {"M": 3}}),
    ],
)
def test_a_size_that_a_broadcast_has_pinned_may_be_1(z, options):
    proto = model(f"(float[N, 512] x{z}) => (y) {{ y = Add(x, z) }}", **({} if z else {"z": X}))
    program = tensmith.compile(proto, **options)
    for x in X, X[:1]:
        np.testing.assert_array_equal(program(x), x + X)
    with pytest.raises(tensmith.InputError, match="expected 3 on axis 0"):
        program(X[:2])


@pytest.mark.parametrize(("bound", "taken", "refused"), [(128, 128, 127), (129, 128, 129)])
def test_which_side_of_a_comparison_a_saved_program_takes(bound, taken, refused):
    graph = """(float[N] x) => (y) { n = Size(x)  short = Less(n, bound)
        y = If(short) <then_branch = a() => (p) { p = Neg(x) },
                       else_branch = b() => (q) { q = Concat<axis = 0>(x, x) }> }"""
    with pytest.warns(UserWarning, match="takes only calls with .*N"):
        program = pickle.loads(pickle.dumps(tensmith.compile(model(graph, bound=bound))))
    assert program(np.ones(taken, "f"))[0] == (-1 if taken < bound else 1)
    with pytest.raises(tensmith.InputError, match=f"fails for N = {refused}"):
        program(np.ones(refused, "f"))


def test_a_bound_input_changes():
    to = np.array([-1, 260])
    proto = model(
        "(float[N] x, float[M] z, int64[2] to) => (float[?, ?] y) "
        "{ s = Add(x, z)  y = Reshape(s, to) }"
    )
    program = tensmith.compile(proto, constants={"to": to})
    to[:] = 2, 260 // 2
    assert program(np.ones(520, "f"), np.ones(1, "f")).shape == (2, 260)


@GRAPHS
@FATES
@pytest.mark.parametrize("file", ["m.onnx", "data"])
def test_the_models_file_changes(graph, fate, file, tmp_path, cache):
    apart = {"save_as_external_data": file == "data", "location": "data"}
    onnx.save(product(graph), path := tmp_path / "m.onnx", **apart)
    cold, warm = tensmith.compile(path), tensmith.compile(path)
    fate(tmp_path / file)
    assert_a_variant_has_w(cold)
    assert_a_variant_has_w(warm)


@FATES
@pytest.mark.parametrize("suffix", ["npz", "safetensors", "onnx"])
def test_a_file_of_constants_changes(fate, suffix, tmp_path):
    path = tmp_path / f"w.{suffix}"
    if suffix == "npz":
        np.savez(path, w=W)
    elif suffix == "onnx":
        onnx.save(product(), path)
    else:
        pytest.importorskip("safetensors.numpy").save_file({"w": W}, path)
    program = tensmith.compile(product(w=0 * W), constants=path)
    fate(path)
    assert_a_variant_has_w(program)


@FATES
def test_a_module_outlives_its_file(fate, tmp_path):
    onnx.save(product(), path := tmp_path / "m.onnx")
    module, passed = tensmith.load(path), tensmith.run_passes(path, "cse")
    fate(path)
    assert_a_variant_has_w(tensmith.compile(module, constants={"unused": X}))
    y = tensmith.interpret(passed, {"x": X, "z": np.zeros((3, 520), "f")})
    np.testing.assert_allclose(y, X @ W, atol=1e-4)


def test_the_callers_bytes_change():
    data = bytearray(product().SerializeToString())
    program = tensmith.compile(data)
    data.clear()
    assert_a_variant_has_w(program)


def test_the_callers_options_change():
    dims, settings, modules = {"N": 3}, {"winograd": True}, []
    program = tensmith.compile(product(RESHAPING), dims=dims, settings=settings, modules=modules)
    dims["N"], settings["winograd"] = 4, "perhaps"
    modules.append("no such module")
    assert_a_variant_has_w(program)


@pytest.fixture
def temporary_files(monkeypatch):
    """The folders in which one was asked for. The disk is full."""

    def refuse(dir):
        folders.append(dir)
        raise OSError(28, "No space left on device")

    folders = []
    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    return folders


def test_without_a_disk_the_copy_is_in_memory(tmp_path, temporary_files):
    onnx.save(product(RESHAPING), path := tmp_path / "m.onnx")
    program = tensmith.compile(path)
    overwrite(path)
    assert temporary_files
    assert_a_variant_has_w(program)


@pytest.mark.parametrize(
    "graph",
    [
        "(float[3, 512] x) => (float[3, 520] y) { y = MatMul(x, w) }",
        "(float[N, 512] x) => (float[N, 520] y) { y = MatMul(x, w) }",
        "(int64[N] i, float[M, 520] z) => (float[?, 520] y) { p = Gather(w, i)  y = Add(p, z) }",
    ],
    ids=["fixed", "takes every size", "holds them as they are"],
)
def test_a_program_that_needs_no_copy_makes_none(graph, tmp_path, temporary_files):
    onnx.save(model(graph, w=W), path := tmp_path / "m.onnx")
    program = tensmith.compile(path)
    overwrite(path)
    assert not temporary_files
    if "Gather" in graph:
        np.testing.assert_array_equal(program(np.arange(3), np.zeros((1, 520), "f")), W[:3])
    else:
        np.testing.assert_allclose(program(X), X @ W, atol=1e-4)
        with pytest.raises(tensmith.InputError, match="512"):
            program(X[:, :5])


@pytest.mark.parametrize(
    ("nodes", "w", "is_copied"),
    [
        ("p = MatMul(x, w)", W, False),
        ("t = Transpose(w)  p = MatMul(x, t)", W.T, False),
        ("t = Transpose<perm = [1, 2, 0]>(w)  r = Flatten(t)  p = MatMul(x, r)",
         W.reshape(512, 20, 26).transpose(2, 0, 1), False),
        ("h = Add(w, w)  p = MatMul(x, h)", W / 2, True),
        ("r = Pad(w, crop)  p = MatMul(x, r)", np.c_[W, W], True),
        ("r = Pad(w, shift)  p = MatMul(x, r)", np.c_[W[:, :1], W], True),
    ],
    ids=["packed", "transposed", "three axes", "computed", "cropped", "shifted"],
)  # fmt: skip
def test_a_weight_that_is_only_moved_is_copied_only_for_a_variant(
    nodes, w, is_copied, tmp_path, temporary_files, cache
):
    pads = {"crop": [0, 0, 0, -520], "shift": [0, -1, 0, 0]}
    onnx.save(model(BROADCASTING % nodes, w=w, **pads), path := tmp_path / "m.onnx")
    cold, warm = tensmith.compile(path), tensmith.compile(path)
    overwrite(path)
    assert bool(temporary_files) == is_copied
    assert_a_variant_has_w(cold)
    assert_a_variant_has_w(warm)


@pytest.mark.parametrize(("dtype", "given"), [("float16", "e"), ("float32", "e"), ("float32", "f")])
def test_a_variant_has_a_packed_constants_very_bits(dtype, given):
    w = W.astype(given)
    graph = BROADCASTING.replace("float", "float16") if dtype == "float16" else BROADCASTING
    program = tensmith.compile(product(graph, 0 * W.astype(dtype)), constants={"w": w})
    w[:] = 2
    ys = [program(X.astype(dtype), np.zeros((rows, 520), dtype)) for rows in (3, 1)]
    assert len(program.variants) == 2 and ys[0].tobytes() == ys[1].tobytes()


@pytest.mark.parametrize("device", ["cpu", "cuda-sim"])
@pytest.mark.parametrize(
    ("node", "shape", "winograd"),
    [
        ("Conv<pads = [1, 1, 1, 1]>(x, w)", (18, 16, 3, 3), False),
        ("Conv<pads = [1, 1, 1, 1]>(x, w)", (18, 16, 3, 3), True),
        ("Conv<group = 16>(x, w)", (16, 1, 1, 1), False),
        ("ConvTranspose(x, w)", (16, 5, 1, 1), False),
        ("MatMul(x, w)", (16, 4, 4), False),
        ("Mul(x, w)", (16, 4, 4), False),
    ],
    ids=["conv", "winograd", "depthwise", "transposed", "batched", "unpacked"],
)
def test_a_variant_has_the_weight_in_whatever_form_it_is_held(node, shape, winograd, device):
    graph = f"(float[N, 16, 4, 4] x, float[M, 1, 4, 4] z) => (y) {{ p = {node}  y = Add(p, z) }}"
    w, x, settings = normal(*shape), normal(2, 16, 4, 4), {"winograd": winograd}
    proto = model(graph, w=0 * w)
    program = tensmith.compile(proto, constants={"w": w}, device=device, settings=settings)
    w[:] = 2
    general, special = (program(x, np.zeros((rows, 1, 4, 4), "f")) for rows in (2, 1))
    assert len(program.variants) == 2
    np.testing.assert_array_equal(special, general)


@pytest.mark.parametrize("device", ["cpu", "cuda-sim"])
def test_variants_share_equal_constants(device):
    def live():
        gc.collect()
        census = tensmith.allocation_census()
        return np.array([census["constants"].live, census["device"].live])

    w, x = normal(16, 24), normal(2, 16)
    graph = (
        "(float[2, 16] x, int64[2] to) => (float[?, ?] y) { p = MatMul(x, w) y = Reshape(p, to) }"
    )
    start, program = live(), tensmith.compile(model(graph, w=w), device=device)
    for rows in 1, 2, 3:
        y = program(x, np.array([rows, -1]))
        np.testing.assert_allclose(y, (x @ w).reshape(rows, -1), atol=1e-5)
    (constant,) = {id(c): c for v in program.variants for c in v.executable.constants}.values()
    assert len(program.variants) == 3
    assert (live() - start).tolist() == [constant.nbytes, constant.nbytes * (device != "cpu")]
    del program
    assert (live() == start).all()


def test_constants_that_only_start_alike_are_not_shared():
    graph = """(float[N] x, int64[1] at) => (float[?] y) {
        end = Add(at, length)  part = Slice(w, at, end)  y = Mul(x, part) }"""
    w = np.r_[np.zeros(99), 1, -0.0].astype("f")
    program = tensmith.compile(model(graph, w=w, length=np.array([99])))
    for at in 0, 1, 2:
        y = program(np.ones(99, "f"), np.array([at]))
        assert y.tobytes() == w[at : at + 99].tobytes()


@pytest.mark.filterwarnings("ignore:.*fork", "ignore:the saved program")
def test_a_forked_child_and_a_pickle_have_the_weights(tmp_path):
    onnx.save(product(), path := tmp_path / "m.onnx")
    program = tensmith.compile(path)
    overwrite(path)
    y = pickle.loads(pickle.dumps(program))(X, np.zeros((3, 520), "f"))
    np.testing.assert_allclose(y, X @ W, atol=1e-4)
    if not (child := os.fork()):
        try:
            assert_a_variant_has_w(program)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert_a_variant_has_w(program)


@GRAPHS
def test_a_refusal_says_why_no_variant_was_compiled(graph, monkeypatch):
    def fail(*arguments):
        raise tensmith.CompileError("the real cause", notes=[Note("and its note")])

    program = tensmith.compile(product(graph))
    monkeypatch.setattr("tensmith.driver.compile_program", fail)
    with pytest.raises(tensmith.InputError, match=r"(?s)the real cause.*and its note") as raised:
        assert_a_variant_has_w(program)
    assert isinstance(raised.value.__cause__, tensmith.CompileError)


def test_a_refusal_keeps_its_notes():
    program = tensmith.compile(model("(float[N, K] x) => (y) { y = MatMul(x, w) }", w=W))
    with pytest.raises(tensmith.InputError, match="is pinned"):
        program(X[:, :5])


def test_an_output_that_is_listed_again_has_its_name_before_any_variant():
    program = tensmith.compile(
        model("(float[6] x, int64[1] to) => (float[?] y, float[?] y) { y = Reshape(x, to) }")
    )
    assert [output.name for output in program.outputs] == ["y", "y_1"]


def test_a_modules_weights_cannot_be_changed(tmp_path):
    for w in W, W[:, :8]:
        onnx.save(model("(float[N, 512] x) => (y) { y = MatMul(x, w) }", w=w), tmp_path / "m.onnx")
        with pytest.raises(ValueError, match="read-only"):
            tensmith.load(tmp_path / "m.onnx").weights["w"][:] = 2


def test_timing_and_threads_before_any_variant():
    program = tensmith.compile(product(RESHAPING), threads=3)
    timing = program.timing
    assert timing.total > 0 and timing.kernels_compiled == 0 and program.threads == 3
    assert_a_variant_has_w(program)
    assert program.timing is timing and timing.kernels_compiled + timing.kernels_reused > 0
