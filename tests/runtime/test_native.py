"""Builds native_test.c against the runtime's sources, and runs it."""

from pathlib import Path

import pytest

from tests.support.native import LIBRARY, cc, run, succeeds

HERE = Path(__file__).parent
SOURCES = ["-include", HERE / "faults.h", HERE / "native_test.c", *LIBRARY]
PARTS = ["pool", "fork", "memory", "growth", "sizes", "faults", "stop"]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    binary = tmp_path_factory.mktemp("native") / "test"
    succeeds(cc(*SOURCES, "-o", binary))
    return binary


@pytest.mark.parametrize("part", PARTS)
def test_library(plain, part):
    succeeds(run(plain, part))


@pytest.mark.parametrize("sanitizers", ["thread", "address,undefined"])
def test_under_sanitizers(tmp_path, sanitizers):
    empty, binary = tmp_path / "empty.c", tmp_path / "test"
    empty.write_text("int main(void) { return 0; }")
    flags = f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"
    if cc(*flags, empty, "-o", binary).returncode or run(binary).returncode:
        pytest.skip(f"-fsanitize={sanitizers} does not work here")
    succeeds(cc(*flags, *SOURCES, "-o", binary))
    for part in PARTS:
        if (part, sanitizers) != ("fork", "thread"):  # it lets no forked child start a thread
            succeeds(run(binary, part))


def limits_under(plain, root, groups, files):
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (tree | ({"proc/self/cgroup": groups} if groups else {})).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return [*map(int, succeeds(run(plain, "quota", root)).split())]


def version_1(group, quota):
    return {f"cpu/{group}cpu.cfs_quota_us": quota, f"cpu/{group}cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("groups", "files", "processors"),
    [
        (None, {}, 0),
        ("0::/", {"cpu.max": "max 100000"}, 0),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/", {"cpu.max": "1000 0"}, 0),
        ("0::/", {"cpu.max": "nonsense"}, 0),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "800000 100000"}, 3),
        ("0::/a/b", {"a/cpu.max": "max 100000", "a/b/cpu.max": "400000 100000"}, 4),
        ("0::/outside/the/container", {"cpu.max": "200000 100000"}, 2),
        ("4:cpu,cpuacct:/a", version_1("", "-1") | version_1("a/", "500000"), 5),
        ("5:cpuset:/a\n4:cpu:/", version_1("", "-1") | version_1("a/", "500000"), 0),
    ],
)
def test_cgroup_quota(plain, tmp_path, groups, files, processors):
    assert limits_under(plain, tmp_path, groups, files) == [processors, 0]


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        ("0::/", {"memory.max": "max"}, 0),
        ("0::/a/b", {"a/memory.max": "5000000000", "a/b/memory.max": "6000000000"}, 5 * 10**9),
        ("3:cpu:/b\n4:memory:/a", {"memory/a/memory.limit_in_bytes": "4096"}, 4096),
        ("3:cpu:/a\n4:memory:/b", {"memory/a/memory.limit_in_bytes": "4096"}, 0),
    ],
)
def test_cgroup_memory(plain, tmp_path, groups, files, limit):
    assert limits_under(plain, tmp_path, groups, files) == [0, limit]
