"""Rows that are one thread's pass through shared memory, and change no bit on the way."""

import numpy as np
import pytest

import tensmith
from tensmith.audit.lint.remarks import lint
from tensmith.driver import outline_module
from tensmith.options import Options
from tensmith.targets import TARGETS


def sweep(steps, source, destination):
    return f"""
    %n = graph.size {{of = "{steps}"}}
    %last = graph.size {{of = "M-1"}}
    %y = graph.for %t to %n iter_args(%z = %x) {{
      %next = graph.add %t, 1
      %back = graph.sub %last, %t
      %further = graph.sub %back, 1
      %p = graph.dynamic_slice %z, %{source} {{axis = 1, size = 1}}
      %c = graph.dynamic_slice %z, %{destination} {{axis = 1, size = 1}}
      %v = graph.fma %p, -0.3, %c
      %z2 = graph.dynamic_update %z, %v, %{destination} {{axis = 1}}
      graph.yield %z2
    }}"""


DISTANCES = """
    %each = graph.unsqueeze %x {axes = [1]}
    %gap = graph.sub %each, %c
    %square = graph.mul %gap, %gap
    %far = graph.reduce_sum %square {axes = [2], keepdims = false}"""
COLUMN = "%{} = graph.slice %x {{starts = [{}], ends = [{}], axes = [1]}}\n"
ROWS = {"x": "[N]x[M]xf64"}
PAIRS = {"x": "[N]x[D]xf32", "c": "[K]x[D]xf32"}
# Arguments, the result, the body, the sizes of a call that has to be clean, and of other calls.
CASES = {
    "forward": (
        ROWS,
        ROWS["x"],
        sweep("M-1", "t", "next"),
        (1000, 300),
        [(901, 6), (9, 1), (0, 4)],
    ),
    "backward": (ROWS, ROWS["x"], sweep("M-1", "back", "further"), (10**5, 12), [(30, 16), (5, 7)]),
    "half_a_row": (ROWS, ROWS["x"], sweep("M floordiv 2", "t", "next"), None, [(30, 9)]),
    "matrices": (
        {"x": "[N]x2x3xf64", "c": "[N]x3x4xf64"},
        "[N]x2x4xf64",
        "%y = graph.matmul %x, %c",
        (10**5,),
        [(301,), (2,)],
    ),
    "distances": (
        PAIRS,
        "[N]x[K]xf32",
        f"{DISTANCES}\n%y = graph.neg %far",
        (2000, 3, 2000),
        [(50, 8, 7), (3, 2, 131), (40, 0, 9), (20, 9, 9)],
    ),
    "nearest": (
        {"x": "[N]x[D]xf32", "c": "40x[D]xf32"},
        "[N]xi64",
        f"{DISTANCES}\n%y = graph.argmin %far {{axis = 1, keepdims = false}}",
        (10**5, 8),
        [(27700, 2), (5, 3)],
    ),
    "softmax": ({"x": "[N]x4xf32"}, "[N]x4xf32", "%y = graph.softmax %x", (10**5,), [(300,), (1,)]),
    "fields": (
        {"x": "[N]x2xf32"},
        "[N]x1xf32",
        f"{COLUMN.format('a', 0, 1)}{COLUMN.format('b', 1, 2)}%y = graph.sub %a, %b",
        (10**5,),
        [(300,)],
    ),
    "channels_last": (
        {"x": "2x3x[N]xf32"},
        "2x[N]x3xf32",
        "%y = graph.transpose %x {perm = [0, 2, 1]}",
        (10**5,),
        [(301,), (1,)],
    ),
    "channels_first": (
        {"x": "[N]x3xi64"},
        "3x[N]xi64",
        "%y = graph.transpose %x",
        (10**5,),
        [(300,)],
    ),
    "joined_axes": (
        {"x": "20x[N]x50xf32"},
        "[50*N]x20xf32",
        '%t = graph.transpose %x {perm = [2, 1, 0]}\n%y = graph.reshape %t {shape = ["50*N", 20]}',
        (200,),
        [(3,), (0,)],
    ),
}


def module_of(name):
    arguments, result, body, *_ = CASES[name]
    header = ", ".join(f"%{x}: tensor<{type}>" for x, type in arguments.items())
    return tensmith.parse(
        f"func.func @main({header}) -> tensor<{result}> {{\n{body}\nreturn %y\n}}"
    )


def call_of(name, numbers):
    extents = (x for type in CASES[name][0].values() for x in type.split("x"))
    return dict(zip(dict.fromkeys(x[1:-1] for x in extents if x[0] == "["), numbers, strict=True))


def draw(type, call):
    *extents, element = type.split("x")
    shape = [call[x[1:-1]] if x[0] == "[" else int(x) for x in extents]
    values = 9 * np.random.default_rng(len(shape) + sum(shape)).standard_normal(shape)
    return values.astype(f"{element[0]}{int(element[1:]) // 8}")


def kinds(program, call, monkeypatch):
    monkeypatch.setattr("tensmith.backends.cuda.lint.find_ptxas", lambda: None)
    return [x.kind for x in lint(program, TARGETS["sm_80"], call).remarks]


@pytest.mark.parametrize("name", CASES)
def test_they_are_coalesced_and_have_the_bits_of_the_cpu(name, monkeypatch):
    arguments, _, _, large, others = CASES[name]
    module = module_of(name)
    gpu, cpu = (tensmith.compile(module, device=device) for device in ("cuda-sim", "cpu"))
    for numbers in others:
        arrays = [draw(type, call_of(name, numbers)) for type in arguments.values()]
        np.testing.assert_array_equal(gpu(*arrays), cpu(*arrays), strict=True)
    if large:
        assert kinds(gpu.executable, call_of(name, large), monkeypatch) == []


def test_rows_that_do_not_fit_stay_where_they_are(monkeypatch):
    program = tensmith.compile(module := module_of("forward"), device="cuda-sim")
    x = draw(ROWS["x"], {"N": 2, "M": 2049})
    np.testing.assert_array_equal(program(x), tensmith.compile(module)(x))
    assert program.driver.launches[-1].total.shared_requests == 0
    assert kinds(program.executable, {"N": 10**5, "M": 1000}, monkeypatch) == ["uncoalesced"]


@pytest.mark.parametrize("target", ["sm_75", "webgpu", "apple7"])
def test_the_copies_leave_room_for_the_version_with_long_rows(target):
    program = outline_module(module_of("distances"), Options(machine=target))
    assert max(x.shared_bytes for x in program.launches) <= TARGETS[target].shared_bytes


def test_a_constant_is_turned_once_for_a_product_with_one_row(monkeypatch):
    text = """func.func @main(%x: tensor<[M]x300xf32>, %w: tensor<500x300xf32>)
      -> tensor<[M]x500xf32> {
      %turned = graph.transpose %w
      %y = graph.matmul %x, %turned
      return %y
    }"""
    module, x, w = tensmith.parse(text), draw("1x300xf32", {}), draw("500x300xf32", {})
    gpu, cpu = (tensmith.compile(module, constants={"w": w}, device=x) for x in ("cuda-sim", "cpu"))
    np.testing.assert_array_equal(gpu(x), cpu(x))
    assert "map" not in "".join(x.kernel for x in gpu.executable.launches)
    assert kinds(gpu.executable, {"M": 1}, monkeypatch) == []
