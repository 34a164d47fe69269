# An indexer with one projection for queries and keys. It is whole on every rank.
tensors:
  index_qk_proj.weight: {shape: [(indexer_n_heads + indexer_kv_heads) * indexer_head_dim, hidden]}
  q_layernorm.weight: {shape: [indexer_head_dim]}
  k_layernorm.weight: {shape: [indexer_head_dim]}
