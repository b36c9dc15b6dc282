"""Runs ops through PyTorch's LibTorch, on the program's own buffers.

Only operations that mean the same in PyTorch are here. Its `max` and `min` do not order the zeros
and its integer division traps on zero, so those have no capsule.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensmith.capsules.capsule import LIBTORCH, Capsule, Contract, Evidence, Numerics
from tensmith.capsules.registry import CapsuleModule
from tensmith_dialect.ops.layers.windows import Window
from tensmith_dialect.types import Array
from tensmith_runtime.devices import HOST

from . import aten_nodes
from .generated import SIZES_GUARDED

_CONTRACTS = (
    SIZES_GUARDED,
    Contract(
        "layout",
        "LibTorch reads and writes the program's buffers, and Tensmith copies nothing.",
        Evidence(
            "test", "tests/capsules/test_providers.py::test_torch_works_in_the_programs_buffers"
        ),
    ),
    Contract(
        "value",
        "Results lie within the bound, and repeat on one machine with one thread count.",
        Evidence("boundary", "the installed LibTorch; `tensmith certify` measures it"),
    ),
)
_EXACT = Numerics(portable=True)
_FUNCTION = Numerics(ulps=4)
# These lose their relative accuracy where they underflow or cancel, and give NaN at an infinity.
_GATE = Numerics(ulps=8, relative_to_operand=True, special_values=False)
_SUM = Numerics("unspecified", ulps=4, special_values=False)

# (torch's aten operators, operands, the result, attributes)
_Call = Callable[[Any, Sequence[Any], Any, Mapping[str, Any]], object]


def _capsule(operation: str, numerics: Numerics, call: _Call) -> Capsule:
    def run(
        inputs: Sequence[Array], outputs: Sequence[Array], attributes: Mapping[str, Any]
    ) -> None:
        torch: Any = importlib.import_module("torch")
        if outputs[0].size:
            # PyTorch has no read-only tensors. It is trusted not to write its operands.
            tensors = [torch.from_numpy(_writable_view(x)) for x in inputs]
            call(torch.ops.aten, tensors, torch.from_numpy(outputs[0]), attributes)

    return Capsule(
        "aten", operation, LIBTORCH, HOST, ("f32", "f64"), "external", numerics, _CONTRACTS, run=run
    )


def _writable_view(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = True
    return view


def _plain(name: str, *more: object, **named: object) -> _Call:
    return lambda aten, xs, out, _: getattr(aten, name).out(*xs, *more, **named, out=out)


def _along_axis(name: str) -> _Call:
    return lambda aten, xs, out, at: getattr(aten, name).out(xs[0], at["axis"], False, out=out)


def _convolution(aten: Any, operands: Sequence[Any], out: Any, at: Mapping[str, Any]) -> None:
    x, weight, *bias = operands
    window = Window.of(at, x.shape, weight.shape)
    before, after = window.before, window.after
    if before != after:  # LibTorch pads both ends alike
        pads = [n for pair in zip(after, before, strict=True) for n in pair]
        x = aten.constant_pad_nd(x, pads[::-1])
        before = [0] * len(before)
    settings = (window.strides, before, window.dilations, False, [0] * len(before), at["group"])
    aten.convolution.out(x, weight, bias[0] if bias else None, *settings, out=out)


def _unavailable() -> str | None:
    found = importlib.util.find_spec("torch") is not None
    return None if found else "PyTorch is not installed: pip install torch"


_SAME_NAME = ("exp", "log", "tanh", "erf", "sin", "cos", "rsqrt")

MODULE = CapsuleModule(
    LIBTORCH,
    [
        aten_nodes.CAPSULE,
        _capsule("matmul", _SUM, _plain("matmul")),
        _capsule("matvec", _SUM, _plain("matmul")),
        _capsule("conv", _SUM, _convolution),
        _capsule("softmax", _SUM, _along_axis("_softmax")),
        _capsule("log_softmax", _SUM, _along_axis("_log_softmax")),
        *(_capsule(name, _EXACT, _plain(name)) for name in ("add", "sub", "mul", "neg", "abs")),
        _capsule("div.true", _EXACT, _plain("div")),
        _capsule("sqrt", Numerics(ulps=1), _plain("sqrt")),
        # aten.relu keeps -0.
        _capsule("relu", _EXACT, _plain("threshold", 0, 0)),
        *(_capsule(name, _FUNCTION, _plain(name)) for name in _SAME_NAME),
        _capsule("sigmoid", _GATE, _plain("sigmoid")),
        _capsule("silu", _GATE, _plain("silu")),
        _capsule("gelu.erf", _GATE, _plain("gelu", approximate="none")),
        _capsule("gelu.tanh", _GATE, _plain("gelu", approximate="tanh")),
    ],
    _unavailable,
)
