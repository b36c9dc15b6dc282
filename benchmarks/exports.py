"""Pretrained models as `torch.onnx.export` writes them. Each is exported once, into a cache.

`python -m benchmarks.exports NAME...` prints the paths.
"""

from __future__ import annotations

import importlib.util
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import tensmith

from .workload import CACHE

_PACKAGES = ("torch", "transformers", "onnxscript")


def export_folder() -> Path:
    """The cache, which has a folder for each version of the exporter."""
    if missing := [name for name in _PACKAGES if not importlib.util.find_spec(name)]:
        raise tensmith.ResourceError(f"an export needs: pip install {' '.join(missing)}")
    exporter = "-".join(f"{name}{version(name)}" for name in _PACKAGES)
    return CACHE / exporter


def written(path: Path, module: str, *arguments: str) -> str:
    """`path`, which `python -m module *arguments PATH` writes first if it is not there."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as new:
            # In a process of its own, PyTorch's memory and threads go away again.
            command = [sys.executable, "-m", module, *arguments, os.path.join(new, path.name)]
            done = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True)
            if done.returncode:
                cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
                raise tensmith.ResourceError(f"cannot write {path}: {cause}")
            # The model comes last, so that another process never finds it without its data.
            for file in sorted(Path(new).iterdir(), key=lambda file: file.name == path.name):
                file.replace(path.with_name(file.name))
    return str(path)


@dataclass(frozen=True)
class Export:
    """`head` is the class in `transformers` that loads the model."""

    name: str
    repository: str
    head: str

    def path(self) -> str:
        path = export_folder() / self.name / "model.onnx"
        return written(path, "benchmarks.exports", "--into", self.name)

    def write(self, path: Path) -> None:
        import torch
        import transformers

        model = getattr(transformers, self.head).from_pretrained(self.repository)
        batch, length = torch.export.Dim("batch"), torch.export.Dim("length")
        if model.main_input_name == "pixel_values":
            inputs, axes = {"pixel_values": torch.zeros(2, 3, 224, 224)}, {0: batch}
        else:
            model.config.use_cache = False
            names = ("input_ids", "attention_mask")
            inputs = {name: torch.ones(2, 16, dtype=torch.int64) for name in names}
            axes = {0: batch, 1: length}

        class Logits(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.model = model

            def forward(self, *tensors: Any) -> Any:
                return self.model(**dict(zip(inputs, tensors, strict=True))).logits

        torch.onnx.export(
            Logits().eval(),
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=["logits"],
            dynamic_shapes=((axes,) * len(inputs),),
        )


_EXPORTS = (
    Export("resnet50", "microsoft/resnet-50", "AutoModelForImageClassification"),
    Export("vit", "google/vit-base-patch16-224", "AutoModelForImageClassification"),
    Export("distilgpt2", "distilbert/distilgpt2", "AutoModelForCausalLM"),
)
EXPORTS = {export.name: export for export in _EXPORTS}

if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--into", name, path]:
            EXPORTS[name].write(Path(path))
        case names:
            for name in names or EXPORTS:
                print(EXPORTS[name].path())
