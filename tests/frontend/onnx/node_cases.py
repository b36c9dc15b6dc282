"""Runs ONNX's own node tests through the backend, and tabulates them by op.

`python -m tests.frontend.onnx.node_cases [OP ...]` writes their page, or those rows of it.
"""

import functools
import re
import sys
import textwrap
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.runner import Runner
from onnx.reference import ReferenceEvaluator

import tensmith
from tensmith.frontend.onnx import microsoft  # noqa: F401  # it fills DECLARED
from tensmith.frontend.onnx.node import DECLARED, MICROSOFT
from tensmith.onnx import backend

PAGE = Path(__file__).parents[3] / "docs/reference/onnx-ops.md"
PASSED = "passed"
# The expected values of these were computed in the case's own precision, and miss the exact result
# by more than its tolerance allows. They do not count as passed, and are held to the exact result.
_NOISY = ("test_attention_4d_causal_fp16", "test_dft_inverse", "test_dft_inverse_opset19")
_NEARER = "runs, and is nearer to the exact result than the expected values, but not near them"
_RANDOM = "runs, and draws other random numbers than those that the case was made with"


@functools.cache
def cases_by_op():
    """A case that spells out an op's function body counts for that op."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = {case.name: case for case in collect_testcases(None)}
    by_op = {}
    for name, case in cases.items():
        whole = cases.get(name.partition("_expanded")[0], case)
        by_op.setdefault(whole.model.graph.node[-1].op_type, []).append((case, whole))
    return dict(sorted(by_op.items()))


def _arrays(values):
    return [
        onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
        for value in values
    ]


def outcome(case, whole):
    """PASSED, or why not. A wrong value or a crash raises."""
    ((inputs, expected),) = (map(_arrays, data) for data in case.data_sets)
    try:
        results = backend.prepare(case.model).run(inputs)
    except tensmith.Error as error:
        first = error.message.splitlines()[1]
        return re.sub(r"^  (node \d+ .*?\)|\w+ '.*?'): (in its \w+: )*", "", first)
    if _draws(whole, inputs):
        assert [(x.dtype, x.shape) for x in results] == [(x.dtype, x.shape) for x in expected]
        return _RANDOM
    if whole.name in _NOISY:
        _assert_as_near(results, expected, whole.model, inputs)
        return _NEARER
    try:
        for theirs, ours in zip(expected, results, strict=True):
            # The runner cannot compare a sequence that has a scalar.
            assert isinstance(ours, list) == isinstance(theirs, list)
            pair = (theirs, ours) if isinstance(theirs, list) else ([theirs], [ours])
            Runner.assert_similar_outputs(*pair, case.rtol, case.atol)
    except AssertionError as error:
        raise AssertionError(f"{case.name}: {error}") from None
    return PASSED


def _draws(case, inputs):
    op = case.model.graph.node[-1].op_type
    is_training = op == "Dropout" and len(inputs) == 3 and inputs[1] and inputs[2]
    return is_training or op == "Bernoulli"


def _assert_as_near(results, expected, model, inputs):
    wide = {
        info.name: x.astype(np.float64) if x.dtype.kind == "f" else x
        for info, x in zip(model.graph.input, inputs, strict=True)
    }
    (exact,) = ReferenceEvaluator(model).run(None, wide)
    ours, theirs = (np.abs(x[0] - exact).max() for x in (results, expected))
    assert ours <= theirs, (model.graph.name, ours, theirs)


def row(op):
    outcomes = Counter(outcome(*pair) for pair in cases_by_op()[op])
    passed = outcomes.pop(PASSED, 0)
    why = "; ".join(f"{count}: {reason}" for reason, count in sorted(outcomes.items()))
    return f"| {op} | {passed} | {passed + outcomes.total()} | {why} |"


def rows_on_page():
    return {line.split()[1]: line for line in PAGE.read_text().splitlines() if counts(line)}


def counts(line):
    """(passed, cases) of a row, and None for any other line."""
    match = re.match(r"\| \w+ \| (\d+) \| (\d+) \|", line)
    return match and tuple(map(int, match.groups()))


def totals(rows):
    """(passed, cases)"""
    return tuple(map(sum, zip(*map(counts, rows), strict=True)))


def page(rows):
    passed, count = totals(rows)
    return (
        "# ONNX ops\n\n"
        f"Of the {count:,} node tests in onnx {onnx.__version__}, {passed:,} pass through "
        "generated CPU code under the default profile. The last column\ncounts the failures by "
        "their cause. An op's cases include those in which its function body is expanded.\n"
        "`python -m tests.frontend.onnx.node_cases` runs them and writes this page. "
        "Given the names of ops, it updates only their rows.\n\n"
        "| Op | Passed | Cases | The others |\n|---|--:|--:|---|\n" + "\n".join(rows) + "\n"
    ) + declared()


def declared():
    """The ops that ONNX has neither schemas nor tests for."""

    def names(domain):
        listed = ", ".join(sorted(op for own, op in DECLARED if own == domain))
        return textwrap.fill(f"{listed}.", 140)

    return (
        "\n## ONNX Runtime's ops\n\n[onnx-runtime.md](onnx-runtime.md) describes them. "
        f"In the domain `{MICROSOFT}`:\n\n{names(MICROSOFT)}\n\n"
        f"In ONNX's own domain, at opsets that lack them:\n\n{names('')}\n"
    )


if __name__ == "__main__":
    rows = rows_on_page() | {op: row(op) for op in sys.argv[1:] or cases_by_op()}
    PAGE.write_text(page([rows[op] for op in cases_by_op()]))
