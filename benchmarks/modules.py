"""The benchmark models as PyTorch modules, for the race under `torch.compile`."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

from tensmith_dialect.types import Array

from .exports import EXPORTS
from .suite import WORKLOADS
from .workload import Workload

_MINILM = ("sentence-transformers/all-MiniLM-L6-v2", "AutoModel")


@dataclass(frozen=True)
class Pretrained:
    """`head` is the class in `transformers` that loads the model."""

    repository: str
    head: str

    def load(self, names: list[str]) -> Any:
        """A module that takes these inputs by position, and gives the model's first result."""
        import torch
        import transformers

        model = getattr(transformers, self.head).from_pretrained(self.repository)
        model.config.use_cache = False

        class First(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.model = model

            def forward(self, *tensors: Any) -> Any:
                return self.model(**dict(zip(names, tensors, strict=True)))[0]

        return First().eval()


class ModuleWorkload(Workload):
    def reference(self) -> list[Array]:
        """Eager mode's, in float64."""
        import torch

        tensors = (torch.from_numpy(x) for x in self.draw().inputs.values())
        with torch.no_grad():
            model = self.module.load([*self.inputs]).double()
            return [model(*(x.double() if x.is_floating_point() else x for x in tensors)).numpy()]


def _as_module(name: str, *where: str) -> Workload:
    given = {field.name: getattr(WORKLOADS[name], field.name) for field in fields(Workload)}
    changed = {"name": f"{name}_module", "target": 1.25, "module": Pretrained(*where)}
    return ModuleWorkload(**given | changed)


_MODULES = (
    _as_module("minilm_1x128", *_MINILM),
    _as_module("minilm_8x512", *_MINILM),
    *(_as_module(name, export.repository, export.head) for name, export in EXPORTS.items()),
)
MODULES = {workload.name: workload for workload in _MODULES}
