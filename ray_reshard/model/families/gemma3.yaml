extends: gemma3_text
with: [outer_vision]
# The published configs leave out what equals these.
defaults: {num_attention_heads: 8, num_key_value_heads: 4, vocab_size: 262208}
stacks:
  vision_layer:
    at: ["vision_tower.vision_model.encoder.layers.{layer}", "vision_tower.encoder.layers.{layer}"]
    sizes: {qkv_bias: true, mlp_bias: true, norm_bias: true}
    blocks:
      layer_norm1: {is: attention_norm}
      self_attn: {is: attention, names: {o_proj: out_proj}}
      layer_norm2: {is: mlp_norm}
      mlp: {is: mlp, names: {up_proj: fc1, down_proj: fc2}}
