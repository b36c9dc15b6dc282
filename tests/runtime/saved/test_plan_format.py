"""A saved program's plan is data that only the commands read. They check it first."""

import copy
import json
from dataclasses import replace
from pathlib import Path

import pytest

import tensmith
import tensmith_runtime
from tensmith.cli import plan as command
from tensmith.cli.roofline import with_roofline
from tensmith.report.format import check_plan
from tensmith_runtime import saved
from tests.runtime.saved.programs import assert_runs, compiled
from tests.support.command import tensmith_

MISSING = object()


def places(data, path=()):
    """Each field, and the first item of each list."""
    yield path
    keys = data if isinstance(data, dict) else [0] if isinstance(data, list) and data else []
    for key in list(keys)[: 1 if path == ("capsules",) else None]:
        yield from places(data[key], (*path, key))


def damaged(plan, path, value):
    if not path:
        return value
    plan = copy.copy(plan)
    plan[path[0]] = damaged(plan[path[0]], path[1:], value)
    if plan[path[0]] is MISSING:
        del plan[path[0]]
    return plan


def test_whatever_passes_the_check_can_be_shown(monkeypatch):
    monkeypatch.setattr(command, "print_table", lambda title, columns, rows: list(rows))
    original, passed = compiled().plan, 0
    for path in filter(None, places(original)):
        for value in MISSING, None, "?", 99, 10**400, [[]], b"":
            plan = damaged(original, path, value)
            try:
                check_plan(plan, len(original["launches"]))
            except tensmith.CompileError:
                continue
            launches = [with_roofline(launch, {}, None) for launch in plan["launches"]]
            command._print({**plan, "launches": launches, "peaks": None})
            assert json.dumps(plan) and list(command._dot(plan))
            passed += 1
    assert passed


@pytest.mark.parametrize("line", ["plan", "bench", "certify", "check --source other.mlir"])
def test_a_damaged_plan_stops_a_command_but_not_a_call(tmp_path, monkeypatch, line):
    monkeypatch.chdir(tmp_path)
    Path("other.mlir").write_text("func.func @main(%x: tensor<f32>) -> tensor<f32> { return %x }")
    saved.save(replace(compiled().executable, plan={"launches": 3}), "model.tsm")
    assert "model.tsm is damaged: its plan" in tensmith_(f"{line} model.tsm", status=1).stderr
    assert_runs(tensmith_runtime.load("model.tsm"))


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parent.glob("*.tsm")), ids=lambda path: path.name
)
def test_an_earlier_files_plan_passes(path):
    executable = saved.read(path)
    check_plan(executable.plan, len(executable.launches))
