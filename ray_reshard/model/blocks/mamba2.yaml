# A rank holds whole groups of heads. A single group's B and C are on every rank, and the ranks
# then sum the squares for the norm.
sizes:
  inner: mamba_heads * mamba_head
  states: mamba_groups * mamba_state
tensors:
  in_proj.weight:  # z, x, B, C and dt.
    shape: [2 * inner + 2 * states + mamba_heads, hidden]
    cut: 0
    sections:
      - &inner {size: inner, heads: mamba_heads}
      - *inner
      - &state {size: states, heads: mamba_groups, repeat: mamba_groups == 1}
      - *state
      - {size: mamba_heads, heads: mamba_heads}
    bias: mamba_bias
  conv1d.weight:
    shape: [inner + 2 * states, 1, mamba_kernel]
    cut: 0
    sections: [*inner, *state, *state]
    bias: mamba_conv_bias
  A_log: &number {shape: [mamba_heads], cut: 0, heads: mamba_heads}
  D: *number
  dt_bias: *number
  norm.weight: {shape: [inner], cut: 0, heads: mamba_heads}
  out_proj.weight: {shape: [hidden, inner], cut: 1, heads: mamba_heads, bias: mamba_bias}
