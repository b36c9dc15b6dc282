"""`torch.compile(model, backend="tensmith")`, which PyTorch finds through an entry point.

AOTAutograd gives functional graphs of ATen ops: one for inference, or a forward and a backward one
where anything needs a gradient.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext

from tensmith.backends.registry import target_for
from tensmith.options import Options
from tensmith_dialect.errors import CompileError
from tensmith_dialect.support.arguments import check_choice, check_type
from tensmith_runtime.devices import HOST
from tensmith_runtime.threads import thread_count

from .compiled import CompiledGraph, TrainingGraph
from .decompositions import while_tracing
from .on_gpu import DEVICE, gpu_of
from .packs import Settings
from .portable_attention import portable_attention
from .saved import partition

_POLICY = ("profile", "settings", "provider", "assurance", "fallback", "modules")
_OPTIONS = (*_POLICY, "device", "target", "threads", "on_compile")


def _settings(options: Mapping[str, Any], is_on_gpu: bool) -> Settings:
    for name in options:
        check_choice("option", name, _OPTIONS)
    device, threads = options.get("device", DEVICE if is_on_gpu else HOST), options.get("threads")
    if is_on_gpu and device != DEVICE:
        raise CompileError(f"the graph's tensors are on a GPU, and '{device}' cannot read them")
    if device == HOST:
        threads = thread_count(threads)
        threads = threads if "threads" in options else min(threads, torch.get_num_threads())
    report = options.get("on_compile")
    check_type("on_compile", report, Callable | None, "a function")
    policy = {name: options[name] for name in _POLICY if name in options}
    machine = target_for(device, options.get("target"))
    return Settings(Options(machine=machine, **policy), device, threads, report)


def tensmith(
    graph: torch.fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Any:
    """`mode` names one of Inductor's sets of options, and changes nothing here."""
    with contextlib.ExitStack() as tracing:
        if (gpu := gpu_of(graph)) is not None:
            tracing.enter_context(torch.cuda.device(gpu))
            tracing.enter_context(portable_attention(graph))
        return _compiler(_settings(options or {}, gpu is not None))(graph, examples)


def _compiler(settings: Settings) -> Any:
    def forward(module: torch.fx.GraphModule, _: object) -> CompiledGraph:
        """A weight that takes a gradient is about to change, so it is not worth packing."""
        facts = TracingContext.get().fw_metadata
        trained = {at for at, input in enumerate(facts.input_info) if input.requires_grad}
        return TrainingGraph(module, {*facts.static_input_indices} - trained, settings)

    def inference(module: torch.fx.GraphModule, _: object) -> CompiledGraph:
        static = TracingContext.get().fw_metadata.static_input_indices
        return CompiledGraph(module, {*static}, settings)

    return aot_autograd(
        inference_compiler=inference,
        fw_compiler=forward,
        bw_compiler=lambda module, _: TrainingGraph(module, (), settings),
        partition_fn=partition,
        decompositions=while_tracing(),
        keep_inference_input_mutations=True,
    )
