"""The op table and the workloads on any device. `compile` is `tensmith.compile` with the device's
options bound, or whatever else takes the same arguments and gives something with `run` and `plan`.

    @pytest.mark.sampled(40, always=True)
    @pytest.mark.parametrize("case", rows(lacks=(F64,)), ids=str)
    def test_the_op_table(case):
        assert_row_agrees(case, partial(tensmith.compile, device="metal-sim"))
"""

import re
from dataclasses import replace

import numpy as np

import tensmith
from tensmith_dialect import sizes
from tests.ops.agreement import assert_agrees
from tests.ops.cases import CASES
from tests.recipes.gpu_programs import WORKLOADS, workload
from tests.support.bits import as_tuple, assert_same_bits

WORKLOAD_NAMES = sorted(path.stem for path in WORKLOADS.glob("*.mlir"))
# Most are past a block of 256, a tile or a warp, and no multiple of it.
SMALLER = {12: 1, 56: 7, 128: 12, 768: 40, 1024: 72, 2048: 35, 3072: 264, 4096: 300, 16384: 50}


def rows(lacks=()):
    """The op table, less the uses that take or give one of these types, or a complex one of it."""

    def has_types(case, use):
        made = zip(case.module.entry.results, case.use_of_each_result, strict=True)
        elements = [x.element or use.element for x in use.operands]
        elements += [result.tensor.element for result, maker in made if maker is use]
        return not any(element in lacks or element.part in lacks for element in elements)

    if not lacks:
        return CASES
    kept = (replace(x, uses=tuple(use for use in x.uses if has_types(x, use))) for x in CASES)
    return [case for case in kept if case.uses]


def assert_row_agrees(case, compile):
    """With symbolic sizes, at each of the row's, and with edge values."""
    program = compile(case.module, constants=case.constants)
    for inputs in case.calls():
        assert_agrees(case, program, inputs)


def reduced(name):
    """A workload at small sizes, and inputs for it."""

    def smaller(type):
        return re.sub(r"\d+(?=x)", lambda n: str(SMALLER.get(int(n[0]), n[0])), type[0])

    module = tensmith.parse(re.sub(r"tensor<[^>]*>", smaller, workload(name)))
    random, inputs = np.random.default_rng(0), {}
    for port, argument in zip(module.entry.inputs, module.entry.arguments, strict=True):
        type = argument.tensor
        shape = [sizes.evaluate(size, dict.fromkeys(sizes.names(size), 37)) for size in type.shape]
        x = random.integers(0, 50, shape) if type.element.is_integer else random.normal(size=shape)
        inputs[port.name] = x.astype(type.element.dtype)
    return module, inputs


def assert_workload_agrees(name, compile, reproducible=True):
    """With the interpreter, and under `reproducible` with the bits of the CPU."""
    module, inputs = reduced(name)
    results = compile(module, profile="reproducible" if reproducible else "default").run(inputs)
    if reproducible:
        assert_same_bits(results, tensmith.compile(module, profile="reproducible").run(inputs))
    expected = tensmith.interpret(module, inputs)
    for got, wanted in zip(as_tuple(results), as_tuple(expected), strict=True):
        assert np.abs(got - wanted).max() <= 1e-5 * np.abs(wanted).max()
