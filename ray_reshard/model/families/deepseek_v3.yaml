extends: qwen2_moe
defaults: {mlp_bias: false}
sizes:
  experts: [n_routed_experts, num_experts, num_local_experts]
  extra_layers: [num_nextn_predict_layers, 1]
  shared_ffn: n_shared_experts * expert_ffn
  query: qk_nope_head_dim + qk_rope_head_dim
  key_value: qk_nope_head_dim + v_head_dim
  scoring: "'sigmoid'"
  correction: true
  sparse: ["mlp_layer_types[layer] == 'sparse'", layer >= first_k_dense_replace]
stacks:
  layer:
    blocks:
      self_attn: {is: latent_attention}
      shared: {at: mlp.shared_experts}
      shared_gate: null
      prediction: {is: prediction, at: "", when: layer >= layers}
serving:
  # Without the first, vLLM has no place for the router's bias. Without the second it uses softmax.
  topk_method: {value: "'noaux_tc'", when: correction}
  scoring_func: {value: scoring, when: correction}
