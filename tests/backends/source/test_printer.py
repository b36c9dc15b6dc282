"""What the shared printer makes of loop IR. CUDA C++ stands for every language."""

import re

import numpy as np
import pytest

import tensmith
from tensmith.backends.source.language import Term, filled
from tensmith_dialect.types import F32
from tests.support.bits import assert_same_bits
from tests.support.nvrtc import source_for, through_nvrtc

KERNEL = """
func.func @main(%x: tensor<16xi32>) -> tensor<16xi32> {
  %y = loop.launch %x {kernel = @k} : tensor<16xi32>
  return %y
}
func.func @k(%float: !loop.buffer<16xi32>, %return: !loop.buffer<16xi32>)
    attributes {loop.tasks = 1, loop.threads = 1} {
  %v = loop.load %float {at = "$lane"} : vector<16xi32>
  BODY
  loop.store %return, %y {at = "$lane"}
  return
}"""
BODIES = {
    "carried values that trade places": """
      %w = loop.mul %v, %v
      %a, %b = loop.for %v, %w {index = "$for", stop = 5}
          do(%p: vector<16xi32>, %q: vector<16xi32>) {
        %r = loop.add %p, %q
        loop.yield %r, %p
      }
      %y = loop.xor %a, %b""",
    "a value that only feeds itself": """
      %y, %b = loop.for %v, %v {index = "$i", stop = 3} do(%p: vector<16xi32>, %q: vector<16xi32>) {
        %r = loop.mul %p, %v
        %s = loop.add %q, %r
        loop.yield %r, %s
      }""",
    "a read before a write to its place": """
      loop.store %return, %v {at = "$lane"}
      %old = loop.load %return {at = "15 - $lane"} : vector<16xi32>
      %w = loop.mul %v, %v
      loop.store %return, %w {at = "$lane"}
      %y = loop.sub %w, %old""",
    "lanes of other widths": """
      %b = loop.bitcast %v : vector<64xi8>
      %c = loop.mul %b, %b
      %l = loop.bitcast %c : vector<8xi64>
      %m = loop.mul %l, %l
      %y = loop.bitcast %m : vector<16xi32>""",
    "a mask as bits": """
      %z = loop.constant {value = dense<0> : tensor<i32>} : vector<16xi32>
      %m = loop.compare %v, %z {kind = "lt"}
      %b = loop.bitcast %m : i16
      %c = loop.mul %b, %b
      %n = loop.bitcast %c : vector<16xi1>
      %y = loop.select %n, %v, %z""",
    "constants that overflow": """
      %c = loop.constant {value = dense<-2147483648> : tensor<i32>} : vector<16xi32>
      %d = loop.sub %c, %v
      %e = loop.mul %c, %c
      %y = loop.add %d, %e""",
}


@pytest.mark.parametrize("name", BODIES)
def test_it_computes_what_llvm_does(name):
    module = tensmith.parse(KERNEL.replace("BODY", BODIES[name]))
    x = np.random.default_rng(0).integers(-(2**31), 2**31, 16, np.int32)
    assert_same_bits(through_nvrtc(module)(x), tensmith.compile(module, device="cuda-sim")(x))


def test_a_kernel_says_which_nodes_it_computes():
    source = source_for(
        tensmith.parse("""
    func.func @main(%x: tensor<64xf32>) -> tensor<64xf32> {
      %y = graph.mul %x, 2.0
      %z = graph.add %y, %x
      return %z
    }""")
    )
    assert re.search(r"^// Nodes 0-1 \(mul, add\): tensor<64xf32>, at .*\nextern", source, re.M)


@pytest.mark.parametrize("name", ["a\nb", "a\\", "a??(", "\u202e", "x\r#error"])
def test_a_file_s_name_stays_in_its_comment(tmp_path, name):
    (path := tmp_path / f"{name}.mlir").write_text("""
    func.func @main(%x: tensor<[int]x[_]xf32>) -> tensor<[int]x[_]xf32> {
      %y = graph.cumsum %x
      return %y
    }""")
    module = tensmith.load(path)
    assert re.search(r"^// Node 0 .* at [\w#(]+\.mlir:3:\d+$", source_for(module), re.M)
    assert through_nvrtc(module)(np.ones((2, 3), "f")).tolist() == [[1, 1, 1], [2, 2, 2]]


@pytest.mark.parametrize(
    ("template", "text", "wanted"),
    [
        ("$a * x", "p + q", "(p + q) * x"),
        ("$a * x", "f(p + q)[i - 1]", "f(p + q)[i - 1] * x"),
        ("$a * x", "(p) + (q)", "((p) + (q)) * x"),
        ("f($a, x)", "p + q", "f(p + q, x)"),
        ("x == $a", "p & q", "x == (p & q)"),
        ("x = $a;", "p & q", "x = p & q;"),
        ("-$a", "-1.0f", "-(-1.0f)"),
    ],
)
def test_parentheses_stand_where_they_are_needed(template, text, wanted):
    assert filled(template, a=Term(text, F32)) == wanted
