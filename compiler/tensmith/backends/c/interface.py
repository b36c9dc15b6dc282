"""The header: a struct for the inputs and one for the outputs, with a member for each tensor."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tensmith.backends.source.text import comment
from tensmith_dialect.errors import CompileError
from tensmith_dialect.signature import Signature, Tensor
from tensmith_dialect.types import F32, F64, NARROW

from .literals import identifier

# Names that the header of a program called `shm` or `exit` would define, and that C libraries have.
# A function would silently replace the library's own in the whole host.
_LIBRARY_NAMES = {
    *(f"{x}_open" for x in ("dbm", "fts", "fts64", "iconv", "mq", "pidfd", "sem", "shm")),
    *("aio_error", "argp_error", "gai_error", "posix_close", "svc_run", "EXIT_SUCCESS"),
}


def check_prefix(name: str) -> None:
    own = {f"{name}_{x}" for x in ("open", "run", "close", "error")} | {f"{name.upper()}_SUCCESS"}
    if taken := own & _LIBRARY_NAMES:
        raise CompileError(
            f"the name '{name}' would define {min(taken)}, which belongs to the C library: "
            "give another with --name"
        )


def members(tensors: Sequence[Tensor], stem: str) -> list[str]:
    """Names that need no change choose first, so that `x` never stands for the tensor `X`."""
    given, names = [tensor.name for tensor in tensors], dict[int, str]()
    for at in sorted(range(len(given)), key=lambda x: identifier(given[x], stem, ()) != given[x]):
        names[at] = identifier(given[at], stem, names.values())
    return [names[at] for at in range(len(given))]


def _element(tensor: Tensor) -> str:
    element = tensor.type.stored.element.part
    if element in (F32, F64):
        return "float" if element is F32 else "double"
    return f"{'' if element.kind == 'signed' else 'u'}int{8 * element.bytes}_t"


def _remarks(tensor: Tensor) -> Iterator[str]:
    type = tensor.type
    if type.element in NARROW or tensor.encoding:
        yield f"as the bits of {tensor.encoding or type.element}"
    if type.element.is_complex:
        yield "with each real part before its imaginary one"
    if type.element.kind == "bool":
        yield "as 0 and 1"
    if type.stored != type:
        yield f"as a {type.stored}"
    if tensor.size is not None:
        yield f"which is {tensor.size}"
    if tensor.seed:
        yield "a seed"


def _member(tensor: Tensor, name: str, is_const: bool, remark: str) -> Iterator[str]:
    described = ", ".join(filter(None, [str(tensor.type), *_remarks(tensor), remark]))
    yield from comment(f"'{tensor.name}': {described}").splitlines()
    shape = f" int64_t shape[{tensor.type.rank}];" * (tensor.type.rank > 0)
    yield f"struct {{ {'const ' * is_const}{_element(tensor)} *data;{shape} }} {name};"


def _struct(name: str, lines: Sequence[str]) -> str:
    body = "".join(f"    {line}\n" for line in lines or ["char none;"])
    return f"typedef struct {{\n{body}}} {name};"


def structs(signature: Signature, name: str) -> str:
    inputs, outputs = members(signature.inputs, "input"), members(signature.outputs, "output")
    taken, given = list[str](), list[str]()
    for tensor, member in zip(signature.inputs, inputs, strict=True):
        remark = "" if tensor.donate is None else f"donated to {outputs[tensor.donate]}"
        taken += _member(tensor, member, tensor.donate is None, remark)
    remarks = dict.fromkeys(signature.open_outputs, "whose data must be null: the run sizes it")
    remarks |= {at: f"left in {inputs[donor]}" for at, donor in signature.donors.items()}
    for at, (tensor, member) in enumerate(zip(signature.outputs, outputs, strict=True)):
        given += _member(tensor, member, False, remarks.get(at, ""))
    return f"{_struct(f'{name}_inputs', taken)}\n\n{_struct(f'{name}_outputs', given)}"
