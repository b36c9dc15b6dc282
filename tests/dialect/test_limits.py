"""A short text cannot ask for unbounded time or memory (docs/reference/limits.md)."""

import numpy as np
import pytest

import tensmith
from tensmith.frontend import table
from tensmith_dialect import limits
from tensmith_dialect.text import parser

HUGE = 2**62


def main(arguments, *lines, result="tensor<f32>"):
    return f"func.func @main({arguments}) -> {result} {{\n" + "\n".join(lines) + "\nreturn %y }"


def chain(step, count):
    lines = (step.format(x=f"%x{n}", t=f"%t{n}", y=f"%x{n + 1}") for n in range(count))
    return main("%x0: tensor<[N]xf32>", *lines)


def call_tree(depth):
    header = "func.func @f{}(%x: tensor<f32>) -> tensor<f32> {{ {}\n return %y }}\n"
    twice = "%t = func.call @f{0}(%x)\n %y = func.call @f{0}(%t)"
    callers = (header.format(n + 1, twice.format(n)) for n in range(depth))
    return header.format(0, "%y = graph.neg %x") + "".join(callers)


def size(text):
    return main("%x: tensor<[N]xf32>", f'%y = graph.size {{of = "{text}"}}')


SQUARE = (
    '{t} = graph.einsum {x}, {x} {{equation = "i,j->ij"}} {y} = graph.reshape {t} {{shape = [-1]}}'
)
SUMS = "x".join("[" + "+".join(f"{axis}{n}" for n in range(20)) + "]" for axis in "abcdefgh")
REFUSED = {
    "calls": (call_tree(60), "more than 1000000 ops once its calls are inlined"),
    "argument": (main(f"%y: tensor<{HUGE}x2xf32>"), "overflow 64 bits"),
    "empty": (main(f"%y: tensor<0x{HUGE}x{HUGE}xi8>"), "overflow 64 bits"),
    "result": (
        main("%x: tensor<f32>", f"%y = graph.broadcast %x {{shape = [{HUGE}]}}"),
        "graph.broadcast: the bytes of .* overflow 64 bits",
    ),
    "coefficient": (
        main(f"%x: tensor<[{HUGE}*N]xi8>", "%y = graph.concat %x, %x {axis = 0}"),
        "has numbers that overflow 64 bits",
    ),
    "remainders": (size("N" + "".join(f" mod {99 - n}" for n in range(60))), "characters to spell"),
    "power": (size("N*" * 50_000 + "N"), "a product of more than 64"),
    "squares": (chain(SQUARE, 60), "a product of more than 64"),
    "sums": (main(f"%x: tensor<{SUMS}xf32>", "%y = graph.flatten %x {axis = 0}"), "16384 terms"),
    "ops": (main("", "%a =\n" * (limits.MAX_OPS + 1)), "has more than 1000000 ops"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_past_a_limit(name):
    text, cause = REFUSED[name]
    with pytest.raises(tensmith.CompileError, match=cause):
        tensmith.parse(text)


def test_a_fixed_size_that_overflows(device):
    square = "tensor<[N]x[N]xf32>"
    module = tensmith.parse(main(f"%x: {square}", "%y = graph.neg %x", result=square))
    with pytest.raises(tensmith.CompileError, match="overflow 64 bits"):
        tensmith.compile(module, device=device, dims={"N": 2**40})


def test_a_long_sum_of_sizes_prints_and_parses():
    names = range(300)
    arguments = ", ".join(f"%x{n}: tensor<[N{n}]xf32>" for n in names)
    joined = f"%all = graph.concat {', '.join(f'%x{n}' for n in names)} {{axis = 0}}"
    module = tensmith.parse(
        main(arguments, joined, "%y = graph.reduce_sum %all {keepdims = false}")
    )
    assert str(tensmith.parse(str(module))) == str(module)


def test_fusion_keeps_within_a_gpu_kernels_parameters():
    arguments = ", ".join(f"%x{n}: tensor<f32>" for n in range(601))
    lines = [f"%x{n + 601} = graph.fma %x{2 * n}, %x{2 * n + 1}, %x{n + 600}" for n in range(300)]
    module = tensmith.parse(main(arguments, *lines, "%y = graph.neg %x900"))
    launches = tensmith.compile(module, device="cuda-sim").executable.launches
    assert 100 < max(len(launch.buffers) for launch in launches) <= limits.MAX_GPU_PARAMETERS


def test_text_that_is_too_long(monkeypatch, tmp_path):
    for module in (parser, table):
        monkeypatch.setattr(module, "MAX_TEXT_BYTES", 1000)
    (tmp_path / "long.mlir").write_text(" " * 1001)
    for read, source in (
        (tensmith.parse, " " * 1001),
        (tensmith.load, tmp_path / "long.mlir"),
        (tensmith.load, "/dev/zero"),
    ):
        with pytest.raises(tensmith.CompileError, match="GiB of text"):
            read(source)


@pytest.mark.parametrize(
    "splat",
    [
        "%w = graph.constant dense<0.5> : tensor<2048x1024x3x3xf32>",
        "%h = graph.constant dense<0.5> : tensor<f32>\n"
        "%w = graph.broadcast %h {shape = [2048, 1024, 3, 3]}",
    ],
)
def test_a_huge_splat_is_never_stored(splat):
    text = main(
        "%x: tensor<1x1024x3x3xf32>",
        splat,
        "%y = graph.conv %x, %w",
        result="tensor<1x2048x1x1xf32>",
    )
    program = tensmith.compile(tensmith.parse(text))
    assert sum(array.nbytes for array in program.executable.constants) < 1000
    assert (program(np.ones((1, 1024, 3, 3), "f")) == 4608).all()
