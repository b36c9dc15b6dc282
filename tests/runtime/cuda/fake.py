"""A stand-in for `cuda.bindings.driver` over the simulator. It refuses what the driver refuses.

Work on any stream but the legacy one stays queued until someone waits for it, so a missing wait
gives a wrong result or a fault.
"""

import ctypes
import enum
import functools
import re
import threading
from collections import defaultdict, namedtuple
from types import SimpleNamespace

import numpy as np

from tensmith_runtime.cuda.sim import Simulator

Launched = namedtuple("Launched", "kernel grid block arguments")

PRIMARY_CONTEXT = 0x1000  # plus the device's ordinal
LEGACY_STREAM = 1


class Result(enum.IntEnum):
    CUDA_SUCCESS = 0
    CUDA_ERROR_INVALID_VALUE = 1
    CUDA_ERROR_OUT_OF_MEMORY = 2
    CUDA_ERROR_NOT_INITIALIZED = 3
    CUDA_ERROR_NO_DEVICE = 100
    CUDA_ERROR_INVALID_CONTEXT = 201
    CUDA_ERROR_INVALID_PTX = 218
    CUDA_ERROR_ILLEGAL_ADDRESS = 700
    CUDA_ERROR_UNKNOWN = 999


class Refusal(Exception):
    pass


def require(holds, code=Result.CUDA_ERROR_INVALID_VALUE):
    if not holds:
        raise Refusal(code)


def entry(needs_context=True):
    """A function of the bindings: it gives its return code, and then any value."""

    def decorate(method):
        @functools.wraps(method)
        def call(self, *arguments):
            with self.lock:
                self.calls.append(method.__name__)
                try:
                    code = self.fail(method.__name__)
                    require(not code, code)
                    require("cuInit" in self.calls[:1], Result.CUDA_ERROR_NOT_INITIALIZED)
                    current = self.stack[-1] if self.stack else None
                    usable = not needs_context or current in self.retained
                    require(usable, Result.CUDA_ERROR_INVALID_CONTEXT)
                    value = method(self, *arguments)
                except Refusal as refusal:
                    return refusal.args[0], None
            return (Result.CUDA_SUCCESS,) if value is None else (Result.CUDA_SUCCESS, value)

        return call

    return decorate


class OwnMemory:
    read = staticmethod(ctypes.string_at)

    @staticmethod
    def write(address, data):
        ctypes.memmove(address, data, len(data))


class FakeCuda:
    CUresult, CUDA_KERNEL_NODE_PARAMS = Result, SimpleNamespace

    class CUdevice_attribute(enum.IntEnum):
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
        CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76

    class CUjit_option(enum.IntEnum):
        CU_JIT_ERROR_LOG_BUFFER = 5
        CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES = 6

    class CUfunction_attribute(enum.IntEnum):
        CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8

    def __init__(self, capabilities=(86,)):
        self.capabilities, self.simulator, self.host = capabilities, Simulator(), OwnMemory
        self.lock, self.threads, self.retained = threading.RLock(), {}, set()
        self.calls, self.launched, self.allocations, self.uploaded = [], [], {}, 0
        self.modules, self.functions, self.events, self.shared_limits = {}, {}, {}, {}
        self.queues, self.capturing, self.graphs, self.runnable = defaultdict(list), set(), {}, {}
        self.fail = lambda function: None  # the code to fail a call with
        self.complaint = b""  # of the driver's compiler

    @property
    def stack(self):
        return self.threads.setdefault(threading.get_ident(), [])

    def queue(self, stream, work):
        self.queues[stream].append(work)
        if stream in (0, LEGACY_STREAM):
            self.finish(stream)

    def finish(self, *streams):
        for stream in streams:
            for work in self.queues.pop(stream, ()):
                work()
        self.simulator.synchronize()

    @entry(needs_context=False)
    def cuInit(self, flags):
        require(self.capabilities, Result.CUDA_ERROR_NO_DEVICE)

    @entry(needs_context=False)
    def cuDeviceGet(self, ordinal):
        require(ordinal < len(self.capabilities))
        return ordinal

    @entry(needs_context=False)
    def cuDeviceGetAttribute(self, attribute, device):
        return dict(zip((75, 76), divmod(self.capabilities[device], 10), strict=True))[attribute]

    @entry(needs_context=False)
    def cuDevicePrimaryCtxRetain(self, device):
        self.retained.add(PRIMARY_CONTEXT + device)
        return PRIMARY_CONTEXT + device

    @entry(needs_context=False)
    def cuDevicePrimaryCtxRelease(self, device):
        self.retained.remove(PRIMARY_CONTEXT + device)

    @entry(needs_context=False)
    def cuCtxGetCurrent(self):
        return self.stack[-1] if self.stack else 0

    @entry(needs_context=False)
    def cuCtxGetDevice(self):
        require(self.stack, Result.CUDA_ERROR_INVALID_CONTEXT)
        return self.stack[-1] % 16

    @entry(needs_context=False)
    def cuCtxSetCurrent(self, context):
        self.stack[-1:] = [context]

    @entry(needs_context=False)
    def cuCtxPushCurrent(self, context):
        self.stack.append(context)

    @entry()
    def cuCtxPopCurrent(self):
        return self.stack.pop()

    @entry()
    def cuCtxSynchronize(self):
        self.finish(*self.queues)

    @entry()
    def cuStreamSynchronize(self, stream):
        self.finish(stream)

    @entry()
    def cuStreamIsCapturing(self, stream):
        return int(stream in self.capturing)

    @entry()
    def cuModuleLoadDataEx(self, image, count, options, values):
        require(image.endswith(b"\0") and count == len(options) == len(values))
        if self.complaint:
            given = dict(zip(options, values, strict=True))
            require(len(self.complaint) < given[6])
            given[5][: len(self.complaint)] = self.complaint
            raise Refusal(Result.CUDA_ERROR_INVALID_PTX)
        ptx = image[:-1].decode()
        self.modules[len(self.calls)] = ptx, self.simulator.load(ptx)
        return len(self.calls)

    @entry()
    def cuModuleUnload(self, module):
        self.simulator.unload(self.modules.pop(module)[1])

    @entry()
    def cuModuleGetFunction(self, module, name):
        ptx, loaded = self.modules[module]
        require(header := re.search(rf"\.entry {name.decode()}\(([^)]*)\)", ptx))
        widths = [int(bits) // 8 for bits in re.findall(r"\.param \.[bsu](\d+)", header[1])]
        self.functions[len(self.calls)] = loaded, name.decode(), widths
        return len(self.calls)

    @entry()
    def cuFuncSetAttribute(self, function, attribute, value):
        require(attribute == 8)
        self.shared_limits[function] = value

    @entry()
    def cuMemAlloc(self, size):
        require(size > 0)
        address = self.simulator.allocate(size)
        self.allocations[address] = size
        return address

    @entry()
    def cuMemFree(self, address):
        require(self.allocations.pop(address, 0))
        self.simulator.free(address)

    @entry()
    def cuMemsetD8(self, address, byte, size):
        self.simulator.upload(address, np.full(size, byte, np.uint8))

    @entry()
    def cuMemcpyHtoDAsync(self, target, source, size, stream):
        self.uploaded += size
        data = np.frombuffer(self.host.read(source, size), np.uint8)
        self.queue(stream, lambda: self.simulator.upload(target, data))

    @entry()
    def cuMemcpyDtoHAsync(self, target, source, size, stream):
        self.queue(stream, lambda: self.host.write(target, self.bytes_at(source, size).tobytes()))

    @entry()
    def cuMemcpyDtoDAsync(self, target, source, size, stream):
        self.queue(stream, lambda: self.simulator.upload(target, self.bytes_at(source, size)))

    def bytes_at(self, address, size):
        self.simulator.download(data := np.empty(size, np.uint8), address)
        return data

    @entry()
    def cuLaunchKernel(self, function, gx, gy, gz, bx, by, bz, shared, stream, parameters, extra):
        require(not extra)
        self.queue(stream, self.kernel(function, (gx, gy, gz), (bx, by, bz), shared, parameters))

    def kernel(self, function, grid, block, shared, parameters):
        """Runs when it is called, with the arguments as they are now."""
        loaded, name, widths = self.functions[function]
        require(min(grid) > 0 and 0 < np.prod(block) <= 1024)
        require(shared <= self.shared_limits.get(function, 48 * 1024))
        cells = np.frombuffer(self.host.read(parameters, 8 * len(widths)), np.uint64).tolist()
        arguments = [
            int.from_bytes(self.host.read(cell, width), "little")
            for cell, width in zip(cells, widths, strict=True)
        ]

        def run():
            self.launched.append(Launched(name, grid, block, arguments))
            self.simulator.launch(loaded, name, grid, block, arguments, shared)

        return run

    def node(self, x):
        grid, block = (x.gridDimX, x.gridDimY, x.gridDimZ), (x.blockDimX, x.blockDimY, x.blockDimZ)
        return self.kernel(x.func, grid, block, x.sharedMemBytes, x.kernelParams)

    @entry()
    def cuGraphCreate(self, flags):
        self.graphs[len(self.calls)] = {}
        return len(self.calls)

    @entry()
    def cuGraphAddKernelNode(self, graph, before, count, parameters):
        """Only a chain, whose order is then that of the nodes."""
        nodes = self.graphs[graph]
        require([*(before or ())] == [*nodes][-1:] and count == len(before or ()))
        nodes[len(self.calls)] = self.node(parameters)
        return len(self.calls)

    @entry()
    def cuGraphInstantiate(self, graph, flags):
        self.runnable[len(self.calls)] = graph, {**self.graphs[graph]}
        return len(self.calls)

    @entry()
    def cuGraphExecKernelNodeSetParams(self, runnable, node, parameters):
        graph, nodes = self.runnable[runnable]
        require(node in self.graphs.get(graph, ()))
        nodes[node] = self.node(parameters)

    @entry()
    def cuGraphLaunch(self, runnable, stream):
        for run in self.runnable[runnable][1].values():
            self.queue(stream, run)

    @entry()
    def cuGraphExecDestroy(self, runnable):
        del self.runnable[runnable]

    @entry()
    def cuGraphDestroy(self, graph):
        del self.graphs[graph]

    @entry()
    def cuEventCreate(self, flags):
        self.events[len(self.calls)] = None
        return len(self.calls)

    @entry()
    def cuEventRecord(self, event, stream):
        """The clock ticks a millisecond for each block that has run."""
        self.events[event] = float(sum(launch.grid[0] for launch in self.launched))

    @entry()
    def cuEventElapsedTime(self, start, end):
        return self.events[end] - self.events[start]

    @entry(needs_context=False)
    def cuGetProcAddress(self, name, version, flags):
        require(name == b"cuEventElapsedTime" and version <= 12000 and not flags)

        @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_float), *[ctypes.c_void_p] * 2)
        def elapsed_time(result, start, end):
            code, milliseconds = self.cuEventElapsedTime(start, end)
            result[0] = milliseconds or 0
            return code

        self.looked_up = elapsed_time
        return ctypes.cast(elapsed_time, ctypes.c_void_p).value

    @entry()
    def cuEventDestroy(self, event):
        del self.events[event]
