"""Arrays that lie against memory that may not be touched, so that an overrun is a crash."""

import ctypes
import mmap

import numpy as np

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
GUARD = 16 * mmap.PAGESIZE


def mapped(length, guards):
    """Fresh memory, with a guard at each of these offsets."""
    memory = np.frombuffer(mmap.mmap(-1, length, mmap.MAP_PRIVATE), np.uint8)
    for offset in guards:
        assert _libc.mprotect(memory.ctypes.data + offset, GUARD, 0) == 0, ctypes.get_errno()
    return memory


def guarded(array, at_end):
    """A copy that ends where the upper guard begins, or else begins where the lower one ends."""
    room = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = mapped(room + 2 * GUARD, (0, GUARD + room))
    start = GUARD + (room - array.nbytes if at_end else 0)
    copy = np.ndarray(array.shape, array.dtype, memory, start)
    copy[...] = array
    return copy


def run_guarded(program, inputs, like, at_end):
    """The program's results, written over buffers that differ from `like` in every byte. If only
    the run gives the size of one, the program makes them all."""
    spoiled = [(~x.reshape(-1).view(np.uint8)).view(x.dtype).reshape(x.shape) for x in like]
    arguments = {name: guarded(array, at_end) for name, array in inputs.items()}
    out = [guarded(array, at_end) for array in spoiled]
    for input in program.inputs:
        if input.donate is not None:
            out[input.donate] = arguments[input.name]
    if program.executable.signature.open_outputs:
        results = program(**arguments)
        out = results if isinstance(results, tuple) else [results]
    else:
        program.run(arguments, out=out)
    for input in program.inputs:
        is_intact = arguments[input.name].tobytes() == inputs[input.name].tobytes()
        assert is_intact or input.donate is not None, f"the input '{input.name}' was written"
    return tuple(out)
