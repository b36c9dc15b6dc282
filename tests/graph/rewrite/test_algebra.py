"""What fp-algebra must match, under which licence, and what it must leave alone."""

import numpy as np
import pytest

import tensmith
from tensmith.analysis.constants import constant_values
from tensmith.passes.discardable import is_node
from tensmith.report.plan import remarks_in
from tests.support.programs import module_of

LICENCES = ("contraction", "reassociation", "reciprocals")
# The shapes of the arguments. Those in capitals are bound as constants.
SHAPES = {
    "x": "4x4",
    "z": "4x4",
    "image": "1x2x4x4",
    "W": "4x4",
    "ROW": "4",
    "COLUMN": "4x1",
    "F": "4x2x3x3",
    "PLANES": "4x1x1",
    "LINE": "2",
}


def program(body, element="f32"):
    used = {name: f"{shape}x{element}" for name, shape in SHAPES.items() if f"%{name}" in body}
    rank = 4 if "image" in used else 2
    return module_of(f"{body}; return %y", "?x" * rank + element, **used)


def arrays_of(module):
    rng, ports = (
        np.random.default_rng(0),
        zip(module.entry.inputs, module.entry.arguments, strict=True),
    )
    return {
        p.name: rng.uniform(1, 2, a.tensor.shape).astype(a.tensor.element.dtype) for p, a in ports
    }


def constants_of(module):
    return {name: array for name, array in arrays_of(module).items() if name.isupper()}


def rewritten(module, passes="bind,fp-algebra", **options):
    options = {"profile": "approximate", "constants": constants_of(module), **options}
    return tensmith.run_passes(module, passes, **options)


def work_of(module):
    """The ops that run in every call."""
    constant = constant_values(module.entry)
    ops = (op for op in module.entry.body.ops if is_node(op) and op.result not in constant)
    return " ".join(op.name.removeprefix("graph.") for op in ops)


MATMUL, CONV = "%p = graph.matmul %x, %W;", "%p = graph.conv %image, %F, %ROW;"


@pytest.mark.parametrize(
    ("body", "licence", "work"),
    [
        ("%p = graph.mul %x, %x; %y = graph.add %z, %p", "contraction", "fma"),
        ("%p = graph.mul %x, %z; %y = graph.sub %p, %ROW", "contraction", "fma"),
        ("%p = graph.mul 3.0, %x; %y = graph.sub %z, %p", "contraction", "fma"),
        ("%p = graph.mul %x, %x; %y = graph.sub %z, %p", "contraction", "neg fma"),
        ("%y = graph.div %x, 3.0", "reciprocals", "mul"),
        ("%y = graph.div %x, %ROW", "reciprocals", "mul"),
        ("%y = graph.pow %x, -1.0", "reciprocals", "reciprocal"),
        ("%y = graph.pow %x, -3.0", "reciprocals", "pow reciprocal"),
        ("%y = graph.pow %x, 2.0", "reassociation", "mul"),
        ("%y = graph.pow %x, 7.0", "reassociation", "mul mul mul mul"),
        ("%p = graph.mul 3.0, %x; %y = graph.mul %p, %ROW", "reassociation", "mul"),
        ("%p = graph.add %x, 3.0; %y = graph.sub %p, %ROW", "reassociation", "add"),
        ("%p = graph.sub %x, 3.0; %y = graph.add 5.0, %p", "reassociation", "sub"),
        ("%p = graph.sub %x, 3.0; %y = graph.sub %p, 5.0", "reassociation", "sub"),
        (MATMUL + "%y = graph.mul %p, %ROW", "reassociation", "matmul"),
        (MATMUL + "%b = graph.add %p, %ROW; %y = graph.mul 3.0, %b", "reassociation", "matmul add"),
        ("%s = graph.mul %x, 3.0; %y = graph.matmul %s, %W", "reassociation", "matmul"),
        (CONV + "%y = graph.mul %p, %PLANES", "reassociation", "conv"),
        ("%s = graph.mul %image, 3.0; %y = graph.conv %s, %F, %ROW", "reassociation", "conv"),
    ],
)
def test_each_rule_under_its_own_licence(body, licence, work):
    module = program(body)
    only = {"profile": "default", "settings": {licence: True}}
    after = rewritten(module, **only)
    assert work_of(after) == work
    assert any(remark["applied"] for remark in remarks_in(after))
    assert str(tensmith.run_passes(after, "fp-algebra", **only)) == str(after)
    arrays, constants = arrays_of(module), constants_of(module)
    inputs = {name: arrays[name] for name in arrays.keys() - constants.keys()}
    got = tensmith.interpret(after, inputs, constants=constants)
    np.testing.assert_allclose(got, tensmith.interpret(module, arrays), rtol=1e-6, atol=1e-6)

    refused = rewritten(module, settings={licence: False})
    assert work_of(refused) == work_of(rewritten(module, "bind"))
    assert [r["reason"] for r in remarks_in(refused)] == [
        f"{licence} is off under the profile 'approximate'"
    ]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("%p = graph.mul %x, %z; %q = graph.add %p, %z; %y = graph.max %p, %q", None),
        ("%p = graph.mul %x, %z; %y = graph.add %p, %p", None),
        ("%p = graph.mul %W, %ROW; %y = graph.add %p, %x", None),
        ("%y = graph.div %x, %z", None),
        ("%y = graph.div 3.0, %x", None),
        ("%y = graph.div %x, 0.0", "reciprocal is out of range"),
        ("%y = graph.div %x, 1e-40", "reciprocal is out of range"),
        ("%y = graph.div %x, 3e38", "reciprocal is out of range"),
        ("%y = graph.pow %x, 2.5", None),
        ("%y = graph.pow %x, 9.0", None),
        ("%y = graph.pow %x, %ROW", None),
        ("%p = graph.sub 3.0, %x; %y = graph.add %p, 5.0", None),
        ("%p = graph.add %x, 3.0; %y = graph.mul %p, 5.0", None),
        ("%p = graph.mul %x, 1e30; %y = graph.mul %p, 1e30", "out of range"),
        ("%p = graph.mul %x, 1e-30; %y = graph.mul %p, 1e-30", "out of range"),
        ("%p = graph.add %x, %ROW; %y = graph.add %p, %COLUMN", "broadcast to a larger"),
        ("%p = graph.add %x, 3.0; %q = graph.add %p, 5.0; %y = graph.max %p, %q", "another user"),
        ("%p = graph.matmul %x, %z; %y = graph.mul %p, 3.0", None),
        (MATMUL + "%y = graph.mul %p, %z", None),
        (MATMUL + "%b = graph.add %p, %z; %y = graph.mul %b, 3.0", None),
        (MATMUL + "%y = graph.mul %p, %COLUMN", "an axis that the weights lack"),
        (CONV + "%y = graph.mul %p, %LINE", "an axis that the weights lack"),
        (MATMUL + "%q = graph.mul %p, 3.0; %y = graph.max %p, %q", "another user"),
        (MATMUL + "%q = graph.mul %p, 3.0; %y = graph.max %W, %q", "stored twice"),
        ("%s = graph.mul %x, %COLUMN; %y = graph.matmul %s, %W", None),
        ("%s = graph.mul %x, %x; %y = graph.log %s", None),
    ],
)
def test_near_misses_stay(body, reason):
    module = program(body)
    after = rewritten(module)
    assert work_of(after) == work_of(rewritten(module, "bind"))
    assert [reason in remark["reason"] for remark in remarks_in(after)] == [True] * bool(reason)


@pytest.mark.parametrize(
    "body",
    [
        "%p = graph.matmul %x, %w\n%y = graph.mul %p, 3.0",
        "%p = graph.mul %x, 3.0\n%y = graph.matmul %p, %w",
    ],
)
def test_a_scale_stays_out_of_weights_that_it_would_overflow(body):
    module = tensmith.parse(f"""
    func.func @main(%x: tensor<1x2xf16>) -> tensor<1x2xf16> {{
      %w = graph.constant dense<[[1.0, 2.0], [30000.0, 1.0]]> : tensor<2x2xf16>
      {body}
      return %y
    }}""")
    program = tensmith.compile(module, profile="approximate")
    assert program(np.float16([[1, 0]])).tolist() == [[3, 6]]


def test_integers_stay():
    module = program("%p = graph.div %x, 3; %q = graph.mul %p, %z; %y = graph.add %q, 1", "i32")
    after = rewritten(module)
    assert work_of(after) == "div mul add" and not remarks_in(after)


def test_constants_meet_before_contraction_hides_them():
    body = "%a = graph.div %x, 3.0; %b = graph.mul %a, 5.0; %c = graph.add %b, 1.0;"
    assert work_of(rewritten(program(body + "%y = graph.sub %c, %ROW"))) == "fma"


def test_a_long_chain_takes_few_walks():
    steps = "".join(f"%v{n + 1} = graph.add %v{n}, 1.0;" for n in range(300))
    after = rewritten(program(f"%v0 = graph.neg %x; {steps} %y = graph.neg %v300"))
    assert work_of(after) == "neg add neg" and "300.0" in str(after)


@pytest.mark.parametrize(
    "body",
    [
        # A bias and a residual in the epilogue.
        MATMUL + "%b = graph.add %p, %ROW; %s = graph.div %b, 3.0; %y = graph.add %s, %z",
        (
            '%s = graph.div %x, 3.0; %m = graph.reduce %s {kind = "max", axes = [1]};'
            "%d = graph.sub %s, %m; %e = graph.exp %d;"
            '%t = graph.reduce %e {kind = "sum", axes = [1]}; %y = graph.div %e, %t'
        ),
        (
            '%t = graph.reduce %x {kind = "sum", axes = [1]}; %m = graph.div %t, 4.0;'
            "%d = graph.sub %x, %m; %s = graph.pow %d, 2.0;"
            '%u = graph.reduce %s {kind = "sum", axes = [1]}; %v = graph.div %u, 4.0;'
            "%e = graph.add %v, 1e-5; %r = graph.rsqrt %e; %n = graph.mul %d, %r;"
            "%g = graph.mul %n, %ROW; %y = graph.add %g, %W"
        ),
        (
            "%p = graph.matmul %x, %z; %s = graph.div %p, 3.0; %m = graph.add %s, %W;"
            "%e = graph.softmax %m; %y = graph.matmul %e, %z"
        ),
    ],
    ids=["epilogue", "softmax", "layer_norm", "attention"],
)
def test_fusion_still_makes_one_kernel(body):
    fused = rewritten(program(body), "bind,rewrite,hoist-constants,decompose,fuse")
    assert any(r["applied"] and r["name"] == "fp-algebra" for r in remarks_in(fused))
    assert [op.name for op in fused.entry.body.ops].count("kernel.compute") == 1


@pytest.mark.parametrize("profile", ["reproducible", "default", "approximate"])
def test_the_classic_mistakes(profile):
    body = """
        %p = graph.mul %a, %x; %q = graph.mul %b, %x; %cancelled = graph.add %p, %q;
        %e = graph.exp %c; %overflowed = graph.log %e;
        %s = graph.mul %d, %d; %logarithm = graph.log %s;
        %n = graph.mul %nan, 0.0; %poisoned = graph.add 1.0, %n;
        return %cancelled, %overflowed, %logarithm, %poisoned
    """
    numbers = {"a": 1e20, "b": -1e20, "x": 1e10, "c": 89, "d": -2, "nan": np.nan}
    module = module_of(body, "f32, f32, f32, f32", **dict.fromkeys(numbers, "f32"))
    inputs = {name: np.array(number, np.float32) for name, number in numbers.items()}
    cancelled, overflowed, logarithm, poisoned = tensmith.compile(module, profile=profile)(**inputs)
    # Contraction keeps what the other product's rounding loses.
    assert (cancelled == 0) == (profile != "approximate")
    assert overflowed == np.inf and logarithm == pytest.approx(np.log(4)) and np.isnan(poisoned)
