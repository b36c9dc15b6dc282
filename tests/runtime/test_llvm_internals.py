"""A new release of llvmlite may change its private names, so one file has them all."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Its undocumented module, LLVM's C functions, and what its wrappers hide.
PRIVATE = re.compile(r"\bffi\b|LLVMPY_|\._(cfn|ptr|capi|owned)\b|\b(llvm|binding|_llvm\(\))\._")


def test_one_file_uses_llvmlites_private_names():
    folders = "compiler", "dialect", "runtime", "benchmarks", "tools"
    files = (file for folder in folders for file in (ROOT / folder).rglob("*.py"))
    users = [str(file.relative_to(ROOT)) for file in files if PRIVATE.search(file.read_text())]
    assert users == ["runtime/tensmith_runtime/llvm_internals.py"]


def test_code_is_generated_where_llvmlites_lock_is_out_of_reach():
    script = """
from llvmlite.binding import ffi
lock = ffi.lib._lock
del ffi.lib._lock
from tensmith_runtime import llvm_internals
ffi.lib._lock = lock
assert llvm_internals._lock is not lock._lock

from tests.runtime.process import X, build, succeeds_in_a_child
assert (build()(X) == 2 * X).all()
assert succeeds_in_a_child(lambda: (build(dims={"N": 512})(X) == 2 * X).all())
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
