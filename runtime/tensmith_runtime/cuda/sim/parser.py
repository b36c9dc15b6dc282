"""PTX text to kernels, variables and instructions. What an instruction means is not known here."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field

import numpy as np

from tensmith_dialect.errors import CompileError, Location

from .types import TYPES, Type


@dataclass(frozen=True, slots=True)
class Address:
    base: str | int
    offset: int


@dataclass(frozen=True, slots=True)
class FloatBits:
    """A literal like 0f3F800000."""

    value: int
    bits: int


# A string is a name, after a `!` if it is negated. A tuple is `{a, b}` or `a|b`.
Scalar = str | int | float | FloatBits
Operand = Scalar | Address | tuple[Scalar, ...]


@dataclass(frozen=True, slots=True)
class Scope:
    """What a pair of braces declares. `%r<8>` is kept under its prefix, with its count."""

    outer: Scope | None = None
    registers: dict[str, Type] = field(default_factory=dict)
    ranges: dict[str, tuple[Type, int]] = field(default_factory=dict)
    labels: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Instruction:
    line: int
    guard: str | None
    mnemonic: str
    operands: tuple[Operand, ...]
    scope: Scope

    @property
    def opcode(self) -> str:
        return self.mnemonic.partition(".")[0]


@dataclass(frozen=True, slots=True)
class Variable:
    name: str
    space: str
    size: int | None  # None for an `.extern` array, whose size the launch gives
    alignment: int
    initial: bytes = b""


@dataclass
class Kernel:
    name: str
    parameters: list[Variable]
    bounds: dict[str, tuple[int, ...]]  # maxntid, reqntid and the like
    variables: list[Variable] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)


@dataclass
class Module:
    source: str
    architecture: int = 0
    variables: list[Variable] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)

    def location(self, line: int) -> Location:
        text = self.source.split("\n", line)[line - 1]
        return Location("<ptx>", line, len(text) - len(text.lstrip()) + 1, self.source)


_NAME = r"[A-Za-z_$%][\w$]*"
_IGNORED = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?\*/', re.DOTALL)
_STATEMENT = re.compile(
    rf"""\s*(?:
      (?P<label>{_NAME})\s*:(?!:)
    | (?P<instruction>(?:@(?P<guard>!?{_NAME})\s+)?(?P<mnemonic>[a-z][\w.:]*)(?P<operands>[^;]*));
    | (?P<brace>[{{}}])
    | (?P<debug>\.(?:version|file|loc)\b[^\n]*|\.section\b[^{{]*\{{[^}}]*\}}|\.pragma\b[^;]*;)
    | (?P<target>\.target\s+sm_(?P<architecture>\d+)[^\n]*)
    | (?P<addresses>\.address_size\s+64)
    | (?P<entry>(?:\.(?:visible|weak)\s+)?\.entry\s+(?P<name>{_NAME})\s*
        (?:\((?P<parameters>[^)]*)\))?(?P<bounds>[^{{;]*)\{{)
    | (?P<registers>\.reg\s*\.(?P<type>\w+)\s+(?P<names>[^;]*));
    | (?P<variable>(?:\.(?:visible|weak|extern)\s+)*\.(?:global|const|shared|local)\b[^;]*);
    | (?P<unknown>\S+)
    )""",
    re.VERBOSE,
)
_VARIABLE = re.compile(
    rf"(?P<words>(?:\.\w+\s*(?:\d+\s+)?)+)(?P<name>{_NAME})\s*(?P<shape>(?:\[\d*\])*)"
    r"\s*(?:=(?P<initial>.*))?",
    re.DOTALL,
)
_OPERAND = re.compile(r"\s*(\{[^{}]*\}|\[[^\[\]]*\]|[^,{}\[\]]+?)\s*(?:,|$)")
_IS_NAME = re.compile(rf"!?{_NAME}(?:\.[xyz])?").fullmatch
_BOUNDS = ("maxntid", "reqntid", "minnctapersm", "maxnreg")


def _scalar(text: str) -> Scalar:
    text = text.strip()
    if _IS_NAME(text):
        return text
    try:
        if bits := {("0f", 10): 32, ("0d", 18): 64}.get((text[:2].lower(), len(text))):
            return FloatBits(int(text[2:], 16), bits)
        if "." in text:
            return float(text)
        return int(text.removesuffix("U"), 8 if re.match(r"-?0\d", text) else 0)
    except ValueError:
        raise CompileError(f"cannot read the operand '{text}'") from None


def _operand(text: str) -> Operand:
    if text[0] == "{":
        return tuple(map(_scalar, text[1:-1].split(",")))
    if "|" in text:
        return tuple(map(_scalar, text.split("|")))
    if text[0] != "[" and "+" not in text:
        return _scalar(text)
    first, _, second = text.strip("[]").partition("+")
    base, offset = _scalar(first), _scalar(second or "0")
    if not isinstance(base, str | int) or not isinstance(offset, int):
        raise CompileError(f"cannot read the address '{text}'")
    return Address(base, offset)


def _operands(text: str) -> tuple[Operand, ...]:
    operands, at, text = [], 0, text.strip()
    while at < len(text):
        if not (match := _OPERAND.match(text, at)):
            raise CompileError(f"cannot read the operands '{text}'")
        operands.append(_operand(match[1]))
        at = match.end()
    return tuple(operands)


def literal_bits(literal: int | float | FloatBits, type: Type) -> int:
    """The bits that a literal has as an operand of `type`."""
    if isinstance(literal, FloatBits):
        if literal.bits == type.bits:
            return literal.value
        raw = np.array(literal.value, f"u{literal.bits // 8}")
        literal = float(raw.view(f"f{raw.itemsize}"))
    if type.name in ("f32", "f64"):
        with np.errstate(over="ignore"):
            return int(np.array(literal, type.dtype).view(f"u{type.bytes}"))
    if isinstance(literal, float):
        raise CompileError(f"a floating-point literal is no .{type.name}")
    return int(literal != 0) if type.bits == 1 else literal % (1 << type.bits)


def _variable(text: str) -> Variable:
    match = _VARIABLE.fullmatch(text.strip())
    words = re.findall(r"\w+", match["words"]) if match else []
    type = next((TYPES[word] for word in words if word in TYPES), None)
    known = {"visible", "weak", "extern", "param", "ptr", "align", *TYPES}
    spaces = [word for word in words if word not in known and not word.isdigit()]
    if not match or not type or not set(spaces) <= {"global", "const", "shared", "local"}:
        raise CompileError(f"cannot read the declaration '{text.strip()[:80]}'")
    initial = b""
    if match["initial"]:
        values = [_scalar(value) for value in re.findall(r"[^\s,{}]+", match["initial"])]
        numbers = [literal_bits(value, type) for value in values if not isinstance(value, str)]
        if len(numbers) < len(values):
            raise CompileError("the simulator knows only numbers as initializers")
        initial = np.array(numbers, f"<u{type.bytes}").tobytes()
    extents = re.findall(r"\[(\d*)\]", match["shape"])
    size = len(initial) if "" in extents else type.bytes * math.prod(map(int, extents))
    space = "param" if "param" in words else spaces[0]
    if len(initial) > size or ("extern" in words and space != "shared"):
        raise CompileError(f"{match['name']} has no storage for its contents")
    align = re.search(r"\.align\s+(\d+)", match["words"])
    alignment = int(align[1]) if align else type.bytes
    return Variable(match["name"], space, None if "extern" in words else size, alignment, initial)


def _kernel(match: re.Match[str]) -> Kernel:
    parameters = [_variable(p) for p in (match["parameters"] or "").split(",") if p.strip()]
    bounds = {
        name: tuple(map(int, re.findall(r"\d+", numbers)))
        for name, numbers in re.findall(r"\.(\w+)([^.]*)", match["bounds"])
    }
    if unknown := set(bounds).difference(_BOUNDS):
        raise CompileError(f"the simulator does not know .{min(unknown)}")
    return Kernel(match["name"], parameters, bounds)


def _declare(scope: Scope, type: str, names: str) -> None:
    if type not in TYPES:
        raise CompileError(f"the simulator has no registers of type .{type}")
    for name, count in re.findall(rf"({_NAME})(?:<(\d+)>)?", names):
        if count:
            scope.ranges[name] = TYPES[type], int(count)
        else:
            scope.registers[name] = TYPES[type]


def _statement(
    match: re.Match[str], line: int, module: Module, scope: Scope | None
) -> Scope | None:
    """Adds a statement to the module, and gives the scope of the next one."""
    match match.lastgroup, scope:
        case "instruction", Scope() as inside:
            operands = _operands(match["operands"])
            instruction = Instruction(line, match["guard"], match["mnemonic"], operands, inside)
            module.kernels[-1].instructions.append(instruction)
        case "label", Scope() as inside:
            inside.labels[match["label"]] = len(module.kernels[-1].instructions)
        case "registers", Scope() as inside:
            _declare(inside, match["type"], match["names"])
        case "brace", Scope() as inside:
            return Scope(inside) if match["brace"] == "{" else inside.outer
        case "entry", None:
            module.kernels.append(_kernel(match))
            return Scope()
        case "variable", _:
            owner = module if scope is None else module.kernels[-1]
            owner.variables.append(_variable(match["variable"]))
        case "target", None:
            module.architecture = int(match["architecture"])
        case "debug" | "addresses", _:
            pass
        case _:
            raise CompileError("the simulator does not know this statement")
    return scope


def parse(source: str) -> Module:
    text = _IGNORED.sub(lambda ignored: " " + "\n" * ignored[0].count("\n"), source).rstrip()
    module, scope, line, counted = Module(source), None, 1, 0
    for match in _STATEMENT.finditer(text):
        start = match.start(match.lastgroup or 0)
        line, counted = line + text.count("\n", counted, start), start
        try:
            scope = _statement(match, line, module, scope)
        except CompileError as error:
            raise CompileError(error.message, module.location(line)) from None
    if scope is not None:
        raise CompileError(f"{module.kernels[-1].name} has no closing brace", module.location(line))
    return module
