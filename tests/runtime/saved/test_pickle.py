"""Worker processes run a pickled program without compiling."""

import copy
import multiprocessing
import operator
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import tensmith
from tensmith.capsules import CapsuleModule
from tests.runtime.saved.programs import assert_runs, compiled, expected
from tests.support.planning import capsule, chain

HAS_COMPILER = "'tensmith.driver' in __import__('sys').modules"


@pytest.mark.parametrize("device", ["cpu", "cuda-sim"])
@pytest.mark.parametrize("protocol", [2, 5])
def test_a_program_pickles(device, protocol):
    program = pickle.loads(pickle.dumps(compiled(device), protocol))
    assert_runs(program)
    assert program.plan == compiled(device).plan
    assert all(x.ctypes.data % 64 == 0 for x in program.executable.constants)


def test_weights_travel_out_of_band():
    buffers = []
    data = pickle.dumps(compiled(), 5, buffer_callback=buffers.append)
    received = [bytearray(buffer) for buffer in buffers]
    assert {x.tobytes() for x in compiled().executable.constants} <= {*map(bytes, received)}
    assert_runs(pickle.loads(data, buffers=received))
    assert_runs(copy.deepcopy(compiled()))


def test_only_a_stated_thread_count_travels(monkeypatch):
    pickles = [pickle.dumps(tensmith.compile(chain("relu {}"), threads=n)) for n in (3, None)]
    monkeypatch.setenv("TENSMITH_THREADS", "5")
    assert [pickle.loads(data).threads for data in pickles] == [3, 5]


def test_an_external_provider_does_not_pickle():
    modules = [CapsuleModule("mine", [capsule()])]
    program = tensmith.compile(chain("relu {}"), modules=modules, provider="prefer:mine")
    with pytest.raises(tensmith.CompileError, match="external provider"):
        pickle.dumps(program)


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_a_worker_process_runs_it(method):
    arguments = np.array([3, 1]), 1, 2, np.ones((4, 8), "f")
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        results = pool.submit(operator.call, compiled(), *arguments).result()
        np.testing.assert_equal(results, expected(*arguments))
        with pytest.raises(tensmith.InputError, match="out of range"):
            pool.submit(compiled(), np.array([9, 9]), *arguments[1:]).result()
        assert pool.submit(eval, HAS_COMPILER).result() == (method == "fork")


def test_a_dask_cluster_runs_the_example():
    distributed = pytest.importorskip("distributed")
    import dask.array as da

    from examples import dask_batches

    program, rows = dask_batches.build(), np.random.default_rng(0).random((1000, 64), "f")
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with distributed.Client(**options) as client:
        result = dask_batches.predict(client, program, da.from_array(rows, (300, 64))).compute()
        assert [*client.run(lambda: eval(HAS_COMPILER)).values()] == [False, False]
    np.testing.assert_allclose(result, program(rows), rtol=1e-5)


def test_of_an_onnx_model_the_general_variant_travels(tmp_path):
    parser = pytest.importorskip("onnx.parser")

    def model(arguments, body):
        header = '<ir_version: 10, opset_import: ["": 21]>'
        return tensmith.compile(parser.parse_model(f"{header} g ({arguments}) => (y) {{{body}}}"))

    general, x = model("float[N] x", "y = Neg(x)"), np.ones(3, "f")
    general.save(tmp_path / "model.tsm")
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(general))(x), -x)
    by_value = model("float[2,3] x, int64[1] axes", "y = ReduceSum<keepdims = 0>(x, axes)")
    for action in (pickle.dumps, lambda program: program.save(tmp_path / "none.tsm")):
        with pytest.raises(tensmith.CompileError, match="depends on the value of 'axes'"):
            action(by_value)
