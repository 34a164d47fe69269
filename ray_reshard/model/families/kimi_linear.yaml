extends: deepseek_v3
sizes:
  experts: num_experts
  shared_ffn: num_shared_experts * expert_ffn
  extra_layers: 0
  linear: ["layer_types[layer] == 'linear_attention'", layer + 1 in linear_attn_config.kda_layers]
stacks:
  layer:
    either: [linear, sparse]
    blocks:
      self_attn: {when: not linear}
      linear_attn: {is: kimi_delta_attention, at: self_attn, when: linear}
      mlp: {at: [mlp, block_sparse_moe]}
      router: {at: block_sparse_moe.gate}
      experts: {at: block_sparse_moe.experts, names: {gate_proj: w1, up_proj: w3, down_proj: w2}}
      shared: {at: block_sparse_moe.shared_experts}
    tensors:
      self_attn.A_log: {shape: [1, 1, delta_heads, 1], cut: 2, heads: delta_heads, when: linear}
branches: {w13: [w1, w3]}
serving:
  topk_method: null
  scoring_func: null
  mla_use_nope: {value: true}
  first_k_dense_replace: {each_layer: ["mlp_layer_types[layer] == 'dense'", layer == 0], as: count}
  linear_attn_config.kda_layers: {each_layer: linear and layer + 1}
  linear_attn_config.full_attn_layers: {each_layer: not linear and layer + 1}
  linear_attn_config.num_heads: {value: linear_num_heads}
  linear_attn_config.head_dim: {value: linear_head_dim}
  linear_attn_config.short_conv_kernel_size: {value: linear_conv_kernel_dim}
