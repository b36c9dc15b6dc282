"""What the body of a helper function is written with."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence

from tensmith.backends.source.language import Term, is_memory
from tensmith_dialect.ir import Op
from tensmith_dialect.ops.legal import as_pointer
from tensmith_dialect.types import I1, I64, Type, element_in, with_lanes

GNU = "TENSMITH_VECTORS"
_WIDTH = 92  # of a line, before it is indented


def parameters(op: Op) -> list[Term]:
    """The operands, under the names that they have in a helper."""
    return [
        Term("i", with_lanes(I64, as_pointer(x.type).lanes), buffer=name)
        if is_memory(x.type)
        else Term(name, x.type)
        for name, x in zip("abc", op.operands, strict=False)
    ]


def types_in(op: Op) -> list[Type]:
    return [*(x.type for x in parameters(op)), *(x.type for x in op.results)]


def lane_of(x: Term, at: object) -> Term:
    element = element_in(x.type)
    return Term(f"LANE({x.text}, {at})" + " != 0" * (element is I1), element)


def as_lane(x: Term) -> str:
    return f"-(i32)({x.text})" if x.type is I1 else x.text


def listed(lanes: Iterable[Term]) -> str:
    """C's initializers may leave inner braces out, so this fits however a vector is held."""
    return f"($T){{{', '.join(map(as_lane, lanes))}}}"


def returning(expression: str) -> str:
    return textwrap.fill(
        f"return {expression};",
        _WIDTH,
        subsequent_indent="    ",
        break_on_hyphens=False,
        break_long_words=False,
    )


def alternatives(choices: Sequence[tuple[str, str]], otherwise: str) -> str:
    """Each choice is a condition of the preprocessor, and statements."""
    if not choices:
        return otherwise
    branches = "#el".join(f"if {condition}\n{body}\n" for condition, body in choices)
    return f"#{branches}#else\n{otherwise}\n#endif"
