"""Launches in a row as a CUDA graph.

It is built node by node. Capturing a stream would fail whenever another thread, or a finalizer,
waits for the whole context meanwhile.
"""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

from tensmith_runtime.gpu.driver import parameter_pointers
from tensmith_runtime.gpu.memory import release_with
from tensmith_runtime.gpu.replay import Start

from .driver import dynamic_part
from .native import Device


class CudaGraph:
    def __init__(self, gpu: Device, module: Any, starts: Sequence[Start]) -> None:
        self._gpu, self._module = gpu, module
        self._nodes: list[Any] = []
        with gpu.current() as call:
            # A node's handle is valid for as long as the graph that it was added to.
            graph = call("cuGraphCreate", 0)
            release_with(self, lambda x: gpu.destroy("cuGraphDestroy", x), graph)
            for start in starts:
                before, (node, _cells) = self._nodes[-1:], self._node(start)
                added = call("cuGraphAddKernelNode", graph, before or None, len(before), node)
                self._nodes.append(added)
            self._runnable = call("cuGraphInstantiate", graph, 0)
            release_with(self, lambda x: gpu.destroy("cuGraphExecDestroy", x), self._runnable)

    def _node(self, start: Start) -> tuple[Any, object]:
        """With the memory that it points to, which the driver copies."""
        node, launch = self._gpu.api.CUDA_KERNEL_NODE_PARAMS(), start.launch
        cells = parameter_pointers([*start.addresses, *start.sizes])
        node.sharedMemBytes = shared = dynamic_part(launch.shared_bytes)
        node.func, node.kernelParams = (
            self._gpu.function(self._module, launch.kernel, shared),
            ctypes.addressof(cells),
        )
        node.gridDimX, node.gridDimY, node.gridDimZ = start.blocks, 1, 1
        node.blockDimX, node.blockDimY, node.blockDimZ = launch.threads, 1, 1
        return node, cells

    def change(self, starts: Mapping[int, Start]) -> None:
        with self._gpu.current() as call:
            for at, start in starts.items():
                node, _cells = self._node(start)
                call("cuGraphExecKernelNodeSetParams", self._runnable, self._nodes[at], node)

    def run(self) -> None:
        with self._gpu.current() as call:
            call("cuGraphLaunch", self._runnable, self._gpu.dlpack_stream)
