"""The gradient of one use of an op, by its record alone, and finite differences to hold it to."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tensmith_dialect.attributes import substitute_in
from tensmith_dialect.backward import filled, has_cotangent
from tensmith_dialect.builder import Builder
from tensmith_dialect.errors import CompileError
from tensmith_dialect.interpreter import Interpreter
from tensmith_dialect.ir import Block, Function, Module, Port, Value, default_outputs
from tensmith_dialect.ops import definition_of
from tensmith_dialect.pullback import pull_back_along
from tensmith_dialect.terms import Terms
from tensmith_dialect.types import C128, F64, DType, TensorType
from tensmith_dialect.views import cast, with_shape


def _widest(x):
    return {"float": F64, "complex": C128}.get(x.kind, x) if isinstance(x, DType) else x


def differentiable_uses(case):
    """A case for each use that has floats in and out: in f64, unless the op refuses that."""
    found = {}
    for use in case.uses:
        wide = replace(
            use,
            element=_widest(use.element),
            operands=tuple(replace(x, element=_widest(x.element)) for x in use.operands),
            attributes={name: _widest(x) for name, x in use.attributes.items()},
        )
        try:
            op = replace(case, uses=(wide,)).module.entry.results[0].op
        except CompileError:
            wide, op = use, replace(case, uses=(use,)).module.entry.results[0].op
        if any(map(has_cotangent, op.operands)) and any(map(has_cotangent, op.results)):
            found[str(wide)] = replace(case, uses=(wide,))
    return list(found.values())


def weights(shape, dtype, number):
    """Those of result `number` in the loss. Its size may come from data, so they are no input."""
    angles = 1.7 * np.arange(np.prod(shape, dtype=int)).reshape(shape) + number + 0.5
    return np.sin(angles) + (1j * np.cos(3 * angles) if dtype.kind == "c" else 0)


def _weights(b, type, number, scale):
    m = Terms(b)
    angles = 1.7 * m.iota(type=TensorType((type.count,), F64)) + (number + 0.5)
    made = m.sin(angles) * scale
    made = m.complex(made, m.cos(3 * angles) * scale) if type.element.is_complex else made
    return cast(b, with_shape(b, made.value, type.shape), type.element)


@dataclass(frozen=True)
class Traced:
    """Ops without control flow. `scale`, an argument, multiplies the weights of a loss."""

    arguments: tuple
    ops: tuple
    results: tuple
    order: int = 0

    @staticmethod
    def of(module, dims=None):
        """With `dims`, its sizes are fixed."""
        entry, b, dims = module.entry, Builder(), dims or {}
        new = {x: Value(x.tensor.substitute(dims), x.name) for x in entry.arguments}
        for op in entry.ops[:-1]:
            types = [x.tensor.substitute(dims) for x in op.results]
            made = b.create(
                op.name, [*map(new.get, op.operands)], substitute_in(op.meaning, dims), types
            )
            new.update(zip(op.results, made.results, strict=True))
        arguments, results = (tuple(map(new.get, x)) for x in (entry.arguments, entry.results))
        return Traced(arguments, tuple(b.ops), results)

    @property
    def sources(self):
        return [x for x in self.arguments if has_cotangent(x) and not x.name.startswith("size")]

    @cached_property
    def module(self):
        b = Builder()
        b.create("func.return", self.results)
        ports = tuple(Port(x.name) for x in self.arguments)
        body = Block(self.arguments, [*self.ops, *b.ops])
        return Module.of(Function("main", body, ports, default_outputs(len(self.results))))

    def gradient(self, masked=False):
        b, scale = Builder(), Value(TensorType((), F64), f"scale{self.order}")
        results = [(n, y) for n, y in enumerate(self.results) if has_cotangent(y)]
        seeds = [(y, _weights(b, y.tensor, n, scale)) for n, y in results]
        sums = pull_back_along(b, self.ops, self.sources, seeds, masked)
        shares = tuple(sums.get(x) or filled(b, x.tensor) for x in self.sources)
        return Traced((*self.arguments, scale), (*self.ops, *b.ops), shares, self.order + 1)

    def completed(self, inputs):
        return {x.name: inputs.get(x.name, np.array(1.0)) for x in self.arguments}

    def __call__(self, inputs):
        return Interpreter(self.module)(**self.completed(inputs))


def inputs_of(case, dims):
    inputs = case.inputs(dims) | case.constants
    if case.uses[0].op == "quantized_matmul":  # its scales are f16, and have to be finite
        inputs["u0_2"] &= 0x3B
    return inputs


def assert_matches_differences(traced, gradient, inputs, note=""):
    """Along a random direction in each argument in turn. Of one pointwise op, each element is held
    by itself, so that its steep places hide nothing."""
    rng, inputs = np.random.default_rng(0), traced.completed(inputs)
    is_pointwise = len(traced.ops) == 1 and definition_of(traced.ops[0].name).pointwise
    is_double = all(x.tensor.element.part is F64 for x in traced.sources)
    # The few ops that refuse f64 are linear, in pieces at least, so a long step costs nothing.
    step, tolerance = (2.0**-21, 2e-6) if is_double else (2.0**-10, 1e-3)
    for source, share in zip(traced.sources, gradient(inputs), strict=True):
        x = inputs[source.name]
        assert (share.shape, share.dtype) == (x.shape, x.dtype), note
        direction = rng.uniform(0.5, 1, x.shape) * rng.choice([-1, 1], x.shape)
        direction = (
            direction * np.exp(6j * rng.random(x.shape)) if x.dtype.kind == "c" else direction
        )
        ends = [np.asarray(x + side * step * direction, x.dtype) for side in (1, -1)]
        claimed = (share.conj() * (ends[0].astype(direction.dtype) - ends[1])).real
        measured, reach, noise = [], np.abs(claimed), 0
        ahead, behind = (traced(inputs | {source.name: end}) for end in ends)
        for n, (y, z) in enumerate(zip(ahead, behind, strict=True)):
            if has_cotangent(traced.results[n]):
                # Outside its domain, and where a search has found nothing, an op gives no number.
                counts = np.isfinite(y) & np.isfinite(z)
                y, z = (np.where(counts, each, 0) for each in (y, z))
                measured.append((weights(y.shape, y.dtype, n).conj() * (y - z)).real)
                noise = noise + 8 * np.finfo(y.dtype).eps * (
                    np.abs(y) if is_pointwise else np.linalg.norm(y)
                )
        if is_pointwise and x.shape == measured[0].shape:
            error = np.where(counts, np.abs(claimed - measured[0]), 0)
            reach = np.where(counts, reach, 0)
        else:
            error = abs(claimed.sum() - sum(each.sum() for each in measured))
            reach, noise = np.linalg.norm(reach), np.sum(noise)
        assert np.all(error <= tolerance * reach + noise), (note, source.name, error, reach)
