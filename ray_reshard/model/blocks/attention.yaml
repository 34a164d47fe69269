# Grouped-query attention.
sizes:
  heads: num_attention_heads
  kv_heads: [num_key_value_heads, heads]
  head: [head_dim, hidden // heads]
  qkv_bias: attention_bias
  out_bias: qkv_bias
  qk_norm: false
  full_qk_norm: false
  sinks: false
  shares_kv: false
  values: true
tensors:
  q_proj.weight: {shape: [heads * head, hidden], cut: 0, heads: heads, bias: qkv_bias}
  k_proj.weight: &kv {shape: [kv_heads * head, hidden], cut: 0, heads: kv_heads, repeat: true, bias: qkv_bias, optional: shares_kv}
  v_proj.weight: {<<: *kv, when: values}
  o_proj.weight: {shape: [hidden, heads * head], cut: 1, heads: heads, bias: out_bias}
  # A norm over all heads at once stays whole: the ranks gather their heads for it.
  q_norm.weight: {shape: [heads * head if full_qk_norm else head], when: qk_norm or full_qk_norm}
  k_norm.weight: {shape: [kv_heads * head if full_qk_norm else head], when: qk_norm or full_qk_norm, optional: shares_kv}
  sinks: {shape: [heads], cut: 0, heads: heads, when: sinks}
  rotary_emb.inv_freq: {optional: true}
  k_scale: {shape: [], optional: true}
  v_scale: {shape: [], optional: true}
  kv_scale: {shape: [], optional: true}
  q_scale: {shape: [], optional: true}
  prob_scale: {shape: [], optional: true}
