# Chooses the tokens that sparse attention sees. Every rank needs the same choice, so it is whole.
sizes: {pooled: false}
tensors:
  wq_b.weight: {shape: [index_n_heads * index_head_dim, q_lora_rank]}
  # Servers may join it with weights_proj, and then undo only fp8 as they load it.
  wk.weight: {shape: [index_head_dim, hidden], schemes: [fp8]}
  k_norm.weight: {shape: [index_head_dim], bias: true}
  weights_proj.weight: {shape: [index_n_heads, hidden]}
  index_kpool_compress_ape: {shape: [index_kpool, index_head_dim], when: pooled}
  index_kpool_compress_gate: {shape: [index_head_dim, hidden], when: pooled}
