extends: qwen3_5_text
with: [qwen_vision]
stacks: {vision_merger: null}
