"""The importers of ATen's ops. Each module adds its own to the table."""

from . import (  # noqa: F401
    attention,
    control,
    creation,
    fourier,
    indexing,
    layers,
    pointwise,
    reductions,
    shapes,
    sorting,
    special,
    windows,
)
