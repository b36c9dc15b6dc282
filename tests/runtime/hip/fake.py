"""A stand-in for ROCm's two libraries over the shim. Its functions have the C prototypes of the
real ones, so an argument that is passed at the wrong width arrives wrong."""

import ctypes
import itertools
import re
import threading
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_float, c_int, c_size_t, c_uint, c_void_p

import tensmith
from tensmith_runtime.gpu.shim.driver import HostMemory
from tensmith_runtime.gpu.shim.library import Library
from tensmith_runtime.hip.simulated import dialect_for

STATUSES = {
    1: b"hipErrorInvalidValue",
    2: b"hipErrorOutOfMemory",
    6: b"HIPRTC_ERROR_COMPILATION",
    100: b"hipErrorNoDevice",
    700: b"hipErrorIllegalAddress",
}
_HANDLE, _INT, _SIZE = POINTER(c_void_p), POINTER(c_int), POINTER(c_size_t)
_PROTOTYPES = {
    "hipGetDeviceCount": [_INT],
    "hipGetDevice": [_INT],
    "hipSetDevice": [c_int],
    "hipGetDevicePropertiesR0600": [c_void_p, c_int],
    "hipMalloc": [_HANDLE, c_size_t],
    "hipFree": [c_void_p],
    "hipMemcpy": [c_void_p, c_void_p, c_size_t, c_int],
    "hipStreamSynchronize": [c_void_p],
    "hipModuleLoadData": [_HANDLE, c_char_p],
    "hipModuleUnload": [c_void_p],
    "hipModuleGetFunction": [_HANDLE, c_void_p, c_char_p],
    "hipModuleLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, _HANDLE, _HANDLE],
    "hipEventCreate": [_HANDLE],
    "hipEventDestroy": [c_void_p],
    "hipEventRecord": [c_void_p, c_void_p],
    "hipEventElapsedTime": [POINTER(c_float), c_void_p, c_void_p],
    "hiprtcCreateProgram": [_HANDLE, c_char_p, c_char_p, c_int, c_void_p, c_void_p],
    "hiprtcCompileProgram": [c_void_p, c_int, POINTER(c_char_p)],
    "hiprtcGetCodeSize": [c_void_p, _SIZE],
    "hiprtcGetCode": [c_void_p, c_void_p],
    "hiprtcGetProgramLogSize": [c_void_p, _SIZE],
    "hiprtcGetProgramLog": [c_void_p, c_void_p],
    "hiprtcDestroyProgram": [_HANDLE],
}
_LIBRARIES = {}  # for all tests, to compile less


class Rocm:
    """Launches wait until a copy or a synchronization needs them. Each takes one millisecond."""

    def __init__(self, architectures=("gfx1101",)):
        self.architectures, self.memory, self.thread = (
            architectures,
            HostMemory(),
            threading.local(),
        )
        self.owners, self.objects, self.waiting = {}, {}, []
        self.failing, self.misuses, self.clock = {}, [], 0
        self._handles = itertools.count(1 << 40)
        self._callbacks = [
            CFUNCTYPE(c_int, *types)(self._guarded(name)) for name, types in _PROTOTYPES.items()
        ]
        for name, callback in zip(_PROTOTYPES, self._callbacks, strict=True):
            setattr(self, name, ctypes.cast(callback, CFUNCTYPE(c_int)))
        self.hipGetErrorName = self.hiprtcGetErrorString = lambda status: STATUSES[status]

    def _guarded(self, name):
        def function(*arguments):
            try:
                return self.failing.get(name) or getattr(self, f"_{name}")(*arguments) or 0
            except Exception as error:
                self.misuses.append(error)
                return 1

        return function

    @property
    def device(self):
        return getattr(self.thread, "device", 0)

    def _give(self, place, thing):
        place[0] = handle = next(self._handles)
        self.objects[handle] = thing

    def _hipGetDeviceCount(self, count):
        count[0] = len(self.architectures)
        return 0 if self.architectures else 100

    def _hipGetDevice(self, ordinal):
        ordinal[0] = self.device

    def _hipSetDevice(self, ordinal):
        assert 0 <= ordinal < len(self.architectures)
        self.thread.device = ordinal

    def _hipGetDevicePropertiesR0600(self, properties, ordinal):
        name = f"{self.architectures[ordinal]}:sramecc+:xnack-".encode()
        ctypes.memmove(
            properties, (b"AMD Radeon".ljust(1160, b"\0") + name).ljust(1472, b"\0"), 1472
        )

    def _hipMalloc(self, address, size):
        assert size > 0
        address[0] = self.memory.allocate(size)
        self.owners[address[0]] = self.device

    def _hipFree(self, address):
        self._hipStreamSynchronize(None)
        self.memory.free(address)
        del self.owners[address]

    def _hipMemcpy(self, target, source, size, kind):
        self._hipStreamSynchronize(None)
        for address in {1: [target], 2: [source], 3: [target, source]}[kind]:
            self.memory.checked(address, size)
        ctypes.memmove(target, source, size)

    def _hipStreamSynchronize(self, stream):
        assert stream is None
        while self.waiting:
            self.waiting.pop(0)()

    def _hipModuleLoadData(self, module, image):
        architecture, source = image.decode().split("\n", 1)
        assert architecture == self.architectures[self.device]
        self._give(module, (source, _LIBRARIES[source, architecture], {}))

    def _hipModuleUnload(self, module):
        for function in self.objects.pop(module)[2].values():
            del self.objects[function]

    def _hipModuleGetFunction(self, function, module, name):
        source, library, functions = self.objects[module]
        parameters = re.search(rf"\b{name.decode()}\((.*?)\)", source, re.DOTALL)[1].split(",")
        self._give(function, (library, name.decode(), parameters, self.device))
        functions[name] = function[0]

    def _hipModuleLaunchKernel(self, function, *rest):
        blocks, y, z, threads, *others, shared, stream, pointers, extra = rest
        assert (y, z, *others, shared, stream, bool(extra)) == (1, 1, 1, 1, 0, None, False)
        library, name, parameters, device = self.objects[function]
        assert device == self.device and 0 < blocks * threads < 2**32
        cells = [ctypes.c_uint64.from_address(pointers[at]).value for at in range(len(parameters))]
        regions = self.memory.regions(
            [x for x, y in zip(cells, parameters, strict=True) if "*" in y]
        )
        self.waiting.append(lambda: library.launch(name, blocks, threads, cells, regions))
        self.clock += 1

    def _hipEventCreate(self, event):
        self._give(event, None)

    def _hipEventDestroy(self, event):
        del self.objects[event]

    def _hipEventRecord(self, event, stream):
        self.objects[event] = self.clock

    def _hipEventElapsedTime(self, milliseconds, start, end):
        assert not self.waiting
        milliseconds[0] = self.objects[end] - self.objects[start]

    def _hiprtcCreateProgram(self, program, source, name, headers, texts, names):
        self._give(program, {"source": source.decode(), "log": b"\0"})

    def _hiprtcCompileProgram(self, handle, count, options):
        program, architecture = (
            self.objects[handle],
            options[0].decode().split("--offload-arch=")[1],
        )
        assert all(option.startswith(b"-") for option in options[:count])
        if (key := (program["source"], architecture)) not in _LIBRARIES:
            try:
                _LIBRARIES[key] = Library(program["source"], dialect_for(architecture))
            except tensmith.CompileError as error:
                program["log"] = error.message.encode() + b"\0"
                return 6
        program["code"] = f"{architecture}\n{program['source']}\0".encode()

    def _hiprtcGetCodeSize(self, program, size, part="code"):
        size[0] = len(self.objects[program][part])

    def _hiprtcGetCode(self, program, target, part="code"):
        ctypes.memmove(target, data := self.objects[program][part], len(data))

    def _hiprtcGetProgramLogSize(self, program, size):
        self._hiprtcGetCodeSize(program, size, "log")

    def _hiprtcGetProgramLog(self, program, target):
        self._hiprtcGetCode(program, target, "log")

    def _hiprtcDestroyProgram(self, program):
        del self.objects[program[0]]
