"""What a program may not exceed. Each lies far above real use (docs/reference/limits.md).

They are there so that a short text cannot ask for unbounded time or memory.
"""

from .errors import CompileError

MAX_TEXT_BYTES = 2**30
# Of attributes, regions, calls and parentheses. Python's stack has room for this.
MAX_NESTING = 64
# In a function, once its calls are inlined.
MAX_OPS = 1_000_000
MAX_RESULTS = 2**16  # of one op

MAX_ERRORS = 20  # after so many, a text is not read any further

MAX_RANK = 12
# NumPy's own limit. Like NumPy, it passes over the axes of size 0.
MAX_TENSOR_BYTES = 2**63 - 1
MAX_LANES = 1024
# Of one kernel. Before PTX 8.1 they have 4 KiB in all, and each takes 8 bytes.
MAX_GPU_PARAMETERS = 512

# A product of sums multiplies out, and each `mod` spells its operand twice.
MAX_SIZE_TERMS = 2**14  # that one product makes
MAX_SIZE_DEGREE = 64
MAX_SIZE_LENGTH = 2**20  # in characters, of a floordiv, min or max
# Clamping can double a size's minima and maxima with each slice.
MAX_SLICE_CLAMPS = 48
# A slice spells its axis and its bounds up to four times, so sizes with so many can always be cut.
SLICEABLE_CLAMPS = 10

# Not a refusal: a larger splat, and all that is made from it, is never computed ahead of a call.
MAX_STORED_SPLAT_BYTES = 2**26


def too_long(file: str) -> CompileError:
    return CompileError(
        f"{file} has more than {MAX_TEXT_BYTES >> 30} GiB of text: "
        "give large tensors as graph.parameter"
    )
