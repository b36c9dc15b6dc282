from dataclasses import replace

import numpy as np
import pytest

import tensmith
from benchmarks.engines import ENGINES
from benchmarks.race import checked_error, race
from benchmarks.science import SCIENCE, ensembles, grids, points, recurrences

SMALL = [
    recurrences.accum(5, 19),
    recurrences.thomas(19, 6),
    recurrences.rowupdate(5, 19),
    recurrences.linrec(7, 19),
    recurrences.ema(9),
    ensembles.lorenz(19, 6),
    ensembles.mandelbrot(5, 7, 12),
    ensembles.montecarlo(37, 4),
    grids.jacobi2d(7, 2),
    grids.heat3d(5, 2),
    grids.hdiff(3, 4, 5),
    grids.cg(4),
    points.bmm3(19),
    points.cdist(19),
    points.kmeans(37, 3, 4, 2),
    points.nbody(19, 2),
    points.spmv(11),
]


def test_every_program_has_a_small_size():
    assert [workload.name for workload in SMALL] == list(SCIENCE)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda-sim", marks=pytest.mark.sampled(4))])
@pytest.mark.parametrize("workload", SMALL, ids=lambda workload: workload.name)
def test_a_program_agrees_with_numpy(workload, device):
    if workload.name in ("ema", "spmv"):
        pytest.importorskip("scipy")
    results = tensmith.compile(workload.source, device=device)(**workload.draw().inputs)
    results = results if isinstance(results, tuple) else [results]
    for result, reference in zip(results, workload.reference(), strict=True):
        assert checked_error(np.asarray(result), reference, np.inf) <= workload.tolerance


def test_a_wrong_second_result_is_not_timed():
    nbody = SCIENCE["nbody"]

    def with_other_velocities(*arrays):
        position, velocity = nbody.numpy(*arrays)
        return position, velocity + 1e-9

    entries = race(replace(nbody, numpy=with_other_velocities), [ENGINES["numpy"]], rounds=1)
    assert entries["numpy"].status == "wrong"
