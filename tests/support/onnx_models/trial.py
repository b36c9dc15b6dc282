"""One random ONNX model, called at several sizes and compared with ONNX Runtime."""

import re
import tempfile
import warnings
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from random import Random

import numpy as np
import onnx

import tensmith
import tensmith_runtime
from tests.support.onnx_models import control, layers, sizes, tensors
from tests.support.onnx_models.draft import DTYPES, Draft
from tests.support.onnx_models.replay import Replay
from tests.support.onnx_models.runtime import Refused, bodies_of, model_of, reads_of, session
from tests.support.onnx_models.shrink import EDITS, pruned

# The share of trials that takes each way. They are drawn independently, so they meet too.
SHARES = {
    "control": 0.35,  # a third of the steps are branches, loops and sequences
    "data": 0.3,  # sizes come from data, and from the values of inputs
    "names": 0.25,  # the inputs' sizes are unnamed, or share names though they differ
    "hints": 0.25,  # the other tensors have stated shapes, some of them stale
    "saved": 0.15,
    "gpu": 0.04,  # PTX, on the simulator
}
_OPSETS = (9, 10, 11, 11, 12, 13, 13, 14, 15, 16, 17, 17, 18, 18, 19, 20, 21, 22, 23, 24)
# A rounded result may be this many roundings of the largest rounded tensor away.
_ROUNDINGS = 32
# Of smaller models, while a failure shrinks. Each is compiled.
_MAX_ATTEMPTS = 60


@dataclass(frozen=True)
class Trial:
    model: onnx.ModelProto
    values: dict  # by name, from the draft
    calls: tuple[int, ...]
    ways: tuple[str, ...]
    profile: str
    steps: tuple[str, ...]
    seed: int

    @staticmethod
    def draw(seed, **shares):
        random = Random(seed)
        ways = tuple(way for way, share in (SHARES | shares).items() if random.random() < share)
        steps = (*tensors.STEPS, *sizes.STEPS, *layers.STEPS)
        steps += sizes.FROM_DATA * 2 * ("data" in ways) + control.STEPS * 3 * ("control" in ways)
        g = Draft(random, random.choice(_OPSETS), 4, steps)
        _add_inputs(g)
        made = [x for _ in range(random.randint(2, 8)) for x in g.step()]
        read = {name for node in g.nodes for name in reads_of(node)}
        outputs = [x for x in dict.fromkeys(made) if x.name not in read or g.chance(0.2)]
        profile = random.choice(("default", "default", "reproducible"))
        return Trial.of(g, outputs or made[-1:], ways, profile, seed)

    @staticmethod
    def of(g, outputs, ways=(), profile="default", seed=0):
        model = _annotated(g, outputs, ways)
        return Trial(model, g.values, (*g.calls,), ways, profile, (*sorted({*g.drawn}),), seed)

    def __repr__(self):
        calls = (
            ", ".join(f"{name} = {_shown(x)}" for name, x in self._inputs(call).items())
            for call in self.calls
        )
        how = f"# model {self.seed}: {', '.join((self.profile, *self.ways))}"
        return "\n".join([how, *(f"# {call}" for call in calls), onnx.printer.to_text(self.model)])

    @property
    def traits(self):
        return {"ways": [*self.ways, self.profile], "steps": self.steps}

    def run(self):
        """Gives what happened. A failure has a note with the smallest model that fails alike."""
        try:
            return self.compare()
        except Exception as error:
            small, its_error = self._shrunk(error)
            error.add_note(f"{small!r}\n{type(its_error).__name__}: {its_error}")
            raise

    def compare(self):
        expected = self._expected()
        if not expected:
            return ["ONNX Runtime refuses it"]
        device = "cuda-sim" if "gpu" in self.ways else "cpu"
        program = tensmith.compile(self.model, profile=self.profile, device=device)
        for call, results in expected.items():
            self._check(program, call, results)
        outcomes = [f"variants: {len(getattr(program, 'variants', [program]))}"]
        if "saved" in self.ways:
            outcomes.append(self._check_saved(program, device, expected))
        return outcomes

    def _inputs(self, call):
        return {x.name: self.values[x.name].samples[call] for x in self.model.graph.input}

    def _expected(self):
        found = {}
        for call in self.calls:
            try:
                found[call] = session(self.model)(self._inputs(call))
            except Refused:
                continue
        return found

    def _check(self, program, call, expected):
        got = program(**{name: x.copy() for name, x in self._inputs(call).items()})
        got = got if isinstance(got, tuple) else (got,)
        made = (self.values[name] for node in self.model.graph.node for name in node.output)
        peaks = [x.peak for x in made if x.noise and x.peak <= 1024]
        for info, ours, theirs in zip(self.model.graph.output, got, expected, strict=True):
            where = f"{info.name} in call {self.calls.index(call)}"
            assert ours.dtype == theirs.dtype, f"wrong type: {where} is {ours.dtype}"
            assert ours.shape == theirs.shape, (
                f"wrong shape: {where} is {ours.shape}, not {theirs.shape}"
            )
            bound = _ROUNDINGS * self.values[info.name].noise
            if bound:
                is_near = np.isclose(ours, theirs, bound, bound * max([1, *peaks]), equal_nan=True)
            assert (is_near if bound else ours == theirs).all(), (
                f"wrong value: {where} is\n{_shown(ours)}, not\n{_shown(theirs)}"
            )

    def _check_saved(self, program, device, expected):
        """A saved program may take fewer calls than the live one, if saving has said so."""
        with tempfile.TemporaryDirectory() as folder:
            with warnings.catch_warnings(record=True) as warned:
                warnings.simplefilter("always")
                try:
                    program.save(path := Path(folder, "model.tsm"))
                except tensmith.CompileError:
                    return "saving is refused"
            saved = tensmith_runtime.load(path, device)
            for call, results in expected.items():
                try:
                    self._check(saved, call, results)
                except tensmith.InputError as error:
                    assert warned, f"only the saved program refuses: {error}"
        return "saved with a warning" if warned else "saved"

    def _shrunk(self, error):
        trial, attempts = self, _MAX_ATTEMPTS
        for edits in (Trial._simpler_calls, *(partial(Trial._edited, edits=x) for x in EDITS)):
            tried = 0  # an edit that made the failure go is not tried again
            while attempts and (smaller := next(islice(edits(trial), tried, None), None)):
                attempts -= 1
                if (other := smaller._failure()) and _kind(other) == _kind(error):
                    trial, error = smaller, other
                else:
                    tried += 1
        return trial, error

    def _failure(self):
        try:
            replay = Replay(self.model.opset_import[0].version, self.values)
            for call in self.calls:  # an edit may lead to a disputed node
                replay.graph(self.model.graph, self._inputs(call).values(), {})
            self.compare()
        except Exception as error:
            return error
        return None

    def _simpler_calls(self):
        for way in sorted({"saved", "gpu"}.intersection(self.ways)):
            yield replace(self, ways=tuple(other for other in self.ways if other != way))
        for call in self.calls if len(self.calls) > 1 else ():
            yield replace(self, calls=(call,))

    def _edited(self, edits):
        return (replace(self, model=pruned(model)) for model in edits(self.model, self.values))


def _kind(error):
    return type(error), re.findall("[a-z]{3,}", str(error).partition("\n")[0])[:2]


def _shown(array):
    return f"{array.dtype}{list(array.shape)} {array.ravel()[:24].tolist()}"


def _add_inputs(g):
    """The first call has ordinary sizes. The others have 0 and 1 among theirs."""
    usual, odd = (2, 3, 4, 4, 5, 6, 6, 8, 12, 17), (0, 1, 1, 2, 3, 4, 6, 7)
    free = [[g.choose(*usual), g.choose(*usual), *g.random.sample(odd, 2)] for _ in range(3)]
    for _ in range(g.choose(1, 1, 2, 3)):
        axes = [*free, *free[:2], *([n] * len(g.calls) for n in (1, g.choose(2, 3), 4))]
        shape, dtype = g.random.choices(axes, k=g.choose(1, 2, 2, 3, 3, 4)), g.choose(*DTYPES)
        while max(np.prod(shape, axis=0)) > 600:
            shape.pop()
        g.pool.append(g.input([g.data(each, dtype) for each in zip(*shape, strict=True)]))


def _annotated(g, outputs, ways):
    """The model, with the shapes that an exporter might state."""
    names = {}

    def stated(x, wrong):
        if x.is_sequence or len({*map(len, g.shapes(x))}) > 1:
            return None
        shape = []
        for each in zip(*g.shapes(x), strict=True):
            name = names.setdefault(each, f"N{len(names)}")
            right = each[0] if len({*each}) == 1 and g.chance(0.9) else name
            shape.append(g.choose(*wrong(each)) if wrong and g.chance(0.4) else right)
        return shape

    def loose(each):
        return None, -1, "batch", "batch", "past + 1", g.choose(*names.values())

    def stale(each):
        return *loose(each), each[0]

    inputs = [x.info(stated(x, "names" in ways and loose)) for x in g.inputs]
    if "names" in ways and g.chance(0.1):
        inputs[0].type.tensor_type.ClearField("shape")
    results = [x.info(stated(x, stale) if "hints" in ways else None) for x in outputs]
    model = pruned(model_of(g.nodes, inputs, results, g.opset))
    made = [name for node in model.graph.node for name in node.output]
    for name in made if "hints" in ways else ():
        if g.values[name] not in outputs and name[0] != "c":
            model.graph.value_info.append(g.values[name].info(stated(g.values[name], stale)))
    if g.chance(0.7):
        _with_initializers(model.graph)
    return model


def _with_initializers(graph):
    for node in [*graph.node]:
        for body in bodies_of(node):
            _with_initializers(body)
        if node.op_type == "Constant":
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
            graph.node.remove(node)
