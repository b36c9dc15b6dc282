"""An ONNX graph while it is drawn.

ONNX Runtime runs each node at once, on every call that the model will get. So a step sees its
operands' shapes and values, needs no rules of its own for them, and is undone if it does not run.
"""

import itertools
from copy import copy
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support.onnx_models.replay import Replay, arrays_in, is_short
from tests.support.onnx_models.runtime import Refused, info_of, reads_of

F16, F32, F64, I32, I64, BOOL = map(np.dtype, ("f2", "f4", "f8", "i4", "i8", "?"))
DTYPES = (
    *[F32] * 8,
    *[I64] * 3,
    I32,
    I32,
    F64,
    F16,
    BOOL,
    *map(np.dtype, ("i1", "u1", "i2", "u4")),
)

# Their results round, even where they look like short fractions.
_ROUNDING = """
    Acos Acosh Asin Asinh Atan Atanh AveragePool BatchNormalization Celu Cos Cosh Elu Erf Exp GRU
    Gelu GlobalAveragePool GlobalLpPool GroupNormalization HardSigmoid HardSwish
    InstanceNormalization LRN LSTM LayerNormalization Log LogSoftmax LpNormalization LpPool Mean
    Mish Pow RMSNormalization RNN Reciprocal ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean
    Resize Selu Sigmoid Sin Sinh Softmax Softplus Softsign Sqrt Tan Tanh
"""
# They may read what has been rounded, since a small change of it stays small.
_STABLE = """
    Abs Add AveragePool Cast Clip Compress Concat ConcatFromSequence Conv ConvTranspose Cos CumSum
    DepthToSpace Einsum Elu Erf Expand Flatten Gather GatherElements GatherND Gelu Gemm
    GlobalAveragePool GlobalMaxPool Identity LeakyRelu MatMul Max MaxPool Mean Min Mul Neg Pad
    ReduceMax ReduceMean ReduceMin ReduceSum Relu Reshape Resize ScatterElements ScatterND
    SequenceAt SequenceConstruct SequenceErase SequenceInsert Sigmoid Sin Slice Softmax Softplus
    SpaceToDepth Split SplitToSequence Squeeze Sub Sum Tanh Tile Transpose Trilu Unsqueeze Where
"""
ROUNDING, STABLE = frozenset(_ROUNDING.split()), frozenset(_STABLE.split())


@dataclass(frozen=True, eq=False)
class Value:
    name: str
    dtype: np.dtype
    samples: dict  # by call: an array, or a list of them for a sequence
    noise: float = 0  # the precision of the coarsest rounding that it has been through

    @property
    def first(self):
        return next(iter(self.samples.values()))

    @property
    def is_sequence(self):
        return isinstance(self.first, list)

    @property
    def arrays(self):
        return [x for each in self.samples.values() for x in arrays_in(each)]

    @cached_property
    def is_short(self):
        return not self.noise and all(map(is_short, self.arrays))

    @property
    def rank(self):
        return self.first.ndim

    @property
    def peak(self):
        """Not a number, if an element is none."""
        return np.max([0, *(np.abs(x.astype(F64)).max(initial=0) for x in self.arrays)])

    def info(self, shape=None):
        return info_of(self.name, self.dtype, shape, self.is_sequence)


class Draft:
    def __init__(self, random, opset, calls, steps):
        self.random, self.opset, self.calls, self.steps = random, opset, list(range(calls)), steps
        self.numbers = np.random.default_rng(random.getrandbits(32))
        self.nodes, self.pool, self.depth = [], [], 0
        # Subgraphs share these.
        self.values, self.inputs, self.drawn, self._serials = {}, [], [], itertools.count()
        self.replay = Replay(opset, self.values)

    def choose(self, *options):
        return self.random.choice(options)

    def word(self, words):
        return self.random.choice(words.split())

    def chance(self, share=0.5):
        return self.random.random() < share

    def need(self, condition):
        if not condition:
            raise Refused

    def data(self, shape, dtype):
        """Few distinct numbers, so that ties are common."""
        whole = self.numbers.integers(0 if dtype.kind == "u" else -6, 7, shape)
        return np.asarray(whole > 0 if dtype == BOOL else whole / 2 ** (dtype.kind == "f"), dtype)

    def value(self, samples, dtype, noise=0, stem="v"):
        value = Value(f"{stem}{next(self._serials)}", np.dtype(dtype), samples, noise)
        self.values[value.name] = value
        return value

    def constant(self, array, dtype=None):
        array = np.asarray(array, dtype)
        value = self.value(dict.fromkeys(self.calls, array), array.dtype, stem="c")
        tensor = numpy_helper.from_array(array)
        self.nodes.append(helper.make_node("Constant", [], [value.name], value=tensor))
        return value

    def weight(self, shape, dtype=F32):
        return self.constant(self.data(shape, dtype))

    def input(self, arrays):
        """With an array for each call. Only the main graph can add one."""
        self.need(self.depth == 0)
        samples = dict(zip(self.calls, arrays, strict=True))
        self.inputs.append(self.value(samples, arrays[0].dtype, stem="x"))
        return self.inputs[-1]

    def shapes(self, x):
        return [x.samples[call].shape for call in self.calls]

    def fixed(self, x, axis):
        """The size of an axis, if all calls agree on it. They have to agree on the rank."""
        self.need(all(len(shape) == x.rank for shape in self.shapes(x)))
        found = {shape[axis] for shape in self.shapes(x)}
        return found.pop() if len(found) == 1 else None

    def axis(self, x, more=0):
        self.need(x.rank + more)
        return self.random.randrange(-(x.rank + more) * (self.opset >= 11), x.rank + more)

    def axes(self, x):
        self.need(x.rank)
        chosen = self.random.sample(range(x.rank), self.random.randint(1, min(x.rank, 3)))
        return [axis - x.rank * (self.opset >= 11 and self.chance(0.3)) for axis in chosen]

    def pick(self, kinds="fiub", ranks=range(6), exact=False, where=lambda x: True):
        """A tensor, more likely a recent one. It is cast if there is none of these kinds."""
        fits = [x for x in self.pool if not x.is_sequence and x.rank in ranks and where(x)]
        fits = [x for x in fits if not (exact and x.noise)]
        self.need(fits)
        fits = [x for x in fits if x.dtype.kind in kinds] or fits
        x = fits[-1 - min(int(self.random.expovariate(0.6)), len(fits) - 1)]
        wanted = {"f": F32, "i": I64, "u": np.dtype("u1"), "b": BOOL}[kinds[0]]
        return x if x.dtype.kind in kinds else self.cast(x, wanted)

    def cast(self, x, dtype):
        if x.dtype.kind == "f" and dtype.kind in "iu" and dtype not in (I32, I64):
            x = self.cast(x, I32)  # a float outside the range has no defined result
        return x if x.dtype == dtype else self.Cast(x, to=helper.np_dtype_to_tensor_dtype(dtype))

    def __getattr__(self, op):
        if not op[0].isupper():
            raise AttributeError(op)
        return lambda *operands, **named: self.op(op, *operands, **named)

    def op(self, op, *operands, results=None, noises=None, **named):
        """Adds a node. A keyword is an attribute or an input, whichever the opset makes of it.

        A Python number takes the element type of the last tensor, and a list is of int64.
        """
        self.need(onnx.defs.has(op, self.opset))
        schema, operands = onnx.defs.get_schema(op, self.opset), list(operands)
        named = {name: x for name, x in named.items() if x is not None}
        attributes = {name: x for name, x in named.items() if name in schema.attributes}
        formal = [input.name for input in schema.inputs]
        self.need(named.keys() <= {*attributes, *formal})
        self.need(not any(isinstance(x, Value) or x == [] for x in attributes.values()))
        for at in sorted(map(formal.index, named.keys() - attributes.keys())):
            operands += [*[None] * (at - len(operands)), named[formal[at]]]
        like = next((x.dtype for x in operands[::-1] if isinstance(x, Value)), I64)
        for at, x in enumerate(operands):
            if not isinstance(x, Value | None):
                dtype = like if type(x) in (int, float) else I64 if type(x) is list else None
                operands[at] = self.constant(x, dtype)
        names = [f"v{next(self._serials)}" for _ in range(results or 1)]
        node = helper.make_node(op, [x.name if x else "" for x in operands], names, **attributes)
        made = self._evaluate(node, operands, noises)
        self.nodes.append(node)
        return made if results else made[0]

    def _evaluate(self, node, operands, noises):
        op, reads, found = node.op_type, [self.values[name] for name in reads_of(node)], {}
        for call in self.calls:
            try:
                found[call] = self.replay.run(node, {x.name: x.samples[call] for x in reads})
            except Refused:
                # Some models take no short input. They lose that call.
                self.need(self.depth == 0 and call and len(self.calls) > 2 and self.chance(0.3))
                self.calls = [other for other in self.calls if other != call]
        is_blind = op in ("Shape", "Size", "SequenceLength")
        inherited = 0 if is_blind else max((x.noise for x in reads), default=0)
        for at, name in enumerate(node.output):
            value = Value(name, None, {call: results[at] for call, results in found.items()})
            dtype = value.arrays[0].dtype if value.arrays else self._element(node, at, operands)
            noise = noises[at] if noises else inherited
            self.need(noises or not noise or (op in STABLE and dtype.kind == "f"))
            if dtype.kind == "f" and (noise or op in ROUNDING or not value.is_short):
                noise = max(noise, float(np.finfo(dtype).eps), float(np.finfo(F32).eps))
            self.values[name] = Value(name, dtype, value.samples, noise)
        return [self.values[name] for name in node.output]

    def _element(self, node, at, operands):
        """Of a sequence that is empty in every call."""
        if node.op_type == "SequenceEmpty":
            return helper.tensor_dtype_to_np_dtype(node.attribute[0].i)
        self.need(node.op_type != "If")
        return operands[2 + at if node.op_type == "Loop" else 0].dtype

    def exact(self, x):
        """For a result of one correctly rounded operation, which both sides have to agree on."""
        self.values[x.name] = Value(x.name, x.dtype, x.samples)
        return self.values[x.name]

    def step(self, steps=None):
        """Gives the results of a step that runs, or none after many that did not."""
        for _ in range(30):
            step = self.random.choice(steps or self.steps)
            before = self.calls, len(self.nodes), len(self.inputs), len(self.drawn)
            try:
                made = step(self)
            except Refused:
                self.calls = before[0]
                del self.nodes[before[1] :], self.inputs[before[2] :], self.drawn[before[3] :]
                continue
            made = [made] if isinstance(made, Value) else list(made)
            self.drawn.append(step.__name__)
            self.pool += [x for x in made if x.peak <= (64 if x.noise else 1024)]
            return made
        return []

    def nested(self, calls=None):
        """The draft of a subgraph, which sees this one's values."""
        inner = copy(self)
        inner.nodes, inner.pool, inner.depth = [], [*self.pool], self.depth + 1
        inner.calls = calls or self.calls
        return inner

    def argument(self, like, samples=None):
        """An input of a subgraph, with the values of its first run."""
        self.pool.append(self.value(samples or like.samples, like.dtype, like.noise, stem="a"))
        return self.pool[-1]

    def graph(self, inputs, outputs, states_ranks=False):
        infos = [x.info([None] * x.rank if states_ranks else None) for x in map(self._own, outputs)]
        return helper.make_graph(self.nodes, "body", inputs, infos)

    def _own(self, x):
        """A subgraph's output has to come from one of its nodes, and only once."""
        if self.opset < 14 and x.is_sequence:
            self.need(any(x.name in node.output for node in self.nodes))
            return x
        return self.Identity(x)
