"""ROCm's two libraries, through ctypes: the HIP runtime, and hipRTC, which compiles source."""

from __future__ import annotations

import ctypes
import functools
import os
from ctypes import byref, c_char_p, c_size_t, c_void_p
from typing import Any

from tensmith_dialect.errors import ResourceError

NO_GPU = 'device="hip-sim" runs the same code without one'
_VERSIONS = ("7", "6")
# The source turns contraction off itself. The rest are defaults, on which its bits depend.
_OPTIONS = ("-O3", "-fno-gpu-flush-denormals-to-zero", "-fhip-fp32-correctly-rounded-divide-sqrt")
_MEANINGS = {
    "hipErrorNoDevice": f"there is no AMD GPU; {NO_GPU}",
    "hipErrorInvalidDevice": f"there is no AMD GPU; {NO_GPU}",
    "hipErrorOutOfMemory": "the GPU is out of memory",
    "hipErrorIllegalAddress": "a kernel has faulted",
    "hipErrorLaunchFailure": "a kernel has faulted",
}


class Api:
    """A library whose functions return a status, which `namer` names."""

    def __init__(self, library: Any, namer: str) -> None:
        self._library, self._name_of = library, getattr(library, namer)
        self._name_of.restype = c_char_p

    def __call__(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._library, function)(*arguments):
            name = self._name_of(status).decode()
            failure = f"{function} failed with {name}"
            raise ResourceError(f"{_MEANINGS[name]} ({failure})" if name in _MEANINGS else failure)

    def result(self, type: Any, function: str, *arguments: Any) -> Any:
        """What a function leaves in its first parameter."""
        found = type()
        self(function, byref(found), *arguments)
        return found


def _open(name: str) -> ctypes.CDLL:
    """From ROCM_PATH if that is set. Otherwise first by name, as PyTorch may have loaded it."""
    root, reasons = os.environ.get("ROCM_PATH"), []
    for folder in [f"{root}/lib/"] if root else ["", "/opt/rocm/lib/"]:
        for version in _VERSIONS:
            try:
                return ctypes.CDLL(f"{folder}lib{name}.so.{version}")
            except OSError as error:
                reasons.append(f"\n  {error}")
    raise ResourceError(
        f'device="hip" needs an AMD GPU with ROCm 6 or 7, whose folder ROCM_PATH may name; {NO_GPU}'
        + "".join(reasons)
    )


@functools.cache
def runtime() -> Api:
    return Api(_open("amdhip64"), "hipGetErrorName")


@functools.cache
def compiler() -> Api:
    return Api(_open("hiprtc"), "hiprtcGetErrorString")


def _fetched(program: c_void_p, what: str) -> bytes:
    size = c_size_t()
    compiler()(f"hiprtcGet{what}Size", program, byref(size))
    data = ctypes.create_string_buffer(size.value + 1)
    compiler()(f"hiprtcGet{what}", program, data)
    return data.raw[: size.value]


def code_object(source: bytes, architecture: str) -> bytes:
    """It needs no GPU."""
    call = compiler()
    program = call.result(c_void_p, "hiprtcCreateProgram", source, b"kernels.hip", 0, None, None)
    options = [x.encode() for x in (f"--offload-arch={architecture}", *_OPTIONS)]
    try:
        call("hiprtcCompileProgram", program, len(options), (c_char_p * len(options))(*options))
        return _fetched(program, "Code")
    except ResourceError as error:
        log = _fetched(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        raise ResourceError(f"{error.message}\n{log}".strip()) from None
    finally:
        call("hiprtcDestroyProgram", byref(program))
