sizes: {expert_ffn: ffn, expert_inputs: hidden, expert_gate: true}
tensors:
  "{n}.gate_proj.weight": {shape: [expert_ffn, expert_inputs], cut: 0, when: expert_gate}
  "{n}.up_proj.weight": {shape: [expert_ffn, expert_inputs], cut: 0}
  "{n}.down_proj.weight": {shape: [expert_inputs, expert_ffn], cut: 1}
