"""Reads ONNX models as graph IR."""
