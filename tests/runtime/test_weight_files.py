"""safetensors and GGUF files, written byte by byte from their specifications."""

import json
import struct

import numpy as np
import pytest

import tensmith
from tensmith.frontend.table import open_constants


def safetensors(tmp_path, header, data):
    text = json.dumps(header).encode() + b" "
    path = tmp_path / "poids à lire.safetensors"
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def entry(dtype, shape, *offsets):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def test_safetensors_may_be_unaligned_unordered_empty_or_scalar(tmp_path):
    header = {
        "scalar": entry("F64", [], 1, 9),
        "empty": entry("F32", [0, 3], 9, 9),
        "__metadata__": {"format": "pt"},
        "flag": entry("BOOL", [1], 0, 1),
    }
    read = open_constants(safetensors(tmp_path, header, b"\1" + struct.pack("<d", 2.5)))
    assert {name: array.tolist() for name, array in read.items()} == {
        "scalar": 2.5,
        "empty": [],
        "flag": [True],
    }


@pytest.mark.parametrize(
    "tensor",
    [entry("F32", [3], 0, 8), entry("F32", [1], 4, 8), entry("F32", [2**62, 2**62], 0, 8)],
)
def test_safetensors_whose_header_does_not_fit_its_bytes(tmp_path, tensor):
    with pytest.raises(tensmith.CompileError, match="cannot read constants"):
        open_constants(safetensors(tmp_path, {"w": tensor}, bytes(8)))


def string(text):
    return struct.pack("<Q", len(text)) + text


def gguf(tmp_path, *, version=3, scores=2, words=1, extents=(3, 2), kind=0, offset=64, cut=0):
    pytest.importorskip("gguf")
    header = b"".join(
        [
            b"GGUF" + struct.pack("<IQQ", version, 1, 3),
            string(b"scores") + struct.pack("<IIQff", 9, 6, scores, 0, 0),
            string(b"nested") + struct.pack("<IIQIQ", 9, 9, 1, 8, words) + string(b"word"),
            string(b"general.alignment") + struct.pack("<II", 4, 64),
            string(b"w")
            + struct.pack(f"<I{len(extents)}QIQ", len(extents), *extents, kind, offset),
        ]
    )
    data = header + bytes(-len(header) % 64 + 64) + np.arange(6, dtype="<f").tobytes()
    (tmp_path / "w.gguf").write_bytes(data[: len(data) - cut])
    return open_constants(tmp_path / "w.gguf")["w"]


@pytest.mark.parametrize("version", [2, 3])
def test_gguf_lists_the_last_axis_first_and_states_its_alignment(tmp_path, version):
    assert gguf(tmp_path, version=version).tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 1}, "version 1 of GGUF"),
        ({"version": 3 << 24}, "byte order"),
        ({"scores": 2**60}, "runs past its end"),
        ({"words": 2**60}, "runs past its end"),
        ({"offset": 2**64 - 64}, "does not lie where it says"),
        ({"offset": 32}, "does not lie where it says"),
        ({"extents": (2**32, 2**32)}, "does not lie where it says"),
        ({"cut": 1}, "does not lie where it says"),
        ({"kind": 8}, "whole blocks of Q8_0"),
        ({"kind": 999}, "is of type 999"),
    ],
)
def test_a_damaged_gguf_file(tmp_path, change, cause):
    with pytest.raises(tensmith.CompileError, match=cause):
        gguf(tmp_path, **change)
