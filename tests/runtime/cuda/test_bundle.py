"""`launch.json` is all that a host needs."""

import errno
import functools
import json
import operator
import re

import jsonschema
import numpy as np
import pytest

import tensmith
from tensmith.backends.artifacts import folder
from tensmith.backends.cuda.bundle import resources_in, write_bundle
from tensmith_dialect.types import ELEMENTS
from tensmith_runtime.cuda.sim import Simulator
from tests.runtime.cuda.programs import (
    DOUBLE,
    EMBED,
    PREFIX,
    STEPS,
    assert_embeds,
    compiled,
    embed_inputs,
)

OPS = {
    "add": operator.add,
    "mul": operator.mul,
    "floordiv": lambda a, b: a // max(b, 1),
    "min": min,
    "max": max,
}


def host(directory, *inputs):
    """Follows the schema's descriptions, and knows nothing of the compiler."""
    manifest, gpu, sizes = json.loads((directory / "launch.json").read_text()), Simulator(), {}

    def value(tree):
        if isinstance(tree, dict):
            return functools.reduce(OPS[tree["op"]], map(value, tree["args"]))
        return sizes[tree] if isinstance(tree, str) else tree

    def upload(array):
        gpu.upload(address := gpu.allocate(array.nbytes), array)
        return address

    def download(address, shape, dtype):
        gpu.download(array := np.empty(shape, dtype), address)
        return array

    for size in manifest["sizes"]:
        if "value" in size:
            sizes[size["name"]] = value(size["value"])
        else:
            array, axis = inputs[size["input"]], size["axis"]
            sizes[size["name"]] = int(array) if axis is None else array.shape[axis]
    for guard in manifest["guards"]:
        if not getattr(operator, guard["relation"])(value(guard["left"]), value(guard["right"])):
            raise ValueError(guard["message"])
    bases = {"constants": upload(np.fromfile(directory / manifest["files"]["constants"], np.uint8))}
    for name in ("workspace", "status"):
        fill = 0 if name in manifest["zero"] else 0xFF
        bases[name] = upload(np.full(value(manifest[name]["bytes"]), fill, np.uint8))
    addresses = {
        "input": [upload(array) for array in inputs],
        "output": [gpu.allocate(value(output["bytes"])) for output in manifest["outputs"]],
        "status": [bases["status"]],
    }
    for kind, name in (("constant", "constants"), ("workspace", "workspace")):
        addresses[kind] = [bases[name] + value(t["offset"]) for t in manifest[name]["tensors"]]
        assert all(address % manifest[name]["alignment"] == 0 for address in addresses[kind])
    module = gpu.load((directory / manifest["files"]["ptx"]).read_text())
    for launch in manifest["launches"]:
        grid, block = (tuple(map(value, launch[key])) for key in ("grid", "block"))
        arguments = [
            value(a["value"]) if "value" in a else addresses[a["buffer"]][a["index"]]
            for a in launch["arguments"]
        ]
        if min(grid) > 0:
            shared = value(launch["dynamic_shared_bytes"])
            gpu.launch(module, launch["kernel"], grid, block, arguments, shared)
    if status := download(bases["status"], 1, np.int32)[0]:
        raise ValueError({f["code"]: f["message"] for f in manifest["status"]["faults"]}[status])
    return [
        download(address, [*map(value, output["shape"])], ELEMENTS[output["element"]].dtype)
        for address, output in zip(addresses["output"], manifest["outputs"], strict=True)
    ]


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("count", [0, 1, 70])
def test_a_host_gets_right_results_from_the_files_alone(tmp_path, count):
    write_bundle(compiled(EMBED), tmp_path)
    assert_embeds(host(tmp_path, *embed_inputs(count)), *embed_inputs(count))


def test_a_host_derives_sizes_and_reports_guards_and_faults(tmp_path):
    write_bundle(compiled(PREFIX), tmp_path)
    x = np.arange(5, dtype=np.float32)
    assert host(tmp_path, x, np.array(2, np.int64))[0].tolist() == [1, 2]
    for array, length, message in [(x, 6, ":3:.*inside"), (x, -1, "is a size"), (x[:4], 1, "'x'")]:
        with pytest.raises(ValueError, match=message):
            host(tmp_path, array, np.array(length, np.int64))
    write_bundle(compiled(EMBED), tmp_path)
    with pytest.raises(ValueError, match="out of range for an axis of size 7"):
        host(tmp_path, np.int32([7]), np.ones((1, 1), np.float32))


def read_and_validate(directory):
    manifest = json.loads((directory / "launch.json").read_text())
    schema = json.loads((directory / manifest["$schema"]).read_text())
    jsonschema.Draft202012Validator(schema).validate(manifest)
    return manifest, schema


@pytest.mark.parametrize("text", [EMBED, PREFIX, STEPS], ids=["embed", "prefix", "steps"])
def test_the_manifest_fits_its_schema_and_its_ptx(tmp_path, text):
    directory = tmp_path / "new" / "folder"
    assert set(write_bundle(compiled(text), directory)) == contents(tmp_path).keys()
    manifest, _ = read_and_validate(directory)
    entries = re.findall(r"\.entry (\w+)\(([^)]*)\)", (directory / "kernels.ptx").read_text())
    declared = {
        name: ["void*" if ".ptr" in p else "int64_t" for p in re.findall(r"\.param \.u64.*", text)]
        for name, text in entries
    }
    assert {kernel["name"]: kernel["parameters"] for kernel in manifest["kernels"]} == declared
    for launch in manifest["launches"]:
        kinds = ["void*" if "buffer" in a else "int64_t" for a in launch["arguments"]]
        assert kinds == declared[launch["kernel"]]
    assert resources_in(directory) == {}


def test_the_schema_refuses_a_wrong_manifest(tmp_path):
    write_bundle(compiled(DOUBLE), tmp_path)
    manifest, schema = read_and_validate(tmp_path)
    jsonschema.Draft202012Validator.check_schema(schema)
    assert schema["$defs"]["tensor"]["properties"]["element"]["enum"] == list(ELEMENTS)
    bad_grid = manifest["launches"][0] | {"grid": [{"op": "pow", "args": [1, 2]}, 1, 1]}
    for change in ({"version": 3}, {"launches": [bad_grid]}, {"sizes": [{"name": "A"}]}):
        assert not jsonschema.Draft202012Validator(schema).is_valid(manifest | change)


def test_a_cubin_comes_with_resources_and_does_not_outlive_its_program(tmp_path, ptxas):
    assert tmp_path / "kernels.cubin" in write_bundle(compiled(EMBED), tmp_path, cubin=True)
    manifest, _ = read_and_validate(tmp_path)
    assert (tmp_path / manifest["files"]["cubin"]).read_bytes().startswith(b"\x7fELF")
    assert resources_in(tmp_path).keys() == {x.kernel for x in compiled(EMBED).launches}
    assert set(write_bundle(compiled(DOUBLE), tmp_path)) == contents(tmp_path).keys()


def test_a_full_disk_leaves_the_directory_as_it_was(tmp_path, monkeypatch):
    def full(path, mode):
        if path.name == "launch.json":
            raise OSError(errno.ENOSPC, "No space left on device")
        return open(path, mode)

    write_bundle(compiled(DOUBLE), tmp_path / "old")
    before = contents(tmp_path)
    monkeypatch.setattr(folder, "open", full, raising=False)
    for name in ("old", "new"):
        with pytest.raises(tensmith.ResourceError, match="No space left"):
            write_bundle(compiled(EMBED), tmp_path / name)
    assert contents(tmp_path) == before and not (tmp_path / "new").exists()


def test_something_in_the_way_is_kept(tmp_path):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "constants.bin").mkdir()
    for directory in (tmp_path / "file", tmp_path):
        with pytest.raises(tensmith.ResourceError, match="cannot write"):
            write_bundle(compiled(DOUBLE), directory)
    assert contents(tmp_path) == {tmp_path / "file": b"mine"}
