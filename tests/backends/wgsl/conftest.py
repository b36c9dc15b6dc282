from functools import partial

import pytest

import tensmith


@pytest.fixture(params=["wgpu", pytest.param("chromium", marks=pytest.mark.sampled(4))])
def compile(request):
    """Each host of WGSL: the device, and the JavaScript loader on emitted files."""
    if request.param == "chromium":
        return request.getfixturevalue("browser").compile
    request.getfixturevalue("webgpu")
    return partial(tensmith.compile, device="webgpu")
