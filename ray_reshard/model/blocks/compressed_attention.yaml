# All heads share one key and value. The output is projected group by group, and then as a whole.
tensors:
  wq_a.weight: {shape: [q_lora_rank, hidden]}
  q_norm.weight: {shape: [q_lora_rank]}
  wq_b.weight: {shape: [heads * head, q_lora_rank], cut: 0, heads: heads}
  wkv.weight: {shape: [head, hidden]}
  kv_norm.weight: {shape: [head]}
  attn_sink: {shape: [heads], cut: 0, heads: heads}
  wo_a.weight: {shape: [o_groups * o_lora_rank, heads * head // o_groups], cut: 0, heads: o_groups}
  wo_b.weight: {shape: [hidden, o_groups * o_lora_rank], cut: 1, heads: o_groups}
