extends: llama
sizes:
  experts: num_local_experts
  scoring: "'softmax'"
  top_first: true
  router_bias: true
  sinks: true
  # Its loaders know MXFP4 only in the form that it was published in: the experts alone, in blocks.
  mxfp4_blocks: true
  # Its experts tell peft that they are stored inputs by outputs.
  declares_transposed: true
stacks:
  layer:
    blocks:
      mlp: null
      router: {is: router, at: mlp.router}
      experts: {is: interleaved_experts, at: mlp.experts, sizes: {transposed: true}}
