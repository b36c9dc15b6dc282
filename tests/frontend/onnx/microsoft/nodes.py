"""Models of one node, and their comparison with ONNX Runtime."""

from dataclasses import dataclass, field

import numpy as np

import tensmith
from tests.frontend.onnx.texts import onnx, onnx_runtime

# An input's axis of one of these lengths is symbolic: the batch, the new, past and all tokens.
B, S, P, T = 2, 5, 7, 12
_NAMES = {B: "B", S: "S", P: "P", T: "T"}
_rng = np.random.default_rng(0)


def floats(*shape, scale=1.0, dtype=np.float32):
    return (scale * _rng.standard_normal(shape)).astype(dtype)


def steps(*shape, about=0.05, dtype=np.float32):
    return (about * _rng.uniform(0.5, 1.5, shape)).astype(dtype)


def integers(*shape, dtype=np.uint8, below=None):
    low, high = (0, below - 1) if below else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return _rng.integers(low, high, shape, dtype, endpoint=True)


@dataclass
class Weight:
    """An initializer. `code` is its type in ONNX, where the array's own is another."""

    array: np.ndarray
    code: int | None = None

    def tensor(self, name):
        if self.code is None:
            return onnx.numpy_helper.from_array(np.asarray(self.array), name)
        return onnx.helper.make_tensor(name, self.code, self.array.shape, self.array.ravel())


def weights(*shape, scale=0.3, dtype=np.float32):
    return Weight(floats(*shape, scale=scale, dtype=dtype))


def _output(name):
    """ONNX Runtime infers the types of all but an attention's scores."""
    typed = onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
    return typed if name == "scores" else onnx.ValueInfoProto(name=name)


@dataclass
class Case:
    op: str
    inputs: tuple
    attributes: dict = field(default_factory=dict)
    outputs: str = "y"  # `_` leaves one out
    tolerance: float = 2e-5  # of the greatest element; integers may differ by as many steps
    opset: int = 17

    @property
    def feed(self):
        given = ((f"x{at}", x) for at, x in enumerate(self.inputs))
        return {name: np.asarray(x) for name, x in given if not isinstance(x, Weight | None)}

    def model(self):
        make, op = onnx.helper, self.op.removeprefix("ai.onnx.")
        names = ["" if x is None else f"x{at}" for at, x in enumerate(self.inputs)]
        outputs = [name.strip("_") for name in self.outputs.split()]
        domain = "com.microsoft" if op == self.op else ""
        inputs = [
            make.make_tensor_value_info(
                name, make.np_dtype_to_tensor_dtype(x.dtype), [_NAMES.get(n, n) for n in x.shape]
            )
            for name, x in self.feed.items()
        ]
        graph = make.make_graph(
            [make.make_node(op, names, outputs, domain=domain, **self.attributes)],
            "one",
            inputs,
            [_output(name) for name in outputs if name],
            [x.tensor(n) for n, x in zip(names, self.inputs, strict=True) if isinstance(x, Weight)],
        )
        opsets = [make.make_opsetid("", self.opset), make.make_opsetid("com.microsoft", 1)]
        return make.make_model(graph, opset_imports=opsets, ir_version=10)

    def check(self, device=None, expected=None, **options):
        """Without a device, the interpreter runs it."""
        model, feed = self.model(), self.feed
        expected = onnx_runtime(model)(**feed) if expected is None else expected
        if device is None:
            results = tensmith.interpret(model, feed)
        else:
            results = tensmith.compile(model, device=device, **options)(**feed)
        assert_near(results, expected, self.tolerance)


def assert_near(results, expected, tolerance=2e-5):
    results = results if isinstance(results, tuple) else (results,)
    for ours, theirs in zip(results, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        errors = np.abs(ours.astype(float) - theirs.astype(float))
        if theirs.dtype.kind == "f":
            assert errors.max(initial=0) <= tolerance * np.abs(theirs).max(initial=0)
        else:  # a value at a tie may round the other way
            assert errors.max(initial=0) <= tolerance and errors.sum() <= 1 + errors.size / 20


def case(op, *inputs, outputs="y", tolerance=2e-5, opset_=17, **attributes):
    return Case(op, inputs, attributes, outputs, tolerance, opset_)
