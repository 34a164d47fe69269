prefix: transformer.
output_axis: 1
sizes:
  layers: n_layer
  vocab: vocab_size
  hidden: n_embd
  ffn: [n_inner, 4 * hidden]
  heads: n_head
  kv_heads: heads
  head: hidden // heads
  positions: n_positions
  # Conv1D keeps its weight as [input, output].
  transposed: true
  qkv_bias: true
  mlp_bias: true
  norm_bias: true
stacks:
  first:
    stage: first
    blocks:
      embedding: {is: embedding, at: "{prefix}wte"}
      positions: {is: positions, at: "{prefix}wpe", sizes: {transposed: false}}
  layer:
    at: "{prefix}h.{layer}"
    count: layers
    blocks:
      ln_1: {is: attention_norm}
      attn: {is: attention, names: {o_proj: c_proj}}
      ln_2: {is: mlp_norm}
      mlp: {is: mlp, names: {up_proj: c_fc, down_proj: c_proj}}
    tensors:
      attn.q_proj.weight: &branch {shape: [hidden, hidden], cut: 0, heads: heads, bias: true}
      attn.k_proj.weight: *branch
      attn.v_proj.weight: *branch
      attn.bias: {optional: true}  # The causal mask, in older files.
      attn.masked_bias: {optional: true}
  last:
    stage: last
    blocks:
      norm: {is: final_norm, at: "{prefix}ln_f"}
      lm_head: {is: head}
      score: {is: score}
branches:
  c_attn: [q_proj, k_proj, v_proj]
stored_fused: true
tied: {}
norms: [{gamma: "*ln_?.weight", beta: "*ln_?.bias"}]
