extends: gemma2
layer:
  self_attn.q_norm.weight: {shape: [head]}
  self_attn.k_norm.weight: {shape: [head]}
