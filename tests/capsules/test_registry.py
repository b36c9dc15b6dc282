import ast
import dataclasses
import runpy
import shutil
import tomllib

import numpy as np
import pytest

import tensmith
from tensmith.capsules import CapsuleModule, Evidence
from tensmith.capsules.operations import OPERATIONS
from tensmith.capsules.providers import registry_with
from tensmith.capsules.registry import Registry
from tests.support.planning import DENSE, ROOT, capsule, capsules_in, chain, dense_inputs

EXAMPLE = ROOT / "examples" / "capsule_module"
EVERY_CAPSULE = list(registry_with(["torch"]).capsules.values())


def names_a_test(evidence):
    path, _, name = evidence.detail.partition("::")
    if not name.startswith("test_") or not (ROOT / path).is_file():
        return False
    return any(
        getattr(node, "name", None) == name for node in ast.parse((ROOT / path).read_text()).body
    )


def test_all_evidence_names_a_test_that_exists():
    cited = {c.evidence for capsule in EVERY_CAPSULE for c in capsule.contracts}
    tests = [evidence for evidence in cited if evidence.kind == "test"]
    assert tests and [e.detail for e in tests if not names_a_test(e)] == []
    assert not names_a_test(Evidence("test", "tests/capsules/test_registry.py::test_of_nothing"))


def test_every_capsule_has_each_kind_of_contract():
    for each in EVERY_CAPSULE:
        assert {contract.kind for contract in each.contracts} == {"shape", "layout", "value"}
        assert (each.trust == "external") == any(
            c.evidence.kind == "boundary" for c in each.contracts
        )


@pytest.mark.parametrize("module", ["cpu", "ptx", "reference"])
def test_maintained_modules_cover_every_operation(module):
    (found,) = [m for m in registry_with([]).modules if m.name == module]
    plain = [each for each in found.capsules if not each.numerics.instruction]
    sized_by_data = {"nonzero", "compress", "unique", "non_max_suppression"}
    covered = [x for x in OPERATIONS if module != "reference" or x not in sized_by_data]
    assert [each.operation for each in plain] == covered


def test_capsules_are_immutable():
    with pytest.raises(dataclasses.FrozenInstanceError):
        capsule().trust = "external"


def test_flattening_keeps_both_orders():
    first = CapsuleModule("z", [capsule(name="b"), capsule(name="a")])
    second = CapsuleModule("a", [capsule(provider="other"), capsule("neg")])
    assert list(Registry.of([first, second]).capsules.values()) == [
        *first.capsules,
        *second.capsules,
    ]


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ([CapsuleModule("m", []), CapsuleModule("m", [])], "two capsule modules are named 'm'"),
        ([CapsuleModule("cpu", [])], "two capsule modules are named 'cpu'"),
        (
            [CapsuleModule("m", [capsule()]), CapsuleModule("n", [capsule(trust="external")])],
            "mine/cpu/relu/plain is registered twice, by the modules 'm' and 'n'",
        ),
        ([CapsuleModule("m", [capsule("resnet50")])], "unknown operation"),
        ([CapsuleModule("m", [capsule("gelu")])], "did you mean"),
        ([CapsuleModule("m", [capsule(run=None)])], "needs a run function"),
        ([CapsuleModule("m", [capsule(provider="generated")])], "needs a run function"),
        ([CapsuleModule("m", [capsule(device="cuda")])], "on the CPU only"),
        (["troch"], "did you mean 'torch'"),
    ],
)
def test_invalid_registries_are_refused(modules, message):
    with pytest.raises(tensmith.CompileError, match=message):
        tensmith.compile(chain("relu {}"), modules=modules)


def test_modules_may_come_from_an_iterator():
    modules = iter([CapsuleModule("m", [capsule()])])
    program = tensmith.compile(chain("relu {}"), modules=modules, provider="prefer:mine")
    assert "mine/cpu/relu/plain" in capsules_in(program)


def check_example(program):
    assert "blas/cpu/matmul/gemm" in capsules_in(program)
    expected = tensmith.interpret(tensmith.parse(DENSE), dense_inputs())
    np.testing.assert_allclose(program.run(dense_inputs()), expected, rtol=1e-5)


def test_example_module_by_argument():
    module = runpy.run_path(str(EXAMPLE / "blas_capsules.py"))["MODULE"]
    policy = {"provider": "prefer:blas", "assurance": "trusted"}
    check_example(tensmith.compile(tensmith.parse(DENSE), modules=[module], **policy))


def test_example_module_by_entry_point_is_opt_in(tmp_path, monkeypatch):
    """The files that installing the example leaves."""
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    ((group, points),) = project["entry-points"].items()
    info = tmp_path / "blas_capsules-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: blas-capsules\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[{group}]\nblas = {points['blas']}\n")
    shutil.copy(EXAMPLE / "blas_capsules.py", tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    policy = {"provider": "prefer:blas", "assurance": "trusted"}
    with pytest.raises(tensmith.CompileError, match="no enabled module offers the provider 'blas'"):
        tensmith.compile(tensmith.parse(DENSE), **policy)
    check_example(tensmith.compile(tensmith.parse(DENSE), modules=["blas"], **policy))
