extends: glm
stacks:
  layer:
    blocks:
      post_self_attn_layernorm: {is: norm}
      post_mlp_layernorm: {is: norm}
