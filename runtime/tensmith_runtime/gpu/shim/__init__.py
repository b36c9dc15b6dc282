"""Runs HIP or Metal source on the host, a fiber for each thread (docs/reference/hip-and-metal.md).

It is an independent check on the compiler, so it shares no arithmetic and no layouts with it.
"""
