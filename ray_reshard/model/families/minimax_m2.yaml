extends: mixtral
sizes: {full_qk_norm: true, scoring: "'sigmoid'", correction: true}
stacks:
  layer:
    blocks:
      router: {at: block_sparse_moe, names: {weight: gate.weight}}
serving:
  scoring_func: {value: scoring}
  use_routing_bias: {value: true}
  rotary_dim:
    value: [int(head * rope_parameters.partial_rotary_factor), int(head * partial_rotary_factor), head]
