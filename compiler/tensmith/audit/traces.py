"""Runs a module op by op, and finds where two such runs first differ."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from tensmith.options import Options
from tensmith.passes.discardable import is_node, nodes_of
from tensmith.plan.planner import with_capsules
from tensmith_dialect.errors import InputError
from tensmith_dialect.evaluation import evaluate
from tensmith_dialect.interpreter import Interpreter, Launcher
from tensmith_dialect.ir import Module, Op
from tensmith_dialect.types import Array

from .scopes import Execution, Steps, scopes_in
from .verdicts import Verdict, difference

Runner = Callable[[Execution], Sequence[Array]]


def interpreted(run: Execution) -> Sequence[Array]:
    return evaluate(run.op, run.operands, run.sizes)


def run_module(
    module: Module,
    options: Options,
    inputs: Sequence[Array],
    runner: Runner,
    launcher: Launcher,
    watch: Callable[[Execution, Sequence[Array]], None],
) -> list[Array]:
    """`runner` has the nodes and kernels. `watch` sees each of those, and each launch."""
    selected, _ = with_capsules(module, options)
    scopes = scopes_in(selected)

    def evaluator(op: Op, operands: Sequence[Array], sizes: Mapping[str, int]) -> Sequence[Array]:
        run = Execution(op, operands, dict(sizes), scopes[op], selected)
        if op.name == "loop.launch":
            results = launcher(selected, op, operands, sizes)
        else:
            compute = runner if is_node(op) or op.name == "kernel.compute" else interpreted
            try:
                results = compute(run)
            except InputError:
                interpreted(run)  # its error has this op's place, and gets the loops' steps
                raise
        watch(run, results)
        return results

    interpreter = Interpreter(selected, options.constants, evaluator, lambda _, *x: evaluator(*x))
    scopes |= {normal: scopes[op] for op, normal in interpreter.normal_forms.items()}
    return interpreter(*inputs)


@dataclass
class Trace:
    """One run of a module."""

    results: list[Array] = field(default_factory=list)
    # For a node and the steps of some outer loops: the last op that ran for it in those steps.
    last: dict[tuple[int, Steps], tuple[Execution, Sequence[Array]]] = field(default_factory=dict)

    @staticmethod
    def of(
        module: Module,
        options: Options,
        inputs: Sequence[Array],
        runner: Runner,
        launcher: Launcher,
    ) -> Trace:
        trace = Trace()
        trace.results = run_module(module, options, inputs, runner, launcher, trace._record)
        return trace

    @property
    def executions(self) -> list[Execution]:
        return [run for run, _ in self.last.values()]

    def _record(self, run: Execution, results: Sequence[Array]) -> None:
        steps, nodes = run.steps, nodes_of(run.op)
        for depth in range(len(steps) + 1) if results and nodes else ():
            self.last.pop(key := (max(nodes), steps[:depth]), None)  # keeps them in order of time
            self.last[key] = run, results

    def first_departure(self, baseline: Trace) -> tuple[Execution, Op, Verdict] | None:
        """The first op whose result is not that of the node that it stands for, and that node. An
        op that has left a loop is compared with the node's last step."""
        for (node, steps), (run, results) in self.last.items():
            if steps != run.steps:
                continue
            # Each result of a kernel that has several, or a loop, is that of any of its nodes.
            has_loop = any(len(baseline._steps_of(n, steps)) > len(steps) for n in nodes_of(run.op))
            nodes = nodes_of(run.op) if len(results) > 1 or has_loop else [node]
            meant = [baseline.last[n, steps] for n in nodes[::-1] if (n, steps) in baseline.last]
            for got in results:
                verdicts = [
                    (original.op, difference([got], [x]))
                    for original, expected in meant
                    for x in expected
                    if (x.shape, x.dtype) == (got.shape, got.dtype)
                ]
                if verdicts and all(verdict for _, verdict in verdicts):
                    op, verdict = verdicts[0]
                    assert verdict is not None
                    return run, op if len(nodes) == 1 else run.op, verdict
        return None

    def _steps_of(self, node: int, outer: Steps) -> Steps:
        return self.last[node, outer][0].steps if (node, outer) in self.last else ()
