// RUN: name-steps
func.func @main(%a: tensor<[N]xi64>, %n: tensor<i64>) -> tensor<[N]xi64> {
  %sum = graph.for %i to %n iter_args(%x = %a) {
    %stop = graph.add %i, 1
    graph.bind_size %stop {name = "I"}
    %inner = graph.for %j to %stop iter_args(%y = %x) {
      %count = graph.size {of = "2*I"}
      %next = graph.add %y, %count
      graph.yield %next
    }
    graph.yield %inner
  }
  return %sum
}
// CHECK: graph.bind_size %n {name = "steps", clamp = true}
// CHECK-NEXT: graph.repeat {index = "step", steps = "steps"} iter_args(%x = %a)
// CHECK-NEXT: %i = graph.size {of = "step"}
// CHECK-NOT: graph.bind_size
// CHECK: graph.repeat {index = "step_1", steps = "step+1"}
// CHECK-NEXT: %count = graph.size {of = "2*step+2"}
