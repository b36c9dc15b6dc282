"""Scatters apply repeated indices in order, however the work is shared, and check every index."""

import numpy as np
import pytest

import tensmith
from tests.support.bits import assert_same_bits
from tests.support.programs import module_of


def scatter(kind, rows, width="", element="f32"):
    x, updates = f"{rows}x{width}{element}", f"[E]x{width}{element}"
    body = f'%y = graph.scatter %x, %i, %u {{kind = "{kind}"}}; return %y'
    return module_of(body, x, x=x, i="[E]xi64", u=updates)


def drawn(rows, count, *width, dtype=np.float32):
    """Skewed indices, half of them negative, and updates whose sum shows their order."""
    rng = np.random.default_rng(count)
    index = rng.zipf(1.2, count) % rows - rows * rng.integers(2, size=count)
    x, updates = (rng.standard_normal((n, *width)) * 100 for n in (rows, count))
    return {"x": x.astype(dtype), "i": index, "u": updates.astype(dtype)}


def families(program):
    return [launch["kernel"][4:].rstrip("0123456789") for launch in program.plan["launches"]]


@pytest.mark.parametrize(("kind", "slot"), [("add", 23), ("replace", 12)])
def test_repeats_apply_in_order(kind, slot, device):
    repeats = 4096 if device == "cpu" else 9
    program = tensmith.compile(scatter(kind, 5, "16x"), device=device)
    updates = np.tile(np.float32([9, 10, 11, 12])[:, None], (repeats, 16))
    y = program(np.zeros((5, 16), "f"), np.tile([4, 3, 1, 1], repeats), updates)
    assert (y[1] == slot * (repeats if kind == "add" else 1)).all() and not y[[0, 2]].any()


@pytest.mark.parametrize(
    ("rows", "count", "width"),
    [(1000, 9001, 35), (300_000, 100_003, 1), (7, 300, 2100)],
    ids=["rows", "elements", "columns"],
)
def test_threads_change_no_bit(rows, count, width):
    module, inputs = scatter("add", rows, f"{width}x"), drawn(rows, count, width)
    expected = tensmith.interpret(module, inputs)
    for threads in (1, 3):
        assert_same_bits(tensmith.compile(module, threads=threads).run(inputs), expected)


@pytest.mark.parametrize(("kind", "element", "dtype"), [("add", "i32", "i"), ("min", "f32", "f")])
def test_a_histogram_fills_private_tables(kind, element, dtype, device):
    module = scatter(kind, 50, "", element)
    program = tensmith.compile(module, device=device)
    last = ["scatter", "reduction"] if device == "cpu" else ["scatter"]  # a block has its table
    assert families(program)[-len(last) :] == last
    for count in (0, 70_001 if device == "cpu" else 2051):
        inputs = drawn(50, count, dtype=dtype)
        assert_same_bits(program.run(inputs), tensmith.interpret(module, inputs))


def test_messages_are_never_stored(device):
    module = module_of(
        "%sent = graph.gather %x, %source; %u = graph.mul %sent, %w;"
        '%y = graph.scatter %x, %i, %u {kind = "add"}; return %y',
        "40x19xf32",
        x="40x19xf32",
        source="300xi64",
        i="300xi64",
        w="300x1xf32",
    )
    inputs = drawn(40, 300, 19)
    inputs |= {"source": inputs["i"][::-1], "w": inputs.pop("u")[:, :1]}
    program = tensmith.compile(module, device=device)
    assert_same_bits(program.run(inputs), tensmith.interpret(module, inputs))
    assert program.plan["workspace_bytes"] < 300 * 19 * 4


@pytest.mark.parametrize("name", ["scatter_elements", "gather_elements"])
def test_a_broadcast_index_moves_whole_rows(name, device):
    operands, result = ("%x, %all, %u", "40") if name[0] == "s" else ("%x, %all", "300")
    module = module_of(
        "%column = graph.unsqueeze %i {axes = [1]};"
        "%all = graph.broadcast %column {shape = [300, 19]};"
        f"%y = graph.{name} {operands}; return %y",
        f"{result}x19xf32",
        x="40x19xf32",
        i="300xi64",
        u="300x19xf32",
    )
    program, inputs = tensmith.compile(module, device=device), drawn(40, 300, 19)
    assert_same_bits(program.run(inputs), tensmith.interpret(module, inputs))
    assert program.plan["workspace_bytes"] < 300 * 19 * 8


DONATED = tensmith.parse("""
func.func @main(%x: tensor<9x16xf16> {graph.donate = 0}, %i: tensor<[E]xi64>,
                %u: tensor<[E]x16xf16>) -> tensor<9x16xf16> {
  %y = graph.scatter %x, %i, %u {kind = "replace"}
  return %y
}""")


def test_a_donated_tensor_is_not_copied():
    program, inputs = tensmith.compile(DONATED), drawn(9, 5, 16, dtype=np.float16)
    expected = tensmith.interpret(DONATED, inputs | {"x": inputs["x"].copy()})
    assert families(program) == ["map", "scatter"]  # the first checks the indices
    assert program.run(inputs) is inputs["x"]
    assert_same_bits(inputs["x"], expected)
    with pytest.raises(tensmith.InputError, match="out of range"):
        program.run(inputs | {"i": np.array([0, 1, 2, 3, 9])})
    assert_same_bits(inputs["x"], expected)


# Each bad index lies inside the tensor as a whole, where a check of the position would miss it.
@pytest.mark.parametrize(
    ("op", "index", "updates", "result"),
    [
        ("gather_nd %x, %i", [[0, 3]], "1", "1"),
        ("gather_elements %x, %i {axis = 1}", [[1], [-4]], "2x1", "2x1"),
        ("scatter_nd %x, %i, %u", [[1, -4]], "1", "2x3"),
        ("scatter_elements %x, %i, %u {axis = 1}", [[3], [0]], "2x1", "2x3"),
        ('scatter %x, %i, %u {kind = "add", axis = 1}', [3], "2x1", "2x3"),
    ],
)
def test_each_component_is_checked(op, index, updates, result, device):
    index, shape = np.array(index), [*map(int, updates.split("x"))]
    types = {"x": "2x3xf32", "i": "x".join(map(str, (*index.shape, "i64"))), "u": f"{updates}xf32"}
    module = module_of(f"%y = graph.{op}; return %y", f"{result}xf32", **types)
    good = {"x": np.float32([[1, 2, 3], [4, 5, 6]]), "i": index % 2, "u": np.ones(shape, "f")}
    program = tensmith.compile(module, device=device)
    for run in program.run, lambda inputs: tensmith.interpret(module, inputs):
        with pytest.raises(tensmith.InputError, match="out of range for an axis of size 3"):
            run(good | {"i": index})
    assert_same_bits(program.run(good), tensmith.interpret(module, good))


def test_an_unused_op_is_removed_with_its_check():
    module = module_of("%y = graph.gather %x, %i; return %x", "2xf32", x="2xf32", i="i64")
    assert tensmith.compile(module)(np.float32([1, 2]), np.int64(2)).tolist() == [1, 2]
