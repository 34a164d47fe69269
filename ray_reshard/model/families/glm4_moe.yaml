extends: deepseek_v3
sizes: {qk_norm: use_qk_norm, qkv_bias: attention_bias}
stacks:
  layer:
    blocks:
      self_attn: {is: attention}
