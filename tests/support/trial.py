"""One random graph, compiled in one random way and compared with the oracle bit for bit."""

import re
from contextlib import nullcontext
from dataclasses import dataclass
from random import Random

import tensmith
from tensmith.driver import compile_module
from tensmith.graph.simplify.redundancy import dce
from tensmith.graph.split.products import split_products
from tensmith.graph.split.rows import split_rows
from tensmith.options import Options
from tensmith.passes.manager import Step, run_pipeline, run_steps
from tensmith.pipeline import FRONT, PIPELINE, PLANNED
from tensmith.targets import TARGETS, host_cpu
from tensmith_dialect.ops.kernel import CHAIN
from tensmith_dialect.sizes import names_of
from tensmith_dialect.text.printer import print_module
from tensmith_runtime import load
from tests.support.bits import assert_same_bits
from tests.support.fences import FencedProgram, fenced_scratch
from tests.support.graphs import REWRITABLE, STEPS, Graph, random_graph
from tests.support.guard_pages import run_guarded
from tests.support.oracle import assert_near, expected_bits
from tests.support.schedules import rescheduled, spread, with_stated_schedule
from tests.support.steps import control

# The share of trials that takes each way. They are drawn independently, so they meet too.
SHARES = {
    "patterns": 0.15,  # most steps are ones that a rewrite looks for, mostly under its licence
    "control": 0.25,  # a third of the steps are loops, branches and sizes from data
    "gpu": 0.08,  # PTX, on the simulator
    "target": 0.15,  # not the device's own; one that this machine cannot run is only compiled
    "constants": 0.15,  # some arguments are bound
    "fixed": 0.1,  # some sizes are
    "schedules": 0.15,
    "stated": 0.04,  # a node states a schedule, which is honoured or refused
    "spread": 0.05,  # every launch uses the thread pool
    "text": 0.04,  # the IR is printed and parsed after every pass, and compiled from one of them
    "special": 0.4,  # a second call has NaN, infinities, signed zeros and extreme values
    "sizes": 0.5,  # a second call has other sizes
    "fences": 0.4,  # on the CPU, intermediates, constants and scratch have guard pages too
}

# ptxas may fuse what states no rounding, and a device approximates where the simulator does not.
_LOOSE = re.compile(rb"\s((add|sub|mul)\.b?f\d+|(?!ex2)\w+\.(approx|full|ftz))\S*")


@dataclass(frozen=True)
class Trial:
    graph: Graph
    ways: tuple[str, ...]
    profile: str
    target: str | None
    threads: int
    seed: int

    @staticmethod
    def draw(seed, **shares):
        random = Random(seed)
        ways = tuple(way for way, share in (SHARES | shares).items() if random.random() < share)
        steps = REWRITABLE if "patterns" in ways else STEPS
        graph = random_graph(random, steps, control.STEPS * ("control" in ways))
        device, target = ("cuda", "sm_80") if "gpu" in ways else ("cpu", None)
        if "target" in ways:
            target = random.choice([name for name, x in TARGETS.items() if x.device == device])
            target = (
                random.choice([target, "x86-64-v2", "x86-64-v3"]) if device == "cpu" else target
            )
        profile = random.choice(("default", "default", "reproducible", "approximate"))
        if "patterns" in ways and random.random() < 0.8:
            profile = "approximate"
        return Trial(graph, ways, profile, target, random.choice((1, 2, 3, 7)), seed)

    def __repr__(self):
        how = f"{self.profile}, {self.target or 'host'}, {self.threads} threads"
        return f"// trial {self.seed}: {how}; {', '.join(self.ways)}\n{self.graph}"

    @property
    def can_run(self):
        if self.target is None or "gpu" in self.ways:
            return True
        target, host = TARGETS[self.target], host_cpu()
        return target.architecture == host.architecture and set(target.requires) <= {*host.requires}

    @property
    def traits(self):
        ways = [*self.ways, self.profile, *["compiled only"] * (not self.can_run)]
        steps = {step.__name__ for step in self.graph.steps if step in control.STEPS}
        return {"ways": ways, "steps": sorted(steps)}

    def run(self, gpu="cuda-sim"):
        """Gives what became of the rewrites. A failure has a note with the graph."""
        try:
            remarks = self._compare(gpu)["rewrites"]
        except Exception as error:
            error.add_note(repr(self))
            raise
        return sorted(
            {f"{x['name']}: {x['reason'] if x['applied'] else 'declined'}" for x in remarks}
        )

    def _compare(self, gpu):
        """Gives the plan."""
        random, graph, entry = Random(self.seed), self.graph, self.graph.module.entry
        arguments, weights = graph.inputs(graph.dims), graph.weights()
        bindable = [port.name for port in entry.inputs if port.donate is None]
        bound = {
            name: arguments[name]
            for name in bindable * ("constants" in self.ways)
            if random.random() < 0.6
        }
        names = [name for name in graph.dims if name in _size_names(entry)]
        fixed = {n: graph.dims[n] for n in names * ("fixed" in self.ways) if random.random() < 0.7}
        options = Options(self.profile, self.target, fixed, weights | bound)
        is_fenced = "fences" in self.ways and "gpu" not in self.ways
        at_end = random.random() < 0.7
        try:
            with fenced_scratch(at_end) if is_fenced else nullcontext():
                executable = self._compile(options, random)
        except (tensmith.InputError, tensmith.CompileError) as error:
            # From an index among the constants, or a bound size that needs no data.
            if isinstance(error, tensmith.CompileError) and " fails for K" not in str(error):
                raise
            assert _fails(graph.module, arguments, weights), error
            return {"rewrites": []}
        assert not (loose := _LOOSE.search(executable.code)), f"a device may round {loose[0]} apart"
        if not self.can_run:
            return executable.plan
        if is_fenced:
            program = FencedProgram(executable, self.threads, at_end)
        else:
            program = load(executable, gpu if "gpu" in self.ways else "cpu", self.threads)
        calls = [(graph.dims, False), *[(graph.dims, True)] * ("special" in self.ways)]
        if "sizes" in self.ways and names and not bound:
            other = {n: random.choice((x, 0, 1, 2, x // 2, x + 1)) for n, x in graph.dims.items()}
            calls[1:] = [(other | fixed, "special" in self.ways)]
        reference = self._reference(options, executable.plan, arguments)
        for dims, special in calls:
            if any(n < 0 for x in entry.arguments for n in x.tensor.concrete_shape(dims)):
                continue
            inputs = graph.inputs(dims, special) | bound
            self._call(program, reference, options, inputs, random, f"at {dims}, {special=}")
        return executable.plan

    def _compile(self, options, random):
        module = self.graph.module
        if "stated" in self.ways:
            try:
                return compile_module(with_stated_schedule(module, random), options)
            except tensmith.CompileError as error:
                assert re.search("schedule is refused|has no setting", str(error)), error
        if {"schedules", "spread", "text"}.isdisjoint(self.ways):
            return compile_module(module, options)
        stages = [module]
        for step in PIPELINE:
            if step.transform is split_products:  # no trial's depth is long, but some have blocks
                step = Step(split_products, {"min_depth": CHAIN + 1})
            if step.transform is split_rows:
                step = Step(split_rows, {"min_length": 1})
            (outcome,) = run_steps(module, [step], options)
            module = outcome.module
            if outcome.name == "schedule" and "schedules" in self.ways:
                module = rescheduled(module, options.target, random)
            stages.append(module)
        if "text" in self.ways:
            parsed = [_round_trip(x, random) for x in {str(x): x for x in stages}.values()]
            module = parsed[-1] if "schedules" in self.ways else random.choice(parsed)
        # The text no longer has the sizes that were fixed, unless it is the first.
        dims = {n: size for n, size in options.dims.items() if n in _size_names(module.entry)}
        options = Options(self.profile, self.target, dims, options.constants)
        return compile_module(spread(module) if "spread" in self.ways else module, options)

    def _reference(self, options, plan, arguments):
        """The module whose ops give the program's bits: the graph, unless a licence was used."""
        is_rewritten = any(rewrite["applied"] for rewrite in plan["rewrites"])
        has_fixed_lengths = "fft" in str(plan["groups"]) and (
            options.dims or "constants" in self.ways
        )
        if not (is_rewritten or has_fixed_lengths or "gpu" in self.ways):
            return self.graph.module
        planned = run_pipeline(self.graph.module, PLANNED, options)
        if is_rewritten:
            assert_near(planned, self.graph.module, arguments, options.constants)
        return planned

    def _call(self, program, reference, options, inputs, random, label):
        given = {input.name: inputs[input.name] for input in program.inputs}
        taken = {port.name: inputs[port.name] for port in reference.entry.inputs}
        weights = self.graph.weights()
        gpu = options if "gpu" in self.ways else None
        try:
            expected = expected_bits(reference, taken, options.constants, gpu)
        except tensmith.InputError as error:
            try:
                program.run({name: x.copy() for name, x in given.items()})
            except tensmith.InputError:
                return
            # An unused op goes, and its check with it.
            used = run_pipeline(reference, [*FRONT, Step(dce)], Options(constants=weights))
            assert not _fails(used, taken, weights), f"it should have failed {label}: {error}"
            return
        got = run_guarded(program, given, expected, at_end=random.random() < 0.7)
        assert_same_bits(got, expected, label)


def _size_names(function):
    given = {port.size for port in function.inputs}
    return given | names_of(size for x in function.arguments for size in x.tensor.shape)


def _fails(module, inputs, constants):
    try:
        expected_bits(module, inputs, constants)
    except tensmith.InputError:
        return True
    return False


def _round_trip(module, random):
    generic = random.random() < 0.3
    parsed = tensmith.parse(text := print_module(module, generic=generic))
    assert print_module(parsed, generic=generic) == text, f"this text does not come back:\n{text}"
    return parsed
