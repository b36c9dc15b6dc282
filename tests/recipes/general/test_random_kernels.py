"""Random nests of sums, loops, branches and stores on integers, where the interpreter is exact."""

import itertools
import random

import numpy as np
import pytest

import tensmith
from tensmith.options import Options
from tensmith_dialect.interpreter import Interpreter
from tests.support.bits import assert_same_bits
from tests.support.guard_pages import run_guarded
from tests.support.kernels import kernel_module
from tests.support.schedules import rescheduled, spread


class Draft:
    """A value is a name, and the axes that it varies along at most."""

    def __init__(self, seed):
        self.random = r = random.Random(seed)
        self.sizes = {axis.upper(): r.choice((0, 1, 2, 3, 5, 9, 19, 37)) for axis in "abcd"}
        self.sizes[r.choice("AB")] = r.choice((1, 7, 70))
        self.sizes["T"] = r.choice((0, 1, 4))
        self.axes = {x: r.choice((x.upper(), max(self.sizes[x.upper()], 1))) for x in "abcd"}
        self.inputs, self.lines, self.numbers = {}, [], itertools.count()
        self.results, self.more = [], ""

    def type(self, axes):
        return "".join(f"[{self.axes.get(axis, 'T')}]x" for axis in axes) + "i32"

    def add(self, text):
        self.lines.append(f"{(name := f'%v{next(self.numbers)}')} = {text}")
        return name

    def some(self, axes):
        return self.random.sample(sorted(axes), self.random.randint(len(axes) // 2, len(axes)))

    def read(self, axes):
        axes = self.some(axes)
        self.inputs[name := f"x{len(self.inputs)}"] = self.type(axes)
        return self.add(f"{name}[{', '.join(f'${axis}' for axis in axes)}]")

    def value(self, axes, known, depth, barred):
        """`axes` may have loops' indices. A sum may not run along those that are `barred`."""
        r, fitting = self.random, [name for name, own in known if own <= axes]
        kind = r.choice(("sum", "sum", "op", "op", "repeat", "for", "while", "if")) if depth else ""
        if not kind:
            return r.choice(fitting) if fitting and r.random() < 0.5 else self.read(axes)
        axes = set(self.some(axes)) if r.random() < 0.3 else axes
        if kind == "sum" and (
            free := sorted(self.axes.keys() - barred - (axes if barred else set()))
        ):
            over = r.choice(free)
            x, y = (self.value(axes | {over}, known, n, barred) for n in (depth - 1, 0))
            how = r.choice(
                (
                    f"contract {x}, {y} {{",
                    f'reduce {x} {{kind = "sum", ',
                    f'reduce {x} {{kind = "max", ',
                )
            )
            name = self.add(f'kernel.{how}axes = ["${over}"]}}')
        elif kind in ("sum", "op"):
            x, y = (self.value(axes, known, depth - 1, barred) for _ in range(2))
            name = self.add(f"graph.{r.choice(('add', 'mul', 'xor', 'div'))} {x}, {y}")
        else:
            name = self.control_flow(kind, axes, known, depth - 1, barred)
        known.append((name, axes))
        return name

    def control_flow(self, kind, axes, known, depth, barred):
        first, n, lines = self.value(axes, known, depth, barred), next(self.numbers), self.lines
        few, own = self.add(f"graph.and {first}, 3"), f"%c{n}"
        inner, barred = [*known, (own, axes)], barred | axes | {"."}
        if kind == "if":
            name = self.add(f"graph.if {self.add(f'graph.less {few}, 2')} {{")
            for end in ("} else {", "}"):
                lines += [f"graph.yield {self.value(axes, [*known], depth, barred)}", end]
            return name
        if kind == "repeat":
            head, axes = f'repeat {{index = "$t{n}", steps = "T"}}', axes | {f"t{n}"}
        elif kind == "for":
            head = f"for %t{n} to {self.add(f'graph.cast {few} {{to = i64}}')}"
        else:
            head = f'while {{index = "$t{n}"}}'
        name = self.add(f"graph.{head} iter_args({own} = {first}) {{")
        if kind == "while":
            odd = self.add(f"graph.not_equal {self.add(f'graph.and {own}, 3')}, 0")
            early = self.add(f'kernel.holds {{where = ["3-$t{n}"]}}')
            lines += [f"graph.condition {self.add(f'graph.and {odd}, {early}')}", "} do {"]
        lines += [
            f"graph.yield {self.add(f'graph.add {own}, {self.value(axes, inner, depth, barred)}')}",
            "}",
        ]
        return name

    def stores(self, axes, known):
        """A recurrence in place, whose stores a branch guards."""
        order = self.random.sample([*axes, "t"], len(axes) + 1)
        self.inputs["held"], self.more = self.type(order), ", into = 0"
        at = "[{}]".format(", ".join(f'"${axis}"' for axis in order))
        self.lines.append('graph.repeat {index = "$t", steps = "T"} iter_args() {')
        back = at.replace("$t", "$t-1")
        old = self.add(f'kernel.load {{at = {back}, where = ["$t-1"]}} : tensor<i32>')
        x = self.value({*axes, "t"}, [*known, (old, {*axes})], 2, {*axes, "."})
        stays = self.add(f"graph.less {self.add(f'graph.and {x}, 3')}, 1")
        self.lines += [f"graph.if {stays} {{", "graph.yield", "} else {"]
        self.lines += [f"kernel.store {self.add(f'graph.add {old}, {x}')} {{at = {at}}}"]
        self.lines += ["graph.yield", "}", "graph.yield", "}"]
        self.results.append(self.type(order))

    def module(self):
        r, known, writes, barred = self.random, [], [], set()
        axes = r.sample("abc", r.randint(1, 3))
        if r.random() < 0.3:
            self.stores(axes[:2], known)
            barred = {*axes[:2]}
        for _ in range(r.randint(1, 2)):
            own = axes if r.random() < 0.7 else self.some(axes)
            writes.append(
                f"[{', '.join(f'${x}' for x in own)}] = {self.value({*own}, known, 3, barred)}"
            )
            self.results.append(self.type(own))
        self.inputs["sizes"] = "[A]x[B]x[C]x[D]x[T]xi1"
        body = "\n".join([*self.lines, *writes])
        used = {axis: extent for axis, extent in self.axes.items() if f"${axis}" in body}
        return kernel_module(self.inputs, " ".join(self.results), used, body, self.more)


def check(seed):
    draft = Draft(seed)
    module, numbers = draft.module(), np.random.default_rng(seed)
    inputs = {
        port.name: np.array(
            numbers.integers(-9, 9, x.tensor.concrete_shape(draft.sizes)), x.tensor.element.dtype
        )
        for port, x in zip(module.entry.inputs, module.entry.arguments, strict=True)
    }
    expected = tuple(Interpreter(module)(**inputs))
    device, target = ("cuda-sim", "sm_80") if seed % 4 == 0 else ("cpu", None)
    module = tensmith.run_passes(module, "inline,write-in-place,schedule", target=target)
    if seed % 8 < 4:
        module = rescheduled(module, Options(machine=target).target, draft.random)
    module = spread(tensmith.run_passes(module, "lower", target=target))
    program = tensmith.compile(module, device=device, target=target)
    results = (
        run_guarded(program, inputs, expected, seed % 3) if device == "cpu" else program.run(inputs)
    )
    assert_same_bits(results, expected)


@pytest.mark.parametrize("seed", range(10))
def test_a_random_kernel_computes_what_the_interpreter_does(seed):
    check(seed)
