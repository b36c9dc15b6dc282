"""Around softmax, layer_norm and pointwise, with plain reductions and transposes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.suite import WORKLOADS
from benchmarks.workload import Workload, normal
from tensmith_dialect.types import Array

from .cases import TARGET, function, label, resized, tensor, written

# One chain of n additions errs by about sqrt(n) roundings.
_PEER_TOLERANCE = 1e-4


def _softmax_down(*shape: int, axis: int) -> Workload:
    def form(x: Array) -> Array:
        y: Array = x - x.max(axis, keepdims=True)
        np.exp(y, out=y)
        y *= 1 / y.sum(axis, keepdims=True)
        return y

    return written(
        f"softmax_{label(*shape)}_axis{axis}",
        f"%y = graph.softmax %x {{axis = {axis}}}",
        len(shape),
        {"x": shape},
        numpy=form,
        torch=lambda torch, x: x.softmax(axis),
        jax=lambda jax, x: jax.nn.softmax(x, axis),
        onnx=f"y = Softmax<axis = {axis}>(x)",
    )


def _layer_norm(rows: int, width: int) -> Workload:
    original = WORKLOADS["layer_norm"]
    return resized(
        "layer_norm",
        label(rows, width),
        dict.fromkeys("xr", normal(rows, width)),
        constants=dict.fromkeys(original.constants, normal(width)),
        source=original.path().read_text().replace("768", str(width)),
    )


def _reduce(kind: str, *shape: int, axes: tuple[int, ...]) -> Workload:
    in_torch = {"max": "amax"}.get(kind, kind)
    return written(
        f"{kind}_{label(*shape)}_axes{''.join(map(str, axes))}",
        f'%y = graph.reduce %x {{kind = "{kind}", axes = {list(axes)}, keepdims = true}}',
        len(shape),
        {"x": shape},
        peer_tolerance=_PEER_TOLERANCE,
        numpy=lambda x: getattr(x, kind)(axes, keepdims=True),
        torch=lambda torch, x: getattr(x, in_torch)(axes, keepdim=True),
        jax=lambda jax, x: getattr(x, kind)(axes, keepdims=True),
        onnx=f"axes = Constant<value_ints = {list(axes)}>()  y = Reduce{kind.title()}(x, axes)",
    )


def _symbolic_sum(*shape: int, axes: tuple[int, ...]) -> Workload:
    fixed, symbolic = _reduce("sum", *shape, axes=axes), tensor(*"?" * len(shape))
    source = str(fixed.source).replace(tensor(*shape), symbolic)
    return replace(fixed, name=f"{fixed.name}_symbolic", source=source)


def _argmax(*shape: int, axis: int) -> Workload:
    body = f'%y = graph.reduce %x {{kind = "argmax", axes = [{axis}], keepdims = false}}'
    return Workload(
        f"argmax_{label(*shape)}_axis{axis}",
        function({"x": tensor(*shape)}, tensor("?", element="i64"), body),
        TARGET,
        {"x": normal(*shape)},
        numpy=lambda x: x.argmax(axis),
        torch=lambda torch, x: x.argmax(axis),
        jax=lambda jax, x: x.argmax(axis),
        onnx=f"y = ArgMax<axis = {axis}, keepdims = 0>(x)",
    )


def _transposed_sum(*shape: int, perm: tuple[int, ...]) -> Workload:
    def form(x: Any, z: Any) -> Any:
        return x.transpose(perm) + z

    return written(
        f"transpose_{label(*shape)}",
        f"%t = graph.transpose %x {{perm = {list(perm)}}}\n%y = graph.add %t, %z",
        len(shape),
        {"x": shape, "z": tuple(shape[axis] for axis in perm)},
        numpy=lambda x, z: np.add(x.transpose(perm), z, order="C"),
        torch=lambda torch, x, z: (z + x.permute(perm)).contiguous(),
        jax=lambda jax, x, z: form(x, z),
        onnx=f"t = Transpose<perm = {list(perm)}>(x)  y = Add(t, z)",
    )


def workloads() -> Iterator[Workload]:
    for rows, width in ((4093, 1021), (1, 50257), (1, 1000), (65536, 10), (16384, 49), (8, 262144)):
        yield resized("softmax", label(rows, width), {"x": normal(rows, width)})
    yield _softmax_down(4096, 1024, axis=0)
    yield _softmax_down(8, 21, 16384, axis=1)
    for rows, width in ((1, 768), (127, 768), (4093, 769), (65536, 24), (16, 65536)):
        yield _layer_norm(rows, width)
    for count in (1021, 65537, 8388617):
        yield resized("pointwise", str(count), dict.fromkeys("abc", normal(count)))
    for axes in ((0,), (1,), (0, 1)):
        yield _reduce("sum", 4093, 1021, axes=axes)
    yield _reduce("sum", 1048576, 3, axes=(0,))
    yield _reduce("sum", 1048576, 3, axes=(1,))
    yield _reduce("mean", 32, 64, 784, axes=(0, 2))
    yield _reduce("max", 4096, 1024, axes=(0,))
    yield _reduce("max", 4096, 1024, axes=(1,))
    yield _symbolic_sum(32, 64, 784, axes=(0, 2))
    yield _symbolic_sum(256, 512, 49, axes=(0, 2))
    for shape, axis in (((4096, 1024), 1), ((4096, 1024), 0), ((1, 50257), 1), ((65536, 10), 1)):
        yield _argmax(*shape, axis=axis)
    yield _transposed_sum(2039, 2053, perm=(1, 0))
    yield _transposed_sum(8, 224, 224, 3, perm=(0, 3, 1, 2))
