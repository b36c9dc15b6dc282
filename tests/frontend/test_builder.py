import numpy as np
import pytest

import tensmith


def test_a_built_function_prints_parses_and_runs():
    b = tensmith.FunctionBuilder()
    x = b.argument("my x", tensmith.tensor_type(("N+1", 2), np.float32))
    y = b.graph("matmul", x, b.constant(np.eye(2, dtype="f") * 2))
    (z,) = b.repeat(3, [y], lambda _, z: [b.graph("add", z, 1.0)])
    text = str(b.finish(z))
    program = tensmith.compile(tensmith.parse(text))
    assert program.run({"my x": np.ones((1, 2), "f")}).tolist() == [[5, 5]]


def test_mistakes_are_named():
    b, type = tensmith.FunctionBuilder(), tensmith.tensor_type([2], "i8")
    assert str(type) == "tensor<2xi8>"
    b.argument("x", type)
    stranger = tensmith.FunctionBuilder().argument("y", type)
    for mistake, message in [
        (lambda: b.argument("x", type), "already an argument"),
        (lambda: b.argument("y", "f32"), "tensor_type"),
        (lambda: tensmith.tensor_type([2], "f33"), "no element type"),
        (lambda: tensmith.tensor_type([2.5], "f32"), "a size is"),
        (lambda: tensmith.tensor_type([-1], "f32"), "negative"),
        (lambda: b.finish(stranger), "not defined before its use"),
    ]:
        with pytest.raises(tensmith.CompileError, match=message):
            mistake()


def test_what_is_no_name_or_no_value_is_refused():
    b, type = tensmith.FunctionBuilder(), tensmith.tensor_type((2,), "f32")
    with pytest.raises(tensmith.CompileError, match="name is a str"):
        b.argument(3, type)
    with pytest.raises(tensmith.CompileError, match="finish takes values"):
        b.finish([b.argument("x", type)])
