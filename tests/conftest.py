import contextlib
import gc
import os
import signal
import zlib

import pytest
from hypothesis import HealthCheck, settings

from tensmith.passes import manager
from tests.support.afresh import compiling_afresh

# One fixed slice of examples, so that a failure repeats. HYPOTHESIS_PROFILE=explore draws new ones.
_patient = {"deadline": None, "suppress_health_check": [HealthCheck.too_slow]}
settings.register_profile("seeded", derandomize=True, database=None, **_patient)
settings.register_profile("explore", **_patient)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))

# No test touches the user's cache, or gets another test's program from it. See the `cache` fixture.
os.environ.update(TENSMITH_CACHE_SIZE="0", TENSMITH_CACHE_DIR=os.devnull)
manager.VERIFY_EVERY_STEP = True


def pytest_addoption(parser):
    parser.addoption(
        "--no-skips", action="store_true", help="fail a skipped test, unless it needs a real GPU"
    )
    parser.addoption("--require-gpu", action="store_true", help="fail a skipped GPU test")
    parser.addoption("--all-rows", action="store_true", help="run all of most `sampled` tests")
    parser.addoption("--whole", action="store_true", help="also of those that are `always` sampled")


def pytest_configure(config):
    # A shell starts a background job with SIGINT ignored, and the tests of Ctrl-C need it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.addinivalue_line("markers", "gpu: needs a real NVIDIA GPU")
    config.addinivalue_line("markers", "alone: it records times, so nothing may share its GPU")
    config.addinivalue_line("markers", "sampled(n, m=n, always=False): one row in m runs; in CI, n")


def pytest_collection_modifyitems(config, items):
    """Of a costly table that repeats the rows of another, a fixed sample keeps the run short."""

    def runs(item):
        mark = item.get_closest_marker("sampled")
        if mark is None or (all_rows and not mark.kwargs.get("always")):
            return True
        return zlib.crc32(item.name.encode()) % mark.args[0 if all_rows else -1] == 0

    all_rows = config.getoption("--all-rows") or config.getoption("--require-gpu")
    if not config.getoption("--whole"):
        config.hook.pytest_deselected(items=[item for item in items if not runs(item)])
        items[:] = filter(runs, items)


def pytest_collection_finish():
    """The collector would walk every test's parameters, and PyTorch's modules, again and again."""
    gc.collect()
    gc.freeze()


def _forbid_skip(report, config, needs_gpu):
    if report.skipped and config.getoption("--require-gpu" if needs_gpu else "--no-skips"):
        report.outcome, report.longrepr = "failed", f"may not be skipped: {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _forbid_skip((yield), item.config, item.get_closest_marker("gpu") is not None)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _forbid_skip((yield), collector.config, needs_gpu=False)


@pytest.fixture(autouse=True)
def patches_reach_the_code(request):
    with compiling_afresh() if "monkeypatch" in request.fixturenames else contextlib.nullcontext():
        yield


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Switches the disk cache on, in an empty folder."""
    from tensmith.cache.folder import Folder

    monkeypatch.setenv("TENSMITH_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("TENSMITH_CACHE_SIZE")
    return Folder.configured()


@pytest.fixture(scope="session")
def ptxas():
    from tensmith.backends.cuda.ptxas import find_ptxas

    return find_ptxas() or pytest.skip("needs ptxas: pip install nvidia-cuda-nvcc")


@pytest.fixture(scope="session")
def gpu():
    """Skips the test where no GPU can be opened. Mark the test `gpu` too."""
    import tensmith

    module = tensmith.parse("func.func @main(%x: tensor<f32>) -> tensor<f32> { return %x }")
    try:
        tensmith.compile(module, device="cuda")
    except tensmith.ResourceError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def webgpu():
    """Skips the test where `wgpu` finds no GPU, not even one in software."""
    from tensmith_dialect.errors import ResourceError
    from tensmith_runtime.webgpu.device import current_device

    try:
        return current_device()
    except ResourceError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def browser(tmp_path_factory):
    from tests.support.browser import open_browser

    with open_browser(tmp_path_factory.mktemp("browser")) as opened:
        yield opened


@pytest.fixture(params=["cpu", "cuda-sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param
