extends: granitemoe
sizes:
  linear: "layer_types[layer] in ['linear_attention', 'mamba']"
  shared_ffn: shared_intermediate_size
  mamba_heads: mamba_n_heads
  mamba_head: mamba_expand * hidden // mamba_heads
  mamba_groups: mamba_n_groups
  mamba_state: mamba_d_state
  mamba_kernel: mamba_d_conv
  mamba_bias: mamba_proj_bias
stacks:
  layer:
    either: [linear]
    blocks:
      self_attn: {when: not linear}
      mamba: {is: mamba2, when: linear}
      shared_mlp: {is: shared_expert, names: {down_proj: output_linear}}
branches: {gate_up_proj: null, input_linear: [gate_proj, up_proj]}
stored_fused: [input_linear]
norms: [{gamma: "*layernorm.weight"}, {gamma: "*model.norm.weight"}]
