// RUN: hoist-invariants
func.func @main(%a: tensor<8xf32>, %at: tensor<i64>, %n: tensor<i64>) -> tensor<8xf32> {
  %r = graph.for %i to %n iter_args(%x = %a) {
    %e = graph.exp %a
    %picked = graph.gather %a, %at
    %unfit = graph.check_index %at {size = 2, span = 3}
    %scaled = graph.mul %x, %picked
    %next = graph.add %scaled, %e
    graph.yield %next
  }
  return %r
}
// CHECK: %e = graph.exp %a
// An index that may be out of range is 0 where there is no step.
// CHECK: [[STEPS:%.*]] = graph.compare %n
// CHECK: [[SAFE:%.*]] = graph.select [[STEPS]], %at
// CHECK: %picked = graph.gather %a, [[SAFE]]
// CHECK: graph.for
// No index passes this check, so it stays.
// CHECK-NEXT: graph.check_index %at
// CHECK-NEXT: %scaled = graph.mul %x, %picked
