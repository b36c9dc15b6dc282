"""The host program as one structured C function, written with the steps of fixed/call.c."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

from tensmith.backends.source.language import indented
from tensmith_dialect import sizes
from tensmith_dialect.details import WORDS, Word, pieces_of
from tensmith_dialect.errors import Location
from tensmith_dialect.ops.loop import WORKERS
from tensmith_dialect.signature import Guard, observed_name
from tensmith_dialect.sizes import Size
from tensmith_runtime import Executable
from tensmith_runtime import instructions as host
from tensmith_runtime.executable import Buffer, Launch

from .interface import members
from .literals import escaped, in_format
from .sizes import Sizes
from .weights import layout

_WIDTH = 96  # of a line, before it is indented


def _call(function: str, arguments: Iterable[str], end: str = ";") -> list[str]:
    lines = [f"{function}("]
    for argument in arguments:
        if len(lines[-1]) + len(argument) > _WIDTH and not lines[-1].endswith("("):
            lines[-1:] = lines[-1].rstrip(), " " * (len(function) + 1)
        lines[-1] += f"{argument}, "
    return [*lines[:-1], f"{lines[-1].removesuffix(', ')}){end}"]


def _listed(macro: str, items: Sequence[str]) -> list[str]:
    """As several arguments if it is long, so that a line may break between them."""
    text = f"{macro}({', '.join(items) or 0})"
    return [text] if len(text) < _WIDTH - 20 else text.split(", ")


def _block(opening: str, lines: Iterable[str]) -> list[str]:
    return [f"{opening} {{", *map(indented, lines), "}"]


class HostProgram:
    def __init__(self, executable: Executable, name: str) -> None:
        self.executable, self.signature, self.name = executable, executable.signature, name
        signature, every = self.signature, executable.every_instruction
        self.inputs = [f"inputs->{x}" for x in members(signature.inputs, "input")]
        self.outputs = [f"outputs->{x}" for x in members(signature.outputs, "output")]
        self.observed = {
            observed_name(at, axis): f"*{self.inputs[at]}.data"
            if axis is None
            else f"{self.inputs[at]}.shape[{axis}]"
            for at, axis in signature.observed
        }
        given = {**self.observed, WORKERS: "call->pool->threads"}
        self.size = Sizes(given, signature.derivations, sorted(executable.run_time_names))
        self.constants = layout(executable.constants)[0]
        heap = [buffer for buffer in executable.buffers if buffer.kind == "heap"]
        self.heap_blocks = len(heap)
        self.blocks = {buffer: f"call->heap[{at}]" for at, buffer in enumerate(heap)}
        self.blocks |= {
            Buffer("output", at): f"call->results[{at}]" for at in signature.open_outputs
        }
        rotated = (b for each in every if isinstance(each, host.Rotate) for b in each.buffers)
        moving = dict.fromkeys(buffer for buffer in rotated if buffer.kind == "workspace")
        self.moving = {buffer: f"carried{at}" for at, buffer in enumerate(moving)}
        self.loops = itertools.count()

    def limits(self) -> dict[str, int]:
        """The lengths of the arrays in the fixed text. C has no empty ones."""
        lengths = {
            "MOST_BUFFERS": max((len(x.buffers) + 1 for x in self.executable.launches), default=0),
            "DETAIL_WORDS": WORDS,
            "HEAP_BLOCKS": self.heap_blocks,
            "RESULT_BLOCKS": len(self.outputs),
            "EXTENTS": len(self.inputs) + len(self.outputs),
        }
        return {name: max(length, 1) for name, length in lengths.items()}

    def text(self) -> str:
        stop, size = "if (call->error.status) return;", self.size
        checks = [*self.guards()]
        checked, size.lines = size.lines, []
        memory = [*self.memory()]
        moving = [f"char *{x} = workspace + {size(b.offset)};" for b, x in self.moving.items()]
        program = [*self.instructions(self.executable.host_program, False)]
        for at in self.signature.open_outputs:  # its shape, too, may overflow
            shape = ", ".join(map(size, self.signature.outputs[at].type.shape))
            program.append(f"const int64_t shape{at}[] = {{{shape}}};")
        results = [*self.results()]
        paragraphs = (
            [*self.shapes(), stop],
            [*checked, *checks],
            size.lines,
            [*memory, stop, *moving],
            [*program, stop],
            results,
        )
        body = "\n\n".join(indented("\n".join(lines)) for lines in paragraphs if lines)
        taken = f"const {self.name}_inputs *inputs, {self.name}_outputs *outputs"
        return f"static void follow(call *call, {taken}) {{\n{body}\n}}\n"

    # Before and after the launches

    def shapes(self) -> Iterator[str]:
        for input, member in zip(self.signature.inputs, self.inputs, strict=True):
            name = f'"{escaped(input.name)}"'
            if input.size is not None:
                yield f"need_data(call, {name}, {member}.data);"
            if input.type.rank:
                yield f"check_axes(call, {name}, {member}.shape, {input.type.rank});"

    def guards(self) -> Iterator[str]:
        signature = self.signature
        stated = {guard.condition: guard for guard in signature.guards}
        axes = [sizes.symbol(observed_name(*at)) for at in signature.observed if at[1] is not None]
        for condition in signature.checks:
            slack = sizes.substitute(condition.left - condition.right, signature.derivations)
            if condition.relation == "eq" or slack not in axes:  # else `check_axes` has seen to it
                yield from self.check(stated.get(condition, Guard(condition)), False)

    def memory(self) -> Iterator[str]:
        signature, size = self.signature, self.size
        for at, (input, member) in enumerate(zip(signature.inputs, self.inputs, strict=True)):
            is_written = "false" if input.donate is None else "true"
            given = f'"{escaped(input.name)}"', f"{member}.data", size(input.type.bytes), is_written
            yield from _call(f"void *in{at} = borrow", ["call", *given])
        for at, (output, member) in enumerate(zip(signature.outputs, self.outputs, strict=True)):
            named = "call", f'"{escaped(output.name)}"', f"{member}.data"
            if at in signature.open_outputs:
                yield from _call("refuse_data", named)
            elif at not in signature.donors:
                shape = _listed("SIZES", [*map(size, output.type.shape)])
                given_shape = f"{member}.shape" if output.type.rank else "NULL"
                wanted = f"&call->results[{at}]", size(output.type.bytes), given_shape, *shape
                yield from _call(
                    f"void *out{at} = provide", [*named, *wanted, f"{output.type.rank}"]
                )
        room = "&call->error", "&call->workspace->tensors", size(self.executable.workspace_bytes)
        yield from _call("char *workspace = reserve", room)

    def results(self) -> Iterator[str]:
        donors = self.signature.donors
        for at, member in enumerate(self.outputs):
            buffer = Buffer("input", donors[at]) if at in donors else Buffer("output", at)
            yield f"{member}.data = {'(void *)' * (buffer in self.blocks)}{self.address(buffer)};"
            for axis, length in enumerate(self.signature.outputs[at].type.shape):
                spelled = f"shape{at}[{axis}]" if buffer in self.blocks else self.size(length)
                yield f"{member}.shape[{axis}] = {spelled};"

    # The instructions

    def address(self, buffer: Buffer) -> str:
        if buffer in self.blocks:
            return f"{self.blocks[buffer]}.data"
        if buffer in self.moving:
            return self.moving[buffer]
        match buffer.kind:
            case "workspace":
                return f"workspace + {self.size(buffer.offset)}".removesuffix(" + 0")
            case "constant":
                return f"call->weights + {self.constants[buffer.index]}"
        return f"{buffer.kind.removesuffix('put')}{buffer.index}"

    def instructions(self, program: Sequence[host.Instruction], in_branch: bool) -> Iterator[str]:
        def size(x: Size) -> str:
            return self.size(x, in_branch)

        for each in program:
            match each:
                case host.Run(position):
                    yield from self.launch(self.executable.launches[position], in_branch)
                case host.Repeat():
                    yield from self.repeat(each, in_branch)
                case host.Continue(condition):
                    yield f"if (!is_true(call, {self.address(condition)})) break;"
                case host.Branch(condition, then, otherwise):
                    test = f"if (is_true(call, {self.address(condition)}))"
                    lines = _block(test, self.instructions(then, True))
                    if otherwise:
                        lines[-1:] = _block("} else", self.instructions(otherwise, True))
                    yield from lines
                case host.Rotate(buffers):
                    type, places = ("block", self.blocks)
                    if buffers[0] in self.moving:
                        type, places = "char *", self.moving
                    for a, b in itertools.pairwise(buffers):
                        yield f"SWAP({type}, {places[a]}, {places[b]});"
                case host.Read(name, buffer):
                    yield f"{size(sizes.symbol(name))} = read_size(call, {self.address(buffer)});"
                case host.Assign((name,), (value,)):
                    yield f"{size(sizes.symbol(name))} = {size(value)};"
                case host.Assign(names, values):
                    held = f"const int64_t next[] = {{{', '.join(map(size, values))}}};"
                    moves = (f"{size(sizes.symbol(x))} = next[{at}];" for at, x in enumerate(names))
                    yield from ("{", *map(indented, (held, *moves)), "}")
                case host.Allocate(buffer, length):
                    yield f"reserve(&call->error, &{self.blocks[buffer]}, {size(length)});"
                case host.Check(guard):
                    yield from self.check(guard, in_branch)

    def repeat(self, loop: host.Repeat, in_branch: bool) -> list[str]:
        """The body may give the names in `steps` other values."""
        step, test = f"step{next(self.loops)}", "!call->error.status"
        start = f"int64_t {step} = 0"
        if loop.steps is not None:
            start += f", {step}_end = {self.size(loop.steps, in_branch)}"
            test = f"{step} < {step}_end && {test}"
        body = [*self.instructions(loop.body, in_branch)]
        if loop.index is not None:
            body.insert(0, f"{self.size(sizes.symbol(loop.index))} = {step};")
        elif loop.steps is None:
            return _block(f"while ({test})", body)
        return _block(f"for ({start}; {test}; {step}++)", body)

    def launch(self, launch: Launch, in_branch: bool) -> list[str]:
        tensors = itertools.takewhile(lambda buffer: buffer.kind != "status", launch.buffers)
        buffers = [*map(self.address, tensors), *["FAULT"] * (launch.fault is not None)]
        costs = launch.tasks, launch.cycles, launch.scratch_bytes
        passed = [self.size(size, in_branch) for size in launch.sizes]
        arguments = ["call", launch.kernel, *(self.size(size, in_branch) for size in costs)]
        arguments += [*_listed("BUFFERS", buffers), *_listed("SIZES", passed)]
        if launch.fault is None:
            return _call("launch", arguments)
        words, message = list[str](), ""
        for piece in pieces_of(launch.details) if launch.details else [launch.fault]:
            if isinstance(piece, Word):
                type, field = ("long long", "d") if piece.is_signed else ("unsigned long long", "u")
                words.append(f"({type})call->fault.details[{piece.at}]")
            message += f"%ll{field}" if isinstance(piece, Word) else in_format(piece)
        failure = self.failure("BAD_INDEX", launch.location, message, words)
        return [*_call("if (launch", arguments, ")"), *failure]

    def check(self, guard: Guard, in_branch: bool) -> list[str]:
        """Its message is that of `check_guard`."""
        condition = guard.condition
        names = sorted(sizes.names_of((condition.left, condition.right)))

        def spelled(text: str) -> str:
            readable = re.sub(r"\$in\w+", lambda x: self.observed.get(x[0], x[0]), text)
            return in_format(readable.replace("inputs->", ""))

        message = in_format(condition.reason)
        if names:
            values = ", ".join(f"{spelled(name)} = %lld" for name in names)
            message += f": {spelled(str(condition))} fails for {values}"
        left, right = (self.size(side, in_branch) for side in (condition.left, condition.right))
        numbers = [f"(long long){self.size(sizes.symbol(name))}" for name in names]
        test = f"if ({left} {'!=' if condition.relation == 'eq' else '<'} {right})"
        return [test, *self.failure("BAD_SIZES", guard.location, message, numbers)]

    def failure(
        self, status: str, location: Location | None, message: str, numbers: Sequence[str]
    ) -> Iterator[str]:
        text = f'"{in_format(f"{location}: ") if location else ""}{message}"'
        call = _call("fail", ["&call->error", f"{self.name.upper()}_{status}", text, *numbers])
        return map(indented, call)
