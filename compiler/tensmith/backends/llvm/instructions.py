"""The loop dialect's arithmetic as LLVM instructions. No fast-math flag is ever set."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

from tensmith_dialect.attributes import Dense
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Op
from tensmith_dialect.types import BF16, I1, I8, I32, NARROW, Type, element_in, lanes_in, with_lanes

from .text import Body, llvm_type, mangled, scalar_literal, splat_literal, vector_literal

# Without mask registers, LLVM spreads an i1 over so many lanes one lane at a time.
_WIDE_MASK = 16

# (float, signed, unsigned). A name with a dot is an intrinsic.
_ARITHMETIC = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("", "srem", "urem"),
    "fma": ("llvm.fma", "", ""),
    "max": ("llvm.maximum", "llvm.smax", "llvm.umax"),
    "min": ("llvm.minimum", "llvm.smin", "llvm.umin"),
    "neg": ("fneg", "", ""),
    "abs": ("llvm.fabs", "", ""),
    "sqrt": ("llvm.sqrt", "", ""),
    "floor": ("llvm.floor", "", ""),
    "ceil": ("llvm.ceil", "", ""),
    "trunc": ("llvm.trunc", "", ""),
    "round": ("llvm.roundeven", "", ""),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "popcount": ("", "llvm.ctpop", "llvm.ctpop"),
}


def _family(type: Type) -> int:
    return {"float": 0, "signed": 1}.get(element_in(type).kind, 2)


def _predicate(kind: str, type: Type) -> str:
    if element_in(type).is_float:
        return "fcmp une" if kind == "ne" else f"fcmp o{kind}"
    return f"icmp {'' if kind in ('eq', 'ne') else ' su'[_family(type)]}{kind}"


def _splat(body: Body, scalar: str, type: Type) -> str:
    first = body.value(f"insertelement {llvm_type(type)} poison, {scalar}, i64 0")
    both = f"{llvm_type(type)} {first}, {llvm_type(type)} poison"
    return f"shufflevector {both}, <{lanes_in(type)} x i32> zeroinitializer"


def _saturate(body: Body, x: str, source: Type, result: Type) -> str:
    """Floats to integers. LLVM's saturating intrinsic would take a vector apart."""
    new, lanes = element_in(result), lanes_in(source)
    whole = result if new.bits >= 32 else with_lanes(I32, lanes)
    (low, high), floats, integers = new.limits, llvm_type(source), llvm_type(whole)

    def literal(number: int, type: Type) -> str:
        element = element_in(type)
        return splat_literal(scalar_literal(Dense.scalar(number, element).data, element), type)

    if whole != result:  # the floats hold both limits, so each of these is a minimum or a maximum
        for relation, edge in [("ord", 0)] * (low < 0) + [("ogt", low), ("olt", high)]:
            holds = body.value(f"fcmp {relation} {floats} {x}, {literal(edge, source)}")
            choices = f"{floats} {x}, {floats} {literal(edge, source)}"
            x = body.value(f"select <{lanes} x i1> {holds}, {choices}")
        value = body.value(f"fptosi {floats} {x} to {integers}")
        return f"trunc {integers} {value} to {llvm_type(result)}"
    value = body.value(f"fpto{' su'[_family(whole)]}i {floats} {x} to {integers}")
    for relation, edge, instead in ("ole", low, low), ("oge", high + 1, high), ("uno", 0, 0):
        holds = body.value(f"fcmp {relation} {floats} {x}, {literal(edge, source)}")
        choices = f"{integers} {literal(instead, whole)}, {integers} {value}"
        value = body.value(f"select <{lanes} x i1> {holds}, {choices}")
    return f"bitcast {integers} {value} to {integers}"


def _convert(body: Body, x: str, source: Type, result: Type) -> str:
    old, new = element_in(source), element_in(result)
    operand, to = f"{llvm_type(source)} {x}", llvm_type(result)
    if new in NARROW or old in NARROW:
        floats = llvm_type(source if new in NARROW else result)
        half = floats.replace("float", "bfloat" if BF16 in (old, new) else "half")
        first, second = ("fptrunc", "bitcast") if new in NARROW else ("bitcast", "fpext")
        return f"{second} {half} {body.value(f'{first} {operand} to {half}')} to {to}"
    if new is I1:
        return f"{_predicate('ne', source)} {operand}, zeroinitializer"
    if old.is_float and not new.is_float:
        if lanes_in(source) > 1:
            return _saturate(body, x, source, result)
        intrinsic = f"llvm.fpto{' su'[_family(result)]}i.sat.{mangled(result)}.{mangled(source)}"
        return body.call(to, intrinsic, (llvm_type(source), x))
    if new.is_float and not old.is_float:
        return f"{' su'[_family(source)]}itofp {operand} to {to}"
    if old.bits == new.bits:
        return f"bitcast {operand} to {to}"
    narrowing = "fptrunc" if old.is_float else "trunc"
    widening = ("fpext", "sext", "zext")[_family(source)]
    return f"{narrowing if new.bits < old.bits else widening} {operand} to {to}"


@cache
def _arithmetic(name: str, type: Type, count: int) -> tuple[str, tuple[str, ...]]:
    """Most ops are these. Their text with a `{}` for each operand, and what that declares."""
    _check_not_narrow(type)
    body, spelled, opcode = Body({}), llvm_type(type), _ARITHMETIC[name][_family(type)]
    if "." not in opcode:
        return f"{opcode} {spelled} {', '.join(['{}'] * count)}", ()
    call = body.call(spelled, f"{opcode}.{mangled(type)}", *[(spelled, "{}")] * count)
    return call, tuple(body.declarations)


def _check_not_narrow(type: Type) -> None:
    if element_in(type) in NARROW:
        raise CompileError(f"{element_in(type)} has no arithmetic: convert it to f32")


def instruction(body: Body, op: Op, operands: Sequence[str]) -> str:
    """The instruction for an op that has operands, one result and no effect."""
    name, source, result = op.name.removeprefix("loop."), op.operands[0].type, op.result.type
    if name in _ARITHMETIC:
        template, declarations = _arithmetic(name, source, len(operands))
        body.declarations.update(dict.fromkeys(declarations))
        return template.format(*operands)
    typed = [
        f"{llvm_type(value.type)} {text}" for value, text in zip(op.operands, operands, strict=True)
    ]
    match name:
        case "compare":
            _check_not_narrow(source)
            return f"{_predicate(op['kind'], source)} {typed[0]}, {operands[1]}"
        case "select":
            return f"select {', '.join(typed)}"
        case "splat" if source is I1 and lanes_in(result) >= _WIDE_MASK:
            bytes, byte = with_lanes(I8, lanes_in(result)), body.value(f"sext {typed[0]} to i8")
            spread = body.value(_splat(body, f"i8 {byte}", bytes))
            return f"icmp slt {llvm_type(bytes)} {spread}, zeroinitializer"
        case "splat":
            return _splat(body, typed[0], result)
        case "convert":
            return _convert(body, operands[0], source, result)
        case "any" if lanes_in(source) > 1:
            return body.call(
                "i1", f"llvm.vector.reduce.or.{mangled(source)}", (llvm_type(source), operands[0])
            )
        case "bitcast" | "any":
            return f"bitcast {typed[0]} to {llvm_type(result)}"
        case "shuffle" if lanes_in(result) == 1:
            which, lane = divmod(op["lanes"][0], lanes_in(source))
            return f"extractelement {typed[which]}, i64 {lane}"
        case "shuffle":
            picked = f"<{lanes_in(result)} x i32> {vector_literal(op['lanes'], 32)}"
            return f"shufflevector {', '.join(typed)}, {picked}"
    raise CompileError("this target has no such instruction")
