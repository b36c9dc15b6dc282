"""Kernels that are written by hand, each with a NumPy version that has the same bits."""

import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import tensmith
from tests.support.bits import as_tuple
from tests.support.orders import matmul_in_order, reduce_in_order, scan_in_order


def kernel_module(inputs, results, axes, body, more="", functions=""):
    """`inputs` maps names to types without `tensor<>`, and `axes` to extents. In `body`,
    `%y = x[$i, $j]` is a read, and `[$i, $j] = %y` a write."""

    def at(indices):
        return "at = [{}]".format(", ".join(f'"{x.strip()}"' for x in indices.split(",") if x))

    body = re.sub(r"= (\w+)\[(.*?)\]", lambda m: f"= kernel.read %{m[1]}_ {{{at(m[2])}}}", body)
    body = re.sub(r"\[([^]]*)\] = (%[\w#]+)", lambda m: f"kernel.write {m[2]} {{{at(m[1])}}}", body)
    ports, inner = (
        ", ".join(f"%{x}{end}: tensor<{t}>" for x, t in inputs.items()) for end in ("_in", "_")
    )
    types = ", ".join(f"tensor<{type}>" for type in results.split())
    names = ", ".join(f"%result{at}" for at in range(len(results.split())))
    space = f"axes = {[f'${axis}' for axis in axes]}, extents = {[*axes.values()]}".replace(
        "'", '"'
    )
    return tensmith.parse(
        f"{functions}\nfunc.func @main({ports}) -> ({types}) {{\n"
        f"{names} = kernel.compute {', '.join(f'%{x}_in' for x in inputs)} {{{space}{more}}} "
        f"do({inner}) {{\n{body.replace(';', chr(10))}\n}} : {types}\nreturn {names}\n}}"
    )


@dataclass(frozen=True)
class Case:
    name: str
    family: str
    reference: Callable
    sizes: list[dict]
    text: dict

    def __str__(self):
        return self.name

    @property
    def module(self):
        return kernel_module(**self.text)

    def runs(self):
        """(sizes, inputs, results). Integers lie in [0, 8), and floats in [-1, 1)."""
        random = np.random.default_rng(0)
        for sizes in self.sizes:
            inputs = {}
            for port, argument in zip(
                *(lambda f: (f.inputs, f.arguments))(self.module.entry), strict=True
            ):
                shape, element = argument.tensor.concrete_shape(sizes), argument.tensor.element
                x = (
                    random.integers(0, 8, shape)
                    if element.is_integer
                    else random.uniform(-1, 1, shape)
                )
                x = x + 1j * random.uniform(-1, 1, shape) if element.is_complex else x
                inputs[port.name] = np.asarray(x).astype(element.dtype)
            with np.errstate(all="ignore"):
                results = as_tuple(self.reference(*inputs.values()))
            yield sizes, inputs, tuple(np.array(x, order="C") for x in results)


CASES = []


def case(family, sizes, inputs, results, axes, body, **more):
    """`sizes` has the names, and then a tuple of values for each run."""
    names, *runs = sizes
    text = {"inputs": inputs, "results": results, "axes": axes, "body": body, **more}
    bound = [dict(zip(names, run, strict=True)) for run in runs]
    return lambda reference: CASES.append(Case(reference.__name__, family, reference, bound, text))


def total(x, axis):
    return reduce_in_order(x, (axis % x.ndim,)).reshape(np.delete(x.shape, axis))


def over(axis, kind="sum"):
    return f'{{kind = "{kind}", axes = ["${axis}"]}}'


ZERO = "%zero = graph.constant dense<0.0> : tensor<f32>"
ROWS = ("NM", (1, 1), (2, 0), (3, 5), (37, 9), (70, 70), (2, 8300))
MATRIX = {"x": "[N]x[M]xf32"}

# fmt: off


@case("map", ROWS, MATRIX, "[N]x[M]xf32 [M]x[N]xi1", {"i": "N", "j": "M"},
      "%x = x[$i, $j]; %y = graph.mul %x, %x; %z = graph.less %x, 0.0;"
      "[$i, $j] = %y; [$j, $i] = %z")
def siblings(x):
    return x * x, (x < 0).T


@case("map", ROWS, {**MATRIX, "y": "[N]x[M]xf32"}, "[N]x[M]xf32 [N]x[M]xf32", {"i": "N", "j": "M"},
      "%x = x[$i, $j]; %y = y[$i, $j]; %s = graph.add %x, %y; [$i, $j] = %s; [$i, $j] = %x",
      more=", into = [0, 1]")
def each_in_place(x, y):
    return x + y, x


@case("reduction", ROWS, MATRIX, "[N]xf32 [N]x[M]xf32 [N]x[M]xf32", {"i": "N", "j": "M"},
      f"""%x = x[$i, $j]; %s = kernel.reduce %x {over("j")}; %y = graph.sub %x, %s
          %z = graph.mul %y, %y; [$i] = %s; [$i, $j] = %y; [$i, $j] = %z""")
def rows_and_their_sums(x):
    y = x - total(x, 1)[:, None]
    return total(x, 1), y, y * y


@case("reduction", ROWS, MATRIX, "[N]x[M]xf32 [M]xf32", {"i": "N", "j": "M"},
      f"""%x = x[$i, $j]; %s = kernel.reduce %x {over("i")}; %y = graph.sub %x, %s
          [$i, $j] = %y; [$j] = %s""")
def columns_and_their_sums(x):
    return x - total(x, 0), total(x, 0)


@case("general", ROWS, MATRIX, "[N]xf32 [M]xf32 f32", {"i": "N", "j": "M"},
      f"""%x = x[$i, $j]; %r = kernel.reduce %x {over("j")}; %c = kernel.reduce %x {over("i")}
          %t = kernel.reduce %r {over("i")}; [$i] = %r; [$j] = %c; [] = %t""")
def margins(x):
    return total(x, 1), total(x, 0), total(total(x, 1), 0)


def _forces(p, m):
    d = p[None] - p[:, None]
    return total(d * (m / np.sqrt(total(d * d, 2) + 0.5))[..., None], 1)


_FORCES = f"""%a = p[$i, $d]; %b = p[$j, $d]; %e = graph.sub %b, %a; %ee = graph.mul %e, %e
    %r = kernel.reduce %ee {over("d")}; %s = graph.add %r, 0.5; %q = graph.sqrt %s; %m = m[$j]
    %w = graph.div %m, %q; %u = p[$i, $c]; %v = p[$j, $c]; %f = graph.sub %v, %u
    %g = graph.mul %f, %w; %y = kernel.reduce %g {over("j")}; [$i, $c] = %y"""


@case("general", ("N", (1,), (7,), (33,), (101,)), {"p": "[N]x3xf64", "m": "[N]xf64"}, "[N]x3xf64",
      {"i": "N", "j": "N", "c": 3, "d": 3}, _FORCES)
def forces(p, m):
    return _forces(p, m)


@case("general", ("ND", (1, 2), (35, 3), (9, 40)), {"p": "[N]x[D]xf64", "m": "[N]xf64"},
      "[N]x[D]xf64", {"i": "N", "j": "N", "c": "D", "d": "D"}, _FORCES)
def forces_in_any_space(p, m):
    return _forces(p, m)


@case("general", ("NKD", (1, 1, 1), (70, 5, 3), (19, 40, 8), (17, 3, 37), (3, 2, 1100),
                  (2, 4200, 1)),
      {"x": "[N]x[D]xf32", "c": "[K]x[D]xf32"}, "[N]xf32", {"i": "N", "k": "K", "d": "D"},
      f"""%x = x[$i, $d]; %c = c[$k, $d]; %e = graph.sub %x, %c; %ee = graph.mul %e, %e
          %r = kernel.reduce %ee {over("d")}; %least = kernel.reduce %r {over("k", "min")}
          %gap = graph.sub %r, %least; %y = kernel.reduce %gap {over("k")}; [$i] = %y""")
def two_passes_over_distances(x, c):
    r = total(np.square(x[:, None] - c), 2)
    return total(r - r.min(1, keepdims=True), 1)


@case("general", ("NKM", (1, 3, 2), (5, 0, 3), (21, 300, 18)),
      {"x": "[N]x[K]xf32", "u": "[K]x[M]xf32", "v": "[K]x[M]xf32"}, "[N]x[M]xf32",
      {"i": "N", "j": "M", "k": "K"},
      """%x = x[$i, $k]; %u = u[$k, $j]; %v = v[$k, $j]
         %a = kernel.contract %x, %u {axes = ["$k"]}; %b = kernel.contract %x, %v {axes = ["$k"]}
         %y = graph.mul %a, %b; [$i, $j] = %y""")
def gated_products(x, u, v):
    return matmul_in_order(x, u) * matmul_in_order(x, v)


@case("general", ("TN", (0, 3), (1, 1), (9, 1), (5, 2), (6, 85)), {"x": "[T]x[N]xf32"},
      "[N]xf32 [T]x[N]xf32", {"j": "N"},
      f"""{ZERO}
      %last = graph.repeat {{index = "$t", steps = "T"}} iter_args(%sum = %zero) {{
        %x = kernel.load {{result = 1, at = ["$t", "$j"]}} : tensor<f32>
        %next = graph.add %sum, %x; kernel.store %next {{result = 1, at = ["$t", "$j"]}}
        graph.yield %next
      }}
      [$j] = %last""", more=", into = [-1, 0]")
def running_sums_in_place(x):
    sums = np.cumsum(np.concatenate([np.zeros_like(x, shape=(1, x.shape[1])), x]), 0)
    return sums[-1], sums[1:]


@case("general", ("NM", (1, 1), (3, 0), (19, 6)), MATRIX, "[N]x[M]xf32", {"i": "N"},
      """%m = graph.size {of = "M-2"}
      graph.for %t = %m to -1 step -1 {
        kernel.let %t {name = "$t"}
        %right = kernel.load {at = ["$i", "$t+1"]} : tensor<f32>
        %own = kernel.load {at = ["$i", "$t"]} : tensor<f32>
        %y = graph.sub %own, %right; kernel.store %y {at = ["$i", "$t"]}
        graph.yield
      }""", more=", into = 0")
def backward_sweep(x):
    y = x.copy()
    for t in range(x.shape[1] - 2, -1, -1):
        y[:, t] -= y[:, t + 1]
    return y


@case("general", ("T", (0,), (1,), (12,)), {"x": "[T]xf32", "a": "3xf32"}, "[T]xf32", {"k": 3},
      f"""graph.repeat {{index = "t", steps = "T"}} iter_args() {{
        %past = kernel.load {{at = ["t-1-$k"], where = ["t-1-$k"]}} : tensor<f32>
        %a = a[$k]; %term = graph.mul %a, %past; %s = kernel.reduce %term {over("k")}
        %x = x[t]; %y = graph.add %x, %s; kernel.store %y {{at = ["t"]}}
        graph.yield
      }}""")
def recursive_filter(x, a):
    y = np.zeros(len(x) + 3, "f")
    for t in range(len(x)):
        y[t + 3] = x[t] + total(a * y[t : t + 3][::-1], 0)
    return y[3:]


@case("general", ("HW", (1, 1), (3, 7), (9, 11)), {"c": "[H]x[W]xcomplex<f32>"},
      "[H]x[W]xi64 [H]x[W]xcomplex<f32>", {"i": "H", "j": "W"},
      """%c = c[$i, $j]; %none = graph.constant dense<0> : tensor<i64>
      %n, %z = graph.while {index = "$t"} iter_args(%count = %none, %w = %c) {
        %x = graph.real %w; %r = graph.abs %x; %near = graph.less %r, 2.0
        %early = kernel.holds {where = ["19-$t"]}; %go = graph.and %near, %early
        graph.condition %go
      } do {
        %next = graph.add %w, %c; %more = kernel.index {of = "$t+1"}
        graph.yield %more, %next
      }
      [$i, $j] = %n; [$i, $j] = %z""")
def escape_times(c):
    n, z = np.zeros(c.shape, np.int64), c
    for _ in range(20):
        go = np.abs(z.real) < 2
        n, z = n + go, np.where(go, z + c, z)
    return n, z


@case("general", ("N", (1,), (8,), (75,)), {"ends": "[N]xi64", "x": "[N]x7xf32"}, "[N]xf32",
      {"i": "N"},
      f"""{ZERO}; %n = ends[$i]
      %y = graph.for %t to %n iter_args(%s = %zero) {{
        kernel.let %t {{name = "$t"}}; %x = x[$i, $t]; %next = func.call @step(%s, %x)
        graph.yield %next
      }}
      [$i] = %y""",
      functions="""func.func @step(%s: tensor<f32>, %x: tensor<f32>) -> tensor<f32> {
        %up = graph.greater %x, 0.0
        %y = graph.if %up {
          %sum = graph.add %s, %x
          graph.yield %sum
        } else {
          %half = graph.for %t to 2 iter_args(%h = %s) {
            %g = graph.mul %h, 0.75
            graph.yield %g
          }
          graph.yield %half
        }
        return %y
      }""")
def ragged_rows(ends, x):
    s = np.zeros(len(x), "f")
    for t in range(7):
        s = np.where(t < ends, np.where(x[:, t] > 0, s + x[:, t], s * 0.75 * 0.75), s)
    return s


@case("general", ("NK", (1, 0), (40, 1), (70, 5)), {"at": "[N]xi64", "x": "[K]xf32"},
      "[N]xf32", {"i": "N"},
      f"""{ZERO}; %at = at[$i]; %k = graph.size {{of = "K"}}; %inside = graph.less %at, %k
      %y = graph.if %inside {{
        %checked = graph.check_index %at {{size = "K"}}; kernel.let %checked {{name = "$p"}}
        %x = x[$p]; graph.yield %x
      }} else {{
        graph.yield %zero
      }}
      [$i] = %y""")
def guarded_gather(at, x):
    return np.concatenate([x, np.zeros(8, "f")])[at]


@case("general", ("N", (1,), (21,)), {"x": "[N]x9xf32"}, "[N]x9xf32", {"i": "N"},
      """%none = graph.constant dense<0> : tensor<i64>
      %kept = graph.repeat {index = "$t", steps = 9} iter_args(%n = %none) {
        %x = kernel.load {at = ["$i", "$t"]} : tensor<f32>; %keeps = graph.greater %x, 0.0
        %next = graph.if %keeps {
          kernel.let %n {name = "$n"}; kernel.store %x {at = ["$i", "$n"]}
          %more = graph.add %n, 1; graph.yield %more
        } else {
          graph.yield %n
        }
        graph.yield %next
      }""", more=", into = 0")
def compacted_rows(x):
    return np.array([[*row[row > 0], *row[(row > 0).sum() :]] for row in x])


@case("general", ("NK", (1, 70), (20, 3), (67, 40)), {"x": "[N]x[K]xf32"}, "[N]xf32",
      {"i": "N", "k": "K"},
      f"""{ZERO}; %x = x[$i, $k]
      %y = graph.for %t to 3 iter_args(%m = %zero) {{
        %d = graph.sub %x, %m; %a = graph.min %d, 0.25; %s = kernel.reduce %a {over("k")}
        %e = graph.mul %s, 0.0078125; %next = graph.add %m, %e; graph.yield %next
      }}
      [$i] = %y""")
def sums_inside_a_loop(x):
    m = np.zeros(len(x), "f")
    for _ in range(3):
        m = m + total(np.minimum(x - m[:, None], 0.25), 1) * 0.0078125
    return m


@case("scan", ("NM", (1, 1), (5, 70)), MATRIX, "[N]x[M]xf32 [N]xf32", {"i": "N", "j": "M"},
      f"""%x = x[$i, $j]; %s = kernel.reduce %x {over("j")}; %d = graph.sub %x, %s
          %run = kernel.scan %d {over("j")}; %top = kernel.reduce %run {over("j", "max")}
          %y = graph.sub %run, %top; [$i, $j] = %y; [$i] = %top""")
def a_scan_between_sums(x):
    run = scan_in_order(x - total(x, 1)[:, None])
    return run - run.max(1, keepdims=True), run.max(1)
# fmt: on
