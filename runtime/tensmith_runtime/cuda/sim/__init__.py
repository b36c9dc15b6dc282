"""An interpreter of PTX text behind the driver interface (docs/internals/simulator.md).

It is an independent check on the compiler, so it shares no arithmetic and no layouts with it.
"""

from .counters import Counters, LaunchRecord
from .faults import KernelFault
from .simulator import Simulator

__all__ = ["Counters", "KernelFault", "LaunchRecord", "Simulator"]
