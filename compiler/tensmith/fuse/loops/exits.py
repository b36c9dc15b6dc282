"""When an element may leave a loop by itself.

If a mask that is false stays false in the next step, and leaves the loop's results as they are,
then by induction no later step changes them. That lets a counted loop end early, and lets each
element end a loop that runs as long as any of them is live.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from tensmith_dialect import sizes
from tensmith_dialect.ir import Op, Value
from tensmith_dialect.ops.movement.views import RESHAPES
from tensmith_dialect.types import I1

from .terms import RESULT, Scope, Term, Terms

_MAX_MASKS = 16  # each takes a walk over the step
_OPPOSITE = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}


@dataclass(frozen=True)
class Clause:
    """Some element of `tensor`, compared with `bound` if there is one, is `truth`."""

    tensor: Value
    truth: bool
    kind: str = ""
    bound: Value | None = None


def clauses_of(value: Value, truth: bool = True) -> Iterator[Clause]:
    """A single i1 is `truth` exactly if all of these hold."""
    op = value.op
    match op.name.removeprefix("graph.") if op else "":
        case _ if op is None:
            yield Clause(value, truth)
        case "not":
            yield from clauses_of(op.operands[0], not truth)
        case name if name == ("and" if truth else "or") or op.name in RESHAPES:
            for operand in op.operands:
                yield from clauses_of(operand, truth)
        case "compare":
            yield _compared(op, truth) or Clause(value, truth)
        case _:
            yield Clause(_under(value, "max" if truth else "min"), truth)


def _under(value: Value, *kinds: str) -> Value:
    """The tensor that reductions of these kinds make `value` of."""
    while (op := value.op) and (
        op["kind"] in kinds if op.name == "graph.reduce" else op.name in RESHAPES
    ):
        value = op.operands[0]
    return value


def _compared(op: Op, truth: bool) -> Clause | None:
    """For a count of live elements, or an extreme. A maximum of floats is no such clause: one NaN
    makes it NaN, and so ends the loop for all."""
    (total, bound), kind = op.operands, op["kind"]
    element, said = total.tensor.element, kind if truth else _OPPOSITE[kind]
    terms = _under(total, "sum", "max")
    if (
        said in ("gt", "ne")
        and (cast := terms.op)
        and (cast.name, *(x.tensor.element for x in cast.operands)) == ("graph.cast", I1)
        and (zero := bound.op)
        and zero.name == "graph.constant"
        and zero["value"].elements[0] == 0
        and terms is not total
    ):
        is_sum = _under(total, "max") is not terms
        may_wrap = is_sum and element.is_integer and element.bits < 64
        may_wrap = may_wrap and not sizes.at_most(terms.tensor.count, element.limits[1])
        is_empty_max = said == "ne" and _under(total, "sum") is not terms  # which is not 0
        return None if may_wrap or is_empty_max else Clause(cast.operands[0], True)
    extreme = {"gt": "max", "lt": "min"}.get(said)
    if extreme and element.is_integer and (terms := _under(total, extreme)) is not total:
        return Clause(terms, truth, kind, bound)
    return None


def facts_of(term: Term, truth: bool) -> dict[Term, bool]:
    """What follows of an i1's parts, if it is `truth`."""
    facts, waiting = dict[Term, bool](), [(term, truth)]
    while waiting:
        term, truth = waiting.pop()
        if term not in facts and term.name == "graph.not":
            waiting.append((term.operands[0], not truth))
        elif term not in facts and term.name == ("graph.and" if truth else "graph.or"):
            waiting += [(x, truth) for x in term.operands]
        facts[term] = truth
    return facts


def is_final(t: Terms, loop: Scope, live: Term) -> bool:
    """Whether no later step changes the loop's results, once `live` is false."""
    facts, states = facts_of(live, False), list(loop.next)
    after = dict(zip(states, t.assuming([*loop.next.values()], loop, facts), strict=True))
    before = t.assuming(states, loop, facts)
    if any(
        after[x] is not same for x, same in zip(states, before, strict=True) if x in loop.results
    ):
        return False
    unchanged = {x for x, same in zip(states, before, strict=True) if after[x] is same}

    def a_step_later(term: Term) -> Term | None:
        if term.name == RESULT or t.scope_of(term.mentions) is loop:
            return replace(term)  # a value of which nothing is known
        return term if term in unchanged else after.get(term)

    (later,) = t.assuming(t.replaced([live], loop, a_step_later), loop, facts)
    return later.constant is not None and not later.constant


def early_exit(t: Terms, loop: Scope) -> Term | None:
    """A mask of a counted loop's step that is final."""
    masks: dict[Term, None] = {}

    def note(term: Term) -> None:
        if term.name in ("graph.select", "graph.cast") and term.operands[0].element is I1:
            masks[term.operands[0]] = None
        elif term in loop.next and term.element is I1:
            masks[term] = None

    t.replaced([*loop.next.values()], loop, note)
    candidates = [mask for mask in masks if mask.scope is loop][:_MAX_MASKS]
    either = (live for mask in candidates for live in (mask, t.graph("not", mask)))
    return next((live for live in either if is_final(t, loop, live)), None)
