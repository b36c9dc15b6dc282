"""Around matmul, ffn and gemv."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from benchmarks.workload import Workload, normal

from .cases import label, resized, written


def _product(
    *shape: int, flip_a: bool = False, flip_b: bool = False, weights: bool = False
) -> Workload:
    """`shape` is the batch, if any, and m, k and n. A flipped operand is stored transposed."""
    *batch, m, k, n = shape
    shapes = {
        "a": (*batch, *((k, m) if flip_a else (m, k))),
        "b": (*batch, *((n, k) if flip_b else (k, n))),
    }
    flipped = [name for name, flip in (("a", flip_a), ("b", flip_b)) if flip]
    left, right = (f"{name}t" if name in flipped else name for name in "ab")
    perm = [*range(len(batch)), len(batch) + 1, len(batch)]

    def form(a: Any, b: Any) -> Any:
        return (a.swapaxes(-1, -2) if flip_a else a) @ (b.swapaxes(-1, -2) if flip_b else b)

    constants = {"b": shapes.pop("b")} if weights else {}
    return written(
        "_".join(["dense" if weights else "matmul", label(*shape), *(f"{x}t" for x in flipped)]),
        "".join(f"%{x}t = graph.transpose %{x} {{perm = {perm}}}\n" for x in flipped)
        + f"%y = graph.matmul %{left}, %{right}",
        len(perm),
        shapes,
        constants,
        numpy=form,
        torch=lambda torch, a, b: form(a, b),
        jax=lambda jax, a, b: form(a, b),
        onnx="".join(f"{x}t = Transpose<perm = {perm}>({x})  " for x in flipped)
        + f"y = MatMul({left}, {right})",
    )


def workloads() -> Iterator[Workload]:
    for size in (64, 127, 256, 509, 1025):
        yield _product(size, size, size)
    for shape in (
        (1, 1024, 1024),
        (3, 1024, 1024),
        (8, 1024, 1024),
        (32, 1024, 1024),
        (1024, 1024, 1),
        (4096, 4096, 1),
        (1024, 1024, 3),
        (1024, 1024, 8),
        (1024, 1024, 33),
        (1024, 8, 1024),
        (32, 16384, 32),
        (65536, 16, 16),
        (12, 128, 64, 128),
        (64, 61, 67, 59),
        (4096, 8, 8, 8),
        (32, 1, 512, 64),
    ):
        yield _product(*shape)
    for shape in (
        (1024, 1024, 1024),
        (1, 1024, 1024),
        (8, 1024, 1024),
        (64, 1024, 1024),
        (12, 128, 64, 128),
    ):
        yield _product(*shape, flip_b=True)
    for shape in ((1024, 1024, 1024), (1024, 1024, 1), (64, 8192, 64)):
        yield _product(*shape, flip_a=True)
    for shape in (
        (1, 4093, 4099),
        (1, 768, 768),
        (2, 4096, 4096),
        (7, 1021, 1031),
        (512, 768, 10),
        (128, 4096, 16),
        (160, 4096, 1024),
    ):
        yield _product(*shape, weights=True)
    for tokens in (1, 5, 31, 509):
        yield resized("ffn", str(tokens), {"x": normal(tokens, 768)})
