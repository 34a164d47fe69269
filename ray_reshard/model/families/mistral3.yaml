extends: mistral
with: [outer_vision]
stacks:
  vision_layer:
    at: vision_tower.transformer.layers.{layer}
    blocks:
      attention_norm: {is: attention_norm}
      attention: {is: attention}
      ffn_norm: {is: mlp_norm}
      feed_forward: {is: gated_mlp}
schemes:
  fp8: {compressed_tensors: true}  # vLLM takes its `weight_scale_inv` for a whole tensor's scale.
