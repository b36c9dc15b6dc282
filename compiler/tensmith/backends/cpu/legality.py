"""How a CPU's kernels are legalized, with the ways around what LLVM does wrongly or slowly."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from tensmith.analysis.kernel import BYTE_VALUES
from tensmith.backends.legalize.accesses import Accesses
from tensmith.backends.legalize.kernel import Legality
from tensmith.backends.legalize.masks import Masks
from tensmith.loop.builder import Var
from tensmith.targets import Cpu
from tensmith_dialect import sizes
from tensmith_dialect.errors import CompileError
from tensmith_dialect.ir import Function, Op, Value
from tensmith_dialect.ops.legal import as_pointer
from tensmith_dialect.ops.loop import LANE
from tensmith_dialect.sizes import Monomial, Size
from tensmith_dialect.support.lazy import cached_property
from tensmith_dialect.types import (
    F16,
    F32,
    I8,
    UI8,
    BufferType,
    DType,
    element_in,
    lanes_in,
    with_lanes,
)
from tensmith_runtime.executable import ALIGNMENT

from .dots import bf16_intrinsic, native_instruction
from .lookups import looked_up

# LLVM's loop strength reduction takes more than quadratic time in a loop's addresses, and was a
# third of its time for a model. So it is shown one pointer in place of this many or more that
# differ by constants. Fewer may do better with an index register that they share with others.
_MANY_DISPLACEMENTS = 6
# Where LLVM sees rows that lie a symbolic stride apart, it steps from each to the next with an
# addition. That beats a register for each only for more rows than a register tile has.
_MANY_ROWS = 8

_FEWEST_LANES = 8  # in a part of a vector that is too wide for one AVX-512 register


def _is_native(op: Op, target: Cpu) -> bool:
    if op.name in ("loop.dot", "loop.dot_halves"):
        return native_instruction(op, target) is not None
    if op.name == "loop.dot_bf16":
        return bf16_intrinsic(op, target) is not None
    # Without the instruction, LLVM would call a helper that the process lacks.
    return target.converts_f16 and F16 in (element_in(x.type) for x in (*op.operands, op.result))


def scratch_layout(function: Function) -> tuple[dict[Op, Size], Size]:
    """Where each `loop.alloc` lies in a thread's scratch, and the scratch's length in bytes."""
    if "loop.threads" in function.attributes:
        raise CompileError(
            f"@{function.name} was lowered for a GPU: it has loop.threads", function.location
        )
    offsets: dict[Op, Size] = {}
    end: Size = 0
    for op in function.body.walk():
        if op.name == "loop.alloc" and isinstance(type := op.result.type, BufferType):
            if type.space != "private" or not sizes.names(type.count) <= set(
                function.attributes.get("loop.sizes", ())
            ):
                raise CompileError(
                    "a CPU buffer must be private, with a size that the kernel is passed",
                    op.location,
                )
            offsets[op], end = end, end + sizes.round_up(type.count * type.element.bytes, ALIGNMENT)
    return offsets, end


_Origin = tuple[Value, tuple[tuple[Monomial, int], ...]]


def _origin(buffer: Value, offset: Size) -> _Origin:
    """What accesses have in common whose first lanes lie a constant apart."""
    return buffer, tuple(term for term in sizes.terms(offset) if term[0] not in ((), (LANE,)))


class _Masks(Masks):
    def at_least(self, bound: Var, floors: Sequence[int]) -> Var:
        """Where LLVM 22 can tell that a part of a computed mask is false, its x86 back end may load
        that part with no mask at all. So the bound is hidden."""
        return super().at_least(bound.b.apply("opaque", bound), floors)

    def may_be_constant(self, admitted: Sequence[bool], stored: DType | None) -> bool:
        """If LLVM 22 sees that a truncating store has one lane of a register, its x86 back end
        stores that lane at its old width."""
        parts = (admitted[at : at + _FEWEST_LANES] for at in range(0, len(admitted), _FEWEST_LANES))
        may_truncate = stored is not None and stored.bits < 64 and stored is not F32
        return not (may_truncate and any(sum(part) == 1 for part in parts))


class _Accesses(Accesses):
    @cached_property
    def counts(self) -> Counter[_Origin]:
        ops = (op for op in self.function.body.walk() if "at" in op.attributes)
        return Counter(_origin(op.operands[0], op["at"]) for op in ops)

    @cached_property
    def rows(self) -> Counter[_Origin]:
        """How many origins lie apart by nothing but the kernel's sizes."""
        return Counter(map(self._without_sizes, self.counts))

    def _without_sizes(self, origin: _Origin) -> _Origin:
        passed = set(self.function.attributes.get("loop.sizes", ()))
        buffer, terms = origin
        return buffer, tuple(term for term in terms if not passed.issuperset(term[0]))

    def outside(self, buffer: Value, offset: Size, pointer: Var) -> Var:
        """LLVM's analysis of a loop would follow the pointer through all the arithmetic that
        places a task, for each of the loop's addresses. That took a fifth of its time."""
        op = pointer.value.op
        is_computed = op is not None and op.name == "loop.offset"
        is_single = as_pointer(pointer.value.type).lanes == 1
        is_few = self.rows[self._without_sizes(_origin(buffer, offset))] < _MANY_ROWS
        return self.b.apply("opaque", pointer) if is_computed and is_single and is_few else pointer

    def base(self, buffer: Value, offset: Size, pointer: Var) -> Var:
        is_single = as_pointer(pointer.value.type).lanes == 1
        is_moving = pointer.depth > 0 and is_single and isinstance(buffer.type, BufferType)
        if not is_moving or self.counts[_origin(buffer, offset)] < _MANY_DISPLACEMENTS:
            return pointer
        return self.b.apply("opaque", pointer)

    def access(self, op: Op, stored: Var | None) -> list[Var]:
        """Nothing moves out of a guard's branch, so the address is made before it. Its parts then
        leave the loops that they do not depend on."""
        if stored is None and (found := self._looked_up(op)) is not None:
            return [found]
        is_guarded = not all(map(self.indices.varies, op["where"]))
        if is_guarded and (line := self.indices.line_of(op["at"])) and line[1] in (0, 1):
            self.address(op.operands[0], line[0])
        return super().access(op, stored)

    def _looked_up(self, op: Op) -> Var | None:
        b, table, at = self.b, op.operands[0], op["at"]
        element, lanes = element_in(op.result.type), lanes_in(op.result.type)
        is_table = isinstance(table.type, BufferType) and table.type.count == BYTE_VALUES
        if not (is_table and element in (I8, UI8) and lanes > 1) or self.indices.line_of(at):
            return None

        def read(start: int, count: int) -> Var:
            place = [self.address(table, start)]
            return b.effect("read", place, with_lanes(element, count), align=1)[0].bitcast(UI8)

        assert isinstance(b.target, Cpu)
        found = looked_up(b.target, self.indices.in_lanes(at, UI8, lanes), read)
        if found is not None and op["where"]:
            found = b.select(self.masks.of(op["where"], lanes), found, 0)
        return None if found is None else found.bitcast(element)

    def write(self, op: Op, x: Var, where: Sequence[Size], align: int) -> None:
        """Lanes that lie evenly apart need no vector of addresses, which LLVM would take apart."""
        first, step = self.indices.line_of(op["at"]) or (0, 0)
        if where or abs(step) <= 1 or x.lanes == 1:
            return super().write(op, x, where, align)
        for at in range(x.lanes):
            lane, place = (
                self.b.shuffle(x, x, [at]),
                self.address(op.operands[0], first + step * at),
            )
            self.b.effect("write", (place, lane), align=align)


LEGALITY = Legality(
    _is_native, scratch=lambda kernel: scratch_layout(kernel)[0], masks=_Masks, accesses=_Accesses
)
