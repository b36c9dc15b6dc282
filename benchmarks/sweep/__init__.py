"""Sweeps each family of ONNX ops over attributes, sizes, element types, layouts and neighbours.

A fast path that one of these switches off shows as a case far behind ONNX Runtime or its roofline.
"""

from pathlib import Path

FAMILIES = {path.stem: path for path in sorted(Path(__file__).parent.glob("families/*.txt"))}
SWEEP_ROUNDS = 2
