"""Measures the worst error of the vector math in ulps, and fails if one exceeds its bound.

A function of one f32 takes every `--stride`-th bit pattern. The others take random inputs. The
oracle is float64 for f32, and long double or mpmath for f64.

That oracle would take hours for all 2^32 inputs. With `--all`, a compiled program compares each
result with the f64 function's, and the oracle takes the blocks of inputs in which that is worst.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import click
import numpy as np
from mpmath import mp

import tensmith
from tensmith.audit.subnormals import LEAST_NORMAL, is_subnormal
from tensmith.loop.math import FUNCTIONS
from tensmith_dialect.ops import definition_of
from tensmith_dialect.types import Array

DTYPES = {"f32": np.float32, "f64": np.float64}
_CHUNK = 1 << 15
# The greatest error in each chunk of bit patterns, as `ulp_errors` measures it.
_SCREEN = """
func.func @main(%first: tensor<[N]x1xui32>) -> tensor<[N]xf64> {
  %offset = graph.iota {axis = 1} : tensor<1xCHUNKxui32>
  %bits = graph.add %first, %offset
  %x = graph.bitcast %bits {to = f32}
  %wide = graph.cast %x {to = f64}
  %y = graph.OP %x ATTRIBUTES
  %exact = graph.OP %wide ATTRIBUTES
  %got = graph.cast %y {to = f64}
  %exact_bits = graph.bitcast %exact {to = i64}
  %exponent = graph.and %exact_bits, 9218868437227405312
  %power = graph.bitcast %exponent {to = f64}
  %normal = graph.max %power, 1.1754943508222875e-38
  %difference = graph.sub %got, %exact
  %distance = graph.abs %difference
  %relative = graph.div %distance, %normal
  %ulps = graph.mul %relative, 8388608.0
  %rounded = graph.cast %exact {to = f32}
  %overflows = graph.is_inf %rounded
  %same = graph.compare %y, %rounded {kind = "eq"}
  %is_edge = graph.and %overflows, %same
  %size = graph.select %is_edge, 0.0, %ulps
  %got_bits = graph.bitcast %got {to = i64}
  %signs = graph.xor %got_bits, %exact_bits
  %wrong_sign = graph.compare %signs, 0 {kind = "lt"}
  %signed = graph.select %wrong_sign, inf, %size
  %got_nan = graph.is_nan %y
  %exact_nan = graph.is_nan %exact
  %both_nan = graph.and %got_nan, %exact_nan
  %error = graph.select %both_nan, 0.0, %signed
  %worst = graph.reduce %error {kind = "max", axes = [1], keepdims = false, block = CHUNK}
  return %worst
}
""".replace("CHUNK", str(_CHUNK))


def _special(name: str, x: Array) -> Array:
    """erf or erfc. Beyond 40 both are constant in f64, and mpmath would labour."""
    x = np.clip(x, -40, 40)
    if x.dtype == np.float64:
        return np.fromiter(map(getattr(math, name), x.tolist()), x.dtype, len(x))
    result = np.where(name == "erf", x, 1 - x)  # right for zeros and NaN
    with mp.workprec(80):
        for at in np.flatnonzero(abs(x) > 0):
            top, bottom = x[at].as_integer_ratio()
            y = getattr(mp, name)(mp.mpf(top) / bottom)
            result[at] = np.ldexp(np.longdouble(int(y.man * mp.sign(y))), y.exp)
    return result


def _gated(x: Array, gate: Array) -> Array:
    return np.where(x == -np.inf, -0.0, x * gate)


def _sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-x))


def _gelu_tanh(x: Array) -> Array:
    wide = x.dtype.type
    return _gated(x, _sigmoid(np.sqrt(2 / np.arctan(wide(1))) * (x + wide("0.044715") * x * x * x)))


_ORACLES: dict[str, Callable[..., Array]] = {
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "tan2")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sinh", "cosh", "tanh")},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "pow": np.power,
    "rem": np.fmod,
    "erf": lambda x: _special("erf", x),
    "sigmoid": _sigmoid,
    "silu": lambda x: _gated(x, _sigmoid(x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "gelu": lambda x: _gated(x, _special("erfc", -x / np.sqrt(x.dtype.type(2))) / 2),
    "gelu_tanh": _gelu_tanh,
}


@dataclass(frozen=True)
class Case:
    name: str
    op: str
    attributes: str = ""

    @property
    def arity(self) -> int:
        return len(definition_of(f"graph.{self.op}").operands)

    def module(self, element: str) -> tensmith.Module:
        type, names = f"tensor<[N]x{element}>", ["%x", "%y"][: self.arity]
        return tensmith.parse(
            f"func.func @main({', '.join(f'{name}: {type}' for name in names)}) -> {type} {{\n"
            f"  %result = graph.{self.op} {', '.join(names)} {self.attributes}\n"
            f"  return %result\n}}"
        )

    def exact(self, *operands: Array) -> Array:
        wide = np.float64 if operands[0].dtype == np.float32 else np.longdouble
        oracle = _ORACLES.get(self.name) or getattr(np, self.name)
        with np.errstate(all="ignore"):
            return oracle(*(operand.astype(wide) for operand in operands))


CASES = {name: Case(name, name) for name in FUNCTIONS}
CASES["rsqrt"] = Case("rsqrt", "rsqrt")
CASES["gelu_tanh"] = Case("gelu_tanh", "gelu", '{approximate = "tanh"}')


def ulp_errors(got: Array, exact: Array) -> Array:
    """Infinite for a wrong sign, even a zero's, and for a wrong NaN or infinity."""
    info = np.finfo(got.dtype)
    with np.errstate(all="ignore"):
        rounded, size = exact.astype(got.dtype), np.maximum(abs(exact), info.smallest_normal)
        error = np.ldexp(abs(got - exact), info.nmant + 1 - np.frexp(size)[1])
        error = np.where(np.isfinite(rounded), error, np.where(got == rounded, 0, np.inf))
    error[np.isnan(got) | (np.signbit(got) != np.signbit(exact))] = np.inf
    return np.where(np.isnan(exact), np.where(np.isnan(got), 0, np.inf), error)


@np.errstate(all="ignore")
def flushable(operands: Sequence[Array], got: Array, exact: Array) -> Array:
    """Where a device that flushes subnormal numbers promises nothing."""
    is_close = (abs(got - exact) <= LEAST_NORMAL) & (got != exact)
    return np.asarray(is_close | np.any([*map(is_subnormal, operands)], axis=0))


def _mixture(random: np.random.Generator, dtype: Any, count: int) -> Array:
    """Any bits at all, ordinary sizes, the whole domain of exp, and the neighbourhood of 1."""
    even, reach = random.uniform(-1, 1, count), 1.2 * math.log(np.finfo(dtype).max)
    near_one = np.sign(even) + even[::-1] * np.exp2(
        -random.uniform(0, np.finfo(dtype).nmant, count)
    )
    spread = even * np.exp2(random.uniform(-30, 40, count))
    sizes = [even * size for size in (1, 2, 8, math.sqrt(2 * reach), reach)]
    kinds = [x.astype(dtype) for x in (near_one, spread, *sizes)]
    kinds.append(np.frombuffer(random.bytes(kinds[0].nbytes), dtype))
    return np.asarray(np.choose(random.integers(len(kinds), size=count), kinds))


def random_inputs(case: Case, dtype: Any, count: int, seed: int = 0) -> list[Array]:
    random = np.random.default_rng(seed)
    operands = [_mixture(random, dtype, count) for _ in range(case.arity)]
    if case.op == "pow":  # half of the results spread over the range, and some powers whole
        x, y = operands
        with np.errstate(all="ignore"):
            logarithms = random.uniform(-1.2, 1, len(y[::2])) * math.log(np.finfo(dtype).max)
            y[::2] = logarithms / np.log(abs(x[::2]))
            y[::3] = np.rint(y[::3])
    return operands


def _patterns(stride: int, between: tuple[float, float] | None) -> Iterator[list[Array]]:
    first, last = (
        sorted(np.array(between, np.float32).view(np.uint32)) if between else (0, 2**32 - 1)
    )
    patterns = range(int(first), int(last) + 1, stride)
    for at in range(0, len(patterns), _CHUNK):
        chunk = patterns[at : at + _CHUNK]
        yield [np.arange(chunk.start, chunk.stop, stride).astype(np.uint32).view(np.float32)]


def _worst_chunks(case: Case) -> Iterator[list[Array]]:
    text = _SCREEN.replace("OP", case.op).replace("ATTRIBUTES", case.attributes)
    firsts = np.arange(0, 2**32, _CHUNK).astype(np.uint32)[:, None]
    screened = tensmith.compile(tensmith.parse(text))(firsts)
    program = tensmith.compile(case.module("f32"))
    for at in np.argsort(screened)[-8:]:  # NaN, where one side alone has it, sorts last
        x = (firsts[at] + np.arange(_CHUNK, dtype=np.uint32)).view(np.float32)
        if not abs(ulp_errors(program(x), case.exact(x)).max() - screened[at]) < 1e-3:
            raise click.ClickException(f"{case.name}: the oracles disagree just after {x[0]}")
        yield [x]


def _samples(case: Case, element: str, count: int) -> Iterator[list[Array]]:
    for at in range(0, count, _CHUNK):
        yield random_inputs(case, DTYPES[element], min(_CHUNK, count - at), seed=at)


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(CASES)))
@click.option("--element", type=click.Choice(list(DTYPES)), default="f32", show_default=True)
@click.option("--stride", type=click.IntRange(1), default=1009, show_default=True)
@click.option("--all", "whole", is_flag=True, help="All 2^32 inputs of each function of one f32.")
@click.option("--between", type=(float, float), help="Only the f32s between two of one sign.")
@click.option("--samples", type=click.IntRange(1), default=1_000_000, show_default=True)
@click.option("--device", default="cpu", show_default=True, help="Not with --all.")
def main(
    names: Sequence[str],
    element: str,
    stride: int,
    whole: bool,
    between: tuple[float, float] | None,
    samples: int,
    device: str,
) -> None:
    failed = []
    for case in (CASES[name] for name in names or CASES):
        program = tensmith.compile(case.module(element), device=device, threads=1)
        (numerics,) = (x["numerics"] for x in program.plan["capsules"].values())
        worst, where, bound = -1.0, "", numerics["ulps"]
        if element == "f32" and case.arity == 1:
            batches = _worst_chunks(case) if whole else _patterns(stride, between)
        else:
            batches = _samples(case, element, samples)
        for operands in batches:
            errors = ulp_errors(got := program(*operands), exact := case.exact(*operands))
            if not numerics["subnormals"]:
                errors[flushable(operands, got, exact)] = 0
            if errors[at := errors.argmax()] > worst:
                worst, where = errors[at], ", ".join(str(x[at]) for x in operands)
        click.echo(f"{case.name:10} {worst:6.2f} of {bound} at {where}")
        failed += [case.name] * bool(worst > bound)
    if failed:
        raise click.ClickException(f"beyond the bound: {', '.join(failed)}")


if __name__ == "__main__":
    main()
