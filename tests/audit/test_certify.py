import numpy as np
import pytest

from tensmith.audit.certify import admitted, certify, used_by
from tensmith.backends.registry import target_for
from tensmith.capsules import CapsuleModule, Numerics, Shapes
from tensmith.capsules.operations import OPERATIONS
from tensmith.options import Options
from tensmith_dialect.ops.arithmetic import convert
from tensmith_dialect.types import C64, F32, F64, I32, UI64
from tests.support.planning import capsule, chain


def failures(entry):
    return {
        name: result["failure"] for name, result in entry["elements"].items() if not result["holds"]
    }


@pytest.mark.sampled(4)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_generated_capsules_keep_their_bounds(operation, device):
    """In the first of these types that the operation takes. The op table has the others."""
    options = Options(machine=target_for(device, None))
    offered = [each for each in admitted(options) if each.operation == operation]
    (subject,) = [each for each in offered if not each.numerics.instruction]
    entries = (certify(subject, [element], options, device) for element in (F32, I32, C64, UI64))
    entry = next(entry for entry in entries if entry["elements"])
    assert entry["holds"], failures(entry)


def test_torch_capsules_keep_their_bounds():
    pytest.importorskip("torch")
    options = Options(modules=["torch"], provider="only:torch", assurance="trusted")
    entries = [certify(*subject, options, "cpu") for subject in admitted(options).items()]
    assert len(entries) > 20
    assert {entry["capsule"]: failures(entry) for entry in entries if not entry["holds"]} == {}


def exponentials_without_the_maximum(x, axis):
    return np.exp(x) / np.exp(x).sum(axis, keepdims=True)


def without_the_last_of_a_long_row(x, axis):
    return np.moveaxis(np.moveaxis(x, axis, 0)[:4096].astype("d").sum(0, keepdims=True), 0, axis)


def in_half_precision(x):
    return x.astype(np.float16).astype(x.dtype)


SUM = Numerics("lanes", ulps=2)


@pytest.mark.parametrize(
    ("operation", "numerics", "compute"),
    [
        ("relu", Numerics(), lambda x, at: np.fmax(x[0], 0)),  # it drops NaN
        ("exp", Numerics(ulps=2), lambda x, at: np.exp(x[0].astype("d")) * (1 + 5e-7)),
        ("softmax", SUM, lambda x, at: exponentials_without_the_maximum(x[0], at["axis"])),
        ("reduce.sum", SUM, lambda x, at: without_the_last_of_a_long_row(x[0], *at["axes"])),
        ("matmul", Numerics("blocks"), lambda x, at: in_half_precision(x[0]) @ x[1]),
        (
            "rms_norm",
            SUM,
            lambda x, at: (
                x[0]
                / np.sqrt((x[0] ** 2).sum(-1, keepdims=True) / max(x[0].shape[-1] - 1, 1) + 1e-5)
                * x[1]
            ),
        ),
    ],
)
def test_a_capsule_that_breaks_its_contract_fails(operation, numerics, compute):
    def run(inputs, outputs, attributes):
        outputs[0][...] = compute(inputs, attributes)

    subject = capsule(operation, numerics=numerics, run=run)
    entry = certify(subject, [F32], Options(modules=[CapsuleModule("m", [subject])]), "cpu")
    assert not entry["holds"] and "it gives" in failures(entry)["f32"]


def test_a_capsule_for_fixed_sizes_is_tried_at_each():
    subject = capsule(shapes=Shapes(fixed=True))
    entry = certify(subject, [F32], Options(modules=[CapsuleModule("m", [subject])]), "cpu")
    assert entry["holds"] and entry["elements"]["f32"]["trials"] == 12


def test_a_capsule_that_nothing_could_try_is_not_certified():
    subject = capsule(shapes=Shapes(min_rank=7))
    assert not certify(subject, [F32], Options(modules=[CapsuleModule("m", [subject])]), "cpu")[
        "holds"
    ]


def test_a_file_selects_its_own_capsules_and_types():
    subjects = used_by(chain("exp {}", "neg {}", "exp {}", type="tensor<3xf64>"), Options())
    assert {each.operation: elements for each, elements in subjects.items()} == {
        "exp": [F64],
        "neg": [F64],
    }


def test_the_hash_follows_the_code():
    def code_hash(operation):
        (subject,) = [each for each in admitted(Options()) if each.operation == operation]
        return certify(subject, [F32], Options(), "cpu")["code_sha256"]

    assert code_hash("add") == code_hash("add") != code_hash("sub")


def test_a_cast_is_tried_to_every_type():
    def run(inputs, outputs, attributes):
        outputs[0][...] = convert(inputs[0], attributes["to"]) + (attributes["to"].name == "i16")

    subject = capsule("cast", elements=("f32", "i16"), run=run)
    entry = certify(subject, [F32], Options(modules=[CapsuleModule("m", [subject])]), "cpu")
    assert "it gives" in failures(entry)["f32"]
