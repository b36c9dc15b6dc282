"""The disk cache: what a hit skips, what makes a miss, and what it survives."""

import errno
import json
import os
import stat
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import tensmith
import tensmith_dialect
from tensmith import driver
from tensmith.cache import keys, tuning
from tensmith.cache.folder import Folder
from tensmith.capsules import CapsuleModule
from tensmith.options import Options
from tensmith.passes.manager import Step
from tensmith.targets import host_cpu, target_named
from tensmith_runtime.saved import container
from tests.runtime.saved.programs import SOURCE, WEIGHTS, assert_runs
from tests.support.command import tensmith_
from tests.support.planning import capsule, chain

pytestmark = pytest.mark.usefixtures("cache")

# `w` is worked on when the program is built, and `b` is only copied.
AFFINE = """
func.func @main(%x: tensor<[N]xf32>, %w: tensor<[N]xf32>, %b: tensor<[N]xf32>) -> tensor<[N]xf32> {
  %square = graph.mul %w, %w
  %product = graph.mul %x, %square
  %y = graph.add %product, %b
  return %y
}"""
X = np.array([1, 2, 3], "f")


@pytest.fixture(autouse=True)
def unedited(monkeypatch):
    """Somebody may edit the compiler while the tests run."""
    monkeypatch.setattr(tensmith_dialect, "IMPORTED_AT", 2**63)


def outcome(source=None, **options):
    return tensmith.compile(source or chain("neg {}"), **options).timing.disk_cache


@pytest.mark.parametrize("device", ["cpu", "cuda-sim"])
def test_a_hit_runs_no_pass_and_gives_the_same_program(device):
    first, second = (
        tensmith.compile(tensmith.parse(SOURCE), constants=WEIGHTS, device=device) for _ in "12"
    )
    assert (first.timing.disk_cache, second.timing.disk_cache) == ("miss", "hit")
    assert [*second.timing.seconds] == ["parse", "cache", "weights", "link"]
    kernels = first.timing.kernels_compiled + first.timing.kernels_reused
    assert (second.timing.kernels_compiled, second.timing.kernels_reused) == (0, kernels)
    assert second.plan == first.plan
    assert_runs(second)


def test_changed_weights_are_never_stale(tmp_path):
    module, path = tensmith.parse(AFFINE), tmp_path / "w.safetensors"
    weights, outcomes = {"w": X.copy(), "b": X.copy()}, []
    for constants in (weights, weights, path, path):
        weights["w"] += 1
        weights["b"] -= 1
        save_file(weights, path)
        os.utime(path, (0, 0))  # neither the time nor the length gives the change away
        program = tensmith.compile(module, constants=constants)
        np.testing.assert_array_equal(program(X), X * weights["w"] ** 2 + weights["b"])
        outcomes.append(program.timing.disk_cache)
    assert outcomes[:2] + outcomes[3:] == ["miss", "hit", "hit"]


def test_a_constants_shape_and_type_are_in_the_key():
    module, forms = tensmith.parse(AFFINE), [X, X[:2], X.astype("e")]
    outcomes = [outcome(module, constants={"w": w}) for w in forms * 2]
    assert outcomes == ["miss"] * 3 + ["hit"] * 3
    assert outcome(module, constants={"b": X}) == "miss"
    with pytest.raises(tensmith.CompileError, match="the constant 'w': expected"):
        outcome(module, constants={"w": X.astype("d")})
    with pytest.raises(tensmith.CompileError, match="the constant 'w'"):
        outcome(module, constants={"w": "text"})


def test_a_value_that_any_pass_reads_is_in_the_key(monkeypatch):
    @tensmith.define_pass("peek")
    def peek(module, options):
        return chain(f"add {{}}, {options.constants['c'][-1]}")

    monkeypatch.setattr(driver, "PLANNED", (Step(peek), *driver.PLANNED))
    for last, wanted in ((1, "miss"), (2, "miss"), (1, "hit")):
        program = tensmith.compile(chain(), constants={"c": np.array([0] * 999 + [last], "f")})
        assert (program(np.zeros(4, "f"))[0], program.timing.disk_cache) == (last, wanted)


def test_the_text_and_every_option_are_in_the_key(tmp_path):
    text = """func.func @main(%x: tensor<[N]xf32>) -> tensor<[N]xf32> {
      %y = graph.add %x, 0.0
      return %y
    }"""
    text += text.replace("main", "other")
    (tmp_path / "f.mlir").write_text(text)
    texts = (text, text.replace("0.0", "-0.0"), text.replace("%x", "%z"), f"\n{text}")
    options = [
        {"profile": "reproducible"},
        {"settings": {"winograd": True}},
        {"dims": {"N": 1}},
        {"dims": {"N": 2}},
        {"entry": "other"},
        {"device": "cuda-sim"},
        {"device": "cuda-sim", "target": "sm_86"},
        {"fallback": "reference"},
    ]
    cases = [(tensmith.parse(each), {}) for each in texts]
    cases += [(tmp_path / "f.mlir", each) for each in ({}, *options)]
    for wanted in ("miss", "hit"):
        assert [outcome(source, **each) for source, each in cases] == [wanted] * len(cases)
    assert outcome(tmp_path / "f.mlir", threads=3) == "hit"


def test_the_compilers_source_is_in_the_key(tmp_path, monkeypatch):
    (source := tmp_path / "package/stage/rule.py").parent.mkdir(parents=True)
    monkeypatch.setattr(keys, "_PACKAGES", (str(tmp_path / "package"),))
    monkeypatch.setattr(keys, "_source_digest", keys._source_digest.__wrapped__)
    for text, wanted in (("a = 1", "miss"), ("a = 2", "miss"), ("a = 1", "hit")):
        source.write_text(text)
        assert outcome() == wanted
    monkeypatch.setattr(tensmith_dialect, "IMPORTED_AT", source.stat().st_ctime_ns - 1)
    assert outcome() == "off"


def test_tuning_records_are_kept_by_target_and_are_in_the_key(monkeypatch):
    assert outcome() == "miss"
    tuning.store_records(host_cpu(), {"one": {"tile": 1}})
    tuning.store_records(host_cpu(), {"two": {"order": "rows"}})
    assert tuning.with_tuning(Options()).tuned == {"one": {"tile": 1}, "two": {"order": "rows"}}
    assert tuning.load_records(target_named("sm_80")) == {}
    assert [outcome(), outcome()] == ["miss", "hit"]
    monkeypatch.setattr(tuning, "VERSION", tuning.VERSION + 1)
    assert tuning.load_records(host_cpu()) == {}


def test_other_peoples_code_is_not_cached(cache):
    assert outcome(modules=[CapsuleModule("mine", [capsule()])]) == "off"
    for _ in "12":
        assert outcome(provider="prefer:reference", fallback="reference") == "miss"
    assert {entry.kind for entry in cache.entries()} == {"kernel"}  # which are only ours


@pytest.mark.parametrize("kind", ["program", "reads"])
def test_damage_is_a_miss_and_is_mended(cache, kind):
    outcome()
    (path,) = cache.path.glob(f"*.{kind}")
    other = next(x.path.read_bytes() for x in cache.entries() if x.kind not in (kind, "kernel"))
    data = path.read_bytes()
    for damaged in (b"", data[:-1], data[:99] + bytes([data[99] ^ 1]) + data[100:], other):
        path.write_bytes(damaged)
        assert [outcome(), outcome()] == ["miss", "hit"]


@pytest.mark.parametrize("cause", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_refuses_only_loses_the_caching(cache, monkeypatch, cause):
    def refusing(pieces):
        yield next(iter(pieces))
        raise OSError(cause, os.strerror(cause))

    outcome()
    before, write = set(cache.path.iterdir()), container.write_whole
    monkeypatch.setattr(container, "write_whole", lambda p, x, mode: write(p, refusing(x), mode))
    assert [outcome(), outcome(chain("abs {}")), outcome(chain("abs {}"))] == [
        "hit",
        "miss",
        "miss",
    ]
    assert set(cache.path.iterdir()) == before
    with pytest.raises(tensmith.ResourceError, match=os.strerror(cause)):
        tuning.store_records(host_cpu(), {})


@pytest.mark.parametrize("limit", ["1K", "4K"])
def test_tuning_that_the_limit_leaves_no_room_for_is_an_error(monkeypatch, limit):
    monkeypatch.setenv("TENSMITH_CACHE_SIZE", limit)
    with pytest.raises(tensmith.ResourceError, match="TENSMITH_CACHE_SIZE is too small"):
        tuning.store_records(host_cpu(), {"one": {"tile": 1}})


def test_a_folder_that_cannot_be_made_only_loses_the_caching(monkeypatch):
    monkeypatch.setenv("TENSMITH_CACHE_DIR", os.devnull)
    assert [outcome(), outcome()] == ["miss", "miss"]


def test_it_is_private_to_the_user(cache):
    outcome()
    assert stat.S_IMODE(cache.path.stat().st_mode) == 0o700
    assert {stat.S_IMODE(entry.path.stat().st_mode) for entry in cache.entries()} == {0o600}
    next(cache.path.glob("*.program")).chmod(0o666)
    assert outcome() == "miss"
    cache.path.chmod(0o777)
    assert outcome() == "off"
    assert "another user can write" in tensmith_("cache").stdout


@dataclass(frozen=True)
class Filler:
    data: bytes


def test_it_keeps_within_its_size_and_drops_what_was_used_longest_ago(cache):
    folder, filler = Folder(cache.path, 64 << 10), Filler(bytes(5000))
    names = [f"{n:064x}.{'program' if n else 'tuning'}" for n in range(40)]
    cache.path.mkdir(0o700, parents=True)
    (cache.path / "notes.txt").write_bytes(bytes(100_000))
    for age, name in enumerate(names):
        folder.write(name, filler)
        os.utime(cache.path / name, (age, age))
        assert age < 1 or folder.read(Filler, names[1]) == filler
        assert sum(entry.bytes for entry in folder.entries()) <= folder.limit
    folder.write(names[2], Filler(bytes(folder.limit)))
    kept = sorted(entry.path.name for entry in folder.entries())
    assert len(kept) >= 7 and kept == [*names[:2], *names[2 - len(kept) :]]
    assert (cache.path / "notes.txt").exists()


def test_its_size_is_a_setting(monkeypatch):
    for text, limit in (("0", 0), ("12345", 12345), ("3k", 3072), ("2G", 2 << 30)):
        monkeypatch.setenv("TENSMITH_CACHE_SIZE", text)
        assert Folder.configured().limit == limit
    monkeypatch.setenv("TENSMITH_CACHE_SIZE", "lots")
    with pytest.raises(tensmith.CompileError, match="TENSMITH_CACHE_SIZE must be"):
        outcome()


def test_processes_share_it_while_it_is_cleared_and_trimmed(cache, monkeypatch):
    script = """
import os, numpy as np, tensmith, tensmith_dialect
from tensmith.cache.folder import Folder
from tests.support.planning import chain
tensmith_dialect.IMPORTED_AT = 2**63
tensmith.compile(chain("neg {}"))
first = not os.fork()
for n in range(30):
    assert tensmith.compile(chain(f"add {{}}, {n % 5}.5"))(np.zeros(4, "f"))[0] == n % 5 + 0.5
    if first and n % 7 == 0:
        Folder.configured().clear(True)
if not first:
    assert os.wait()[1] == 0
    tensmith.compile(chain("neg {}"))"""
    monkeypatch.setenv("TENSMITH_CACHE_SIZE", "64K")
    seeded = {**os.environ, "PYTHONHASHSEED": "12345"}
    subprocess.run(
        [sys.executable, "-c", script], check=True, env=seeded, cwd=Path(__file__).parents[2]
    )
    assert outcome() == "hit"


def test_the_command_shows_and_clears_it(cache):
    def figures(line):
        shown = json.loads(tensmith_(f"{line} --json").stdout)
        return shown["programs"], shown["tuned_targets"]

    assert figures("cache clear") == (0, 0)
    tuning.store_records(host_cpu(), {"one": {}})
    outcome()
    assert f"{cache.path}: 1 program, tuning for 1 target" in tensmith_("cache").stdout
    assert figures("cache show") == (1, 1)
    assert figures("cache clear") == (0, 1)
    assert figures("cache clear --tuning") == (0, 0)
    assert not [*cache.path.iterdir()]
