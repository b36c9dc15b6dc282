"""A stand-in for PyObjC's `Metal` and `objc` over the shim. It refuses what Metal's validation
layer refuses, and a command buffer runs only when it is waited for."""

import contextlib
import functools
from types import SimpleNamespace

import numpy as np

import tensmith
from tensmith_runtime.gpu.shim.library import Library, Region
from tensmith_runtime.metal.simulated import DIALECT

_library = functools.cache(lambda source: Library(source, DIALECT))


def _error(text):
    return text and SimpleNamespace(localizedDescription=lambda: text)


class Options:
    alloc = classmethod(lambda cls: cls())
    fast_math, language = True, 0

    def init(self):
        return self

    def setFastMathEnabled_(self, is_enabled):
        self.fast_math = is_enabled

    def setLanguageVersion_(self, version):
        self.language = version


class Buffer:
    def __init__(self, length):
        self.data = np.full(length, 0xFF, np.uint8)

    def length(self):
        return len(self.data)

    def contents(self):
        return SimpleNamespace(as_buffer=lambda length: memoryview(self.data)[:length])

    def gpuAddress(self):
        return self.data.ctypes.data


class Commands:
    """A command buffer, and its one encoder."""

    def __init__(self, metal):
        self.metal, self.state = metal, "new"
        self.slots, self.used, self.dispatches = {}, [], []

    def _goes(self, old, new):
        assert self.state == old and self.metal.pools
        self.state = new

    def computeCommandEncoder(self):
        self._goes("new", "encoding")
        return self

    def setComputePipelineState_(self, pipeline):
        self.pipeline = pipeline

    def setBuffer_offset_atIndex_(self, buffer, offset, slot):
        assert offset < buffer.length() and offset % 16 == 0 and 0 <= slot < 31
        self.slots[slot] = buffer, offset

    def setBytes_length_atIndex_(self, data, length, slot):
        assert 0 < length == len(data) <= 4096
        (buffer := Buffer(length)).data[:] = np.frombuffer(data, np.uint8)
        self.setBuffer_offset_atIndex_(buffer, 0, slot)

    def useResource_usage_(self, buffer, usage):
        assert usage == 3
        self.used.append(buffer)

    def dispatchThreadgroups_threadsPerThreadgroup_(self, grid, block):
        self._goes("encoding", "encoding")
        assert grid[1:] == block[1:] == (1, 1) and grid[0] > 0
        bound = [self.slots[slot] for slot in range(len(self.slots))]
        resident = [*(buffer for buffer, _ in bound), *self.used]
        cells = [buffer.gpuAddress() + offset for buffer, offset in bound]
        self.dispatches.append((self.pipeline, grid[0], block[0], cells, resident))

    def endEncoding(self):
        self._goes("encoding", "encoded")

    def commit(self):
        self._goes("encoded", "committed")
        self.metal.committed.append(self)

    def waitUntilCompleted(self):
        assert self.state in ("committed", "completed")
        while self.state == "committed":
            self.metal.committed.pop(0).run()

    def run(self):
        for pipeline, blocks, threads, cells, resident in self.dispatches:
            regions = [Region("a buffer", x.gpuAddress(), x.length()) for x in resident]
            pipeline.library.launch(pipeline.name, blocks, threads, cells, regions)
        self.state, self.metal.batches = "completed", self.metal.batches + 1

    def error(self):
        return _error(self.metal.execution_error)


class Metal:
    """Both modules, the device and its queue."""

    MTLCompileOptions, MTLSize = Options, staticmethod(lambda *extents: extents)

    def __init__(self):
        self.family, self.most_threads, self.has_memory = 1007, 1024, True
        self.refusal = lambda source: None  # the text with which a pipeline fails
        self.execution_error, self.committed, self.batches, self.pools = None, [], 0, 0

    @contextlib.contextmanager
    def autorelease_pool(self):
        self.pools += 1
        try:
            yield
        finally:
            self.pools -= 1

    def MTLCopyAllDevices(self):
        return [self] if self.family else []

    def name(self):
        return "an Intel Iris"

    def supportsFamily_(self, family):
        return family <= self.family

    def maxBufferLength(self):
        return 2**20

    def newBufferWithLength_options_(self, length, options):
        assert 0 < length <= self.maxBufferLength() and options == 0
        return Buffer(length) if self.has_memory else None

    def newCommandQueue(self):
        return SimpleNamespace(commandBuffer=lambda: Commands(self))

    def newLibraryWithSource_options_error_(self, source, options, error):
        assert not options.fast_math and options.language >= 0x30001 and error is None
        try:
            library = _library(source)
        except tensmith.CompileError as refusal:
            return None, _error(refusal.message)

        def function(name):
            found = SimpleNamespace(library=library, name=name, source=source)
            return found if name in library.kernels else None

        return SimpleNamespace(newFunctionWithName_=function), _error("warning: unused variable")

    def newComputePipelineStateWithFunction_error_(self, function, error):
        if text := self.refusal(function.source):
            return None, _error(text)
        function.maxTotalThreadsPerThreadgroup = lambda: self.most_threads
        return function, None
