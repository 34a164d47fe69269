# All heads share one key and value. The output is projected group by group, and then as a whole.
tensors:
  wq_a.weight: {shape: [q_lora_rank, hidden]}
  q_norm.weight: {shape: [q_lora_rank]}
  wq_b.weight: {shape: [heads * head, q_lora_rank], cut: 0, heads: heads}
  wkv.weight: {shape: [head, hidden]}
  kv_norm.weight: {shape: [head]}
  attn_sink: {shape: [heads], cut: 0, heads: heads}
  # A server multiplies by its groups with a kernel of its own, which takes fp8 blocks or floats.
  wo_a.weight: {shape: [o_groups * o_lora_rank, heads * head // o_groups], cut: 0, heads: o_groups, schemes: [fp8]}
  wo_b.weight: {shape: [hidden, o_groups * o_lora_rank], cut: 1, heads: o_groups}
