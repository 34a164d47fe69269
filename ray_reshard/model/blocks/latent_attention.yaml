# Every rank makes the whole latent, and expands it for its own heads.
sizes:
  query: qk_nope_head_dim + qk_rope_head_dim
  key_value: qk_nope_head_dim + v_head_dim
tensors:
  q_proj.weight: {shape: [heads * query, hidden], cut: 0, heads: heads, when: not q_lora_rank}
  q_a_proj.weight: {shape: [q_lora_rank, hidden], when: q_lora_rank}
  q_a_layernorm.weight: {shape: [q_lora_rank], when: q_lora_rank}
  q_b_proj.weight: {shape: [heads * query, q_lora_rank], cut: 0, heads: heads, when: q_lora_rank}
  kv_a_proj_with_mqa.weight: {shape: [kv_lora_rank + qk_rope_head_dim, hidden]}
  kv_a_layernorm.weight: {shape: [kv_lora_rank]}
  kv_b_proj.weight: {shape: [heads * key_value, kv_lora_rank], cut: 0, heads: heads}
  o_proj.weight: {shape: [hidden, heads * v_head_dim], cut: 1, heads: heads}
  rotary_emb.inv_freq: {optional: true}
  k_scale: {shape: [], optional: true}
  v_scale: {shape: [], optional: true}
  kv_scale: {shape: [], optional: true}
  q_scale: {shape: [], optional: true}
  prob_scale: {shape: [], optional: true}
