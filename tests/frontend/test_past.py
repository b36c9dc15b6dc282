"""`keep_past`. A conversation has to give the bits of the plain program, fed its own presents."""

import copy
import pickle
import re

import numpy as np
import pytest

import tensmith
import tensmith_runtime
from tensmith import CompileError, InputError
from tests.frontend.onnx.texts import model, normal
from tests.support.bits import assert_same_bits
from tests.support.state import module_of

NEW = "float[B, 2, T, 8] x"
PAIR = "float[B, 2, P, 8] pk, float[B, 2, P, 8] pv"
PRESENTS = "float[B, 2, L, 8] k, float[B, 2, L, 8] v"
ATTEND = """kt = Transpose<perm = [0, 1, 3, 2]>(k)
            s = MatMul(x, kt)  p = Softmax(s)  y = MatMul(p, v)"""
APPEND = "n = Neg(x)  k = Concat<axis = 2>(pk, x)  v = Concat<axis = -2>(pv, n)"


def decoder(body, pasts=PAIR, presents=PRESENTS, **initializers):
    graph = f"({NEW}, {pasts}) => (float[B, 2, T, 8] y, {presents}) {{ {body} }}"
    return model(graph, **initializers)


PLAIN = decoder(f"{APPEND} {ATTEND}")
DECODERS = {
    "concat": PLAIN,
    "unnamed sizes": decoder(f"{APPEND} {ATTEND}", "float[?, 2, ?, 8] pk, float[?, 2, ?, 8] pv"),
    "Attention": decoder('n = Neg(x)  y, k, v = Attention<is_causal = 1>(x, x, n, "", pk, pv)'),
    "transposed keys": decoder(
        f"""t = Transpose<perm = [0, 1, 3, 2]>(pk)  {APPEND.replace("pk", "t")} {ATTEND}
            out = Transpose<perm = [0, 1, 3, 2]>(k)""",
        "float[B, 2, 8, P] pk, float[B, 2, P, 8] pv",
        "float[B, 2, 8, L] out, float[B, 2, L, 8] v",
    ),
    "stacked": decoder(
        f"""pk = Gather(past, zero)  one, other = Split<num_outputs = 2>(past)
            pv = Squeeze(other, first)  {APPEND} {ATTEND}
            k1 = Unsqueeze(k, first)  v1 = Unsqueeze(v, first)  both = Concat<axis = 0>(k1, v1)""",
        "float[2, B, 2, P, 8] past",
        "float[2, B, 2, L, 8] both",
        zero=0,
        first=[0],
    ),
    "assigned to a slice of zeros": decoder(
        f"""old = Shape<start = 2, end = 3>(pk)  new = Shape<start = 2, end = 3>(x)
            pads = Concat<axis = 0>(none, new)  longer = Pad(pk, pads, "", rows)
            s0 = Shape<end = 1>(x)  b = Squeeze(s0)  t = Squeeze(new)  steps = Range(zero, t, one)
            bs = Range(zero, b, one)  grid = Concat<axis = 0>(s0, rows, new, unit)
            b4 = Unsqueeze(bs, inner)  t1 = Add(steps, old)  t2 = Unsqueeze(t1, unit)
            i0 = Expand(b4, grid)  i1 = Expand(heads, grid)  i2 = Expand(t2, grid)
            at = Concat<axis = -1>(i0, i1, i2)  k = ScatterND(longer, at, x)
            v = Concat<axis = 2>(pv, x)  {ATTEND}""",
        zero=0,
        one=1,
        none=[0],
        unit=[1],
        rows=[2],
        inner=[1, 2, 3],
        heads=[[[0]], [[1]]],
    ),
    "narrow inside": decoder(
        f"""h = Cast<to = 10>(x)  ph = Cast<to = 10>(pk)  kh = Concat<axis = 2>(ph, h)
            k = Cast<to = 1>(kh)  v = Concat<axis = 2>(pv, x)  {ATTEND}"""
    ),
}


def assert_follows(source, program, steps, batch=2, given=lambda step: {}, **options):
    plain, talk = tensmith.compile(source, **options), program.conversation()
    kept = [x for x in program.inputs if x.donate is not None]
    empty = {
        name: 0 if "capacity" in name else batch
        for name in program.executable.signature.derivations
    }
    past = {x.name: np.zeros(x.type.concrete_shape(empty), x.dtype) for x in kept}
    for step, tokens in enumerate(steps):
        inputs = {"x": normal(batch, 2, tokens, 8, seed=step)} | given(step)
        y, *presents = plain.run(inputs | past)
        past = dict(zip(past, presents, strict=True))
        assert_same_bits(talk.run(inputs), y)
        assert_same_bits(tuple(talk.past.values()), tuple(presents))
    return talk


def assert_in_place(program):
    """Each tensor of floats that is as long as the past is only updated."""
    launches = program.plan["launches"]
    long = [x for x in launches if re.search(r"kept_.*xf(16|32)", x["result"])]
    assert long and all(x["in_place"] and not x["copy"] for x in long)


@pytest.fixture(scope="module")
def program():
    return tensmith.compile(PLAIN, keep_past=True)


@pytest.mark.parametrize("name", DECODERS)
def test_a_conversation_appends_in_place_and_outgrows_its_buffers(name):
    program = tensmith.compile(DECODERS[name], keep_past=True)
    assert_in_place(program)
    assert assert_follows(DECODERS[name], program, [3, 1, 70, 1, 200]).length == 275


def test_on_the_simulator():
    program = tensmith.compile(PLAIN, keep_past=True, device="cuda-sim")
    assert_follows(PLAIN, program, [2, 1], batch=1, device="cuda-sim")


BRANCHES = """
    %k = graph.if %has_past {
      %longer = graph.concat %past, %x {axis = 2}
      graph.yield %longer
    } else {
      graph.yield %x
    }
    %y = graph.reduce_sum %k {axes = [2]}
    return %y, %k"""


def test_a_branch_that_ignores_the_past_starts_it_anew():
    arguments = "%x: <[B]x2x[T]x8xf32>, %has_past: <i1>, %past: <[B]x2x[P]x8xf32>"
    module = module_of(arguments, "tensor<?x2x1x8xf32>, <?x2x?x8xf32>", BRANCHES)
    program = tensmith.compile(module, keep_past=True)
    assert_in_place(program)
    talk = assert_follows(module, program, [3, 1, 2, 90], given=lambda n: {"has_past": n % 2 == 1})
    assert talk.length == 92


def test_a_merged_decoder():
    results = f"(float[B, 2, T, 8] y, {PRESENTS})"
    source = decoder(
        f"""out, next_k, next_v = If(use_cache) <
              then_branch = later () => {results} {{ {APPEND} {ATTEND} }},
              else_branch = first () => {results} {{ k = Identity(x)  v = Neg(x)  {ATTEND} }}>
            y = Identity(out)""".replace("y = MatMul", "z = MatMul").replace("8] y", "8] z"),
        f"{PAIR}, bool[1] use_cache",
        "float[B, 2, L, 8] next_k, float[B, 2, L, 8] next_v",
    )
    program = tensmith.compile(source, keep_past=True)
    assert_in_place(program)
    assert_follows(source, program, [3, 1, 90], given=lambda n: {"use_cache": np.array([n > 0])})
    assert len(program.variants) == 1


def test_group_query_attention_with_sequences_of_different_lengths():
    source = model(
        f"""(float[B, T, 64] x, int32[B] last, int64[B, L] mask, {PAIR}) => (y, k, v) {{
          shape = Shape<start = 1>(mask)  longest = Cast<to = 6>(shape)
          y, k, v = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>
            (x, "", "", pk, pv, last, longest) }}"""
    )
    source.opset_import.add(domain="com.microsoft", version=1)
    plain, program = tensmith.compile(source), tensmith.compile(source, keep_past=True)
    assert_in_place(program)
    talk, past, last = program.conversation(), [normal(2, 2, 0, 8)] * 2, np.int32([4, 2])
    for tokens in 5, *[1] * 70:
        x, mask = normal(2, tokens, 64, seed=last[0]), np.ones((2, last[0] + 1), np.int64)
        y, *past = plain(x, last, mask, *past)
        assert_same_bits(talk(x, last, mask), y)
        last = last + 1
    assert_same_bits(talk.past["pk"][0], past[0][0])
    with pytest.raises(InputError, match="index 75 is out of range"):
        talk(x, last, mask)


@pytest.mark.parametrize("device", ["cpu", "cuda-sim"])
def test_a_length_that_only_the_run_gives(device):
    source = model(
        """(float[T] x, float[P] past) => (y, present) {
          wanted = Greater(x, zero)  rows = Compress(x, wanted)
          present = Concat<axis = 0>(past, rows)  y = ReduceMax(present) }""",
        zero=np.float32(0),
    )
    talk, seen = tensmith.compile(source, keep_past=True, device=device).conversation(), []
    for count in 9, 200, 1, 400:
        y = talk(x := normal(count))
        seen += [*x[x > 0]]
        assert (y.tolist(), talk.past["past"].tolist()) == ([max(seen)], seen)


def test_group_query_attention_whose_total_length_is_an_input():
    source = model(
        f"""(float[B, T, 64] x, int32[B] last, int32 total, {PAIR}) => (y, k, v) {{
          y, k, v = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>
            (x, "", "", pk, pv, last, total) }}"""
    )
    source.opset_import.add(domain="com.microsoft", version=1)
    plain, program = tensmith.compile(source), tensmith.compile(source, keep_past=True)
    assert_in_place(program)
    talk, past = program.conversation(), [normal(1, 2, 0, 8)] * 2
    for tokens in 100, 1, 150:
        given = normal(1, tokens, 64), np.int32([talk.length + tokens - 1]), talk.length + tokens
        y, *past = plain(*given, *past)
        assert_same_bits(talk(*given), y)
    assert len(program.variants) == 1


def test_a_past_of_8_bit_floats_can_be_forked():
    source = model(
        """(float[T] x, float8e4m3fn[P] past) => (y, present) {
          rows = Cast<to = 17>(x)  present = Concat<axis = 0>(past, rows)
          y = Cast<to = 1>(present) }"""
    )
    talk = tensmith.compile(source, keep_past=True).conversation()
    talk(np.float32([1, -2]))
    assert copy.copy(talk)(np.float32([3])).tolist() == [1, -2, 3]


def test_conversations_are_independent_and_can_be_cut_copied_and_reordered(program):
    x = normal(2, 2, 5, 8)
    one, other = program.conversation(), program.conversation()
    one(x[:, :, :4])
    other(-x[:1])
    fork, swapped = copy.copy(one), program.conversation({n: p[::-1] for n, p in one.past.items()})
    last = one(x[:, :, 4:])
    assert (one.length, other.length, fork.length) == (5, 5, 4)
    assert_same_bits(fork(x[:, :, 4:]), last)
    assert_same_bits(swapped(x[::-1, :, 4:]), last[::-1])
    one.reset(4)
    assert_same_bits(one(x[:, :, 4:]), last)
    other.reset()  # and then it takes another batch
    other(x[:, :, :4])
    assert_same_bits(other(x=x[:, :, 4:]), last)


def test_saved_and_pickled(program, tmp_path):
    program.save(tmp_path / "decoder.tsm")
    talk = assert_follows(PLAIN, tensmith_runtime.load(tmp_path / "decoder.tsm"), [2, 80])
    x = normal(2, 2, 1, 8)
    assert_same_bits(pickle.loads(pickle.dumps(talk))(x), talk(x))


def test_named_pairs_leave_the_others_to_the_caller():
    talk = tensmith.compile(PLAIN, keep_past={"pv": "v"}).conversation()
    assert [[x.name for x in side] for side in (talk.inputs, talk.outputs)] == [
        ["x", "pk"],
        ["y", "k"],
    ]
    _, k = talk(x := normal(1, 2, 3, 8), x[:, :, :0])
    talk(x, k)
    assert_same_bits(talk.past["pv"], -np.concatenate([x, x], 2))


def test_a_variant_shares_the_buffers():
    source = decoder(
        f"{APPEND} {ATTEND.replace('y =', 'z =')}  y = Add(z, bias)",
        f"float[B, 2, T, 8] bias, {PAIR}",
    )
    program = tensmith.compile(source, keep_past=True)
    bias = {0: normal(1, 2, 3, 8), 1: normal(2, 2, 1, 8), 2: normal(2, 2, 1, 8)}
    assert_follows(source, program, [3, 1, 4], given=lambda step: {"bias": bias[step]})
    assert len(program.variants) == 3
    for variant in program.variants:
        assert_in_place(variant)


@pytest.mark.parametrize(
    ("source", "keep_past", "words"),
    [
        (PLAIN, "yes", "keep_past must be True, or a mapping"),
        (PLAIN, {}, "it names no pair"),
        (PLAIN, {"pkk": "k"}, "no input 'pkk'.*did you mean 'pk'"),
        (PLAIN, {"pk": "kk"}, "no output 'kk'"),
        (PLAIN, {"pk": "v"}, "'v' is not 'pk' with rows appended"),
        (decoder(f"k = Relu(pk)  v = Relu(pv)  {ATTEND}"), True, "no output is an input"),
        (decoder(f"{APPEND} {ATTEND}", PAIR.replace("P", "4")), True, "its length is 4"),
        (
            decoder(f"r = Transpose<perm = [1, 0, 2, 3]>(pk) {APPEND.replace('pk', 'r')} {ATTEND}"),
            {"pk": "k"},
            "'k' is not 'pk' with rows appended",
        ),
    ],
)
def test_what_cannot_be_kept(source, keep_past, words):
    with pytest.raises(CompileError, match=words):
        tensmith.compile(source, keep_past=keep_past)


def test_a_refused_call_leaves_the_conversation_as_it_was(program):
    talk, x = program.conversation(), normal(2, 2, 3, 8)
    talk(x)
    refusals = {
        r"other sizes \(1, 2, 8\), but the conversation has \(2, 2, 8\)": lambda: talk(x[:1]),
        "argument 'x'.*float64": lambda: talk(x.astype(float)),
        "argument 'x': expected": lambda: talk(x[0]),
        "no argument 'z'": lambda: talk(z=x),
        "takes 1 argument": lambda: talk(x, x),
        "keeps 'pk'": lambda: talk(x, pk=x),
        "from 0 to 3, not 4": lambda: talk.reset(4),
        "call its conversation": lambda: program(x),
        "missing 1 argument: 'pv'": lambda: program.conversation({"pk": x}),
        "argument 'pv'.*on axis 2": lambda: program.conversation({"pk": x, "pv": x[:, :, 1:]}),
    }
    for words, call in refusals.items():
        with pytest.raises(InputError, match=words):
            call()
    assert_same_bits(talk.past["pk"], x)
    with pytest.raises(CompileError, match="keeps no past"):
        tensmith.compile(PLAIN).conversation()
