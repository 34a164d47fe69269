extends: gemma3_text
sizes:
  zero_centred: false
  full: "layer_types[layer] == 'full_attention'"
  head: ["per_layer_config[layer].head_dim", global_head_dim if full else None, head_dim]
  kv_heads:
    - "per_layer_config[layer].num_key_value_heads"
    - num_global_key_value_heads if full and attention_k_eq_v else None
    - num_key_value_heads
  values: not (full and attention_k_eq_v)
  shares_kv: layer >= layers - num_kv_shared_layers
  ffn: [2 * intermediate_size if use_double_wide_mlp and shares_kv else None, intermediate_size]
  experts: num_experts
  expert_ffn: [moe_intermediate_size, expert_intermediate_size]
  per_layer: hidden_size_per_layer_input
stacks:
  first:
    blocks:
      per_layer: {is: per_layer_embedding, at: "{prefix}", when: per_layer}
  layer:
    blocks:
      experts: {is: stacked_experts, when: enable_moe_block}
      post_feedforward_layernorm_1: &routed {is: norm, when: enable_moe_block}
      post_feedforward_layernorm_2: *routed
      pre_feedforward_layernorm_2: *routed
      post_per_layer_input_norm: {is: norm, when: per_layer}
    tensors:
      layer_scalar: {shape: [1]}
      router.proj.weight: {shape: [experts, hidden], when: enable_moe_block}
      router.scale: {shape: [hidden], when: enable_moe_block}
      router.per_expert_scale: {shape: [experts], when: enable_moe_block}
      per_layer_input_gate.weight: {shape: [per_layer, hidden], when: per_layer}
      per_layer_projection.weight: {shape: [hidden, per_layer], when: per_layer}
