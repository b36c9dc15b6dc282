"""What a package needs to contribute capsules."""

from .capsule import Capsule, Contract, Evidence, Numerics, Shapes
from .registry import CapsuleModule

__all__ = ["Capsule", "CapsuleModule", "Contract", "Evidence", "Numerics", "Shapes"]
