"""What prefix-scan must match, and what it must leave alone."""

import numpy as np
import pytest

import tensmith
from tensmith.report.plan import remarks_in
from tensmith_dialect import sizes
from tensmith_dialect.text.size_syntax import parse_size
from tests.support.bits import as_tuple
from tests.support.programs import launches, module_of

N = 6


def iotas(type="[N]x[N]xi32"):
    return "".join(
        f"%{name} = graph.iota {{axis = {axis}}} : tensor<{type}>;"
        for axis, name in enumerate("rc")
    )


def compared(kind="le", type="[N]x[N]xi32"):
    return f'{iotas(type)} %m = graph.compare %r, %c {{kind = "{kind}"}};'


def literal(array):
    shape = "x".join(map(str, array.shape))
    return f"%w = graph.constant dense<{array.tolist()}> : tensor<{shape}xf32>;"


def reduced(masking, kind, axis=1, keepdims="false"):
    """Of %u, which varies along the mask's first axis."""
    over = f'kind = "{kind}", axes = [{axis}], keepdims = {keepdims}'
    return f"%u = graph.unsqueeze %x {{axes = [2]}}; {masking}; %y = graph.reduce %t {{{over}}};"


ONES = "%w = graph.cast %m {to = f32};"
PRODUCT = "%y = graph.matmul %x, %w;"
FLOAT_ROWS = "3x[N]xf32"
BIAS = "%z = graph.constant dense<0.0> : tensor<f32>; %w = graph.select %m, %z, {};"
UPPER = np.triu(np.ones((N, N)))


def program(body, x=FLOAT_ROWS, y=None):
    if "[N]x[N]" not in body and "[N]xi" not in body:
        x, y = (type and type.replace("[N]", str(N)) for type in (x, y))
    return module_of(f"{body} return %y", y or x, x=x)


def rewritten(module, **options):
    return tensmith.run_passes(module, "prefix-scan", **{"profile": "approximate", **options})


def scans_in(module):
    return [op for op in module.entry.body.ops if op.name == "graph.scan"]


def assert_same_values(module, other):
    """Small integers make every order exact."""
    type = module.entry.arguments[0].tensor.substitute({"N": N})
    x = np.random.default_rng(0).integers(-9, 9, type.shape).astype(type.element.dtype)
    results = (as_tuple(tensmith.interpret(each, {"x": x})) for each in (module, other))
    for expected, got in zip(*results, strict=True):
        np.testing.assert_array_equal(got, expected, strict=True)


def assert_becomes(module, kind, exclusive=False, reverse=False):
    after = rewritten(module)
    (scan,) = scans_in(after)
    assert (scan["kind"], scan["exclusive"], scan["reverse"]) == (kind, exclusive, reverse)
    assert not {"graph.matmul", "graph.reduce"} & {op.name for op in after.entry.body.ops}
    assert [remark["applied"] for remark in remarks_in(after)] == [True]
    assert str(rewritten(after)) == str(after)
    assert_same_values(module, after)


@pytest.mark.parametrize("comparison", ["le", "lt", "ge", "gt"])
@pytest.mark.parametrize(
    ("body", "kind"),
    [
        (ONES + PRODUCT, "sum"),
        (ONES + reduced("%t = graph.mul %w, %u", "sum"), "sum"),
        (reduced("%t = graph.select %m, %u, 0.0", "sum"), "sum"),
        (reduced("%t = graph.select %m, %u, 1.0", "prod"), "prod"),
        (reduced("%t = graph.select %m, %u, -inf", "max"), "max"),
        (reduced("%n = graph.not %m; %t = graph.select %n, inf, %u", "min"), "min"),
        (BIAS.format("-inf") + reduced("%t = graph.add %u, %w", "max"), "max"),
        (BIAS.format("inf") + reduced("%t = graph.add %w, %u", "min"), "min"),
    ],
)
def test_each_form_in_each_direction(body, kind, comparison):
    module = program(compared(comparison) + body)
    assert_becomes(module, kind, exclusive="t" in comparison, reverse="g" in comparison)


@pytest.mark.parametrize(
    ("mask", "exclusive", "reverse"),
    [
        (literal(UPPER), False, False),
        (literal(1 - UPPER), True, True),
        (literal(UPPER).replace("%w", "%l") + "%w = graph.transpose %l;", False, True),
        (
            literal(np.triu(np.ones((9, 9)), 1)).replace("%w", "%l")
            + "%w = graph.slice %l {starts = [0, 0], ends = [6, 6]};",
            True,
            False,
        ),
        (compared() + "%o = graph.cast %m {to = f32}; %w = graph.sub 1.0, %o;", True, True),
        (compared("le", "6x6xf32") + ONES, False, False),
        (iotas() + "%s = graph.add %c, 1; %m = graph.less %r, %s;" + ONES, False, False),
        (iotas() + "%s = graph.sub %c, %r; %m = graph.greater %s, 0;" + ONES, True, False),
        (
            "%c = graph.iota : tensor<[N]xi64>; %r = graph.unsqueeze %c {axes = [1]};"
            "%m = graph.less_equal %c, %r;" + ONES,
            False,
            True,
        ),
        (
            "%c = graph.constant dense<[1, 2, 3, 4, 5, 6]> : tensor<6xi8>;"
            "%r = graph.reshape %c {shape = [6, 1]}; %m = graph.less %r, %c;" + ONES,
            True,
            False,
        ),
        (
            iotas() + "%a = graph.neg %r; %b = graph.neg %c; %m = graph.less %a, %b;" + ONES,
            True,
            True,
        ),
        (
            iotas() + "%a = graph.mul %r, 2; %b = graph.mul 2, %c; %m = graph.less %a, %b;" + ONES,
            True,
            False,
        ),
        (
            compared("le", "9x9xi8") + '%s = graph.slice %m {starts = [0, 0], ends = ["N", "N"]};'
            "%w = graph.cast %s {to = f32} : tensor<[N]x[N]xf32>;",
            False,
            False,
        ),
        # The sums wrap, and their difference does not.
        (
            iotas("6x6xi8") + "%a = graph.add %r, 125; %b = graph.add %c, 125;"
            "%s = graph.sub %b, %a; %m = graph.greater %s, 0;" + ONES,
            True,
            False,
        ),
        (
            literal(np.triu(np.ones((9, 9)), 3)).replace("%w", "%l")
            + "%w = graph.slice %l {starts = [0, 3], ends = [6, 9]};",
            False,
            False,
        ),
        (
            literal(UPPER).replace("%w", "%l")
            + "%w = graph.slice %l {starts = [5, 5], ends = [-7, -7], steps = [-1, -1]};",
            False,
            True,
        ),
        (
            compared() + '%b = graph.reshape %m {shape = [1, "N", "N", 1]};'
            '%s = graph.reshape %b {shape = ["N", "N"]}; %w = graph.cast %s {to = f32};',
            False,
            False,
        ),
    ],
)
def test_each_spelling_of_a_mask(mask, exclusive, reverse):
    assert_becomes(program(mask + PRODUCT), "sum", exclusive, reverse)


BATCHED = '%b = graph.broadcast %w {shape = [2, "N", "N"]};'


@pytest.mark.parametrize(
    ("body", "x", "y", "reverse"),
    [
        ("%y = graph.matmul %w, %x;", "2x[N]x[N]xf32", None, True),
        ("%y = graph.matmul %w, %x;", "[N]xf32", None, True),
        (BATCHED + "%y = graph.matmul %x, %b;", "[N]xf32", "2x[N]xf32", False),
        ("%i = graph.cast %m {to = i8}; %y = graph.matmul %x, %i;", "3x[N]xi8", None, False),
        (
            "%t = graph.mul %x, %w; %y = graph.reduce_sum %t {axes = [1]};",
            "[N]xf32",
            "[N]x1xf32",
            True,
        ),
        (
            '%b = graph.broadcast %x {shape = ["N", "N"]}; %t = graph.mul %b, %w;'
            "%y = graph.reduce_sum %t {axes = [0], keepdims = false};",
            "[N]x1xf32",
            "[N]xf32",
            False,
        ),
    ],
)
def test_other_shapes(body, x, y, reverse):
    assert_becomes(program(compared() + ONES + body, x, y), "sum", reverse=reverse)


def test_the_masked_terms_stay_for_another_user():
    body = compared() + reduced("%t = graph.select %m, %u, 0.0", "sum")
    module = module_of(f"{body} return %y, %t", f"{FLOAT_ROWS}, 3x[N]x[N]xf32", x=FLOAT_ROWS)
    assert scans_in(rewritten(module))
    assert_same_values(module, rewritten(module))


BAND = "%s = graph.sub %c, 2; %n = graph.less_equal %s, %r; %b = graph.and %m, %n;"
SELECTED = "%t = graph.select %m, %u, 0.0"


@pytest.mark.parametrize(
    ("body", "y", "reason"),
    [
        (compared() + BAND + "%w = graph.cast %b {to = f32};" + PRODUCT, None, "a band"),
        (compared("eq") + ONES + PRODUCT, None, "a band"),
        (literal(np.tril(UPPER, 4)) + PRODUCT, None, "a band"),
        (literal(np.triu(UPPER, 2)) + PRODUCT, None, "shifted"),
        (
            iotas() + "%s = graph.add %c, 1; %m = graph.less_equal %r, %s;" + ONES + PRODUCT,
            None,
            "shifted",
        ),
        (
            compared() + "%o = graph.cast %m {to = f32}; %w = graph.mul %o, 0.0;" + PRODUCT,
            None,
            "uniform",
        ),
        (literal(2 * UPPER) + PRODUCT, None, "holds 2.0"),
        (literal(UPPER[:, :4]) + PRODUCT, "3x4xf32", "not square"),
        (compared() + reduced(SELECTED, "sum", axis=2), None, "axis"),
        (compared() + reduced(SELECTED, "sum", axis="1, 2"), "3xf32", "axis"),
        (compared() + reduced(SELECTED, "mean"), None, "no scan for a mean"),
        (compared() + reduced(SELECTED, "max"), None, "fill value"),
        (compared() + reduced("%t = graph.select %m, %u, -inf", "min"), None, "fill value"),
        (compared() + ONES + reduced("%t = graph.mul %u, %w", "max"), None, "no term out"),
        (
            compared() + BIAS.format("-inf") + reduced("%t = graph.add %u, %w", "sum"),
            None,
            "no term out",
        ),
        (
            compared() + BIAS.format("-9.0") + reduced("%t = graph.add %u, %w", "max"),
            None,
            "holds -9.0",
        ),
    ],
)
def test_near_misses_decline_with_the_reason(body, y, reason):
    after = rewritten(program(body, y=y))
    (remark,) = remarks_in(after)
    assert not scans_in(after) and not remark["applied"] and reason in remark["reason"]
    assert str(rewritten(after)) == str(after)


def test_a_triangle_across_the_batch_declines():
    body = "%u = graph.unsqueeze %w {axes = [2]}; %y = graph.matmul %x, %u;"
    after = rewritten(program(compared() + ONES + body, y="[N]x3x1xf32"))
    assert not scans_in(after) and "axes of the matrix" in remarks_in(after)[0]["reason"]


@pytest.mark.parametrize(
    ("body", "x", "y"),
    [
        (literal(UPPER[::-1]) + PRODUCT, FLOAT_ROWS, None),
        (literal(UPPER[[0, 1, 2, 3, 5, 4]]) + PRODUCT, FLOAT_ROWS, None),
        # These wrap or round.
        (compared("le", "[N]x[N]xi8") + ONES + PRODUCT, FLOAT_ROWS, None),
        (compared("le", "[N]x[N]xf32") + ONES + PRODUCT, FLOAT_ROWS, None),
        (
            iotas("6x6xui32") + "%s = graph.sub %c, %r; %m = graph.greater %s, 0;" + ONES + PRODUCT,
            FLOAT_ROWS,
            None,
        ),
        (
            iotas() + "%s = graph.add %c, %c; %m = graph.less %r, %s;" + ONES + PRODUCT,
            FLOAT_ROWS,
            None,
        ),
        # Each result has terms of its own.
        (
            compared() + "%t = graph.select %m, %x, 0.0; %y = graph.reduce_sum %t {axes = [0]};",
            "[N]x[N]xf32",
            "1x[N]xf32",
        ),
    ],
)
def test_other_things_are_left_alone(body, x, y):
    assert not scans_in(rewritten(program(body, x, y)))


@pytest.mark.parametrize("profile", ["reproducible", "default"])
def test_it_needs_its_licence(profile):
    after = rewritten(program(compared() + ONES + PRODUCT), profile=profile)
    assert not scans_in(after) and "prefix-scan is off" in remarks_in(after)[0]["reason"]


def test_the_work_becomes_linear(device):
    def operations(program, length):
        counts = (parse_size(str(launch["operations"])) for launch in program.plan["launches"])
        return sizes.evaluate(sizes.total(counts), {"N": length})

    module = program(compared() + ONES + PRODUCT, "256x[N]xf32")
    written, scanned = (
        tensmith.compile(module, profile=profile, device=device)
        for profile in ("default", "approximate")
    )
    assert operations(written, 4096) > 3.9 * operations(written, 2048)
    assert operations(scanned, 4096) == 2 * operations(scanned, 2048) == 256 * 4096
    assert launches(scanned) == 1 and scanned.plan["workspace_bytes"] == 0
    x = np.random.default_rng(0).integers(-9, 9, (256, 37)).astype(np.float32)
    np.testing.assert_array_equal(scanned(x), x.cumsum(1))
