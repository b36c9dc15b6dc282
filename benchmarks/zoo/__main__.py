"""`python -m benchmarks.zoo NAME PATH` writes one file. A race does so for each that it lacks."""

import sys
from pathlib import Path

import torch

from . import ARCHITECTURES, ZOO
from .brought import PAST

if __name__ == "__main__":
    name, path = sys.argv[1:]
    torch.manual_seed(0)
    (PAST if name == PAST.name else (ZOO | ARCHITECTURES)[name].source).write(Path(path))
