"""Gradients by central differences, and random NumPy programs with a twin in PyTorch."""

from dataclasses import dataclass
from random import Random

import numpy as np

import tensmith
from tensmith.frontend.numpy.trees import leaves_of


def differences(function, x, step=1e-6):
    def slope(at):
        nudge = np.zeros(np.shape(x))
        nudge[at] = step
        return (function(x + nudge) - function(x - nudge)) / (2 * step)

    return np.reshape([slope(at) for at in np.ndindex(np.shape(x))], np.shape(x))


def assert_close(got, expected, tolerance=1e-6):
    """Relative to the greatest element. NaN never passes."""
    assert np.shape(got) == np.shape(expected)
    bound = tolerance * max(np.abs(expected).max(initial=0), 1e-2)
    assert np.abs(got - expected).max(initial=0) <= bound, (got, expected)


def interpreted(function, *arrays):
    """Through the printed module, without a compilation."""
    traced = tensmith.trace(function, *arrays)
    inputs = {x.name: y for x, y in zip(traced.entry.inputs, leaves_of(arrays), strict=True)}
    return tensmith.interpret(tensmith.parse(str(traced)), inputs, constants=traced.weights)


# Each step gives a 4 x 4 matrix from two, A and B. Where PyTorch spells it otherwise, that follows.
_STEPS = [
    "A + B",
    "A - 0.5 * B",
    "A * B",
    "A / (1 + B * B)",
    "xp.tanh(A)",
    "xp.sin(A) * B",
    "xp.exp(-A * A)",
    "xp.log(1 + A * A)",
    "xp.sqrt(1 + A * A)",
    "(1 + A * A) ** xp.tanh(B)",
    "abs(A + 0.1)",
    "xp.maximum(A, B + 0.13)",
    "xp.clip(A, -0.7, 0.9)",
    "xp.where(A > B + 0.11, xp.cos(A), B)",
    "xp.arctan2(A, 2 + B * B)",
    "A @ B / 4",
    "A.T @ A / 4",
    "xp.einsum('ij,kj,k->ik', A, B, A[0]) / 4",
    "A * B[1]",
    "A + B[:, 2:3]",
    "A - B.mean(0)",
    "A * B.sum() / 16",
    "A - xp.amax(B + ramp, 1)[:, None]",
    "A + xp.tanh(B).prod(0)",
    "xp.cumsum(A, 1) / 2",
    "xp.cumprod(xp.cos(A), 0)",
    "xp.roll(A, 1, 0)",
    "xp.flip(A, (1,))",
    "xp.tril(A) + B",
    "A.reshape(2, 8).T.reshape(4, 4)",
    "xp.concatenate([A[:1], B[1:]], 0)",
    "xp.stack([A[0], B[3], A[0], A[2]], 1)",
    "A[[2, 0, 2, 3]]",
    "A[:, [1, 1, 3, 0]] * B[[0, 1], [3, 3]].sum()",
    "A * xp.diagonal(B)",
    "xp.exp(A - xp.amax(A, 1)[:, None]) / xp.exp(A - xp.amax(A, 1)[:, None]).sum(1)[:, None]",
    "xp.fft.irfft(xp.fft.rfft(A) * xp.fft.rfft(B)) / 4",
    ("np.sort(A + ramp, 1)", "xp.sort(A + ramp, 1).values"),
    ("A / np.sqrt(B.var(1, keepdims=True) + 1)", "A / xp.sqrt(B.var(1, False, keepdim=True) + 1)"),
    ("np.pad(A[1:3], ((1, 1), (0, 0)))", "xp.nn.functional.pad(A[1:3], (0, 0, 1, 1))"),
    "put(A, 2, B[0])",
]
# These take the number I of a step around them.
_INDEXED = ["A + B[I % 4]", "put(A, I % 4, B[(I + 1) % 4] * A[I % 4])", "A * (1 + I) / 8"]


class _Writer:
    """Writes the lines of one function for both libraries."""

    def __init__(self, random):
        self.random, self.lines, self.count = random, [], 0

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def line(self, depth, ours, theirs=None):
        self.lines.append(tuple("    " * depth + text for text in (ours, theirs or ours)))

    def pick(self, values):
        return self.random.choice(values[-2:] if self.random.random() < 0.6 else values)

    def block(self, depth, values, steps, length):
        values = [*values]
        for _ in range(length):
            is_region = depth < 3 and self.random.random() < 0.25 / depth
            values += (self.region if is_region else self.step)(depth, values, steps)
        return values

    def step(self, depth, values, steps):
        is_indexed = steps and self.random.random() < 0.3
        spellings, name = self.random.choice(_INDEXED if is_indexed else _STEPS), self.name()
        names = {"A": self.pick(values), "B": self.pick(values), "I": steps and steps[-1]}
        pair = [spellings] * 2 if isinstance(spellings, str) else spellings
        self.line(depth, *(f"{name} = {x.translate(str.maketrans(names))}" for x in pair))
        return [name]

    def body(self, depth, values, steps, head, result):
        """A function. Its results are bounded, since a loop may repeat it."""
        self.line(depth, f"def {(name := self.name())}({head[0]}):")
        self.line(depth + 1, head[1] or "pass")
        inner = self.block(depth + 1, values, steps, self.random.randint(1, 3))
        self.line(depth + 1, "return " + result.format(f"xp.sin({inner[-1]})", self.pick(inner)))
        return name

    def region(self, depth, values, steps):
        random, (i, x, y, a, b) = self.random, (self.name() for _ in range(5))
        start, inner = f"({self.pick(values)}, {self.pick(values)})", [*values, x, y]
        match random.choice(["cond", "for", "for", "scan", "while"]):
            case "cond":
                sides = (self.body(depth, values, steps, ("", ""), "{}, {}") for _ in "ab")
                made = f"cond({self.pick(values)}[0, 1] > 0.01, {', '.join(sides)})"
            case "for":
                step = self.body(depth, inner, [*steps, i], (f"{i}, c", f"{x}, {y} = c"), "{}, {}")
                bounds = random.choice(["0, 0", "0, 1", "0, 5", "2, 9", "0, n", "n - 2, n + 1"])
                made = f"fori_loop({bounds}, {step}, {start})"
            case "scan":
                head = f"{x}, row", f"{y} = {x} + row"
                step = self.body(depth, inner, steps, head, "{}, {}[1]")
                made = f"scan({step}, *{start}, reverse={random.random() < 0.3})"
            case _:
                head, result = ("c", f"{i}, {x}, {y} = c"), i + " + 1, {}, {}"
                step = self.body(depth, inner, [*steps, i], head, result)
                goes_on = "lambda c: (c[0] < n) & (c[1][0, 0] < 0.9)"
                made = f"while_loop({goes_on}, {step}, (0 * n, *{start}))[1:]"
        self.line(depth, f"{a}, {b} = {made}")
        return [a, b]


def _put(x, at, row):
    x = x + 0
    x[at] = row
    return x


def _in_torch(torch):
    def fori_loop(lower, upper, step, value):
        for i in range(lower, upper):
            value = step(i, value)
        return value

    def while_loop(goes_on, step, value):
        while goes_on(value):
            value = step(value)
        return value

    def scan(step, value, xs, reverse):
        rows = [None] * len(xs)
        for at in range(len(xs))[:: -1 if reverse else 1]:
            value, rows[at] = step(value, xs[at])
        return value, torch.stack(rows)

    flow = {"fori_loop": fori_loop, "while_loop": while_loop, "scan": scan}
    return flow | {"xp": torch, "cond": lambda flag, yes, no: yes() if flag else no()}


@dataclass(frozen=True)
class Twins:
    """The text of `f(x, y, ramp, n)` for NumPy and for PyTorch. `ramp` breaks ties."""

    ours: str
    theirs: str
    order: int
    seed: int

    @staticmethod
    def draw(seed):
        writer = _Writer(random := Random(seed))
        writer.line(0, "def f(x, y, ramp, n):")
        values = writer.block(1, ["x", "y"], [], random.randint(3, 8))
        writer.line(1, f"return (xp.sin({values[-1]} + ramp) * {writer.pick(values)}).sum()")
        texts = map("\n".join, zip(*writer.lines, strict=True))
        return Twins(*texts, 1 + (random.random() < 0.25), seed)

    @property
    def arguments(self):
        random = np.random.default_rng(self.seed)
        return *random.normal(size=(3, 4, 4)), np.array(random.integers(0, 7))

    def gradient(self):
        """With respect to x and y. At the second order it is that of a sum over the first."""
        flow = {x: getattr(tensmith, x) for x in ("cond", "fori_loop", "scan", "while_loop")}
        exec(self.ours, names := {**flow, "xp": np, "np": np, "put": _put, "__name__": "twin"})
        first = tensmith.grad(names["f"], (0, 1))

        def second(*given):
            return sum(np.sin(x + given[2]).sum() for x in first(*given))

        return first if self.order == 1 else tensmith.grad(second, (0, 1))

    def expected(self, torch, scale=1):
        exec(self.theirs, names := {**_in_torch(torch), "put": _put})
        *variables, ramp, n = map(torch.tensor, self.arguments)
        variables = [x * scale for x in variables]
        loss = names["f"](*(x.requires_grad_() for x in variables), ramp, int(n))
        for _ in range(self.order):
            found = torch.autograd.grad(loss, variables, create_graph=True, materialize_grads=True)
            loss = sum(torch.sin(x + ramp).sum() for x in found) + 0 * variables[0].sum()
        return [x.detach().numpy() for x in found]
