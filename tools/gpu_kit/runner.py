"""Runs the GPU tests, most telling first, and writes a report as it goes.

Any other argument goes to pytest, such as -k matmul. The exit status is 0 if every test passed.
"""

from __future__ import annotations

import argparse
import contextlib
import hashlib
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
import zipfile
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from .report import Report, Result
from .workers import Lost, Test, Worker

ARCHIVES = {"source": "source.tar.xz", "packages": "packages.tar.xz"}
_PYTEST = ["-m", "gpu", "--require-gpu", "--continue-on-collection-errors", "--tb=short", "-qq"]
_THEIRS = ("numpy", "pytest", "onnx", "cuda-bindings", "torch", "cupy")


def this_platform() -> tuple[str, str, str]:
    return platform.system(), platform.machine(), ".".join(platform.python_version_tuple()[:2])


def describe_machine() -> dict[str, str]:
    query = ["nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader"]
    try:
        gpus = subprocess.check_output(query, text=True, timeout=10).strip().replace("\n", "; ")
    except (OSError, subprocess.SubprocessError):
        gpus = "nvidia-smi names none"
    found = {x.name: x.version for x in importlib.metadata.distributions()}
    # CuPy's name ends in the version of its CUDA.
    theirs = {name: found[name] for name in found if str(name).partition("-cuda")[0] in _THEIRS}
    return {"GPU": gpus, "Python": platform.python_version(), **theirs}


def enter(kit: Path) -> Path:
    """Unpacks the kit, unless it has been, and makes that what workers start in and import."""
    with zipfile.ZipFile(kit) as parts:
        built_for, folders = json.loads(parts.read("contents.json"))
        if tuple(built_for) != this_platform():
            sys.exit("this kit is for {} on {}, with Python {}".format(*built_for))
        checksums = str([part.CRC for part in parts.infolist()]).encode()
        home = Path(f"{kit.stem}-{hashlib.sha256(checksums).hexdigest()[:8]}").resolve()
        if not home.exists():
            with tempfile.TemporaryDirectory(dir=home.parent) as work:
                for name in ARCHIVES.values():
                    with tarfile.open(fileobj=parts.open(name), mode="r|xz") as archive:
                        archive.extraction_filter = getattr(tarfile, "data_filter", None)
                        archive.extractall(Path(work, "kit"))
                Path(work, "kit").rename(home)
    path = [*(home / "source" / folder for folder in folders), home / "packages", kit]
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join([*map(str, path), *inherited])
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    for name in ("TENSMITH_THREADS", "OPENBLAS_NUM_THREADS"):  # the workers share the processors
        os.environ.setdefault(name, "2")
    os.chdir(home / "source")
    return home


def driver_fault(deadline: float) -> str | None:
    """Why no test could reach a GPU. Another process asks, since a driver may hang or crash."""
    probe = "from tensmith_runtime.cuda.native import current_device; current_device()"
    seconds = deadline - time.monotonic()
    try:
        done = subprocess.run([sys.executable, "-c", probe], capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        return "it does not answer"
    last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return (last_line or f"it ended with status {done.returncode}") if done.returncode else None


def in_rounds(tests: Sequence[Test]) -> list[tuple[int, Test]]:
    """One case of every function, then a second of each, and so on: each with its round."""
    seen, rounds = Counter[str](), []
    for test in tests:
        function = test.name.partition("[")[0]
        rounds.append((seen[function], test))
        seen[function] += 1
    return sorted(rounds, key=lambda pair: pair[0])


class Run:
    def __init__(self, report: Report, limit: float, deadline: float) -> None:
        self.report, self.limit, self.deadline = report, limit, deadline
        self.files: list[str] = []
        self.workers: list[Worker | None] = []

    def collect(self, arguments: Sequence[str]) -> list[Test]:
        with contextlib.closing(Worker([*_PYTEST, *arguments])) as worker:
            try:
                tests, broken = worker.receive(self.deadline)
            except Lost as lost:
                tests, broken = [], [Result("pytest", "not collected", 0, str(lost))]
        self.files = sorted({test.name.partition("::")[0] for test in tests})
        self.report.expect([test.name for test in tests])
        for result in broken:
            self.report.add(result)
        return tests

    def drain(self, queue: deque[Test], count: int, share: float) -> None:
        """`count` workers take tests until that share of the time that is left has passed."""
        until = (now := time.monotonic()) + share * (self.deadline - now)

        def tests() -> Iterator[Test]:
            with contextlib.suppress(IndexError):
                while time.monotonic() < until:
                    yield queue.popleft()

        self.workers += [None] * (count - len(self.workers))
        threads = [
            threading.Thread(target=self._serve, args=(slot, tests()), daemon=True)
            for slot in range(count)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    def _serve(self, slot: int, tests: Iterator[Test]) -> None:
        for test in tests:
            self.report.expect([test.name], "running")
            try:
                if (worker := self.workers[slot]) is None:
                    worker = self.workers[slot] = Worker([*_PYTEST, *self.files])
                    worker.receive(self.deadline)
                result, is_usable = worker.run(test, self.limit, self.deadline)
            except Lost as lost:
                outcome = "cut off" if time.monotonic() >= self.deadline else "crashed"
                result, is_usable = Result(test.name, outcome, 0, str(lost)), False
            self.report.add(result)
            if not is_usable:
                self.workers[slot] = None
                worker.close()

    def all(self, tests: Sequence[Test], count: int) -> None:
        """Breadth tells most, then speed, then the other cases. Neither of the first two can take
        all of the time, even if each of its tests hangs."""
        rounds = in_rounds([test for test in tests if not test.is_alone])
        first, rest = (deque(x for at, x in rounds if bool(at) == later) for later in (False, True))
        timed = deque(test for test in tests if test.is_alone)
        try:
            self.drain(first, count, 1 / 3)
            self.drain(timed, 1, 1 / 2)
            self.drain(first + rest, count, 1)
            self.drain(timed, 1, 1)
        finally:
            for worker in filter(None, self.workers):
                worker.kill()


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("must be a whole number from 1")
    return int(text)


def main() -> None:
    start, processors = time.monotonic(), os.cpu_count() or 1
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("report", type=Path, help="a folder for report.md and results.jsonl")
    for flag, default, meaning in (
        ("--seconds", 570, "for the whole run"),
        ("--test-seconds", 90, "after which a test counts as hung"),
        ("--workers", min(8, max(1, processors // 2)), "processes that share the GPU"),
    ):
        parser.add_argument(flag, type=_positive, default=default, help=f"{meaning} ({default})")
    options, for_pytest = parser.parse_known_args()
    report = Report(options.report.resolve(), describe_machine())
    print(f"The source is in {enter(Path(sys.argv[0]).resolve()) / 'source'}", flush=True)
    run = Run(report, options.test_seconds, start + options.seconds)
    if fault := driver_fault(run.deadline):
        report.add(Result("the driver", "not collected", 0, fault))
        sys.exit(f"the driver cannot be opened: {fault}")
    run.all(run.collect(for_pytest), options.workers)
    print(f"{report.summary}: see {report.folder / 'report.md'}")
    sys.exit(set(report.counts) != {"passed"})
