extends: glm_moe_dsa
with: [qwen_vision]
sizes:
  linear: "layer_types[layer] == 'linear_attention'"
  pooled: true
stacks:
  layer:
    either: [linear, sparse, indexed]
    blocks:
      self_attn: {when: not linear}
      linear_attn: {is: kimi_delta_attention, at: self_attn, when: linear}
      indexer: {when: indexed and not linear}
      attn_hc: {is: hyper_connection, at: "", names: {fn: hc_attn_fn, base: hc_attn_base, scale: hc_attn_scale}}
      ffn_hc: {is: hyper_connection, at: "", names: {fn: hc_ffn_fn, base: hc_ffn_base, scale: hc_ffn_scale}}
  vision:
    sizes: {hidden: out_hidden_size, ffn: projection_intermediate_size, mlp_bias: false}
    blocks:
      merger: {is: gated_mlp, names: &own {up_proj: up_proj, down_proj: down_proj}}
  vision_layer:
    sizes: {qkv_bias: attention_bias, mlp_bias: attention_bias, norm_bias: false, qk_norm: true}
    blocks:
      mlp: {is: gated_mlp, names: *own}
  vision_merger: null
serving:
  mhc: {value: true}
  mla_use_nope: {value: true}
  first_k_dense_replace: null
