// RUN: count-steps
func.func @main(%a: tensor<i64>) -> tensor<i64> {
  %sum = graph.for %i to 5 iter_args(%x = %a) {
    %next = graph.add %x, %i
    graph.yield %next
  }
  return %sum
}
// CHECK: iter_args(%x = %a, %i = {{.*}})
// CHECK: [[COUNTED:%.*]] = graph.add %i, {{.*}}
// CHECK: graph.yield %next, [[COUNTED]]
