import importlib.metadata
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tensmith_runtime.cuda import native
from tests.runtime.cuda.fake import FakeCuda


@pytest.fixture
def cuda(monkeypatch):
    """Puts a fake in the place of NVIDIA's bindings."""
    fake = FakeCuda()
    monkeypatch.setattr(native, "_bindings", lambda: fake)
    return fake


@pytest.fixture
def bindings():
    if not list(importlib.metadata.distributions(name="cuda-bindings")):
        pytest.skip("needs cuda-bindings")


@pytest.fixture(scope="session")
def cuda_include():
    try:
        files = importlib.metadata.files("nvidia-cuda-runtime")
    except importlib.metadata.PackageNotFoundError:
        files = []
    headers = [Path(file.locate()) for file in files if file.name == "cuda.h"]
    headers.append(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include", "cuda.h"))
    found = next((header.parent for header in headers if header.exists()), None)
    return found or pytest.skip("needs cuda.h: pip install nvidia-cuda-runtime")


@pytest.fixture(scope="session")
def mock_libcuda(cuda_include, tmp_path_factory):
    compiler = shutil.which("c++") or pytest.skip("needs a C++ compiler")
    library = tmp_path_factory.mktemp("mock") / "libcuda.so.1"
    source = Path(__file__).with_name("mock_libcuda.cpp")
    flags = ["-std=gnu++17", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{cuda_include}"]
    subprocess.run([compiler, *flags, source, "-o", library, "-ldl"], check=True)
    return library
