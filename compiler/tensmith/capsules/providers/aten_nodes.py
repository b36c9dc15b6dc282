"""Runs the ATen ops that have no importer through PyTorch's dispatcher."""

from __future__ import annotations

import contextlib
import importlib
import json
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensmith.capsules.capsule import ANY_SHAPES, LIBTORCH, Capsule, Contract, Evidence, Numerics
from tensmith_dialect.errors import InputError
from tensmith_dialect.types import ELEMENTS, Array
from tensmith_runtime.devices import HOST

from .checked_results import TYPES_CHECKED, check_result


def _tensor(torch: Any, array: Array) -> Any:
    """In the same memory. PyTorch has no read-only tensors, and is trusted to write no operand."""
    dtype = getattr(torch, array.dtype.name)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype)
    data = array.reshape(-1).view(np.uint8)
    data.flags.writeable = True
    return torch.from_numpy(data).view(dtype).view(array.shape)


def _results(torch: Any, inputs: Sequence[Array], attributes: Mapping[str, Any]) -> list[Any]:
    def read(spelled: Mapping[str, Any]) -> Any:
        ((kind, what),) = spelled.items()
        if kind in ("name", "complex"):
            return getattr(torch, what) if kind == "name" else complex(*what)
        return _tensor(torch, inputs[what]) if kind == "tensor" else inputs[what].item()

    positional, named, *seeds = json.loads(attributes["arguments"], object_hook=read)
    op = operator.attrgetter(attributes["op"])(torch.ops)
    if not isinstance(op, torch._ops.OpOverload) or op._schema.is_mutable:
        raise ValueError("it is no op that leaves its arguments as they are")
    with torch.random.fork_rng([]) if seeds else contextlib.nullcontext():
        for seed in seeds:
            torch.default_generator.manual_seed(seed)
        with torch.no_grad(), torch.autocast(HOST, enabled=False):
            results = torch.utils._pytree.tree_leaves(op(*positional, **dict(named)))
    return [results[at] for at in attributes["results"]]


def _run(inputs: Sequence[Array], outputs: Sequence[Array], attributes: Mapping[str, Any]) -> None:
    torch: Any = importlib.import_module("torch")
    try:
        results = _results(torch, inputs, attributes)
    except Exception as error:  # an op raises what it likes
        raise InputError(f"{attributes['op']}: {error}") from None
    for array, result in zip(outputs, results, strict=True):
        output = _tensor(torch, array)
        check_result(attributes["op"], result, output)
        output.copy_(result)


_CONTRACTS = (
    TYPES_CHECKED,
    Contract(
        "layout",
        "PyTorch reads the program's buffers, and its results are copied into row-major ones.",
        Evidence(
            "test",
            "tests/frontend/torch/test_backend.py"
            "::test_pytorch_runs_the_missing_ops_where_the_policy_admits_it",
        ),
    ),
    Contract(
        "value",
        "The results are PyTorch's. Nothing here bounds their error.",
        Evidence("boundary", "the installed LibTorch"),
    ),
)
CAPSULE = Capsule(
    "dispatcher",
    "aten",
    LIBTORCH,
    HOST,
    tuple(ELEMENTS),
    "external",
    Numerics("unspecified", special_values=False),
    _CONTRACTS,
    ANY_SHAPES,
    _run,
)
