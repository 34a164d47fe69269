extends: qwen3_5_text
with: [qwen_experts]
prefix: model.
stacks:
  layer:
    either: [linear, sparse]
    blocks:
      linear_attn: {is: grouped_delta_net}
