extends: qwen2_moe
layer:
  self_attn.q_norm.weight: {shape: [head]}
  self_attn.k_norm.weight: {shape: [head]}
