"""Each family of ops on tensors with the most axes, so that no pass has room to add one."""

import pytest

from tensmith.mlir.export import export
from tensmith.options import Options
from tensmith_dialect.limits import MAX_RANK
from tensmith_dialect.types import F32
from tests.ops.agreement import assert_agrees
from tests.ops.rows import at, constant, index, row, use


def shape(*last, first=("2", "1")):
    return ", ".join((*(first * MAX_RANK)[: MAX_RANK - len(last)], *last))


AXES, LETTERS, X = [*range(MAX_RANK)], "abcdefghijklmnop"[:MAX_RANK], shape("N", "3")
FAMILIES = {
    "views": (
        use("transpose", X, perm=AXES[1::2] + AXES[::2]),
        use("pad", X, pads=[1, 0, 2, 1], axes=[0, -2], mode="edge"),
    ),
    "sums": (
        use("reduce", X, kind="sum", axes=AXES[::2]),
        use("scan", shape("N", first=("1",)), kind="max", axis=-1),  # it is split into blocks
    ),
    "products": (
        use("matmul", X, constant(shape("3", "5", first=("1",)))),
        use("einsum", X, "2, 3", equation=f"{LETTERS},a{LETTERS[-1]}->{LETTERS[-2:0:-1]}"),
        use("einsum", X, X, equation="...,...->..."),
        use("einsum", X, "3, 2", equation="...i,ij"),
    ),
    "indexing": (
        use("gather_elements", X, index(X, "2"), axis=2),
        use("scatter_elements", X, index(X, "2"), X, axis=4, reduction="max"),
    ),
    "routines": (use("sort", X, axis=2), use("rfft", X, axis=4, n=6)),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_they_compile_and_export(family, device):
    case = row(family, (F32,), at("N", 5), *FAMILIES[family])
    assert_agrees(case, case.compile(device=device), case.inputs(case.dims[0]))
    if device == "cpu":
        assert "linalg.generic" in export(case.module, Options(constants=case.constants)).text
