"""`tensmith.compile` of an exported program, its file, or a module with examples."""

import numpy as np
import pytest

import tensmith
import tensmith_runtime

torch = pytest.importorskip("torch")

from tests.support.command import tensmith_  # noqa: E402
from tests.support.torch_compile import assert_close  # noqa: E402


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.norm = torch.nn.Linear(16, 48), torch.nn.RMSNorm(16)

    def forward(self, x, scale=2):
        q, k, v = self.project(self.norm(x)).chunk(3, -1)
        y = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        return y * scale + torch.tensor([1.0] * 16)


def assert_runs(program, model, *tensors):
    assert_close(torch.from_numpy(program(*tensors)), model(*tensors).detach())


@pytest.fixture(scope="module")
def block():
    model, length = Block(), torch.export.Dim("length", max=64)
    return model, torch.export.export(
        model, (torch.ones(2, 5, 16),), None, dynamic_shapes=[{1: length}]
    )


def test_an_exported_program_is_a_module_like_any_other(block, tmp_path):
    model, exported = block
    module = tensmith.load(exported)
    assert "graph.rms_norm" in str(module) and 'name = "project.weight"' in str(module)
    program = tensmith.compile(tensmith.parse(str(module)), constants=module.weights)
    program.save(tmp_path / "block.tsm")
    for length in 1, 9:
        assert_runs(
            tensmith_runtime.load(tmp_path / "block.tsm"), model, torch.randn(2, length, 16)
        )
    with pytest.raises(tensmith.InputError, match="exported for other sizes"):
        program(torch.ones(2, 65, 16))


def test_the_command_takes_a_pt2_file(block, tmp_path):
    model, exported = block
    torch.export.save(exported, path := tmp_path / "block.pt2")
    assert_runs(tensmith.compile(path), model, torch.randn(2, 7, 16))
    assert "attend" in tensmith_(f"plan {path}").stdout
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(tensmith.CompileError, match=r"block\.pt2 is not what torch\.export\.save"):
        tensmith.compile(path)


def test_sizes_in_which_examples_differ_are_symbolic():
    model = Block()
    program = tensmith.compile(model, examples=[(torch.ones(1, 4, 16),), (torch.ones(3, 4, 16),)])
    assert program.inputs[0].shape == ("x_0", 4, 16)
    for batch in 1, 6:
        assert_runs(program, model, torch.randn(batch, 4, 16))


class Parity(torch.nn.Module):
    def forward(self, x):
        return x + 1 if x.shape[0] % 2 else x - 1


def test_what_the_tracer_assumed_is_checked():
    program = tensmith.compile(Parity(), examples=[(torch.ones(3),), (torch.ones(5),)])
    assert_runs(program, Parity(), torch.ones(7))
    with pytest.raises(tensmith.InputError, match="exported for other sizes"):
        program(torch.ones(4))


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        self.total += x
        x.mul_(2)
        return self.total * 10


def test_buffers_carry_over_and_arguments_change_in_place():
    program, x = tensmith.compile(model := Counter(), examples=(torch.ones(3),)), torch.ones(3)
    assert [program(x)[0], program(x=x)[0], x[0], model.total[0]] == [10, 30, 4, 0]
    assert np.array_equal(program.state["b_total"], [3, 3, 3])
    assert [x.name for x in (*program.inputs, *program.outputs)] == ["x", "output_0"]
    program((wider := torch.ones(6))[::2])
    assert wider.tolist() == [2, 1] * 3


@pytest.mark.parametrize(
    ("source", "examples", "message"),
    [
        (Parity(), None, "needs examples"),
        (Parity(), torch.ones(3), "a tuple or a dict"),
        (Parity(), (torch.ones(3), 1), "torch.export failed"),
        (Parity(), [(torch.ones(3),), ()], "the same arguments"),
        ("model.onnx", (), "examples go with a torch.nn.Module"),
        ("absent.pt2", None, "cannot read absent.pt2"),
    ],
)
def test_refusals(source, examples, message):
    with pytest.raises(tensmith.CompileError, match=message):
        tensmith.compile(source, examples=examples)
