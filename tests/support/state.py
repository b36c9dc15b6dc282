"""Small programs with state, and a comparison with the interpreter."""

import numpy as np

import tensmith
from tensmith_dialect.builder import Builder
from tensmith_dialect.interpreter import Interpreter
from tests.support.bits import as_tuple


def module_of(arguments, results, body):
    """Statements may be parted by semicolons, and `<...>` stands for `tensor<...>`."""
    text = f"func.func @main({arguments}) -> ({results}) {{\n{body}\n}}"
    return tensmith.parse(
        text.replace(";", "\n").replace(" <", " tensor<").replace("(<", "(tensor<")
    )


def with_host_loops(module):
    """No loop of it moves into a kernel, since `fuse-loops` finds that it has run already."""
    b = Builder()
    b.create(
        "graph.remark", (), {"rewrite": "fuse-loops", "applied": False, "nodes": [], "reason": ""}
    )
    return module.with_functions(module.entry.with_ops([*b.ops, *module.entry.body.ops]))


def ramp(*shape):
    """Distinct small integers, on which float arithmetic is exact."""
    return np.arange(1, 1 + np.prod(shape, dtype=int), dtype=np.float32).reshape(shape)


def assert_like_interpreter(module, program, *arguments, constants=None):
    """The same results, in the donated arrays where there are any, and no other input changed."""
    arrays = [np.array(argument) for argument in arguments]
    expected = Interpreter(module, constants or {})(*arrays)
    results = as_tuple(program(*arrays))
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, wanted, strict=True)
    for input, array, original in zip(program.inputs, arrays, arguments, strict=True):
        if input.donate is None:
            np.testing.assert_array_equal(array, original)
        else:
            assert results[input.donate] is array
