"""Programs for the page, and what writes one and reads its data back."""

import base64
import json
import re
import zlib
from pathlib import Path

from click.testing import CliRunner

from tensmith.cli import main

LAYERS = """\
func.func @layer(%x: tensor<4x8xf32>, %w: tensor<8x8xf32>) -> tensor<4x8xf32> {
  %product = graph.matmul %x, %w
  %out = graph.abs %product
  return %out
}
func.func @main(%x: tensor<4x8xf32>, %w: tensor<8x8xf32>) -> tensor<4x8xf32> {
  %a = func.call @layer(%x, %w)
  %unused = graph.exp %a
  %b = func.call @layer(%a, %w)
  %c = graph.matmul %b, %w
  %d = graph.abs %c
  return %d
}
"""
FLOW = """\
func.func @main(%x: tensor<256x256xf32>, %flag: tensor<i1>) -> tensor<256x256xf32> {
  %y = graph.while iter_args(%u = %x) {
    %top = graph.reduce_max %u {keepdims = false}
    %again = graph.greater %top, 0.01
    graph.condition %again
  } do {
    %half = graph.mul %u, 0.5
    graph.yield %half
  }
  %z = graph.if %flag {
    %a = graph.neg %y
    graph.yield %a
  } else {
    %b = graph.abs %y
    graph.yield %b
  }
  return %z
}
"""
PRODUCTS = """\
func.func @main(%x: tensor<35x256xf32>, %y: tensor<21x768xf32>)
    -> (tensor<35x128xf32>, tensor<21x192xf32>, tensor<35x256xf32>) {
  %v = graph.parameter {name = "v"} : tensor<256x128xf32>
  %w = graph.parameter {name = "w"} : tensor<768x192xf32>
  %p = graph.matmul %x, %v
  %a = graph.abs %p
  %q = graph.matmul %y, %w
  %b = graph.abs %q
  %c = graph.neg %x
  return %a, %b, %c
}
"""
NAME = "</script><!-- \"'><img src=x onerror=document.title=1> \u2028\u202e&amp; ${x} é"


def tensmith(*words, status=0, input=None):
    result = CliRunner().invoke(main, [*map(str, words)], input, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


class Page:
    def __init__(self, path):
        self.path, self.html = Path(path), Path(path).read_text("utf-8")
        packed = re.findall(r'octet-stream" id="(\w+)">([^<]*)<', self.html)
        self.parts = {key: json.loads(zlib.decompress(base64.b64decode(x))) for key, x in packed}
        vars(self).update(self.parts["index"])

    def lines(self, *chunks):
        return [line for chunk in chunks for line in self.parts[f"chunk{chunk}"]["lines"]]

    def stage(self, name):
        return next(stage for stage in self.stages if stage["name"] == name)


def explore(folder, program, *flags, name="program.mlir"):
    """`program` is a text, or a file."""
    if not isinstance(file := program, Path):
        (file := folder / name).write_bytes(program.encode())
    tensmith("explore", file, "-o", folder / f"{file.stem}.html", *flags)
    return Page(folder / f"{file.stem}.html")


def odd_model(folder, weights):
    """Every name in it is hostile to a page, and so is its file's."""
    import onnx
    from onnx import helper

    x, w, h, y = (f"{letter}{NAME}" for letter in "xwhy")
    nodes = [
        helper.make_node("Constant", [], ["unread"], value_floats=[0.5] * 100),
        helper.make_node("Add", [x, w], [h], name=f"first{NAME}"),
        helper.make_node("LeakyRelu", ["same"], [y], name=f"second\n\t{NAME}", alpha=0.25),
        helper.make_node("Identity", [h], ["same"]),
    ]
    ports = ([helper.make_tensor_value_info(n, 1, weights.shape)] for n in (x, y))
    graph = helper.make_graph(nodes, NAME, *ports, [onnx.numpy_helper.from_array(weights, w)])
    onnx.save(helper.make_model(graph), path := folder / f"{NAME.replace('/', '')}.onnx")
    return path
