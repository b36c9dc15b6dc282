"""The front end for ONNX models. Importing any of its modules needs the `onnx` package."""
