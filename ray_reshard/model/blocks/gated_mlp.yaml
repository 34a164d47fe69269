tensors:
  gate_proj.weight: {shape: [ffn, hidden], cut: 0, bias: mlp_bias}
  up_proj.weight: {shape: [ffn, hidden], cut: 0, bias: mlp_bias}
  down_proj.weight: {shape: [hidden, ffn], cut: 1, bias: mlp_bias}
