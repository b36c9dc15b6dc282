"""Printing and parsing lose nothing, here and through upstream MLIR."""

import shutil
import struct
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensmith
from tensmith_dialect.attributes import Dense
from tensmith_dialect.ir import Block, Function, Module, Port, Value, default_outputs
from tensmith_dialect.text.printer import print_module
from tensmith_dialect.text.size_syntax import parse_size
from tensmith_dialect.types import ELEMENTS, F32, I1, TensorType
from tests.dialect.samples import SAMPLES, sample, structure


def assert_round_trips(module):
    for generic in (False, True):
        text = print_module(module, generic)
        again = tensmith.parse(text)
        assert structure(again) == structure(module), text
        assert print_module(again) == str(again) == str(tensmith.parse(str(again)))


def returning(*literals):
    builder = tensmith.Builder()
    builder.create("func.return", [builder.graph("constant", value=each) for each in literals])
    return Module.of(Function("main", Block((), builder.ops), (), default_outputs(len(literals))))


@pytest.mark.parametrize("name", SAMPLES)
def test_samples(name):
    assert_round_trips(sample(name))
    assert str(tensmith.parse(str(sample(name)))) == str(sample(name))


@st.composite
def literals(draw):
    element = draw(st.sampled_from(list(ELEMENTS.values())))
    shape = draw(st.sampled_from([(), (0,), (2, 0), (1,), (3,), (2, 1, 2), (101,)]))
    count = int(np.prod(shape)) * element.bytes
    # These bytes make the zeros, subnormals, infinities and NaNs.
    byte = st.sampled_from([0, 1, 0x7F, 0x80, 0xF0, 0xFF]) | st.integers(0, 255)
    data = np.resize(np.array(draw(st.lists(byte, min_size=1, max_size=33)), np.uint8), count)
    return Dense.of((data & 1 if element is I1 else data).view(element.dtype).reshape(shape))


@given(literals())
def test_literals_keep_every_bit(literal):
    assert_round_trips(returning(literal))


@given(st.floats().map(lambda x: struct.pack("d", x)) | st.binary(min_size=8, max_size=8))
def test_float_attributes_keep_every_bit(bits):
    builder, x = tensmith.Builder(), Value(TensorType((2,), F32))
    builder.graph("rms_norm", x, epsilon=struct.unpack("d", bits)[0])
    builder.create("func.return")
    module = Module.of(Function("main", Block([x], builder.ops), (Port("x"),), ()))
    assert struct.pack("d", tensmith.parse(str(module)).entry.body.ops[0]["epsilon"]) == bits


@given(st.text(), st.text(), st.text())
def test_any_string_is_a_name(function, argument, result):
    builder, x = tensmith.Builder(), Value(TensorType((), F32))
    builder.create("func.return", [x])
    ports = (Port(argument),), (Port(result),)
    assert_round_trips(Module.of(Function(function, Block([x], builder.ops), *ports)))


def _combine(sizes):
    divided = st.tuples(sizes, st.sampled_from(["floordiv", "mod"]), st.integers(1, 6))
    infix = st.tuples(sizes, st.sampled_from("+-*"), sizes) | divided
    called = st.tuples(st.sampled_from(["min", "max"]), sizes, sizes)
    return infix.map("({0[0]} {0[1]} {0[2]})".format) | called.map("{0[0]}({0[1]}, {0[2]})".format)


@given(st.recursive(st.sampled_from(["A", "B", "0", "2", "7"]), _combine, max_leaves=8))
def test_a_size_prints_as_its_normal_form(text):
    size = parse_size(text)
    assert parse_size(str(size)) == size


def test_locations_survive_on_request():
    again = tensmith.parse(print_module(sample("rows"), locations=True))
    assert [op.location.line for op in again.entry.body.ops] == [4, 5, 6, 7, 7, 8]


def through_mlir(module, *flags):
    if not (tool := shutil.which("mlir-opt")):
        pytest.skip("mlir-opt is not on the PATH")
    done = subprocess.run(
        [tool, "--allow-unregistered-dialect", *flags],
        input=print_module(module, generic=True),
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, done.stderr
    return tensmith.parse(done.stdout)


@pytest.mark.parametrize("flag", ["verify-each", "mlir-print-op-generic", "mlir-print-debuginfo"])
@pytest.mark.parametrize("name", SAMPLES)
def test_upstream_mlir_verifies_our_text_and_we_read_its(name, flag):
    assert structure(through_mlir(sample(name), f"--{flag}")) == structure(sample(name))


def test_upstream_mlir_agrees_on_every_bit():
    random, arrays = np.random.default_rng(0), []
    for element in ELEMENTS.values():
        for count in (100, 101):  # MLIR lists a hundred elements, and prints more in hex
            data = random.integers(0, 2 if element is I1 else 256, count * element.bytes, np.uint8)
            arrays.append(data.view(element.dtype))
    module = returning(*map(Dense.of, arrays))
    assert structure(through_mlir(module)) == structure(module)


@pytest.mark.parametrize(
    ("number", "element"),
    [(-1, "ui8"), (2**63, "i64"), (np.int64(300), "i8"), (np.nan, "i32"), (10**400, "f64")],
    ids=lambda x: str(x)[:20],
)
def test_a_builder_refuses_a_number_outside_its_type(number, element):
    x = Value(TensorType((2,), ELEMENTS[element]))
    with pytest.raises(tensmith.CompileError, match=f"does not fit in {element}"):
        tensmith.Builder().graph("add", x, number)
