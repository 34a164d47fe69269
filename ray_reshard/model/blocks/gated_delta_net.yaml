# Linear attention. Each key head serves a run of value heads.
sizes:
  key_heads: linear_num_key_heads
  value_heads: linear_num_value_heads
  keys: key_heads * linear_key_head_dim
  values: value_heads * linear_value_head_dim
tensors:
  in_proj_qkv.weight:
    shape: [2 * keys + values, hidden]
    cut: 0
    sections: &qkv [&key {size: keys, heads: key_heads}, *key, {size: values, heads: value_heads}]
  in_proj_z.weight: {shape: [values, hidden], cut: 0, heads: value_heads}
  in_proj_b.weight: &per_head {shape: [value_heads, hidden], cut: 0, heads: value_heads, schemes: []}
  in_proj_a.weight: *per_head
  conv1d.weight: {shape: [2 * keys + values, 1, linear_conv_kernel_dim], cut: 0, sections: *qkv}
  A_log: &number {shape: [value_heads], cut: 0, heads: value_heads}
  dt_bias: *number
  norm.weight: {shape: [linear_value_head_dim]}
  out_proj.weight: {shape: [hidden, values], cut: 1, heads: value_heads}
