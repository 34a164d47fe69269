sizes:
  experts: [num_experts, num_local_experts, n_routed_experts]
  expert_ffn: moe_intermediate_size
  shared_ffn: shared_expert_intermediate_size
  scoring: "'softmax'"
  sparse: layer not in mlp_only_layers and (layer + 1) % decoder_sparse_step == 0
stacks:
  layer:
    either: [sparse]
    blocks:
      mlp: {is: gated_mlp, when: not sparse}
      router: {is: router, at: mlp.gate, when: sparse}
      experts: {is: experts, at: mlp.experts, when: sparse}
      shared: {is: shared_expert, at: mlp.shared_expert, when: sparse and shared_ffn}
      shared_gate: {is: shared_expert_gate, at: mlp.shared_expert_gate, when: sparse and shared_ffn}
# For a type that the table lacks. It has the ops of all others.
packed:
  - {op: unstack, from: "*.experts.gate_up_proj*", to: "*.experts.{n}.packed.weight*"}
  - {op: unstack, from: "*.experts.down_proj*", to: "*.experts.{n}.down_proj.weight*"}
  - {op: split, from: "*.packed.weight", to: ["*.gate_proj.weight", "*.up_proj.weight"], sections: [1, 1]}
