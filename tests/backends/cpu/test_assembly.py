"""What the emitted instructions look like, for each vector file and whatever the host is."""

import re

import pytest

import tensmith
from tensmith.backends.llvm.codegen import generate
from tensmith.backends.registry import source_of
from tensmith.driver import lower_module
from tensmith.options import Options
from tests.support.machine_code import assembly

PRODUCTS = {
    "fixed": """
    func.func @main(%x: tensor<1024x1024xf32>, %w: tensor<1024x1024xf32>) -> tensor<1024x1024xf32> {
      %y = graph.matmul %x, %w
      return %y
    }""",
    "layer": """
    func.func @main(%x: tensor<[T]x768xf32>, %b: tensor<3072xf32>) -> tensor<[T]x3072xf32> {
      %w = graph.parameter {name = "w"} : tensor<768x3072xf32>
      %0 = graph.matmul %x, %w
      %1 = graph.add %0, %b
      %y = graph.gelu %1
      return %y
    }""",
    "symbolic": """
    func.func @main(%x: tensor<[B]x[M]x[K]xf32>, %w: tensor<[N]x[K]xf32>) -> tensor<?x?x?xf32> {
      %t = graph.transpose %w
      %y = graph.matmul %x, %t
      return %y
    }""",
}
# A full-width FMA, the accumulators of the register tile, and an access to the stack.
VECTOR_FILES = {
    "x86-64-v3": (r"vfmadd\d+ps\s.*%ymm\d+$", 12, r"\(%rsp"),
    "x86-64-v4": (r"vfmadd\d+ps\s.*%zmm\d+$", 24, r"\(%rsp"),
    "neoverse-n1": (r"fmla\sv\d+\.4s", 24, r"\[sp"),
}


def innermost_loops(text):
    """The instructions of each basic block that branches back to its own label."""
    for label, block in re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)*)", text, re.MULTILINE):
        lines = [line.strip() for line in block.splitlines()]
        if ends := [at for at, line in enumerate(lines) if line.endswith(label)]:
            yield lines[: ends[0] + 1]


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("target", VECTOR_FILES)
def test_the_inner_loop_is_full_width_fmas_with_no_spills(target, product):
    fma, accumulators, stack = VECTOR_FILES[target]
    loops = [
        (loop, [line for line in loop if re.match(fma, line)])
        for loop in innermost_loops(assembly(PRODUCTS[product], target))
        # The epilogue's polynomials and the one-row path have FMAs too, but they also store, or
        # transpose what they load.
        if not any(
            re.match(r"vunpck|vshuf|st[rp]|vmov\w+\s%.mm\d+, .*\(", line)
            and not re.search(stack, line)
            for line in loop
        )
    ]
    loop, fmas = max(loops, key=lambda found: len(found[1]))
    assert fmas and len(fmas) % accumulators == 0
    assert [line for line in loop if re.search(stack, line)] == []
    assert [line for line in loop if re.match(r"v?f?(mul|add)p|fmul|fadd|vfmadd|fml", line)] == fmas
    # Loads, broadcasts and the loop's own counting take no more slots than the arithmetic.
    assert len(loop) <= 2.1 * len(fmas)


@pytest.mark.parametrize(
    ("target", "register"),
    [("x86-64-v2", "%xmm"), ("x86-64-v3", "%ymm"), ("x86-64-v4", "%zmm"), ("neoverse-n1", ".4s")],
)
def test_a_pointwise_chain_is_one_vector_loop_that_contracts_nothing(target, register):
    text = """
    func.func @main(%a: tensor<[N]xf32>, %b: tensor<[N]xf32>) -> tensor<[N]xf32> {
      %0 = graph.mul %a, %b
      %1 = graph.add %0, %a
      return %1
    }"""
    code = assembly(text, target)
    (loop,) = innermost_loops(code)
    arithmetic = [line for line in loop if re.match(r"v?(mul|add)ps|fmul|fadd", line)]
    assert arithmetic and all(register in line for line in arithmetic)
    assert "fmadd" not in code and "fmla" not in code


@pytest.mark.parametrize(("taps", "hidden"), [(2, 0), (9, 1)])
def test_llvm_is_shown_one_pointer_for_many_addresses_that_differ_by_constants(taps, hidden):
    lines = [
        f"%s{n} = graph.slice %x {{axes = [0], starts = [{n}], ends = [{n + 4096}]}}\n"
        f"%y{n + 1} = graph.add %y{n}, %s{n}"
        for n in range(taps)
    ]
    text = "\n".join(
        [
            "func.func @main(%x: tensor<4200xf32>, %y0: tensor<4096xf32>) -> tensor<4096xf32> {",
            *lines,
            f"return %y{taps} }}",
        ]
    )
    options = Options(machine="x86-64-v3")
    ir = source_of(lower_module(tensmith.parse(text), options), options.target)
    assert ir.count("freeze ptr") == hidden
    (loop,) = innermost_loops(generate(ir, options.target, assembly=True).decode())
    assert sum(not line.startswith("v") for line in loop) <= 4  # the constants are displacements


@pytest.mark.parametrize("target", VECTOR_FILES)
def test_rows_with_a_symbolic_stride_spill_no_pointers(target):
    text = """
    func.func @main(%x: tensor<[N]x[M]xf64>) -> tensor<[N]x[M]xf64> {
      %n = graph.size {of = "M-1"}
      %out = graph.for %t to %n iter_args(%y = %x) {
        %j = graph.add %t, 1
        %before = graph.dynamic_slice %y, %t {axis = 1, size = 1}
        %here = graph.dynamic_slice %y, %j {axis = 1, size = 1}
        %v = graph.fma %before, 0.5, %here
        %next = graph.dynamic_update %y, %v, %j {axis = 1}
        graph.yield %next
      }
      return %out
    }"""
    loop = max(innermost_loops(assembly(text, target)), key=len)
    assert sum("fmadd" in line for line in loop) >= 4
    assert [line for line in loop if re.search(VECTOR_FILES[target][2], line)] == []
