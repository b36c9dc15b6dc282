"""The tables in families/, and the ONNX model that each of their lines stands for.

A case is a Python expression, such as `Softmax(Transpose(f32[~64, 1000]), axis=0)`:

    f32[64, 1000]      an input of normal numbers; `~64` is a symbolic size that the call makes 64
    i64[64] % 1000     an input of integers below 1000, all different if there are enough
    const(f32[64])     a weight
    [1, 2], 0.5, None  an i64 or f32 constant, and an input that is left out
    (x := ...)         a value that is used again
    TopK(outputs=2)    an op with several results; `[1]` picks one
    a, b               several results of the model
    {Sum|Max}          in a table: one case for each alternative
"""

from __future__ import annotations

import ast
import itertools
import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ModelProto, helper, numpy_helper

from benchmarks.workload import aligned
from tensmith_dialect.errors import did_you_mean
from tensmith_dialect.types import ELEMENTS, Array

from . import FAMILIES

_OPSET, _IR_VERSION = 22, 10
# Small enough that a recurrent layer forgets its roundings, and a product in f16 stays finite.
_WEIGHT_SCALE = 0.05


def expanded(line: str) -> list[str]:
    parts = re.split(r"\{(.*?)\}", line)
    choices = (part.split("|") if at % 2 else [part] for at, part in enumerate(parts))
    return [*map("".join, itertools.product(*choices))]


def cases_of(family: str) -> list[str]:
    lines = FAMILIES[family].read_text().splitlines()
    return [case for line in lines if line and line[0] != "#" for case in expanded(line)]


@dataclass(frozen=True)
class Model:
    proto: ModelProto
    inputs: dict[str, Array]


class _Graph:
    def __init__(self) -> None:
        self.proto = helper.make_graph([], "case", [], [])
        self.inputs: dict[str, Array] = {}
        self._named: dict[str, list[str]] = {}
        self._names = (f"v{number}" for number in itertools.count())
        self._random = np.random.default_rng(0)

    def values(self, node: ast.expr) -> list[str]:
        match node:
            case ast.Tuple(parts):
                return [value for part in parts for value in self.values(part)]
            case ast.NamedExpr(ast.Name(name), value):
                return self._named.setdefault(name, self.values(value))
            case ast.Name(name) if name in self._named:
                return self._named[name]
            case ast.Subscript(ast.Name(name)) | ast.BinOp(ast.Subscript(ast.Name(name))) if (
                name in ELEMENTS
            ):
                return [self._input(*self._drawn(node))]
            case ast.Subscript(ast.Name(name)) if name not in self._named:
                raise ValueError(f"'{name}' is no element type{did_you_mean(name, ELEMENTS)}")
            case ast.Subscript(several, ast.Constant(int(at))):
                return [self.values(several)[at]]
            case ast.Call(ast.Name("const"), [tensor]):
                array, _ = self._drawn(tensor)
                return [self._constant(array * _WEIGHT_SCALE if array.dtype.kind == "f" else array)]
            case ast.Call(ast.Name(op), operands, keywords):
                given = [self.values(operand)[0] for operand in operands]
                attributes = {x.arg: _attribute(x.value) for x in keywords if x.arg}
                results = [*itertools.islice(self._names, attributes.pop("outputs", 1))]
                self.proto.node.append(helper.make_node(op, given, results, **attributes))
                return results
            case ast.Constant(None):
                return [""]
        array = np.array(ast.literal_eval(node))
        return [self._constant(array.astype(np.float32) if array.dtype.kind == "f" else array)]

    def _drawn(self, node: ast.expr, below: int = 100) -> tuple[Array, list[int | str]]:
        """An array, and its shape as the model declares it."""
        match node:
            case ast.BinOp(tensor, ast.Mod(), ast.Constant(int(limit))):
                return self._drawn(tensor, limit)
            case ast.Subscript(ast.Name(element), sizes):
                texts = [*map(ast.unparse, sizes.elts if isinstance(sizes, ast.Tuple) else [sizes])]
                shape, dtype = [int(text.lstrip("~")) for text in texts], ELEMENTS[element].dtype
                if dtype.kind == "f":
                    array = self._random.standard_normal(shape, np.float32)
                else:
                    count, below = math.prod(shape), 2 if dtype.kind == "b" else below
                    array = self._random.permutation(max(count, below))[:count] % below
                declared = [int(x) if x.isdecimal() else x.replace("~", "n") for x in texts]
                return array.astype(dtype).reshape(shape), declared
        raise ValueError(f"'{ast.unparse(node)}' is no tensor, such as f32[3, 4]")

    def _input(self, array: Array, shape: list[int | str]) -> str:
        name, element = next(self._names), helper.np_dtype_to_tensor_dtype(array.dtype)
        self.proto.input.append(helper.make_tensor_value_info(name, element, shape))
        self.inputs[name] = aligned(array)
        return name

    def _constant(self, array: Array) -> str:
        self.proto.initializer.append(numpy_helper.from_array(array, name := next(self._names)))
        return name


def _attribute(node: ast.expr) -> Any:
    if isinstance(node, ast.Name) and node.id in ELEMENTS:
        return helper.np_dtype_to_tensor_dtype(ELEMENTS[node.id].dtype)
    return ast.literal_eval(node)


def model_of(case: str) -> Model:
    graph = _Graph()
    results = graph.values(ast.parse(case, mode="eval").body)
    graph.proto.output.extend(map(helper.make_empty_tensor_value_info, results))
    opsets = [helper.make_opsetid("", _OPSET)]
    proto = helper.make_model(graph.proto, opset_imports=opsets, ir_version=_IR_VERSION)
    return Model(proto, graph.inputs)
