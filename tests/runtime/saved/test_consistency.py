"""Files whose checksum is right, but whose contents no compiler wrote."""

from dataclasses import replace

import pytest

import tensmith
import tensmith_runtime
from tensmith_dialect import sizes
from tensmith_runtime import instructions as host
from tensmith_runtime import saved
from tensmith_runtime.executable import Buffer
from tensmith_runtime.saved import container
from tests.runtime.saved.programs import compiled


def launch(**changes):
    return lambda x: replace(x, launches=(replace(x.launches[0], **changes), *x.launches[1:]))


def loop(**changes):
    """As the first release wrote it."""
    released = replace(host.Loop(Buffer("input", 2), 0, 1), **changes)
    return lambda x: replace(x, instructions=(), loops=(released,))


def after_all(instruction):
    return lambda x: replace(x, instructions=(*x.instructions, instruction))


def first_input(**changes):
    def change(x):
        inputs = (replace(x.signature.inputs[0], **changes), *x.signature.inputs[1:])
        return replace(x, signature=replace(x.signature, inputs=inputs))

    return change


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (launch(tasks="many"), "Launch.tasks is malformed"),
        (launch(tasks=2**64), "Launch.tasks is malformed"),
        (launch(tasks=sizes.symbol("Q")), "nothing gives the size Q"),
        (launch(kernel="other"), "other has no code"),
        (launch(buffers=(Buffer("input", 4),)), "it has no input 4"),
        (launch(buffers=(Buffer("stack"),)), "Buffer.kind is malformed"),
        (loop(stop=99), "its loops do not nest"),
        (loop(inner=1), "its loops do not nest"),
        (loop(rotations=((Buffer("input"),),)), "rotates what is not in the workspace"),
        (after_all(host.Run(0)), "do not run each launch in turn"),
        (after_all(host.Continue(Buffer("input"))), "leaves a loop where there is none"),
        (after_all(host.Read("K", Buffer("heap"))), "it has no heap 0"),
        (after_all(host.Read("T", Buffer("input"))), "it sets a given size"),
        (after_all(host.Allocate(Buffer("input"), 8)), "allocates what has its memory"),
        (after_all(host.Repeat((), None, sizes.symbol("Q"))), "nothing gives the size Q"),
        (first_input(donate=1), "a donation has no result"),
        (first_input(size="T"), "a size is no tensor<i64>"),
    ],
)
def test_it_is_refused_before_anything_runs(tmp_path, change, cause):
    saved.save(change(compiled().executable), tmp_path / "model.tsm")
    with pytest.raises(tensmith.CompileError, match=f"model.tsm is damaged: .*{cause}"):
        tensmith_runtime.load(tmp_path / "model.tsm")


@pytest.mark.parametrize(
    "manifest",
    [
        b"[" * 100_000,
        b'{"@":"size","terms":[[0.5,"N"]]}',
        b"\xff",
        b'{"@":"call","of":["min",1,2]}',
    ],
)
def test_a_malformed_manifest(tmp_path, manifest):
    container.write_whole(tmp_path / "model.tsm", container.pieces_holding(manifest, []))
    with pytest.raises(tensmith.CompileError, match=r"is damaged: (?!it holds no)"):
        tensmith_runtime.load(tmp_path / "model.tsm")


def test_a_device_that_never_ends():
    with pytest.raises(tensmith.CompileError, match="is not a saved Tensmith program"):
        tensmith_runtime.load("/dev/zero")
