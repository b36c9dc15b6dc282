"""The simulator's counters: kernels fetch what their tiling needs, and main loops use all banks."""

import re

import numpy as np
import pytest

import tensmith
from tensmith_dialect import sizes
from tests.recipes.gpu_programs import (
    attention,
    inputs_of,
    main_loops,
    matmul,
    scheduled,
    simulated,
    workload,
)
from tests.support.bits import assert_same_bits

SECTOR = 32
BIG_TILES = {"block_rows": 128, "block_columns": 128, "warp_columns": 64}


def run(text, exact=True, dims=None, **options):
    """The program and its last launch. Its result is the CPU's, or near it on tensor cores."""
    program = simulated(text, **options)
    inputs = inputs_of(program, **dims or {})
    unscheduled = tensmith.parse(re.sub(r"\{schedule = .*\}", "", text))
    expected = tensmith.compile(unscheduled, profile=options.get("profile", "default")).run(inputs)
    if exact:
        assert_same_bits(program.run(inputs), expected)
    else:
        error = np.abs(program.run(inputs).astype(float) - expected.astype(float)).max()
        assert error < 2.0**-6 * np.abs(expected.astype(float)).max()
    return program, program.driver.launches[-1]


def workspace(program, **dims):
    return sizes.evaluate(program.executable.workspace_bytes, dims)


def assert_moves(launch, loaded, stored):
    """Between all of these bytes and 1.1 times as many, in sectors."""
    for sectors, needed in (
        (launch.total.load_sectors, loaded),
        (launch.total.store_sectors, stored),
    ):
        assert needed / SECTOR <= sectors <= 1.1 * needed / SECTOR


@pytest.mark.parametrize("count", [4096, 4099])
def test_pointwise_moves_16_bytes_at_a_time(count):
    _, launch = run(workload("pointwise"), dims={"N": count})
    assert_moves(launch, 3 * 4 * count, 4 * count)
    assert launch.total.load_requests <= 3 * (4096 // 128 + count % 4)


@pytest.mark.parametrize(
    ("shape", "rows", "length"),
    [("[R]x[L]", 8, 1024), ("[R]x[L]", 3, 4096), ("[R]x[L]", 8, 200), ("8x768", 8, 768)],
)
def test_softmax_reads_a_row_once(shape, rows, length):
    _, launch = run(workload("softmax", "?x?", shape), dims={"R": rows, "L": length})
    assert_moves(launch, 4 * rows * length, 4 * rows * length)
    assert launch.total.load_requests == rows * -(-length // 128)
    assert launch.total.bank_conflicts == 0


def test_a_row_beyond_shared_memory_is_read_in_each_pass():
    _, launch = run(workload("softmax", "?x?", "2x[L]"), dims={"L": 5000})
    assert_moves(launch, 3 * 4 * 2 * 5000, 4 * 2 * 5000)


def test_layer_norm_reads_a_row_once():
    _, launch = run(workload("layer_norm"), dims={"T": 4})
    assert_moves(launch, 4 * 4 * 4 * 768, 4 * 4 * 768)  # each row reads the gain and the bias too


def unary(source, result, body):
    return f"""func.func @main(%x: tensor<{source}xf32>) -> tensor<{result}xf32> {{
      %y = {body}
      return %y
    }}"""


def test_a_transpose_goes_through_shared_memory():
    _, launch = run(unary("2x64x96", "2x96x64", "graph.transpose %x {perm = [0, 2, 1]}"))
    assert_moves(launch, 4 * 2 * 64 * 96, 4 * 2 * 64 * 96)
    assert launch.total.shared_requests > 0 == launch.total.bank_conflicts


def test_a_sum_down_columns_reads_whole_lines():
    body = 'graph.reduce %x {kind = "sum", axes = [0], keepdims = false}'
    assert_moves(run(unary("300x64", "64", body))[1], 4 * 300 * 64, 4 * 64)


@pytest.mark.parametrize(
    ("result", "body", "passes"),
    [
        ("1", 'graph.reduce %x {kind = "sum", axes = [0], keepdims = true}', 1),
        ("[N]", 'graph.scan %x {kind = "sum", axis = 0}', 2),
    ],
    ids=["sum", "scan"],
)
def test_one_long_row_is_spread_over_blocks(result, body, passes):
    program, _ = run(unary("[N]", result, body), dims={"N": 21 * 4096})
    launches = program.driver.launches
    # A scan needs no total of its last block.
    assert [x.grid[0] for x in launches if x.grid[0] > 1] == [20, 21][-passes:]
    assert sum(x.total.load_sectors for x in launches) <= 1.1 * passes * 21 * 4096 * 4 / SECTOR


@pytest.mark.parametrize(
    ("element", "transposed", "options", "settings"),
    [
        ("f32", False, {}, {**BIG_TILES, "warp_rows": 32}),
        ("f32", True, {}, {}),
        ("f32", False, {"target": "sm_75"}, {}),
        ("f32", False, {"profile": "approximate"}, {**BIG_TILES, "warp_rows": 64, "slab": 16}),
        ("f32", True, {"profile": "approximate"}, {}),
        ("f16", False, {}, {**BIG_TILES, "warp_rows": 64, "slab": 32}),
        ("f16", True, {"target": "sm_75"}, {}),
    ],
)
def test_matmul_reads_each_tile_once(element, options, settings, transposed):
    m, k, n, size = 128, 64, 256, int(element[1:]) // 8
    text = scheduled(matmul(m, k, n, element, transposed), **settings)
    program, launch = run(text, element == "f32" and "profile" not in options, **options)
    schedule = program.plan["launches"][0]["schedule"]
    loaded = m * k * (n // schedule["block_columns"]) + k * n * (m // schedule["block_rows"])
    assert_moves(launch, size * loaded, size * m * n)
    assert main_loops(program, launch).shared_requests > 0
    assert main_loops(program, launch).bank_conflicts == 0
    assert (b"cp.async" in program.executable.code) == ("target" not in options)


@pytest.mark.parametrize("element", ["f32", "f16"])
def test_a_padded_convolution_is_copied_asynchronously(element):
    program, _ = run(workload("conv3x3", "128", "16", "56", "6", "f32", element), element == "f32")
    (launch,) = (x for x in program.driver.launches if "contraction" in x.kernel)
    lines = program.executable.code.decode().splitlines()
    copied = sum(x.load_sectors for at, x in launch.by_line.items() if "cp.async" in lines[at - 1])
    assert copied >= launch.total.load_sectors - 36 * 2  # all but the bias of each pixel


@pytest.mark.parametrize("rows", ["1", "[M]"])
def test_one_row_streams_the_matrix(rows):
    _, launch = run(matmul(rows, 1024, 7168), dims={"M": 1})
    assert_moves(launch, 4 * 1024 * 7168, 4 * 7168)
    assert launch.total.shared_requests < launch.total.load_requests / 10


@pytest.mark.parametrize(
    ("element", "options"),
    [("bf16", {}), ("f16", {"target": "sm_75"}), ("f32", {"profile": "approximate"})],
)
def test_flash_attention_reads_only_the_keys_that_its_mask_admits(element, options):
    length, row = 128, 64 * int(element[-2:]) // 8
    program, launch = run(attention(element), False, {"S": length}, **options)
    schedule = program.plan["launches"][0]["schedule"]
    rows = schedule["warps"] * schedule["warp_rows"]
    keys = sum(range(rows, length + 1, rows))
    assert_moves(launch, row * (length + 2 * keys), row * length)
    assert main_loops(program, launch).bank_conflicts == 0
    assert workspace(program, S=length) == workspace(program, S=10**6) == 0


@pytest.mark.parametrize(("profile", "passes"), [("default", 1), ("reproducible", 3)])
def test_exact_attention_keeps_its_scores_in_shared_memory(profile, passes):
    length, row = 128, 4 * 64
    program, launch = run(attention(), dims={"S": length}, profile=profile)
    schedule = program.plan["launches"][0]["schedule"]
    ends = range(schedule["block_rows"], length + 1, schedule["block_rows"])
    if profile == "default":  # the values stop where the mask does
        keys = sum(-(-end // schedule["block_keys"]) * schedule["block_keys"] + end for end in ends)
    else:
        keys = len(ends) * length * (passes + 1)
    queries = length * passes * (length // schedule["block_keys"])
    assert_moves(launch, row * (queries + keys), row * length)
    assert main_loops(program, launch).bank_conflicts == 0
    assert len(program.driver.launches) == 1 and workspace(program, S=10**6) == 0


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        (matmul(256, 512, 256), {**BIG_TILES, "warp_rows": 64}, "191 registers for sums"),
        (matmul(256, 64, 256), {"slab": 128, "stages": 8}, "shared memory, and sm_75 has 65536"),
        (matmul(256, 64, 256), {"asynchronous": True}, "need sm_80"),
        (matmul(256, 64, 256), {"warp_rows": 64}, "lies in the block's"),
        (matmul(256, 64, 256), {"block_rows": 48}, "powers of two"),
        (matmul(256, 64, 256, "f16"), {"warp_rows": 8}, "at least 16 x 16"),
        (matmul(256, 64, 256, "f16"), {"slab": 8}, "slab is at least 16"),
        (attention("f16", "[D]"), {"resident": True}, "fixed depth"),
        (attention("f16", 128), {"warp_rows": 32}, "registers for sums"),
    ],
    ids=range(9),
)
def test_a_schedule_that_is_illegal_or_exceeds_the_card_is_refused(text, settings, message):
    with pytest.raises(tensmith.CompileError, match=f"the schedule is refused: .*{message}"):
        simulated(scheduled(text, **settings), target="sm_75")
