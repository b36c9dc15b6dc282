"""Building C against the runtime's sources, and running it."""

import os
import shlex
import subprocess
from pathlib import Path

NATIVE = Path(__file__).parents[2] / "runtime" / "native"
LIBRARY = [path for path in sorted(NATIVE.glob("*.c")) if path.name != "extension.c"]


def run(*command):
    return subprocess.run(command, capture_output=True, text=True)


def succeeds(done):
    assert done.returncode == 0, done.stderr
    return done.stdout


def cc(*arguments):
    flags = ["-std=c11", "-D_GNU_SOURCE", "-O1", "-g", "-Wall", "-Wextra", "-pthread"]
    return run(*shlex.split(os.environ.get("CC", "cc")), *flags, f"-I{NATIVE}", *arguments)
