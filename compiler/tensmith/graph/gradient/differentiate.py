"""The pass `grad`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tensmith.graph.simplify.inline import inline
from tensmith.graph.simplify.redundancy import without_dead_ops, without_repeats
from tensmith.graph.simplify.specialize import as_type
from tensmith.options import Options
from tensmith.passes.discardable import nodes_of
from tensmith.passes.manager import define_pass
from tensmith_dialect.backward import has_cotangent
from tensmith_dialect.builder import Builder, rewrite, rewrite_graphs
from tensmith_dialect.errors import CompileError, counted, hint_among
from tensmith_dialect.ir import Function, Module, Op, Port, Value, fresh_name
from tensmith_dialect.ops import flow
from tensmith_dialect.signature import Signature


def _in_every_call(b: Builder, op: Op, operands: Sequence[Value]) -> Sequence[Value] | None:
    """A call that runs once is not inlined, and would hide the parameters that it reads."""
    return b.keep(op, operands, once=False) if op.name == "func.call" and op["once"] else None


def _parameters_first(function: Function, names: Sequence[str]) -> tuple[list[Op], Function]:
    """One op for each of these parameters, and the function that reads those from around it."""
    b, found = Builder(), dict[str, Value]()

    def lift(inner: Builder, op: Op, operands: Sequence[Value]) -> Value | None:
        if op.name != "graph.parameter" or op["name"] not in names:
            return None
        if op["name"] not in found:
            (found[op["name"]],) = b.keep(op, (), fresh=True)
        return as_type(inner, found[op["name"]], op.result.tensor)

    return b.ops, rewrite(function, lift)


def _check_result(function: Function, aux: bool) -> None:
    name, results = f"@{function.name}", function.results
    if not results or (results[1:] and not aux):
        hint = ": with has_aux, or the pass's option aux, it is that of the first" * bool(results)
        message = (
            f"a gradient is that of one result, but {name} has {counted(len(results), 'result')}"
        )
        raise CompileError(message + hint, function.location)
    if (type := results[0].tensor).count != 1 or not type.element.is_float:
        raise CompileError(
            f"a gradient is that of one real number, but {name} gives a {type}"
            + ": reduce it, for example with graph.reduce_sum" * type.element.is_float,
            function.body.ops[-1].location,
        )


def _variables(function: Function, parameters: Sequence[Op], names: Sequence[str]) -> list[Value]:
    known = {
        op["name"]: op.result for op in (*function.ops, *parameters) if op.name == "graph.parameter"
    }
    known |= {port.name: x for port, x in zip(function.inputs, function.arguments, strict=True)}
    if not names:
        raise CompileError("a gradient needs a name in 'wrt', of an argument or a parameter")
    for name in names:
        if name not in known:
            message = f"@{function.name} has no argument or parameter '{name}'"
            raise CompileError(message + hint_among(name, known), function.location)
        if names.count(name) > 1:
            raise CompileError(f"'{name}' stands twice in 'wrt'")
        if not has_cotangent(known[name]):
            message = f"'{name}' is a {known[name].type}, and only floats have a gradient"
            raise CompileError(message, function.location)
    return [known[name] for name in names]


@define_pass("grad")
def grad(
    module: Module,
    options: Options,
    *,
    wrt: tuple[str, ...] = (),
    value: bool = False,
    aux: bool = False,
) -> Module:
    """Replaces a scalar result by its gradients, with respect to these arguments or parameters.

    With `value` the result stays, ahead of them. With `aux` there may be more, which follow them.
    """
    from .reverse_mode import with_gradients  # late: every compilation lists this pass

    if module.entry.is_kernel or any(map(nodes_of, module.entry.ops)):
        message = "a gradient is taken ahead of number-nodes, the rewrites and the planner"
        raise CompileError(message, module.entry.location)
    inlined = inline.run(rewrite_graphs(module, _in_every_call), options)
    parameters, function = _parameters_first(inlined.entry, wrt)
    _check_result(function, aux)
    variables, b = _variables(function, parameters, wrt), Builder(inlined.functions)
    b.taken_sizes = {*Signature.of(function).derivations, *flow.run_time_names(function)}
    b.ops += parameters
    *ops, end = function.body.ops
    (loss, *others), gradients = with_gradients(b, ops, end.operands, variables)
    b.location = end.location
    b.create("func.return", [*[loss] * value, *gradients, *others])

    outputs, taken = [*function.outputs[:value]], [port.name for port in function.outputs]
    for name in wrt:
        taken.append(fresh_name(f"grad_{name}", taken))
        outputs.append(Port(taken[-1]))
    shift = len(outputs) - 1  # of the other results, which arguments may be donated to
    inputs = (replace(x, donate=x.donate + shift if x.donate else None) for x in function.inputs)
    outputs += function.outputs[1:]
    function = replace(function.with_ops(b.ops), inputs=tuple(inputs), outputs=tuple(outputs))
    function = without_dead_ops(without_repeats(function))
    return replace(inlined.with_functions(function), weights=module.weights)
