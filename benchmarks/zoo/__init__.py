"""Whole ONNX models, raced against ONNX Runtime and OpenVINO under the `default` profile."""

from .architectures import ARCHITECTURES
from .brought import ZOO

__all__ = ["ARCHITECTURES", "ZOO"]
