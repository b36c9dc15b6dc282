"""Every device: whose code it runs, and what loads that code."""

from __future__ import annotations

from typing import NamedTuple

HOST = "cpu"  # the device, and the back end, of the machine that this process runs on


class Device(NamedTuple):
    backend: str  # the `device` of its targets, executables and capsules
    loader: str  # of (executable, threads, siblings) -> Program, imported when it is used


DEVICES = {
    HOST: Device(HOST, "tensmith_runtime.cpu:CpuProgram"),
    "cuda": Device("cuda", "tensmith_runtime.cuda.program:on_gpu"),
    "cuda-sim": Device("cuda", "tensmith_runtime.cuda.program:on_simulator"),
    "hip": Device("hip", "tensmith_runtime.hip.native:on_gpu"),
    "hip-sim": Device("hip", "tensmith_runtime.hip.simulated:on_shim"),
    "metal": Device("metal", "tensmith_runtime.metal.native:on_gpu"),
    "metal-sim": Device("metal", "tensmith_runtime.metal.simulated:on_shim"),
    "webgpu": Device("wgsl", "tensmith_runtime.webgpu.program:on_webgpu"),
}


def first_device(backend: str) -> str:
    """What runs a back end's code where no device is named."""
    return next((name for name, device in DEVICES.items() if device.backend == backend), backend)


def backend_names() -> tuple[str, ...]:
    return tuple(dict.fromkeys(device.backend for device in DEVICES.values()))
