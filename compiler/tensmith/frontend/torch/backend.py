"""`torch.compile(model, backend="tensmith")`, which PyTorch finds through an entry point.

AOTAutograd gives functional graphs of ATen ops: one for inference, or a forward and a backward one
where anything needs a gradient.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext

from tensmith.backends.registry import target_for
from tensmith.options import Options
from tensmith_dialect.support.arguments import check_choice, check_type
from tensmith_runtime.cpu import thread_count
from tensmith_runtime.devices import HOST

from .compiled import CompiledGraph
from .decompositions import while_tracing
from .packs import Settings

_POLICY = ("profile", "settings", "provider", "assurance", "fallback", "modules")
_OPTIONS = (*_POLICY, "device", "target", "threads", "on_compile")


def _settings(options: Mapping[str, Any]) -> Settings:
    for name in options:
        check_choice("option", name, _OPTIONS)
    device, threads = options.get("device", HOST), options.get("threads")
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
    settings = _settings(options or {})

    def forward(module: torch.fx.GraphModule, _: object) -> CompiledGraph:
        """A weight that takes a gradient is about to change, so it is not worth packing."""
        facts = TracingContext.get().fw_metadata
        trained = {at for at, input in enumerate(facts.input_info) if input.requires_grad}
        return CompiledGraph(module, {*facts.static_input_indices} - trained, settings)

    def inference(module: torch.fx.GraphModule, _: object) -> CompiledGraph:
        static = TracingContext.get().fw_metadata.static_input_indices
        return CompiledGraph(module, {*static}, settings)

    return aot_autograd(
        inference_compiler=inference,
        fw_compiler=forward,
        bw_compiler=lambda module, _: CompiledGraph(module, (), settings),
        partition_fn=min_cut_rematerialization_partition,
        decompositions=while_tracing(),
        keep_inference_input_mutations=True,
    )(graph, examples)
