"""Runs HIP or Metal source on the host, with a fiber for each thread. See docs/hip-and-metal.md.

It is an independent check on the compiler, so it shares no arithmetic and no layouts with it.
"""
