config: text_config
prefix: model.language_model.
base: model.
stacks:
  vision:
    at: model.visual
    config: vision_config
    stage: first
    sizes: &merger
      hidden: hidden_size * spatial_merge_size * spatial_merge_size
      ffn: hidden
      outputs: out_hidden_size
      mlp_bias: true
      norm_bias: true
    blocks:
      merger: {is: mlp, names: &linear {up_proj: linear_fc1, down_proj: linear_fc2}}
      rest: {is: whole, at: ""}
  vision_layer:
    at: model.visual.blocks.{layer}
    config: vision_config
    count: depth
    stage: first
    sizes: {hidden: hidden_size, ffn: intermediate_size, heads: num_heads, qkv_bias: true, mlp_bias: true, norm_bias: true}
    blocks:
      norm1: {is: attention_norm}
      attn: {is: fused_attention, names: {o_proj: proj}}
      norm2: {is: mlp_norm}
      mlp: {is: mlp, names: *linear}
  vision_merger:
    at: model.visual.deepstack_merger_list.{layer}
    config: vision_config
    count: len(deepstack_visual_indexes)
    when: deepstack_visual_indexes
    stage: first
    sizes: *merger
    blocks:
      norm: {is: norm}
      merger: {is: mlp, at: "", names: *linear}
