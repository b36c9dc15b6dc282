import pytest

import tensmith
from tensmith.capsules import CapsuleModule
from tests.support.planning import capsule, chain

RELU = chain("relu {}")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": ["N"]}, "dims must be a mapping"),
        ({"dims": {1: 2}}, "the name of a size must be a string"),
        ({"dims": {"N": True}}, "the size N must be a whole number"),
        ({"settings": "winograd"}, "settings must be a mapping"),
        ({"modules": "torch"}, "the modules must be a list, not str"),
        ({"modules": [3]}, "must be a CapsuleModule or a name"),
        ({"entry": 3}, "the entry must be"),
        ({"target": ["sm_80"]}, "the target must be a name"),
        ({"provider": None}, "the provider must be a string"),
        ({"threads": True}, "threads must be a whole number"),
        ({"dim": {}}, "unknown option 'dim'.*dims"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(tensmith.CompileError, match=message):
        tensmith.compile(RELU, **options)


def test_the_other_entry_points_refuse_wrong_types():
    with pytest.raises(tensmith.CompileError, match="the passes must be a list"):
        tensmith.run_passes(RELU, "cse", passes=3)
    with pytest.raises(tensmith.InputError, match="mapping of names"):
        tensmith.interpret(RELU, [1.0])
    with pytest.raises(tensmith.InputError, match="mapping of names"):
        tensmith.compile(RELU).time_launches([1.0])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"elements": "f32"}, "elements must be a list"),
        ({"numerics": None}, "must be a Numerics"),
        ({"contracts": ["fine"]}, "must be a Contract"),
        ({"run": 3}, "needs a run function"),
        ({"provider": "generated", "run": None}, "'generated' is Tensmith's own"),
        ({"provider": "reference"}, "'reference' is Tensmith's own"),
    ],
)
def test_a_malformed_capsule_is_refused(fields, message):
    with pytest.raises(tensmith.CompileError, match=message):
        tensmith.compile(RELU, modules=[CapsuleModule("m", [capsule(**fields)])])


def test_a_module_that_cannot_say_whether_it_runs_is_named():
    with pytest.raises(tensmith.CompileError, match=r"'m' failed to say.*ZeroDivisionError"):
        tensmith.compile(RELU, modules=[CapsuleModule("m", [capsule()], lambda: 1 / 0)])


def test_a_scan_states_an_order_of_its_own():
    (stated,) = tensmith.compile(chain('scan {} {kind = "sum"}')).plan["capsules"].values()
    assert stated["numerics"]["order"] == "prefix"
