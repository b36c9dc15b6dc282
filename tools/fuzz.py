"""Fuzzes a reader with atheris: python tools/fuzz.py {text,lower,saved} FOLDER [libFuzzer's flags].

FOLDER keeps the corpus between runs. Anything but a `tensmith.Error` is a finding. The first input
of each kind goes to FOLDER/findings with its traceback, and the run goes on.

`text` also checks that an accepted module prints as text that parses to the same. `lower` takes
such a module on to machine code. `saved` changes a saved program and then makes its checksum
right again, and loads it short of linking: its machine code has to be trusted.
"""

from __future__ import annotations

import gc
import json
import os
import random
import re
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType
from typing import Any

import atheris

from tensmith_dialect.builder import Builder
from tensmith_dialect.errors import Error
from tensmith_dialect.ir import Block, Function, Module, Port, Value, default_outputs
from tensmith_dialect.text.parser import parse
from tensmith_dialect.text.printer import print_module
from tensmith_runtime import Executable, saved, tables
from tensmith_runtime.gpu.call import resolve
from tensmith_runtime.saved import container, encoding

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))
os.environ["TENSMITH_CACHE_SIZE"] = "0"

_TOKEN = re.compile(r"[0-9]+|[\w.%@$#]+|\s+|.")
_NUMBERS = [0, 1, 2, 3, -1, -2, 8, 9, 64, 65, 2**31 - 1, 2**31, 2**32, 2**62, 2**63 - 1, -(2**63)]
_WORDS = ['""', "?", "nan", "1e999", "0.5", "[]", "{}", "true", '"N"', '"N*N"', '"0-N"', "é", "\0"]
_VALUES = [*_NUMBERS, 2**64, None, True, 0.5, "", "x", [], {}, {"@": "tuple", "of": []}]


def programs() -> Iterator[str]:
    """The repository's short programs, and one for each use of an op in the op table."""
    from tests.ops.cases import CASES

    for folder in ("benchmarks", "examples", "tests"):
        yield from (
            x.read_text() for x in (ROOT / folder).rglob("*.mlir") if x.stat().st_size < 2000
        )
    for use in {(x.op, str(x.attributes)): x for case in CASES for x in case.uses}.values():
        builder, arguments = Builder(), [Value(x.type(use.element)) for x in use.operands]
        results = use.build(builder, arguments)
        builder.create("func.return", results)
        ports = tuple(Port(f"x{at}") for at in range(len(arguments)))
        body = Block(arguments, builder.ops)
        yield str(Module({"main": Function("main", body, ports, default_outputs(len(results)))}))


def text_seeds() -> Iterator[bytes]:
    import tensmith

    for at, text in enumerate(programs()):
        yield text.encode()
        try:
            if at % 8 == 0:
                yield print_module(parse(text), generic=True).encode()
            if at % 8 == 1:
                yield str(tensmith.run_passes(parse(text), "inline,plan,decompose,fuse")).encode()
        except Error:
            continue  # its sizes do not follow from its arguments


def mutate_text(data: bytes, limit: int, seed: int) -> bytes:
    """Changed bytes mostly end in the lexer, so most changes are to whole tokens."""
    chance = random.Random(seed)
    text = data.decode(errors="replace")
    pieces = text.splitlines(True) if chance.random() < 0.1 else _TOKEN.findall(text)
    if chance.random() < 0.15 or not text.strip():
        return atheris.Mutate(data, limit)
    places = [at for at, piece in enumerate(pieces) if piece.strip()]
    numbers = [at for at in places if pieces[at].isdigit() and pieces[at - 1] not in "fi"]
    if numbers and chance.random() < 0.5:
        pieces[chance.choice(numbers)] = str(chance.choice(_NUMBERS))
    else:
        at = chance.choice(places)
        alike = [piece for piece in pieces if piece[0] == pieces[at][0]]
        pieces[at] = chance.choice(chance.choice([[""], [pieces[at] * 2], pieces, alike, _WORDS]))
    return "".join(pieces).encode()[:limit]


def read_text(data: bytes) -> None:
    module = parse(data.decode(errors="surrogateescape"))
    printed, generic = str(module), print_module(module, generic=True)
    try:
        again = parse(printed), parse(generic)
    except Error as error:
        raise AssertionError(f"what is printed does not parse: {error}") from None
    assert str(again[0]) == printed, "the text changes when it is printed again"


def lower_text(data: bytes) -> None:
    from tensmith.backends.llvm.codegen import generate
    from tensmith.backends.registry import source_of
    from tensmith.driver import lower_module
    from tensmith.options import Options

    options = Options("default", "sm_80" if len(data) % 4 == 0 else None)
    lowered = lower_module(parse(data.decode(errors="surrogateescape")), options)
    generate(source_of(lowered, options.target), options.target, assembly=True)


def saved_seeds() -> Iterator[bytes]:
    from tests.runtime.saved.programs import compiled

    for device in ("cpu", "cuda-sim"):
        executable = compiled(device).executable
        manifest = json.loads(encoding.encode(executable)[0])
        yield json.dumps(manifest | {"plan": {}}, separators=(",", ":")).encode()


def _places(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def mutate_manifest(data: bytes, limit: int, seed: int) -> bytes:
    chance = random.Random(seed)
    try:
        manifest = json.loads(data)
        places = list(_places(manifest))
        (owner, key), (other, other_key) = chance.choice(places), chance.choice(places)
    except (IndexError, RecursionError, ValueError):
        return atheris.Mutate(data, limit)
    if (kind := chance.random()) < 0.05:
        return atheris.Mutate(data, limit)
    if kind < 0.2:
        del owner[key]
    elif kind < 0.4:
        owner[key] = json.loads(json.dumps(other[other_key]))
    else:
        owner[key] = chance.choice(_NUMBERS if type(owner[key]) is int and kind < 0.8 else _VALUES)
    return json.dumps(manifest, separators=(",", ":")).encode()[:limit]


def _use(executable: Executable) -> None:
    """What loading and a first call ask of it."""
    signature = executable.signature
    repr([(x.name, x.type, x.shape, x.dtype) for x in (*signature.inputs, *signature.outputs)])
    [str(executable.failure(at + 1)) for at in range(len(executable.launches))]
    if executable.device == "cpu":
        tables.describe(
            executable, [len(executable.objects[x.kernel]) for x in executable.launches], 2
        )
    else:
        resolve(executable, dict.fromkeys(signature.derivations, 3), lambda launch: 2**31 - 1)


def read_saved(data: bytes) -> None:
    """`data` is the manifest. One in eight also has a byte of the header or the table changed."""
    from tests.runtime.saved.programs import compiled

    sections = encoding.encode(compiled("cuda-sim" if b"nvptx" in data else "cpu").executable)[1]
    pieces = [*map(bytes, container.pieces_holding(data, sections))][:-1]
    body = bytearray(b"".join(pieces))
    if (seed := sum(data)) % 8 == 0:
        body[8 + seed // 8 % (16 * len(sections) + 32)] = len(data) % 256
    with tempfile.NamedTemporaryFile() as file:
        file.writelines(container.checksummed([bytes(body)]))
        file.flush()
        _use(saved.read(file.name))


READERS = {
    "text": (text_seeds, mutate_text, read_text),
    "lower": (text_seeds, mutate_text, lower_text),
    "saved": (saved_seeds, mutate_manifest, read_saved),
}


def recording(read: Callable[[bytes], None], findings: Path) -> Callable[[bytes], None]:
    def attempt(data: bytes) -> None:
        try:
            read(data)
        except Error as error:
            str(error)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            path = findings / f"{type(error).__name__}-{Path(place.filename).stem}-{place.lineno}"
            if not path.exists():
                path.write_bytes(data)
                path.with_suffix(".log").write_text(traceback.format_exc(), errors="replace")
                print(f"finding: {path}", file=sys.stderr)

    return attempt


def instrument() -> None:
    """Function by function, since atheris's import hook sees nothing of an editable install."""
    for function in [x for x in gc.get_objects() if isinstance(x, FunctionType)]:
        if (function.__module__ or "").startswith(("tensmith_dialect", "tensmith_runtime")):
            atheris.instrument_func(function)


def main() -> None:
    if len(sys.argv) < 3 or sys.argv[1] not in READERS:
        sys.exit(__doc__)
    seeds, mutate, read = READERS[sys.argv[1]]
    corpus, findings = Path(sys.argv[2], "corpus"), Path(sys.argv[2], "findings")
    findings.mkdir(parents=True, exist_ok=True)
    if not corpus.exists():
        corpus.mkdir()
        for at, seed in enumerate(seeds()):
            (corpus / f"seed-{at}").write_bytes(seed)
    instrument()
    warnings.simplefilter("error")
    flags = [f"-artifact_prefix={findings}/", "-timeout=60", "-max_len=16384", *sys.argv[3:]]
    atheris.Setup(
        [sys.argv[0], str(corpus), *flags], recording(read, findings), custom_mutator=mutate
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main()
