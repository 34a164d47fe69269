extends: granite
sizes: {experts: num_local_experts, scoring: "'softmax'", top_first: true}
stacks:
  layer:
    blocks:
      mlp: null
      router: {is: router, at: block_sparse_moe.router.layer, when: experts}
      experts:
        is: stacked_experts
        at: block_sparse_moe
        names: {gate_up_proj: input_linear.weight, down_proj: output_linear.weight}
        when: experts
