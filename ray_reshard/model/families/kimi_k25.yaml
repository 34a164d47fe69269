extends: deepseek_v3
with: [outer_vision]
stacks:
  layer: {at: ["{prefix}layers.{layer}", "{prefix}blocks.{layer}"]}
  vision:
    blocks:
      multi_modal_projector: null
      mm_projector: {is: whole}
      model.mm_projector: {is: whole}
  vision_layer:
    at: vision_tower.encoder.blocks.{layer}
    count: [num_hidden_layers, vt_num_hidden_layers]
    sizes:
      hidden: [vt_hidden_size, hidden_size]
      ffn: [vt_intermediate_size, intermediate_size]
      heads: [vt_num_attention_heads, num_attention_heads]
      qkv_bias: true
      mlp_bias: true
      norm_bias: true
    blocks:
      norm0: {is: attention_norm}
      attn: {is: fused_attention, at: "", names: {qkv: wqkv, o_proj: wo}}
      norm1: {is: mlp_norm}
      mlp: {is: mlp, names: {up_proj: fc0, down_proj: fc1}}
serving:
  # transformers spells the class otherwise, and under that name vLLM would not use its own code.
  top.architectures: {value: "'KimiK25ForConditionalGeneration'", appended: true}
  top.vision_config.init_pos_emb_height: {value: top.vision_config.pos_emb_height}
  top.vision_config.init_pos_emb_width: {value: top.vision_config.pos_emb_width}
  top.vision_config.init_pos_emb_time: {value: top.vision_config.pos_emb_time}
