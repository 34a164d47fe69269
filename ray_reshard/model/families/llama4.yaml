extends: llama4_text
with: [outer_vision]
stacks:
  vision: {blocks: {tower: {at: vision_model}}}
  vision_layer:
    at: vision_model.model.layers.{layer}
    sizes: {qkv_bias: true, mlp_bias: true, norm_bias: true}
    blocks:
      input_layernorm: {is: attention_norm}
      self_attn: {is: attention}
      post_attention_layernorm: {is: mlp_norm}
      mlp: {is: mlp, names: {up_proj: fc1, down_proj: fc2}}
