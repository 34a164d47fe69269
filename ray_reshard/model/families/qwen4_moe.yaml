extends: qwen4_moe_text
with: [qwen_vision]
stacks: {vision_merger: null}
serving:
  top.vision_config.deepstack_visual_indexes: {value: "[]"}
