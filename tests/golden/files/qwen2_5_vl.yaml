# Made by `make golden` with the real frameworks. See ../notation.py.
config: {architectures: [Qwen2_5_VLForConditionalGeneration], dtype: float32, image_token_id: 175, model_type: qwen2_5_vl,
  text_config: {attention_dropout: 0.0, bos_token_id: 1, eos_token_id: 2, hidden_act: silu, hidden_size: 32,
    initializer_range: 0.02, intermediate_size: 48, layer_types: [full_attention, full_attention],
    max_position_embeddings: 64, max_window_layers: 2, model_type: qwen2_5_vl_text, num_attention_heads: 4,
    num_hidden_layers: 2, num_key_value_heads: 2, pad_token_id: 0, rms_norm_eps: 1.0e-05, rope_parameters: {
      mrope_section: [2, 1, 1], rope_theta: 10000.0, rope_type: default}, sliding_window: null, use_cache: true,
    use_sliding_window: false, vocab_size: 100}, tie_word_embeddings: false, video_token_id: 176,
  vision_config: {depth: 2, fullatt_block_indexes: [1], hidden_act: silu, hidden_size: 48, in_channels: 3,
    initializer_range: 0.02, intermediate_size: 80, model_type: qwen2_5_vl_vision, num_heads: 4, out_hidden_size: 16,
    patch_size: 2, rope_parameters: {rope_theta: 10000.0, rope_type: axial}, spatial_merge_size: 2,
    temporal_patch_size: 2, tokens_per_second: 4, window_size: 112}, vision_end_token_id: 173, vision_start_token_id: 172}

transformers:
  lm_head.weight: 100x32
  model.embed_tokens.weight: 100x32
  model.layers.{0,1}.input_layernorm.weight: 32
  model.layers.{0,1}.mlp.down_proj.weight: 32x48
  model.layers.{0,1}.mlp.gate_proj.weight: 48x32
  model.layers.{0,1}.mlp.up_proj.weight: 48x32
  model.layers.{0,1}.post_attention_layernorm.weight: 32
  model.layers.{0,1}.self_attn.k_proj.bias: 16
  model.layers.{0,1}.self_attn.k_proj.weight: 16x32
  model.layers.{0,1}.self_attn.o_proj.weight: 32x32
  model.layers.{0,1}.self_attn.q_proj.bias: 32
  model.layers.{0,1}.self_attn.q_proj.weight: 32x32
  model.layers.{0,1}.self_attn.v_proj.bias: 16
  model.layers.{0,1}.self_attn.v_proj.weight: 16x32
  model.norm.weight: 32
  visual.blocks.{0,1}.attn.proj.bias: 48
  visual.blocks.{0,1}.attn.proj.weight: 48x48
  visual.blocks.{0,1}.attn.qkv.bias: 144
  visual.blocks.{0,1}.attn.qkv.weight: 144x48
  visual.blocks.{0,1}.mlp.down_proj.bias: 48
  visual.blocks.{0,1}.mlp.down_proj.weight: 48x80
  visual.blocks.{0,1}.mlp.gate_proj.bias: 80
  visual.blocks.{0,1}.mlp.gate_proj.weight: 80x48
  visual.blocks.{0,1}.mlp.up_proj.bias: 80
  visual.blocks.{0,1}.mlp.up_proj.weight: 80x48
  visual.blocks.{0,1}.norm1.weight: 48
  visual.blocks.{0,1}.norm2.weight: 48
  visual.merger.ln_q.weight: 48
  visual.merger.mlp.0.bias: 192
  visual.merger.mlp.0.weight: 192x192
  visual.merger.mlp.2.bias: 16
  visual.merger.mlp.2.weight: 16x192
  visual.patch_embed.proj.weight: 48x3x2x2x2

megatron at tp=2:
  tensors:
    language_model.decoder.final_layernorm.weight: 32 = norm.weight
    language_model.decoder.layers.mlp.linear_fc1.layer_norm_weight[{0,1}]: 32 = post_attention_layernorm.weight
    language_model.decoder.layers.mlp.linear_fc1.weight[0]: 96x32 = layers.0.mlp.gate_proj.weight + layers.0.mlp.up_proj.weight
    language_model.decoder.layers.mlp.linear_fc1.weight[1]: 96x32 = layers.1.mlp.gate_proj.weight + layers.1.mlp.up_proj.weight
    language_model.decoder.layers.mlp.linear_fc2.weight[0]: 32x48 = layers.0.mlp.down_proj.weight
    language_model.decoder.layers.mlp.linear_fc2.weight[1]: 32x48 = layers.1.mlp.down_proj.weight
    language_model.decoder.layers.self_attention.linear_proj.weight[{0,1}]: 32x32 = o_proj.weight
    language_model.decoder.layers.self_attention.linear_qkv.bias[{0,1}]: 64 = q_proj.bias[0:16] + k_proj.bias[0:8] + v_proj.bias[0:8] + q_proj.bias[16:32] + k_proj.bias[8:16] + v_proj.bias[8:16]
    language_model.decoder.layers.self_attention.linear_qkv.layer_norm_weight[{0,1}]: 32 = input_layernorm.weight
    language_model.decoder.layers.self_attention.linear_qkv.weight[{0,1}]: 64x32 = q_proj.weight[0:16] + k_proj.weight[0:8] + v_proj.weight[0:8] + q_proj.weight[16:32] + k_proj.weight[8:16] + v_proj.weight[8:16]
    language_model.embedding.word_embeddings.weight: 256x32 = embed_tokens.weight + zeros[156]
    language_model.output_layer.weight: 256x32 = lm_head.weight + zeros[156]
    visual.blocks.0.mlp.down_proj.weight: 48x80 = blocks.0.mlp.down_proj.weight
    visual.blocks.0.mlp.gate_proj.weight: 80x48 = blocks.0.mlp.gate_proj.weight
    visual.blocks.0.mlp.up_proj.weight: 80x48 = blocks.0.mlp.up_proj.weight
    visual.blocks.1.mlp.down_proj.weight: 48x80 = blocks.1.mlp.down_proj.weight
    visual.blocks.1.mlp.gate_proj.weight: 80x48 = blocks.1.mlp.gate_proj.weight
    visual.blocks.1.mlp.up_proj.weight: 80x48 = blocks.1.mlp.up_proj.weight
    visual.blocks.{0,1}.attn.proj.bias: 48 = proj.bias
    visual.blocks.{0,1}.attn.proj.weight: 48x48 = proj.weight
    visual.blocks.{0,1}.attn.qkv.bias: 144 = qkv.bias
    visual.blocks.{0,1}.attn.qkv.weight: 144x48 = qkv.weight
    visual.blocks.{0,1}.mlp.down_proj.bias: 48 = down_proj.bias
    visual.blocks.{0,1}.mlp.gate_proj.bias: 80 = gate_proj.bias
    visual.blocks.{0,1}.mlp.up_proj.bias: 80 = up_proj.bias
    visual.blocks.{0,1}.norm1.weight: 48 = norm1.weight
    visual.blocks.{0,1}.norm2.weight: 48 = norm2.weight
    visual.merger.ln_q.weight: 48 = ln_q.weight
    visual.merger.mlp.0.bias: 192 = 0.bias
    visual.merger.mlp.0.weight: 192x192 = 0.weight
    visual.merger.mlp.2.bias: 16 = 2.bias
    visual.merger.mlp.2.weight: 16x192 = 2.weight
    visual.patch_embed.proj.weight: 48x3x2x2x2 = patch_embed.proj.weight
  chunks:
    language_model.decoder.final_layernorm.weight: 1
    language_model.decoder.layers.mlp.linear_fc1.layer_norm_weight: 2x1
    language_model.decoder.layers.mlp.linear_fc1.weight: 2x4x1
    language_model.decoder.layers.mlp.linear_fc2.weight: 2x1x2
    language_model.decoder.layers.self_attention.linear_proj.weight: 2x1x2
    language_model.decoder.layers.self_attention.linear_qkv.bias: 2x2
    language_model.decoder.layers.self_attention.linear_qkv.layer_norm_weight: 2x1
    language_model.decoder.layers.self_attention.linear_qkv.weight: 2x2x1
    language_model.embedding.word_embeddings.weight: 2x1
    language_model.output_layer.weight: 2x1
    visual.blocks.{0,1}.attn.proj.bias: 1
    visual.blocks.{0,1}.attn.proj.weight: 1x1
    visual.blocks.{0,1}.attn.qkv.bias: 1
    visual.blocks.{0,1}.attn.qkv.weight: 1x1
    visual.blocks.{0,1}.mlp.down_proj.bias: 1
    visual.blocks.{0,1}.mlp.down_proj.weight: 1x1
    visual.blocks.{0,1}.mlp.gate_proj.bias: 1
    visual.blocks.{0,1}.mlp.gate_proj.weight: 1x1
    visual.blocks.{0,1}.mlp.up_proj.bias: 1
    visual.blocks.{0,1}.mlp.up_proj.weight: 1x1
    visual.blocks.{0,1}.norm1.weight: 1
    visual.blocks.{0,1}.norm2.weight: 1
    visual.merger.ln_q.weight: 1
    visual.merger.mlp.{0,2}.bias: 1
    visual.merger.mlp.{0,2}.weight: 1x1
    visual.patch_embed.proj.weight: 1x1x1x1x1

state_dict:
  tensors:
    lm_head.weight: 100x32 = lm_head.weight
    model.language_model.embed_tokens.weight: 100x32 = embed_tokens.weight
    model.language_model.layers.{0,1}.input_layernorm.weight: 32 = input_layernorm.weight
    model.language_model.layers.0.mlp.down_proj.weight: 32x48 = layers.0.mlp.down_proj.weight
    model.language_model.layers.0.mlp.gate_proj.weight: 48x32 = layers.0.mlp.gate_proj.weight
    model.language_model.layers.0.mlp.up_proj.weight: 48x32 = layers.0.mlp.up_proj.weight
    model.language_model.layers.{0,1}.post_attention_layernorm.weight: 32 = post_attention_layernorm.weight
    model.language_model.layers.{0,1}.self_attn.k_proj.bias: 16 = k_proj.bias
    model.language_model.layers.{0,1}.self_attn.k_proj.weight: 16x32 = k_proj.weight
    model.language_model.layers.{0,1}.self_attn.o_proj.weight: 32x32 = o_proj.weight
    model.language_model.layers.{0,1}.self_attn.q_proj.bias: 32 = q_proj.bias
    model.language_model.layers.{0,1}.self_attn.q_proj.weight: 32x32 = q_proj.weight
    model.language_model.layers.{0,1}.self_attn.v_proj.bias: 16 = v_proj.bias
    model.language_model.layers.{0,1}.self_attn.v_proj.weight: 16x32 = v_proj.weight
    model.language_model.layers.1.mlp.down_proj.weight: 32x48 = layers.1.mlp.down_proj.weight
    model.language_model.layers.1.mlp.gate_proj.weight: 48x32 = layers.1.mlp.gate_proj.weight
    model.language_model.layers.1.mlp.up_proj.weight: 48x32 = layers.1.mlp.up_proj.weight
    model.language_model.norm.weight: 32 = norm.weight
    model.visual.blocks.{0,1}.attn.proj.bias: 48 = proj.bias
    model.visual.blocks.{0,1}.attn.proj.weight: 48x48 = proj.weight
    model.visual.blocks.{0,1}.attn.qkv.bias: 144 = qkv.bias
    model.visual.blocks.{0,1}.attn.qkv.weight: 144x48 = qkv.weight
    model.visual.blocks.{0,1}.mlp.down_proj.bias: 48 = down_proj.bias
    model.visual.blocks.0.mlp.down_proj.weight: 48x80 = blocks.0.mlp.down_proj.weight
    model.visual.blocks.{0,1}.mlp.gate_proj.bias: 80 = gate_proj.bias
    model.visual.blocks.0.mlp.gate_proj.weight: 80x48 = blocks.0.mlp.gate_proj.weight
    model.visual.blocks.{0,1}.mlp.up_proj.bias: 80 = up_proj.bias
    model.visual.blocks.0.mlp.up_proj.weight: 80x48 = blocks.0.mlp.up_proj.weight
    model.visual.blocks.{0,1}.norm1.weight: 48 = norm1.weight
    model.visual.blocks.{0,1}.norm2.weight: 48 = norm2.weight
    model.visual.blocks.1.mlp.down_proj.weight: 48x80 = blocks.1.mlp.down_proj.weight
    model.visual.blocks.1.mlp.gate_proj.weight: 80x48 = blocks.1.mlp.gate_proj.weight
    model.visual.blocks.1.mlp.up_proj.weight: 80x48 = blocks.1.mlp.up_proj.weight
    model.visual.merger.ln_q.weight: 48 = ln_q.weight
    model.visual.merger.mlp.0.bias: 192 = 0.bias
    model.visual.merger.mlp.0.weight: 192x192 = 0.weight
    model.visual.merger.mlp.2.bias: 16 = 2.bias
    model.visual.merger.mlp.2.weight: 16x192 = 2.weight
    model.visual.patch_embed.proj.weight: 48x3x2x2x2 = patch_embed.proj.weight

vllm-0.32, vllm-0.35, vllm-0.36 at tp=2:
  tensors:
    language_model.lm_head.weight:
      0: 64x32 = lm_head.weight[0:64]
      1: 64x32 = lm_head.weight[64:100] + zeros[28]
    language_model.model.embed_tokens.weight:
      0: 64x32 = embed_tokens.weight[0:64]
      1: 64x32 = embed_tokens.weight[64:100] + zeros[28]
    language_model.model.layers.{0,1}.input_layernorm.weight: 32 = input_layernorm.weight
    language_model.model.layers.0.mlp.down_proj.weight:
      0: 32x24 = layers.0.mlp.down_proj.weight[:, 0:24]
      1: 32x24 = layers.0.mlp.down_proj.weight[:, 24:48]
    language_model.model.layers.0.mlp.gate_up_proj.weight:
      0: 48x32 = layers.0.mlp.gate_proj.weight[0:24] + layers.0.mlp.up_proj.weight[0:24]
      1: 48x32 = layers.0.mlp.gate_proj.weight[24:48] + layers.0.mlp.up_proj.weight[24:48]
    language_model.model.layers.{0,1}.post_attention_layernorm.weight: 32 = post_attention_layernorm.weight
    language_model.model.layers.{0,1}.self_attn.attn._k_scale: scalar = 1
    language_model.model.layers.{0,1}.self_attn.attn._prob_scale: scalar = 1
    language_model.model.layers.{0,1}.self_attn.attn._q_scale: scalar = 1
    language_model.model.layers.{0,1}.self_attn.attn._v_scale: scalar = 1
    language_model.model.layers.{0,1}.self_attn.o_proj.weight:
      0: 32x16 = o_proj.weight[:, 0:16]
      1: 32x16 = o_proj.weight[:, 16:32]
    language_model.model.layers.{0,1}.self_attn.qkv_proj.bias:
      0: 32 = q_proj.bias[0:16] + k_proj.bias[0:8] + v_proj.bias[0:8]
      1: 32 = q_proj.bias[16:32] + k_proj.bias[8:16] + v_proj.bias[8:16]
    language_model.model.layers.{0,1}.self_attn.qkv_proj.weight:
      0: 32x32 = q_proj.weight[0:16] + k_proj.weight[0:8] + v_proj.weight[0:8]
      1: 32x32 = q_proj.weight[16:32] + k_proj.weight[8:16] + v_proj.weight[8:16]
    language_model.model.layers.1.mlp.down_proj.weight:
      0: 32x24 = layers.1.mlp.down_proj.weight[:, 0:24]
      1: 32x24 = layers.1.mlp.down_proj.weight[:, 24:48]
    language_model.model.layers.1.mlp.gate_up_proj.weight:
      0: 48x32 = layers.1.mlp.gate_proj.weight[0:24] + layers.1.mlp.up_proj.weight[0:24]
      1: 48x32 = layers.1.mlp.gate_proj.weight[24:48] + layers.1.mlp.up_proj.weight[24:48]
    language_model.model.norm.weight: 32 = norm.weight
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
    visual.blocks.{0,1}.mlp.down_proj.bias: 48 = down_proj.bias
    visual.blocks.0.mlp.down_proj.weight:
      0: 48x40 = blocks.0.mlp.down_proj.weight[:, 0:40]
      1: 48x40 = blocks.0.mlp.down_proj.weight[:, 40:80]
    visual.blocks.{0,1}.mlp.gate_up_proj.bias:
      0: 80 = gate_proj.bias[0:40] + up_proj.bias[0:40]
      1: 80 = gate_proj.bias[40:80] + up_proj.bias[40:80]
    visual.blocks.0.mlp.gate_up_proj.weight:
      0: 80x48 = blocks.0.mlp.gate_proj.weight[0:40] + blocks.0.mlp.up_proj.weight[0:40]
      1: 80x48 = blocks.0.mlp.gate_proj.weight[40:80] + blocks.0.mlp.up_proj.weight[40:80]
    visual.blocks.{0,1}.norm1.weight: 48 = norm1.weight
    visual.blocks.{0,1}.norm2.weight: 48 = norm2.weight
    visual.blocks.1.mlp.down_proj.weight:
      0: 48x40 = blocks.1.mlp.down_proj.weight[:, 0:40]
      1: 48x40 = blocks.1.mlp.down_proj.weight[:, 40:80]
    visual.blocks.1.mlp.gate_up_proj.weight:
      0: 80x48 = blocks.1.mlp.gate_proj.weight[0:40] + blocks.1.mlp.up_proj.weight[0:40]
      1: 80x48 = blocks.1.mlp.gate_proj.weight[40:80] + blocks.1.mlp.up_proj.weight[40:80]
    visual.merger.ln_q.weight: 48 = ln_q.weight
    visual.merger.mlp.0.bias:
      0: 96 = 0.bias[0:96]
      1: 96 = 0.bias[96:192]
    visual.merger.mlp.0.weight:
      0: 96x192 = 0.weight[0:96]
      1: 96x192 = 0.weight[96:192]
    visual.merger.mlp.2.bias: 16 = 2.bias
    visual.merger.mlp.2.weight:
      0: 16x96 = 2.weight[:, 0:96]
      1: 16x96 = 2.weight[:, 96:192]
    visual.patch_embed.proj.weight: 48x3x2x2x2 = patch_embed.proj.weight

vllm-0.32 at tp=2 pp=2:
  like: vllm-0.32 tp=2
  tensors: {}
  stages:
    language_model.lm_head.weight: 1
    language_model.model.embed_tokens.weight: 0
    language_model.model.layers.0.: 0
    language_model.model.layers.1.: 1
    language_model.model.norm.weight: 1
    visual.blocks.{0,1}.: 0 1
    visual.merger.ln_q.weight: 0 1
    visual.merger.mlp.{0,2}.: 0 1
    visual.patch_embed.proj.weight: 0 1

vllm-0.35, vllm-0.36 at tp=2 pp=2:
  like: vllm-0.32 tp=2
  tensors: {}
  stages:
    language_model.lm_head.weight: 1
    language_model.model.embed_tokens.weight: 0
    language_model.model.layers.0.: 0
    language_model.model.layers.1.: 1
    language_model.model.norm.weight: 1
    visual.blocks.{0,1}.: 0
    visual.merger.ln_q.weight: 0
    visual.merger.mlp.{0,2}.: 0
    visual.patch_embed.proj.weight: 0
