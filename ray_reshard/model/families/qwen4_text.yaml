extends: qwen3_5_text
stacks:
  layer:
    blocks:
      input_layernorm: null
      post_attention_layernorm: null
      attn_hyper_connection: {is: gated_residual}
      mlp_hyper_connection: {is: gated_residual}
      indexer: {is: block_indexer, at: self_attn.indexer, when: not linear}
      ple: {is: whole, when: layer + 1 in ple_layer_ids}
  last:
    blocks:
      norm: null
      mixer: {is: gated_residual, at: "{prefix}hyper_connection_mixer", sizes: {injects: false}}
  mtp:
    blocks: {input: {is: whole}}
serving:
  output_gate_type: {value: hidden_act}
