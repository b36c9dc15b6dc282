"""`cached_property` as Python 3.12 has it, without a lock.

In 3.11 all instances share one. A child that is forked while another thread holds it would hang.
"""

import contextlib
import functools
import sys
from typing import TYPE_CHECKING

__all__ = ["cached_property"]

if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        def __init__(self, function):
            super().__init__(function)
            self.lock = contextlib.nullcontext()
