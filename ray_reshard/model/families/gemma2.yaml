extends: gemma
stacks:
  layer:
    blocks:
      post_attention_layernorm: {is: norm}
      pre_feedforward_layernorm: {is: mlp_norm}
      post_feedforward_layernorm: {is: norm}
