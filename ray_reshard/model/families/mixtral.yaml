extends: llama
defaults: {attention_bias: false}
sizes:
  experts: [num_local_experts, num_experts]
  scoring: "'softmax'"
  top_first: true
stacks:
  layer:
    blocks:
      mlp: null
      router: {is: router, at: block_sparse_moe.gate}
      experts: {is: experts, at: block_sparse_moe.experts, names: {gate_proj: w1, up_proj: w3, down_proj: w2}}
branches:
  w13: [w1, w3]
