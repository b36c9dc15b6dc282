// SmolLM2-135M: a Llama decoder of 30 layers, 576 wide. Its 9 query heads share 3 heads of keys
// and values. A call reads T tokens that follow P earlier ones, and scores the token after them.
// Parameters carry the names that they have in model.safetensors.

// PyTorch stores a linear layer's weight as outputs x inputs, and blocks run along the inputs.
// As is usual with GGUF's formats, the activations may be rounded to 8 bits.
func.func @linear(%x: tensor<[T]x[K]xf32>, %weight: tensor<[N]x[K]x!graph.q8_0>)
    -> tensor<[T]x[N]xf32> {
  %values = graph.dequantize %weight
  %transposed = graph.transpose %values
  %y = graph.matmul %x, %transposed {may_round = true}
  return %y
}

func.func @norm(%x: tensor<[T]x576xf32>) -> tensor<[T]x576xf32> {
  %weight = graph.parameter {name = "weight"} : tensor<576xf32>
  %y = graph.rms_norm %x, %weight {epsilon = 1e-5}
  return %y
}

func.func @heads(%x: tensor<[T]x576xf32>, %weight: tensor<[64*H]x576x!graph.q8_0>)
    -> tensor<[H]x[T]x64xf32> {
  %projected = func.call @linear(%x, %weight)
  %split = graph.reshape %projected {shape = ["T", "H", 64]}
  %y = graph.transpose %split {perm = [1, 0, 2]}
  return %y
}

// A layer's cache has its 3 heads of keys and then its 3 heads of values, for C positions.
func.func @attention(%x: tensor<[T]x576xf32>, %position: tensor<i64> {graph.size = "P"},
                     %cache: tensor<6x[C]x64xf16>) -> (tensor<[T]x576xf32>, tensor<6x[C]x64xf16>) {
  %wq = graph.parameter {name = "q_proj.weight"} : tensor<576x576x!graph.q8_0>
  %wk = graph.parameter {name = "k_proj.weight"} : tensor<192x576x!graph.q8_0>
  %wv = graph.parameter {name = "v_proj.weight"} : tensor<192x576x!graph.q8_0>
  %wo = graph.parameter {name = "o_proj.weight"} : tensor<576x576x!graph.q8_0>
  %q = func.call @heads(%x, %wq)
  %k = func.call @heads(%x, %wk)
  %v = func.call @heads(%x, %wv)
  %turned_q = graph.rope %q, %position {base = 100000.0}
  %turned_k = graph.rope %k, %position {base = 100000.0}

  %new = graph.concat %turned_k, %v {axis = 0}
  %entries = graph.cast %new {to = f16}
  %updated = graph.dynamic_update %cache, %entries, %position {axis = 1}
  %wide = graph.cast %updated {to = f32}
  %keys = graph.slice %wide {starts = [0, 0], ends = [3, "P+T"]}
  %values = graph.slice %wide {starts = [3, 0], ends = [6, "P+T"]}

  // The queries of the 3 heads that share their keys are the rows of one product.
  %queries = graph.reshape %turned_q {shape = [3, 3, "T", 64]}
  %kt = graph.transpose %keys {perm = [0, 2, 1]}
  %shared_kt = graph.unsqueeze %kt {axes = [1]}
  %shared_values = graph.unsqueeze %values {axes = [1]}
  %products = graph.matmul %queries, %shared_kt
  %scores = graph.mul %products, 0.125
  %row = graph.iota {axis = 0} : tensor<[T]x[P+T]xi64>
  %column = graph.iota {axis = 1} : tensor<[T]x[P+T]xi64>
  %earlier = graph.size {of = "P"}
  %own = graph.add %row, %earlier
  %causal = graph.compare %column, %own {kind = "le"}
  %masked = graph.select %causal, %scores, -inf
  %weights = graph.softmax %masked
  %context = graph.matmul %weights, %shared_values
  %by_token = graph.transpose %context {perm = [2, 0, 1, 3]}
  %merged = graph.reshape %by_token {shape = ["T", 576]}
  %y = func.call @linear(%merged, %wo)
  return %y, %updated
}

func.func @mlp(%x: tensor<[T]x576xf32>) -> tensor<[T]x576xf32> {
  %w_gate = graph.parameter {name = "gate_proj.weight"} : tensor<1536x576x!graph.q8_0>
  %w_up = graph.parameter {name = "up_proj.weight"} : tensor<1536x576x!graph.q8_0>
  %w_down = graph.parameter {name = "down_proj.weight"} : tensor<576x1536x!graph.q8_0>
  %gate = func.call @linear(%x, %w_gate)
  %up = func.call @linear(%x, %w_up)
  %open = graph.silu %gate
  %hidden = graph.mul %open, %up
  %y = func.call @linear(%hidden, %w_down)
  return %y
}

func.func @layer(%x: tensor<[T]x576xf32>, %position: tensor<i64> {graph.size = "P"},
                 %cache: tensor<6x[C]x64xf16>) -> (tensor<[T]x576xf32>, tensor<6x[C]x64xf16>) {
  %a = func.call @norm(%x) {prefix = "input_layernorm."}
  %attended, %updated = func.call @attention(%a, %position, %cache) {prefix = "self_attn."}
  %h = graph.add %x, %attended
  %b = func.call @norm(%h) {prefix = "post_attention_layernorm."}
  %mixed = func.call @mlp(%b) {prefix = "mlp."}
  %y = graph.add %h, %mixed
  return %y, %updated
}

func.func @main(
    %tokens: tensor<[T]xi64>, %position: tensor<i64> {graph.size = "P"},
    %cache0: tensor<6x[C]x64xf16> {graph.donate = 1},
    %cache1: tensor<6x[C]x64xf16> {graph.donate = 2},
    %cache2: tensor<6x[C]x64xf16> {graph.donate = 3},
    %cache3: tensor<6x[C]x64xf16> {graph.donate = 4},
    %cache4: tensor<6x[C]x64xf16> {graph.donate = 5},
    %cache5: tensor<6x[C]x64xf16> {graph.donate = 6},
    %cache6: tensor<6x[C]x64xf16> {graph.donate = 7},
    %cache7: tensor<6x[C]x64xf16> {graph.donate = 8},
    %cache8: tensor<6x[C]x64xf16> {graph.donate = 9},
    %cache9: tensor<6x[C]x64xf16> {graph.donate = 10},
    %cache10: tensor<6x[C]x64xf16> {graph.donate = 11},
    %cache11: tensor<6x[C]x64xf16> {graph.donate = 12},
    %cache12: tensor<6x[C]x64xf16> {graph.donate = 13},
    %cache13: tensor<6x[C]x64xf16> {graph.donate = 14},
    %cache14: tensor<6x[C]x64xf16> {graph.donate = 15},
    %cache15: tensor<6x[C]x64xf16> {graph.donate = 16},
    %cache16: tensor<6x[C]x64xf16> {graph.donate = 17},
    %cache17: tensor<6x[C]x64xf16> {graph.donate = 18},
    %cache18: tensor<6x[C]x64xf16> {graph.donate = 19},
    %cache19: tensor<6x[C]x64xf16> {graph.donate = 20},
    %cache20: tensor<6x[C]x64xf16> {graph.donate = 21},
    %cache21: tensor<6x[C]x64xf16> {graph.donate = 22},
    %cache22: tensor<6x[C]x64xf16> {graph.donate = 23},
    %cache23: tensor<6x[C]x64xf16> {graph.donate = 24},
    %cache24: tensor<6x[C]x64xf16> {graph.donate = 25},
    %cache25: tensor<6x[C]x64xf16> {graph.donate = 26},
    %cache26: tensor<6x[C]x64xf16> {graph.donate = 27},
    %cache27: tensor<6x[C]x64xf16> {graph.donate = 28},
    %cache28: tensor<6x[C]x64xf16> {graph.donate = 29},
    %cache29: tensor<6x[C]x64xf16> {graph.donate = 30})
    -> (tensor<1x49152xf32> {graph.name = "logits"},
        tensor<6x[C]x64xf16>, tensor<6x[C]x64xf16>, tensor<6x[C]x64xf16>,
        tensor<6x[C]x64xf16>, tensor<6x[C]x64xf16>, tensor<6x[C]x64xf16>,
        tensor<6x[C]x64xf16>, tensor<6x[C]x64xf16>, tensor<6x[C]x64xf16>,
        tensor<6x[C]x64xf16>, tensor<6x[C]x64xf16>, tensor<6x[C]x64xf16>,
        tensor<6x[C]x64xf16>, tensor<6x[C]x64xf16>, tensor<6x[C]x64xf16>,
        tensor<6x[C]x64xf16>, tensor<6x[C]x64xf16>, tensor<6x[C]x64xf16>,
        tensor<6x[C]x64xf16>, tensor<6x[C]x64xf16>, tensor<6x[C]x64xf16>,
        tensor<6x[C]x64xf16>, tensor<6x[C]x64xf16>, tensor<6x[C]x64xf16>,
        tensor<6x[C]x64xf16>, tensor<6x[C]x64xf16>, tensor<6x[C]x64xf16>,
        tensor<6x[C]x64xf16>, tensor<6x[C]x64xf16>, tensor<6x[C]x64xf16>) {
  %table = graph.parameter {name = "model.embed_tokens.weight"} : tensor<49152x576x!graph.q8_0>
  %embeddings = graph.dequantize %table
  %h0 = graph.gather %embeddings, %tokens
  %h1, %c0 = func.call @layer(%h0, %position, %cache0) {prefix = "model.layers.0."}
  %h2, %c1 = func.call @layer(%h1, %position, %cache1) {prefix = "model.layers.1."}
  %h3, %c2 = func.call @layer(%h2, %position, %cache2) {prefix = "model.layers.2."}
  %h4, %c3 = func.call @layer(%h3, %position, %cache3) {prefix = "model.layers.3."}
  %h5, %c4 = func.call @layer(%h4, %position, %cache4) {prefix = "model.layers.4."}
  %h6, %c5 = func.call @layer(%h5, %position, %cache5) {prefix = "model.layers.5."}
  %h7, %c6 = func.call @layer(%h6, %position, %cache6) {prefix = "model.layers.6."}
  %h8, %c7 = func.call @layer(%h7, %position, %cache7) {prefix = "model.layers.7."}
  %h9, %c8 = func.call @layer(%h8, %position, %cache8) {prefix = "model.layers.8."}
  %h10, %c9 = func.call @layer(%h9, %position, %cache9) {prefix = "model.layers.9."}
  %h11, %c10 = func.call @layer(%h10, %position, %cache10) {prefix = "model.layers.10."}
  %h12, %c11 = func.call @layer(%h11, %position, %cache11) {prefix = "model.layers.11."}
  %h13, %c12 = func.call @layer(%h12, %position, %cache12) {prefix = "model.layers.12."}
  %h14, %c13 = func.call @layer(%h13, %position, %cache13) {prefix = "model.layers.13."}
  %h15, %c14 = func.call @layer(%h14, %position, %cache14) {prefix = "model.layers.14."}
  %h16, %c15 = func.call @layer(%h15, %position, %cache15) {prefix = "model.layers.15."}
  %h17, %c16 = func.call @layer(%h16, %position, %cache16) {prefix = "model.layers.16."}
  %h18, %c17 = func.call @layer(%h17, %position, %cache17) {prefix = "model.layers.17."}
  %h19, %c18 = func.call @layer(%h18, %position, %cache18) {prefix = "model.layers.18."}
  %h20, %c19 = func.call @layer(%h19, %position, %cache19) {prefix = "model.layers.19."}
  %h21, %c20 = func.call @layer(%h20, %position, %cache20) {prefix = "model.layers.20."}
  %h22, %c21 = func.call @layer(%h21, %position, %cache21) {prefix = "model.layers.21."}
  %h23, %c22 = func.call @layer(%h22, %position, %cache22) {prefix = "model.layers.22."}
  %h24, %c23 = func.call @layer(%h23, %position, %cache23) {prefix = "model.layers.23."}
  %h25, %c24 = func.call @layer(%h24, %position, %cache24) {prefix = "model.layers.24."}
  %h26, %c25 = func.call @layer(%h25, %position, %cache25) {prefix = "model.layers.25."}
  %h27, %c26 = func.call @layer(%h26, %position, %cache26) {prefix = "model.layers.26."}
  %h28, %c27 = func.call @layer(%h27, %position, %cache27) {prefix = "model.layers.27."}
  %h29, %c28 = func.call @layer(%h28, %position, %cache28) {prefix = "model.layers.28."}
  %h30, %c29 = func.call @layer(%h29, %position, %cache29) {prefix = "model.layers.29."}
  %last = graph.slice %h30 {starts = ["T-1"], ends = ["T"]}
  %normed = func.call @norm(%last) {prefix = "model.norm."}
  %logits = func.call @linear(%normed, %table)
  return %logits,
         %c0, %c1, %c2, %c3, %c4, %c5, %c6, %c7, %c8, %c9, %c10, %c11, %c12, %c13, %c14,
         %c15, %c16, %c17, %c18, %c19, %c20, %c21, %c22, %c23, %c24, %c25, %c26, %c27, %c28, %c29
}
