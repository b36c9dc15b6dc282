"""One LLVM function, compiled for the host and for a GPU, gives the same bits on both.

So whatever instructions the NVPTX back end selects are checked against a real processor.
"""

import ctypes
import itertools
import random

import llvmlite.binding as llvm
import numpy as np
import pytest

from tests.runtime.cuda.sim.launching import launch

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()

# sm_80, sm_90 and sm_100 each bring instructions that the back end prefers.
GPUS = {"sm_75": "+ptx65", "sm_80": "+ptx70", "sm_90": "+ptx78", "sm_100": "+ptx88"}
INTEGERS = ["i8", "i16", "i32", "i64"]
FLOATS = {"float": np.float32, "double": np.float64}
DTYPES = FLOATS | {name: np.dtype(f"i{int(name[1:]) // 8}").type for name in INTEGERS}


class Function:
    """Takes a, b and c of one type, and stores each value that it is told to keep."""

    def __init__(self, element, lanes):
        self.element, self.lanes, self.type = element, lanes, self.vector(element, lanes)
        self.lines, self.kept = [], []

    @staticmethod
    def vector(element, lanes):
        return element if lanes == 1 else f"<{lanes} x {element}>"

    def like(self, element):
        return self.vector(element, self.lanes)

    def literal(self, number):
        return str(number) if self.lanes == 1 else f"splat ({self.element} {number})"

    def __call__(self, instruction):
        self.lines.append(f"%v{len(self.lines)} = {instruction}")
        return f"%v{len(self.lines) - 1}"

    def call(self, name, *operands, result=None, flag=""):
        typed = ", ".join(f"{self.type} {x}" for x in operands)
        return self(f"call {self.like(result or self.element)} @llvm.{name}({typed}{flag})")

    def keep(self, value, element=None):
        element, about = element or self.element, self.lines[-1]
        if element == "i1":
            value, element = self(f"zext {self.like('i1')} {value} to {self.like('i8')}"), "i8"
        at = self(f"getelementptr i8, ptr %out, i64 {32 * len(self.kept)}")
        self.lines.append(f"store {self.like(element)} {value}, ptr {at}")
        self.kept.append((DTYPES[element], about))

    def body(self):
        lines = [f"%out = getelementptr [{32 * len(self.kept)} x i8], ptr %results, i64 %i"]
        for at, name in enumerate("abc"):
            lines.append(f"%{name}.at = getelementptr [3 x {self.type}], ptr %in, i64 %i, i64 {at}")
            lines.append(f"%{name} = load {self.type}, ptr %{name}.at")
        return "\n".join(lines + self.lines)


def integer_op(f, name, x, y):
    """With operands kept away from where LLVM leaves the result open."""
    t, bits = f.type, int(f.element[1:])
    if name in ("shl", "lshr", "ashr"):
        y = f(f"and {t} {y}, {f.literal(bits - 1)}")
    if name[1:] in ("div", "rem"):
        small = f(f"icmp ule {t} {f(f'add {t} {y}, {f.literal(1)}')}, {f.literal(1)}")
        y = f(f"select {f.like('i1')} {small}, {t} {f.literal(3)}, {t} {y}")
    return f.call(name, x, y) if name[1:] in ("min", "max") else f(f"{name} {t} {x}, {y}")


BINARY = "add sub mul and or xor shl lshr ashr sdiv udiv srem urem smin smax umin umax"
RELATIONS = "eq ne slt sle sgt sge ult ule ugt uge"


def integer_ops(f):
    t, bits = f.type, int(f.element[1:])
    for name, right in itertools.product(BINARY.split(), ("%b", 1, 7, 16, -10)):
        f.keep(integer_op(f, name, "%a", right if right == "%b" else f.literal(right)))
    for relation in RELATIONS.split():
        f.keep(holds := f(f"icmp {relation} {t} %a, %b"), "i1")
        f.keep(f(f"select {f.like('i1')} {holds}, {t} %b, {t} %c"))
    for name in ("ctpop", "bitreverse", *["bswap"] * (bits > 8 and f.lanes == 1)):
        f.keep(f.call(name, "%a"))
    for name in ("abs", "ctlz", "cttz"):
        f.keep(f.call(name, "%a", flag=", i1 false"))
    for name in ("fshl", "fshr"):
        f.keep(f.call(name, "%a", "%b", "%c"))
    for other in INTEGERS:
        casts = ["trunc"] if int(other[1:]) < bits else ["sext", "zext"] * (other != f.element)
        for cast in casts:
            f.keep(f(f"{cast} {t} %a to {f.like(other)}"), other)
    for cast, other in itertools.product(("sitofp", "uitofp"), FLOATS):
        f.keep(f(f"{cast} {t} %a to {f.like(other)}"), other)
    for cast in ("sext", "zext"):
        wide = f.like(f"i{2 * bits}")
        a, b, c = (f(f"{cast} {t} %{name} to {wide}") for name in "abc")
        total = f(f"add {wide} {f(f'mul {wide} {a}, {b}')}, {c}")
        half = f(f"{cast} {t} {f.literal(bits)} to {wide}")
        f.keep(f(f"trunc {wide} {f(f'lshr {wide} {total}, {half}')} to {t}"))
    p, q = (f(f"trunc {t} %{name} to {f.like('i1')}") for name in "ab")
    for name in ("and", "or", "xor", "add", "icmp eq", "icmp ult"):
        f.keep(f(f"{name} {f.like('i1')} {p}, {q}"), "i1")
    f.keep(f(f"uitofp {f.like('i1')} {p} to {f.like('float')}"), "float")


def integer_chains(f):
    """Random short expressions, which the back end's peepholes turn into compound instructions."""
    draw = random.Random(f.type)
    literals = [f.literal(n) for n in (0, 1, 3, 8, 15, 16, 24, 31, 32, 127, -1, -16, -128)]
    names = [name for name in BINARY.split() if name[1:] not in ("div", "rem")]
    for _ in range(40):
        value = draw.choice(["%a", "%b"])
        for _ in range(3):
            other = draw.choice(["%a", "%b", "%c"] * 2 + literals)
            value = integer_op(f, draw.choice(names), value, other)
        f.keep(value)


def float_ops(f):
    t = f.type
    for name in ("fadd", "fsub", "fmul", "fdiv"):
        f.keep(f(f"{name} {t} %a, %b"))
        f.keep(f(f"{name} {t} {f.literal(1.0)}, %b"))
    f.keep(f(f"fneg {t} %a"))
    f.keep(f.call("fma", "%a", "%b", "%c"))
    f.keep(f.call("fma", "%a", "%b", f(f"fneg {t} {f(f'fmul {t} %a, %b')}")))
    for name in ("fabs", "sqrt", "floor", "ceil", "trunc", "roundeven"):
        f.keep(f.call(name, "%a"))
    for name in ("maximum", "minimum"):
        f.keep(f.call(name, "%a", "%b"))
        f.keep(f.call(name, f.call(name, "%a", "%c"), f.literal(0.0)))
    f.keep(f.call("copysign", f.literal(2.0), "%b"))
    for order, relation in itertools.product("ou", ("eq", "ne", "lt", "le", "gt", "ge")):
        f.keep(holds := f(f"fcmp {order}{relation} {t} %a, %b"), "i1")
    f.keep(f(f"select {f.like('i1')} {holds}, {t} %b, {t} %c"))
    for relation in ("ord", "uno"):
        f.keep(f(f"fcmp {relation} {t} %a, %b"), "i1")
    for sign, other in itertools.product("su", INTEGERS):
        f.keep(f.call(f"fpto{sign}i.sat.{other}", "%a", result=other), other)
    cast, other = ("fpext", "double") if f.element == "float" else ("fptrunc", "float")
    f.keep(f(f"{cast} {t} %a to {f.like(other)}"), other)


def operands(dtype, lanes):
    """Over (threads, 3, lanes): all pairs of edge values, and then random ones of every size."""
    rng, size = np.random.default_rng(0), np.dtype(dtype).itemsize
    noise = rng.integers(0, 256, (768, 3, lanes * size), np.uint8).view(dtype)
    if np.issubdtype(dtype, np.integer):
        info = np.iinfo(dtype)
        edges = np.array([0, 1, -1, 2, 7, 8, 31, 32, 64, -128, info.min, info.max], dtype)
        noise[::2] >>= rng.integers(0, 8 * size, noise[::2].shape).astype(dtype)
    else:
        info = np.finfo(dtype)
        edges = [0, 0.5, 2.5, 2.0**31, 2.0**63, info.smallest_subnormal, info.max, np.inf]
        edges = np.array([*edges, *np.negative(edges), np.nan], dtype)
        noise[::2] = rng.standard_normal(noise[::2].shape) * 300
    pairs = np.array(list(itertools.product(edges, edges)), dtype)
    noise[: len(pairs), :2, 0] = pairs
    return noise


def on_host(body, inputs, results):
    module = llvm.parse_assembly(
        f"define void @one(ptr %in, ptr %results, i64 %i) {{\n{body}\nret void }}"
    )
    target = llvm.Target.from_default_triple()
    with llvm.create_mcjit_compiler(module, target.create_target_machine(opt=0)) as engine:
        engine.finalize_object()
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)
        one = signature(engine.get_function_address("one"))
        arrays = [aligned(inputs), aligned(results)]
        addresses = [array.ctypes.data for array in arrays]
        for at in range(len(inputs)):
            one(*addresses, at)
    return arrays[1]


def aligned(array):
    memory = np.empty(array.nbytes + 32, np.uint8)
    copy = memory[-memory.ctypes.data % 32 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def to_ptx(body, gpu):
    module = llvm.parse_assembly(f"""define ptx_kernel void @k(ptr %in, ptr %results) {{
        %tid = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
        %i = zext i32 %tid to i64
        {body}
        ret void }}""")
    target = llvm.Target.from_triple("nvptx64-nvidia-cuda")
    machine = target.create_target_machine(cpu=gpu, features=GPUS[gpu], opt=2)
    module.data_layout = str(machine.target_data)
    return machine.emit_assembly(module)


def compare(write, element, lanes, gpus):
    write(f := Function(element, lanes))
    inputs = operands(DTYPES[element], lanes)
    results = np.zeros((len(inputs), len(f.kept), 32), np.uint8)
    expected = on_host(f.body(), inputs, results)
    for gpu in gpus:
        _, got = launch(to_ptx(f.body(), gpu), 1, len(inputs), inputs, results)
        for at, (dtype, about) in enumerate(f.kept):
            mine, theirs = (x[:, at].view(dtype)[:, :lanes] for x in (got, expected))
            same = (mine == theirs) & (np.signbit(mine) == np.signbit(theirs))
            wrong = np.argwhere(~(same | np.isnan(mine) & np.isnan(theirs)))
            assert not wrong.size, f"{gpu}: {about} of {inputs[wrong[0, 0], :, wrong[0, 1]]}"


@pytest.mark.parametrize("element", INTEGERS)
@pytest.mark.parametrize("write", [integer_ops, integer_chains])
def test_integers(write, element):
    compare(write, element, 1, ["sm_75", "sm_100"])


@pytest.mark.parametrize(("element", "lanes"), [("i8", 4), ("i16", 2), ("i32", 2)])
@pytest.mark.parametrize("write", [integer_ops, integer_chains])
def test_integers_packed_in_one_register(write, element, lanes):
    compare(write, element, lanes, ["sm_75", "sm_100"])


@pytest.mark.parametrize(("element", "lanes"), [("float", 1), ("float", 4), ("double", 1)])
def test_floats(element, lanes):
    compare(float_ops, element, lanes, GPUS)
