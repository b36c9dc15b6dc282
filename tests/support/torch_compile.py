"""`torch.compile` as the tests call it."""

import logging

import torch

# pytest adds a handler to a logger that does not propagate, so PyTorch would print every graph.
logging.getLogger("torch.__trace").propagate = True


def compiled(function, dynamic=None, **options):
    """With a list that gets each program that is made for it."""
    torch.compiler.reset()
    programs = []
    options["on_compile"] = programs.append
    how = {"backend": "tensmith", "fullgraph": True, "dynamic": dynamic, "options": options}
    return torch.compile(function, **how), programs


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=2e-5, equal_nan=True)
