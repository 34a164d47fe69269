extends: qwen3_5_text
with: [qwen_experts]
sizes: {sparse: true}
stacks:
  layer: {either: [linear]}
