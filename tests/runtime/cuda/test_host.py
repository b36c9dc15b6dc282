"""The C++ host in examples/, built with CMake and run against a mock of the driver."""

import shutil
import subprocess
import sysconfig

import numpy as np
import pytest

from tensmith.backends.cuda.bundle import write_bundle
from tensmith_runtime import load
from tests.runtime.cuda.fake import FakeCuda
from tests.runtime.cuda.programs import (
    CENTERED,
    COLUMNS,
    EMBED,
    PREFIX,
    STEPS,
    compiled,
    embed_inputs,
)
from tests.runtime.cuda.remote import run_on_mock
from tests.support.decisions import DECISIONS


@pytest.fixture(scope="module")
def binary(mock_libcuda, cuda_include, tmp_path_factory, pytestconfig):
    cmake = shutil.which("cmake") or shutil.which("cmake", path=sysconfig.get_path("scripts"))
    if cmake is None:
        pytest.skip("needs cmake")
    source, build = pytestconfig.rootpath / "examples/cuda_host", tmp_path_factory.mktemp("host")
    settings = [f"-DCUDA_INCLUDE_DIR={cuda_include}", "-DCMAKE_CXX_FLAGS=-Werror"]
    configured = subprocess.run(
        [cmake, "-S", source, "-B", build, *settings], capture_output=True, text=True
    )
    if "Findnlohmann_json.cmake" in configured.stderr:
        pytest.skip("needs nlohmann-json: apt-get install nlohmann-json3-dev")
    assert configured.returncode == 0, configured.stderr
    subprocess.run([cmake, "--build", build], check=True)
    return build / "cuda_host"


@pytest.fixture
def host(binary, mock_libcuda, tmp_path):
    """Runs the host on the bundle in `tmp_path`."""

    def run(driver, *inputs):
        command = [binary, tmp_path, tmp_path / "results"]
        for at, array in enumerate(inputs):
            array.tofile(path := tmp_path / f"input{at}.bin")
            command += [path, "x".join(map(str, array.shape)) or "-"]
        return run_on_mock(command, mock_libcuda, driver)

    return run


def without_addresses(driver, executable):
    pointers = {launch.kernel: len(launch.buffers) for launch in executable.launches}
    return [x._replace(arguments=x.arguments[pointers[x.kernel] :]) for x in driver.launched]


FIVE = np.arange(5, dtype=np.float32)
CALLS = {
    "embed": (EMBED, embed_inputs(70)),
    "empty": (EMBED, embed_inputs(0)),
    "value": (PREFIX, (FIVE, np.array(3, np.int64))),
    "loops": (STEPS, (FIVE, np.array(4, np.int64))),
    "whole": (CENTERED, (COLUMNS, np.array(4, np.int64))),
    "split": (CENTERED, (COLUMNS, np.array(8999, np.int64))),
    **{
        name: (str(DECISIONS[name].module()), (FIVE + 1, np.array(2, np.int64)))
        for name in ("collecting", "shrinking", "a size from a scalar")
    },
}


@pytest.mark.parametrize("name", CALLS)
def test_the_host_launches_as_python_does(host, cuda, tmp_path, name):
    (text, inputs), driver = CALLS[name], FakeCuda()
    write_bundle(executable := compiled(text), tmp_path)
    status, output = host(driver, *inputs)
    assert status == 0, output
    results = load(executable)(*map(np.copy, inputs))
    assert without_addresses(driver, executable) == without_addresses(cuda, executable) != []
    for at, result in enumerate(results if isinstance(results, tuple) else [results]):
        assert (tmp_path / f"results/output{at}.bin").read_bytes() == result.tobytes()
        assert f"output{at}: tensor<{'x'.join(map(str, result.shape))}xf32>" in output
    assert not driver.retained


REFUSALS = {
    "index -8 is out of range for an axis of size 7": (
        EMBED,
        (np.int32([-8]), np.ones((1, 1), np.float32)),
    ),
    "must lie inside its axis": (PREFIX, (FIVE, np.array(6, np.int64))),
    "L is a size": (PREFIX, (FIVE, np.array(-1, np.int64))),
    "M is a size": (PREFIX, (FIVE[:0], np.array(0, np.int64))),
    '"x" needs 20 bytes': (PREFIX, (FIVE.astype(np.float64), np.array(1, np.int64))),
    '"n" has rank 0': (PREFIX, (FIVE, np.int64([1]))),
    "takes 2 inputs": (PREFIX, (FIVE,)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_the_host_refuses_a_wrong_call(host, tmp_path, message):
    text, inputs = REFUSALS[message]
    write_bundle(compiled(text), tmp_path)
    status, output = host(FakeCuda(), *inputs)
    assert status == 1 and message in output
    assert not (tmp_path / "results").exists()


def test_the_host_passes_over_fuller_messages_of_an_unknown_version(host, tmp_path):
    write_bundle(compiled(EMBED), tmp_path)
    faults = tmp_path / "faults.json"
    faults.write_text(faults.read_text().replace('"version": 1', '"version": 2'))
    status, output = host(FakeCuda(), np.int32([-8]), np.ones((1, 1), np.float32))
    assert status == 1 and "an index is out of range for an axis of size 7" in output


def test_the_host_names_a_missing_gpu_and_an_unknown_version(host, tmp_path):
    *_, manifest = write_bundle(compiled(EMBED), tmp_path)
    status, output = host(FakeCuda(capabilities=()), *embed_inputs(1))
    assert status == 1 and "cuInit failed with CUDA_ERROR_NO_DEVICE" in output
    manifest.write_text(manifest.read_text().replace('"version": 2', '"version": 4'))
    status, output = host(FakeCuda(), *embed_inputs(1))
    assert status == 1 and "versions 2 and 3" in output
