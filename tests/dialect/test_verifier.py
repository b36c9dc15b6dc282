"""Ill-formed kernel and loop IR is refused. Each case is one edit of a file that verifies."""

import numpy as np
import pytest

import tensmith
from tensmith_dialect.ir import Block, Function, Module, Op, Value, default_outputs
from tensmith_dialect.types import F32, TensorType
from tests.dialect.samples import sample, text_of

KERNEL = [
    ('extents = ["N", 4]', 'extents = ["N"]', "one extent for each"),
    ('axes = ["$i", "$j"]', 'axes = ["$i", "N"]', "must be a new name with a $"),
    ("%in: tensor<[N]x4xf32>", "%in: tensor<[N]x5xf32>", "its operands' types"),
    ('read %in {at = ["$i", "$j"]}', 'read %in {at = ["$i"]}', "needs 2 indices"),
    ('read %in {at = ["$i", "$j"]}', 'read %in {at = ["$i", "$k"]}', "$k is not in scope"),
    ("read %in", "read %x", "not defined before its use"),
    ("graph.sub %v, %s", "kernel.read %s {at = []}", "go through kernel.read"),
    ('axes = ["$j"]', 'axes = ["N"]', "distinct axes of its kernel"),
    ('axes = ["$j"]', 'axes = ["$j", "$j"]', "distinct axes of its kernel"),
    ("reduce %v", "reduce %in", "must have rank 0"),
    ("graph.sub %v, %s", "graph.reshape %v {shape = []}", "cannot stand here"),
    ("graph.sub %v, %s", "graph.cast %v {to = f64}", "it writes f64"),
    ('write %d {at = ["$i", "$j"]}', 'write %d {at = ["$i", 0]}', "varies along $j"),
    ('kernel.write %d {at = ["$i", "$j"]}', "", "must end in one kernel.write"),
    ("return %y", '%i = kernel.index {of = "N"}\n return %y', "cannot stand here"),
]
LOOP = [
    ("@sums} : tensor<[N]x4xf32>", "@sums} : tensor<[N]x5xf32>", "@sums takes"),
    ("loop.launch %x {kernel = @sums}", "func.call @sums(%x)", "start it with loop.launch"),
    (', loop.sizes = ["N"]', "", "the size N is not listed in loop.sizes"),
    ("loop.tasks = 1, ", "", "needs the attribute loop.tasks"),
    ("loop.for %zero", "loop.for", "its region takes [vector<4xf32>], but is given []"),
    ('loop.sizes = ["N"]', 'loop.sizes = ["N", "M"]', "the size M"),
    ('loop.sizes = ["N"]', 'loop.sizes = ["N", "$i"]', "must be a new name"),
    ('loop.sizes = ["N"]', 'loop.sizes = ["N", "$k"]', "$k is not in scope"),
    ("%out: !loop.buffer<[4*N]xf32>", "%out: !loop.buffer<[4*N]xf32, shared>", "global buffers"),
    ('stop = "N"', 'stop = "$i"', "$i is not in scope"),
    ('stop = "N"', 'stop = "$lane"', "$lane is not in scope: only an op on vectors"),
    ('stop = "N"', 'stop = "$thread"', "$thread is not in scope: only a kernel with loop.threads"),
    ('stop = "N"', 'stop = "N", step = 0', "a positive integer"),
    ('$lane"} : vector<4xf32>', '$lane"} : vector<8xf32>', "differ in type"),
    ('$lane"} : vector<4xf32>', '$lane"} : vector<4xi32>', "is declared, but"),
    ("loop.add %sum, %row", "loop.shl %sum, %row", "takes integers"),
    ("loop.add %sum, %row", "graph.add %sum, %row", "must be tensors"),
    ("loop.store %out, %next", "loop.store %next, %out", "expected a buffer"),
    ("loop.yield %next", "loop.yield", "a carried type changes"),
    ("loop.yield %next", "", "ends in loop.yield"),
    ("loop.yield %next", "loop.yield %next\n loop.yield %next", "cannot stand here"),
    ("  return\n", "%late = loop.neg %row\n return\n", "%row is not defined"),
]


@pytest.mark.parametrize(
    ("name", "good", "bad", "cause"),
    [*(("kernel", *case) for case in KERNEL), *(("loop", *case) for case in LOOP)],
)
def test_refused(name, good, bad, cause):
    assert good in text_of(name)
    with pytest.raises(tensmith.CompileError) as refusal:
        tensmith.parse(text_of(name).replace(good, bad, 1))
    assert cause in refusal.value.message
    assert refusal.value.location is not None


def test_the_unedited_files_run():
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    centered = x - x.sum(1, keepdims=True)
    np.testing.assert_array_equal(tensmith.interpret(sample("kernel"), {"x": x}), centered)
    np.testing.assert_array_equal(tensmith.compile(sample("kernel"))(x), centered)
    np.testing.assert_array_equal(tensmith.compile(sample("loop"))(x), x.cumsum(0))


def test_the_interpreter_checks_a_kernels_indices():
    module = tensmith.parse(text_of("kernel").replace('%in {at = ["$i"', '%in {at = ["$i-1"'))
    with pytest.raises(tensmith.InputError, match="outside an axis of size 3"):
        tensmith.interpret(module, {"x": np.ones((3, 4), np.float32)})


@pytest.mark.parametrize("use", [tensmith.compile, lambda module: tensmith.interpret(module, {})])
@pytest.mark.parametrize(
    ("name", "operands", "message"),
    [
        ("graph.neg", 1, "^graph.neg: an operand is not defined before its use"),
        ("func.call", 0, "^func.call: it needs the attribute 'callee'"),
    ],
)
def test_a_module_that_was_built_by_hand(use, name, operands, message):
    type = TensorType((4,), F32)
    op = Op(name, [Value(type)] * operands, {}, [type])
    body = Block([], [op, Op("func.return", op.results, {}, ())])
    with pytest.raises(tensmith.CompileError, match=message):
        use(Module.of(Function("main", body, (), default_outputs(1))))
