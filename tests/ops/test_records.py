"""An op's record is whole, and nothing else has to know of the op."""

import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tensmith
from tensmith.capsules.operations import OPERATIONS
from tensmith_dialect.backward import THROUGH_PARTS
from tensmith_dialect.definition import Definition
from tensmith_dialect.numerics import Promise, exact
from tensmith_dialect.ops import DEFINITIONS, FAMILIES, names_of
from tensmith_dialect.ops.movement.views import VIEWS
from tensmith_dialect.types import I64
from tests.support.programs import module_of

ROOT = Path(__file__).parents[2]


def test_nothing_is_exact_by_omission():
    op = DEFINITIONS["graph.softmax"]
    with pytest.raises(TypeError, match=r"graph\.new lacks a form, promises, probes, a derivative"):
        Definition("graph.new", op.summary, op.operands, op.infer, op.reference)


@pytest.mark.parametrize(
    ("name", "change", "lack"),
    [
        ("softmax", {"form": "compound"}, "a form"),
        ("softmax", {"reference": None}, "a reference"),
        ("softmax", {"promises": []}, "promises"),
        ("softmax", {"bound": None}, "a bound"),
        ("softmax", {"probes": []}, "probes"),
        ("softmax", {"decompose": None}, "a decomposition"),
        ("softmax", {"derivative": None}, "a derivative"),
        ("exp", {"derivative": THROUGH_PARTS}, "parts"),
        ("fft", {"routine": None}, "a routine"),
        ("frame", {"source_index": None}, "an index function"),
        # Its capsule would make the first promise alone, and so claim to be exact.
        (
            "exp",
            {"promises": [exact("map"), Promise("polynomial", "none", 2, when=lambda op: True)]},
            "an operation for each promise",
        ),
        (
            "scan",
            {"promises": DEFINITIONS["graph.scan"].promises[1:]},
            'a promise for kind = "sum"',
        ),
    ],
)
def test_an_incomplete_declaration_is_refused(name, change, lack):
    with pytest.raises(TypeError, match=f"graph.{name} lacks {lack}$"):
        replace(DEFINITIONS[f"graph.{name}"], **change)


def test_no_declaration_hides_another():
    assert len(DEFINITIONS) == sum(len(family.OPS) for family in FAMILIES)
    assert set(VIEWS) == set(names_of("reshape", "transpose", "view"))
    for op in (op for name, op in DEFINITIONS.items() if name.startswith("graph.")):
        for promise in op.promises:
            stated = OPERATIONS[op.operation_for(promise)].promise
            assert (stated.order, stated.ulps) == (promise.order, promise.ulps), op.name


def test_fusion_reads_a_view_by_its_record(monkeypatch):
    def backwards(op, index):
        return (2 - index[1],)

    changed = replace(DEFINITIONS["graph.broadcast"], source_index=backwards)
    monkeypatch.setitem(DEFINITIONS, changed.name, changed)
    module = module_of("%y = graph.broadcast %x {shape = [2, 3]}; return %y", "2x3xf32", x="3xf32")
    fused = tensmith.run_passes(module, "fuse")
    assert tensmith.compile(fused)(np.float32([1, 2, 3])).tolist() == [[3, 2, 1]] * 2


def test_a_routine_stays_whole_though_it_has_a_decomposition(monkeypatch):
    changed = replace(DEFINITIONS["routine.sort_runs"], decompose=lambda *_: pytest.fail())
    monkeypatch.setitem(DEFINITIONS, changed.name, changed)
    module = module_of("%y, %at = graph.sort %x; return %y", "3xf32", x="3xf32")
    assert changed.name in str(tensmith.run_passes(module, "decompose"))


def test_a_new_op_is_one_declaration_and_one_row():
    tests = [
        "ops/new_op.py",
        "ops/test_ops.py::test_symbolic_sizes[cpu-l2_normalize]",
        "ops/test_ops.py::test_symbolic_sizes[cuda-sim-l2_normalize]",
        "ops/test_narrow.py::test_an_op_is_its_f32_form_rounded_once[l2_normalize]",
        "ops/test_derivatives.py::test_against_finite_differences[l2_normalize]",
        "audit/test_certify.py::test_generated_capsules_keep_their_bounds[cpu-l2_normalize]",
        "mlir/test_upstream.py::test_mlir_computes_what_the_interpreter_does[l2_normalize]",
        "random_programs/test_random_graphs.py::test_the_generator_has_every_op",
    ]
    command = [sys.executable, "-m", "pytest", "-q", "--all-rows", "-p", "tests.ops.new_op"]
    command += ["-p", "no:cacheprovider", *(f"tests/{test}" for test in tests)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_only_its_own_file_and_the_front_ends_name_rms_norm():
    sources = [*ROOT.glob("compiler/**/*.py"), *ROOT.glob("dialect/**/*.py")]
    naming = [path for path in sources if "rms_norm" in path.read_text("utf-8")]
    assert [x.name for x in naming if "frontend" not in x.parts] == ["normalization.py"]


@pytest.mark.parametrize(
    ("part", "attributes"),
    [
        ("einsum", {"equation": "ii->i"}),
        ("gather_elements", {}),
        ("softmax", {}),
        ("global_average_pool", {}),
    ],
)
def test_a_decomposition_may_use_ops_whose_pass_has_run(part, attributes, monkeypatch):
    def decompose(b, op, x):
        """It gives x, by way of the part."""
        one = b.graph("broadcast", b.scalar(1, x.tensor.element), shape=[1, 1])
        operands = {
            "gather_elements": [one, b.graph("cast", b.graph("sub", one, one), to=I64)],
            "global_average_pool": [b.graph("unsqueeze", one, axes=[0])],
        }.get(part, [one])
        return b.graph(
            "mul", x, b.graph("reshape", b.graph(part, *operands, **attributes), shape=[])
        )

    changed = replace(DEFINITIONS["graph.log_softmax"], decompose=decompose)
    monkeypatch.setitem(DEFINITIONS, changed.name, changed)
    module = module_of("%y = graph.log_softmax %x; return %y", "3xf32", x="3xf32")
    expanded = tensmith.run_passes(module, "decompose")
    assert part not in str(expanded)
    assert tensmith.compile(expanded)(np.float32([1, 2, 3])).tolist() == [1, 2, 3]


def test_an_unpickled_op_takes_the_defaults_that_it_lacks():
    body = 'graph.require {left = "N", relation = "ge", right = 2}; return %x'
    module = module_of(body, "[N]xf32", x="[N]xf32")
    text, op = str(module), module.entry.ops[0]
    op.attributes = {name: value for name, value in op.attributes.items() if name != "pinned"}
    opened = pickle.loads(pickle.dumps(module))
    assert opened.entry.ops[0]["pinned"] == () and str(opened) == text
