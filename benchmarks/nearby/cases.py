"""Two ways to make a workload that lies near one of the suite's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from benchmarks.suite import WORKLOADS
from benchmarks.workload import Draw, Workload, normal
from tensmith_dialect.sizes import Size

TARGET = 0.9


def label(*shape: int) -> str:
    return "x".join(map(str, shape))


def tensor(*shape: Size | str, element: str = "f32") -> str:
    return f"tensor<{'x'.join([*map(str, shape), element])}>"


def resized(name: str, variant: str, inputs: Mapping[str, Draw], **fields: Any) -> Workload:
    """A workload of the suite, whose program has symbolic sizes, on other inputs."""
    return replace(
        WORKLOADS[name], name=f"{name}_{variant}", target=TARGET, inputs=inputs, **fields
    )


def function(arguments: Mapping[str, str], result: str, body: str) -> str:
    """The text of a function whose body computes `%y`."""
    listed = ", ".join(f"%{name}: {type}" for name, type in arguments.items())
    return f"func.func @main({listed}) -> {result} {{\n{body}\nreturn %y\n}}"


def written(
    name: str,
    body: str,
    rank: int,
    inputs: Mapping[str, tuple[int, ...]],
    constants: Mapping[str, tuple[int, ...]] = {},
    **forms: Any,
) -> Workload:
    """A program of its own, over random f32 tensors of these shapes. `rank` is its result's."""
    arguments = {name: tensor(*shape) for name, shape in {**inputs, **constants}.items()}
    return Workload(
        name,
        function(arguments, tensor(*"?" * rank), body),
        TARGET,
        {name: normal(*shape) for name, shape in inputs.items()},
        {name: normal(*shape) for name, shape in constants.items()},
        **forms,
    )
