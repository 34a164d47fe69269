# Each head's rows of q_proj are its query, and then the gate of its output.
extends: attention
tensors:
  q_proj.weight: {shape: [heads * 2 * head, hidden], cut: 0, heads: heads, bias: qkv_bias}
