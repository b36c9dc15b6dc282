"""A kernel is compiled once, whatever program, names and process it stands in."""

from dataclasses import replace

import numpy as np
import pytest

import tensmith
import tensmith_dialect
from tensmith.backends.llvm.code_cache import KERNELS
from tensmith.driver import compile_lowered, compile_module, lower_module
from tensmith.options import Options
from tests.support.planning import DENSE, chain

TRANSPOSED = """
func.func @main(%x: tensor<[ROWS]x[COLUMNS]xf32>) -> tensor<[COLUMNS]xf32> {
  %y = graph.transpose %x {perm = [1, 0]}
  %z = graph.reduce_sum %y {axes = [1], keepdims = false}
  return %z
}"""
GATHER = """
func.func @main(%x: tensor<[N]xf32>, %i: tensor<[M]xi64>) -> tensor<[M]xf32> {
  %y = graph.gather %x, %i
  return %y
}"""
IN_A_LOOP = """
func.func @main(%x: tensor<[N]xf32>, %i: tensor<[N]xi64>) -> tensor<[N]xf32> {
  %y = graph.for %n = 0 to 3 iter_args(%u = %x) {
    %v = graph.gather %u, %i
    graph.yield %v
  }
  return %y
}"""
LONG_SIZE = f"""
func.func @main({", ".join(f"%x{n}: tensor<[N{n}]xf32>" for n in range(5))}) -> tensor<f32> {{
  %y = graph.concat %x0, %x1, %x2, %x3, %x4 {{axis = 0}}
  %z = graph.reduce_sum %y {{keepdims = false}}
  return %z
}}"""
STATED = DENSE.replace("%scaled, %w", "%scaled, %w {schedule = {tile_rows = 3}}")


@pytest.fixture(autouse=True)
def empty():
    KERNELS.clear()


@pytest.fixture
def recipes(monkeypatch):
    """The kernels that are lowered, with the process's cache on."""
    from tensmith.codegen import job

    def counted(name, *rest):
        names.append(name)
        return lower_kernel(name, *rest)

    names, lower_kernel = [], job.lower_kernel
    monkeypatch.setattr("tensmith.cache.kernels.KERNELS", KERNELS)
    monkeypatch.setattr(job, "lower_kernel", counted)
    monkeypatch.setattr(tensmith_dialect, "IMPORTED_AT", float("inf"))  # somebody may be editing
    return names


@pytest.mark.parametrize(
    "text", [DENSE, STATED, IN_A_LOOP, LONG_SIZE], ids=["dense", "stated", "loop", "long size"]
)
def test_it_gives_what_the_passes_give(text):
    module, options = tensmith.parse(text), Options()
    passes = compile_lowered(lower_module(module, options), options)
    for _ in "new", "cached":
        direct = compile_module(module, options)
        assert direct.objects == passes.objects and direct.launches == passes.launches
        assert direct.plan["launches"] == passes.plan["launches"]


def test_an_edited_program_lowers_only_what_is_new(recipes):
    tensmith.compile(tensmith.parse(DENSE))
    assert len(recipes) == 2
    program = tensmith.compile(tensmith.parse("\n\n" + DENSE.replace("0.5", "0.25")))
    assert recipes[2:] == ["contraction0"]
    assert (program.timing.kernels_compiled, program.timing.kernels_reused) == (1, 1)
    assert "schedule" not in program.timing.seconds


def test_sizes_may_have_other_names(recipes):
    x = np.arange(15, dtype="f").reshape(3, 5)
    for rows, columns, lowered in ("A", "B", 1), ("C", "Dx", 1), ("B", "A", 2), ("Z", "B", 2):
        text = TRANSPOSED.replace("ROWS", rows).replace("COLUMNS", columns)
        program = tensmith.compile(module := tensmith.parse(text))
        assert np.array_equal(program(x), x.sum(axis=0)) and len(recipes) == lowered
        passes = compile_lowered(lower_module(module, Options()), Options())
        assert program.executable.launches == passes.launches
        assert program.executable.objects == passes.objects


def test_a_hit_reports_a_fault_at_its_own_place(recipes):
    for line in 3, 5:
        program = tensmith.compile(tensmith.parse("\n" * (line - 3) + GATHER))
        with pytest.raises(tensmith.InputError, match=f":{line}:.*index 7 "):
            program(np.ones(2, "f"), np.array([7]))
    assert recipes == ["map0", "map1"]


def test_all_that_decides_the_code_is_in_the_key(recipes):
    stated = chain("neg {} {schedule = {lanes = 2}}")
    programs = [chain("neg {}"), stated, chain("neg {}", type="tensor<4xf64>")]
    programs += [chain(f"mul {{}}, {zero}") for zero in ("0.0", "-0.0")]
    for module in programs:
        compile_module(module, Options())
    target = Options().target
    for other in "cortex-a72", replace(target, l2_bytes=target.l2_bytes // 2):
        compile_module(programs[0], Options(machine=other))
    assert len(recipes) == len(programs) + 2


def test_another_process_finds_it_on_the_disk(cache, recipes):
    def compiled(number):
        KERNELS.clear()
        del recipes[:]
        program = tensmith.compile(chain("softmax {}", "materialize {}", f"add {{}}, {number}.0"))
        assert program.timing.disk_cache == "miss"
        assert np.array_equal(program(np.ones(4, "f")), np.full(4, number + 0.25))
        return len(recipes)

    assert [compiled(1), compiled(2)] == [2, 1]
    for path in cache.path.glob("*.kernel"):
        path.write_bytes(path.read_bytes()[:-1])
    assert [compiled(3), compiled(4)] == [2, 1]
    for path in cache.path.glob("*.kernel"):
        path.chmod(0o666)
    assert compiled(5) == 2
    paths = sorted(cache.path.glob("*.kernel"))
    contents = [path.read_bytes() for path in paths]
    for path, another in zip(paths, contents[1:] + contents[:1], strict=True):
        path.write_bytes(another)
    assert compiled(6) == 2


def test_weights_of_many_shapes_are_packed_by_one_kernel(recipes):
    rng, widths = np.random.default_rng(0), (128, 256, 384, 128, 512)
    shapes = [*zip(widths[1:], widths, strict=False)]
    weights = {f"w{n}": rng.integers(-1, 2, x).astype("f") for n, x in enumerate(shapes)}
    steps = (
        f'%w{n} = graph.parameter {{name = "w{n}"}} : tensor<{rows}x{columns}xf32>\n'
        f"%t{n} = graph.transpose %w{n} {{perm = [1, 0]}}\n"
        f"%x{n + 1} = graph.matmul %x{n}, %t{n}\n"
        for n, (rows, columns) in enumerate(shapes)
    )
    module = tensmith.parse(f"""
    func.func @main(%x0: tensor<9x128xf32>) -> tensor<9x512xf32> {{
      {"".join(steps)} return %x4
    }}""")
    x = expected = rng.integers(-1, 2, (9, 128)).astype("f")
    for w in weights.values():
        expected = expected @ w.T
    assert np.array_equal(tensmith.compile(module, constants=weights)(x), expected)
    assert sum(name.startswith("map") for name in recipes) == 1
