# Every layer is a norm and one mixer.
extends: llama
prefix: [backbone., model.]
sizes:
  layers: [len(layers_block_type), len(hybrid_override_pattern), num_hidden_layers]
  kind: ["layers_block_type[layer]", "hybrid_override_pattern[layer]"]
  linear: "kind in ['linear_attention', 'mamba', 'M']"
  attends: "kind in ['full_attention', 'attention', '*']"
  sparse: "kind in ['moe', 'E']"
  dense: not (linear or attends or sparse)
  head: [head_dim, attention_head_dim, hidden // heads]
  mamba_heads: mamba_num_heads
  mamba_head: mamba_head_dim
  mamba_groups: [mamba_n_groups, n_groups]
  mamba_state: ssm_state_size
  mamba_kernel: [mamba_d_conv, conv_kernel]
  mamba_bias: use_bias
  mamba_conv_bias: [mamba_conv_bias, use_conv_bias]
  experts: n_routed_experts
  expert_ffn: moe_intermediate_size
  expert_inputs: [moe_latent_size, hidden]
  expert_gate: false
  shared_ffn: moe_shared_expert_intermediate_size
  scoring: "'sigmoid'"
  correction: true
stacks:
  first: {blocks: {embedding: {at: "{prefix}embeddings"}}}
  layer:
    either: [linear, attends, sparse]
    blocks:
      input_layernorm: {at: norm, when: attends}
      post_attention_layernorm: {at: norm, when: sparse or dense}
      mamba_norm: {is: norm, at: norm, when: linear}
      mamba: {is: mamba2, at: mixer, when: linear}
      self_attn: {at: mixer, when: attends}
      mlp: {is: mlp, at: mixer, when: dense}
      router: {is: router, at: mixer.gate, when: sparse}
      experts: {is: experts, at: mixer.experts, when: sparse}
      shared: {is: shared_expert, at: mixer.shared_experts, when: sparse}
      latent: {is: expert_latent, at: mixer, when: sparse and moe_latent_size}
  last: {blocks: {norm: {at: "{prefix}norm_f"}}}
  mtp_layer:
    at: mtp.layers.{layer}
    like: layer
    count: [len(mtp_layers_block_type), len(mtp_hybrid_override_pattern)]
    stage: last
    optional: true
    sizes: {kind: ["mtp_layers_block_type[layer]", "mtp_hybrid_override_pattern[layer]"]}
    blocks:
      input: {is: prediction_input, at: ""}
norms: [{gamma: "*.{n}.norm.weight"}, {gamma: "*.norm_f.weight"}]
