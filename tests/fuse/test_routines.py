"""An op with an algorithm of its own: what fuses into it, and the text of its kernel."""

import numpy as np
import pytest

import tensmith
from tensmith.pipeline import PIPELINE
from tensmith_dialect.interpreter import Interpreter
from tests.support.bits import assert_same_bits
from tests.support.graphs import Graph
from tests.support.programs import checked_program, launches, module_of

SORT = "%v, %i = graph.sort %x"
WIDE, INDICES = "[N]x6xf32", "[N]x6xi64"

# The statements, the results' types and the number of launches.
# fmt: off
PROGRAMS = {
    "prologue": ("%t = graph.transpose %y; %a = graph.abs %t; %b = graph.mul %a, %x;"
                 "%v, %i = graph.sort %b; return %v, %i", f"{WIDE}, {INDICES}", 1),
    "gathered": ("%n = graph.iota {axis = 0} : tensor<3xi64>; %b = graph.gather %x, %n {axis = 1};"
                 "%v, %i = graph.sort %b; return %v", "[N]x3xf32", 1),
    "epilogue-of-both": (f"{SORT}; %c = graph.cast %i {{to = f32}}; %m = graph.mul %v, %c;"
                         "%a = graph.add %m, %x; %t = graph.transpose %a; return %t",
                         "6x[N]xf32", 1),
    "unused-values": (f"{SORT}; %a = graph.add %i, 1; return %a", INDICES, 1),
    "unused-altogether": (f"{SORT}; %a = graph.neg %x; return %a", WIDE, 1),
    "stored-and-used": (f"{SORT}; %a = graph.neg %v; return %a, %i", f"{WIDE}, {INDICES}", 2),
    "returned-twice": (f"{SORT}; return %i, %i", f"{INDICES}, {INDICES}", 2),
    "sliced": (f"{SORT}; %s = graph.slice %v {{axes = [1], starts = [1], ends = [3]}}; return %s",
               "[N]x2xf32", 2),
    "broadcast": (f"{SORT}; %b = graph.broadcast %v {{shape = [2, \"N\", 6]}}; return %b",
                  "2x[N]x6xf32", 2),
    "sum-before": ('%s = graph.scan %x {kind = "max", axis = 1}; %v, %i = graph.sort %s; return %i',
                   INDICES, 2),
    "sum-after": (f'{SORT}; %s = graph.reduce %v {{kind = "sum", axes = [1]}}; return %s',
                  "[N]x1xf32", 2),
    "two-in-a-row": (f"{SORT}; %w, %j = graph.sort %i; return %j", INDICES, 2),
    "two-side-by-side": (f"{SORT}; %w, %j = graph.sort %x {{descending = true}};"
                         "%a = graph.sub %v, %w; return %a", WIDE, 2),
    "top-1": ("%v, %i = graph.top_k %x {k = 1}; %a = graph.neg %v; return %a", "[N]x1xf32", 1),
    "unchecked-indices": ("%v, %i = graph.top_k %x {k = 2}; %g = graph.gather %y, %i; return %g",
                          "[N]x2x[N]xf32", 2),
    "works-in-an-unused-result": ("%d, %i = graph.neighbor %x, %x {k = 40}; return %i",
                                  "[N]x40xi64", 2),
}
# fmt: on


def program_named(name):
    body, results, _ = PROGRAMS[name]
    return module_of(body, results, x=WIDE, y="6x[N]xf32")


@pytest.mark.parametrize("name", PROGRAMS)
def test_fusion(name):
    module = program_named(name)
    assert launches(checked_program(module, {"N": 5})) == PROGRAMS[name][2]
    text = str(tensmith.run_passes(module, "expand-searches,decompose,fuse"))
    assert str(tensmith.parse(text)) == text
    for n in 0, 5:
        inputs = Graph(module, {}, 0).inputs({"N": n})
        fused, plain = (tensmith.interpret(x, inputs) for x in (tensmith.parse(text), module))
        assert_same_bits(fused, plain)


@pytest.mark.parametrize("name", ["prologue", "epilogue-of-both"])
def test_fusion_on_a_gpu(name):
    checked_program(program_named(name), {"N": 3}, device="cuda-sim")


def test_one_result_of_a_constant_sort_is_computed_once():
    body = f"{SORT}; %a = graph.add %v, %y; return %a, %i"
    module = module_of(body, "2x900xf32, 2x900xi64", x="2x900xf32", y="2x900xf32")
    checked_program(module, bound=["x"])


@pytest.mark.parametrize("last", ["decompose", "fuse"])
def test_the_text_after_a_pass_compiles(last):
    body = (
        "%v, %i = graph.top_k %x {k = 2, axis = 0}; %d, %j = graph.neighbor %x, %y {k = 2};"
        "return %v, %i, %j"
    )
    module = module_of(body, "2x2xf32, 2x2xi64, [N]x2xi64", x="[N]x2xf32", y="[N]x2xf32")
    names = [step.transform.name for step in PIPELINE]
    text = str(tensmith.run_passes(module, ",".join(names[: names.index(last) + 1])))
    inputs = Graph(module, {}, 0).inputs({"N": 70})
    program = tensmith.compile(tensmith.parse(text))
    assert_same_bits(program.run(inputs), tensmith.interpret(module, inputs))


KERNEL = """
func.func @main(%x: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %y = kernel.compute %x {axes = ["$m", "$n", "$i", "$j"], extents = [4, 4, 4, 4]}
  do(%in: tensor<4x4xf32>) {
    %a = kernel.read %in {at = ["$i", "$j"]}
    %rows = kernel.tabulate %a {axes = ["$i", "$j"]} : tensor<4x4xf32>
    %sorted, %order = routine.sort_runs %rows {keep = 4, run = 4}
    %b = kernel.element %sorted {at = ["$m", "$n"]}
    kernel.write %b {at = ["$m", "$n"]}
  } : tensor<4x4xf32>
  return %y
}"""
ELEMENT, WRITE = '%sorted {at = ["$m", "$n"]}', "kernel.write %b"
THROUGH, NO_RECIPE = "whole tensors go from kernel.tabulate", "no recipe fits"

# fmt: off
REFUSED = [
    ('%a {axes = ["$i", "$j"]}', '%a {axes = ["$i", "$m"]}', "that its value varies along"),
    ('%a {axes = ["$i", "$j"]}', '%a {axes = ["$i", "$i"]}', "that its value varies along"),
    ('%a {axes = ["$i", "$j"]}', '%a {axes = ["$i"]}', "needs 2 axes"),
    ("[4, 4, 4, 4]", "[4, 4, 4, 3]", "with its shape's sizes"),
    ("element %sorted", "element %rows", THROUGH),
    ("element %sorted", "read %sorted", "go through kernel.read"),
    ("sort_runs %rows", "sort_runs %in", "cannot stand here"),
    (ELEMENT, '%sorted {at = ["$m"]}', "it needs 2 indices"),
    ("routine.sort_runs %rows {keep = 4, run = 4}", "graph.sort %rows", NO_RECIPE),
    ("%sorted, %order = routine.sort_runs %rows {keep = 4, run = 4}",
     "%sorted = graph.neg %rows", NO_RECIPE),
    ("    %rows =", '%e = kernel.element %in {at = [0, 0]}\n%rows =', "go through kernel.read"),
]
SPLIT = [
    (ELEMENT, '%sorted {at = ["$m", "3-$n"]}'),
    (ELEMENT, '%sorted {at = ["$m", "$m"]}'),
    (ELEMENT, '%sorted {at = ["$m", 0]}'),
    (WRITE, '%c = kernel.read %in {at = ["$m", "$n"]}\nkernel.write %c'),
    (WRITE, '%c = kernel.element %sorted {at = ["$n", "$m"]}\n%d = graph.add %b, %c\n'
            "kernel.write %d"),
    (WRITE, '%c = kernel.reduce %b {kind = "sum", axes = ["$n"]}\nkernel.write %c'),
    (WRITE, "%c, %d = routine.sort_runs %rows {keep = 1, run = 4}\nkernel.write %b"),
]
# fmt: on


@pytest.mark.parametrize(("old", "new"), SPLIT)
def test_a_kernel_that_the_routines_recipe_cannot_take_is_split(old, new):
    module, x = tensmith.parse(KERNEL.replace(old, new)), np.arange(16, dtype="f").reshape(4, 4) % 5
    assert_same_bits(tensmith.compile(module)(x), *Interpreter(module)(x))


def test_a_kernel_as_it_is_written():
    x = np.random.default_rng(0).random((4, 4), np.float32)
    assert_same_bits(tensmith.compile(tensmith.parse(KERNEL))(x), np.sort(x))


@pytest.mark.parametrize(("old", "new", "cause"), REFUSED)
def test_refusals(old, new, cause):
    assert old in KERNEL
    with pytest.raises(tensmith.CompileError, match=cause):
        tensmith.compile(tensmith.parse(KERNEL.replace(old, new)))


def test_a_routine_without_an_epilogue_leaves_that_to_another_kernel():
    fused = tensmith.run_passes(program_named("works-in-an-unused-result"), "expand-searches,fuse")
    head, _, tail = str(fused).rpartition("kernel.write ")
    value, _, rest = tail.partition(" ")
    before, _, first_write = head.rpartition("kernel.write ")
    changed = f"{before}%z = graph.neg {value}\nkernel.write {first_write}kernel.write %z {rest}"
    split = tensmith.run_passes(tensmith.parse(changed), "split-kernels")
    assert str(split).count("kernel.compute") == str(fused).count("kernel.compute") + 1
