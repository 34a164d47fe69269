extends: qwen4_text
with: [qwen_experts]
sizes: {sparse: true}
stacks:
  layer: {either: [linear]}
