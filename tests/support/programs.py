"""Small programs from their statements alone."""

import tensmith
from tensmith_dialect import sizes
from tensmith_dialect.text.size_syntax import parse_size
from tests.support.bits import assert_same_bits
from tests.support.graphs import Graph
from tests.support.guard_pages import run_guarded
from tests.support.oracle import expected_bits


def module_of(body, results, **arguments):
    """`body` has statements apart by `;`. Types are given without `tensor<>`."""
    ports = ", ".join(f"%{name}: tensor<{type}>" for name, type in arguments.items())
    types = ", ".join(f"tensor<{type}>" for type in results.split(", "))
    lines = body.replace(";", "\n")
    return tensmith.parse(f"func.func @main({ports}) -> ({types}) {{\n{lines}\n}}")


def checked_program(module, sizes=(), bound=(), **options):
    """The program, once it has given the right bits. The arguments in `bound` are constants."""
    inputs = Graph(module, {}, 0).inputs(dict(sizes))
    expected = expected_bits(module, inputs)
    constants = {name: inputs.pop(name) for name in bound}
    program = tensmith.compile(module, constants=constants, **options)
    assert_same_bits(program.run(inputs), expected)
    return program


def assert_computes(program, graph, dims, at_end=True):
    inputs = graph.inputs(dims)
    expected = expected_bits(graph.module, inputs)
    assert_same_bits(run_guarded(program, inputs, expected, at_end), expected, f"at {dims}")


def launches(program):
    """Without those that only a long call has in place of another, as on a GPU."""
    return sum(at_least_sizes(launch["needed"]) for launch in program.plan["launches"])


def at_least_sizes(size):
    """A size of the plan, for the smallest tensors."""
    return sizes.smallest(parse_size(str(size)))
