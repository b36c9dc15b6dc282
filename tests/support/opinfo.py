"""Runs PyTorch's own samples of an op through `torch.compile`, and holds them to eager mode."""

import warnings
from dataclasses import dataclass
from functools import cache

import torch
from torch.utils import _pytree as pytree

from tensmith.frontend.source import Unsupported

# Both sides round in their own order. (relative, and absolute as a share of the largest element)
_LIMITS = {
    torch.float32: (1e-4, 1e-5),
    torch.complex64: (1e-4, 1e-5),
    torch.float64: (1e-9, 1e-10),
    torch.complex128: (1e-9, 1e-10),
    torch.float16: (4e-3, 4e-3),
    torch.bfloat16: (3e-2, 3e-2),
}


@dataclass(frozen=True)
class Outcome:
    """`status` is "agrees", "lacks", "wrong", or "untraced" where PyTorch itself gives no graph."""

    status: str
    detail: str = ""


@cache
def op_infos():
    from torch.testing._internal import common_methods_invocations as samples

    # Dynamo cannot trace the seeding around a random op, whose values are not compared anyway.
    samples.wrapper_set_seed = lambda op, *positional, **named: op(*positional, **named)
    return {info.full_name: info for info in samples.op_db}


def samples_of(info, dtype, most, gradients=False):
    """Spread evenly over all that PyTorch has."""
    if dtype not in (info.supported_backward_dtypes if gradients else info.supported_dtypes)("cpu"):
        return []
    if gradients and not info.supports_autograd:
        return []
    with warnings.catch_warnings(action="ignore"):
        samples = [*info.sample_inputs("cpu", dtype, requires_grad=gradients)]
    count = min(most, len(samples))
    return [samples[(2 * at + 1) * len(samples) // (2 * count)] for at in range(count)]


def _assert_agrees(ours, theirs, has_values):
    if not isinstance(theirs, torch.Tensor):
        return torch.testing.assert_close(ours, theirs, equal_nan=True)
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), "its type differs"
    if has_values:
        relative, share = _LIMITS.get(theirs.dtype, (0, 0))
        peak = theirs.abs().nan_to_num(0, 0, 0).max().item() if share and theirs.numel() else 0
        limits = {"rtol": relative, "atol": share * max(peak, 1)}
        torch.testing.assert_close(ours, theirs, equal_nan=True, **limits)


def _results(function, sample, gradients):
    """With the gradients of a sum of the results, each under fixed weights."""
    arguments = (sample.input, *sample.args), sample.kwargs
    results = pytree.tree_leaves(function(*arguments[0], **arguments[1]))
    if not gradients:
        return results
    inputs, outputs = (
        [x for x in many if isinstance(x, torch.Tensor) and x.requires_grad]
        for many in (pytree.tree_leaves(arguments), results)
    )
    weights = [torch.arange(x.numel()).reshape(x.shape).cos().to(x.dtype) for x in outputs]
    found = torch.autograd.grad(outputs, inputs, weights, materialize_grads=True)
    return [x.detach() if isinstance(x, torch.Tensor) else x for x in (*results, *found)]


def outcome_of(info, sample, gradients=False, dynamic=False):
    traced = []  # the results as PyTorch's tracer has them, whose strides it relies on

    def call(*positional, **named):
        return info.op(*positional, **named)

    def backend(graph, examples):
        traced.extend(x.meta["example_value"] for x in graph.graph.output_node().args[0])
        return torch._dynamo.lookup_backend("tensmith")(graph, examples)

    def check(backend):
        torch.compiler.reset()
        function = torch.compile(call, backend=backend, fullgraph=True, dynamic=dynamic)
        results = _results(function, sample, gradients)
        for ours, theirs in zip(results, wanted, strict=True):
            _assert_agrees(ours, theirs, has_values)
        return results

    with warnings.catch_warnings(action="ignore"):
        try:
            state = torch.get_rng_state()
            wanted = _results(info.op, sample, gradients)
        except Exception as error:
            return Outcome("untraced", _summary(error))
        is_random = not torch.equal(state, torch.get_rng_state())
        has_values = not (is_random or "empty" in info.name or info.name.startswith("resize"))
        try:
            for ours, eager, expected in zip(check(backend), wanted, traced, strict=False):
                if isinstance(ours, torch.Tensor) and not dynamic:
                    assert _strides(ours) in map(_strides, (eager, expected)), "its strides differ"
            return Outcome("agrees")
        except Exception as error:
            fault = getattr(error, "inner_exception", error)
        if isinstance(fault, Unsupported):
            return Outcome("lacks", fault.message)
        try:
            check("aot_eager_decomp_partition")
        except Exception as error:
            return Outcome("untraced", _summary(error))
        return Outcome("wrong", _summary(fault))


def _strides(x):
    return [stride for n, stride in zip(x.shape, x.stride(), strict=True) if n > 1 and x.numel()]


def _summary(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
