"""Each loop op on vectors of any length, as C's helpers and intrinsics spell it."""

import re

import numpy as np
import pytest

import tensmith
from benchmarks.emitted_c import emit
from tensmith_dialect.types import ELEMENTS
from tests.backends.c.compilers import (
    BUILDS,
    CI_ONLY,
    assert_as_the_jit,
    command,
    compiled,
    emulated,
    gcc_for,
)
from tests.ops.case import edge_values
from tests.support.native import run, succeeds
from tests.support.state import module_of

NUMBERS = ["f32", "f64", "i8", "ui8", "i16", "ui16", "i32", "ui32", "i64", "ui64"]


def kernel(inputs, lanes, lines):
    """Each line is the element type of a result, and ops that end by defining it as %y, or that
    store to %out. `V<e>` is the type of `lanes` elements."""
    types = [element for element, _ in lines]
    given = ", ".join(f"%{x}: tensor<{lanes}x{e}>" for x, e in inputs.items())
    buffers = [f"%{x}_: !loop.buffer<{lanes}x{e}>" for x, e in inputs.items()]
    buffers += [f"%out_{at}: !loop.buffer<{lanes}x{e}>" for at, e in enumerate(types)]
    body = [f'%{x} = loop.load %{x}_ {{at = "$lane"}} : V<{e}>' for x, e in inputs.items()]
    for at, (_, text) in enumerate(lines):
        text += '; loop.store %out, %y {at = "$lane"}' * ("%out" not in text)
        body += re.sub(r"%(y|t\d|out)\b", rf"%\1_{at}", text).split(";")
    tensors = ", ".join(f"tensor<{lanes}x{e}>" for e in types)
    results = ", ".join(f"%r{at}" for at in range(len(types)))
    text = f"""
    func.func @main({given}) -> ({tensors}) {{
      {results} = loop.launch {", ".join(f"%{x}" for x in inputs)} {{kernel = @k}} : {tensors}
      return {results}
    }}
    func.func @k({", ".join(buffers)}) attributes {{loop.tasks = 1}} {{
      {chr(10).join(body)}
      return
    }}"""
    return tensmith.parse(re.sub(r"V<(\w+)>", rf"vector<{lanes}x\1>", text))


def every_op(e, lanes):
    random, is_float = np.random.default_rng(lanes), e[0] == "f"
    binary = "add sub mul max min " + ("div" if is_float else "and or xor")
    unary = "neg abs sqrt floor ceil trunc round" if is_float else "popcount"
    lines = [(e, f"%y = loop.{name} %a, %b") for name in binary.split()]
    lines += [(e, f"%y = loop.{name} %a") for name in unary.split()]
    if is_float:
        lines += [(e, "%y = loop.fma %a, %b, %a")]
    else:
        small = f"%t0 = loop.constant {{value = dense<3> : tensor<{e}>}} : V<{e}>; "
        small += "%t1 = loop.and %b, %t0; %t2 = loop.add %t1, %t0; "
        lines += [(e, f"{small}%y = loop.{x} %a, %t2") for x in ("shl", "shr", "div", "rem")]
    for kind in ["eq", "ne", "lt", "le", "gt", "ge"]:
        lines += [("i1", f'%y = loop.compare %a, %b {{kind = "{kind}"}}')]
    lines += [(to, f"%y = loop.convert %a : V<{to}>") for to in (*NUMBERS, "i1") if to != e]
    mask = '%t0 = loop.compare %a, %b {kind = "lt"}; '
    lines += [
        (e, f"{mask}%y = loop.select %t0, %a, %b"),
        (e, f"{mask}%y = loop.convert %t0 : V<{e}>"),
    ]
    lines += [("i1", f"{mask}%t1 = loop.any %t0; %y = loop.splat %t1 : V<i1>")]
    if lanes in (8, 16, 32, 64):
        squared = f"%t1 = loop.bitcast %t0 : i{lanes}; %t2 = loop.mul %t1, %t1; "
        lines += [("i1", f"{mask}{squared}%y = loop.bitcast %t2 : V<i1>")]
    for count in 2, 5, 2 * lanes:
        there, back = (
            random.integers(2 * a, size=b).tolist() for a, b in ((lanes, count), (count, lanes))
        )
        shuffles = f"%t1 = loop.shuffle X {{lanes = {there}}}; "
        shuffles += f"%y = loop.shuffle %t1, %t1 {{lanes = {back}}}"
        lines += [
            (e, shuffles.replace("X", "%a, %b")),
            ("i1", mask + shuffles.replace("X", "%t0, %t0")),
        ]
    for at in "$lane + 1", "2*$lane", "$lane - 1", "$lane floordiv 2":
        place = f'{{at = "{at}", where = ["{at}", "{lanes - 1} - ({at})"]}}'
        lines += [(e, f"%y = loop.load %a_ {place} : V<{e}>")]
        if "floordiv" not in at:
            lines += [(e, f'loop.store %out, %b {{at = "$lane"}}; loop.store %out, %a {place}')]
    return kernel({"a": e, "b": e}, lanes, lines)


def edges(e, lanes):
    random, values = np.random.default_rng(0), edge_values(ELEMENTS[e])
    return [{x: random.choice(values, lanes) for x in "ab"} for _ in range(2000 // lanes)]


@pytest.mark.sampled(70, 100, always=True)
@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("lanes", [2, 3, 8, 16, 23, 64])
@pytest.mark.parametrize("element", NUMBERS)
def test_every_op(element, lanes, build):
    assert_as_the_jit(compiled(every_op(element, lanes), build), edges(element, lanes))


def dots(lanes):
    """%s has small bytes, and none of %n's is -128."""
    lines = [("i32", "%y = loop.dot_pairs %a, %b"), ("i32", "%y = loop.dot_halves %s, %b, %a")]
    lines += [("i32", '%y = loop.dot %a, %n, %b {a = "signed"}')]
    for tiles in "false", "true":
        for left, x in ("signed", "a"), ("unsigned", "a"), ("small", "s"):
            for right in "signed", "unsigned":
                kinds = f'a = "{left}", b = "{right}", tiles = {tiles}'
                lines += [("i32", f"%y = loop.dot %{x}, %b, %n {{{kinds}}}")]
        for way in "nearest", "odd":
            lines += [
                ("f32", f'%y = loop.dot_bf16 %p, %q, %f {{rounding = "{way}", tiles = {tiles}}}')
            ]
    for half in "f16", "bf16":
        lines += [("f32", f"%t0 = loop.convert %f : V<{half}>; %y = loop.convert %t0 : V<f32>")]
    return kernel({**dict.fromkeys("absnpq", "i32"), "f": "f32"}, lanes, lines)


def dot_operands(lanes):
    random = np.random.default_rng(0)

    def words(low):
        return random.choice([low, 127, *range(low, 128, 9)], 4 * lanes).astype("i1").view("i4")

    def pairs():
        return (random.normal(size=2 * lanes).astype("f").view("i4") >> 16).astype("i2").view("i4")

    for _ in range(20):
        floats = random.normal(size=lanes) * 2.0 ** random.integers(-28, 18, lanes)
        yield {"a": words(-128), "b": words(-128), "s": words(0), "n": words(-127)} | {
            "p": pairs(),
            "q": pairs(),
            "f": floats.astype("f"),
        }


@pytest.mark.sampled(9, CI_ONLY, always=True)
@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("lanes", [4, 8, 12, 16])
def test_dots_and_halves(lanes, build):
    assert_as_the_jit(compiled(dots(lanes), build), dot_operands(lanes))


@pytest.mark.sampled(CI_ONLY)
def test_dots_on_the_other_architecture(tmp_path):
    module = dots(8)
    assert_as_the_jit(emulated(module, tmp_path), [*dot_operands(8)][:2], tensmith.compile(module))


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("target", "flag", "instructions"),
    [
        ("sapphirerapids", "sapphirerapids", "vpdpbusd vdpbf16ps vcvtps2ph vcvtph2ps"),
        ("alderlake", "alderlake", "vpdpbusd vpmaddwd vcvtps2ph"),
        ("haswell", "haswell", "vpmaddubsw vpsignb"),
        ("neoverse-v1", "armv8.4-a+bf16+i8mm", "sdot udot usdot smmla ummla usmmla bfdot bfmmla"),
    ],
)
def test_the_machines_instructions_are_used(target, flag, instructions, tmp_path):
    emit(dots(16), tmp_path, target=target)
    compiler = gcc_for("aarch64" if "arm" in flag else "x86_64")
    flags = "-O1", f"-march={flag}", "-S", "-o-", tmp_path / "program.c"
    assert set(instructions.split()) <= set(succeeds(run(*command(compiler), *flags)).split())


@pytest.mark.sampled(8, 16, always=True)
@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("target", ["x86-64-v2", "haswell", "x86-64-v4", "znver4", "neoverse-n1"])
def test_a_table_of_bytes_scheduled_for_any_target(target, build):
    """Each target looks it up with shuffles of another width."""
    table = np.random.default_rng(0).permutation(256).astype("u1")
    program = compiled(
        """func.func @main(%codes: tensor<[N]xui8>) -> tensor<[N]xui8> {
          %table = graph.parameter {name = "table"} : tensor<256xui8>
          %y = graph.gather %table, %codes
          return %y
        }""",
        build,
        target=target,
        constants={"table": table},
    )
    codes = np.arange(301).astype("u1")
    assert np.array_equal(program(codes), table[codes])


@pytest.mark.parametrize("build", ["gcc", "clang"])
def test_a_masked_store_of_half_a_register_touches_no_other_lane(build):
    module = module_of("%x: <[N]xi64>", " <[N]xi32>", "%y = graph.cast %x {to = i32}; return %y")
    calls = ({"x": np.arange(length) << 20} for length in (1, 1, 9, 9, 17, 17))
    assert_as_the_jit(compiled(module, build), calls)
