"""A costly scalar joins its user's kernel only where that does not compute it for each element."""

import pytest

import tensmith
from tests.support.programs import checked_program, launches, module_of

SCALED = "%p = graph.exp %s; %y = graph.mul %x, %p;"


@pytest.mark.parametrize(
    ("body", "length", "count"),
    [("%a = graph.neg %y", "N", 1), ("%a = graph.concat %y, %x {axis = 0}", "2*N", 2)],
)
def test_a_condition_would_keep_it_inside_the_loops(body, length, count):
    body = f"{SCALED} {body}; return %a"
    module = module_of(body, f"[{length}]xf32", x="[N]xf32", s="f32")
    checked_program(module, {"N": 37})
    assert str(tensmith.run_passes(module, "fuse")).count("kernel.compute") == count


def test_a_long_chain_is_not_repeated_in_every_thread_of_a_gpu(device):
    body = "".join(f"%v{n + 1} = graph.exp %v{n};" for n in range(30))
    module = module_of(
        f"{body} %a = graph.mul %x, %v30; return %a", "[N]xf32", x="[N]xf32", v0="f32"
    )
    assert launches(tensmith.compile(module, device=device)) == (1 if device == "cpu" else 2)
