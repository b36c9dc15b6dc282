"""What `emit --format hip` and `--format metal` write."""

import json

import jsonschema
import pytest

from tests.runtime.cuda.programs import DOUBLE
from tests.support.command import tensmith_


@pytest.mark.parametrize(
    ("flags", "suffix", "target", "opening"),
    [
        ("--format hip", "hip", "gfx1100", 'extern "C" __global__ void'),
        ("--target gfx942", "hip", "gfx942", 'extern "C" __global__ void'),
        ("--format metal", "metal", "apple7", "kernel void"),
    ],
)
def test_the_manifest_describes_the_source(flags, suffix, target, opening, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CXX", "none-is-needed")
    (tmp_path / "double.mlir").write_text(DOUBLE)
    tensmith_(f"emit double.mlir {flags} -o out")
    manifest, schema = (
        json.loads((tmp_path / "out" / x).read_text())
        for x in ("launch.json", "launch.schema.json")
    )
    jsonschema.validate(manifest, schema)
    assert (manifest["target"], manifest["files"]["source"]) == (target, f"kernels.{suffix}")
    source, (kernel,) = (tmp_path / "out" / f"kernels.{suffix}").read_text(), manifest["kernels"]
    assert opening in source and f" {kernel['name']}(" in source
    assert tensmith_(f"emit double.mlir {flags}").stdout == source
