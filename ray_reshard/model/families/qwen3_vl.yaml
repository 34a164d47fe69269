extends: qwen3
with: [qwen_vision]
