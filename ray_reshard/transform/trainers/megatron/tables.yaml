# Megatron's modules, each with the Hugging Face modules that it holds, in the order of its rows.
# Norms go by the names that they have without Transformer Engine.
outside_layers:
  embedding.word_embeddings.: [model.embed_tokens.]
  decoder.final_layernorm.: [model.norm.]
  output_layer.: [lm_head.]
layer:
  input_layernorm.: [input_layernorm.]
  self_attention.linear_qkv.: [self_attn.q_proj., self_attn.k_proj., self_attn.v_proj.]
  self_attention.linear_proj.: [self_attn.o_proj.]
  self_attention.q_layernorm.: [self_attn.q_norm.]
  self_attention.k_layernorm.: [self_attn.k_norm.]
  pre_mlp_layernorm.: [post_attention_layernorm.]
  mlp.linear_fc1.: [mlp.gate_proj., mlp.up_proj.]
  mlp.linear_fc2.: [mlp.down_proj.]
  mlp.router.: [mlp.gate.]
  mlp.experts.experts.linear_fc1.: ["mlp.experts.{n}.gate_proj.", "mlp.experts.{n}.up_proj."]
  mlp.experts.experts.linear_fc2.: ["mlp.experts.{n}.down_proj."]

# `layer` adds to the table above. `requires` lists the values that the family can compute with.
families:
  llama: {architecture: LlamaForCausalLM}
  mistral: {architecture: MistralForCausalLM}
  qwen2: {architecture: Qwen2ForCausalLM}
  qwen3: {architecture: Qwen3ForCausalLM}
  mixtral:
    architecture: MixtralForCausalLM
    layer:
      mlp.router.: [block_sparse_moe.gate.]
      mlp.experts.experts.linear_fc1.:
        ["block_sparse_moe.experts.{n}.w1.", "block_sparse_moe.experts.{n}.w3."]
      mlp.experts.experts.linear_fc2.: ["block_sparse_moe.experts.{n}.w2."]
    requires:
      moe_router_score_function: [softmax]
      moe_router_topk_scaling_factor: [1]
      moe_router_group_topk: []
      moe_router_pre_softmax: [false]
  qwen2_moe:
    architecture: Qwen2MoeForCausalLM
    layer:
      mlp.shared_experts.linear_fc1.: [mlp.shared_expert.gate_proj., mlp.shared_expert.up_proj.]
      mlp.shared_experts.linear_fc2.: [mlp.shared_expert.down_proj.]
      mlp.shared_experts.gate_: [mlp.shared_expert_gate.]
    requires: &plain_router
      moe_router_score_function: [softmax]
      moe_router_topk_scaling_factor: [1]
      moe_router_group_topk: []
  qwen3_moe: {architecture: Qwen3MoeForCausalLM, requires: *plain_router}
  deepseek_v2:
    architecture: DeepseekV2ForCausalLM
    layer: &deepseek
      self_attention.linear_q_proj.: [self_attn.q_proj.]
      self_attention.linear_q_down_proj.: [self_attn.q_a_proj.]
      self_attention.q_layernorm.: [self_attn.q_a_layernorm.]
      self_attention.linear_q_up_proj.: [self_attn.q_b_proj.]
      self_attention.linear_kv_down_proj.: [self_attn.kv_a_proj_with_mqa.]
      self_attention.kv_layernorm.: [self_attn.kv_a_layernorm.]
      self_attention.linear_kv_up_proj.: [self_attn.kv_b_proj.]
      self_attention.linear_qkv.: []
      self_attention.k_layernorm.: []
      mlp.router.expert_: [mlp.gate.e_score_correction_]
      mlp.shared_experts.linear_fc1.: [mlp.shared_experts.gate_proj., mlp.shared_experts.up_proj.]
      mlp.shared_experts.linear_fc2.: [mlp.shared_experts.down_proj.]
      # Multi-token prediction.
      enorm.: [enorm.]
      hnorm.: [hnorm.]
      eh_proj.: [eh_proj.]
      final_layernorm.: [shared_head.norm.]
    requires:
      rotary_interleaved: [false]
      moe_router_score_function: [softmax]
      moe_router_pre_softmax: [true]
      # It ranks groups of experts by their best score, and Megatron by a sum.
      moe_router_group_topk: []
  deepseek_v3:
    architecture: DeepseekV3ForCausalLM
    layer: *deepseek
    requires:
      rotary_interleaved: [false]
      moe_router_score_function: [sigmoid]

# Arguments that change what the weights mean, each with the values that every family above
# shares. One that is absent or null is taken to have such a value.
requires:
  apply_layernorm_1p: [false]
  layernorm_zero_centered_gamma: [false]
  normalization: [RMSNorm]
  apply_residual_connection_post_layernorm: [false]
  swiglu: [true]
  squared_relu: [false]
  quick_geglu: [false]
  glu_linear_offset: [0]
  activation_func_clamp_value: []
  position_embedding_type: [rope]
  rotary_percent: [1]
  no_rope_freq: []
  mrope_section: []
  window_attn_skip_freq: []
  softmax_scale: []
  softmax_type: [vanilla]
  qk_l2_norm: [false]
  attention_output_gate: [false]
  experimental_attention_variant: []
  use_mup: [false]
  enable_mhc_connections: [false]
  hybrid_layer_pattern: []
  hybrid_override_pattern: []
  heterogeneous_layers_config_path: []
  spec: [[local]]
  moe_latent_size: []
  moe_apply_probs_on_input: [false]
  moe_mlp_glu_interleave_size: []
  moe_shared_expert_glu_interleave_size: []
  mtp_use_repeated_layer: [false]
  mtp_hsm: [false]
