extends: llama
sizes:
  experts: num_local_experts
  ffn: intermediate_size_mlp
  expert_ffn: intermediate_size
  shared_ffn: intermediate_size
  scoring: "'input_sigmoid'"
  rotary_pairs: true
  compressed_experts_apart: true
  sparse: [layer in moe_layers, (layer + 1) % interleave_moe_layer_step == 0]
stacks:
  layer:
    either: [sparse]
    blocks:
      mlp: {at: feed_forward, when: not sparse}
      router: {is: router, at: feed_forward.router, when: sparse}
      experts: {is: stacked_experts, at: feed_forward.experts, when: sparse, sizes: {transposed: true}}
      shared: {is: shared_expert, at: feed_forward.shared_expert, when: sparse}
schemes:
  fp8:
    when: 128 % head
    refused: vLLM reorders the rows of each head, and not the scales of their blocks
