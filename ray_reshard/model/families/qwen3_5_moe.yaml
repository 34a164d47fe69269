extends: qwen3_5_moe_text
with: [qwen_vision]
stacks: {vision_merger: null}
