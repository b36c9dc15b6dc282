"""The suites that are raced: their workloads, and the engines that take part."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from .attention_backward import BACKWARD
from .modules import MODULES
from .nearby import NEARBY
from .science import SCIENCE
from .searches import SEARCHES
from .suite import IN_BF16, WORKLOADS
from .training import TRAINING
from .transforms import TRANSFORMS
from .workload import Workload
from .zoo import ARCHITECTURES, ZOO


@dataclass(frozen=True)
class Race:
    """In a record, each workload has "new" processes, or they are "shared" by the suite, which
    saves the imports. "cold" ones are new, and their first calls are timed."""

    summary: str
    workloads: Mapping[str, Workload]
    engines: tuple[str, ...]
    processes: Literal["new", "shared", "cold"] = "new"


_FOR_FILES = "tensmith-default", "onnxruntime", "openvino"
_LIBRARIES = "numpy", "scipy", "ducc0", "torch", "xla"
_FOR_MODELS = "tensmith-default", "tensmith", "onnxruntime", "onnxruntime-fused", "openvino"
EVERY_PEER = *_FOR_MODELS, *_LIBRARIES, "torch-compile"

RACES = {
    "zoo": Race("the models as users bring them", ZOO, _FOR_FILES),
    "models": Race(
        "the benchmark models", {n: w for n, w in WORKLOADS.items() if w.model_file}, _FOR_MODELS
    ),
    "bf16": Race("the models with products in bf16", IN_BF16, ("tensmith-bf16", "openvino-bf16")),
    "pytorch": Race(
        "the models under torch.compile", MODULES, ("tensmith-torch", "eager", "inductor"), "cold"
    ),
    "training": Race(
        "the training steps",
        TRAINING,
        ("tensmith-step", "tensmith-torch-step", "eager-step", "inductor-step", "xla-step"),
    ),
    "science": Race(
        "the numerical programs",
        SCIENCE,
        ("tensmith-default", "tensmith-stablehlo", "tensmith-jit", "xla"),
        "shared",
    ),
    "kernels": Race(
        "the single kernels",
        {n: w for n, w in WORKLOADS.items() if not w.model_file},
        EVERY_PEER,
        "shared",
    ),
    "architectures": Race("the cut-down architectures", ARCHITECTURES, _FOR_FILES),
    "nearby": Race("the sizes around the workloads", NEARBY, EVERY_PEER, "shared"),
    "fourier": Race(
        "the Fourier transforms", TRANSFORMS, ("tensmith-default", *_LIBRARIES), "shared"
    ),
    "searches": Race(
        "the sorts and neighbour searches", SEARCHES, ("tensmith-default", *_LIBRARIES), "shared"
    ),
    "backward": Race("attention's gradients", BACKWARD, ("tensmith-jit", "torch"), "shared"),
}
