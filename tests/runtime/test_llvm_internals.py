"""A new release of llvmlite may change its private names, so one file has them all."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Its undocumented module, LLVM's C functions, and what its wrappers hide.
PRIVATE = re.compile(r"\bffi\b|LLVMPY_|\._(cfn|ptr|capi|owned)\b|\b(llvm|binding|_llvm\(\))\._")


def test_one_file_uses_llvmlites_private_names():
    folders = "compiler", "dialect", "runtime", "benchmarks", "tools"
    files = (file for folder in folders for file in (ROOT / folder).rglob("*.py"))
    users = [str(file.relative_to(ROOT)) for file in files if PRIVATE.search(file.read_text())]
    assert users == ["runtime/tensmith_runtime/llvm_internals.py"]
