"""The pass that runs each kernel's recipe."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from tensmith.analysis.bounds import Bounds
from tensmith.analysis.cost import kernel_cost
from tensmith.analysis.kernel import Kernel
from tensmith.analysis.legality import doubts, is_free_of_races, kernel_findings
from tensmith.kernel.index_check import IndexCheck, checks_in, messages_of
from tensmith.kernel.point import Frame
from tensmith.kernel.recipe import Grid
from tensmith.loop.complex import ComplexBuilder
from tensmith.options import Options
from tensmith.passes.discardable import COPY, NEEDED, SPLIT, TUNED
from tensmith.passes.manager import define_pass
from tensmith.targets import Target
from tensmith_dialect.attributes import Symbol, substitute_in
from tensmith_dialect.builder import Builder, rewrite
from tensmith_dialect.conditions import Condition
from tensmith_dialect.ir import Function, Module, Op, Value, fresh_name
from tensmith_dialect.ops.kernel import overwritten
from tensmith_dialect.ops.loop import at_launch
from tensmith_dialect.ranges import Ranges
from tensmith_dialect.sizes import Shape, Size, substitute, symbol
from tensmith_dialect.types import BufferType, TensorType

from .long_sizes import with_short_sizes
from .narrow_indices import with_narrow_indices
from .open_sizes import Opened
from .request import Request
from .schedules import lowering_key, recipe_of, schedule_of
from .task_counts import with_task_counts


@define_pass("lower")
def lower(module: Module, options: Options) -> Module:
    """Turns each kernel into a loop function and a launch. Equal kernels share one function."""

    def functions(requests: Mapping[str, Request]) -> dict[str, Function]:
        return {name: lower_kernel(name, x, options.target) for name, x in requests.items()}

    return with_launches(module, options.target, functions)


def with_launches(
    module: Module,
    target: Target,
    functions_for: Callable[[Mapping[str, Request]], Mapping[str, Function]],
    shared: Callable[[Mapping[str, Request]], Mapping[str, Opened]] = lambda requests: {},
    verifies: bool = True,
) -> Module:
    """A launch for each kernel. The distinct ones are requested all at once, under their names.
    Before that, those that are to share their code get the requests that `shared` gives."""
    bounds, parents = Bounds.of(module), module.entry.parents()
    names, callees = dict[object, str](), dict[Op, str]()
    requests, derived = dict[str, Request](), dict[str, Mapping[str, Size]]()
    for op in (op for op in module.entry.ops if op.name == "kernel.compute"):
        steps = _steps_around(op, parents) if checks_in(op) else ()
        if (key := (lowering_key(op), steps)) not in names:
            if verifies:
                doubts(kernel_findings(op, bounds.at(op)))
            request, values = _request_for(op, bounds.at(op), steps, target)
            name = names[key] = fresh_name(f"{request.kernel.family}{len(names)}", module.functions)
            requests[name], derived[name] = request, values
        callees[op] = names[key]
    for name, (request, values) in shared(requests).items():
        requests[name] = request
        derived[name] = {**derived[name], **substitute_in(values, derived[name])}
    made, guards = dict[str, Function](), dict[str, list[Condition]]()
    for name, function in functions_for(requests).items():
        made[name], guards[name] = with_narrow_indices(_deriving(function, derived[name]), target)

    def launch(b: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
        if (callee := callees.get(op)) is None:
            return None
        checks, steps = checks_in(op), requests[callee].steps
        for guard in guards[callee]:
            b.require(guard)
        attributes: dict[str, Any] = {"kernel": Symbol(callee), "into": op["into"]}
        attributes |= {name: op[name] for name in (COPY, NEEDED, TUNED) if name in op.attributes}
        if checks:
            b.location = checks[0].location or op.location
            attributes |= messages_of(checks, steps)
        # The arguments that a recipe adds are memory for it to work in: results that nobody reads.
        added = made[callee].arguments[len(operands) + len(op.results) + 2 * bool(checks) :]
        types = [x.type for x in op.results]
        types += [
            TensorType((at_launch(made[callee], x.type.count),), x.type.element)
            for x in added
            if isinstance(x.type, BufferType)
        ]
        return b.create("loop.launch", operands, attributes, types).results[: len(op.results)]

    entry = rewrite(module.entry, launch, {**module.functions, **made})
    return module.with_functions(entry, *made.values())


def _request_for(op: Op, bounds: Bounds, steps: Shape, target: Target) -> Opened:
    short, derived = with_short_sizes(op)
    if derived:  # its names would hide from the default schedule how long axes are
        settings = asdict(schedule_of(Kernel.of(op), target))
        short.attributes = {**short.attributes, "schedule": settings}
    return Request(short, is_free_of_races(op, bounds), steps), derived


def _steps_around(op: Op, parents: Mapping[Op | Value, Op]) -> Shape:
    """The indices of the loops that it stands in, the outermost first."""
    if (parent := parents.get(op)) is None:
        return ()
    index = parent.attributes.get("index")
    return _steps_around(parent, parents) + ((symbol(index),) if index else ())


def _deriving(function: Function, derived: Mapping[str, Size]) -> Function:
    """The plan shows a kernel's costs as they stand, so they are in the program's own names."""
    if not derived:
        return function
    stated = function.attributes
    keys = ("loop.operations", "loop.bytes", "loop.recurrences")
    costs = {
        key: Ranges().simplify(substitute(stated[key], derived)) for key in keys if key in stated
    }
    own = substitute_in(stated.get("loop.derived", {}), derived)
    return replace(function, attributes={**stated, **costs, "loop.derived": {**derived, **own}})


def lower_kernel(name: str, request: Request, target: Target) -> Function:
    kernel, parallel, steps = request.kernel, request.parallel, request.steps
    b, results = ComplexBuilder(target), [result.tensor for result in kernel.op.results]
    inputs = {
        value: b.argument(BufferType.of(value.tensor), f"in{at}", read_only=True)
        for at, value in enumerate(kernel.inputs)
    }
    outputs = [
        b.argument(BufferType(result.count, result.element), f"out{at or ''}")
        for at, result in enumerate(results)
    ]
    for result, into in overwritten(kernel.op.attributes).items():
        inputs[kernel.inputs[into]] = outputs[result]
    check = IndexCheck.of(b, checks, steps) if (checks := checks_in(kernel.op)) else None
    settings, cost = schedule_of(kernel, target), kernel_cost(kernel, target)
    if all(result.count == 0 for result in results):
        grid = Grid(0, 1 if target.is_simt else None)
    else:
        frame = Frame(b, kernel, inputs, outputs, check)
        grid = recipe_of(kernel, target).lower(frame, settings)
    cycles = cost.cycles if parallel else 0  # a launch that costs nothing keeps to one thread
    shape = {"cycles": cycles} if grid.threads is None else {"threads": grid.threads}
    function = b.finish(name, grid.tasks, **shape, operations=cost.operations, bytes=cost.bytes)
    discardable: dict[str, Any] = {"loop.schedule": asdict(settings)}
    if grid.instructions:
        discardable["loop.instructions"] = grid.instructions
    if grid.recurrences is not None and SPLIT not in kernel.op.attributes:  # the program's own
        discardable["loop.recurrences"] = grid.recurrences
    if b.products:
        discardable["loop.products"] = tuple(b.products)
    return with_task_counts(replace(function, attributes={**function.attributes, **discardable}))
