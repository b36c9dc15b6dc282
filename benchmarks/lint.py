"""`python -m benchmarks.lint`: the GPU lint over the benchmarks' programs, at their sizes."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

import click

import tensmith
from tensmith.audit.lint.remarks import lint
from tensmith.backends.artifacts.lint import Lint
from tensmith.driver import outline_module
from tensmith.frontend.specialize import import_variant
from tensmith.frontend.table import open_source
from tensmith.options import Options
from tensmith.passes.discardable import spans
from tensmith.targets import TARGETS, Gpu
from tensmith_dialect.signature import Signature
from tensmith_runtime.instructions import Read

from .science import SCIENCE
from .suite import WORKLOADS
from .workload import ModelFile, Workload
from .zoo import ARCHITECTURES, ZOO

_GPUS = [name for name, target in TARGETS.items() if isinstance(target, Gpu)]


@dataclass(frozen=True)
class Shape:
    """A program whose result is small or whose work is lopsided, which invites too few blocks."""

    arguments: str
    result: str
    body: str
    call: dict[str, int]

    def module(self) -> tensmith.Module:
        header = f"func.func @main({self.arguments}) -> {self.result}"
        return tensmith.parse(f"{header} {{\n{textwrap.dedent(self.body)}\nreturn %y\n}}")


SHAPES = {
    "column_sums": Shape(
        "%x: tensor<[N]x3xf32>",
        "tensor<1x3xf32>",
        '%y = graph.reduce %x {kind = "sum", axes = [0]}',
        {"N": 10**7},
    ),
    "gram": Shape(
        "%x: tensor<[N]x64xf32>",
        "tensor<64x64xf32>",
        """
        %turned = graph.transpose %x {perm = [1, 0]}
        %y = graph.matmul %turned, %x""",
        {"N": 10**6},
    ),
    "open_gram_f16": Shape(
        "%x: tensor<[N]x[C]xf16>",
        "tensor<[C]x[C]xf16>",
        "%turned = graph.transpose %x\n%y = graph.matmul %turned, %x",
        {"N": 10**6, "C": 64},
    ),
    "channel_means": Shape(
        "%x: tensor<[N]x16x[H]x[W]xf32>",
        "tensor<1x16x1x1xf32>",
        '%y = graph.reduce %x {kind = "mean", axes = [0, 2, 3]}',
        {"N": 64, "H": 56, "W": 56},
    ),
    "next_token": Shape(
        "%x: tensor<[B]x151936xf32>",
        "tensor<[B]x1xi64>",
        '%y = graph.reduce %x {kind = "argmax", axes = [1]}',
        {"B": 2},
    ),
    "long_softmax": Shape(
        "%x: tensor<[B]x[N]xf32>",
        "tensor<[B]x[N]xf32>",
        "%y = graph.softmax %x {axis = 1}",
        {"B": 4, "N": 10**6},
    ),
    "column_scans": Shape(
        "%x: tensor<[N]x3xf32>", "tensor<[N]x3xf32>", "%y = graph.cumsum %x", {"N": 10**7}
    ),
    "few_rows": Shape(
        "%x: tensor<[M]x4096xf16>, %w: tensor<4096x1024xf16>",
        "tensor<[M]x1024xf16>",
        "%y = graph.matmul %x, %w",
        {"M": 4},
    ),
    "filter_gradient": Shape(
        "%x: tensor<16x[B]x56x56xf32>, %dy: tensor<32x[B]x56x56xf32>",
        "tensor<16x32x3x3xf32>",
        "%y = graph.conv %x, %dy {pads = [1, 1, 1, 1]}",
        {"B": 32},
    ),
    "decoding": Shape(
        "%q: tensor<8x[M]x128xf16>, %k: tensor<8x[S]x128xf16>, %v: tensor<8x[S]x128xf16>",
        "tensor<8x[M]x128xf16>",
        """
        %turned = graph.transpose %k {perm = [0, 2, 1]}
        %scores = graph.matmul %q, %turned
        %weights = graph.softmax %scores {axis = 2}
        %y = graph.matmul %weights, %v""",
        {"M": 1, "S": 32768},
    ),
    "histogram": Shape(
        "%keys: tensor<[N]xi32>",
        "tensor<256xi32>",
        """
        %zeros = graph.constant dense<0> : tensor<256xi32>
        %one = graph.constant dense<1> : tensor<i32>
        %ones = graph.broadcast %one {shape = ["N"]}
        %y = graph.scatter %zeros, %keys, %ones {kind = "add", axis = 0}""",
        {"N": 10**7},
    ),
    "outer_sum": Shape(
        "%a: tensor<[M]x1xf32>, %b: tensor<[M]x[N]xf32>",
        "tensor<[M]x[N]xf32>",
        "%y = graph.add %a, %b",
        {"M": 3000, "N": 1000},
    ),
}
_SETS = {
    "shapes": SHAPES,
    "workloads": {n: x for n, x in WORKLOADS.items() if not isinstance(x.source, ModelFile)},
    "science": SCIENCE,
    "models": {n: x for n, x in WORKLOADS.items() if isinstance(x.source, ModelFile)},
    "zoo": ZOO | ARCHITECTURES,
}
_PROGRAMS = {name: program for group in _SETS.values() for name, program in group.items()}


def lint_of(program: Shape | Workload, target: str, fixed: bool = False) -> Lint:
    """With `fixed`, the program is compiled for the benchmark's sizes alone."""
    options = Options(machine=target)
    if isinstance(program, Shape):
        module, call, arrays = program.module(), program.call, []
    else:
        data = program.draw()
        options = replace(options, constants=data.constants)
        variant = import_variant(open_source(program.path()), options, data.inputs)
        module, options = variant.module, variant.options
        signature = Signature.of(module.entry)
        arrays = [(data.inputs | data.constants)[x.name] for x in signature.inputs]
        call = signature.bind(arrays)
    executable = outline_module(module, replace(options, dims=call) if fixed else options)
    given = {name: call[name] for name in executable.signature.derivations if name in call}
    for each in executable.every_instruction:
        if isinstance(each, Read) and each.buffer.kind == "input":
            given[each.name] = int(arrays[each.buffer.index])
    return lint(executable, cast("Gpu", TARGETS[target]), given)


@click.command(epilog=f"Sets: {', '.join(_SETS)}. Programs: {', '.join(_PROGRAMS)}.")
@click.argument("names", nargs=-1, type=click.Choice([*_SETS, *_PROGRAMS]), metavar="[NAMES]...")
@click.option("--target", type=click.Choice(_GPUS), default="sm_80", show_default=True)
@click.option("--fixed", is_flag=True, help="Compile for the benchmark's sizes, as --dim would.")
def main(names: Sequence[str], target: str, fixed: bool) -> None:
    """Lints the programs and sets NAMES, or all but the zoo. Any remark makes the exit status 1."""
    chosen = [x for name in names or [*_SETS][:-1] for x in _SETS.get(name, [name])]
    counts = Counter[str]()
    for name in dict.fromkeys(chosen):
        try:
            report = lint_of(_PROGRAMS[name], target, fixed)
        except tensmith.Error as error:
            raise click.ClickException(f"{name}: {error}") from None
        click.echo(f"{name}: {'remarks' if report.remarks else 'clean'}")
        for x in (*report.remarks, *report.notes):
            click.echo(f"  {x.kind}: {x.kernel} (launch {spans(x.launches)}): {x.message}")
        for each in report.assumed:
            click.echo(f"  assumed: {each} = {report.sizes[each]}")
        for each in report.unchecked:
            click.echo(f"  not checked: {each}")
        counts.update(remark.kind for remark in report.remarks)
    if counts:
        raise click.ClickException(", ".join(f"{count} {kind}" for kind, count in counts.items()))


if __name__ == "__main__":
    main()
