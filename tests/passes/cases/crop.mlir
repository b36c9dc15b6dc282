// RUN: crop
// The residual makes the same cut as the product, so both move up. The keys are needed whole.
// CHECK:      %keys = graph.matmul %x, %w : tensor<5x4xf32>
// CHECK:      %scores = graph.matmul {{.*}} : tensor<1x5xf32>
// CHECK-NEXT: %p = graph.softmax %scores : tensor<1x5xf32>
// CHECK-NEXT: %h = graph.matmul %p, %keys : tensor<1x4xf32>
// CHECK:      %sum = graph.add %h, {{.*}} : tensor<1x4xf32>
// A softmax along the cut axis needs all its rows.
// CHECK:      %down = graph.softmax %x {axis = 0} : tensor<5x4xf32>
func.func @main(%x: tensor<5x4xf32>, %w: tensor<4x4xf32>) -> (tensor<1x4xf32>, tensor<1x4xf32>) {
  %keys = graph.matmul %x, %w
  %turned = graph.transpose %keys
  %scores = graph.matmul %x, %turned
  %p = graph.softmax %scores
  %h = graph.matmul %p, %keys
  %sum = graph.add %h, %x
  %last = graph.slice %sum {starts = [-1], ends = [5]}
  %down = graph.softmax %x {axis = 0}
  %first = graph.slice %down {starts = [0], ends = [1]}
  return %last, %first
}
