# All experts in one tensor, each with its gate rows and then its up rows.
extends: experts
tensors:
  "{n}.gate_proj.weight": null
  "{n}.up_proj.weight": null
  "{n}.down_proj.weight": null
  gate_up_proj:
    shape: [experts, 2 * expert_ffn, hidden]
    stacked: true
    cut: 1
    sections: [{size: expert_ffn}, {size: expert_ffn}]
  down_proj: {shape: [experts, hidden, expert_ffn], stacked: true, cut: 2}
plain:
  - {op: transpose, match: "*_proj", when: transposed}
  - {op: unstack, from: gate_up_proj*, to: "{n}.packed.weight*"}
  - {op: unstack, from: down_proj*, to: "{n}.down_proj.weight*"}
  - {op: split, from: "{n}.packed.weight", to: ["{n}.gate_proj.weight", "{n}.up_proj.weight"], sections: [1, 1]}
