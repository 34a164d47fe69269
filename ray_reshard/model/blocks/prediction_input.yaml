# What joins a token's embedding with the hidden state for multi-token prediction, and its last norm.
tensors:
  enorm.weight: {shape: [hidden]}
  hnorm.weight: {shape: [hidden]}
  eh_proj.weight: {shape: [hidden, 2 * hidden], schemes: []}
  final_layernorm.weight: {shape: [hidden]}
