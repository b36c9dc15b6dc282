"""Branches, loops and sizes from data, each held against ONNX Runtime."""

import pickle
import warnings
from typing import NamedTuple

import numpy as np
import pytest

import tensmith
from tests.frontend.onnx.texts import assert_as_onnx_runtime, model, normal, onnx, ops_in
from tests.support.command import tensmith_

F = np.float32
NUMBERS = {
    "zero": 0,
    "one": 1,
    "two": 2,
    "many": 2**63 - 1,
    "yes": True,
    "f0": F(0),
    "f1": F(1),
    "half": F(0.5),
    "first": [0],
    "second": [1],
    "pair": [2],
    "rest": [-1],
    "end": [2**63 - 1],
}


class Case(NamedTuple):
    inputs: str
    nodes: str
    calls: list
    variants: int = 1

    @property
    def model(self):
        used = {name: x for name, x in NUMBERS.items() if name in self.nodes}
        return model(f"({self.inputs}) => (y) {{ {self.nodes} }}", **used)

    @property
    def arguments(self):
        names = [input.name for input in self.model.graph.input]
        return [dict(zip(names, map(np.asarray, call), strict=True)) for call in self.calls]

    def check(self):
        program = tensmith.compile(source := self.model)
        for arguments in self.arguments:
            assert_as_onnx_runtime(source, program, **arguments)
        assert len(getattr(program, "variants", [program])) <= self.variants


def either(condition, then, otherwise, result="y"):
    sides = f"then_branch = a() => (p) {{ {then} }}, else_branch = b() => (q) {{ {otherwise} }}"
    return f"{result} = If({condition}) <{sides}>"


def loop(head, carried, results, body):
    return f"{head} <body = b (int64 i, bool on, {carried}) => (go, {results}) {{ {body} }}>"


X, AT, COUNTED = "float[N] x", "float[N] x, int64[1] at", "float[N] x, int64 n"
SIGNS = [[F(x)] for x in ([1, -1, 2, 3], [-1, -2], [5], [], [0, 4, -4])]
COUNTS = [(normal(3), n) for n in (2, 300, 0, 1, -1)]
SOME = [(normal(3), n) for n in (2, 40, 1)]
POSITIVE = "m = Greater(x, f0)  kept = Compress(x, m)"
ON, LIST = "go = Identity(on)", "seq(float[]) s"
NEW = "t = Cast<to = 1>(i)  e = Mul(x, t)"
# Corners of `x`, whose rows and columns are counted by the step.
CORNERS = "k = Add(i, pair)  h = Slice(x, first, k, first)  e = Slice(h, first, k, second)"
IMAGE, IMAGES = "float[H, W, 2] x, int64 n", [(normal(5, 4, 2), 3), (normal(3, 6, 2), 20)]
CASES = {
    "nonzero": Case(X, "y = NonZero(x)", SIGNS),
    "nonzero of a scalar": Case("float x", "y = NonZero(x)", [[F(0)], [F(2)]]),
    "unique": Case(X, "f = Floor(x)  a, b, c, y = Unique<sorted = 0>(f)", [[normal(40)], [F([1])]]),
    "one mask, spelled twice": Case(
        X, f"{POSITIVE}  k = Greater(x, f0)  again = Compress(x, k)  y = Add(kept, again)", SIGNS
    ),
    "two masks that broadcast": Case(
        X,
        f"{POSITIVE}  k = Less(x, f0)  others = Compress(x, k)  y = Add(kept, others)",
        [[F(x)] for x in ([1, -1], [1, 2, -1], [1, -1, -2], [1, 2, -3, -4], [1], [-1])],
        2,
    ),
    "the best of those that pass": Case(
        X, f"{POSITIVE}  n = Shape(kept)  k = Min(n, pair)  y, i = TopK(kept, k)", SIGNS
    ),
    "a squeeze that depends on data": Case(X, f"{POSITIVE}  y = Squeeze(kept)", SIGNS, 2),
    "a range up to a sum": Case(
        X, "s = ReduceSum<keepdims = 0>(x)  n = Cast<to = 7>(s)  y = Range(zero, n, two)", SIGNS
    ),
    "a range of floats": Case(
        "float a, float b, float c",
        "y = Range(a, b, c)",
        [F([0, 2, 0.5]), F([3, -1.25, -1]), F([1, 0, 1])],
    ),
    "a window at a position": Case(
        AT, "e = Add(at, pair)  y = Slice(x, at, e)", [(normal(9), [n]) for n in range(8)]
    ),
    "a window that leaves the axis": Case(
        AT, "e = Add(at, pair)  y = Slice(x, at, e)", [(normal(9), [n]) for n in (8, 9, 20, 3)], 2
    ),
    "a tail from any position": Case(
        AT, "y = Slice(x, at, end)", [(normal(5), [n]) for n in (0, 3, 9, -1, -9, -(2**63))], 2
    ),
    "backwards to any position": Case(
        AT, "y = Slice(x, rest, at, first, rest)", [(normal(5), [n]) for n in (0, 9, -2, -9)], 3
    ),
    "a computed -1": Case(
        AT,
        "to = Concat<axis = 0>(at, pair)  y = Reshape(x, to)",
        [(normal(6), [3]), (normal(8), [4]), (normal(8), [-1])],
        2,
    ),
    "a pad that may crop": Case(
        AT,
        "p = Concat<axis = 0>(at, second)  y = Pad(x, p)",
        [(normal(6), [n]) for n in (3, 0, -2, -1)],
        2,
    ),
    "branches of two lengths": Case(
        "float[N] x, bool c",
        either("c", "p = Concat<axis = 0>(x, x)", "q = Neg(x)"),
        [(normal(n), c) for n in (3, 1) for c in (True, False)],
    ),
    "branches of two ranks": Case(
        X,
        "s = ReduceSum(x)  c = Greater(s, f0) " + either("c", "p = Flatten(x)", "q = Neg(x)"),
        SIGNS,
        2,
    ),
    "a branch on a size, of one type": Case(
        X, "n = Size(x)  c = Less(n, two) " + either("c", "p = Neg(x)", "q = Abs(x)"), SIGNS
    ),
    "a branch on a count": Case(
        X,
        f"{POSITIVE}  n = Size(kept)  c = Greater(n, zero) "
        + either("c", "p = ReduceMax(kept)", "q = Unsqueeze(f1, first)"),
        SIGNS,
    ),
    "rows until the data says stop": Case(
        X,
        loop(
            "z, y = Loop(, yes, x)",
            "float[] u",
            "v, v2",
            "v = Mul(u, half)  v2 = Neg(v)  t = ReduceMax<keepdims = 0>(v)  go = Greater(t, f1)",
        ),
        [[F(x)] for x in ([1], [9, 1], [1e30, 2, 3])],
    ),
    "rows for a count from an input": Case(
        COUNTED, loop("z, y = Loop(n, yes, x)", "float[] u", "v, e", f"{ON} v = Neg(u) {NEW}"), SOME
    ),
    "a tensor that only grows": Case(
        COUNTED,
        loop("y = Loop(n, yes, x)", "float[] u", "v", f"{ON} {NEW} v = Concat<axis = 0>(u, e)"),
        COUNTS,
    ),
    "a tensor that grows by its own sum": Case(
        COUNTED,
        loop(
            "y = Loop(n, yes, x)",
            "float[] u",
            "v",
            f"{ON}  e = ReduceMean(u)  v = Concat<axis = 0>(u, e)",
        ),
        COUNTS,
    ),
    "a scalar that becomes a vector": Case(
        COUNTED,
        loop("y = Loop(n, yes, f0)", "float[] u", "v", f"{ON} {NEW} v = Add(u, e)"),
        SOME,
    ),
    "one element that becomes a vector": Case(
        COUNTED,
        "s = ReduceSum(x) " + loop("y = Loop(n, yes, s)", "float[] u", "v", f"{ON} v = Add(u, x)"),
        COUNTS,
        2,
    ),
    "chunks, the last one short": Case(
        COUNTED,
        loop(
            "y = Loop(n, yes, f0)",
            "float u",
            "v",
            f"""{ON}  a = Mul(i, pair)  e = Add(a, pair)  part = Slice(x, a, e)
                s = ReduceSum<keepdims = 0>(part)  h = Mul(u, half)  v = Add(h, s)""",
        ),
        [(normal(6), 3), (normal(7), 4), (normal(3), 5)],
        2,
    ),
    "rows whose length a step computes": Case(
        COUNTED,
        loop("z, y = Loop(n, yes, x)", "float[] u", "v, kept", f"{ON}  v = Add(u, u)  {POSITIVE}"),
        SOME,
    ),
    "axes that follow the step": Case(
        "float[2, N, 3] x",
        loop(
            "y = Loop(two, yes, x)",
            "float[] u",
            "v",
            f"{ON}  a = Unsqueeze(i, first)  v = ReduceSum(u, a)",
        ),
        [[normal(2, 4, 3)], [normal(2, 5, 3)]],
    ),
    "a list that grows": Case(
        COUNTED,
        "none = SequenceEmpty() "
        + loop("all = Loop(n, yes, none)", LIST, "l", f"{ON} {NEW} l = SequenceInsert(s, e)")
        + " y = ConcatFromSequence<axis = -1, new_axis = 1>(all)",
        SOME,
    ),
    "a list of prefixes": Case(
        COUNTED,
        "some = SequenceConstruct(x) "
        + loop(
            "all = Loop(n, yes, some)",
            LIST,
            "l",
            f"{ON} k = Unsqueeze(i, first) e = Slice(x, first, k) l = SequenceInsert(s, e, zero)",
        )
        + " fewer = SequenceErase(all)  last = SequenceAt(all, zero)"
        + " more = SequenceInsert(fewer, last)  y = ConcatFromSequence<axis = 0>(more)",
        SOME,
    ),
    "a list that its loop reads": Case(
        COUNTED,
        "some = SequenceConstruct(x, x) "
        + loop(
            "all = Loop(n, yes, some)",
            LIST,
            "l",
            f"{ON}  a = SequenceAt(s, i)  e = Add(a, x)  l = SequenceInsert(s, e)",
        )
        + " y = ConcatFromSequence<axis = 0>(all)",
        COUNTS,
    ),
    "a list that some steps add to": Case(
        "float[N, 2] x",
        "none = SequenceEmpty()  n = Shape<end = 1>(x) "
        + loop(
            "all = Loop(n, yes, none)",
            LIST,
            "l",
            f"{ON}  e = Gather(x, i)  t = ReduceSum(e)  c = Greater(t, f0) "
            + either("c", "p = SequenceInsert(s, e)", "q = Identity(s)", "l"),
        )
        + " y = ConcatFromSequence<axis = 0, new_axis = 1>(all)",
        [[normal(9, 2)], [F([[-1, 0], [1, 1]])]],
    ),
    "a map over parts of any number": Case(
        X,
        """parts = SplitToSequence(x, two)
           all = SequenceMap(parts) <body = b (float[] u) => (float[] v) { v = Softmax(u) }>
           y = ConcatFromSequence<axis = 0>(all)""",
        [[normal(n)] for n in (4, 7, 1)],
    ),
    "a scan over what was picked": Case(
        X,
        f"""{POSITIVE}  last, y = Scan(f0, kept) <num_scan_inputs = 1,
            body = b (float u, float e) => (float v, float w) {{ v = Add(u, e)  w = Neg(v) }}>""",
        [SIGNS[0], SIGNS[2]],
    ),
    **{
        f"PyTorch's unbind of {size} columns": Case(
            f"float[3, {size}] x",
            "all = SplitToSequence<axis = 1, keepdims = 0>(x, one)  y = SequenceAt(all, one)",
            [[normal(3, 2)]],
        )
        for size in ("N", 2)
    },
    "a count in bytes that wraps": Case(
        "uint8 a, uint8 b",
        "s = Add(a, b)  n = Cast<to = 7>(s)  y = Range(zero, n, one)",
        [np.uint8([2, 3]), np.uint8([200, 60])],
    ),
    "a range and a slice by one number": Case(
        AT,
        "n = Squeeze(at)  r = Range(zero, n, one)  p = Slice(x, first, at)  f = Cast<to = 1>(r)"
        "  y = Concat<axis = 0>(f, p)",
        [(normal(5), [n]) for n in (3, 0, -2, 9)],
        2,
    ),
    "a list of corners": Case(
        IMAGE,
        "some = SplitToSequence<axis = 1>(x, two) "
        + loop("all = Loop(n, yes, some)", LIST, "l", f"{ON} {CORNERS} l = SequenceInsert(s, e)")
        + " fewer = SequenceErase(all, zero)  a = SequenceAt(fewer, zero)  b = SequenceAt(all, n)"
        + " c = Reshape(a, rest)  d = Reshape(b, rest)  y = Concat<axis = 0>(c, d)",
        IMAGES,
    ),
    "corners that can be joined after all": Case(
        IMAGE,
        "none = SequenceEmpty() "
        + loop("all = Loop(n, yes, none)", LIST, "l", f"{ON} {CORNERS} l = SequenceInsert(s, e)")
        + " y = ConcatFromSequence<axis = 1>(all)",
        [(normal(2, 5, 2), 6), (normal(1, 0, 2), 2), (normal(4, 4, 2), 1)],
    ),
    "a squeeze whose rank differs from step to step": Case(
        X,
        loop(
            "z, y = Loop(, yes, x)",
            "float[] u",
            "v, t",
            """t = ReduceMax<keepdims = 0>(u)  m = Less(u, t)  k = NonZero(m)  at = Squeeze(k)
               e = Gather(u, at)  v = Reshape(e, rest)  c = Size(v)  go = Greater(c, zero)""",
        ),
        [[normal(n)] for n in (30, 2, 1)],
        3,
    ),
    "branches whose ranks differ from step to step": Case(
        X,
        "n = Size(x) "
        + loop(
            "y = Loop(n, yes, f0)",
            "float u",
            "v",
            f"{ON}  e = Gather(x, i)  c = Greater(e, f0) "
            + either("c", "p = Flatten(x)", "q = Neg(e)", "r")
            + " t = ReduceSum<keepdims = 0>(r)  v = Add(u, t)",
        ),
        [[normal(n)] for n in (30, 1)],
    ),
    "no step, where a step would fail for an empty input": Case(
        X,
        "n = Size(x)  some = Greater(n, zero) "
        + loop(
            "y = Loop(, some, f0)",
            "float u",
            "v",
            "e = Gather(x, zero)  a = Abs(e)  v = Add(u, a)  go = Less(v, f1)",
        ),
        [[F([0.25, 3])], [F([])]],
        2,
    ),
    "no step, where a step would fail to broadcast": Case(
        "float[N] x, float[M] z, int64 n",
        loop(
            "w, y = Loop(n, yes, x)",
            "float[] u",
            "v, float t",
            f"{ON}  e = Add(x, z)  t = ReduceSum<keepdims = 0>(e)  v = Mul(u, t)",
        ),
        [(normal(2), normal(2), 2), (normal(2), normal(3), 0)],
        2,
    ),
    "a position whose sign follows the step": Case(
        COUNTED,
        "some = SequenceConstruct(x, x) "
        + loop(
            "all = Loop(n, yes, some)",
            LIST,
            "l",
            f"{ON} {NEW} at = Sub(one, i)  l = SequenceInsert(s, e, at)",
        )
        + " y = ConcatFromSequence<axis = 0>(all)",
        [(normal(2), 1), (normal(2), 5)],
        2,
    ),
    "many positions that are all negative": Case(
        "float[N] x, int64[6, 1] at",
        " ".join(
            f"k{k} = Constant<value_int = {k}>() a{k} = Gather(at, k{k}) s{k} = Slice(x, a{k}, end)"
            for k in range(6)
        )
        + " y = Concat<axis = 0>(s0, s1, s2, s3, s4, s5)",
        [(normal(4), [[-1]] * 6)],
        4,
    ),
    "slices without end": Case(
        X,
        " ".join(
            f"h{k} = Slice({x}, rest, end)  t{k} = Slice({x}, second, end)"
            f" {y} = Concat<axis = 0>(h{k}, t{k}, h{k})"
            for k, (x, y) in enumerate(zip("xabcdefg", "abcdefgy", strict=True))
        ),
        [[normal(n)] for n in (5, 1, 0)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_case(name):
    CASES[name].check()


@pytest.mark.parametrize("name", CASES)
def test_a_case_in_the_interpreter(name):
    source, arguments = CASES[name].model, CASES[name].arguments[-1]
    assert_as_onnx_runtime(source, lambda **x: tensmith.interpret(source, x), **arguments)


@pytest.mark.parametrize(
    "name", ["two masks that broadcast", "rows until the data says stop", "a list of prefixes"]
)
def test_a_case_on_the_simulated_gpu(name):
    program = tensmith.compile(source := CASES[name].model, device="cuda-sim")
    for arguments in CASES[name].arguments[::2]:
        assert_as_onnx_runtime(source, program, **arguments)


@pytest.mark.parametrize(
    "name", ["nonzero", "a range up to a sum", "branches of two lengths", "a list that grows"]
)
def test_a_saved_program_takes_all_that_the_live_one_does(name):
    with warnings.catch_warnings(action="error"):
        program = pickle.loads(pickle.dumps(tensmith.compile(source := CASES[name].model)))
    for arguments in CASES[name].arguments:
        assert_as_onnx_runtime(source, program, **arguments)


def test_a_saved_program_inserts_at_a_position_that_it_checks():
    case = CASES["a position whose sign follows the step"]
    with pytest.warns(UserWarning, match="takes only calls with"):
        program = pickle.loads(pickle.dumps(tensmith.compile(case.model)))
    assert_as_onnx_runtime(case.model, program, **case.arguments[0])


def test_a_count_that_cannot_be_negative_is_no_limit_of_a_saved_program():
    nodes = "top, i = TopK(x, at)  to = Concat<axis = 0>(at, second)  z = ConstantOfShape(to)"
    case = Case(AT, f"{nodes}  y = Add(top, z)", [(normal(4), [3])])
    with warnings.catch_warnings(action="error"):
        program = pickle.loads(pickle.dumps(tensmith.compile(case.model)))
    assert_as_onnx_runtime(case.model, program, **case.arguments[0])
    with pytest.raises(tensmith.InputError, match="a size cannot be negative"):
        program(normal(4), np.array([-1]))


def test_saving_names_a_guard_that_fails_during_a_call(tmp_path):
    program = tensmith.compile(CASES["two masks that broadcast"].model)
    with pytest.warns(UserWarning, match="takes only calls with node2 == node4"):
        program.save(tmp_path / "m.tsm")


def test_saving_says_that_it_drops_a_variant(tmp_path):
    case = Case("float[N] x, float[N] z", "y = Concat<axis = 0>(x, z)", [])
    program = tensmith.compile(case.model)
    program(normal(2), normal(3))
    with pytest.warns(UserWarning, match="has compiled 1 variant"):
        program.save(tmp_path / "m.tsm")


def test_the_commands_with_a_guard_that_fails_during_the_call(tmp_path):
    onnx.save(CASES["two masks that broadcast"].model, path := tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", F([1, 2, -4]))
    tensmith_(f"run {path} --input x={tmp_path}/x.npy -o {tmp_path}/y.npy")
    assert np.load(tmp_path / "y.npy").tolist() == [-3, -2]
    assert "call:" in tensmith_(f"bench {path} --input x={tmp_path}/x.npy --seconds 0").stdout
    assert "takes only calls with" in tensmith_(f"build {path} -o {tmp_path}/m.tsm").stderr


@pytest.mark.parametrize("name", ["a tensor that only grows", "a list that grows"])
def test_what_a_loop_only_appends_to_is_written_in_place(name):
    (steps,) = (op for op in tensmith.load(CASES[name].model).entry.ops if op.name == "graph.for")
    inside = [op.name for op in steps.regions[0].ops]
    assert "graph.dynamic_update" in inside and "graph.concat" not in inside


def test_a_range_that_nonzero_spells_binds_no_size():
    nodes = "n = Shape(x)  ones = ConstantOfShape<value = int64[1] {1}>(n)  y = NonZero(ones)"
    assert ops_in(Case(X, nodes, []).model) == ["iota", "unsqueeze"]


def test_a_call_that_no_variant_takes_compiles_one_at_most():
    program = tensmith.compile(CASES["two masks that broadcast"].model)
    for _ in range(2):
        with pytest.raises(tensmith.InputError, match="is neither 1 nor"):
            program(F([1, 2, 3, -1, -2]))
    assert len(program.variants) == 2


def test_a_branch_with_a_fault_fails_only_the_call_that_takes_it():
    nodes = either("c", "p = Add(x, x)", "h = Slice(x, first, pair)  q = Add(x, h)")
    program = tensmith.compile(Case("float[3] x, bool c", nodes, []).model)
    np.testing.assert_array_equal(program(normal(3), np.array(True)), 2 * normal(3))
    with pytest.raises(tensmith.InputError, match=r"shapes \[3\] and \[2\] must broadcast"):
        program(normal(3), np.array(False))


def test_an_op_that_is_lacking_is_refused_even_in_a_branch():
    case = Case("float[3] x, bool c", either("c", "p = Neg(x)", "q = local.Mystery(x)"), [])
    with pytest.raises(tensmith.CompileError, match="no such op"):
        tensmith.compile(case.model)


@pytest.mark.parametrize(
    ("inputs", "nodes", "shapes"),
    [
        ("float[N] x, float[N] z", "p = Concat<axis = 0>(x, w)  y = Add(p, z)", [(2,), (5,)]),
        ("float[N] x", "p = Add(x, w)  q = Add(x, v)  y = Concat<axis = 0>(p, q)", [(1,)]),
    ],
    ids=["one name for two sizes", "pinned to two numbers"],
)
def test_a_conflict_between_names_is_left_to_a_variant(inputs, nodes, shapes):
    source = model(f"({inputs}) => (y) {{ {nodes} }}", w=normal(3), v=normal(4))
    arguments = {name: normal(*shape) for name, shape in zip("xz", shapes, strict=False)}
    assert_as_onnx_runtime(source, tensmith.compile(source), **arguments)


@pytest.mark.parametrize("lengths", ["", "lengths"])
def test_the_scan_of_opset_8(lengths):
    graph = f"""(int64[B] lengths, float[B, 2] s, float[B, T, 2] x) => (last, y) {{
      last, y = Scan({lengths}, s, x, x) <num_scan_inputs = 2, directions = [0, 1],
        body = b (float[2] u, float[2] e, float[2] f) => (float[2] v, float[2] w) {{
          v = Add(u, e)  w = Mul(v, f) }}> }}"""
    program = tensmith.compile(source := model(graph, 8))
    for counts in [4, 1, 3], [2]:
        s, x = normal(len(counts), 2), normal(len(counts), counts[0], 2)
        assert_as_onnx_runtime(source, program, lengths=np.array(counts), s=s, x=x)


def test_narrow_tensors_pass_through_loops_and_branches():
    step = "f = Cast<to = 1>(u)  h = Mul(f, half)  v = Cast<to = 17>(h)  e = Cast<to = 19>(f)"
    nodes = (
        "a = Cast<to = 17>(x) "
        + loop("z, rows = Loop(n, yes, a)", "float8e4m3fn[N] u", "v, e", f"{ON} {step}")
        + " c = Greater(n, one) "
        + either("c", "p = Identity(z)", "q = Identity(a)", "r")
        + " l = Cast<to = 1>(r)  m = Cast<to = 1>(rows)  y = Add(l, m)"
    )
    program = tensmith.compile(Case(COUNTED, nodes, []).model)
    assert program(F([8, -2.1]), np.array(2)).tolist() == [[10, -2.5], [6, -1.5]]
    assert program(F([8, -2.1]), np.array(1)).tolist() == [[16, -4]]


def test_branches_share_their_weights():
    then = "e = Gather(table, i)  p = MatMul(e, w)"
    nodes = either("c", then, "f = Gather(table, i)  g = Neg(f)  q = MatMul(g, w)")
    weights = {"table": normal(50, 64), "w": normal(64, 64)}
    program = tensmith.compile(
        source := model(f"(int64[N] i, bool c) => (y) {{ {nodes} }}", **weights)
    )
    assert sorted(x.size for x in program.executable.constants) == [50 * 64, 64 * 64]
    for c in True, False:
        assert_as_onnx_runtime(source, program, i=np.array([3, 49]), c=np.array(c))
