"""Random well-typed graphs. Each step takes earlier values, with a taste for the latest."""

from dataclasses import dataclass, field, replace

import numpy as np

from tensmith_dialect.ir import Block, Function, Module, default_outputs
from tests.support.draft import ELEMENTS, MAX_ELEMENTS, NAMES, Draft, random_array
from tests.support.steps import (
    control,
    flow,
    images,
    indexing,
    patterns,
    pointwise,
    quantized,
    randoms,
    routines,
    selections,
    sums,
    table,
    views,
)

# Views and pointwise ops count double: they are what fuses into all the others.
_FAMILIES = (pointwise, pointwise, views, views, indexing, sums, images, routines, quantized, flow)
STEPS = tuple(
    step
    for family in (*_FAMILIES, control, randoms, selections, patterns, table)
    for step in family.STEPS
)
REWRITABLE = (*patterns.STEPS * 4, *pointwise.STEPS, *views.STEPS, control.loop)


@dataclass(frozen=True)
class Graph:
    module: Module
    dims: dict  # sizes at which its conditions hold
    seed: int
    parameters: dict = field(default_factory=dict)  # the type of each
    steps: tuple = ()  # that made it

    def __repr__(self):
        return f"{self.module}// at {self.dims}, seed {self.seed}"

    def inputs(self, dims, special=False):
        rng, entry = np.random.default_rng(self.seed), self.module.entry
        return {
            port.name: np.array(dims[port.size])
            if port.size
            else random_array(rng, x.tensor.substitute(dims), special)
            for port, x in zip(entry.inputs, entry.arguments, strict=True)
        }

    def weights(self):
        rng = np.random.default_rng([self.seed, 1])
        return {name: random_array(rng, type) for name, type in self.parameters.items()}


def _donate(g, results):
    """Some results take the memory of an argument of their type."""
    for position, result in enumerate(results):
        donors = [
            x
            for x, port in g.ports.items()
            if x.type == result.type and port.donate is None and port.size is None
        ]
        if donors and g.chance(0.3):
            donor = g.choose(*donors)
            g.ports[donor] = replace(g.ports[donor], donate=position)


def random_graph(random, steps=STEPS, favourites=()):
    """Some of the `favourites`, if there are any, make up a third of the steps."""
    # A few kinds of step, many times over, meet each other more often than all kinds do.
    g = Draft(random, random.sample(steps, min(random.choice((3, 6, len(steps))), len(steps))))
    if favourites:
        g.steps += random.choices(favourites, k=(len(g.steps) + 1) // 2)
    shape = [g.extent() for _ in range(g.choose(2, 2, 2, 3, 3, 3, 1, 1, 4, 0))]
    while g.count(shape) > MAX_ELEMENTS // 4:
        shape.pop()
    g.values.append(g.argument(shape, g.choose(*ELEMENTS)))
    for _ in range(g.choose(2, 2, 2, 2, 3, 3, 3, 4, 6)):
        any(g.step() for _ in range(3))
    read = {x for op in Block((), g.b.ops).walk() for x in op.operands}
    unread = [x for x in g.values[1:-1] if x not in read and g.chance(0.9)]
    results = [g.values[-1], *unread, *(g.earlier() for _ in range(g.chance(0.15)))]
    g.b.create("func.return", results)
    _donate(g, results)
    body, outputs = Block(list(g.ports), g.b.ops), default_outputs(len(results))
    main = Function("main", body, tuple(g.ports.values()), outputs)
    module = Module.of(*g.functions.values(), main)
    dims = {name: g.dims[name] for name in NAMES}
    return Graph(module, dims, random.randrange(1000), g.parameters, tuple(g.drawn))
