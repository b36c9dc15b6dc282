"""Runs capsules against the reference on this machine, and reports their worst errors."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import numpy as np

from tensmith.capsules.capsule import Capsule, as_data
from tensmith.capsules.operations import OPERATIONS, operation_of
from tensmith.driver import compile_module, results_of
from tensmith.options import Options
from tensmith.passes.discardable import AUDIT, CAPSULE
from tensmith.passes.manager import run_pipeline
from tensmith.pipeline import PLANNED
from tensmith_dialect.attributes import substitute_in
from tensmith_dialect.builder import Builder
from tensmith_dialect.errors import CompileError, Error
from tensmith_dialect.evaluation import evaluate
from tensmith_dialect.ir import Module, Op, Value
from tensmith_dialect.numerics import Probe
from tensmith_dialect.text.size_syntax import parse_size
from tensmith_dialect.types import ELEMENTS, DType, TensorType
from tensmith_runtime import Program, load
from tensmith_runtime.devices import HOST

from .inputs import inputs_for
from .single import function_of
from .subnormals import without_subnormals
from .verdicts import Claim, Verdict, worst

FORMAT_VERSION = 1
# Capsules, each with the element types to try it on.
Subjects = dict[Capsule, list[DType]]


def admitted(options: Options) -> Subjects:
    """Every capsule that the policy admits, and that there is a reference for."""
    registry = options.registry
    return {
        capsule: [element for element in ELEMENTS.values() if element.name in capsule.elements]
        for capsule in registry.capsules.values()
        if capsule.key not in registry.unavailable and options.policy.refusal(capsule) is None
        if capsule.operation in OPERATIONS
    }


def used_by(module: Module, options: Options) -> Subjects:
    planned = run_pipeline(module, PLANNED, options)
    subjects: Subjects = {}
    for op in planned.entry.ops:
        if op.name == AUDIT:
            subjects.setdefault(options.registry.capsules[op["capsule"]], [])
        elif CAPSULE in op.attributes:
            elements = subjects.setdefault(options.registry.capsules[op[CAPSULE]], [])
            data = op.operands[1:] if op.name == "graph.select" else op.operands[:1] or op.results
            elements += [x.tensor.element for x in data[:1] if x.tensor.element not in elements]
    everything = admitted(options)
    return {
        capsule: elements or everything.get(capsule, [])
        for capsule, elements in subjects.items()
        if capsule.operation in OPERATIONS
    }


def named_in(plan: Mapping[str, Any], options: Options) -> Subjects:
    """The capsules of a saved program's plan, each on every element type that it takes."""
    # For a GPU's program, the work on constants ran on the CPU.
    both = admitted(options) | admitted(replace(options, machine=None))
    known = {capsule.key: (capsule, elements) for capsule, elements in both.items()}
    if unknown := plan["capsules"].keys() - known.keys():
        raise CompileError(f"this Tensmith has no capsule {min(unknown)}")
    return dict(known[key] for key in plan["capsules"])


def _program(
    capsule: Capsule, probe: Probe, element: DType, sizes: dict[str, int]
) -> tuple[Module, Op] | None:
    """The probe as a module, if the op and the capsule take this element type."""
    operation, builder = OPERATIONS[capsule.operation], Builder()

    def type_of(shape: str, element: DType) -> TensorType:
        return TensorType(tuple(map(parse_size, shape.split())), element).substitute(sizes)

    arguments = [
        Value(type_of(shape, probe.elements.get(at, element)))
        for at, shape in enumerate(probe.shapes)
    ]
    operands = arguments if probe.result is None else []
    declared = [type_of(probe.result, element)] if probe.result else None
    definition = operation.definition
    given = {**operation.promise.attributes, **probe.attributes, CAPSULE: capsule.key}
    try:
        attributes = substitute_in(definition.normalize(given), sizes)
        op = builder.create(definition.name, operands, attributes, declared)
    except CompileError:
        return None
    refusal = capsule.refusal([x.tensor for x in operands], [x.tensor for x in op.results])
    if refusal or operation_of(op) is not operation:
        return None
    return function_of(arguments, builder, op.results), op


def _programs(
    capsule: Capsule, element: DType
) -> Iterator[tuple[Module, Op, Sequence[Mapping[str, int]]]]:
    """Each probe with its sizes. One module serves all, unless the capsule needs them fixed."""
    for probe in OPERATIONS[capsule.operation].definition.probes:
        for runs in ([run] for run in probe.runs) if capsule.shapes.fixed else [probe.runs]:
            fixed = dict(runs[0]) if capsule.shapes.fixed else {}
            if made := _program(capsule, probe, element, fixed):
                yield *made, runs


def _trials(
    capsule: Capsule, op: Op, program: Program, runs: Sequence[Mapping[str, int]]
) -> Iterator[Verdict]:
    for seed, sizes in enumerate(runs):
        types = [(x.type.concrete_shape(sizes), x.type.element) for x in program.inputs]
        claim = Claim.of(op, sizes, capsule.numerics)
        for inputs in inputs_for(claim.definition, types, capsule.numerics.special_values, seed):
            if not capsule.numerics.subnormals:
                inputs = [*map(without_subnormals, inputs)]
            operands = inputs[: len(op.operands)]
            pairs = zip(results_of(program, inputs), evaluate(op, operands, sizes), strict=True)
            for at, pair in enumerate(pairs):
                yield replace(claim, result=at).judge(operands, *pair)


def certify(
    capsule: Capsule,
    elements: Sequence[DType],
    options: Options,
    device: str,
    threads: int | None = None,
) -> dict[str, Any]:
    """One capsule's entry in the report. It does not hold if nothing could be tried."""
    options = replace(options, dims={}, constants={})
    if capsule.device == HOST and device != HOST:  # it ran once, on this machine
        options, device = replace(options, machine=None), HOST
    code, errors = hashlib.sha256(), {}
    for element in elements:
        verdicts: list[Verdict] = []
        try:
            for module, op, runs in _programs(capsule, element):
                program = load(compile_module(module, options), device, threads)
                code.update(
                    b"".join([program.executable.code, *program.executable.objects.values()])
                )
                with np.errstate(all="ignore"):
                    verdicts += _trials(capsule, op, program, runs)
        except Error as error:
            errors[element.name] = {"trials": 1, "holds": False, "failure": error.message}
            continue
        if verdicts:
            furthest = worst(verdicts)
            errors[element.name] = {
                "trials": len(verdicts),
                "holds": furthest.holds,
                "worst_ulps": _finite(max(verdict.ulps for verdict in verdicts)),
                "share_of_bound": _finite(furthest.share),
                "failure": None if furthest.holds else str(furthest),
            }
    return {
        "capsule": capsule.key,
        "trust": capsule.trust,
        "numerics": as_data(capsule.numerics),
        "code_sha256": code.hexdigest() if capsule.run is None else None,
        "holds": bool(errors) and all(entry["holds"] for entry in errors.values()),
        "elements": errors,
    }


def _finite(number: float) -> float | None:
    return round(number, 3) if math.isfinite(number) else None


def report_of(entries: Iterable[dict[str, Any]], options: Options, device: str) -> dict[str, Any]:
    capsules = list(entries)
    hashes = "".join(entry["code_sha256"] or "" for entry in capsules)
    return {
        "version": FORMAT_VERSION,
        "packages": {name: version(name) for name in ("tensmith", "llvmlite", "numpy")},
        "device": device,
        "target": options.target.name,
        "features": list(options.target.requires),
        "profile": options.profile,
        "code_sha256": hashlib.sha256(hashes.encode()).hexdigest(),
        "holds": all(entry["holds"] for entry in capsules),
        "capsules": capsules,
    }
