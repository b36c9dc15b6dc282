"""The compiler's work grows in step with the program. Work is counted in Python's calls."""

import cProfile
from itertools import pairwise

import pytest

import tensmith


def function(arguments, lines, results):
    """`arguments` and `results` map names to types."""
    header = ", ".join(f"%{name}: {type}" for name, type in arguments.items())
    returned = ", ".join(f"%{name}" for name in results)
    body = "\n".join([*lines, f"return {returned}"])
    return tensmith.parse(
        f"func.func @main({header}) -> ({', '.join(results.values())}) {{{body}}}"
    )


def calls(work, *arguments):
    with cProfile.Profile(builtins=False) as profile:
        work(*arguments)
    return sum(entry.callcount for entry in profile.getstats())


def sum_of_unnamed(order):
    lines = [f"%s{n} = graph.add %x{a}, %x{b}" for n, (a, b) in enumerate(pairwise(order))]
    arguments = {f"x{n}": "tensor<?xf32>" for n in sorted(order)}
    return function(arguments, lines, {"s0": "tensor<?xf32>"})


@pytest.mark.parametrize("step", [1, -1])
def test_binding_unnamed_sizes(step):
    def bind(module):
        bound = tensmith.run_passes(module, "bind").entry
        assert len({argument.type for argument in bound.arguments}) == 1

    few, many = (calls(bind, sum_of_unnamed(range(n)[::step])) for n in (100, 400))
    assert many < 5 * few


def test_binding_sizes_that_each_follow_from_the_next():
    def work(count):
        arguments = {f"x{n}": f"tensor<[N{n}]xf32>" for n in range(count + 1)}
        lines = [
            f"%p{n} = graph.concat %x{n + 1}, %x{n + 1} {{axis = 0}}\n"
            f"%q{n} = graph.concat %x{n}, %x{count} {{axis = 0}}\n"
            f"%s{n} = graph.add %p{n}, %q{n}"
            for n in range(count - 1)
        ]
        module = function(arguments, lines, {"x0": "tensor<[N0]xf32>"})
        dims = {f"N{count}": 3, f"N{count - 1}": 4}

        def bind():
            bound = tensmith.run_passes(module, "bind", dims=dims).entry
            assert bound.arguments[0].tensor.shape == (3 + 2 ** (count - 1),)

        return calls(bind)

    assert work(60) < 5 * work(15)
