# The same, with projections that are fused, and grouped by key head.
extends: gated_delta_net
tensors:
  in_proj_qkv.weight: null
  in_proj_z.weight: null
  in_proj_b.weight: null
  in_proj_a.weight: null
  in_proj_qkvz.weight: {shape: [2 * keys + 2 * values, hidden], cut: 0, heads: key_heads}
  in_proj_ba.weight: {shape: [2 * value_heads, hidden], cut: 0, heads: key_heads, schemes: []}
plain:
  - op: deinterleave
    from: in_proj_qkvz.weight
    to: [query.weight, key.weight, value.weight, in_proj_z.weight]
    sections: [keys, keys, values, values]
    groups: key_heads
  - {op: fuse, from: [query.weight, key.weight, value.weight], to: in_proj_qkv.weight, sections: [keys, keys, values]}
  - {op: deinterleave, from: in_proj_ba.weight, to: [in_proj_b.weight, in_proj_a.weight], sections: [1, 1], groups: key_heads}
