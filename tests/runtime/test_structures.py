"""structures.py mirrors tensmith.h, and the C compiler holds the two to each other."""

import ctypes

from tensmith.backends.cpu.image import VERSION
from tensmith_dialect.limits import MAX_RANK
from tensmith_runtime import structures
from tensmith_runtime.executable import ALIGNMENT
from tests.support.native import cc, succeeds


def claims():
    for each in vars(structures).values():
        if isinstance(each, type) and issubclass(each, ctypes.Structure):
            yield f"sizeof({each.__name__})", ctypes.sizeof(each)
            for name, _ in each._fields_:
                yield f"offsetof({each.__name__}, {name})", getattr(each, name).offset
                yield f"sizeof((({each.__name__} *)0)->{name})", getattr(each, name).size
    for names in structures.OPERATIONS, structures.BUFFER_KINDS:
        yield from ((f"TSM_{name.upper()}", number) for number, name in enumerate(names))
    yield "TSM_OVERFLOW", structures.OVERFLOW
    yield "TSM_MAX_RANK", MAX_RANK
    yield "TSM_ALIGNMENT", ALIGNMENT
    yield "TSM_IMAGE_VERSION", VERSION


def test_the_structures_and_constants_are_the_headers(tmp_path):
    lines = [f'_Static_assert({what} == {value}, "{what}");' for what, value in claims()]
    assert any("tsm_program, launches" in line for line in lines)
    (source := tmp_path / "claims.c").write_text("\n".join(['#include "tensmith.h"', *lines, ""]))
    succeeds(cc("-fsyntax-only", source))
