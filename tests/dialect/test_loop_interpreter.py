"""The interpreter of the loop dialect gives compiled code's bits, and reports what is undefined."""

import re

import numpy as np
import pytest

import tensmith
from tensmith.driver import lower_module
from tensmith.options import Options
from tensmith_dialect.loop_interpreter.tasks import LoopFault
from tests.ops.cases import CASES
from tests.support.bits import assert_same_bits
from tests.support.programs import module_of


def lowered(module, target, **options):
    """Before `legalize`, and after."""
    loops = lower_module(module, Options(machine=target, **options))
    return loops, tensmith.run_passes(loops, "legalize", target=target)


@pytest.mark.sampled(4, 40, always=True)
@pytest.mark.parametrize(("device", "target"), [("cpu", None), ("cuda-sim", "sm_80")])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_it_gives_the_bits_of_compiled_code(case, device, target):
    case = case.in_first_element()
    inputs = case.inputs(case.dims[-1], edges=True)
    expected = case.compile(device=device, target=target).run(inputs)
    for module in lowered(case.module, target, constants=case.constants):
        assert_same_bits(tensmith.interpret(module, inputs, constants=case.constants), expected)


@pytest.mark.parametrize(("type", "dtype"), [("f16", "f2"), ("f32", "f4")])
def test_tensor_cores_and_their_copies(type, dtype):
    body = "%y = graph.matmul %a, %b; return %y"
    module = module_of(body, f"48x40x{type}", a=f"48x72x{type}", b=f"72x40x{type}")
    a, b = (np.random.default_rng(0).integers(-4, 5, n).astype(dtype) for n in ((48, 72), (72, 40)))
    for text in lowered(module, "sm_80", settings={"tensor-cores": "tf32"}):
        assert "loop.mma" in str(text)
        assert_same_bits(tensmith.interpret(text, {"a": a, "b": b}), a @ b)


def launched(body, attributes="loop.tasks = 2"):
    lines = body.replace(";", "\n")
    module = tensmith.parse(f"""func.func @main(%x: tensor<8xi32>) -> tensor<8xi32> {{
      %y = loop.launch %x {{kernel = @k}} : tensor<8xi32>
      return %y
    }}
    func.func @k(%in: !loop.buffer<8xi32>, %out: !loop.buffer<8xi32>) attributes {{{attributes}}} {{
      %own = loop.alloc : !loop.buffer<4xi32, private>
      %v = loop.load %in {{at = "4*$task+$lane"}} : vector<4xi32>
      {lines}
      return
    }}""")
    return tensmith.interpret(module, {"x": np.arange(8, dtype="i4")})


STORE = 'loop.store %out, %w {at = "4*$task+$lane"}'
HALF_KEPT = (
    'loop.store %own, %v {at = "$lane", where = ["1-$lane"]};'
    '%u = loop.load %own {at = "$lane"} : vector<4xi32>;'
)
EMPTY = "do { loop.yield } do { loop.yield }"


@pytest.mark.parametrize(
    ("body", "line", "message"),
    [
        (
            f'%w = loop.load %in {{at = "4*$task+$lane+1"}} : vector<4xi32>; {STORE}',
            8,
            "loop.load: it reads element 8 of %in, which has 8 elements (in @k, with $task = 1)",
        ),
        ('loop.store %out, %v {at = "4*$task-$lane"}', 8, "it writes element -1 of %out"),
        ('loop.store %own, %v {at = "$task+$lane"}', 8, "element 4 of %own, which has 4"),
        ('loop.store %in, %v {at = "$lane"}', 8, "which is an operand of the launch"),
        ('loop.store %out, %v {at = "$lane"}', 2, "@k leaves element 4 of %out unwritten"),
        (f"%w = loop.div %v, %v; {STORE}", 8, "it divides by 0 (in @k, with $task = 0)"),
        (
            f"{HALF_KEPT} %w = loop.add %u, %v; {STORE}",
            9,
            "a part of %own that nothing has written, and that reaches element 2 of %out",
        ),
        (
            f'{HALF_KEPT} %c = loop.compare %u, %v {{kind = "lt"}}; %a = loop.any %c;'
            f"loop.if %a {EMPTY}",
            9,
            "and that decides a branch",
        ),
        (
            f'{HALF_KEPT} %i = loop.convert %u : vector<4xi64>; loop.let %i {{name = "$i"}}',
            9,
            "and that becomes an index",
        ),
    ],
)
def test_a_fault_is_reported_at_its_op(body, line, message):
    with pytest.raises(LoopFault, match=re.escape(message)) as caught:
        launched(body)
    assert caught.value.location.line == line


def test_unwritten_lanes_may_be_loaded_and_dropped():
    body = f"{HALF_KEPT} %w = loop.shuffle %u, %v {{lanes = [1, 0, 6, 7]}}; {STORE}"
    assert launched(body).tolist() == [1, 0, 2, 3, 5, 4, 6, 7]


@pytest.mark.parametrize("op", ["loop.barrier", "%e = loop.exchange %c {mask = 1}"])
def test_threads_have_to_act_together(op):
    body = '%c = loop.holds {where = ["15-$thread"]} : i1;'
    body += f"loop.if %c do {{ {op}; loop.yield }} do {{ loop.yield }}"
    with pytest.raises(LoopFault, match=r"does not reach it .* \$thread = 16"):
        launched(body, "loop.tasks = 1, loop.threads = 32")
