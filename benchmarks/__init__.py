"""Races Tensmith against its peers. Run `python -m benchmarks --help`."""

import os

# For this process too, which runs ONNX Runtime for references and in the sweep.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
