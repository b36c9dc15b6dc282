"""Numerical programs as a scientist would write them, in programs/. Their peer is XLA.

Each has a function that gives its workload, at the benchmark's sizes unless it is given others.
"""

from . import ensembles, grids, points, recurrences

SCIENCE = {
    workload.name: workload
    for module in (recurrences, ensembles, grids, points)
    for workload in (make() for make in module.PROGRAMS)
}
