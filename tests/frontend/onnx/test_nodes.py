import pytest

onnx = pytest.importorskip("onnx")

from tests.frontend.onnx import node_cases  # noqa: E402

# Each worker that takes one has to generate all the cases, which takes seconds.
SHARDS = 3


def fall_short(rows, documented):
    """Another release has more cases or fewer. Either alone leaves an op with as many that pass, or
    with as few that are refused. A fault does neither."""
    for op in rows.keys() & documented.keys():
        (passed, cases), (least, known) = (node_cases.counts(x[op]) for x in (rows, documented))
        if passed < least and (cases - passed > known - least or not passed):
            yield rows[op]


@pytest.mark.parametrize("shard", range(SHARDS))
def test_at_least_2000_pass_and_the_others_are_refused_as_the_docs_say(shard):
    documented = node_cases.rows_on_page()
    rows = {op: node_cases.row(op) for op in list(node_cases.cases_by_op())[shard::SHARDS]}
    assert not sorted(fall_short(rows, documented))
    if f"onnx {onnx.__version__}," in node_cases.PAGE.read_text():
        assert node_cases.totals(documented.values())[0] >= 2000
        assert documented.keys() == node_cases.cases_by_op().keys()
        assert rows == {op: documented[op] for op in rows}
    else:
        assert len(rows.keys() & documented.keys()) > len(rows) / 2, "too few ops were compared"
