"""Programs whose code is the emitted CUDA C++, compiled by NVRTC."""

from dataclasses import replace

import pytest

from tensmith.backends.cuda.language import cuda_source
from tensmith.driver import compile_module, lower_module
from tensmith_runtime import load


def ptx_of(source, target, *flags):
    """A warning fails too."""
    nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
    try:
        _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])
    except RuntimeError:
        pytest.skip("needs NVRTC: pip install nvidia-cuda-nvrtc")
    options = [x.encode() for x in (f"-arch=compute_{target.removeprefix('sm_')}", *flags)]
    (failure,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    nvrtc.nvrtcGetProgramLog(program, log := bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1]))
    assert not failure and not log.strip(b"\0"), log.decode()
    nvrtc.nvrtcGetPTX(program, ptx := bytearray(nvrtc.nvrtcGetPTXSize(program)[1]))
    nvrtc.nvrtcDestroyProgram(program)
    return bytes(ptx).rstrip(b"\0")


def through_nvrtc(module, options, device="cuda-sim"):
    source = cuda_source(lower_module(module, options), options.target)
    code = ptx_of(source, options.target.name)
    return load(replace(compile_module(module, options), code=code), device)
