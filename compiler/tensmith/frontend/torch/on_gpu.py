"""PyTorch's CUDA tensors as device arrays and back, in the same memory and on the same stream."""

from __future__ import annotations

from typing import Any

import torch

from tensmith_dialect.dlpack import View
from tensmith_dialect.errors import CompileError
from tensmith_dialect.views import inverse
from tensmith_runtime.cuda.libraries import PyTorch
from tensmith_runtime.cuda.native import current_device
from tensmith_runtime.gpu.array import DeviceArray

from .tensors import HostMemory, Order, element_of, is_on_gpu

DEVICE = "cuda"


def gpu_of(graph: torch.fx.GraphModule) -> int | None:
    """The one that the tensors of a graph from Dynamo or AOTAutograd lie on."""
    examples = (x.meta.get("val", x.meta.get("example_value")) for x in graph.graph.nodes)
    found = {x.get_device() for x in examples if isinstance(x, torch.Tensor) and is_on_gpu(x)}
    if len(found) > 1:
        raise CompileError(f"the graph has tensors on the GPUs {sorted(found)}, and can use one")
    return found.pop() if found else None


class GpuMemory(HostMemory):
    """For one call. A graph may have tensors on the host as well."""

    def __init__(self, ordinal: int) -> None:
        self._gpu, self._stream = current_device(), PyTorch(torch).stream(ordinal)

    def array(self, tensor: torch.Tensor, order: Order, is_written: bool) -> Any:
        if not is_on_gpu(tensor):
            return super().array(tensor, order, is_written)
        dense = (tensor.permute(order) if order else tensor).contiguous()
        dense = dense.resolve_conj().resolve_neg()
        address = dense.data_ptr() if is_written else dense.const_data_ptr()
        view = View(dense.untyped_storage(), address, element_of(dense.dtype), tuple(dense.shape))
        return DeviceArray(self._gpu, view, self._stream)

    def tensor(self, array: Any, order: Order, like: torch.Tensor) -> torch.Tensor:
        if not isinstance(array, DeviceArray):
            return super().tensor(array, order, like).to(like.device)
        if isinstance(storage := array.view.owner, torch.UntypedStorage):
            start = (array.view.address - storage.data_ptr()) // like.element_size()
            dense = torch.empty(0, dtype=like.dtype, device=storage.device)
            dense.set_(storage, start, array.shape)
        else:
            dense = torch.from_dlpack(array)
        # Autograd forbids writing to a result that is a view.
        return (dense.permute(inverse(order)).detach() if order else dense).to(like.device)

    def write(self, tensor: torch.Tensor, order: Order, given: Any, result: Any) -> None:
        is_done = result is given and (
            not isinstance(given, DeviceArray) or given.view.address == tensor.const_data_ptr()
        )
        if not is_done:
            tensor.detach().copy_(self.tensor(result, order, tensor))
