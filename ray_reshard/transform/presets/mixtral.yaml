extends: llama
sizes:
  experts: [num_local_experts, num_experts]
layer:
  mlp.gate_proj.weight: null
  mlp.up_proj.weight: null
  mlp.down_proj.weight: null
  block_sparse_moe.gate.weight: {shape: [experts, hidden]}
  block_sparse_moe.experts.{n}.w1.weight: {shape: [ffn, hidden], cut: 0}
  block_sparse_moe.experts.{n}.w3.weight: {shape: [ffn, hidden], cut: 0}
  block_sparse_moe.experts.{n}.w2.weight: {shape: [hidden, ffn], cut: 1}
branches:
  w13: [w1, w3]
packed:
  - {op: rename, from: "*.mlp.*", to: "*.block_sparse_moe.*"}
  - {op: unstack, from: "*.experts.gate_up_proj*", to: "*.experts.{n}.packed.weight*"}
  - {op: unstack, from: "*.experts.down_proj*", to: "*.experts.{n}.w2.weight*"}
  - {op: split, from: "*.packed.weight", to: ["*.w1.weight", "*.w3.weight"], sections: [1, 1]}
