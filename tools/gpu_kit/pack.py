"""Packs the working tree and the packages that it needs, for Python 3.12 on x86-64 Linux.

The kit has the whole compiler rather than programs built beforehand. The tests then compile for
the GPU that they meet, and a fault can be mended where it is found.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipapp
from collections.abc import Sequence
from pathlib import Path

from .runner import ARCHIVES, this_platform

PLATFORM = ("Linux", "x86_64", "3.12")
MAX_BYTES = 60 * 2**20
# The machine has NumPy, and pytest with what it needs. The kit has workers of its own.
_LEFT_OUT = {"numpy", "pytest", "iniconfig", "packaging", "pluggy", "pytest-xdist", "execnet"}
# The kit's packages hide the machine's, and PyTorch's SymPy takes no later one.
_CONSTRAINTS = "mpmath<1.4"
# LLVM is nearly all of the kit. At this preset it fits, in a quarter of the default's time.
_XZ_PRESET = 1


def find_python(given: str | None) -> str:
    """The extension is built by the Python that it is for. PYENV_VERSION lets pyenv find one."""
    ask = "import platform as p, sys; print(sys.executable, p.system(), p.machine(), sep='\\n');"
    ask += "print(*sys.version_info[:2], sep='.')"
    version = PLATFORM[-1]
    usual = sys.executable if this_platform() == PLATFORM else f"python{version}"
    if command := shutil.which(given or usual):
        environment = os.environ | {"PYENV_VERSION": version}
        done = subprocess.run([command, "-c", ask], env=environment, capture_output=True, text=True)
        path, *platform = done.stdout.splitlines() or [""]
        if tuple(platform) == PLATFORM:
            return path
    sys.exit(f"packing needs Python {version} on x86-64 Linux: name one with --python")


def copy_tree(root: Path, source: Path) -> None:
    """All that git does not ignore, committed or not."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(command, cwd=root, text=True).split("\0"):
        if (root / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(root / name, source / name)


def compress(folder: Path, archive: Path) -> None:
    with tarfile.open(archive, "w:xz", preset=_XZ_PRESET) as tar:
        tar.add(folder, folder.name)


def _pip(python: Path, *arguments: object) -> None:
    command = [python, "-m", "pip", "--quiet", "--disable-pip-version-check", *map(str, arguments)]
    subprocess.run(command, check=True)


def build(python: str, source: Path, work: Path, cache: Path) -> tuple[Path, Path]:
    """The project as pip installs it, and an archive of the packages that it and its tests need."""
    subprocess.run([python, "-m", "venv", work / "venv"], check=True)
    own, installed, resolved = work / "venv/bin/python", work / "installed", work / "resolved.json"
    _pip(own, "wheel", "--no-deps", "--wheel-dir", work, source)
    (wheel,) = work.glob("*.whl")
    shutil.unpack_archive(wheel, installed, "zip")
    (constraints := work / "constraints.txt").write_text(_CONSTRAINTS)
    _pip(own, "install", "--dry-run", "--report", resolved, "-c", constraints, f"{wheel}[test]")
    needed = [
        x["metadata"] for x in json.loads(resolved.read_text())["install"] if not x["requested"]
    ]
    pins = sorted(f"{x['name']}=={x['version']}" for x in needed if x["name"] not in _LEFT_OUT)
    archive = cache / f"{hashlib.sha256(' '.join(pins).encode()).hexdigest()[:16]}.tar.xz"
    if not archive.exists():
        _pip(own, "install", "--no-deps", "--no-compile", "--target", work / "packages", *pins)
        cache.mkdir(parents=True, exist_ok=True)
        compress(work / "packages", partial := archive.with_suffix(".partial"))
        partial.replace(archive)
    return installed, archive


def overlay(installed: Path, source: Path) -> list[str]:
    """Adds what only a build makes to the tree, and gives the folders that its packages are in."""
    folders = {"."}
    for part in installed.iterdir():
        homes = [init.parent for init in source.rglob(f"{part.name}/__init__.py")]
        home = min(homes, key=lambda home: len(home.parts), default=source / part.name)
        shutil.copytree(part, home, dirs_exist_ok=True)
        folders.add(home.parent.relative_to(source).as_posix())
    return sorted(folders)


def write_kit(
    kit: Path, source: Path, installed: Path, packages: Path, platform: Sequence[str]
) -> None:
    with tempfile.TemporaryDirectory() as name:
        parts = Path(name)
        (parts / "contents.json").write_text(json.dumps([platform, overlay(installed, source)]))
        compress(source, parts / ARCHIVES["source"])
        shutil.copy(packages, parts / ARCHIVES["packages"])
        shutil.copytree(
            Path(__file__).parent, parts / "gpu_kit", ignore=shutil.ignore_patterns("__pycache__")
        )
        kit.parent.mkdir(parents=True, exist_ok=True)
        zipapp.create_archive(parts, kit, main="gpu_kit.runner:main")
    if (size := kit.stat().st_size) >= MAX_BYTES:
        kit.unlink()
        sys.exit(f"the kit takes {size / 2**20:.1f} MiB, and must stay under {MAX_BYTES >> 20}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kit", type=Path, help="the file to write")
    parser.add_argument("--python", help="a Python 3.12, where the PATH and pyenv have none")
    arguments = parser.parse_args()
    python, kit = find_python(arguments.python), arguments.kit
    try:
        root = subprocess.check_output(["git", "rev-parse", "--show-toplevel"], text=True).strip()
        with tempfile.TemporaryDirectory() as name:
            copy_tree(Path(root), source := Path(name, "source"))
            installed, packages = build(python, source, Path(name), kit.with_suffix(".cache"))
            write_kit(kit, source, installed, packages, PLATFORM)
    except subprocess.CalledProcessError as error:
        sys.exit(f"packing failed at: {' '.join(map(str, error.cmd))}")
    print(f"{kit}: {kit.stat().st_size / 2**20:.1f} MiB. Run it with: python3 {kit.name} REPORT")


if __name__ == "__main__":
    main()
