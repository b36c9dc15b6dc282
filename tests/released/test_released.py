"""What the release wrote still opens whole, and what it offered is still there. See README.md."""

import hashlib
import json
import lzma
import pickle
import platform
import re
import sys
from collections import Counter
from pathlib import Path

import jsonschema
import numpy as np
import pytest

import tensmith
import tensmith_runtime
from tests.released.folders import path_of
from tests.released.programs import EXAMPLES, FILES, PICKLED, SAVED, STAGED, X86, device_of
from tests.released.spread import GROUPS, digests
from tests.released.surface import HAS_ONNX, NEEDS, surface
from tests.support.bits import assert_same_bits
from tests.support.command import tensmith_

RUNS_X86 = (platform.machine(), sys.platform) == ("x86_64", "linux")


def stored(name):
    return lzma.decompress(path_of(f"{name}.xz").read_bytes())


def stages_of(name, target):
    text = stored(f"{name}.{target}.mlir").decode()
    _, *parts = re.split(r"// ----- after (\S+) -----\n", text)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def need_machine_for(target):
    if target == X86 and not RUNS_X86:
        pytest.skip("it is code for x86-64 Linux")


def assert_right(name, program):
    """Only `reproducible` promises the release's bits."""
    example = EXAMPLES[name]
    with np.load(FILES / "results.npz") as results:
        expected = tuple(results[key] for key in results if key.startswith(f"{name}."))
    for got, wanted in zip(example.run(program), expected, strict=True):
        if example.profile == "reproducible":
            assert_same_bits(got, wanted)
        else:
            limit = np.abs(wanted).max() * max(1e-5, np.finfo(wanted.dtype).eps)
            np.testing.assert_allclose(got, wanted, rtol=0, atol=limit, strict=True)


def ports_of(program):
    return [
        [(x.name, x.shape, x.dtype) for x in side] for side in (program.inputs, program.outputs)
    ]


def assert_is_whole(name, target, program):
    """With the names and types of its source, and the plan that the release printed for that."""
    assert_right(name, program)
    assert ports_of(program) == ports_of(EXAMPLES[name].compile(target))
    if (name, target) in STAGED:
        released = json.loads(stored(f"{name}.{target}.plan.json"))
        assert program.plan["groups"] == released["groups"]
        for key in "kernel", "schedule", "nodes":
            ours, theirs = ([x[key] for x in plan["launches"]] for plan in (program.plan, released))
            assert ours == theirs


def layout_of(data, path=""):
    """The path of each field in JSON, whatever its place in a list."""
    if isinstance(data, list):
        return {x for item in data for x in layout_of(item, f"{path}[]")}
    if isinstance(data, dict) and not path.endswith(".schedule"):  # a recipe's own settings
        inner = (layout_of(item, f"{path}.{key}") for key, item in data.items())
        return {path}.union(*inner)
    return {path}


def test_the_files_never_change():
    whole = hashlib.sha256()
    for path in sorted(filter(Path.is_file, FILES.rglob("*")), key=lambda path: path.name):
        whole.update(path.name.encode() + path.read_bytes())
    assert whole.hexdigest() == "b6d4c0128f39e178438a1f5816af02a7938358577d0417b219a33fe75c279940"


def test_nothing_public_is_gone():
    # A command has one argument, whose number only counts the flags that are declared before it.
    released, today = (
        {re.sub(r"^(command .*argument) \d+", r"\1", line) for line in lines}
        for lines in ((FILES / "surface.txt").read_text().splitlines(), surface())
    )
    offered = {x for x in released if NEEDS not in x and (HAS_ONNX or ".onnx." not in x)}
    assert sorted(offered - today) == []
    demands = {x for x in today - released if NEEDS in x and x.partition(NEEDS)[0] in released}
    assert sorted(demands) == []


@pytest.mark.parametrize("group", GROUPS)
def test_reproducible_gives_the_same_bits(group, device):
    assert digests(group, device) == json.loads((FILES / "bits.json").read_text())[group]


@pytest.mark.parametrize(
    ("name", "target", "stage"),
    [
        pytest.param(name, target, stage, marks=[] if name == "loops" else pytest.mark.sampled(5))
        for name, target in STAGED
        for stage in stages_of(name, target)
    ],
)
def test_text_compiles_from_every_stage(name, target, stage):
    stages = stages_of(name, target)
    module = tensmith.parse(stages[stage])
    # Loops may be printed as regions, but all that is inside them has to come back.
    printed, words = str(module), r"\b(?:graph|kernel|loop|block|plan)\.\w+"
    generic = stage == "all-in-generic-form"
    lost = Counter(re.findall(words, stages["plan-memory" if generic else stage]))
    assert not lost - Counter(re.findall(words, printed))
    assert str(tensmith.parse(printed)) == printed
    if target == X86 and not RUNS_X86:
        if list(stages).index(stage) >= list(stages).index("schedule"):
            need_machine_for(target)
        target = None
    assert_right(name, EXAMPLES[name].compile(target, module))


@pytest.mark.parametrize(("name", "target"), SAVED)
def test_a_saved_program_runs(name, target, tmp_path):
    need_machine_for(target)
    (path := tmp_path / "model.tsm").write_bytes(stored(f"{name}.{target}.tsm"))
    assert_is_whole(name, target, program := tensmith_runtime.load(path, device_of(target)))
    assert json.loads(tensmith_(f"plan {path} --json").stdout)["nodes"] == program.plan["nodes"]


@pytest.mark.parametrize("target", [X86, "sm_80"])
def test_a_saved_transform_takes_any_length(target, tmp_path):
    need_machine_for(target)
    (path := tmp_path / "model.tsm").write_bytes(stored(f"spectrum.{target}.tsm"))
    program = tensmith_runtime.load(path, device_of(target))
    for length in 1, 2, 37, 64, 210:
        x = np.sin(np.arange(2 * length, dtype="f") ** 2).reshape(2, length)
        np.testing.assert_allclose(program(x), np.fft.rfft(x.astype(float)), atol=2e-5)


@pytest.mark.parametrize(("name", "target"), PICKLED)
def test_a_pickled_program_runs(name, target):
    need_machine_for(target)
    assert_is_whole(name, target, pickle.loads(stored(f"{name}.{target}.pickle")))


def test_a_pickled_executable_loads():
    executable = pickle.loads(stored("layer.executable.pickle"))
    assert_is_whole("layer", "sm_80", tensmith_runtime.load(executable, "cuda-sim"))


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_pickled_module_compiles(name):
    module = pickle.loads(stored(f"{name}.module.pickle"))
    assert str(module) == str(tensmith.parse(EXAMPLES[name].source))
    assert_right(name, EXAMPLES[name].compile(None, module))


def command(line, name, target, folder, text=None):
    example = EXAMPLES[name]
    (folder / "model.mlir").write_text(text or example.source)
    np.savez(folder / "weights.npz", **example.constants)
    options = f"--target {target} --profile {example.profile} --constants {folder}/weights.npz"
    return tensmith_(f"{line} {folder}/model.mlir {options}").stdout


@pytest.mark.parametrize(("name", "target"), STAGED)
def test_tuning_records_are_found_and_applied(name, target, cache, tmp_path):
    """A record's key is its kernel's structure, so the kernels have to stay as they were too.
    Those in loops no longer count their steps, so they are taken from the released text."""
    cache.path.mkdir(0o700, parents=True)
    for path in FILES.glob("tuning/*.tuning"):
        (cache.path / path.name).touch(0o600)
        (cache.path / path.name).write_bytes(path.read_bytes())
    text = stages_of(name, target)["fuse"] if name == "loops" else None
    launches = json.loads(command("plan --json", name, target, tmp_path, text))["launches"]
    released = json.loads(stored("tuned.json"))[f"{name}.{target}"]
    applied = [x["schedule"] for x in launches if x["tuned"]]
    assert released and len(applied) == len(released)
    for settings in released:
        assert any(settings.items() <= schedule.items() for schedule in applied)
    if name == "layer" and (target != X86 or RUNS_X86):
        assert_right(name, EXAMPLES[name].compile(target))


@pytest.mark.parametrize(("name", "target"), STAGED)
def test_plan_json_keeps_its_fields(name, target, tmp_path):
    released = json.loads(stored(f"{name}.{target}.plan.json"))
    plan = json.loads(command("plan --json", name, target, tmp_path))
    if name == "loops":  # a step's number is no longer a sum that a node keeps
        text = stages_of(name, target)["group-kernels"]
        plan = json.loads(command("plan --json", name, target, tmp_path, text))
    assert sorted(layout_of(released) - layout_of(plan)) == []
    for key in "version", "target":
        assert plan[key] == released[key]
    for key, field in ("nodes", "op"), ("nodes", "types"), ("groups", "capsule"):
        assert [x[field] for x in plan[key]] == [x[field] for x in released[key]]


@pytest.mark.parametrize("name", ["loops", "layer"])
def test_launch_json_serves_a_released_host(name, tmp_path):

    command(f"emit -o {tmp_path}/out", name, "sm_80", tmp_path)
    manifest = json.loads((tmp_path / "out/launch.json").read_text())
    released = json.loads(stored(f"{name}.launch.json"))
    jsonschema.validate(manifest, json.loads(stored("launch.schema.json")))
    jsonschema.validate(released, json.loads((tmp_path / "out" / manifest["$schema"]).read_text()))
    for key in "version", "inputs", "outputs", "files":
        assert manifest[key] == released[key]
