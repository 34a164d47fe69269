extends: llama
sizes: {full_qk_norm: true}
stacks:
  layer:
    blocks:
      input_layernorm: null
      post_attention_layernorm: {is: norm}
      post_feedforward_layernorm: {is: norm}
