"""Loops that become kernels, and loops that must not.

A case has its arguments, its results, its statements, and words of the remark on its first loop.
An argument `n` counts steps. `T` is a length that steps run along, and `N` any other.
"""

INSIDE, EARLY, FLAT = "inside one kernel", "leaves it once it is finished", "all at once"
N, T, TN, NT, N3, TN3 = (
    "[N]xf32",
    "[T]xf32",
    "[T]x[N]xf32",
    "[N]x[T]xf32",
    "[N]x3xf32",
    "[T]x[N]x3xf32",
)
STEPS = '%n = graph.size {of = "T"};'


def zeros(name, type):
    return f"%{name} = graph.constant dense<0> : tensor<{type}>;"


def rk4(axis):
    """A step of a Lorenz system, whose components lie along an axis of `%u`."""

    def slope(k, u):
        parts = (
            f"%{k}{name} = graph.slice {u} {{axes = [{axis}], starts = [{at}], ends = [{at + 1}]}};"
            for at, name in enumerate("xyz")
        )
        return f"""{"".join(parts)} %{k}a = graph.sub %{k}y, %{k}x; %{k}b = graph.mul %{k}x, %{k}z;
            %{k}c = graph.mul %{k}x, %{k}y; %{k}d = graph.sub %{k}c, %{k}z;
            %{k} = graph.concat %{k}a, %{k}b, %{k}d {{axis = {axis}}};"""

    return f"""{slope("p", "%u")} %u1 = graph.fma %p, 0.05, %u; {slope("q", "%u1")}
        %u2 = graph.fma %q, 0.05, %u; {slope("r", "%u2")}
        %u3 = graph.fma %r, 0.1, %u; {slope("s", "%u3")}
        %m = graph.add %q, %r; %e = graph.add %p, %s; %w = graph.fma %m, 2.0, %e;
        %v = graph.fma %w, 0.016, %u;"""


def repeated(type, step, words=INSIDE, **others):
    """`step` makes `%v` of `%u`."""
    body = f"%y = graph.for %t to %n iter_args(%u = %x) {{ {step}; graph.yield %v }}; return %y"
    return {"x": type, "n": "i64", **others}, type, body, words


def in_place(type, axis, reads, writes, steps, words=INSIDE, mix="graph.fma %a, 0.5, %b"):
    """Row `writes` of a table is made of rows `reads`, all in terms of the step `%t`."""
    offsets = "".join(
        f'%{name}1 = graph.mul %t, {slope}; %{name}2 = graph.size {{of = "{first}"}};'
        f"%{name} = graph.add %{name}1, %{name}2;"
        for name, (slope, first) in zip("ijk", (*reads, writes), strict=True)
    )
    body = f"""%n = graph.size {{of = "{steps}"}};
        %y = graph.for %t to %n iter_args(%u = %x) {{ {offsets}
          %a = graph.dynamic_slice %u, %i {{axis = {axis}, size = 1}};
          %b = graph.dynamic_slice %u, %j {{axis = {axis}, size = 1}}; %c = {mix};
          %v = graph.dynamic_update %u, %c, %k {{axis = {axis}}}; graph.yield %v }}; return %y"""
    return {"x": type}, type, body, words


def scanned(type, state, offset="%i = graph.add %t, 0", count=STEPS, **others):
    """Gives the last state and every state."""
    body = f"""{count} {zeros("h0", state)} {zeros("y0", type)}
        %l, %s = graph.for %t to %n iter_args(%h = %h0, %y = %y0) {{ {offset};
          %a = graph.dynamic_slice %x, %i {{size = 1}}; %g = graph.fma %h, 0.9, %a;
          %z = graph.dynamic_update %y, %g, %i; graph.yield %g, %z }}; return %l, %s"""
    return {"x": type, **others}, f"{state}, {type}", body, INSIDE


def halving(condition, step, results="%y#0", types=N, words=EARLY):
    """Halves the elements of `%u` that are `%live`, and counts all steps in `%k`."""
    body = f"""{zeros("k0", "i64")} %big = graph.mul %x, 20.0
        %y:2 = graph.while iter_args(%u = %big, %k = %k0) {{
          %live = graph.greater %u, 1.0; {condition}; graph.condition %go
        }} do {{
          %on = graph.greater %u, 1.0; %half = graph.mul %u, 0.5; {step}; %k2 = graph.add %k, 1
          graph.yield %v, %k2 }}; return {results}"""
    return {"x": N, "n": "i64"}, types, body, words


ANY = "%go = graph.reduce_max %live {keepdims = false}"
LIMITED = ANY.replace("%go", "%any") + "; %more = graph.less %k, %n; %go = graph.and %any, %more"
MASKED = "%v = graph.select %on, %half, %u"
COUNTED = """%ones = graph.cast %live {to = i64}; %sum = graph.reduce_sum %ones {keepdims = false};
    %go = graph.greater %sum, 0"""
SQUARED = "%a = graph.mul %u, %u; %on = graph.less %a, 4.0; %b = graph.add %a, %x;"
NEWTON = """%r = graph.while iter_args(%g = START) {
      %sq = graph.mul %g, %g; %d = graph.sub %sq, %c; %on = graph.greater %d, 0.001;
      %go = graph.reduce_max %on {keepdims = false}; graph.condition %go
    } do {
      %q = graph.div %c, %g; %s = graph.add %g, %q; %h = graph.mul %s, 0.5;
      %g2 = graph.select %on, %h, %g; graph.yield %g2 };"""
ROOT = "%a = graph.abs %u; %c = graph.add %a, 1.0;" + NEWTON.replace("START", "%c")
IS_ODD = "%bit = graph.and %t, 1; %odd = graph.equal %bit, 1;"

# fmt: off
CASES = {
    "independent": repeated(N, "%a = graph.sin %u; %v = graph.fma %a, 0.5, %x"),
    "scalar": repeated("f64", "%a = graph.mul %u, %u; %v = graph.sub %a, 0.5"),
    "two axes": repeated(TN, "%v = graph.fma %u, 0.5, %w", w=N),
    "complex": repeated("[N]xcomplex<f32>", "%a = graph.mul %u, %u; %v = graph.add %a, %x"),
    "narrow": repeated("[N]xf16", "%a = graph.mul %u, 0.3; %v = graph.add %a, %x"),
    "step as a number": repeated(N, "%a = graph.cast %t {to = f32}; %v = graph.add %u, %a"),
    "transposed": repeated("[N]x[N]xf32", "%a = graph.transpose %u; %v = graph.sub %a, %x"),
    "shared scalar": (
        {"x": N, "c": "f32", "n": "i64"}, f"{N}, f32",
        """%y:2 = graph.for %t to %n iter_args(%u = %x, %time = %c) { %v = graph.mul %u, %time;
           %later = graph.add %time, 0.25; graph.yield %v, %later }; return %y#0, %y#1""",
        "inside kernels"),
    "swapped": (
        {"x": N, "w": N, "n": "i64"}, f"{N}, {N}",
        """%y:2 = graph.for %t to %n iter_args(%a = %x, %b = %w) { %c = graph.add %a, %b;
           graph.yield %b, %c }; return %y#0, %y#1""", INSIDE),
    "rk4 of one": repeated("3xf32", rk4(0)),
    "rk4 of many": repeated(N3, rk4(1)),
    "rk4 by rows": repeated("3x[N]xf32", rk4(0)),
    "matrix times state": repeated("4xf32", "%v = graph.matmul %w, %u", w="4x4xf32"),
    "states times matrix": repeated(N3, "%v = graph.matmul %u, %w", w="3x3xf32"),
    "running sums": repeated("[N]x7xf32", "%a = graph.cumsum %u {axis = 1}; %v = graph.sin %a"),
    "earlier products": repeated("5xf32", '%a = graph.scan %u {kind = "prod", exclusive = true,'
                                          "reverse = true}; %v = graph.add %a, %x"),
    "wide matrix": repeated("[N]x16xf32", "%v = graph.matmul %u, %w", "faster in vectors",
                            w="16x16xf32"),
    "large matrix": repeated("[N]x12xf32", "%v = graph.matmul %u, %w", "faster in vectors",
                             w="12x12xf32"),
    "wide between": repeated("[N]x2xf32", "%a = graph.matmul %u, %w; %v = graph.matmul %a, %z",
                             "faster in vectors", w="2x32xf32", z="32x2xf32"),
    "matrix times states": repeated("3x40xf32", "%v = graph.matmul %w, %u", w="3x3xf32"),
    "shuffled": repeated("[N]x4xf32", '%a = graph.reshape %u {shape = ["N", 2, 2]};'
        '%b = graph.transpose %a {perm = [0, 2, 1]}; %c = graph.reshape %b {shape = ["N", 4]};'
        "%v = graph.fma %c, 0.3, %u"),
    "lookup in a prefix": (
        {"x": N, "w": T, "n": "i64"}, N,
        """%y = graph.for %t {graph.size = "I"} = 1 to %n iter_args(%u = %x) {
             %head = graph.slice %w {starts = [0], ends = ["I"]}; %a = graph.cast %u {to = i64}
             %last = graph.sub %t, 1; %b = graph.min %a, %last; %i = graph.max %b, 0
             %c = graph.gather %head, %i; %v = graph.fma %c, 5.0, %x; graph.yield %v }
           return %y""", INSIDE),
    "all pairs": repeated("[N]x12xf32", "%a = graph.unsqueeze %u {axes = [1]};"
        "%b = graph.unsqueeze %u {axes = [2]}; %c = graph.sub %a, %b; %d = graph.sin %c;"
        "%v = graph.reduce_sum %d {axes = [2], keepdims = false}", "too long to be unrolled"),
    "matrix power": repeated("[N]x2x2xf32", "%v = graph.matmul %u, %x"),
    "normalized": repeated(N3, "%a = graph.mul %u, %u; %s = graph.reduce_sum %a {axes = [1]};"
                               "%b = graph.div %u, %s; %v = graph.add %b, %x"),
    "softmax": repeated("[N]x5xf32", "%a = graph.softmax %u {axis = 1}; %v = graph.add %a, %x"),
    "sum in blocks": repeated(
        "11xf32", "%s = graph.reduce %u {kind = \"sum\", block = 3};"
                                        "%v = graph.fma %s, 0.1, %x"),
    "gathered by the state": repeated("4xf32", "%i = graph.argmax %u; %a = graph.gather %u, %i;"
                                               "%v = graph.sub %x, %a"),
    "table lookup": repeated(N, "%a = graph.cast %u {to = i64}; %i = graph.clamp %a, 0, 19;"
                                "%b = graph.gather %w, %i; %v = graph.fma %b, 5.0, %x", w="20xf32"),
    "ring buffer": repeated(
        "4x[N]xf32", "%i = graph.and %t, 3; %s = graph.reduce_sum %u {axes = [0]};"
                                         "%v = graph.dynamic_update %u, %s, %i"),
    "stacked": scanned(TN, "1x[N]xf32"),
    "stacked scalars": scanned(T, "1xf32"),
    "stacked triples": scanned(TN3, "1x[N]x3xf32"),
    "stacked backwards": scanned(
        TN, "1x[N]xf32", '%m = graph.size {of = "T-1"}; %i = graph.sub %m, %t'),
    "stacked from the end": scanned(T, "1xf32", "%i = graph.sub -1, %t"),
    "stacked in part": scanned(TN, "1x[N]xf32", count="", n="i64"),
    "stacked back from a count": scanned(
        TN, "1x[N]xf32", "%m = graph.sub %n, 1; %i = graph.sub %m, %t", "", n="i64"),
    "trajectory": (
        {"x": "1x3xf32", "blank": "[T]x3xf32"}, "[T]x3xf32",
        f"""{STEPS} %y:2 = graph.for %t to %n iter_args(%u = %x, %path = %blank) {{ {rk4(1)}
            %more = graph.dynamic_update %path, %v, %t; graph.yield %v, %more }}
            return %y#1""", INSIDE),
    "row by gather": repeated(N, "%a = graph.gather %w, %t; %v = graph.fma %u, 0.5, %a", w=TN),
    "own row": in_place(TN, 0, [(1, 0), (1, 0)], (1, 0), "T", FLAT),
    "own row of most": in_place(TN, 0, [(1, 2), (1, 2)], (1, 2), "T-20", FLAT),
    "own row of some": in_place(TN, 0, [(2, 0), (2, 0)], (2, 0), "T floordiv 2", FLAT),
    "column before": in_place(NT, 1, [(1, 0), (1, 1)], (1, 1), "T-1"),
    "row after": in_place(TN, 0, [(-1, "T-1"), (-1, "T-2")], (-1, "T-2"), "T-1"),
    "two rows before": in_place(T, 0, [(1, 0), (1, 1)], (1, 2), "T-2"),
    "rows ahead": in_place(TN, 0, [(1, 2), (1, 1)], (1, 0), "T-2", "kernel"),
    "counting down": (
        {"x": T}, T,
        """%n = graph.size {of = "T-2"}
           %y = graph.for %t = %n to -1 step -1 iter_args(%u = %x) { %j = graph.add %t, 1
             %a = graph.dynamic_slice %u, %j {size = 1}; %b = graph.fma %a, 0.5, 1.0
             %v = graph.dynamic_update %u, %b, %t; graph.yield %v }; return %y""", INSIDE),
    "first row": in_place(TN, 0, [(0, 0), (1, 0)], (1, 0), "T"),
    "every other row": in_place(TN, 0, [(2, 0), (2, 1)], (2, 2), "(T-1) floordiv 2"),
    "mirrored row": in_place(TN, 0, [(-1, "T-1"), (1, 0)], (1, 0), "T"),
    "far row": in_place(T, 0, [(1, 0), (1, 20)], (1, 20), "T-20"),
    "one row": in_place(TN, 0, [(0, 0), (1, 0)], (0, 0), "T"),
    "frozen": repeated(N, SQUARED + "%v = graph.select %on, %b, %u", EARLY),
    "frozen if not": repeated(
        N, SQUARED + "%off = graph.not %on; %v = graph.select %off, %u, %b", EARLY),
    "frozen with rows": repeated(N, SQUARED + "%r = graph.gather %w, %t; %c = graph.add %b, %r;"
                                              "%v = graph.select %on, %c, %u", EARLY, w=TN),
    "thawing": repeated(N, "%a = graph.cast %t {to = f32}; %on = graph.less %u, %a;"
                           "%b = graph.add %u, 0.5; %v = graph.select %on, %b, %u"),
    "nearly frozen": repeated(N, SQUARED + "%c = graph.mul %u, 0.9; %v = graph.select %on, %b, %c"),
    "mask as state": (
        {"x": N, "n": "i64"}, N,
        f"""{zeros("c0", N)} %all = graph.constant dense<true> : tensor<[N]xi1>
            %y:3 = graph.for %t to %n iter_args(%u = %x, %live = %all, %c = %c0) {{ {SQUARED}
            %still = graph.and %live, %on; %one = graph.cast %still {{to = f32}};
            %more = graph.add %c, %one; graph.yield %b, %still, %more }}; return %y#2""", EARLY),
    "any live": halving(ANY, MASKED),
    "some live": halving(COUNTED, MASKED),
    "any live, with a limit": halving(LIMITED, MASKED),
    "any live, and how long": halving(LIMITED, MASKED, "%y#0, %y#1", f"{N}, i64"),
    "how long alone": halving(ANY, MASKED, "%y#1", "i64"),
    "any live, unmasked": halving(
        ANY, "%v = graph.add %half, 0.0", words="finished ones may change"),
    "greatest float": halving(
        "%top = graph.reduce_max %u {keepdims = false}; %go = graph.greater %top, 1.0",
                              MASKED, words="may be long"),
    "scalar while": ({"x": "f32"}, "f32", ROOT.replace("%u", "%x") + "return %r", INSIDE),
    "collatz": (
        {"n": "i64"}, "i64",
        f"""{zeros("k0", "i64")} %y:2 = graph.while iter_args(%t = %n, %k = %k0) {{
              %go = graph.greater %t, 1; graph.condition %go
            }} do {{ {IS_ODD}
              %v = graph.if %odd {{ %a = graph.fma %t, 3, 1; graph.yield %a }}
              else {{ %b = graph.right_shift %t, 1; graph.yield %b }};
              %k2 = graph.add %k, 1; graph.yield %v, %k2 }}; return %y#1""", INSIDE),
    "costly branch": repeated(
        N, IS_ODD + "%v = graph.if %odd { %a = graph.sin %u; %b = graph.exp %a;"
        "graph.yield %b } else { %c = graph.neg %u; graph.yield %c }"),
    "loop in a branch": repeated(N, IS_ODD + f"%v = graph.if %odd {{ {ROOT} graph.yield %r }}"
        " else { %m = graph.mul %u, 3.0; graph.yield %m }", EARLY),
    "while in a loop": repeated(N, ROOT + "%v = graph.add %r, %x", EARLY),
    "triangle": repeated(
        N, "%v = graph.for %j to %t iter_args(%a = %u) { %f = graph.cast %j {to = f32};"
                            "%b = graph.fma %a, 0.5, %f; graph.yield %b }"),
    "steps from data": repeated("f32", "%a = graph.mul %u, 3.0; %k = graph.cast %a {to = i64};"
                                       "%v = graph.for %j to %k iter_args(%b = %u) {"
                                       "%c = graph.cos %b; graph.yield %c }"),
    "rows of an inner loop": repeated(N, "%v = graph.for %j to %n iter_args(%a = %u) {"
        "%r = graph.dynamic_slice %w, %j {size = 1}; %s = graph.squeeze %r {axes = [0]};"
                                         "%b = graph.fma %a, 0.5, %s; graph.yield %b }", w=TN),
    "neighbours": repeated(N, '%v = graph.stencil %u {kind = "laplacian"}', "depends on others"),
    "row's neighbours": in_place(TN, 0, [(1, 0), (1, 0)], (1, 1), "T-1", "depends on others",
                                 'graph.stencil %a {kind = "laplacian", axes = [1]}'),
    "long sum": repeated(N, "%s = graph.reduce_sum %u; %v = graph.fma %s, 0.01, %u", "may be long"),
    "checked index": repeated(
        N, "%i = graph.cast %u {to = i64}; %v = graph.gather %x, %i", "may fail"),
    "sorted": repeated(N3, "%a, %i = graph.sort %u; %v = graph.sub %a, %x", "a launch of its own"),
}
# fmt: on
