extends: qwen4_text
with: [qwen_vision]
stacks: {vision_merger: null}
