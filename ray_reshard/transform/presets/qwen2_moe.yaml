extends: llama
sizes:
  experts: [num_experts, num_local_experts, n_routed_experts]
  expert_ffn: moe_intermediate_size
  shared_ffn: shared_expert_intermediate_size
layer:
  mlp.gate.weight: {shape: [experts, hidden]}
  mlp.experts.{n}.gate_proj.weight: {shape: [expert_ffn, hidden], cut: 0}
  mlp.experts.{n}.up_proj.weight: {shape: [expert_ffn, hidden], cut: 0}
  mlp.experts.{n}.down_proj.weight: {shape: [hidden, expert_ffn], cut: 1}
  mlp.shared_expert.gate_proj.weight: {shape: [shared_ffn, hidden], cut: 0}
  mlp.shared_expert.up_proj.weight: {shape: [shared_ffn, hidden], cut: 0}
  mlp.shared_expert.down_proj.weight: {shape: [hidden, shared_ffn], cut: 1}
  mlp.shared_expert_gate.weight: {shape: [1, hidden]}
packed:
  - {op: unstack, from: "*.experts.gate_up_proj*", to: "*.experts.{n}.packed.weight*"}
  - {op: unstack, from: "*.experts.down_proj*", to: "*.experts.{n}.down_proj.weight*"}
  - {op: split, from: "*.packed.weight", to: ["*.gate_proj.weight", "*.up_proj.weight"], sections: [1, 1]}
