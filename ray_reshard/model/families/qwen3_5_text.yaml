extends: qwen3
with: [qwen_prediction]
prefix: [model., model.language_model.]
base: model.
sizes:
  zero_centred: true
  linear: ["layer_types[layer] == 'linear_attention'", (layer + 1) % full_attention_interval != 0]
stacks:
  layer:
    either: [linear]
    blocks:
      self_attn: {is: gated_attention, when: not linear}
      linear_attn: {is: gated_delta_net, when: linear}
