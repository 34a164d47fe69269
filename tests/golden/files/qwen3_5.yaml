# Made by `make golden` with the real frameworks. See ../notation.py.
config: {architectures: [Qwen3_5ForConditionalGeneration], dtype: float32, image_token_id: 176, model_type: qwen3_5,
  text_config: {attention_bias: false, attention_dropout: 0.0, bos_token_id: 1, eos_token_id: 2, head_dim: 8,
    hidden_act: silu, hidden_size: 16, initializer_range: 0.02, intermediate_size: 48, layer_types: [
      linear_attention, linear_attention, linear_attention, full_attention], linear_conv_kernel_dim: 4,
    linear_key_head_dim: 10, linear_num_key_heads: 2, linear_num_value_heads: 4, linear_value_head_dim: 12,
    max_position_embeddings: 64, model_type: qwen3_5_text, num_attention_heads: 4, num_hidden_layers: 4,
    num_key_value_heads: 2, pad_token_id: 0, rms_norm_eps: 1.0e-06, rope_parameters: {partial_rotary_factor: 0.25,
      rope_theta: 10000.0, rope_type: default}, tie_word_embeddings: false, use_cache: true, vocab_size: 100},
  tie_word_embeddings: false, video_token_id: 177, vision_config: {depth: 2, hidden_act: gelu_pytorch_tanh,
    hidden_size: 48, in_channels: 3, initializer_range: 0.02, intermediate_size: 80, model_type: qwen3_5_vision,
    num_heads: 4, num_position_embeddings: 16, out_hidden_size: 16, patch_size: 2, rope_parameters: {
      rope_theta: 10000.0, rope_type: axial}, spatial_merge_size: 2, temporal_patch_size: 2}, vision_end_token_id: 174,
  vision_start_token_id: 173}

transformers:
  lm_head.weight: 100x16
  model.language_model.embed_tokens.weight: 100x16
  model.language_model.layers.{0,1,2,3}.input_layernorm.weight: 16
  model.language_model.layers.{0,1,2}.linear_attn.A_log: 4
  model.language_model.layers.{0,1,2}.linear_attn.conv1d.weight: 88x1x4
  model.language_model.layers.{0,1,2}.linear_attn.dt_bias: 4
  model.language_model.layers.{0,1,2}.linear_attn.in_proj_a.weight: 4x16
  model.language_model.layers.{0,1,2}.linear_attn.in_proj_b.weight: 4x16
  model.language_model.layers.{0,1,2}.linear_attn.in_proj_qkv.weight: 88x16
  model.language_model.layers.{0,1,2}.linear_attn.in_proj_z.weight: 48x16
  model.language_model.layers.{0,1,2}.linear_attn.norm.weight: 12
  model.language_model.layers.{0,1,2}.linear_attn.out_proj.weight: 16x48
  model.language_model.layers.{0,1,2,3}.mlp.down_proj.weight: 16x48
  model.language_model.layers.{0,1,2,3}.mlp.gate_proj.weight: 48x16
  model.language_model.layers.{0,1,2,3}.mlp.up_proj.weight: 48x16
  model.language_model.layers.{0,1,2,3}.post_attention_layernorm.weight: 16
  model.language_model.layers.3.self_attn.k_norm.weight: 8
  model.language_model.layers.3.self_attn.k_proj.weight: 16x16
  model.language_model.layers.3.self_attn.o_proj.weight: 16x32
  model.language_model.layers.3.self_attn.q_norm.weight: 8
  model.language_model.layers.3.self_attn.q_proj.weight: 64x16
  model.language_model.layers.3.self_attn.v_proj.weight: 16x16
  model.language_model.norm.weight: 16
  model.visual.blocks.{0,1}.attn.proj.bias: 48
  model.visual.blocks.{0,1}.attn.proj.weight: 48x48
  model.visual.blocks.{0,1}.attn.qkv.bias: 144
  model.visual.blocks.{0,1}.attn.qkv.weight: 144x48
  model.visual.blocks.{0,1}.mlp.linear_fc1.bias: 80
  model.visual.blocks.{0,1}.mlp.linear_fc1.weight: 80x48
  model.visual.blocks.{0,1}.mlp.linear_fc2.bias: 48
  model.visual.blocks.{0,1}.mlp.linear_fc2.weight: 48x80
  model.visual.blocks.{0,1}.norm1.bias: 48
  model.visual.blocks.{0,1}.norm1.weight: 48
  model.visual.blocks.{0,1}.norm2.bias: 48
  model.visual.blocks.{0,1}.norm2.weight: 48
  model.visual.merger.linear_fc1.bias: 192
  model.visual.merger.linear_fc1.weight: 192x192
  model.visual.merger.linear_fc2.bias: 16
  model.visual.merger.linear_fc2.weight: 16x192
  model.visual.merger.norm.bias: 48
  model.visual.merger.norm.weight: 48
  model.visual.patch_embed.proj.bias: 48
  model.visual.patch_embed.proj.weight: 48x3x2x2x2
  model.visual.pos_embed.weight: 16x48

megatron at tp=2:
  tensors:
    language_model.decoder.final_norm.weight: 16 = language_model.norm.weight
    language_model.decoder.layers.0.self_attention.A_log: 4 = linear_attn.A_log
    language_model.decoder.layers.0.self_attention.conv1d.weight.key: 20x1x4 = conv1d.weight[20:40]
    language_model.decoder.layers.0.self_attention.conv1d.weight.query: 20x1x4 = conv1d.weight[0:20]
    language_model.decoder.layers.0.self_attention.conv1d.weight.value: 48x1x4 = conv1d.weight[40:88]
    language_model.decoder.layers.0.self_attention.dt_bias: 4 = linear_attn.dt_bias
    language_model.decoder.layers.0.self_attention.in_proj.layer_norm_weight: 16 = input_layernorm.weight
    language_model.decoder.layers.0.self_attention.in_proj.weight.alpha: 4x16 = in_proj_a.weight
    language_model.decoder.layers.0.self_attention.in_proj.weight.beta: 4x16 = in_proj_b.weight
    language_model.decoder.layers.0.self_attention.in_proj.weight.key: 20x16 = in_proj_qkv.weight[20:40]
    language_model.decoder.layers.0.self_attention.in_proj.weight.query: 20x16 = in_proj_qkv.weight[0:20]
    language_model.decoder.layers.0.self_attention.in_proj.weight.value: 48x16 = in_proj_qkv.weight[40:88]
    language_model.decoder.layers.0.self_attention.in_proj.weight.z: 48x16 = in_proj_z.weight
    language_model.decoder.layers.0.self_attention.out_norm.weight: 12 = norm.weight - 1
    language_model.decoder.layers.0.self_attention.out_proj.weight: 16x48 = out_proj.weight
    language_model.decoder.layers.1.mlp.linear_fc1.layer_norm_weight: 16 = 0.post_attention_layernorm.weight
    language_model.decoder.layers.1.mlp.linear_fc1.weight: 96x16 = 0.mlp.gate_proj.weight + 0.mlp.up_proj.weight
    language_model.decoder.layers.1.mlp.linear_fc2.weight: 16x48 = 0.mlp.down_proj.weight
    language_model.decoder.layers.2.self_attention.A_log: 4 = 1.linear_attn.A_log
    language_model.decoder.layers.2.self_attention.conv1d.weight.key: 20x1x4 = 1.linear_attn.conv1d.weight[20:40]
    language_model.decoder.layers.2.self_attention.conv1d.weight.query: 20x1x4 = 1.linear_attn.conv1d.weight[0:20]
    language_model.decoder.layers.2.self_attention.conv1d.weight.value: 48x1x4 = 1.linear_attn.conv1d.weight[40:88]
    language_model.decoder.layers.2.self_attention.dt_bias: 4 = 1.linear_attn.dt_bias
    language_model.decoder.layers.2.self_attention.in_proj.layer_norm_weight: 16 = 1.input_layernorm.weight
    language_model.decoder.layers.2.self_attention.in_proj.weight.alpha: 4x16 = 1.linear_attn.in_proj_a.weight
    language_model.decoder.layers.2.self_attention.in_proj.weight.beta: 4x16 = 1.linear_attn.in_proj_b.weight
    language_model.decoder.layers.2.self_attention.in_proj.weight.key: 20x16 = 1.linear_attn.in_proj_qkv.weight[20:40]
    language_model.decoder.layers.2.self_attention.in_proj.weight.query: 20x16 = 1.linear_attn.in_proj_qkv.weight[0:20]
    language_model.decoder.layers.2.self_attention.in_proj.weight.value: 48x16 = 1.linear_attn.in_proj_qkv.weight[40:88]
    language_model.decoder.layers.2.self_attention.in_proj.weight.z: 48x16 = 1.linear_attn.in_proj_z.weight
    language_model.decoder.layers.2.self_attention.out_norm.weight: 12 = 1.linear_attn.norm.weight - 1
    language_model.decoder.layers.2.self_attention.out_proj.weight: 16x48 = 1.linear_attn.out_proj.weight
    language_model.decoder.layers.3.mlp.linear_fc1.layer_norm_weight: 16 = 1.post_attention_layernorm.weight
    language_model.decoder.layers.3.mlp.linear_fc1.weight: 96x16 = 1.mlp.gate_proj.weight + 1.mlp.up_proj.weight
    language_model.decoder.layers.3.mlp.linear_fc2.weight: 16x48 = 1.mlp.down_proj.weight
    language_model.decoder.layers.4.self_attention.A_log: 4 = 2.linear_attn.A_log
    language_model.decoder.layers.4.self_attention.conv1d.weight.key: 20x1x4 = 2.linear_attn.conv1d.weight[20:40]
    language_model.decoder.layers.4.self_attention.conv1d.weight.query: 20x1x4 = 2.linear_attn.conv1d.weight[0:20]
    language_model.decoder.layers.4.self_attention.conv1d.weight.value: 48x1x4 = 2.linear_attn.conv1d.weight[40:88]
    language_model.decoder.layers.4.self_attention.dt_bias: 4 = 2.linear_attn.dt_bias
    language_model.decoder.layers.4.self_attention.in_proj.layer_norm_weight: 16 = 2.input_layernorm.weight
    language_model.decoder.layers.4.self_attention.in_proj.weight.alpha: 4x16 = 2.linear_attn.in_proj_a.weight
    language_model.decoder.layers.4.self_attention.in_proj.weight.beta: 4x16 = 2.linear_attn.in_proj_b.weight
    language_model.decoder.layers.4.self_attention.in_proj.weight.key: 20x16 = 2.linear_attn.in_proj_qkv.weight[20:40]
    language_model.decoder.layers.4.self_attention.in_proj.weight.query: 20x16 = 2.linear_attn.in_proj_qkv.weight[0:20]
    language_model.decoder.layers.4.self_attention.in_proj.weight.value: 48x16 = 2.linear_attn.in_proj_qkv.weight[40:88]
    language_model.decoder.layers.4.self_attention.in_proj.weight.z: 48x16 = 2.linear_attn.in_proj_z.weight
    language_model.decoder.layers.4.self_attention.out_norm.weight: 12 = 2.linear_attn.norm.weight - 1
    language_model.decoder.layers.4.self_attention.out_proj.weight: 16x48 = 2.linear_attn.out_proj.weight
    language_model.decoder.layers.5.mlp.linear_fc1.layer_norm_weight: 16 = 2.post_attention_layernorm.weight
    language_model.decoder.layers.5.mlp.linear_fc1.weight: 96x16 = 2.mlp.gate_proj.weight + 2.mlp.up_proj.weight
    language_model.decoder.layers.5.mlp.linear_fc2.weight: 16x48 = 2.mlp.down_proj.weight
    language_model.decoder.layers.6.self_attention.k_layernorm.weight: 8 = k_norm.weight
    language_model.decoder.layers.6.self_attention.linear_proj.weight: 16x32 = o_proj.weight
    language_model.decoder.layers.6.self_attention.linear_qkv.layer_norm_weight: 16 = 3.input_layernorm.weight
    language_model.decoder.layers.6.self_attention.linear_qkv.weight: 96x16 = q_proj.weight[0:8 16:24 8:16 24:32] + k_proj.weight[0:8] + v_proj.weight[0:8] + q_proj.weight[32:40 48:56 40:48 56:64] + k_proj.weight[8:16] + v_proj.weight[8:16]
    language_model.decoder.layers.6.self_attention.q_layernorm.weight: 8 = q_norm.weight
    language_model.decoder.layers.7.mlp.linear_fc1.layer_norm_weight: 16 = 3.post_attention_layernorm.weight
    language_model.decoder.layers.7.mlp.linear_fc1.weight: 96x16 = 3.mlp.gate_proj.weight + 3.mlp.up_proj.weight
    language_model.decoder.layers.7.mlp.linear_fc2.weight: 16x48 = 3.mlp.down_proj.weight
    language_model.embedding.word_embeddings.weight: 256x16 = embed_tokens.weight + zeros[156]
    language_model.output_layer.weight: 256x16 = lm_head.weight + zeros[156]
    vision_model.decoder.layers.mlp.linear_fc1.bias[{0,1}]: 80 = linear_fc1.bias
    vision_model.decoder.layers.mlp.linear_fc1.layer_norm_bias[{0,1}]: 48 = norm2.bias
    vision_model.decoder.layers.mlp.linear_fc1.layer_norm_weight[{0,1}]: 48 = norm2.weight
    vision_model.decoder.layers.mlp.linear_fc1.weight[{0,1}]: 80x48 = linear_fc1.weight
    vision_model.decoder.layers.mlp.linear_fc2.bias[{0,1}]: 48 = linear_fc2.bias
    vision_model.decoder.layers.mlp.linear_fc2.weight[{0,1}]: 48x80 = linear_fc2.weight
    vision_model.decoder.layers.self_attention.linear_proj.bias[{0,1}]: 48 = proj.bias
    vision_model.decoder.layers.self_attention.linear_proj.weight[{0,1}]: 48x48 = proj.weight
    vision_model.decoder.layers.self_attention.linear_qkv.bias[{0,1}]: 144 = qkv.bias[0:12 48:60 96:108 12:24 60:72 108:120 24:36 72:84 120:132 36:48 84:96 132:144]
    vision_model.decoder.layers.self_attention.linear_qkv.layer_norm_bias[{0,1}]: 48 = norm1.bias
    vision_model.decoder.layers.self_attention.linear_qkv.layer_norm_weight[{0,1}]: 48 = norm1.weight
    vision_model.decoder.layers.self_attention.linear_qkv.weight[{0,1}]: 144x48 = qkv.weight[0:12 48:60 96:108 12:24 60:72 108:120 24:36 72:84 120:132 36:48 84:96 132:144]
    vision_model.merger.linear_fc1.bias: 192 = merger.linear_fc1.bias
    vision_model.merger.linear_fc1.weight: 192x192 = merger.linear_fc1.weight
    vision_model.merger.linear_fc2.bias: 16 = merger.linear_fc2.bias
    vision_model.merger.linear_fc2.weight: 16x192 = merger.linear_fc2.weight
    vision_model.merger.patch_norm.bias: 48 = norm.bias
    vision_model.merger.patch_norm.weight: 48 = merger.norm.weight
    vision_model.patch_embed.proj.bias: 48 = patch_embed.proj.bias
    vision_model.patch_embed.proj.weight: 48x3x2x2x2 = patch_embed.proj.weight
    vision_model.pos_embed.weight: 16x48 = pos_embed.weight
  chunks:
    language_model.decoder.final_norm.weight: 1
    language_model.decoder.layers.{0,2,4}.self_attention.A_log: 2
    language_model.decoder.layers.{0,2,4}.self_attention.conv1d.weight.key: 2x1x1
    language_model.decoder.layers.{0,2,4}.self_attention.conv1d.weight.query: 2x1x1
    language_model.decoder.layers.{0,2,4}.self_attention.conv1d.weight.value: 2x1x1
    language_model.decoder.layers.{0,2,4}.self_attention.dt_bias: 2
    language_model.decoder.layers.{0,2,4}.self_attention.in_proj.layer_norm_weight: 1
    language_model.decoder.layers.{0,2,4}.self_attention.in_proj.weight.alpha: 2x1
    language_model.decoder.layers.{0,2,4}.self_attention.in_proj.weight.beta: 2x1
    language_model.decoder.layers.{0,2,4}.self_attention.in_proj.weight.key: 2x1
    language_model.decoder.layers.{0,2,4}.self_attention.in_proj.weight.query: 2x1
    language_model.decoder.layers.{0,2,4}.self_attention.in_proj.weight.value: 2x1
    language_model.decoder.layers.{0,2,4}.self_attention.in_proj.weight.z: 2x1
    language_model.decoder.layers.{0,2,4}.self_attention.out_norm.weight: 1
    language_model.decoder.layers.{0,2,4}.self_attention.out_proj.weight: 1x2
    language_model.decoder.layers.{1,3,5,7}.mlp.linear_fc1.layer_norm_weight: 1
    language_model.decoder.layers.{1,3,5,7}.mlp.linear_fc1.weight: 4x1
    language_model.decoder.layers.{1,3,5,7}.mlp.linear_fc2.weight: 1x2
    language_model.decoder.layers.6.self_attention.k_layernorm.weight: 1
    language_model.decoder.layers.6.self_attention.linear_proj.weight: 1x2
    language_model.decoder.layers.6.self_attention.linear_qkv.layer_norm_weight: 1
    language_model.decoder.layers.6.self_attention.linear_qkv.weight: 2x1
    language_model.decoder.layers.6.self_attention.q_layernorm.weight: 1
    language_model.embedding.word_embeddings.weight: 2x1
    language_model.output_layer.weight: 2x1
    vision_model.decoder.layers.mlp.linear_fc1.bias: 2x2
    vision_model.decoder.layers.mlp.linear_fc1.layer_norm_bias: 2x1
    vision_model.decoder.layers.mlp.linear_fc1.layer_norm_weight: 2x1
    vision_model.decoder.layers.mlp.linear_fc1.weight: 2x2x1
    vision_model.decoder.layers.mlp.linear_fc2.bias: 2x1
    vision_model.decoder.layers.mlp.linear_fc2.weight: 2x1x2
    vision_model.decoder.layers.self_attention.linear_proj.bias: 2x1
    vision_model.decoder.layers.self_attention.linear_proj.weight: 2x1x2
    vision_model.decoder.layers.self_attention.linear_qkv.bias: 2x2
    vision_model.decoder.layers.self_attention.linear_qkv.layer_norm_bias: 2x1
    vision_model.decoder.layers.self_attention.linear_qkv.layer_norm_weight: 2x1
    vision_model.decoder.layers.self_attention.linear_qkv.weight: 2x2x1
    vision_model.merger.linear_fc1.bias: 2
    vision_model.merger.linear_fc1.weight: 2x1
    vision_model.merger.linear_fc2.bias: 1
    vision_model.merger.linear_fc2.weight: 1x2
    vision_model.merger.patch_norm.bias: 1
    vision_model.merger.patch_norm.weight: 1
    vision_model.patch_embed.proj.bias: 1
    vision_model.patch_embed.proj.weight: 1x1x1x1x1
    vision_model.pos_embed.weight: 1x1

torchtitan:
  tensors:
    layers.3.attention.k_norm.weight: 8 = k_norm.weight
    layers.3.attention.q_norm.weight: 8 = q_norm.weight
    layers.3.attention.wk.weight: 16x16 = k_proj.weight
    layers.3.attention.wo.weight: 16x32 = o_proj.weight
    layers.3.attention.wq.weight: 64x16 = q_proj.weight
    layers.3.attention.wv.weight: 16x16 = v_proj.weight
    layers.{0,1,2,3}.attention_norm.weight: 16 = input_layernorm.weight
    layers.{0,1,2,3}.feed_forward.w13.weight[0]: 48x16 = gate_proj.weight
    layers.{0,1,2,3}.feed_forward.w13.weight[1]: 48x16 = up_proj.weight
    layers.{0,1,2,3}.feed_forward.w2.weight: 16x48 = down_proj.weight
    layers.{0,1,2,3}.ffn_norm.weight: 16 = post_attention_layernorm.weight
    layers.{0,1,2}.attention.A_log: 4 = linear_attn.A_log
    layers.{0,1,2}.attention.conv_k.weight: 20x1x4 = conv1d.weight[20:40]
    layers.{0,1,2}.attention.conv_q.weight: 20x1x4 = conv1d.weight[0:20]
    layers.{0,1,2}.attention.conv_v.weight: 48x1x4 = conv1d.weight[40:88]
    layers.{0,1,2}.attention.dt_bias: 4 = linear_attn.dt_bias
    layers.{0,1,2}.attention.in_proj_a.weight: 4x16 = in_proj_a.weight
    layers.{0,1,2}.attention.in_proj_b.weight: 4x16 = in_proj_b.weight
    layers.{0,1,2}.attention.in_proj_k.weight: 20x16 = in_proj_qkv.weight[20:40]
    layers.{0,1,2}.attention.in_proj_q.weight: 20x16 = in_proj_qkv.weight[0:20]
    layers.{0,1,2}.attention.in_proj_v.weight: 48x16 = in_proj_qkv.weight[40:88]
    layers.{0,1,2}.attention.in_proj_z.weight: 48x16 = in_proj_z.weight
    layers.{0,1,2}.attention.norm.weight: 12 = norm.weight
    layers.{0,1,2}.attention.out_proj.weight: 16x48 = out_proj.weight
    lm_head.weight: 100x16 = lm_head.weight
    norm.weight: 16 = language_model.norm.weight
    tok_embeddings.weight: 100x16 = embed_tokens.weight
    vision_encoder.layers.{0,1}.attn.proj.bias: 48 = proj.bias
    vision_encoder.layers.{0,1}.attn.proj.weight: 48x48 = proj.weight
    vision_encoder.layers.{0,1}.attn.wk.bias: 48 = qkv.bias[48:96]
    vision_encoder.layers.{0,1}.attn.wk.weight: 48x48 = qkv.weight[48:96]
    vision_encoder.layers.{0,1}.attn.wq.bias: 48 = qkv.bias[0:48]
    vision_encoder.layers.{0,1}.attn.wq.weight: 48x48 = qkv.weight[0:48]
    vision_encoder.layers.{0,1}.attn.wv.bias: 48 = qkv.bias[96:144]
    vision_encoder.layers.{0,1}.attn.wv.weight: 48x48 = qkv.weight[96:144]
    vision_encoder.layers.{0,1}.mlp.linear_fc1.bias: 80 = linear_fc1.bias
    vision_encoder.layers.{0,1}.mlp.linear_fc1.weight: 80x48 = linear_fc1.weight
    vision_encoder.layers.{0,1}.mlp.linear_fc2.bias: 48 = linear_fc2.bias
    vision_encoder.layers.{0,1}.mlp.linear_fc2.weight: 48x80 = linear_fc2.weight
    vision_encoder.layers.{0,1}.norm1.bias: 48 = norm1.bias
    vision_encoder.layers.{0,1}.norm1.weight: 48 = norm1.weight
    vision_encoder.layers.{0,1}.norm2.bias: 48 = norm2.bias
    vision_encoder.layers.{0,1}.norm2.weight: 48 = norm2.weight
    vision_encoder.merger.linear_fc1.bias: 192 = merger.linear_fc1.bias
    vision_encoder.merger.linear_fc1.weight: 192x192 = merger.linear_fc1.weight
    vision_encoder.merger.linear_fc2.bias: 16 = merger.linear_fc2.bias
    vision_encoder.merger.linear_fc2.weight: 16x192 = merger.linear_fc2.weight
    vision_encoder.merger.norm.bias: 48 = norm.bias
    vision_encoder.merger.norm.weight: 48 = merger.norm.weight
    vision_encoder.patch_embed.bias: 48 = patch_embed.proj.bias
    vision_encoder.patch_embed.weight: 48x24 = patch_embed.proj.weight
    vision_encoder.pos_embed: 16x48 = pos_embed.weight

vllm-0.32, vllm-0.35, vllm-0.36 at tp=2:
  tensors:
    language_model.lm_head.weight:
      0: 64x16 = lm_head.weight[0:64]
      1: 64x16 = lm_head.weight[64:100] + zeros[28]
    language_model.model.embed_tokens.weight:
      0: 64x16 = embed_tokens.weight[0:64]
      1: 64x16 = embed_tokens.weight[64:100] + zeros[28]
    language_model.model.layers.{0,1,2,3}.input_layernorm.weight: 16 = input_layernorm.weight
    language_model.model.layers.{0,1,2}.linear_attn.A_log:
      0: 2 = linear_attn.A_log[0 1]
      1: 2 = linear_attn.A_log[2 3]
    language_model.model.layers.{0,1,2}.linear_attn.conv1d.weight:
      0: 44x1x4 = conv1d.weight[0:10 20:30 40:64]
      1: 44x1x4 = conv1d.weight[10:20 30:40 64:88]
    language_model.model.layers.{0,1,2}.linear_attn.dt_bias:
      0: 2 = linear_attn.dt_bias[0 1]
      1: 2 = linear_attn.dt_bias[2 3]
    language_model.model.layers.{0,1,2}.linear_attn.in_proj_ba.weight:
      0: 4x16 = in_proj_b.weight[0 1] + in_proj_a.weight[0 1]
      1: 4x16 = in_proj_b.weight[2 3] + in_proj_a.weight[2 3]
    language_model.model.layers.{0,1,2}.linear_attn.in_proj_qkvz.weight:
      0: 68x16 = in_proj_qkv.weight[0:10 20:30 40:64] + in_proj_z.weight[0:24]
      1: 68x16 = in_proj_qkv.weight[10:20 30:40 64:88] + in_proj_z.weight[24:48]
    language_model.model.layers.{0,1,2}.linear_attn.norm.weight: 12 = norm.weight
    language_model.model.layers.{0,1,2}.linear_attn.out_proj.weight:
      0: 16x24 = out_proj.weight[:, 0:24]
      1: 16x24 = out_proj.weight[:, 24:48]
    language_model.model.layers.{0,1,2,3}.mlp.down_proj.weight:
      0: 16x24 = down_proj.weight[:, 0:24]
      1: 16x24 = down_proj.weight[:, 24:48]
    language_model.model.layers.{0,1,2,3}.mlp.gate_up_proj.weight:
      0: 48x16 = gate_proj.weight[0:24] + up_proj.weight[0:24]
      1: 48x16 = gate_proj.weight[24:48] + up_proj.weight[24:48]
    language_model.model.layers.{0,1,2,3}.post_attention_layernorm.weight: 16 = post_attention_layernorm.weight
    language_model.model.layers.3.self_attn.attn._k_scale: scalar = 1
    language_model.model.layers.3.self_attn.attn._prob_scale: scalar = 1
    language_model.model.layers.3.self_attn.attn._q_scale: scalar = 1
    language_model.model.layers.3.self_attn.attn._v_scale: scalar = 1
    language_model.model.layers.3.self_attn.k_norm.weight: 8 = k_norm.weight
    language_model.model.layers.3.self_attn.o_proj.weight:
      0: 16x16 = o_proj.weight[:, 0:16]
      1: 16x16 = o_proj.weight[:, 16:32]
    language_model.model.layers.3.self_attn.q_norm.weight: 8 = q_norm.weight
    language_model.model.layers.3.self_attn.qkv_proj.weight:
      0: 48x16 = q_proj.weight[0:32] + k_proj.weight[0:8] + v_proj.weight[0:8]
      1: 48x16 = q_proj.weight[32:64] + k_proj.weight[8:16] + v_proj.weight[8:16]
    language_model.model.norm.weight: 16 = language_model.norm.weight
    visual.blocks.{0,1}.attn.proj.bias: 48 = proj.bias
    visual.blocks.{0,1}.attn.proj.weight:
      0: 48x24 = proj.weight[:, 0:24]
      1: 48x24 = proj.weight[:, 24:48]
    visual.blocks.{0,1}.attn.qkv.bias:
      0: 72 = qkv.bias[0:24 48:72 96:120]
      1: 72 = qkv.bias[24:48 72:96 120:144]
    visual.blocks.{0,1}.attn.qkv.weight:
      0: 72x48 = qkv.weight[0:24 48:72 96:120]
      1: 72x48 = qkv.weight[24:48 72:96 120:144]
    visual.blocks.{0,1}.mlp.linear_fc1.bias:
      0: 40 = linear_fc1.bias[0:40]
      1: 40 = linear_fc1.bias[40:80]
    visual.blocks.{0,1}.mlp.linear_fc1.weight:
      0: 40x48 = linear_fc1.weight[0:40]
      1: 40x48 = linear_fc1.weight[40:80]
    visual.blocks.{0,1}.mlp.linear_fc2.bias: 48 = linear_fc2.bias
    visual.blocks.{0,1}.mlp.linear_fc2.weight:
      0: 48x40 = linear_fc2.weight[:, 0:40]
      1: 48x40 = linear_fc2.weight[:, 40:80]
    visual.blocks.{0,1}.norm1.bias: 48 = norm1.bias
    visual.blocks.{0,1}.norm1.weight: 48 = norm1.weight
    visual.blocks.{0,1}.norm2.bias: 48 = norm2.bias
    visual.blocks.{0,1}.norm2.weight: 48 = norm2.weight
    visual.merger.linear_fc1.bias:
      0: 96 = merger.linear_fc1.bias[0:96]
      1: 96 = merger.linear_fc1.bias[96:192]
    visual.merger.linear_fc1.weight:
      0: 96x192 = merger.linear_fc1.weight[0:96]
      1: 96x192 = merger.linear_fc1.weight[96:192]
    visual.merger.linear_fc2.bias: 16 = merger.linear_fc2.bias
    visual.merger.linear_fc2.weight:
      0: 16x96 = merger.linear_fc2.weight[:, 0:96]
      1: 16x96 = merger.linear_fc2.weight[:, 96:192]
    visual.merger.norm.bias: 48 = norm.bias
    visual.merger.norm.weight: 48 = merger.norm.weight
    visual.patch_embed.proj.bias: 48 = patch_embed.proj.bias
    visual.patch_embed.proj.weight: 48x3x2x2x2 = patch_embed.proj.weight
    visual.pos_embed.weight: 16x48 = pos_embed.weight

vllm-0.32 at tp=2 pp=2:
  like: vllm-0.32 tp=2
  tensors: {}
  stages:
    language_model.lm_head.weight: 1
    language_model.model.embed_tokens.weight: 0 1
    language_model.model.layers.{0,1}.: 0
    language_model.model.layers.{2,3}.: 1
    language_model.model.norm.weight: 1
    visual.blocks.{0,1}.: 0 1
    visual.merger.linear_fc1.bias: 0 1
    visual.merger.linear_fc1.weight: 0 1
    visual.merger.linear_fc2.bias: 0 1
    visual.merger.linear_fc2.weight: 0 1
    visual.merger.norm.bias: 0 1
    visual.merger.norm.weight: 0 1
    visual.patch_embed.proj.bias: 0 1
    visual.patch_embed.proj.weight: 0 1
    visual.pos_embed.weight: 0 1

vllm-0.35, vllm-0.36 at tp=2 pp=2:
  like: vllm-0.32 tp=2
  tensors: {}
  stages:
    language_model.lm_head.weight: 1
    language_model.model.embed_tokens.weight: 0
    language_model.model.layers.{0,1}.: 0
    language_model.model.layers.{2,3}.: 1
    language_model.model.norm.weight: 1
    visual.blocks.{0,1}.: 0
    visual.merger.linear_fc1.bias: 0
    visual.merger.linear_fc1.weight: 0
    visual.merger.linear_fc2.bias: 0
    visual.merger.linear_fc2.weight: 0
    visual.merger.norm.bias: 0
    visual.merger.norm.weight: 0
    visual.patch_embed.proj.bias: 0
    visual.patch_embed.proj.weight: 0
    visual.pos_embed.weight: 0
