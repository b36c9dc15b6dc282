"""f16 and bf16: every op has the bits of its f32 form, rounded once, and every cast rounds once."""

from dataclasses import replace

import numpy as np
import pytest

import tensmith
from tensmith.driver import compile_module
from tensmith.options import Options
from tensmith.targets import host_cpu
from tensmith_dialect.ops.arithmetic import convert
from tensmith_dialect.types import BF16, F16, F32, F64, I8, I32, NARROW, UI64
from tests.ops.case import Case
from tests.ops.cases import CASES
from tests.support.bits import as_tuple, assert_same_bits
from tests.support.machine_code import undefined_symbols
from tests.support.statements import module_of, runner

pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered in cast")


def one_use_of_each_op():
    """Pointwise ops share one rule, which a few of them stand for."""
    skipped = {"cast", "bitcast", "dequantize", "constant", "iota", "size", "check_index"}
    for case in CASES:
        firsts = {use.op: use for use in case.uses[::-1] if use.element is F32}
        uses = tuple(use for op, use in firsts.items() if op not in skipped)
        skipped.update(firsts)
        if uses and (not case.pointwise or case.name in ("fma", "gelu", "compare", "select")):
            yield Case(case.name, uses, case.dims[-1:], case.pointwise)


def in_element(case, element):
    return replace(case, uses=tuple(replace(use, element=element) for use in case.uses))


def assert_is_f32_rounded_once(case, element, device, **options):
    def widened(arrays):
        return {n: x.astype("f") if x.dtype == element.dtype else x for n, x in arrays.items()}

    narrow = in_element(case, element)
    program = narrow.compile(device=device, **options)
    wide = tensmith.compile(case.module, constants=widened(narrow.constants), **options)
    for dims in case.dims:
        inputs = narrow.inputs(dims, edges=element is F16 and dims is case.dims[-1])
        results = as_tuple(program.run(inputs)), as_tuple(wide.run(widened(inputs)))
        for use, got, exact in zip(narrow.use_of_each_result, *results, strict=True):
            assert_same_bits(got, exact.astype(got.dtype), use)


@pytest.mark.parametrize("case", [*one_use_of_each_op()], ids=str)
def test_an_op_is_its_f32_form_rounded_once(case):
    assert_is_f32_rounded_once(case, F16, "cpu", dims=case.dims[0])


@pytest.mark.parametrize("name", ["gelu", "reduce-sum", "matmul"])
def test_bf16_on_every_device(name, device):
    (case,) = (case for case in one_use_of_each_op() if case.name == name)
    assert_is_f32_rounded_once(case, BF16, device, dims=case.dims[0])


CASTS = tensmith.parse("""
func.func @main(%h: tensor<[N]xf16>, %b: tensor<[N]xbf16>, %f: tensor<[M]xf32>,
                %d: tensor<[M]xf64>, %i: tensor<[K]xi64>)
    -> (tensor<[N]xf32>, tensor<[N]xf64>, tensor<[N]xbf16>, tensor<[N]xi8>, tensor<[M]xf16>,
        tensor<[M]xbf16>, tensor<[M]xf16>, tensor<[M]xbf16>, tensor<[K]xbf16>, tensor<[K]xbf16>,
        tensor<[K]xbf16>, tensor<[K]xf16>) {
  %u = graph.cast %i {to = ui64}
  %w = graph.cast %i {to = i32}
  %0 = graph.cast %h {to = f32}
  %1 = graph.cast %b {to = f64}
  %2 = graph.cast %h {to = bf16}
  %3 = graph.cast %b {to = i8}
  %4 = graph.cast %f {to = f16}
  %5 = graph.cast %f {to = bf16}
  %6 = graph.cast %d {to = f16}
  %7 = graph.cast %d {to = bf16}
  %8 = graph.cast %i {to = bf16}
  %9 = graph.cast %u {to = bf16}
  %10 = graph.cast %w {to = bf16}
  %11 = graph.cast %i {to = f16}
  return %0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11
}""")


def around_ties(wide, step):
    """Each tie between two narrow floats, and its neighbours in the `wide` type."""
    every = (np.arange(0, 2**16, step, np.uint16).view(e.dtype) for e in NARROW)
    ties = np.concatenate([x.astype("d") + (x.view("u2") + 1).view(x.dtype) for x in every]) / 2
    ties = np.append(ties, [65520, 2.0**128 - 2.0**119, 1e300, 1e-300, np.inf]).astype(wide)
    return np.concatenate([np.nextafter(ties, -np.inf), ties, np.nextafter(ties, np.inf)])


@pytest.mark.parametrize("where", ["cpu", "x86-64-v2", "cuda-sim"])
def test_every_cast_rounds_once(where):
    options = {"target": where} if "x86" in where else {"device": where}
    if "target" in options and host_cpu().architecture != "x86_64":
        pytest.skip("this machine does not run x86 code")
    step = 7 if where == "cuda-sim" else 1
    h, b = (np.arange(0, 2**16, step, np.uint16).view(e.dtype) for e in NARROW)
    whole = [s * ((tie << n) + e) for tie in (257, 259) for n in range(55) for e in (-1, 0, 1)
             for s in (1, -1)]  # fmt: skip
    with np.errstate(all="ignore"):
        f, d, i = around_ties("f", step), around_ties("d", step), np.array([*whole, 0, -(2**63)])
        casts = [(h, F32), (b, F64), (h, BF16), (b, I8), (f, F16), (f, BF16), (d, F16), (d, BF16)]
        casts += [(i, BF16), (convert(i, UI64), BF16), (convert(i, I32), BF16), (i, F16)]
        expected = tuple(convert(*cast) for cast in casts)
    assert_same_bits(tensmith.compile(CASTS, **options)(h, b, f, d, i), expected)


@pytest.mark.parametrize("target", ["x86-64-v2", "x86-64-v3", "sapphirerapids", "neoverse-n1"])
def test_no_cast_calls_a_helper(target):
    options = Options("default", target, {"N": 17, "M": 1, "K": 3})
    assert not undefined_symbols(compile_module(CASTS, options))


@pytest.mark.parametrize(("element", "unit"), [(F16, 2**-10), (BF16, 2**-7)])
def test_each_op_rounds_but_a_sum_is_wide(element, unit, device):
    run, x = runner(device), np.array([1, unit / 2, unit / 2], element.dtype)
    assert run("%s = graph.add %a, %b; graph.add %s, %b", x[0], x[0], x[1]) == 1
    assert run('graph.reduce %a {kind = "sum", keepdims = false}', x[0], x) == 1 + unit


def test_a_long_sum_rounds_only_after_its_blocks_are_joined():
    x = np.zeros(2**17, np.float16)
    x[0], x[1], x[-1] = 2048, 1, 1  # each 1 alone would be lost
    assert runner("cpu")('graph.reduce %a {kind = "sum", keepdims = false}', x[0], x) == 2050


@pytest.mark.parametrize("element", NARROW)
def test_weights_stay_narrow_when_they_are_packed(element):
    module = tensmith.parse(f"""
    func.func @main(%x: tensor<[M]x64xf32>, %w: tensor<128x64x{element}>) -> tensor<[M]x128xf32> {{
      %wide = graph.cast %w {{to = f32}}
      %wt = graph.transpose %wide
      %y = graph.matmul %x, %wt
      return %y
    }}""")
    rng = np.random.default_rng(0)
    x, w = rng.integers(-9, 9, (9, 64)).astype("f"), rng.integers(-9, 9, (128, 64))
    program = tensmith.compile(module, constants={"w": w.astype(element.dtype)})
    (packed,) = program.executable.constants
    assert packed.nbytes == 2 * w.size and len(program.plan["launches"]) == 1
    for rows in (1, 9):
        assert np.array_equal(program(x[:rows]), x[:rows] @ w.T)


def test_attention_in_f16_is_one_launch():
    module = tensmith.parse("""
    func.func @main(%q: tensor<[S]x16xf16>, %k: tensor<16x[S]xf16>, %v: tensor<[S]x16xf16>)
        -> tensor<[S]x16xf16> {
      %products = graph.matmul %q, %k
      %scores = graph.mul %products, 0.25
      %p = graph.softmax %scores
      %y = graph.matmul %p, %v
      return %y
    }""")
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((300, 16)).astype("f2") for _ in range(3))
    expected = tensmith.interpret(module, {"q": q, "k": k.T, "v": v})
    for profile in ("default", "reproducible"):
        program = tensmith.compile(module, profile=profile)
        assert len(program.plan["launches"]) == 1
        np.testing.assert_allclose(program(q, k.T, v), expected, atol=2**-10)


@pytest.mark.parametrize(
    "op", ['graph.reduce %a {kind = "sum", keepdims = false}', "graph.matmul %a, %a"]
)
def test_a_kernel_that_would_accumulate_in_f16_is_refused(op):
    x = np.ones(3, np.float16)
    module = module_of(op, x[0], [x])
    with pytest.raises(tensmith.CompileError, match="cannot accumulate in f16"):
        tensmith.compile(tensmith.run_passes(module, "fuse"))
