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
      self_attn.A_log: {shape: [1, 1, null, 1], cut: 2, when: linear}
branches: {w13: [w1, w3]}
