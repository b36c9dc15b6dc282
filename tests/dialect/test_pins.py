"""An error about a pinned size names the op that pinned it. Those lines end in `// pins`."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import tensmith
import tensmith_runtime
from tensmith import CompileError, InputError

YIELD = """
func.func @main(%x: tensor<[N]xf32>) -> tensor<[N]xf32> {
  %y = graph.for %i to 2 iter_args(%u = %x) {
    %sum = graph.reduce_sum %u {axes = [0], keepdims = true}
    graph.yield %sum // pins
  }
  return %y
}"""
CALLEES = """
func.func @four(%a: tensor<4xf32>) -> tensor<4xf32> {
  return %a
}
func.func @plus(%a: tensor<[P]xf32>, %b: tensor<[Q]xf32>) -> tensor<[P]xf32> {
  %c = graph.add %a, %b
  return %c
}"""


def main(arguments, *lines, ranks=(1,)):
    """Each argument is `name: sizes`, and each result's sizes are inferred."""
    pairs = (argument.split(": ") for argument in arguments.split(", "))
    spelled = ", ".join(f"%{name}: tensor<{shape}xf32>" for name, shape in pairs)
    results = ", ".join(f"tensor<{'?x' * rank}f32>" for rank in ranks)
    return "\n  ".join([f"func.func @main({spelled}) -> ({results}) {{", *lines]) + "\n}"


# The text, the shapes of a call that works, and those of one that fails.
CASES = {
    "yield": (YIELD, [1], [3]),
    "return": (
        "func.func @main(%x: tensor<[N]xf32>) -> tensor<2xf32> {\n  return %x // pins\n}",
        [2],
        [3],
    ),
    "call": (main("x: [N]", "%y = call @four(%x) // pins", "return %y") + CALLEES, [4], [3]),
    "matmul": (
        main("x: 2x[K], w: 4x2", "%y = graph.matmul %x, %w // pins", "return %y", ranks=[2]),
        [(2, 4), (4, 2)],
        [(2, 3), (4, 2)],
    ),
    "broadcast": (
        main("x: [N], y: [M]", "%z = graph.add %x, %y // pins", "return %z"),
        [2, 2],
        [2, 3],
    ),
    "reshape": (
        main("x: [N]", "%y = graph.reshape %x {shape = [2, 2]} // pins", "return %y", ranks=[2]),
        [4],
        [3],
    ),
    "concat": (
        main(
            "x: 1x[N], y: 1x2",
            "%z = graph.concat %x, %y {axis = 0} // pins",
            "return %z",
            ranks=[2],
        ),
        [(1, 2), (1, 2)],
        [(1, 3), (1, 2)],
    ),
    "expression": (
        main(
            "x: [N], y: [M]",
            "%d = graph.concat %x, %x {axis = 0}",
            "%z = graph.add %d, %y // pins",
            "return %z",
        ),
        [2, 4],
        [2, 3],
    ),
    "derived from the pinned axis": (
        main(
            "w: [2*N], x: [M]",
            "%d = graph.concat %x, %x {axis = 0}",
            "%z = graph.add %d, %w // pins",
            "return %z",
        ),
        [4, 2],
        [6, 2],
    ),
}
CHAIN = main(
    "x: [A], y: [B], z: [C], other: [D], four: 4",
    "%a = graph.add %y, %z // pins",
    "%b = graph.add %x, %y // pins",
    "%c = graph.add %other, %four",
    "%d = graph.add %x, %four // pins",
    "return %a, %b, %c, %d",
    ranks=[1] * 4,
)


def ones(shapes):
    return [np.ones(shape, "f") for shape in shapes]


def interpreted(module):
    names = [port.name for port in module.entry.inputs]
    return lambda *arrays: tensmith.interpret(module, dict(zip(names, arrays, strict=True)))


def refusal(text, call, *arguments, kind=InputError, **named):
    """The error, which has to quote the lines that pin and to have notes for no others."""
    with pytest.raises(kind) as caught:
        call(*arguments, **named)
    error = caught.value
    marked = {n: line for n, line in enumerate(text.split("\n"), 1) if line.endswith("// pins")}
    assert marked
    assert all(line in str(error) for line in marked.values()), str(error)
    assert {note.location.line for note in error.notes} <= marked.keys(), str(error)
    return error


@pytest.mark.parametrize(("text", "good", "bad"), CASES.values(), ids=CASES)
def test_a_call_names_the_op(text, good, bad):
    module = tensmith.parse(text)
    program, bound = tensmith.compile(module), tensmith.run_passes(module, "inline,bind")
    assert np.array_equal(program(*ones(good)), interpreted(module)(*ones(good)))
    for call in program, interpreted(module), interpreted(bound):
        refusal(text, call, *ones(bad))


def test_every_copy_of_a_program_says_the_same(tmp_path, cache):
    module = tensmith.parse(YIELD)
    program, cached = tensmith.compile(module), tensmith.compile(module)
    assert cached.timing.disk_cache == "hit"
    program.save(tmp_path / "a.tsm")
    copies = cached, tensmith_runtime.load(tmp_path / "a.tsm"), pickle.loads(pickle.dumps(program))
    simulated = tensmith.compile(module, device="cuda-sim")
    (said,) = {str(refusal(YIELD, each, *ones([3]))) for each in (program, simulated, *copies)}
    assert "note: N is pinned to 1: a carried tensor<[N]xf32>" in said
    assert "graph.yield" in program.executable.signature.checks[0].reason  # for a C host


def test_the_printed_module_keeps_its_pins_once():
    text = str(tensmith.run_passes(tensmith.parse(YIELD), "bind,bind"))
    assert text.count("graph.pin") == 1
    with pytest.raises(InputError, match=r"N is pinned to 1: .*graph\.yield"):
        tensmith.compile(tensmith.parse(text))(*ones([3]))


def test_a_chain_is_followed_and_other_pins_are_left_out():
    error = refusal(CHAIN, tensmith.compile(tensmith.parse(CHAIN)), *ones([4, 4, 3, 4, 4]))
    said = [note.message.partition(":")[0] for note in error.notes]
    assert said == ["C is pinned to B", "B is pinned to A", "A is pinned to 4"]
    assert pickle.loads(pickle.dumps(error)).notes == error.notes


def test_a_long_chain_is_cut_short():
    sums = [f"%s{n} = graph.add %x{n}, %x{n + 1}" for n in reversed(range(40))]
    text = main(", ".join(f"x{n}: [N{n}]" for n in range(41)), *sums, "return %s0")
    with pytest.raises(InputError, match="more sizes are pinned") as caught:
        tensmith.compile(tensmith.parse(text))(*ones([2] * 40 + [3]))
    assert len(caught.value.notes) < 20


def test_an_axis_that_was_written_as_a_number_has_no_note():
    program = tensmith.compile(tensmith.parse(CASES["matmul"][0]))
    with pytest.raises(InputError) as caught:
        program(*ones([(3, 4), (4, 2)]))
    assert (caught.value.notes, caught.value.location) == ((), None)


def test_a_condition_that_a_pin_has_changed():
    require = 'graph.require {left = "N", relation = "ge", right = "M"}'
    lines = "%z = graph.add %x, %four // pins", require, "return %z"
    text = main("x: [N], y: [M], four: 4", *lines)
    module = tensmith.parse(text)
    assert refusal(text, tensmith.compile(module), *ones([4, 5, 4])).location.line == 3


def test_two_pins_that_disagree():
    lines = "%a = graph.add %x, %four // pins", "%b = graph.add %x, %five", "return %a, %b"
    text = main("x: [N], four: 4, five: 5", *lines, ranks=[1, 1])
    error = refusal(text, tensmith.compile, tensmith.parse(text), kind=CompileError)
    assert error.location.line == 3


def test_a_call_that_gives_its_callee_sizes_that_disagree():
    text = main("x: 2, y: 3", "%z = call @plus(%x, %y) // pins", "return %z") + CALLEES
    module = tensmith.parse(text)
    for error in (
        refusal(text, tensmith.compile, module, kind=CompileError),
        refusal(text, interpreted(module), *ones([2, 3])),
    ):
        assert "in this call of @plus, with P = 2, Q = 3" in str(error)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"dims": {"N": 2}}, "dims fixes it"),
        ({"constants": {"w": np.ones(2, "f")}}, "the constant 'w' has the shape (2,)"),
    ],
)
def test_what_the_caller_fixed(options, reason):
    text = main("x: [N], w: [N]", "%y = graph.add %x, %w", "return %y").replace("{", "{ // pins")
    program = tensmith.compile(tensmith.parse(text), **options)
    error = refusal(text, program, *ones([3] * len(program.inputs)))
    assert error.notes[0].message == f"N is pinned to 2: {reason}"


def test_a_parameter():
    lines = '%w = graph.parameter {name = "w"} : tensor<[N]xf32> // pins', "return %w"
    text = main("x: [N]", *lines)
    program = tensmith.compile(tensmith.parse(text), constants={"w": np.ones(2, "f")})
    refusal(text, program, *ones([3]))


def test_a_size_that_a_value_binds():
    text = """func.func @main(%n: tensor<i64> {graph.size = "N"}, %four: tensor<4xf32>)
        -> tensor<?xf32> {
      %y = graph.reshape %four {shape = ["N"]} // pins
      return %y
    }"""
    refusal(text, tensmith.compile(tensmith.parse(text)), 3, *ones([4]))


def test_a_buffer_for_a_result():
    program = tensmith.compile(tensmith.parse(YIELD))
    refusal(YIELD, program.run, {"x": np.ones(1, "f")}, out=np.ones(3, "f"))


def test_a_donation():
    text = """func.func @main(%x: tensor<[N]xf32> {graph.donate = 0}, %y: tensor<[M]xf32>)
        -> (tensor<?xf32>, tensor<2x2xf32>) {
      %z = graph.reshape %y {shape = [2, 2]} // pins
      return %y, %z
    }"""
    module = tensmith.parse(text)
    refusal(text, tensmith.compile(module), *ones([3, 4]))


def test_the_command(tmp_path):
    (tmp_path / "a.mlir").write_text(YIELD)
    np.save(tmp_path / "x.npy", np.ones(3, "f"))
    command = [sys.executable, "-m", "tensmith", "run", "a.mlir", "--input", "x=x.npy"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False).stderr
    assert "a.mlir:5:5: note: N is pinned to 1" in said
    assert "graph.yield %sum" in said


def test_an_onnx_node():
    helper = pytest.importorskip("onnx.helper")
    x, w, y = (
        helper.make_tensor_value_info(name, 1, shape)
        for name, shape in (("x", [2, "K"]), ("w", [4, 2]), ("y", [2, 2]))
    )
    node = helper.make_node("MatMul", ["x", "w"], ["y"], name="project")
    program = tensmith.compile(helper.make_model(helper.make_graph([node], "g", [x, w], [y])))
    with pytest.raises(InputError, match=r"\(project\):1:1: note: K is pinned to 4"):
        program(*ones([(2, 3), (4, 2)]))
