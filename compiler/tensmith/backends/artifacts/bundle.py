"""Writes a GPU Executable as files that a host in any language can launch.

`launch.schema.json`, beside this file, defines the manifest and what a host does with each field.
"""

from __future__ import annotations

import importlib.resources
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tensmith_dialect import sizes
from tensmith_dialect.conditions import Condition
from tensmith_dialect.details import Word, pieces_of
from tensmith_dialect.errors import Location
from tensmith_dialect.signature import Signature, Tensor, observed_name
from tensmith_dialect.sizes import Call, Size
from tensmith_dialect.types import Array
from tensmith_runtime import instructions as host
from tensmith_runtime.executable import ALIGNMENT, Buffer, Executable, Launch
from tensmith_runtime.gpu.driver import TENSOR_ALIGNMENT

from .constants import laid_out, pieces_of_constants
from .folder import publish

# Version 2 knows only PTX and counted loops. What it can describe is still written in it, so that
# the hosts that were written for it keep working.
VERSION, EARLIER_VERSION = 3, 2
MANIFEST, SCHEMA = "launch.json", "launch.schema.json"
_CONSTANTS, _FAULTS, _FAULTS_VERSION = "constants.bin", "faults.json", 1


@dataclass(frozen=True)
class Code:
    """The part of a bundle that depends on its language."""

    files: Mapping[str, tuple[str, bytes]]  # each one's name and contents, by its key in `files`
    kernel: Callable[[Launch], Mapping[str, Any]] = lambda launch: {}  # its further fields
    fields: Mapping[str, Any] = field(default_factory=dict)  # of the manifest itself
    # Of a kernel's bytes of shared memory, those that the launch has to give it.
    dynamic_part: Callable[[int], int] = lambda shared_bytes: 0
    stale: Sequence[str] = ()  # files that an earlier bundle may have left


def write_bundle(executable: Executable, code: Code, directory: Path) -> list[Path]:
    """Writes the code, the constants, `launch.json` and its schema, and gives their paths. A
    failure leaves `directory` as it was."""
    faults = {"version": _FAULTS_VERSION, "faults": _details(executable)}
    files: dict[str, Sequence[bytes | memoryview]] = {
        **{name: [contents] for name, contents in code.files.values()},
        _CONSTANTS: [*pieces_of_constants(executable.constants)],
        **({_FAULTS: [_spell(faults).encode(), b"\n"]} if faults["faults"] else {}),
        SCHEMA: [(importlib.resources.files(__package__) / SCHEMA).read_bytes()],
        MANIFEST: [_spell(_manifest(executable, code)).encode(), b"\n"],
    }
    return publish(files, directory, stale=[*code.stale, _FAULTS])


def _spell(value: Any, depth: int = 0) -> str:
    """JSON with a line for each tensor, size, guard, kernel and launch."""
    if isinstance(value, dict) and depth < 2:
        lines, ends = [f'"{key}": {_spell(item, depth + 1)}' for key, item in value.items()], "{}"
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        lines, ends = [json.dumps(item) for item in value], "[]"
    else:
        return json.dumps(value)
    indent = "\n" + "  " * depth
    return ends[0] + ",".join(f"{indent}  {line}" for line in lines) + indent + ends[1]


def _manifest(executable: Executable, code: Code) -> dict[str, Any]:
    signature, launches = executable.signature, executable.launches
    temporaries = executable.temporaries
    numbers = {buffer: at for at, buffer in enumerate(temporaries)}
    read = _sizes_in_inputs(executable) if "ptx" in code.files else None
    return {
        "$schema": SCHEMA,
        "version": VERSION if read is None else EARLIER_VERSION,
        "target": executable.target,
        "files": {**{key: name for key, (name, _) in code.files.items()}, "constants": _CONSTANTS},
        **code.fields,
        "inputs": [_tensor(input) for input in signature.inputs],
        "outputs": [
            _tensor(output)
            | ({"donor": signature.donors[at]} if at in signature.donors else {})
            | ({"allocated": True} if at in signature.open_outputs else {})
            for at, output in enumerate(signature.outputs)
        ],
        "sizes": _sizes(signature) + (read or []),
        "guards": _guards(signature),
        "constants": _constants(executable.constants),
        "workspace": {
            "bytes": _tree(executable.workspace_bytes),
            "alignment": ALIGNMENT,
            "tensors": [{"offset": _tree(b.offset), "bytes": _tree(b.bytes)} for b in temporaries],
        },
        "status": {
            "type": "int32_t",
            "bytes": 4,
            "alignment": 4,
            "faults": [
                {"code": number, "message": _located(launch.fault, launch.location)}
                for number, launch in enumerate(launches, 1)
                if launch.fault
            ],
        },
        "zero": ["status"],
        "kernels": [_kernel(x, code) for x in {x.kernel: x for x in launches}.values()],
        "launches": [_launch(launch, numbers, code) for launch in launches],
        **(
            {"program": _instructions(executable.instructions, numbers)}
            if read is None
            else {"loops": [_loop(loop, numbers) for loop in executable.loops]}
        ),
    }


def _details(executable: Executable) -> list[dict[str, Any]]:
    """They have a file of their own, since a host may hold the manifest to an earlier schema."""

    def piece(x: str | Word) -> Any:
        if isinstance(x, str):
            return x
        return {"word": x.at, "type": "int64_t" if x.is_signed else "uint64_t"}

    temporaries = executable.temporaries
    return [
        {
            "code": number,
            "tensor": temporaries.index(launch.buffers[-1]),
            "message": [
                piece(x) for x in (_located("", launch.location), *pieces_of(details)) if x
            ],
        }
        for number, launch in enumerate(executable.launches, 1)
        if (details := launch.details) is not None
    ]


def _tree(size: Size) -> Any:
    if isinstance(size, int):
        return size
    terms = [
        _apply("mul", [*([] if scale == 1 and atoms else [scale]), *map(_atom, atoms)])
        for atoms, scale in size.terms
    ]
    return _apply("add", terms)


def _atom(atom: str) -> Any:
    if isinstance(atom, Call):
        return _apply(atom.function, [_tree(atom.left), _tree(atom.right)])
    return atom


def _apply(op: str, arguments: Sequence[Any]) -> Any:
    return arguments[0] if len(arguments) == 1 else {"op": op, "args": arguments}


def _sizes(signature: Signature) -> list[dict[str, Any]]:
    """What a host reads off the arguments, and then the sizes that follow from that."""
    observed = [
        {"name": observed_name(position, axis), "input": position, "axis": axis}
        for position, axis in signature.observed
    ]
    return [*observed, *({"name": n, "value": _tree(s)} for n, s in signature.derivations.items())]


def _sizes_in_inputs(executable: Executable) -> list[dict[str, Any]] | None:
    """More entries for `sizes`, if all that its instructions do between launches is to read counts
    from inputs. An earlier host can do that before the call."""
    signature, observed, values = executable.signature, dict[str, int](), dict[str, Size]()
    for each in executable.instructions:
        match each:
            case host.Read(name, Buffer("input", at)) if at not in signature.donors.values():
                observed[observed_name(at, None)] = at
                values[name] = sizes.symbol(observed_name(at, None))
            case host.Assign(names, given):
                values |= zip(names, [sizes.substitute(x, values) for x in given], strict=True)
            case _ if not isinstance(each, host.Run):
                return None
    read = [{"name": name, "input": at, "axis": None} for name, at in observed.items()]
    return [*read, *({"name": name, "value": _tree(size)} for name, size in values.items())]


def needs_new_host(executable: Executable) -> bool:
    return _sizes_in_inputs(executable) is None


def _guards(signature: Signature) -> list[dict[str, Any]]:
    locations = {guard.condition: guard.location for guard in signature.guards}
    return [_guard(check, locations.get(check)) for check in signature.checks]


def _guard(check: Condition, location: Location | None) -> dict[str, Any]:
    return {
        "left": _tree(check.left),
        "relation": check.relation,
        "right": _tree(check.right),
        "message": _located(check.reason, location),
    }


def _located(message: str, location: Location | None) -> str:
    return message if location is None else f"{location}: {message}"


def _tensor(tensor: Tensor) -> dict[str, Any]:
    return {
        "name": tensor.name,
        "element": tensor.type.stored.element.name,
        "shape": [_tree(size) for size in tensor.type.stored.shape],
        "bytes": _tree(tensor.type.bytes),
        "alignment": TENSOR_ALIGNMENT,
    }


def _constants(arrays: Sequence[Array]) -> dict[str, Any]:
    offsets, end = laid_out(arrays)
    tensors = [{"offset": at, "bytes": x.nbytes} for at, x in zip(offsets, arrays, strict=True)]
    return {"bytes": end, "alignment": ALIGNMENT, "tensors": tensors}


def _kernel(launch: Launch, code: Code) -> dict[str, Any]:
    return {
        "name": launch.kernel,
        "parameters": ["void*"] * len(launch.buffers) + ["int64_t"] * len(launch.sizes),
        "static_shared_bytes": launch.shared_bytes - code.dynamic_part(launch.shared_bytes),
        **code.kernel(launch),
    }


def _pointer(buffer: Buffer, numbers: Mapping[Buffer, int]) -> dict[str, Any]:
    return {"buffer": buffer.kind, "index": numbers.get(buffer, buffer.index)}


def _loop(loop: host.Loop, numbers: Mapping[Buffer, int]) -> dict[str, Any]:
    return {
        "count": _pointer(loop.count, numbers),
        "start": loop.start,
        "stop": loop.stop,
        "inner": loop.inner,
        "rotations": [[numbers[buffer] for buffer in rotation] for rotation in loop.rotations],
    }


def _instructions(
    program: Sequence[host.Instruction], numbers: Mapping[Buffer, int]
) -> list[dict[str, Any]]:
    def spell(instruction: host.Instruction) -> dict[str, Any]:
        pointers = [_pointer(buffer, numbers) for buffer in host.buffers_in(instruction)]
        match instruction:
            case host.Run(launch):
                return {"launch": launch}
            case host.Repeat(body, index, steps):
                count = None if steps is None else _tree(steps)
                return {"repeat": [*map(spell, body)], "index": index, "steps": count}
            case host.Continue():
                return {"continue_if": pointers[0]}
            case host.Branch(_, then, otherwise):
                return {
                    "if": pointers[0],
                    "then": [*map(spell, then)],
                    "else": [*map(spell, otherwise)],
                }
            case host.Rotate():
                return {"rotate": pointers}
            case host.Read(name):
                return {"read": pointers[0], "name": name}
            case host.Assign(names, values):
                return {"assign": dict(zip(names, map(_tree, values), strict=True))}
            case host.Allocate(_, length):
                return {"allocate": pointers[0], "bytes": _tree(length)}
            case host.Check(guard):
                return {"check": _guard(guard.condition, guard.location)}

    return [*map(spell, program)]


def _launch(launch: Launch, numbers: Mapping[Buffer, int], code: Code) -> dict[str, Any]:
    buffers = [_pointer(buffer, numbers) for buffer in launch.buffers]
    return {
        "kernel": launch.kernel,
        "grid": [_tree(launch.tasks), 1, 1],
        "block": [launch.threads, 1, 1],
        "dynamic_shared_bytes": code.dynamic_part(launch.shared_bytes),
        "arguments": [*buffers, *({"value": _tree(size)} for size in launch.sizes)],
    }
