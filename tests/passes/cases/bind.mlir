// RUN: bind,cse
// Sizes that have to agree get one name or number. What is left becomes a graph.require.
// CHECK:      @main(%a: tensor<[M]x3xf32>, %b: tensor<[M]x3xf32>, %w: tensor<3x2xf32>)
// CHECK-NEXT:   %sum = graph.add %a, %b : tensor<[M]x3xf32>
// CHECK-NEXT:   %h = graph.matmul %sum, %w
// CHECK-NEXT:   graph.require {left = "M-1", relation = "ge", right = 0,
// CHECK-NEXT:   %y = graph.pad %h
// CHECK-NEXT:   graph.pin {name = "N", to = "M", reason = "graph.add:
// CHECK-NEXT:   graph.pin {name = "L", to = "K", reason = "graph.add:
// CHECK-NEXT:   graph.pin {name = "K", to = "3", reason = "graph.matmul:
func.func @main(%a: tensor<[M]x[K]xf32>, %b: tensor<[N]x[L]xf32>, %w: tensor<3x2xf32>) -> tensor<?x2xf32> {
  %sum = graph.add %a, %b
  %h = graph.matmul %sum, %w
  %y = graph.pad %h {axes = [0], pads = [-1, 0]}
  return %y
}
