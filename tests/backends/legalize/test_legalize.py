"""Legal loop IR has no symbolic index, is real IR, and computes what the loop IR does."""

from dataclasses import replace

import numpy as np
import pytest

import tensmith
from tensmith.backends.registry import backend_for
from tensmith.driver import lower_module
from tensmith.lower.legalize import legalize
from tensmith.options import Options
from tensmith.targets import target_named
from tensmith_dialect.attributes import sizes_in
from tensmith_dialect.types import I32, I64, element_in
from tensmith_dialect.verifier import verify

MIXED = """
func.func @main(%x: tensor<[N]x48xf32>, %h: tensor<48x40xf16>, %m: tensor<[N]x40xi1>,
                %i: tensor<7xi64>, %b: tensor<[N]x48xbf16>)
    -> (tensor<7x[N]xf32>, tensor<[N]x48xbf16>, tensor<[N]x48xi1>) {
  %n = graph.cast %x {to = f16}
  %p = graph.matmul %n, %h
  %w = graph.cast %p {to = f32}
  %c = graph.where %m, %w, 0.5
  %s = graph.softmax %c
  %t = graph.transpose %s
  %g = graph.gather %t, %i
  %e = graph.add %b, %b
  %k = graph.greater %x, 0.0
  return %g, %e, %k
}
"""
COPY = """
func.func @k(%x: !loop.buffer<[N*N]xf32>, %y: !loop.buffer<[N*N]xf32>)
    attributes {loop.tasks = 1, loop.sizes = ["N"]THREADS} {
  loop.for {index = "$i", stop = "N"} do {
    loop.for {index = "$j", stop = "N", step = 8} do {
      %v = loop.load %x {at = "AT", where = [WHERE]} : vector<8xf32>
      loop.store %y, %v {at = "$i*N + $j + $lane", where = [WHERE]}
      loop.yield
    }
    loop.yield
  }
  return
}
"""


def copy(at="$i*N + $j + $lane", where="", target="x86-64-v3", index=I64):
    threads = ", loop.threads = 32" * target.startswith("sm_")
    text = COPY.replace("AT", at).replace("WHERE", where).replace("THREADS", threads)
    backend = backend_for(target := target_named(target))
    module = tensmith.parse(text)
    kernel = replace(backend, legality=replace(backend.legality, index=index)).legalized(
        module.entry, target
    )
    verify(module.with_functions(kernel))
    return kernel


def by_depth(block, depth=0):
    for op in block.ops:
        yield op, depth
        for region in op.regions:
            yield from by_depth(region, depth + 1)


def named(kernel, name):
    return [op for op in kernel.body.walk() if op.name == name]


@pytest.mark.parametrize("target", ["x86-64-v2", "x86-64-v4", "neoverse-n1", "sm_75", "sm_80"])
def test_it_prints_parses_and_verifies_and_has_no_symbolic_index(target):
    options = Options("approximate", target)
    lowered = lower_module(tensmith.parse(MIXED), options)
    legal = legalize.run(lowered, options)
    verify(legal)
    again = tensmith.parse(str(legal))
    assert str(again) == str(legal)
    kernels = [function for function in again.functions.values() if function.is_kernel]
    ops = [op for kernel in kernels for op in kernel.body.walk()]
    assert {"loop.read", "loop.write", "loop.offset"} <= {op.name for op in ops}
    assert all(isinstance(size, int) for op in ops for size in sizes_in(dict(op.attributes)))
    assert any(op.name == "loop.opaque" for op in ops) != target.startswith("sm_")


@pytest.mark.parametrize("device", ["cpu", "cuda-sim"])
def test_legal_text_compiles_to_the_same_results(device):
    ml_dtypes = pytest.importorskip("ml_dtypes")
    options = Options(machine=None if device == "cpu" else "sm_80")
    legal = legalize.run(lower_module(tensmith.parse(MIXED), options), options)
    x = np.random.default_rng(0).normal(size=(48, 48)).astype("f")
    half, brain = x[:, :40].astype("e"), x[:5].astype(ml_dtypes.bfloat16)
    arguments = x[:5], half, x[:5, :40] > 0, np.arange(7) * 5, brain
    wanted, got = (
        tensmith.compile(tensmith.parse(s), device=device)(*arguments) for s in (MIXED, str(legal))
    )
    assert [y.tobytes() for y in got] == [y.tobytes() for y in wanted]
    with pytest.raises(tensmith.CompileError, match="it is legalized"):
        tensmith.run_passes(legal, "verify-legality{strict}")


def test_arithmetic_is_shared_and_stands_in_the_outermost_loop_that_it_can():
    places = [(op.name, depth) for op, depth in by_depth(copy().body)]
    assert [depth for name, depth in places if name == "loop.mul"] == [1]
    assert sorted(depth for name, depth in places if name == "loop.offset") == [1, 1, 2, 2]


@pytest.mark.parametrize(
    ("at", "where", "pointers", "is_masked", "is_reversed", "branches"),
    [
        ("$j + $lane", "", 1, False, False, 0),
        ("$j - $lane", "", 1, False, True, 0),
        ("$j + $lane", '"N - 1 - $j - $lane"', 1, True, False, 0),
        ("$j + $lane", '"$i - 1"', 1, False, False, 2),
        ("$j + N*$lane", "", 8, True, False, 0),
        ("$j", "", 8, True, False, 0),
    ],
)
def test_the_kinds_of_access(at, where, pointers, is_masked, is_reversed, branches):
    (read,) = named(kernel := copy(at, where), "loop.read")
    assert (read.operands[0].type.lanes, len(read.operands)) == (pointers, 1 + is_masked)
    assert bool(named(kernel, "loop.shuffle")) == is_reversed
    assert len(named(kernel, "loop.if")) == branches


@pytest.mark.parametrize(("at", "aligned"), [("8*$i", [16]), ("8*$i + 1", [4]), ("$i", [16, 4])])
def test_a_gpu_reads_a_vector_at_once_where_it_is_aligned(at, aligned):
    reads = named(copy(f"{at} + $lane", target="sm_80"), "loop.read")
    assert [read["align"] for read in reads] == aligned


def test_the_index_type_is_a_parameter():
    kernel = copy("($i*N + $lane) floordiv 3", '"N - $j - $lane"', index=I32)
    assert max(element_in(x.type).bits for op in kernel.body.walk() for x in op.results) == 32
    with pytest.raises(tensmith.CompileError, match="does not fit in this target's i32 indices"):
        copy("min($i, 4294967296) + $lane", index=I32)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("%v = loop.read %x {align = 4} : i32", "that memory holds f32"),
        ("%v = loop.read %p {align = 4} : vector<2xf32>", "several pointers need a mask"),
        ("%v = loop.read %p {align = 4} : vector<4xf32>", "one pointer, or one for each lane"),
        ("%v = loop.read %x, %l {align = 4} : vector<2xf32>", "its mask does not fit"),
        ("%v = loop.offset %l, %l", "expected a pointer or a buffer"),
        ("%v = loop.lanes {values = [1, 300]} : vector<2xi8>", "does not fit in i8"),
        ('%v = loop.size {name = "$thread"} : i64', "is not in scope"),
        ("loop.prefetch %p {at = 0}", "expected a buffer"),
    ],
)
def test_a_wrong_use_of_a_legal_op_is_refused(line, cause):
    with pytest.raises(tensmith.CompileError, match=cause):
        tensmith.parse(f"""
            func.func @k(%x: !loop.buffer<8xf32>) attributes {{loop.tasks = 1}} {{
              %l = loop.lanes {{values = [0, 2]}} : vector<2xi64>
              %p = loop.offset %x, %l
              {line}
              return
            }}""")


@pytest.mark.parametrize("at", ["$g", "$g + $lane", "min($g, $lane)"])
def test_an_index_with_other_lanes_than_its_access_is_refused(at):
    module = tensmith.parse(f"""
        func.func @k(%x: !loop.buffer<8xf32>) attributes {{loop.tasks = 1}} {{
          %l = loop.lanes {{values = [0, 2]}} : vector<2xi64>
          loop.let %l {{name = "$g"}}
          %v = loop.load %x {{at = "{at}"}} : vector<4xf32>
          return
        }}""")
    with pytest.raises(tensmith.CompileError, match=r"loop.load: the index \$g has 2 lanes, not 4"):
        legalize.run(module, Options())
