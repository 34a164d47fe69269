# All experts in one tensor, whose gate and up rows alternate, and with biases.
extends: experts
tensors:
  "{n}.gate_proj.weight": null
  "{n}.up_proj.weight": null
  "{n}.down_proj.weight": null
  gate_up_proj: {shape: [experts, 2 * expert_ffn, hidden], stacked: true, cut: 1, heads: expert_ffn, bias: true}
  down_proj: {shape: [experts, hidden, expert_ffn], stacked: true, cut: 2, bias: true}
plain:
  - {op: transpose, match: "*_proj", when: transposed}
  - {op: unstack, from: gate_up_proj, to: "{n}.packed.weight"}
  - {op: unstack, from: gate_up_proj_bias, to: "{n}.packed.bias"}
  - {op: unstack, from: down_proj, to: "{n}.down_proj.weight"}
  - {op: unstack, from: down_proj_bias, to: "{n}.down_proj.bias"}
  - op: deinterleave
    from: "{n}.packed.weight"
    to: ["{n}.gate_proj.weight", "{n}.up_proj.weight"]
    sections: [1, 1]
    groups: expert_ffn
