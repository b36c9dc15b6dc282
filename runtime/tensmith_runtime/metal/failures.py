"""Why Metal refused a library or a pipeline. Its errors' codes do not say, and their texts do."""

from __future__ import annotations

import re

from tensmith_dialect.errors import ResourceError
from tensmith_runtime.gpu.driver import DeclinedCode

THREADGROUP_OVERFLOW, COMPILER_CRASH = "threadgroup overflow", "a crash of the compiler service"
UNRECOGNIZED = "unrecognized"

_TEXTS = {
    THREADGROUP_OVERFLOW: r"threadgroup memory.* exceed|exceed.* threadgroup memory",
    COMPILER_CRASH: r"XPC_ERROR_CONNECTION_INTERRUPTED|compilation failed due to an interrupted "
    r"connection|compiler encountered an internal error",
}


def classify(text: str) -> str:
    return next((x for x, said in _TEXTS.items() if re.search(said, text, re.I)), UNRECOGNIZED)


def failure(what: str, text: str) -> ResourceError:
    """Another schedule may avoid the two known kinds. Anything else is a fault of the source."""
    kind = classify(text)
    error = ResourceError if kind == UNRECOGNIZED else DeclinedCode
    return error(f"Metal cannot compile {what} ({kind}): {text}")
