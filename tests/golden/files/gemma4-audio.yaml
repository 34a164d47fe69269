# Made by `make golden` with the real frameworks. See ../notation.py.
config: {architectures: [Gemma4ForConditionalGeneration], audio_config: {attention_chunk_size: 12, attention_context_left: 13,
    attention_context_right: 0, attention_invalid_logits_value: -1000000000.0, attention_logit_cap: 50.0,
    conv_kernel_size: 5, gradient_clipping: 10000000000.0, hidden_act: silu, hidden_size: 8, initializer_range: 0.02,
    model_type: gemma4_audio, num_attention_heads: 2, num_hidden_layers: 1, output_proj_dims: 6, residual_weight: 0.5,
    rms_norm_eps: 1.0e-06, subsampling_conv_channels: [8, 4], use_clipped_linears: true}, audio_token_id: 201,
  boa_token_id: 120, boi_token_id: 319, dtype: float32, eoa_token_index: 203, eoi_token_id: 202, image_token_id: 200,
  initializer_range: 0.02, model_type: gemma4, text_config: {attention_bias: false, attention_dropout: 0.0,
    attention_k_eq_v: false, bos_token_id: 1, enable_moe_block: false, eos_token_id: 2, final_logit_softcapping: null,
    head_dim: 4, hidden_activation: gelu_pytorch_tanh, hidden_size: 16, hidden_size_per_layer_input: 6,
    initializer_range: 0.02, intermediate_size: 48, layer_types: [sliding_attention, full_attention,
      sliding_attention, full_attention], max_position_embeddings: 64, model_type: gemma4_text, moe_intermediate_size: 32,
    num_attention_heads: 4, num_experts: null, num_hidden_layers: 4, num_key_value_heads: 2, num_kv_shared_layers: 2,
    pad_token_id: 0, per_layer_config: {'1': {head_dim: 8}, '3': {head_dim: 8}}, rms_norm_eps: 1.0e-06,
    rope_parameters: {full_attention: {partial_rotary_factor: 0.25, rope_theta: 1000000.0, rope_type: proportional},
      sliding_attention: {rope_theta: 10000.0, rope_type: default}}, sliding_window: 512, tie_word_embeddings: true,
    top_k_experts: 2, use_bidirectional_attention: null, use_cache: true, use_double_wide_mlp: true,
    vocab_size: 100, vocab_size_per_layer_input: 70}, tie_word_embeddings: true, video_token_id: 204,
  vision_config: {attention_bias: false, attention_dropout: 0.0, head_dim: 12, hidden_activation: gelu_pytorch_tanh,
    hidden_size: 48, initializer_range: 0.02, intermediate_size: 80, max_position_embeddings: 128,
    model_type: gemma4_vision, num_attention_heads: 4, num_hidden_layers: 1, num_key_value_heads: 4,
    patch_size: 2, pooling_kernel_size: 3, position_embedding_size: 4, rms_norm_eps: 1.0e-06, rope_parameters: {
      rope_theta: 100.0, rope_type: axial}, standardize: false, use_clipped_linears: true}}

transformers:
  model.audio_tower.layers.0.feed_forward1.ffw_layer_1.input_max: scalar
  model.audio_tower.layers.0.feed_forward1.ffw_layer_1.input_min: scalar
  model.audio_tower.layers.0.feed_forward1.ffw_layer_1.linear.weight: 32x8
  model.audio_tower.layers.0.feed_forward1.ffw_layer_1.output_max: scalar
  model.audio_tower.layers.0.feed_forward1.ffw_layer_1.output_min: scalar
  model.audio_tower.layers.0.feed_forward1.ffw_layer_2.input_max: scalar
  model.audio_tower.layers.0.feed_forward1.ffw_layer_2.input_min: scalar
  model.audio_tower.layers.0.feed_forward1.ffw_layer_2.linear.weight: 8x32
  model.audio_tower.layers.0.feed_forward1.ffw_layer_2.output_max: scalar
  model.audio_tower.layers.0.feed_forward1.ffw_layer_2.output_min: scalar
  model.audio_tower.layers.0.feed_forward1.post_layer_norm.weight: 8
  model.audio_tower.layers.0.feed_forward1.pre_layer_norm.weight: 8
  model.audio_tower.layers.0.feed_forward2.ffw_layer_1.input_max: scalar
  model.audio_tower.layers.0.feed_forward2.ffw_layer_1.input_min: scalar
  model.audio_tower.layers.0.feed_forward2.ffw_layer_1.linear.weight: 32x8
  model.audio_tower.layers.0.feed_forward2.ffw_layer_1.output_max: scalar
  model.audio_tower.layers.0.feed_forward2.ffw_layer_1.output_min: scalar
  model.audio_tower.layers.0.feed_forward2.ffw_layer_2.input_max: scalar
  model.audio_tower.layers.0.feed_forward2.ffw_layer_2.input_min: scalar
  model.audio_tower.layers.0.feed_forward2.ffw_layer_2.linear.weight: 8x32
  model.audio_tower.layers.0.feed_forward2.ffw_layer_2.output_max: scalar
  model.audio_tower.layers.0.feed_forward2.ffw_layer_2.output_min: scalar
  model.audio_tower.layers.0.feed_forward2.post_layer_norm.weight: 8
  model.audio_tower.layers.0.feed_forward2.pre_layer_norm.weight: 8
  model.audio_tower.layers.0.lconv1d.conv_norm.weight: 8
  model.audio_tower.layers.0.lconv1d.depthwise_conv1d.weight: 8x1x5
  model.audio_tower.layers.0.lconv1d.linear_end.input_max: scalar
  model.audio_tower.layers.0.lconv1d.linear_end.input_min: scalar
  model.audio_tower.layers.0.lconv1d.linear_end.linear.weight: 8x8
  model.audio_tower.layers.0.lconv1d.linear_end.output_max: scalar
  model.audio_tower.layers.0.lconv1d.linear_end.output_min: scalar
  model.audio_tower.layers.0.lconv1d.linear_start.input_max: scalar
  model.audio_tower.layers.0.lconv1d.linear_start.input_min: scalar
  model.audio_tower.layers.0.lconv1d.linear_start.linear.weight: 16x8
  model.audio_tower.layers.0.lconv1d.linear_start.output_max: scalar
  model.audio_tower.layers.0.lconv1d.linear_start.output_min: scalar
  model.audio_tower.layers.0.lconv1d.pre_layer_norm.weight: 8
  model.audio_tower.layers.0.norm_out.weight: 8
  model.audio_tower.layers.0.norm_post_attn.weight: 8
  model.audio_tower.layers.0.norm_pre_attn.weight: 8
  model.audio_tower.layers.0.self_attn.k_proj.input_max: scalar
  model.audio_tower.layers.0.self_attn.k_proj.input_min: scalar
  model.audio_tower.layers.0.self_attn.k_proj.linear.weight: 8x8
  model.audio_tower.layers.0.self_attn.k_proj.output_max: scalar
  model.audio_tower.layers.0.self_attn.k_proj.output_min: scalar
  model.audio_tower.layers.0.self_attn.per_dim_scale: 4
  model.audio_tower.layers.0.self_attn.post.input_max: scalar
  model.audio_tower.layers.0.self_attn.post.input_min: scalar
  model.audio_tower.layers.0.self_attn.post.linear.weight: 8x8
  model.audio_tower.layers.0.self_attn.post.output_max: scalar
  model.audio_tower.layers.0.self_attn.post.output_min: scalar
  model.audio_tower.layers.0.self_attn.q_proj.input_max: scalar
  model.audio_tower.layers.0.self_attn.q_proj.input_min: scalar
  model.audio_tower.layers.0.self_attn.q_proj.linear.weight: 8x8
  model.audio_tower.layers.0.self_attn.q_proj.output_max: scalar
  model.audio_tower.layers.0.self_attn.q_proj.output_min: scalar
  model.audio_tower.layers.0.self_attn.relative_k_proj.weight: 8x8
  model.audio_tower.layers.0.self_attn.v_proj.input_max: scalar
  model.audio_tower.layers.0.self_attn.v_proj.input_min: scalar
  model.audio_tower.layers.0.self_attn.v_proj.linear.weight: 8x8
  model.audio_tower.layers.0.self_attn.v_proj.output_max: scalar
  model.audio_tower.layers.0.self_attn.v_proj.output_min: scalar
  model.audio_tower.output_proj.bias: 6
  model.audio_tower.output_proj.weight: 6x8
  model.audio_tower.subsample_conv_projection.input_proj_linear.weight: 8x8
  model.audio_tower.subsample_conv_projection.layer0.conv.weight: 8x1x3x3
  model.audio_tower.subsample_conv_projection.layer0.norm.weight: 8
  model.audio_tower.subsample_conv_projection.layer1.conv.weight: 4x8x3x3
  model.audio_tower.subsample_conv_projection.layer1.norm.weight: 4
  model.embed_audio.embedding_projection.weight: 16x6
  model.embed_vision.embedding_projection.weight: 16x48
  model.language_model.embed_tokens.weight: 100x16
  model.language_model.embed_tokens_per_layer.weight: 70x24
  model.language_model.layers.{0,1,2,3}.input_layernorm.weight: 16
  model.language_model.layers.{0,1,2,3}.layer_scalar: 1
  model.language_model.layers.{0,1}.mlp.down_proj.weight: 16x48
  model.language_model.layers.{0,1}.mlp.gate_proj.weight: 48x16
  model.language_model.layers.{0,1}.mlp.up_proj.weight: 48x16
  model.language_model.layers.{0,1,2,3}.per_layer_input_gate.weight: 6x16
  model.language_model.layers.{0,1,2,3}.per_layer_projection.weight: 16x6
  model.language_model.layers.{0,1,2,3}.post_attention_layernorm.weight: 16
  model.language_model.layers.{0,1,2,3}.post_feedforward_layernorm.weight: 16
  model.language_model.layers.{0,1,2,3}.post_per_layer_input_norm.weight: 16
  model.language_model.layers.{0,1,2,3}.pre_feedforward_layernorm.weight: 16
  model.language_model.layers.0.self_attn.k_norm.weight: 4
  model.language_model.layers.0.self_attn.k_proj.weight: 8x16
  model.language_model.layers.{0,2}.self_attn.o_proj.weight: 16x16
  model.language_model.layers.{0,2}.self_attn.q_norm.weight: 4
  model.language_model.layers.{0,2}.self_attn.q_proj.weight: 16x16
  model.language_model.layers.0.self_attn.v_proj.weight: 8x16
  model.language_model.layers.1.self_attn.k_norm.weight: 8
  model.language_model.layers.1.self_attn.k_proj.weight: 16x16
  model.language_model.layers.{1,3}.self_attn.o_proj.weight: 16x32
  model.language_model.layers.{1,3}.self_attn.q_norm.weight: 8
  model.language_model.layers.{1,3}.self_attn.q_proj.weight: 32x16
  model.language_model.layers.1.self_attn.v_proj.weight: 16x16
  model.language_model.layers.{2,3}.mlp.down_proj.weight: 16x96
  model.language_model.layers.{2,3}.mlp.gate_proj.weight: 96x16
  model.language_model.layers.{2,3}.mlp.up_proj.weight: 96x16
  model.language_model.norm.weight: 16
  model.language_model.per_layer_model_projection.weight: 24x16
  model.language_model.per_layer_projection_norm.weight: 6
  model.vision_tower.encoder.layers.0.input_layernorm.weight: 48
  model.vision_tower.encoder.layers.0.mlp.down_proj.input_max: scalar
  model.vision_tower.encoder.layers.0.mlp.down_proj.input_min: scalar
  model.vision_tower.encoder.layers.0.mlp.down_proj.linear.weight: 48x80
  model.vision_tower.encoder.layers.0.mlp.down_proj.output_max: scalar
  model.vision_tower.encoder.layers.0.mlp.down_proj.output_min: scalar
  model.vision_tower.encoder.layers.0.mlp.gate_proj.input_max: scalar
  model.vision_tower.encoder.layers.0.mlp.gate_proj.input_min: scalar
  model.vision_tower.encoder.layers.0.mlp.gate_proj.linear.weight: 80x48
  model.vision_tower.encoder.layers.0.mlp.gate_proj.output_max: scalar
  model.vision_tower.encoder.layers.0.mlp.gate_proj.output_min: scalar
  model.vision_tower.encoder.layers.0.mlp.up_proj.input_max: scalar
  model.vision_tower.encoder.layers.0.mlp.up_proj.input_min: scalar
  model.vision_tower.encoder.layers.0.mlp.up_proj.linear.weight: 80x48
  model.vision_tower.encoder.layers.0.mlp.up_proj.output_max: scalar
  model.vision_tower.encoder.layers.0.mlp.up_proj.output_min: scalar
  model.vision_tower.encoder.layers.0.post_attention_layernorm.weight: 48
  model.vision_tower.encoder.layers.0.post_feedforward_layernorm.weight: 48
  model.vision_tower.encoder.layers.0.pre_feedforward_layernorm.weight: 48
  model.vision_tower.encoder.layers.0.self_attn.k_norm.weight: 12
  model.vision_tower.encoder.layers.0.self_attn.k_proj.input_max: scalar
  model.vision_tower.encoder.layers.0.self_attn.k_proj.input_min: scalar
  model.vision_tower.encoder.layers.0.self_attn.k_proj.linear.weight: 48x48
  model.vision_tower.encoder.layers.0.self_attn.k_proj.output_max: scalar
  model.vision_tower.encoder.layers.0.self_attn.k_proj.output_min: scalar
  model.vision_tower.encoder.layers.0.self_attn.o_proj.input_max: scalar
  model.vision_tower.encoder.layers.0.self_attn.o_proj.input_min: scalar
  model.vision_tower.encoder.layers.0.self_attn.o_proj.linear.weight: 48x48
  model.vision_tower.encoder.layers.0.self_attn.o_proj.output_max: scalar
  model.vision_tower.encoder.layers.0.self_attn.o_proj.output_min: scalar
  model.vision_tower.encoder.layers.0.self_attn.q_norm.weight: 12
  model.vision_tower.encoder.layers.0.self_attn.q_proj.input_max: scalar
  model.vision_tower.encoder.layers.0.self_attn.q_proj.input_min: scalar
  model.vision_tower.encoder.layers.0.self_attn.q_proj.linear.weight: 48x48
  model.vision_tower.encoder.layers.0.self_attn.q_proj.output_max: scalar
  model.vision_tower.encoder.layers.0.self_attn.q_proj.output_min: scalar
  model.vision_tower.encoder.layers.0.self_attn.v_proj.input_max: scalar
  model.vision_tower.encoder.layers.0.self_attn.v_proj.input_min: scalar
  model.vision_tower.encoder.layers.0.self_attn.v_proj.linear.weight: 48x48
  model.vision_tower.encoder.layers.0.self_attn.v_proj.output_max: scalar
  model.vision_tower.encoder.layers.0.self_attn.v_proj.output_min: scalar
  model.vision_tower.patch_embedder.input_proj.weight: 48x12
  model.vision_tower.patch_embedder.position_embedding_table: 2x4x48

state_dict:
  tensors:
    lm_head.weight: 100x16 = embed_tokens.weight
    model.audio_tower.layers.0.feed_forward1.ffw_layer_1.input_max: scalar = feed_forward1.ffw_layer_1.input_max
    model.audio_tower.layers.0.feed_forward1.ffw_layer_1.input_min: scalar = feed_forward1.ffw_layer_1.input_min
    model.audio_tower.layers.0.feed_forward1.ffw_layer_1.linear.weight: 32x8 = feed_forward1.ffw_layer_1.linear.weight
    model.audio_tower.layers.0.feed_forward1.ffw_layer_1.output_max: scalar = feed_forward1.ffw_layer_1.output_max
    model.audio_tower.layers.0.feed_forward1.ffw_layer_1.output_min: scalar = feed_forward1.ffw_layer_1.output_min
    model.audio_tower.layers.0.feed_forward1.ffw_layer_2.input_max: scalar = feed_forward1.ffw_layer_2.input_max
    model.audio_tower.layers.0.feed_forward1.ffw_layer_2.input_min: scalar = feed_forward1.ffw_layer_2.input_min
    model.audio_tower.layers.0.feed_forward1.ffw_layer_2.linear.weight: 8x32 = feed_forward1.ffw_layer_2.linear.weight
    model.audio_tower.layers.0.feed_forward1.ffw_layer_2.output_max: scalar = feed_forward1.ffw_layer_2.output_max
    model.audio_tower.layers.0.feed_forward1.ffw_layer_2.output_min: scalar = feed_forward1.ffw_layer_2.output_min
    model.audio_tower.layers.0.feed_forward1.post_layer_norm.weight: 8 = feed_forward1.post_layer_norm.weight
    model.audio_tower.layers.0.feed_forward1.pre_layer_norm.weight: 8 = feed_forward1.pre_layer_norm.weight
    model.audio_tower.layers.0.feed_forward2.ffw_layer_1.input_max: scalar = feed_forward2.ffw_layer_1.input_max
    model.audio_tower.layers.0.feed_forward2.ffw_layer_1.input_min: scalar = feed_forward2.ffw_layer_1.input_min
    model.audio_tower.layers.0.feed_forward2.ffw_layer_1.linear.weight: 32x8 = feed_forward2.ffw_layer_1.linear.weight
    model.audio_tower.layers.0.feed_forward2.ffw_layer_1.output_max: scalar = feed_forward2.ffw_layer_1.output_max
    model.audio_tower.layers.0.feed_forward2.ffw_layer_1.output_min: scalar = feed_forward2.ffw_layer_1.output_min
    model.audio_tower.layers.0.feed_forward2.ffw_layer_2.input_max: scalar = feed_forward2.ffw_layer_2.input_max
    model.audio_tower.layers.0.feed_forward2.ffw_layer_2.input_min: scalar = feed_forward2.ffw_layer_2.input_min
    model.audio_tower.layers.0.feed_forward2.ffw_layer_2.linear.weight: 8x32 = feed_forward2.ffw_layer_2.linear.weight
    model.audio_tower.layers.0.feed_forward2.ffw_layer_2.output_max: scalar = feed_forward2.ffw_layer_2.output_max
    model.audio_tower.layers.0.feed_forward2.ffw_layer_2.output_min: scalar = feed_forward2.ffw_layer_2.output_min
    model.audio_tower.layers.0.feed_forward2.post_layer_norm.weight: 8 = feed_forward2.post_layer_norm.weight
    model.audio_tower.layers.0.feed_forward2.pre_layer_norm.weight: 8 = feed_forward2.pre_layer_norm.weight
    model.audio_tower.layers.0.lconv1d.conv_norm.weight: 8 = conv_norm.weight
    model.audio_tower.layers.0.lconv1d.depthwise_conv1d.weight: 8x1x5 = depthwise_conv1d.weight
    model.audio_tower.layers.0.lconv1d.linear_end.input_max: scalar = linear_end.input_max
    model.audio_tower.layers.0.lconv1d.linear_end.input_min: scalar = linear_end.input_min
    model.audio_tower.layers.0.lconv1d.linear_end.linear.weight: 8x8 = linear_end.linear.weight
    model.audio_tower.layers.0.lconv1d.linear_end.output_max: scalar = linear_end.output_max
    model.audio_tower.layers.0.lconv1d.linear_end.output_min: scalar = linear_end.output_min
    model.audio_tower.layers.0.lconv1d.linear_start.input_max: scalar = linear_start.input_max
    model.audio_tower.layers.0.lconv1d.linear_start.input_min: scalar = linear_start.input_min
    model.audio_tower.layers.0.lconv1d.linear_start.linear.weight: 16x8 = linear_start.linear.weight
    model.audio_tower.layers.0.lconv1d.linear_start.output_max: scalar = linear_start.output_max
    model.audio_tower.layers.0.lconv1d.linear_start.output_min: scalar = linear_start.output_min
    model.audio_tower.layers.0.lconv1d.pre_layer_norm.weight: 8 = lconv1d.pre_layer_norm.weight
    model.audio_tower.layers.0.norm_out.weight: 8 = norm_out.weight
    model.audio_tower.layers.0.norm_post_attn.weight: 8 = norm_post_attn.weight
    model.audio_tower.layers.0.norm_pre_attn.weight: 8 = norm_pre_attn.weight
    model.audio_tower.layers.0.self_attn.k_proj.input_max: scalar = audio_tower.layers.0.self_attn.k_proj.input_max
    model.audio_tower.layers.0.self_attn.k_proj.input_min: scalar = audio_tower.layers.0.self_attn.k_proj.input_min
    model.audio_tower.layers.0.self_attn.k_proj.linear.weight: 8x8 = audio_tower.layers.0.self_attn.k_proj.linear.weight
    model.audio_tower.layers.0.self_attn.k_proj.output_max: scalar = audio_tower.layers.0.self_attn.k_proj.output_max
    model.audio_tower.layers.0.self_attn.k_proj.output_min: scalar = audio_tower.layers.0.self_attn.k_proj.output_min
    model.audio_tower.layers.0.self_attn.per_dim_scale: 4 = self_attn.per_dim_scale
    model.audio_tower.layers.0.self_attn.post.input_max: scalar = post.input_max
    model.audio_tower.layers.0.self_attn.post.input_min: scalar = post.input_min
    model.audio_tower.layers.0.self_attn.post.linear.weight: 8x8 = post.linear.weight
    model.audio_tower.layers.0.self_attn.post.output_max: scalar = post.output_max
    model.audio_tower.layers.0.self_attn.post.output_min: scalar = post.output_min
    model.audio_tower.layers.0.self_attn.q_proj.input_max: scalar = audio_tower.layers.0.self_attn.q_proj.input_max
    model.audio_tower.layers.0.self_attn.q_proj.input_min: scalar = audio_tower.layers.0.self_attn.q_proj.input_min
    model.audio_tower.layers.0.self_attn.q_proj.linear.weight: 8x8 = audio_tower.layers.0.self_attn.q_proj.linear.weight
    model.audio_tower.layers.0.self_attn.q_proj.output_max: scalar = audio_tower.layers.0.self_attn.q_proj.output_max
    model.audio_tower.layers.0.self_attn.q_proj.output_min: scalar = audio_tower.layers.0.self_attn.q_proj.output_min
    model.audio_tower.layers.0.self_attn.relative_k_proj.weight: 8x8 = relative_k_proj.weight
    model.audio_tower.layers.0.self_attn.v_proj.input_max: scalar = audio_tower.layers.0.self_attn.v_proj.input_max
    model.audio_tower.layers.0.self_attn.v_proj.input_min: scalar = audio_tower.layers.0.self_attn.v_proj.input_min
    model.audio_tower.layers.0.self_attn.v_proj.linear.weight: 8x8 = audio_tower.layers.0.self_attn.v_proj.linear.weight
    model.audio_tower.layers.0.self_attn.v_proj.output_max: scalar = audio_tower.layers.0.self_attn.v_proj.output_max
    model.audio_tower.layers.0.self_attn.v_proj.output_min: scalar = audio_tower.layers.0.self_attn.v_proj.output_min
    model.audio_tower.output_proj.bias: 6 = output_proj.bias
    model.audio_tower.output_proj.weight: 6x8 = output_proj.weight
    model.audio_tower.subsample_conv_projection.input_proj_linear.weight: 8x8 = input_proj_linear.weight
    model.audio_tower.subsample_conv_projection.layer0.conv.weight: 8x1x3x3 = layer0.conv.weight
    model.audio_tower.subsample_conv_projection.layer0.norm.weight: 8 = layer0.norm.weight
    model.audio_tower.subsample_conv_projection.layer1.conv.weight: 4x8x3x3 = layer1.conv.weight
    model.audio_tower.subsample_conv_projection.layer1.norm.weight: 4 = layer1.norm.weight
    model.embed_audio.embedding_projection.weight: 16x6 = embed_audio.embedding_projection.weight
    model.embed_vision.embedding_projection.weight: 16x48 = embed_vision.embedding_projection.weight
    model.language_model.embed_tokens.weight: 100x16 = embed_tokens.weight
    model.language_model.embed_tokens_per_layer.weight: 70x24 = embed_tokens_per_layer.weight
    model.language_model.layers.0.input_layernorm.weight: 16 = language_model.layers.0.input_layernorm.weight
    model.language_model.layers.0.layer_scalar: 1 = 0.layer_scalar
    model.language_model.layers.{0,1}.mlp.down_proj.weight: 16x48 = down_proj.weight
    model.language_model.layers.{0,1}.mlp.gate_proj.weight: 48x16 = gate_proj.weight
    model.language_model.layers.{0,1}.mlp.up_proj.weight: 48x16 = up_proj.weight
    model.language_model.layers.{0,1,2,3}.per_layer_input_gate.weight: 6x16 = per_layer_input_gate.weight
    model.language_model.layers.{0,1,2,3}.per_layer_projection.weight: 16x6 = per_layer_projection.weight
    model.language_model.layers.0.post_attention_layernorm.weight: 16 = language_model.layers.0.post_attention_layernorm.weight
    model.language_model.layers.0.post_feedforward_layernorm.weight: 16 = language_model.layers.0.post_feedforward_layernorm.weight
    model.language_model.layers.{0,1,2,3}.post_per_layer_input_norm.weight: 16 = post_per_layer_input_norm.weight
    model.language_model.layers.0.pre_feedforward_layernorm.weight: 16 = language_model.layers.0.pre_feedforward_layernorm.weight
    model.language_model.layers.0.self_attn.k_norm.weight: 4 = language_model.layers.0.self_attn.k_norm.weight
    model.language_model.layers.0.self_attn.k_proj.weight: 8x16 = k_proj.weight
    model.language_model.layers.{0,2}.self_attn.o_proj.weight: 16x16 = o_proj.weight
    model.language_model.layers.0.self_attn.q_norm.weight: 4 = language_model.layers.0.self_attn.q_norm.weight
    model.language_model.layers.{0,2}.self_attn.q_proj.weight: 16x16 = q_proj.weight
    model.language_model.layers.0.self_attn.v_proj.weight: 8x16 = v_proj.weight
    model.language_model.layers.{1,2,3}.input_layernorm.weight: 16 = input_layernorm.weight
    model.language_model.layers.1.layer_scalar: 1 = 1.layer_scalar
    model.language_model.layers.{1,2,3}.post_attention_layernorm.weight: 16 = post_attention_layernorm.weight
    model.language_model.layers.{1,2,3}.post_feedforward_layernorm.weight: 16 = post_feedforward_layernorm.weight
    model.language_model.layers.{1,2,3}.pre_feedforward_layernorm.weight: 16 = pre_feedforward_layernorm.weight
    model.language_model.layers.1.self_attn.k_norm.weight: 8 = k_norm.weight
    model.language_model.layers.1.self_attn.k_proj.weight: 16x16 = k_proj.weight
    model.language_model.layers.{1,3}.self_attn.o_proj.weight: 16x32 = o_proj.weight
    model.language_model.layers.{1,3}.self_attn.q_norm.weight: 8 = q_norm.weight
    model.language_model.layers.{1,3}.self_attn.q_proj.weight: 32x16 = q_proj.weight
    model.language_model.layers.1.self_attn.v_proj.weight: 16x16 = v_proj.weight
    model.language_model.layers.2.layer_scalar: 1 = 2.layer_scalar
    model.language_model.layers.{2,3}.mlp.down_proj.weight: 16x96 = down_proj.weight
    model.language_model.layers.{2,3}.mlp.gate_proj.weight: 96x16 = gate_proj.weight
    model.language_model.layers.{2,3}.mlp.up_proj.weight: 96x16 = up_proj.weight
    model.language_model.layers.2.self_attn.q_norm.weight: 4 = q_norm.weight
    model.language_model.layers.3.layer_scalar: 1 = 3.layer_scalar
    model.language_model.norm.weight: 16 = language_model.norm.weight
    model.language_model.per_layer_model_projection.weight: 24x16 = per_layer_model_projection.weight
    model.language_model.per_layer_projection_norm.weight: 6 = per_layer_projection_norm.weight
    model.vision_tower.encoder.layers.0.input_layernorm.weight: 48 = encoder.layers.0.input_layernorm.weight
    model.vision_tower.encoder.layers.0.mlp.down_proj.input_max: scalar = down_proj.input_max
    model.vision_tower.encoder.layers.0.mlp.down_proj.input_min: scalar = down_proj.input_min
    model.vision_tower.encoder.layers.0.mlp.down_proj.linear.weight: 48x80 = down_proj.linear.weight
    model.vision_tower.encoder.layers.0.mlp.down_proj.output_max: scalar = down_proj.output_max
    model.vision_tower.encoder.layers.0.mlp.down_proj.output_min: scalar = down_proj.output_min
    model.vision_tower.encoder.layers.0.mlp.gate_proj.input_max: scalar = gate_proj.input_max
    model.vision_tower.encoder.layers.0.mlp.gate_proj.input_min: scalar = gate_proj.input_min
    model.vision_tower.encoder.layers.0.mlp.gate_proj.linear.weight: 80x48 = gate_proj.linear.weight
    model.vision_tower.encoder.layers.0.mlp.gate_proj.output_max: scalar = gate_proj.output_max
    model.vision_tower.encoder.layers.0.mlp.gate_proj.output_min: scalar = gate_proj.output_min
    model.vision_tower.encoder.layers.0.mlp.up_proj.input_max: scalar = up_proj.input_max
    model.vision_tower.encoder.layers.0.mlp.up_proj.input_min: scalar = up_proj.input_min
    model.vision_tower.encoder.layers.0.mlp.up_proj.linear.weight: 80x48 = up_proj.linear.weight
    model.vision_tower.encoder.layers.0.mlp.up_proj.output_max: scalar = up_proj.output_max
    model.vision_tower.encoder.layers.0.mlp.up_proj.output_min: scalar = up_proj.output_min
    model.vision_tower.encoder.layers.0.post_attention_layernorm.weight: 48 = encoder.layers.0.post_attention_layernorm.weight
    model.vision_tower.encoder.layers.0.post_feedforward_layernorm.weight: 48 = encoder.layers.0.post_feedforward_layernorm.weight
    model.vision_tower.encoder.layers.0.pre_feedforward_layernorm.weight: 48 = encoder.layers.0.pre_feedforward_layernorm.weight
    model.vision_tower.encoder.layers.0.self_attn.k_norm.weight: 12 = encoder.layers.0.self_attn.k_norm.weight
    model.vision_tower.encoder.layers.0.self_attn.k_proj.input_max: scalar = encoder.layers.0.self_attn.k_proj.input_max
    model.vision_tower.encoder.layers.0.self_attn.k_proj.input_min: scalar = encoder.layers.0.self_attn.k_proj.input_min
    model.vision_tower.encoder.layers.0.self_attn.k_proj.linear.weight: 48x48 = encoder.layers.0.self_attn.k_proj.linear.weight
    model.vision_tower.encoder.layers.0.self_attn.k_proj.output_max: scalar = encoder.layers.0.self_attn.k_proj.output_max
    model.vision_tower.encoder.layers.0.self_attn.k_proj.output_min: scalar = encoder.layers.0.self_attn.k_proj.output_min
    model.vision_tower.encoder.layers.0.self_attn.o_proj.input_max: scalar = o_proj.input_max
    model.vision_tower.encoder.layers.0.self_attn.o_proj.input_min: scalar = o_proj.input_min
    model.vision_tower.encoder.layers.0.self_attn.o_proj.linear.weight: 48x48 = o_proj.linear.weight
    model.vision_tower.encoder.layers.0.self_attn.o_proj.output_max: scalar = o_proj.output_max
    model.vision_tower.encoder.layers.0.self_attn.o_proj.output_min: scalar = o_proj.output_min
    model.vision_tower.encoder.layers.0.self_attn.q_norm.weight: 12 = encoder.layers.0.self_attn.q_norm.weight
    model.vision_tower.encoder.layers.0.self_attn.q_proj.input_max: scalar = encoder.layers.0.self_attn.q_proj.input_max
    model.vision_tower.encoder.layers.0.self_attn.q_proj.input_min: scalar = encoder.layers.0.self_attn.q_proj.input_min
    model.vision_tower.encoder.layers.0.self_attn.q_proj.linear.weight: 48x48 = encoder.layers.0.self_attn.q_proj.linear.weight
    model.vision_tower.encoder.layers.0.self_attn.q_proj.output_max: scalar = encoder.layers.0.self_attn.q_proj.output_max
    model.vision_tower.encoder.layers.0.self_attn.q_proj.output_min: scalar = encoder.layers.0.self_attn.q_proj.output_min
    model.vision_tower.encoder.layers.0.self_attn.v_proj.input_max: scalar = encoder.layers.0.self_attn.v_proj.input_max
    model.vision_tower.encoder.layers.0.self_attn.v_proj.input_min: scalar = encoder.layers.0.self_attn.v_proj.input_min
    model.vision_tower.encoder.layers.0.self_attn.v_proj.linear.weight: 48x48 = encoder.layers.0.self_attn.v_proj.linear.weight
    model.vision_tower.encoder.layers.0.self_attn.v_proj.output_max: scalar = encoder.layers.0.self_attn.v_proj.output_max
    model.vision_tower.encoder.layers.0.self_attn.v_proj.output_min: scalar = encoder.layers.0.self_attn.v_proj.output_min
    model.vision_tower.patch_embedder.input_proj.weight: 48x12 = input_proj.weight
    model.vision_tower.patch_embedder.position_embedding_table: 2x4x48 = patch_embedder.position_embedding_table

vllm-0.32, vllm-0.35, vllm-0.36 at tp=2:
  tensors:
    audio_tower.layers.0.feed_forward1.ffw_layer_1.input_max: scalar = feed_forward1.ffw_layer_1.input_max
    audio_tower.layers.0.feed_forward1.ffw_layer_1.input_min: scalar = feed_forward1.ffw_layer_1.input_min
    audio_tower.layers.0.feed_forward1.ffw_layer_1.linear.weight: 32x8 = feed_forward1.ffw_layer_1.linear.weight
    audio_tower.layers.0.feed_forward1.ffw_layer_1.output_max: scalar = feed_forward1.ffw_layer_1.output_max
    audio_tower.layers.0.feed_forward1.ffw_layer_1.output_min: scalar = feed_forward1.ffw_layer_1.output_min
    audio_tower.layers.0.feed_forward1.ffw_layer_2.input_max: scalar = feed_forward1.ffw_layer_2.input_max
    audio_tower.layers.0.feed_forward1.ffw_layer_2.input_min: scalar = feed_forward1.ffw_layer_2.input_min
    audio_tower.layers.0.feed_forward1.ffw_layer_2.linear.weight: 8x32 = feed_forward1.ffw_layer_2.linear.weight
    audio_tower.layers.0.feed_forward1.ffw_layer_2.output_max: scalar = feed_forward1.ffw_layer_2.output_max
    audio_tower.layers.0.feed_forward1.ffw_layer_2.output_min: scalar = feed_forward1.ffw_layer_2.output_min
    audio_tower.layers.0.feed_forward1.post_layer_norm.weight: 8 = feed_forward1.post_layer_norm.weight
    audio_tower.layers.0.feed_forward1.pre_layer_norm.weight: 8 = feed_forward1.pre_layer_norm.weight
    audio_tower.layers.0.feed_forward2.ffw_layer_1.input_max: scalar = feed_forward2.ffw_layer_1.input_max
    audio_tower.layers.0.feed_forward2.ffw_layer_1.input_min: scalar = feed_forward2.ffw_layer_1.input_min
    audio_tower.layers.0.feed_forward2.ffw_layer_1.linear.weight: 32x8 = feed_forward2.ffw_layer_1.linear.weight
    audio_tower.layers.0.feed_forward2.ffw_layer_1.output_max: scalar = feed_forward2.ffw_layer_1.output_max
    audio_tower.layers.0.feed_forward2.ffw_layer_1.output_min: scalar = feed_forward2.ffw_layer_1.output_min
    audio_tower.layers.0.feed_forward2.ffw_layer_2.input_max: scalar = feed_forward2.ffw_layer_2.input_max
    audio_tower.layers.0.feed_forward2.ffw_layer_2.input_min: scalar = feed_forward2.ffw_layer_2.input_min
    audio_tower.layers.0.feed_forward2.ffw_layer_2.linear.weight: 8x32 = feed_forward2.ffw_layer_2.linear.weight
    audio_tower.layers.0.feed_forward2.ffw_layer_2.output_max: scalar = feed_forward2.ffw_layer_2.output_max
    audio_tower.layers.0.feed_forward2.ffw_layer_2.output_min: scalar = feed_forward2.ffw_layer_2.output_min
    audio_tower.layers.0.feed_forward2.post_layer_norm.weight: 8 = feed_forward2.post_layer_norm.weight
    audio_tower.layers.0.feed_forward2.pre_layer_norm.weight: 8 = feed_forward2.pre_layer_norm.weight
    audio_tower.layers.0.lconv1d.conv_norm.weight: 8 = conv_norm.weight
    audio_tower.layers.0.lconv1d.depthwise_conv1d.weight: 8x1x5 = depthwise_conv1d.weight
    audio_tower.layers.0.lconv1d.linear_end.input_max: scalar = linear_end.input_max
    audio_tower.layers.0.lconv1d.linear_end.input_min: scalar = linear_end.input_min
    audio_tower.layers.0.lconv1d.linear_end.linear.weight: 8x8 = linear_end.linear.weight
    audio_tower.layers.0.lconv1d.linear_end.output_max: scalar = linear_end.output_max
    audio_tower.layers.0.lconv1d.linear_end.output_min: scalar = linear_end.output_min
    audio_tower.layers.0.lconv1d.linear_start.input_max: scalar = linear_start.input_max
    audio_tower.layers.0.lconv1d.linear_start.input_min: scalar = linear_start.input_min
    audio_tower.layers.0.lconv1d.linear_start.linear.weight: 16x8 = linear_start.linear.weight
    audio_tower.layers.0.lconv1d.linear_start.output_max: scalar = linear_start.output_max
    audio_tower.layers.0.lconv1d.linear_start.output_min: scalar = linear_start.output_min
    audio_tower.layers.0.lconv1d.pre_layer_norm.weight: 8 = lconv1d.pre_layer_norm.weight
    audio_tower.layers.0.norm_out.weight: 8 = norm_out.weight
    audio_tower.layers.0.norm_post_attn.weight: 8 = norm_post_attn.weight
    audio_tower.layers.0.norm_pre_attn.weight: 8 = norm_pre_attn.weight
    audio_tower.layers.0.self_attn.k_proj.input_max: scalar = audio_tower.layers.0.self_attn.k_proj.input_max
    audio_tower.layers.0.self_attn.k_proj.input_min: scalar = audio_tower.layers.0.self_attn.k_proj.input_min
    audio_tower.layers.0.self_attn.k_proj.linear.weight: 8x8 = audio_tower.layers.0.self_attn.k_proj.linear.weight
    audio_tower.layers.0.self_attn.k_proj.output_max: scalar = audio_tower.layers.0.self_attn.k_proj.output_max
    audio_tower.layers.0.self_attn.k_proj.output_min: scalar = audio_tower.layers.0.self_attn.k_proj.output_min
    audio_tower.layers.0.self_attn.per_dim_scale: 4 = self_attn.per_dim_scale
    audio_tower.layers.0.self_attn.post.input_max: scalar = post.input_max
    audio_tower.layers.0.self_attn.post.input_min: scalar = post.input_min
    audio_tower.layers.0.self_attn.post.linear.weight: 8x8 = post.linear.weight
    audio_tower.layers.0.self_attn.post.output_max: scalar = post.output_max
    audio_tower.layers.0.self_attn.post.output_min: scalar = post.output_min
    audio_tower.layers.0.self_attn.q_proj.input_max: scalar = audio_tower.layers.0.self_attn.q_proj.input_max
    audio_tower.layers.0.self_attn.q_proj.input_min: scalar = audio_tower.layers.0.self_attn.q_proj.input_min
    audio_tower.layers.0.self_attn.q_proj.linear.weight: 8x8 = audio_tower.layers.0.self_attn.q_proj.linear.weight
    audio_tower.layers.0.self_attn.q_proj.output_max: scalar = audio_tower.layers.0.self_attn.q_proj.output_max
    audio_tower.layers.0.self_attn.q_proj.output_min: scalar = audio_tower.layers.0.self_attn.q_proj.output_min
    audio_tower.layers.0.self_attn.relative_k_proj.weight: 8x8 = relative_k_proj.weight
    audio_tower.layers.0.self_attn.v_proj.input_max: scalar = audio_tower.layers.0.self_attn.v_proj.input_max
    audio_tower.layers.0.self_attn.v_proj.input_min: scalar = audio_tower.layers.0.self_attn.v_proj.input_min
    audio_tower.layers.0.self_attn.v_proj.linear.weight: 8x8 = audio_tower.layers.0.self_attn.v_proj.linear.weight
    audio_tower.layers.0.self_attn.v_proj.output_max: scalar = audio_tower.layers.0.self_attn.v_proj.output_max
    audio_tower.layers.0.self_attn.v_proj.output_min: scalar = audio_tower.layers.0.self_attn.v_proj.output_min
    audio_tower.output_proj.bias: 6 = output_proj.bias
    audio_tower.output_proj.weight: 6x8 = output_proj.weight
    audio_tower.subsample_conv_projection.input_proj_linear.weight: 8x8 = input_proj_linear.weight
    audio_tower.subsample_conv_projection.layer0.conv.weight: 8x1x3x3 = layer0.conv.weight
    audio_tower.subsample_conv_projection.layer0.norm.weight: 8 = layer0.norm.weight
    audio_tower.subsample_conv_projection.layer1.conv.weight: 4x8x3x3 = layer1.conv.weight
    audio_tower.subsample_conv_projection.layer1.norm.weight: 4 = layer1.norm.weight
    embed_audio.embedding_projection.weight: 16x6 = embed_audio.embedding_projection.weight
    embed_vision.embedding_projection.weight: 16x48 = embed_vision.embedding_projection.weight
    language_model.lm_head.weight:
      0: 64x16 = embed_tokens.weight[0:64]
      1: 64x16 = embed_tokens.weight[64:100] + zeros[28]
    language_model.model.cross_decoder.decoder_layers.0.input_layernorm.weight: 16 = 2.input_layernorm.weight
    language_model.model.cross_decoder.decoder_layers.0.layer_scalar: 1 = 2.layer_scalar
    language_model.model.cross_decoder.decoder_layers.0.mlp.down_proj.weight:
      0: 16x48 = 2.mlp.down_proj.weight[:, 0:48]
      1: 16x48 = 2.mlp.down_proj.weight[:, 48:96]
    language_model.model.cross_decoder.decoder_layers.0.mlp.gate_up_proj.weight:
      0: 96x16 = 2.mlp.gate_proj.weight[0:48] + 2.mlp.up_proj.weight[0:48]
      1: 96x16 = 2.mlp.gate_proj.weight[48:96] + 2.mlp.up_proj.weight[48:96]
    language_model.model.cross_decoder.decoder_layers.0.per_layer_input_gate.weight: 6x16 = 2.per_layer_input_gate.weight
    language_model.model.cross_decoder.decoder_layers.0.per_layer_projection.weight: 16x6 = 2.per_layer_projection.weight
    language_model.model.cross_decoder.decoder_layers.0.post_attention_layernorm.weight: 16 = 2.post_attention_layernorm.weight
    language_model.model.cross_decoder.decoder_layers.0.post_feedforward_layernorm.weight: 16 = 2.post_feedforward_layernorm.weight
    language_model.model.cross_decoder.decoder_layers.0.post_per_layer_input_norm.weight: 16 = 2.post_per_layer_input_norm.weight
    language_model.model.cross_decoder.decoder_layers.0.pre_feedforward_layernorm.weight: 16 = 2.pre_feedforward_layernorm.weight
    language_model.model.cross_decoder.decoder_layers.{0,1}.self_attn.attn._k_scale: scalar = 1
    language_model.model.cross_decoder.decoder_layers.{0,1}.self_attn.attn._prob_scale: scalar = 1
    language_model.model.cross_decoder.decoder_layers.{0,1}.self_attn.attn._q_scale: scalar = 1
    language_model.model.cross_decoder.decoder_layers.{0,1}.self_attn.attn._v_scale: scalar = 1
    language_model.model.cross_decoder.decoder_layers.0.self_attn.o_proj.weight:
      0: 16x8 = 2.self_attn.o_proj.weight[:, 0:8]
      1: 16x8 = 2.self_attn.o_proj.weight[:, 8:16]
    language_model.model.cross_decoder.decoder_layers.0.self_attn.q_norm.weight: 4 = 2.self_attn.q_norm.weight
    language_model.model.cross_decoder.decoder_layers.0.self_attn.q_proj.weight:
      0: 8x16 = 2.self_attn.q_proj.weight[0:8]
      1: 8x16 = 2.self_attn.q_proj.weight[8:16]
    language_model.model.cross_decoder.decoder_layers.1.input_layernorm.weight: 16 = 3.input_layernorm.weight
    language_model.model.cross_decoder.decoder_layers.1.layer_scalar: 1 = 3.layer_scalar
    language_model.model.cross_decoder.decoder_layers.1.mlp.down_proj.weight:
      0: 16x48 = 3.mlp.down_proj.weight[:, 0:48]
      1: 16x48 = 3.mlp.down_proj.weight[:, 48:96]
    language_model.model.cross_decoder.decoder_layers.1.mlp.gate_up_proj.weight:
      0: 96x16 = 3.mlp.gate_proj.weight[0:48] + 3.mlp.up_proj.weight[0:48]
      1: 96x16 = 3.mlp.gate_proj.weight[48:96] + 3.mlp.up_proj.weight[48:96]
    language_model.model.cross_decoder.decoder_layers.1.per_layer_input_gate.weight: 6x16 = 3.per_layer_input_gate.weight
    language_model.model.cross_decoder.decoder_layers.1.per_layer_projection.weight: 16x6 = 3.per_layer_projection.weight
    language_model.model.cross_decoder.decoder_layers.1.post_attention_layernorm.weight: 16 = 3.post_attention_layernorm.weight
    language_model.model.cross_decoder.decoder_layers.1.post_feedforward_layernorm.weight: 16 = 3.post_feedforward_layernorm.weight
    language_model.model.cross_decoder.decoder_layers.1.post_per_layer_input_norm.weight: 16 = 3.post_per_layer_input_norm.weight
    language_model.model.cross_decoder.decoder_layers.1.pre_feedforward_layernorm.weight: 16 = 3.pre_feedforward_layernorm.weight
    language_model.model.cross_decoder.decoder_layers.1.self_attn.o_proj.weight:
      0: 16x16 = 3.self_attn.o_proj.weight[:, 0:16]
      1: 16x16 = 3.self_attn.o_proj.weight[:, 16:32]
    language_model.model.cross_decoder.decoder_layers.1.self_attn.q_norm.weight: 8 = 3.self_attn.q_norm.weight
    language_model.model.cross_decoder.decoder_layers.1.self_attn.q_proj.weight:
      0: 16x16 = 3.self_attn.q_proj.weight[0:16]
      1: 16x16 = 3.self_attn.q_proj.weight[16:32]
    language_model.model.embed_tokens_per_layer.weight:
      0: 64x24 = embed_tokens_per_layer.weight[0:64]
      1: 64x24 = embed_tokens_per_layer.weight[64:70] + zeros[58]
    language_model.model.layers.0.input_layernorm.weight: 16 = language_model.layers.0.input_layernorm.weight
    language_model.model.layers.0.layer_scalar: 1 = 0.layer_scalar
    language_model.model.layers.{0,1}.mlp.down_proj.weight:
      0: 16x24 = down_proj.weight[:, 0:24]
      1: 16x24 = down_proj.weight[:, 24:48]
    language_model.model.layers.{0,1}.mlp.gate_up_proj.weight:
      0: 48x16 = gate_proj.weight[0:24] + up_proj.weight[0:24]
      1: 48x16 = gate_proj.weight[24:48] + up_proj.weight[24:48]
    language_model.model.layers.{0,1}.per_layer_input_gate.weight: 6x16 = per_layer_input_gate.weight
    language_model.model.layers.{0,1}.per_layer_projection.weight: 16x6 = per_layer_projection.weight
    language_model.model.layers.0.post_attention_layernorm.weight: 16 = language_model.layers.0.post_attention_layernorm.weight
    language_model.model.layers.0.post_feedforward_layernorm.weight: 16 = language_model.layers.0.post_feedforward_layernorm.weight
    language_model.model.layers.{0,1}.post_per_layer_input_norm.weight: 16 = post_per_layer_input_norm.weight
    language_model.model.layers.0.pre_feedforward_layernorm.weight: 16 = language_model.layers.0.pre_feedforward_layernorm.weight
    language_model.model.layers.{0,1}.self_attn.attn._k_scale: scalar = 1
    language_model.model.layers.{0,1}.self_attn.attn._prob_scale: scalar = 1
    language_model.model.layers.{0,1}.self_attn.attn._q_scale: scalar = 1
    language_model.model.layers.{0,1}.self_attn.attn._v_scale: scalar = 1
    language_model.model.layers.0.self_attn.k_norm.weight: 4 = language_model.layers.0.self_attn.k_norm.weight
    language_model.model.layers.0.self_attn.o_proj.weight:
      0: 16x8 = o_proj.weight[:, 0:8]
      1: 16x8 = o_proj.weight[:, 8:16]
    language_model.model.layers.0.self_attn.q_norm.weight: 4 = language_model.layers.0.self_attn.q_norm.weight
    language_model.model.layers.0.self_attn.qkv_proj.weight:
      0: 16x16 = q_proj.weight[0:8] + k_proj.weight[0:4] + v_proj.weight[0:4]
      1: 16x16 = q_proj.weight[8:16] + k_proj.weight[4:8] + v_proj.weight[4:8]
    language_model.model.layers.1.input_layernorm.weight: 16 = input_layernorm.weight
    language_model.model.layers.1.layer_scalar: 1 = 1.layer_scalar
    language_model.model.layers.1.post_attention_layernorm.weight: 16 = post_attention_layernorm.weight
    language_model.model.layers.1.post_feedforward_layernorm.weight: 16 = post_feedforward_layernorm.weight
    language_model.model.layers.1.pre_feedforward_layernorm.weight: 16 = pre_feedforward_layernorm.weight
    language_model.model.layers.1.self_attn.k_norm.weight: 8 = k_norm.weight
    language_model.model.layers.1.self_attn.o_proj.weight:
      0: 16x16 = o_proj.weight[:, 0:16]
      1: 16x16 = o_proj.weight[:, 16:32]
    language_model.model.layers.1.self_attn.q_norm.weight: 8 = q_norm.weight
    language_model.model.layers.1.self_attn.qkv_proj.weight:
      0: 32x16 = q_proj.weight[0:16] + k_proj.weight[0:8] + v_proj.weight[0:8]
      1: 32x16 = q_proj.weight[16:32] + k_proj.weight[8:16] + v_proj.weight[8:16]
    language_model.model.norm.weight: 16 = language_model.norm.weight
    language_model.model.per_layer_model_projection.weight:
      0: 12x16 = per_layer_model_projection.weight[0:12]
      1: 12x16 = per_layer_model_projection.weight[12:24]
    language_model.model.per_layer_projection_norm.weight: 6 = per_layer_projection_norm.weight
    vision_tower.encoder.layers.0.input_layernorm.weight: 48 = encoder.layers.0.input_layernorm.weight
    vision_tower.encoder.layers.0.mlp.down_proj.input_max: scalar = down_proj.input_max
    vision_tower.encoder.layers.0.mlp.down_proj.input_min: scalar = down_proj.input_min
    vision_tower.encoder.layers.0.mlp.down_proj.linear.weight: 48x80 = down_proj.linear.weight
    vision_tower.encoder.layers.0.mlp.down_proj.output_max: scalar = down_proj.output_max
    vision_tower.encoder.layers.0.mlp.down_proj.output_min: scalar = down_proj.output_min
    vision_tower.encoder.layers.0.mlp.gate_proj.input_max: scalar = gate_proj.input_max
    vision_tower.encoder.layers.0.mlp.gate_proj.input_min: scalar = gate_proj.input_min
    vision_tower.encoder.layers.0.mlp.gate_proj.linear.weight: 80x48 = gate_proj.linear.weight
    vision_tower.encoder.layers.0.mlp.gate_proj.output_max: scalar = gate_proj.output_max
    vision_tower.encoder.layers.0.mlp.gate_proj.output_min: scalar = gate_proj.output_min
    vision_tower.encoder.layers.0.mlp.up_proj.input_max: scalar = up_proj.input_max
    vision_tower.encoder.layers.0.mlp.up_proj.input_min: scalar = up_proj.input_min
    vision_tower.encoder.layers.0.mlp.up_proj.linear.weight: 80x48 = up_proj.linear.weight
    vision_tower.encoder.layers.0.mlp.up_proj.output_max: scalar = up_proj.output_max
    vision_tower.encoder.layers.0.mlp.up_proj.output_min: scalar = up_proj.output_min
    vision_tower.encoder.layers.0.post_attention_layernorm.weight: 48 = encoder.layers.0.post_attention_layernorm.weight
    vision_tower.encoder.layers.0.post_feedforward_layernorm.weight: 48 = encoder.layers.0.post_feedforward_layernorm.weight
    vision_tower.encoder.layers.0.pre_feedforward_layernorm.weight: 48 = encoder.layers.0.pre_feedforward_layernorm.weight
    vision_tower.encoder.layers.0.self_attn.k_norm.weight: 12 = encoder.layers.0.self_attn.k_norm.weight
    vision_tower.encoder.layers.0.self_attn.k_proj.input_max: scalar = encoder.layers.0.self_attn.k_proj.input_max
    vision_tower.encoder.layers.0.self_attn.k_proj.input_min: scalar = encoder.layers.0.self_attn.k_proj.input_min
    vision_tower.encoder.layers.0.self_attn.k_proj.linear.weight: 48x48 = encoder.layers.0.self_attn.k_proj.linear.weight
    vision_tower.encoder.layers.0.self_attn.k_proj.output_max: scalar = encoder.layers.0.self_attn.k_proj.output_max
    vision_tower.encoder.layers.0.self_attn.k_proj.output_min: scalar = encoder.layers.0.self_attn.k_proj.output_min
    vision_tower.encoder.layers.0.self_attn.o_proj.input_max: scalar = o_proj.input_max
    vision_tower.encoder.layers.0.self_attn.o_proj.input_min: scalar = o_proj.input_min
    vision_tower.encoder.layers.0.self_attn.o_proj.linear.weight: 48x48 = o_proj.linear.weight
    vision_tower.encoder.layers.0.self_attn.o_proj.output_max: scalar = o_proj.output_max
    vision_tower.encoder.layers.0.self_attn.o_proj.output_min: scalar = o_proj.output_min
    vision_tower.encoder.layers.0.self_attn.q_norm.weight: 12 = encoder.layers.0.self_attn.q_norm.weight
    vision_tower.encoder.layers.0.self_attn.q_proj.input_max: scalar = encoder.layers.0.self_attn.q_proj.input_max
    vision_tower.encoder.layers.0.self_attn.q_proj.input_min: scalar = encoder.layers.0.self_attn.q_proj.input_min
    vision_tower.encoder.layers.0.self_attn.q_proj.linear.weight: 48x48 = encoder.layers.0.self_attn.q_proj.linear.weight
    vision_tower.encoder.layers.0.self_attn.q_proj.output_max: scalar = encoder.layers.0.self_attn.q_proj.output_max
    vision_tower.encoder.layers.0.self_attn.q_proj.output_min: scalar = encoder.layers.0.self_attn.q_proj.output_min
    vision_tower.encoder.layers.0.self_attn.v_proj.input_max: scalar = encoder.layers.0.self_attn.v_proj.input_max
    vision_tower.encoder.layers.0.self_attn.v_proj.input_min: scalar = encoder.layers.0.self_attn.v_proj.input_min
    vision_tower.encoder.layers.0.self_attn.v_proj.linear.weight: 48x48 = encoder.layers.0.self_attn.v_proj.linear.weight
    vision_tower.encoder.layers.0.self_attn.v_proj.output_max: scalar = encoder.layers.0.self_attn.v_proj.output_max
    vision_tower.encoder.layers.0.self_attn.v_proj.output_min: scalar = encoder.layers.0.self_attn.v_proj.output_min
    vision_tower.patch_embedder.input_proj.weight: 48x12 = input_proj.weight
    vision_tower.patch_embedder.position_embedding_table: 2x4x48 = patch_embedder.position_embedding_table
