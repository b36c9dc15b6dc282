"""Runs a PTX kernel on arrays."""

import numpy as np

from tensmith_runtime.cuda.sim import Simulator

_KERNEL = """.version 8.0
.target sm_80
.address_size 64
.extern .shared .align 16 .b8 dynamic[];
.visible .entry k(.param .u64 first, .param .u64 second) {{
.reg .pred %p<8>;
.reg .b16 %h<8>;
.reg .b32 %r<32>, %t, %block, %cell;
.reg .b64 %d<8>, %x, %y, %xs, %ys, %offset;
.shared .align 16 .b8 tile[4096];
.shared .align 16 .b8 neighbour[64];
.local .align 16 .b8 depot[16];
ld.param.u64 %xs, [first]; ld.param.u64 %ys, [second];
mov.u32 %t, %tid.x; mov.u32 %block, %ctaid.x; mov.u32 %r0, %ntid.x;
mad.lo.u32 %r0, %block, %r0, %t; mul.wide.u32 %offset, %r0, 4;
add.u64 %x, %xs, %offset; add.u64 %y, %ys, %offset;
mov.u32 %cell, tile; mad.lo.u32 %cell, %t, 4, %cell;
{body}
ret;
}}"""


def kernel(body):
    """A kernel of two arrays, at %xs and %ys. Thread %t of %block is thread %r0 of the grid, has
    the words at %x and %y, and the word at %cell in the shared array `tile`."""
    return _KERNEL.format(body=body)


def line_of(ptx, text):
    (line,) = [at + 1 for at, line in enumerate(ptx.splitlines()) if text in line]
    return line


def launch(ptx, grid, block, *arguments, name="k", shared=0, simulator=None):
    """Gives the final contents of the arrays among `arguments`."""
    gpu = simulator or Simulator()
    arrays = {at: a.copy() for at, a in enumerate(arguments) if isinstance(a, np.ndarray)}
    passed = list(arguments)
    for at, array in arrays.items():
        passed[at] = gpu.allocate(array.nbytes)
        gpu.upload(passed[at], array)
    grid, block = ((*np.atleast_1d(extents).tolist(), 1, 1)[:3] for extents in (grid, block))
    gpu.launch(gpu.load(ptx), name, grid, block, passed, shared)
    for at, array in arrays.items():
        gpu.download(array, passed[at])
    return list(arrays.values())


def run(body, blocks=1, threads=32, x=None, **options):
    """What `body` leaves in each thread's %r1. Word i of the first array is 100 + i by default."""
    count = np.prod(blocks) * np.prod(threads)
    x = 100 + np.arange(count, dtype=np.uint32) if x is None else x
    ptx = kernel(f"{body}\nst.global.u32 [%y], %r1;")
    return launch(ptx, blocks, threads, x, np.zeros(count, np.uint32), **options)[1]
