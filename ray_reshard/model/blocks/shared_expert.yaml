sizes: {expert_gate: true}
tensors:
  gate_proj.weight: {shape: [shared_ffn, hidden], cut: 0, when: expert_gate}
  up_proj.weight: {shape: [shared_ffn, hidden], cut: 0}
  down_proj.weight: {shape: [hidden, shared_ffn], cut: 1}
