extends: qwen2_moe
sizes:
  extra_layers: [num_nextn_predict_layers, 1]
  shared_ffn: n_shared_experts * expert_ffn
  query: qk_nope_head_dim + qk_rope_head_dim
  key_value: qk_nope_head_dim + v_head_dim
layer:
  # Latent attention: every rank makes the whole latent, and expands it for its own heads.
  self_attn.q_proj.weight: {shape: [heads * query, hidden], cut: 0, heads: heads}
  self_attn.k_proj.weight: null
  self_attn.v_proj.weight: null
  self_attn.q_a_proj.weight: {shape: [q_lora_rank, hidden]}
  self_attn.q_a_layernorm.weight: {shape: [q_lora_rank]}
  self_attn.q_b_proj.weight: {shape: [heads * query, q_lora_rank], cut: 0, heads: heads}
  self_attn.kv_a_proj_with_mqa.weight: {shape: [kv_lora_rank + qk_rope_head_dim, hidden]}
  self_attn.kv_a_layernorm.weight: {shape: [kv_lora_rank]}
  self_attn.kv_b_proj.weight: {shape: [heads * key_value, kv_lora_rank], cut: 0, heads: heads}
  self_attn.o_proj.weight: {shape: [hidden, heads * v_head_dim], cut: 1, heads: heads}
  mlp.gate.e_score_correction_bias: {shape: [experts]}
  mlp.shared_experts.gate_proj.weight: {shape: [shared_ffn, hidden], cut: 0}
  mlp.shared_experts.up_proj.weight: {shape: [shared_ffn, hidden], cut: 0}
  mlp.shared_experts.down_proj.weight: {shape: [hidden, shared_ffn], cut: 1}
  # Only in the layers for multi-token prediction, which follow the last one.
  embed_tokens.weight: {shape: [vocab, hidden], cut: 0, vocabulary: true}
  enorm.weight: {shape: [hidden]}
  hnorm.weight: {shape: [hidden]}
  eh_proj.weight: {shape: [hidden, 2 * hidden]}
  shared_head.norm.weight: {shape: [hidden]}
  shared_head.head.weight: {shape: [vocab, hidden], cut: 0, vocabulary: true}
keep_fp32: ["*.e_score_correction_bias", "*.inv_freq"]
