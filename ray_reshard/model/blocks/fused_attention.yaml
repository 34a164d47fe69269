# Attention whose projections are one module: all queries, then all keys, then all values.
extends: attention
tensors:
  q_proj.weight: null
  k_proj.weight: null
  v_proj.weight: null
  qkv.weight:
    shape: [3 * heads * head, hidden]
    cut: 0
    sections: [&third {size: heads * head, heads: heads}, *third, *third]
    bias: qkv_bias
plain:
  - {op: split, from: qkv.weight, to: [q_proj.weight, k_proj.weight, v_proj.weight], sections: [1, 1, 1]}
