# Linear attention with a decay for each channel. Its low-rank inputs are whole on every rank.
sizes:
  delta_heads: [linear_attn_config.num_heads, linear_num_heads]
  delta_head: [linear_attn_config.head_dim, linear_head_dim]
  width: delta_heads * delta_head
  kernel: [linear_attn_config.short_conv_kernel_size, linear_conv_kernel_dim]
tensors:
  q_proj.weight: &projection {shape: [width, hidden], cut: 0, heads: delta_heads}
  k_proj.weight: *projection
  v_proj.weight: *projection
  q_conv1d.weight: &convolution {shape: [width, 1, kernel], cut: 0, heads: delta_heads}
  k_conv1d.weight: *convolution
  v_conv1d.weight: *convolution
  f_a_proj.weight: &narrowing {shape: [delta_head, hidden]}
  f_b_proj.weight: &widening {shape: [width, delta_head], cut: 0, heads: delta_heads, schemes: []}
  g_a_proj.weight: *narrowing
  g_b_proj.weight: *widening
  # Servers fuse it with q, k and v, which therefore stay unrounded too.
  b_proj.weight: {shape: [delta_heads, hidden], cut: 0, heads: delta_heads, schemes: []}
  A_log: {shape: [delta_heads], cut: 0, heads: delta_heads}
  dt_bias: {shape: [width], cut: 0, heads: delta_heads}
  o_norm.weight: {shape: [delta_head]}
  o_proj.weight: {shape: [hidden, width], cut: 1, heads: delta_heads}
