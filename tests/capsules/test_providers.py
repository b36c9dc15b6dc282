from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensmith
from tensmith.capsules import CapsuleModule
from tests.support.planning import DENSE, capsule, capsules_in, chain, dense_inputs

TORCH = {"modules": ["torch"], "provider": "prefer:torch", "assurance": "trusted"}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_reference_runs_what_the_interpreter_does():
    module = tensmith.parse("""
    func.func @main(%x: tensor<[T]x8xf32>, %i: tensor<3xi64>)
        -> (tensor<3x4xf32>, tensor<[T]x4xf32>) {
      %a, %b = graph.split %x {axis = 1, num_outputs = 2}
      %p = graph.softmax %a
      %y = graph.gather %p, %i
      return %y, %b
    }""")
    program = tensmith.compile(module, provider="only:reference")
    assert {launch["provider"] for launch in program.plan["launches"]} == {"reference"}
    inputs = {"x": dense_inputs()["x"], "i": np.array([4, -1, 0])}
    for got, expected in zip(program.run(inputs), tensmith.interpret(module, inputs), strict=True):
        np.testing.assert_array_equal(got, expected)
    with pytest.raises(tensmith.InputError, match=r"(?s)6:12: .*index 5 is out of range"):
        program(inputs["x"], np.array([5, 0, 0]))


@pytest.mark.parametrize("raised", [ValueError("no"), KeyboardInterrupt()])
def test_a_providers_exception_ends_the_call_and_the_next_one_works(raised):
    def run(inputs, outputs, attributes):
        if inputs[0][0] < 0:
            raise raised
        outputs[0][...] = inputs[0]

    modules = [CapsuleModule("m", [capsule(run=run)])]
    program = tensmith.compile(chain("relu {}", "neg {}"), modules=modules, provider="prefer:mine")
    is_error = isinstance(raised, Exception)
    with pytest.raises(tensmith.Error if is_error else KeyboardInterrupt) as failure:
        program(-np.ones(4, "f"))
    assert not is_error or "mine/cpu/relu/plain failed: ValueError('no')" in str(failure.value)
    assert program(np.ones(4, "f")).tolist() == [-1] * 4


def test_a_provider_cannot_write_its_inputs():
    modules = [CapsuleModule("m", [capsule(run=lambda inputs, outputs, _: inputs[0].fill(9))])]
    x = np.ones(4, "f")
    with pytest.raises(tensmith.Error, match="read-only"):
        tensmith.compile(chain("relu {}"), modules=modules, provider="only:mine")(x)
    assert x.tolist() == [1] * 4


def test_a_program_with_a_provider_is_reentrant():
    modules = [CapsuleModule("m", [capsule()])]
    ops = chain("neg {}", "relu {}", "neg {}", type="tensor<[N]xf32>")
    program = tensmith.compile(ops, modules=modules, provider="prefer:mine")
    inputs = [np.random.default_rng(n).standard_normal(1000 * n, "f") for n in range(40)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(program, inputs), strict=True):
            np.testing.assert_array_equal(y, np.minimum(x, 0))


@pytest.mark.parametrize(
    "policy",
    [
        {"assurance": "trusted"},
        {"modules": ["torch"], "provider": "prefer:torch"},
        {"modules": ["torch"], "assurance": "trusted"},
    ],
)
def test_torch_needs_enabling_admitting_and_choosing(policy):
    assert all(
        k.startswith("generated/")
        for k in capsules_in(tensmith.compile(tensmith.parse(DENSE), **policy))
    )


@pytest.mark.parametrize("rows", [0, 1, 5])
def test_torch_runs_beside_generated_kernels(torch, rows):
    module, inputs = tensmith.parse(DENSE), dense_inputs(rows)
    program = tensmith.compile(module, constants={"w": inputs["w"]}, **TORCH)
    assert [launch["provider"] for launch in program.plan["launches"]] == [
        "torch",
        "torch",
        "generated",
        "torch",
    ]
    np.testing.assert_allclose(program(inputs["x"]), tensmith.interpret(module, inputs), rtol=1e-5)


def test_reproducible_takes_only_torchs_exact_capsules(torch):
    program = tensmith.compile(tensmith.parse(DENSE), profile="reproducible", **TORCH)
    assert [key for key in capsules_in(program) if key.startswith("torch")] == [
        "torch/cpu/mul/aten"
    ]


@pytest.mark.parametrize(
    ("op", "shapes", "aten"),
    [
        ("matmul %a, %b", ("4x4", "4x4", "4x4"), "mm"),
        ("conv %a, %b {pads = [1, 1, 1, 1]}", ("1x2x5x5", "3x2x3x3", "1x3x5x5"), "convolution"),
        ("softmax %a", ("4x4", "1", "4x4"), "_softmax"),
        ("add %a, %b", ("4x4", "4", "4x4"), "add"),
    ],
)
def test_torch_works_in_the_programs_buffers(torch, op, shapes, aten):
    from torch.utils._python_dispatch import TorchDispatchMode

    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), named=None):
            tensors = [x for x in (*arguments, *(named or {}).values()) if torch.is_tensor(x)]
            seen.append((function.__name__.split(".")[0], [x.data_ptr() for x in tensors]))
            return function(*arguments, **(named or {}))

    a, b, y = (f"tensor<{shape}xf32>" for shape in shapes)
    module = tensmith.parse(
        f"func.func @main(%a: {a}, %b: {b}) -> {y} {{ %y = graph.{op}\n return %y }}"
    )
    program = tensmith.compile(module, **TORCH)
    rng = np.random.default_rng(0)
    inputs = {input.name: rng.standard_normal(input.shape, "f") for input in program.inputs}
    out = np.empty(program.outputs[0].shape, "f")
    with Recorder():
        program.run(inputs, out=out)
    used = [array.ctypes.data for name, array in inputs.items() if f"%{name}" in op]
    assert [call for call in seen if call[0] != "lift_fresh"] == [(aten, [*used, out.ctypes.data])]
    np.testing.assert_allclose(out, tensmith.interpret(module, inputs), atol=1e-5)
