extends: qwen2
with: [qwen_vision]
prefix: model.
sizes: {qkv_bias: true}
stacks:
  vision:
    at: visual
    blocks:
      merger: {at: merger.mlp, names: {up_proj: "0", down_proj: "2"}}
  vision_layer:
    at: visual.blocks.{layer}
    sizes: {norm_bias: false}
    blocks:
      mlp: {is: gated_mlp, names: {up_proj: up_proj, down_proj: down_proj}}
  vision_merger: null
