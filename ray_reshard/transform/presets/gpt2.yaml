# Conv1D keeps its weight as [input, output].
base: transformer.
layers: transformer.h
output_axis: 1
sizes:
  layers: n_layer
  vocab: vocab_size
  hidden: n_embd
  ffn: [n_inner, 4 * hidden]
  heads: n_head
first:
  transformer.wte.weight: {shape: [vocab, hidden], cut: 0, vocabulary: true}
  transformer.wpe.weight: {shape: [n_positions, hidden]}
layer:
  ln_1.weight: {shape: [hidden]}
  attn.q_proj.weight: &branch {shape: [hidden, hidden], cut: 1, heads: heads}
  attn.k_proj.weight: *branch
  attn.v_proj.weight: *branch
  attn.c_proj.weight: {shape: [hidden, hidden], cut: 0, heads: heads}
  attn.bias: {}  # The causal mask, in older files.
  attn.masked_bias: {}
  ln_2.weight: {shape: [hidden]}
  mlp.c_fc.weight: {shape: [hidden, ffn], cut: 1}
  mlp.c_proj.weight: {shape: [ffn, hidden], cut: 0}
last:
  transformer.ln_f.weight: {shape: [hidden]}
  lm_head.weight: {shape: [vocab, hidden], cut: 0, vocabulary: true}
  score.weight: {}
branches:
  c_attn: [q_proj, k_proj, v_proj]
stored_fused: true
tied: {head: lm_head.weight, embedding: transformer.wte.weight, default: true}
norms: [{gamma: "*ln_?.weight", beta: "*ln_?.bias"}]
