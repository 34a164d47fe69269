extends: mixtral
sizes: {full_qk_norm: true, scoring: "'sigmoid'", correction: true}
stacks:
  layer:
    blocks:
      router: {at: block_sparse_moe, names: {weight: gate.weight}}
