"""Programs that decide as they run, each with what it means in NumPy.

All take a vector of floats and an integer.
"""

from dataclasses import dataclass

import numpy as np

import tensmith


@dataclass(frozen=True)
class Decision:
    results: str
    body: str
    meaning: object
    functions: str = ""

    def module(self, donate=False):
        donated = " {graph.donate = 0}" * donate
        return tensmith.parse(
            f"{self.functions}\nfunc.func @main(%x: tensor<[N]xf32>{donated}, %n: tensor<i64>) "
            f"-> ({self.results}) {{\n{self.body}\n}}"
        )


def calls():
    for length, n in (7, 0), (7, 1), (7, 3), (37, 6), (6, 6):
        yield (np.arange(length, dtype="f") * 5) % 11 + 1, np.array(n)


def halving(x, n):
    while x.max() > n + 1:
        x = x / 2
    return x


def fibonacci(x, n):
    a, b, count = x, x + 1, 0
    while count < n:
        a, b, count = b, a + b, count + 1
    return a, b, np.array(count)


def conditional_updates(x, n):
    x = x.copy()
    for i in range(n):
        if x[i] > 4:
            x[i] = -x[i]
    return x


def growing(x, n):
    kept = x[:0]
    for i in range(n):
        kept = np.concatenate([kept, x[i : i + 1], kept.sum(keepdims=True)])
    return kept


def shrinking(x, n):
    while len(x) > n + 1:
        x = x[: len(x) // 2] + x[len(x) // 2 :][: len(x) // 2]
    return x


def collecting(x, n):
    return x[x > n]


def backwards(x, n):
    x = x.copy()
    for i in range(len(x) - 2, n - 1, -2):
        x[i] += x[i + 1]
    return x


def triangle(x, n):
    total = np.float32(0)
    for i in range(n):
        for j in range(1, i + 1, max(int(n) // 3, 1)):
            total += x[j]
    return total.reshape(1)


VECTOR, OPEN = "tensor<[N]xf32>", "tensor<?xf32>"
BIG = "%big = graph.greater %n, 2\n"
HEAD = """
func.func @head(%v: tensor<[L]xf32>, %k: tensor<i64>) -> tensor<[K]xf32> {
  graph.bind_size %k {name = "K"}
  %h = graph.slice %v {starts = [0], ends = ["K"]} : tensor<[K]xf32>
  return %h
}"""

DECISIONS = {
    "halving": Decision(
        VECTOR,
        """%more = graph.add %n, 1
        %limit = graph.cast %more {to = f32}
        %y = graph.while iter_args(%u = %x) {
          %top = graph.reduce_max %u {keepdims = false}
          %again = graph.greater %top, %limit
          graph.condition %again
        } do {
          %top = graph.mul %u, 0.5
          graph.yield %top
        }
        return %y""",
        halving,
    ),
    "next step computed in the condition": Decision(
        f"{VECTOR}, {VECTOR}, tensor<i64>",
        """%b0 = graph.add %x, 1.0
        %zero = graph.constant dense<0> : tensor<i64>
        %r:3 = graph.while iter_args(%a = %x, %b = %b0, %count = %zero) {
          %sum = graph.add %a, %b
          %again = graph.less %count, %n
          graph.condition %again
        } do {
          %next = graph.add %count, 1
          graph.yield %b, %sum, %next
        }
        return %r#0, %r#1, %r#2""",
        fibonacci,
    ),
    "branch": Decision(
        f"{VECTOR}, {VECTOR}",
        BIG
        + """%y, %z = graph.if %big {
          %a = graph.cumsum %x
          graph.yield %a, %a
        } else {
          %b = graph.constant dense<-1.0> : tensor<[N]xf32>
          graph.yield %x, %b
        }
        return %y, %z""",
        lambda x, n: (x.cumsum(), x.cumsum()) if n > 2 else (x, np.full_like(x, -1)),
    ),
    "an index that only one branch may use": Decision(
        "tensor<f32>",
        """%far = graph.mul %n, 3
        %length = graph.size {of = "N"}
        %inside = graph.less %far, %length
        %z = graph.if %inside {
          %a = graph.gather %x, %far
          graph.yield %a
        } else {
          %b = graph.constant dense<-1.0> : tensor<f32>
          graph.yield %b
        }
        return %z""",
        lambda x, n: x[3 * n] if 3 * n < len(x) else np.float32(-1),
    ),
    "a shape that only one branch needs": Decision(
        "tensor<f32>",
        """%length = graph.size {of = "N"}
        %fits = graph.equal %length, 6
        %z = graph.if %fits {
          %rows = graph.reshape %x {shape = [2, 3]}
          %tops = graph.reduce_max %rows {axes = [1]}
          %a = graph.reduce_sum %tops {keepdims = false}
          graph.yield %a
        } else {
          %b = graph.reduce_min %x {keepdims = false}
          graph.yield %b
        }
        return %z""",
        lambda x, n: x.reshape(2, 3).max(1).sum() if len(x) == 6 else x.min(),
    ),
    "branches of two lengths": Decision(
        OPEN,
        BIG
        + """%y = graph.if %big {
          %a = graph.concat %x, %x {axis = 0}
          graph.yield %a
        } else {
          %b = graph.constant dense<[1.0, 2.0]> : tensor<2xf32>
          graph.yield %b
        }
        %z = graph.cumsum %y
        return %z""",
        lambda x, n: (np.tile(x, 2) if n > 2 else np.float32([1, 2])).cumsum(),
    ),
    "nested branches": Decision(
        VECTOR,
        BIG
        + """%some = graph.greater %n, 0
        %y = graph.if %some {
          %inner = graph.if %big { graph.yield %x } else {
            %a = graph.neg %x
            graph.yield %a
          }
          graph.yield %inner
        } else {
          %b = graph.for %i to 3 iter_args(%u = %x) {
            %c = graph.cumsum %u
            graph.yield %c
          }
          graph.yield %b
        }
        return %y""",
        lambda x, n: (x if n > 2 else -x) if n > 0 else x.cumsum().cumsum().cumsum(),
    ),
    "a branch that ends in another": Decision(
        VECTOR,
        BIG
        + """%some = graph.greater %n, 0
        %y = graph.if %big {
          %a = graph.neg %x
          graph.yield %a
        } else {
          %sums = graph.cumsum %x
          %inner = graph.if %some {
            %b = graph.cumsum %sums
            graph.yield %b
          } else { graph.yield %sums }
          graph.yield %inner
        }
        %z = graph.if %big {
          %c = graph.add %y, 1.0
          graph.yield %c
        } else { graph.yield %y }
        return %z""",
        lambda x, n: 1 - x if n > 2 else x.cumsum().cumsum() if n > 0 else x.cumsum(),
    ),
    "conditional updates": Decision(
        VECTOR,
        """%y = graph.for %i to %n iter_args(%u = %x) {
          %v = graph.gather %u, %i
          %high = graph.greater %v, 4.0
          %next = graph.if %high {
            %cell = graph.dynamic_slice %u, %i {size = 1}
            %flipped = graph.neg %cell
            %w = graph.dynamic_update %u, %flipped, %i
            graph.yield %w
          } else { graph.yield %u }
          graph.yield %next
        }
        return %y""",
        conditional_updates,
    ),
    "a size from a scalar": Decision(
        f"tensor<[K]x[K]xf32>, {VECTOR}",
        """%top = graph.reduce_min %x {keepdims = false}
        %whole = graph.cast %top {to = i64}
        %k = graph.mul %whole, %n
        graph.bind_size %k {name = "K"}
        %head = graph.slice %x {starts = [0], ends = ["K"]} : tensor<[K]xf32>
        %column = graph.unsqueeze %head {axes = [1]}
        %outer = graph.mul %column, %head
        %square = graph.matmul %outer, %outer
        %sum = graph.reduce_sum %head
        %y = graph.add %x, %sum
        return %square, %y""",
        lambda x, n: (np.linalg.matrix_power(np.outer(x[:n], x[:n]), 2), x + x[:n].sum()),
    ),
    "growing": Decision(
        "tensor<[K]xf32>",
        """%none = graph.constant dense<0.0> : tensor<0xf32>
        %y = graph.for %i to %n iter_args(%kept: tensor<[K]xf32> = %none) {
          %cell = graph.dynamic_slice %x, %i {size = 1}
          %sum = graph.reduce_sum %kept
          %next = graph.concat %kept, %cell, %sum {axis = 0}
          graph.yield %next
        }
        return %y""",
        growing,
    ),
    "shrinking": Decision(
        OPEN,
        """%limit = graph.add %n, 1
        %y = graph.while iter_args(%u: tensor<[K]xf32> = %x) {
          %length = graph.size {of = "K"}
          %again = graph.greater %length, %limit
          graph.condition %again
        } do {
          %even = graph.slice %u {starts = [0], ends = ["2 * (K floordiv 2)"]}
          %halves = graph.reshape %even {shape = [2, "K floordiv 2"]}
          %next = graph.reduce_sum %halves {axes = [0], keepdims = false}
          graph.yield %next
        }
        return %y""",
        shrinking,
    ),
    "collecting": Decision(
        OPEN,
        """%none = graph.constant dense<0.0> : tensor<0xf32>
        %length = graph.size {of = "N"}
        %limit = graph.cast %n {to = f32}
        %y = graph.for %i to %length iter_args(%kept: tensor<?xf32> = %none) {
          %cell = graph.dynamic_slice %x, %i {size = 1}
          %number = graph.squeeze %cell
          %high = graph.greater %number, %limit
          %next = graph.if %high {
            %longer = graph.concat %kept, %cell {axis = 0}
            graph.yield %longer
          } else { graph.yield %kept }
          graph.yield %next
        }
        return %y""",
        collecting,
    ),
    "a slice that follows the index": Decision(
        VECTOR,
        """%y = graph.for %i {graph.size = "I"} = 1 to %n iter_args(%u = %x) {
          %before = graph.slice %x {starts = [0], ends = ["I"]}
          %sum = graph.reduce_sum %before
          %next = graph.dynamic_update %u, %sum, %i
          graph.yield %next
        }
        return %y""",
        lambda x, n: np.float32([x[:i].sum() if 0 < i < n else x[i] for i in range(len(x))]),
    ),
    "backwards": Decision(
        VECTOR,
        """%first = graph.size {of = "N - 2"}
        %stop = graph.sub %n, 1
        %y = graph.for %i = %first to %stop step -2 iter_args(%u = %x) {
          %pair = graph.dynamic_slice %u, %i {size = 2}
          %sum = graph.reduce_sum %pair
          %next = graph.dynamic_update %u, %sum, %i
          graph.yield %next
        }
        return %y""",
        backwards,
    ),
    "a triangle with a computed step": Decision(
        "tensor<1xf32>",
        """%zero = graph.constant dense<0.0> : tensor<1xf32>
        %third = graph.div %n, 3
        %stride = graph.max %third, 1
        %y = graph.for %i to %n iter_args(%outer = %zero) {
          %stop = graph.add %i, 1
          %z = graph.for %j = 1 to %stop step %stride iter_args(%inner = %outer) {
            %cell = graph.dynamic_slice %x, %j {size = 1}
            %next = graph.add %inner, %cell
            graph.yield %next
          }
          graph.yield %z
        }
        return %y""",
        triangle,
    ),
    "calls that bind sizes": Decision(
        f"{OPEN}, tensor<[H]xf32>",
        """%half = graph.div %n, 2
        %a = func.call @head(%x, %n)
        %b = func.call @head(%a, %half) : tensor<[H]xf32>
        %both = graph.concat %a, %b {axis = 0}
        return %both, %b""",
        lambda x, n: (np.concatenate([x[:n], x[: n // 2]]), x[: n // 2]),
        HEAD,
    ),
    "a computed size by value": Decision(
        OPEN,
        """%twice = graph.add %n, %n
        %y = func.call @count(%twice)
        return %y""",
        lambda x, n: np.arange(2 * n, dtype="f"),
        """func.func @count(%k: tensor<i64> {graph.size = "K"}) -> tensor<[K]xf32> {
          %y = graph.iota : tensor<[K]xf32>
          return %y
        }""",
    ),
}
