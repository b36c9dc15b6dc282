"""The importers of StableHLO and CHLO, which register themselves."""

from . import (  # noqa: F401
    batch_norm,
    calls,
    control,
    elementwise,
    indexing,
    matrices,
    products,
    random,
    reductions,
    shapes,
    sorting,
    windows,
)
