import pytest

import tensmith
from tests.support.planning import chain

ALGEBRA = ["contraction", "reassociation", "reciprocals"]
SETTINGS = [
    "online-softmax",
    "qdq",
    "winograd",
    "prefix-scan",
    "integer-dots",
    "accuracy-level",
    *ALGEBRA,
    "bf16-dots",
    "tensor-cores",
]


def licensed(profile, **changes):
    changes = {name.replace("_", "-"): value for name, value in changes.items()}
    plan = tensmith.compile(chain("relu {}"), profile=profile, settings=changes).plan
    assert list(plan["policy"]["settings"]) == SETTINGS
    return {name: value for name, value in plan["policy"]["settings"].items() if value != "off"}


def test_each_profile_has_its_settings():
    assert licensed("reproducible") == {}
    assert licensed("default") == {
        "online-softmax": "on",
        "qdq": "on",
        "accuracy-level": "on",
        "tensor-cores": "half",
    }
    on = dict.fromkeys((name for name in SETTINGS if name != "bf16-dots"), "on")
    assert licensed("approximate") == on | {"tensor-cores": "tf32"}


def test_a_setting_changes_on_top_of_a_profile():
    changed = licensed(
        "default",
        reciprocals=False,
        fp_algebra="on",
        online_softmax="off",
        qdq=False,
        tensor_cores=False,
    )
    assert changed == {"accuracy-level": "on", "contraction": "on", "reassociation": "on"}


@pytest.mark.parametrize("setting", [*SETTINGS, "fp-algebra"])
def test_reproducible_pins_every_setting_off(setting):
    assert licensed("reproducible", **{setting: False}) == {}
    with pytest.raises(tensmith.CompileError, match=f"'reproducible' pins {setting} off"):
        licensed("reproducible", **{setting: True})
