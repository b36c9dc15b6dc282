"""The sizes around the workloads: odd, prime, skinny, transposed, batched and so on.

They show whether a workload's speed comes from a general mechanism.
"""

from . import attention, convolutions, models, products, rows, signals

NEARBY = {
    workload.name: workload
    for module in (products, attention, convolutions, rows, signals, models)
    for workload in module.workloads()
}
