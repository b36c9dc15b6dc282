"""Opens the GPU. This is the only file that imports `wgpu`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from tensmith_dialect.errors import ResourceError

from .interface import LARGEST_INDEX, MOST_BINDINGS

# wgpu would grant all that the adapter has. Held to WebGPU's defaults, it accepts only kernels that
# every browser accepts.
_DEFAULT_LIMITS = {
    "max-bind-groups": 4,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-storage-size": 16384,
    "max-compute-workgroups-per-dimension": 65535,
    "max-storage-buffers-per-shader-stage": MOST_BINDINGS,
    "min-uniform-buffer-offset-alignment": 256,
}


def _wgpu() -> Any:
    try:
        import wgpu
    except ImportError as error:
        raise ResourceError('device="webgpu" needs wgpu: pip install wgpu') from error
    return wgpu


@contextlib.contextmanager
def reporting(action: str) -> Iterator[None]:
    """Turns wgpu's errors into ours."""
    wgpu = _wgpu()
    try:
        yield
    except wgpu.GPUOutOfMemoryError as error:
        raise ResourceError(f"the GPU is out of memory, and cannot {action}") from error
    except (wgpu.GPUError, wgpu.GPUPipelineError, RuntimeError) as error:
        raise ResourceError(f"WebGPU cannot {action}: {str(error).strip()}") from error


def best_adapter() -> Any:
    with reporting("find a GPU (on Linux it needs a Vulkan driver, if only Mesa's lavapipe)"):
        from wgpu.backends.wgpu_native.extras import set_instance_extras

        # Looking for OpenGL makes Mesa's LLVM global, and Triton, which PyTorch imports, then
        # crashes as it loads its own. An instance that the caller has made stays as it is.
        with contextlib.suppress(RuntimeError):
            set_instance_extras(backends=["Primary"])
        return _wgpu().gpu.request_adapter_sync(power_preference="high-performance")


def largest_tensor(adapter: Any) -> int:
    """In bytes: as much as the adapter binds, and as a 32-bit index reaches."""
    limits = adapter.limits
    most = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], LARGEST_INDEX)
    return int(most - most % 4)


def open_device(adapter: Any, more_bindings: int = 0) -> Any:
    limits = {**_DEFAULT_LIMITS}
    limits["max-storage-buffers-per-shader-stage"] += more_bindings
    with reporting("open the GPU"):
        return adapter.request_device_sync(required_limits=limits)
