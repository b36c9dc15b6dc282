"""Programs whose code is the emitted CUDA C++, compiled by NVRTC."""

from dataclasses import replace

import pytest

import tensmith
from tensmith.backends.cuda.language import cuda_source
from tensmith.driver import lower_module
from tensmith.options import Options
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


def source_for(module, profile="default", target="sm_80", constants=None):
    options = Options(profile, target, {}, constants or {})
    return cuda_source(lower_module(module, options), options.target)


def through_nvrtc(module, target="sm_80", **options):
    """As `tensmith.compile` for the simulator."""
    code = ptx_of(source_for(module, target=target, **options), target)
    program = tensmith.compile(module, device="cuda-sim", target=target, **options)
    return load(replace(program.executable, code=code), "cuda-sim")
