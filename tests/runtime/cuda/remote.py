"""Runs a process on `mock_libcuda.cpp`, and answers its driver calls from a FakeCuda."""

import contextlib
import os
import socket
import socketserver
import struct
import subprocess
import tempfile
import threading
from types import SimpleNamespace

from tensmith_runtime.cuda.sim import KernelFault
from tests.runtime.cuda.fake import LEGACY_STREAM, Result

RETURN, READ, WRITE, LENGTH = range(4)
# The functions whose first parameter points at a result, and that result's `struct` format.
RESULTS = {
    **dict.fromkeys(["cuDeviceGet", "cuDeviceGetAttribute", "cuCtxGetDevice"], "i"),
    **dict.fromkeys(["cuDevicePrimaryCtxRetain", "cuCtxGetCurrent", "cuCtxPopCurrent"], "Q"),
    **dict.fromkeys(["cuModuleLoadData", "cuModuleLoadDataEx", "cuModuleGetFunction"], "Q"),
    **dict.fromkeys(["cuMemAlloc", "cuEventCreate", "cuGraphCreate"], "Q"),
    **dict.fromkeys(["cuGraphAddKernelNode", "cuGraphInstantiateWithFlags"], "Q"),
    "cuStreamIsCapturing": "i",
    "cuEventElapsedTime": "f",
}


class Peer:
    """The other process's memory."""

    def __init__(self, calls, replies):
        self.calls, self.replies = calls, replies

    def send(self, action, address, size, data=b""):
        self.replies.write(struct.pack("3Q", action, address, size) + data)
        self.replies.flush()

    def read(self, address, size):
        self.send(READ, address, size)
        return self.calls.read(size)

    def write(self, address, data):
        self.send(WRITE, address, len(data), data)

    def text(self, address):
        self.send(LENGTH, address, 0)
        return self.read(address, int(self.calls.readline()))


def kernel_node(peer, address):
    """A CUDA_KERNEL_NODE_PARAMS, which has to name its kernel and arguments in one way only."""
    axes = [f"{kind}Dim{axis}" for kind in ("grid", "block") for axis in "XYZ"]
    *fields, extra, kern, _ = struct.unpack("Q7I4Q", peer.read(address, 72))
    assert not extra and not kern
    names = ["func", *axes, "sharedMemBytes", "kernelParams"]
    return SimpleNamespace(**dict(zip(names, fields, strict=True)))


def answer(cuda, peer, name, arguments):
    """Turns a C call into one of the bindings."""
    match name, arguments:
        case "cuModuleLoadData", [image]:
            return cuda.cuModuleLoadDataEx(peer.text(image) + b"\0", 0, [], [])
        case "cuModuleLoadDataEx", [image, 2, options, values]:
            options = struct.unpack("2i", peer.read(options, 8))
            address, size = struct.unpack("2Q", peer.read(values, 16))
            log = bytearray(size)
            reply = cuda.cuModuleLoadDataEx(peer.text(image) + b"\0", 2, options, [log, size])
            peer.write(address, bytes(log))
            return reply
        case "cuModuleGetFunction", [module, kernel]:
            return cuda.cuModuleGetFunction(module, peer.text(kernel))
        case "cuGraphAddKernelNode", [graph, before, count, node]:
            before = struct.unpack(f"{count}Q", peer.read(before, 8 * count)) if count else None
            return cuda.cuGraphAddKernelNode(graph, before, count, kernel_node(peer, node))
        case "cuGraphExecKernelNodeSetParams", [*which, node]:
            return cuda.cuGraphExecKernelNodeSetParams(*which, kernel_node(peer, node))
        case "cuGraphInstantiateWithFlags", _:
            return cuda.cuGraphInstantiate(*arguments)
        case "cuMemcpyHtoD" | "cuMemcpyDtoH", _:
            return getattr(cuda, f"{name}Async")(*arguments, LEGACY_STREAM)
    return getattr(cuda, name)(*arguments)


def serve(cuda, peer):
    while line := peer.calls.readline():
        name, *words = line.decode().split()
        name, arguments = name.removesuffix("_v2"), [int(word) for word in words]
        result = arguments.pop(0) if name in RESULTS else None
        with cuda.lock:
            cuda.host = peer
            try:
                code, *values = answer(cuda, peer, name, arguments)
            except KernelFault:  # as on a GPU, every later call of the process fails too
                code = Result.CUDA_ERROR_ILLEGAL_ADDRESS
                cuda.fail = lambda function, code=code: code
        if result and code == 0:
            peer.write(result, struct.pack(RESULTS[name], *values))
        peer.send(RETURN, 0, code)


@contextlib.contextmanager
def mock_driver(library, new_cuda):
    """An environment in which each process has the driver that `new_cuda()` gives."""
    drivers, lock = {}, threading.Lock()

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            credentials = self.request.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            with lock:
                cuda = drivers[credentials] = drivers.get(credentials) or new_cuda()
            with contextlib.suppress(ConnectionError):
                serve(cuda, Peer(self.rfile, self.wfile))

    with (
        tempfile.TemporaryDirectory() as folder,
        socketserver.ThreadingUnixStreamServer(f"{folder}/driver", Handler) as server,
    ):
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        libraries = f"{library.parent}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")
        try:
            yield os.environ | {
                "LD_LIBRARY_PATH": libraries,
                "MOCK_CUDA_SOCKET": f"{folder}/driver",
            }
        finally:
            server.shutdown()


def run_on_mock(command, library, cuda):
    """The process's exit status, and all that it printed."""
    with mock_driver(library, lambda: cuda) as environment:
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(command, env=environment, **output)
    return done.returncode, done.stdout
