# The trainer's arguments for a model, as formulas over its sizes and config. `has_X` is a part
# that its tensors show. A formula without a value is left out. Later entries replace earlier ones,
# and `requires` in settings.yaml adds the arguments that have one allowed value.
blocks: [embedding, head, final_norm, attention_norm, mlp_norm, attention, latent_attention,
  gated_mlp, router, experts, shared_expert, shared_expert_gate, prediction, score,
  gated_attention, gated_delta_net, grouped_delta_net, mamba2, indexer, mlp, norm, stacked_experts,
  interleaved_experts, expert_latent, prediction_input, fused_attention, whole]
only_in_bridge:
  tower: a vision tower, and the positions of its images
  full_qk_norm: norms over all heads of queries and keys
  is_hybrid and indexing[1] > 1: a HybridModel whose layers share indexers
no_run_config: is_hybrid or has_delta_net or has_indexer or has_sinks
dropout:
  attention_dropout: [attention_dropout, 0.0]
  hidden_dropout: [hidden_dropout, resid_pdrop, 0.0]
unless:
  use_sliding_window: a window in some layers
  "'sliding_attention' in layer_types and not windowed": a window in some layers
  has_indexer and not indexing: its layers that share indexers
  "scaling.rope_type not in ['default', 'linear', 'llama3'] and not (has_latent or has_sinks)": its rope_scaling
  "scaling.rope_type not in ['default', 'yarn'] and has_latent": its rope_scaling
  ? >-
    scaling.rope_type == 'llama3' and [scaling.low_freq_factor, scaling.high_freq_factor,
    scaling.original_max_position_embeddings] != [1, 4, 8192]
  : its rope_scaling
  scaling.rope_type == 'yarn' and [scaling.beta_fast, scaling.beta_slow] != [32, 1] and not has_sinks: its rope_scaling
  "has_router and scoring == 'softmax' and topk_method == 'group_limited_greedy'": its groups of experts
  ? >-
    has_router and scoring == 'sigmoid' and 0 < topk_group and topk_group < n_group and
    num_experts_per_tok // topk_group != 2
  : its ranking of groups of experts
arguments:
  - values:
      num_layers: layers
      hidden_size: hidden
      ffn_hidden_size: [ffn, expert_ffn]
      num_attention_heads: heads
      max_position_embeddings: max_position_embeddings
      vocab_size: vocab
      norm_epsilon: [rms_norm_eps, layer_norm_epsilon]
      apply_layernorm_1p: centred
      rotary_base: int(theta) if int(theta) == theta else theta
      untie_embeddings_and_output_weights: has_head
      add_bias_linear: has_mlp_bias or has_expert_bias
      mtp_num_layers: prediction_layers or None
  - when: not has_latent
    values:
      group_query_attention: true
      num_query_groups: kv_heads
      kv_channels: head
      add_qkv_bias: has_qkv_bias and not has_output_bias
      qk_layernorm: has_head_norms
  - when: sliding_window and not has_window_switch
    values: {window_size: "[sliding_window - 1, 0]"}
  - when: scaling.rope_type == 'default' and not has_latent
    values: {use_rope_scaling: false}
  - when: scaling.rope_type == 'linear' and not has_latent
    values: {rotary_seq_len_interpolation_factor: scaling.factor}
  - when: >-
      scaling.rope_type == 'llama3' and [scaling.low_freq_factor, scaling.high_freq_factor,
      scaling.original_max_position_embeddings] == [1, 4, 8192]
    values: {use_rope_scaling: true, rope_scaling_factor: scaling.factor}
  - when: has_latent
    values:
      multi_latent_attention: true
      qk_layernorm: true
      q_lora_rank: q_lora_rank
      kv_lora_rank: kv_lora_rank
      qk_head_dim: qk_nope_head_dim
      qk_pos_emb_head_dim: qk_rope_head_dim
      v_head_dim: v_head_dim
  - when: has_latent and scaling.rope_type == 'default'
    values: {rope_type: "'rope'", rotary_scaling_factor: 1.0}
  - when: has_latent and scaling.rope_type == 'yarn' and [scaling.beta_fast, scaling.beta_slow] == [32, 1]
    values:
      rope_type: "'yarn'"
      rotary_scaling_factor: scaling.factor
      original_max_position_embeddings: scaling.original_max_position_embeddings
      mscale: scaling.mscale
      mscale_all_dim: scaling.mscale_all_dim
  - when: has_router
    values:
      num_experts: experts
      moe_ffn_hidden_size: [expert_ffn, ffn]
      moe_router_topk: num_experts_per_tok
      moe_layer_freq: sparse_layers if 0 in sparse_layers else 1
      moe_router_pre_softmax: scoring == 'softmax' and not norm_topk_prob
      moe_router_enable_expert_bias: has_router_bias
      moe_shared_expert_intermediate_size: shared_ffn if has_shared else None
      moe_shared_expert_gate: has_shared_gate
  - when: has_router and (has_latent or scoring == 'sigmoid')
    values: {moe_router_topk_scaling_factor: routed_scaling_factor}
  - when: has_router and scoring == 'sigmoid' and 0 < topk_group and topk_group < n_group
    values: {moe_router_num_groups: n_group, moe_router_group_topk: topk_group}
  - when: has_expert_bias
    values: {expert_tensor_parallel_size: 1}
  - when: windowed
    values: {window_attn_skip_freq: sliding_layers}
  - when: has_sinks
    values:
      activation_func_clamp_value: [swiglu_limit, 7.0]
      rotary_scaling_factor: [scaling.factor, 1.0]
      yarn_original_max_position_embeddings: scaling.original_max_position_embeddings
      yarn_beta_fast: scaling.beta_fast
      yarn_beta_slow: scaling.beta_slow
      yarn_correction_range_round_to_int: scaling.truncate
  - when: has_delta_net
    values:
      linear_attention_freq: 1 if is_hybrid else linear_layers
      linear_num_key_heads: linear_num_key_heads
      linear_num_value_heads: linear_num_value_heads
      linear_key_head_dim: linear_key_head_dim
      linear_value_head_dim: linear_value_head_dim
      linear_conv_kernel_dim: linear_conv_kernel_dim
  - when: has_indexer
    values:
      dsa_indexer_n_heads: index_n_heads
      dsa_indexer_head_dim: index_head_dim
      dsa_indexer_topk: index_topk
      dsa_indexer_rope_interleaved: indexer_pairs
      dsa_indexer_rotate_activation: false
      dsa_indexer_k_norm_epsilon: 1.0e-6
  - when: indexing[1] > 1
    values: {dsa_indexer_skip_topk_offset: "indexing[0]", dsa_indexer_topk_freq: "indexing[1]"}
  - when: has_mamba
    values:
      mamba_num_heads: mamba_heads
      mamba_head_dim: mamba_head
      mamba_num_groups: mamba_groups
      mamba_state_dim: mamba_state
      moe_latent_size: moe_latent_size
  - when: is_hybrid
    values:
      num_layers: layers if single_mixers else 2 * layers
      hybrid_layer_pattern: pattern
      spec: "['megatron.core.models.hybrid.hybrid_layer_specs', 'hybrid_stack_spec']"
      moe_layer_freq: None
  - when: usual_rotary_share
    values: {rotary_percent: rotary_share}
