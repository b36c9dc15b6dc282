"""The emitted CUDA C++, compiled by NVRTC and run on the simulator."""

import json
from functools import partial

import jsonschema
import numpy as np
import pytest
from click.testing import CliRunner

import tensmith
from tensmith.cli import main
from tests.support.bits import assert_same_bits
from tests.support.devices import WORKLOAD_NAMES, assert_row_agrees, assert_workload_agrees, rows
from tests.support.nvrtc import ptx_of, source_for, through_nvrtc

PRODUCT = """
func.func @main(%a: tensor<[M]x{k}x{a}>, %b: tensor<{k}x{n}x{b}>) -> tensor<[M]x{n}x{to}> {{
  %c = graph.{op} %a, %b
  return %c
}}"""
ATTENTION = """
func.func @main(%q: tensor<[S]x32xf16>, %k: tensor<32x[S]xf16>, %v: tensor<[S]x32xf16>)
    -> tensor<[S]x32xf16> {
  %s = graph.matmul %q, %k
  %p = graph.softmax %s
  %o = graph.matmul %p, %v
  return %o
}"""


def product(a, b=None, k=72, n=40):
    op, to = ("matmul_integer", "i32") if "i8" in a else ("matmul", a)
    return tensmith.parse(PRODUCT.format(a=a, b=b or a, k=k, n=n, op=op, to=to))


def inputs_of(module, size=37):
    random, types = np.random.default_rng(0), [x.tensor for x in module.entry.arguments]
    shapes = (x.concrete_shape({"M": size, "S": size}) for x in types)
    return [
        (
            random.normal(size=shape) if x.element.is_float else random.integers(0, 256, shape)
        ).astype(x.element.dtype)
        for x, shape in zip(types, shapes, strict=True)
    ]


@pytest.mark.sampled(16, always=True)
@pytest.mark.parametrize("case", rows(), ids=str)
def test_the_op_table(case):
    assert_row_agrees(case, through_nvrtc)


@pytest.mark.sampled(4, always=True)
@pytest.mark.parametrize("name", WORKLOAD_NAMES)
def test_workloads_have_the_bits_of_the_cpu(name):
    assert_workload_agrees(name, through_nvrtc)


@pytest.mark.parametrize(
    ("module", "target", "instruction"),
    [
        (product("f16"), "sm_75", "m16n8k8.row.col.f32.f16"),
        (product("f16"), "sm_80", "m16n8k16.row.col.f32.f16"),
        (product("bf16"), "sm_90", "m16n8k16.row.col.f32.bf16"),
        (product("f32", k=256, n=256), "sm_80", "m16n8k8.row.col.f32.tf32"),
        (product("ui8", "i8"), "sm_75", "m8n8k16.row.col.s32.u8.s8"),
        (product("i8"), "sm_80", "m16n8k32.row.col.s32.s8.s8"),
        (tensmith.parse(ATTENTION), "sm_80", "m16n8k16.row.col.f32.f16"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_tensor_cores_give_the_bits_of_the_ptx(module, target, instruction):
    options, inputs = {"target": target, "profile": "approximate"}, inputs_of(module)
    program = through_nvrtc(module, **options)
    assert instruction in program.executable.code.decode()
    wanted = tensmith.compile(module, device="cuda-sim", **options)(*inputs)
    assert_same_bits(program(*inputs), wanted)


def test_a_product_and_a_sum_are_never_fused():
    module = tensmith.parse("""
    func.func @main(%a: tensor<8xf32>, %b: tensor<8xf64>) -> (tensor<8xf32>, tensor<8xf64>) {
      %p = graph.mul %a, %a
      %x = graph.add %p, %a
      %q = graph.mul %b, %b
      %y = graph.sub %q, %b
      return %x, %y
    }""")
    ptx = ptx_of(source_for(module), "sm_80", "--fmad=true").decode()
    assert "fma." not in ptx
    assert all(x in ptx for x in ("mul.rn.f32", "add.rn.f32", "mul.rn.f64", "sub.rn.f64"))


@pytest.mark.parametrize("element", ["f32", "f16"])
def test_a_bundle_has_the_launches_of_the_ptx(tmp_path, element):
    (source := tmp_path / "product.mlir").write_text(str(product(element, k=1024, n=1024)))
    emit = partial(CliRunner().invoke, main, catch_exceptions=False)
    emit(["emit", str(source), "--format=cuda", "-o", str(tmp_path / "cuda")])
    emit(["emit", str(source), "--target=sm_80", "-o", str(tmp_path / "ptx")])
    cuda, ptx = (json.loads((tmp_path / x / "launch.json").read_text()) for x in ("cuda", "ptx"))
    jsonschema.validate(cuda, json.loads((tmp_path / "cuda/launch.schema.json").read_text()))
    assert (cuda["version"], cuda["files"]["source"]) == (3, "kernels.cu")
    assert all(cuda[key] == ptx[key] for key in ("launches", "kernels", "workspace", "target"))
    code = (tmp_path / "cuda/kernels.cu").read_text()
    assert ("extern __shared__" in code) == (cuda["launches"][0]["dynamic_shared_bytes"] > 0)
    assert f".entry {cuda['kernels'][0]['name']}(" in ptx_of(code, "sm_80").decode()
