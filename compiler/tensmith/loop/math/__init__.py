"""Elementary functions as polynomials over loop primitives: the same bits on every target.

Each takes f32 or f64, as scalars or vectors. A branch only skips work that no lane needs, so a
lane's result never depends on its neighbours.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from tensmith.loop.builder import Var

from .activations import erf, gelu, sigmoid, silu, softplus
from .arcs import acos, asin, atan, atan2
from .exponential import cosh, exp, expm1, sinh, tanh
from .logarithm import acosh, asinh, atanh, log, log1p
from .power import pow
from .remainder import rem
from .trigonometric import cos, sin, tan

FUNCTIONS: Mapping[str, Callable[..., Var]] = {
    function.__name__: function
    for function in (
        *(exp, expm1, sinh, cosh, tanh),
        *(log, log1p, asinh, acosh, atanh),
        *(erf, gelu, sigmoid, silu, softplus),
        *(sin, cos, tan, asin, acos, atan, atan2),
        *(pow, rem),
    )
}
