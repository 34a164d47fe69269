extends: gemma4_text
config: text_config
prefix: model.language_model.
base: model.
stacks:
  vision:
    at: model
    stage: first
    blocks: {vision_tower: {is: whole}, embed_vision: {is: whole}}
  vision_layer:
    at: model.vision_tower.encoder.layers.{layer}
    config: vision_config
    count: num_hidden_layers
    stage: first
    sizes: {hidden: hidden_size, ffn: intermediate_size, qk_norm: true, qkv_bias: false}
    blocks:
      input_layernorm: {is: attention_norm}
      self_attn:
        is: attention
        names: {q_proj: q_proj.linear, k_proj: k_proj.linear, v_proj: v_proj.linear, o_proj: o_proj.linear}
      post_attention_layernorm: {is: norm}
      pre_feedforward_layernorm: {is: mlp_norm}
      mlp: {is: gated_mlp, names: {gate_proj: gate_proj.linear, up_proj: up_proj.linear, down_proj: down_proj.linear}}
      post_feedforward_layernorm: {is: norm}
      clipping: {is: whole, at: "", when: use_clipped_linears}
  audio:
    at: model
    stage: first
    when: top.audio_config
    blocks: {audio_tower: {is: whole}, embed_audio: {is: whole}}
