# Made by `make golden` with the real frameworks. See ../notation.py.
config: {architectures: [Qwen3VLForConditionalGeneration], dtype: float32, image_token_id: 175, model_type: qwen3_vl,
  text_config: {attention_bias: false, attention_dropout: 0.0, head_dim: 8, hidden_act: silu, hidden_size: 16,
    initializer_range: 0.02, intermediate_size: 48, max_position_embeddings: 64, model_type: qwen3_vl_text,
    num_attention_heads: 4, num_hidden_layers: 2, num_key_value_heads: 2, pad_token_id: 0, rms_norm_eps: 1.0e-06,
    rope_parameters: {rope_theta: 500000.0, rope_type: default}, use_cache: true, vocab_size: 100},
  tie_word_embeddings: false, video_token_id: 176, vision_config: {deepstack_visual_indexes: [1],
    depth: 2, hidden_act: gelu_pytorch_tanh, hidden_size: 48, in_channels: 3, initializer_range: 0.02,
    intermediate_size: 80, model_type: qwen3_vl_vision, num_heads: 4, num_position_embeddings: 16,
    out_hidden_size: 16, patch_size: 2, rope_parameters: {rope_theta: 10000.0, rope_type: axial},
    spatial_merge_size: 2, temporal_patch_size: 2}, vision_end_token_id: 173, vision_start_token_id: 172}

transformers:
  lm_head.weight: 100x16
  model.language_model.embed_tokens.weight: 100x16
  model.language_model.layers.{0,1}.input_layernorm.weight: 16
  model.language_model.layers.{0,1}.mlp.down_proj.weight: 16x48
  model.language_model.layers.{0,1}.mlp.gate_proj.weight: 48x16
  model.language_model.layers.{0,1}.mlp.up_proj.weight: 48x16
  model.language_model.layers.{0,1}.post_attention_layernorm.weight: 16
  model.language_model.layers.{0,1}.self_attn.k_norm.weight: 8
  model.language_model.layers.{0,1}.self_attn.k_proj.weight: 16x16
  model.language_model.layers.{0,1}.self_attn.o_proj.weight: 16x32
  model.language_model.layers.{0,1}.self_attn.q_norm.weight: 8
  model.language_model.layers.{0,1}.self_attn.q_proj.weight: 32x16
  model.language_model.layers.{0,1}.self_attn.v_proj.weight: 16x16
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
  model.visual.deepstack_merger_list.0.linear_fc1.bias: 192
  model.visual.deepstack_merger_list.0.linear_fc1.weight: 192x192
  model.visual.deepstack_merger_list.0.linear_fc2.bias: 16
  model.visual.deepstack_merger_list.0.linear_fc2.weight: 16x192
  model.visual.deepstack_merger_list.0.norm.bias: 192
  model.visual.deepstack_merger_list.0.norm.weight: 192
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
    language_model.decoder.final_layernorm.weight: 16 = language_model.norm.weight
    language_model.decoder.layers.mlp.linear_fc1.layer_norm_weight[{0,1}]: 16 = post_attention_layernorm.weight
    language_model.decoder.layers.mlp.linear_fc1.weight[{0,1}]: 96x16 = gate_proj.weight + up_proj.weight
    language_model.decoder.layers.mlp.linear_fc2.weight[{0,1}]: 16x48 = down_proj.weight
    language_model.decoder.layers.self_attention.k_layernorm.weight[{0,1}]: 8 = k_norm.weight
    language_model.decoder.layers.self_attention.linear_proj.weight[{0,1}]: 16x32 = o_proj.weight
    language_model.decoder.layers.self_attention.linear_qkv.layer_norm_weight[{0,1}]: 16 = input_layernorm.weight
    language_model.decoder.layers.self_attention.linear_qkv.weight[{0,1}]: 64x16 = q_proj.weight[0:16] + k_proj.weight[0:8] + v_proj.weight[0:8] + q_proj.weight[16:32] + k_proj.weight[8:16] + v_proj.weight[8:16]
    language_model.decoder.layers.self_attention.q_layernorm.weight[{0,1}]: 8 = q_norm.weight
    language_model.embedding.word_embeddings.weight: 256x16 = embed_tokens.weight + zeros[156]
    language_model.output_layer.weight: 256x16 = lm_head.weight + zeros[156]
    vision_model.decoder.deepstack_merger_list.linear_fc1.bias: 1x192 = 0.linear_fc1.bias
    vision_model.decoder.deepstack_merger_list.linear_fc1.weight: 1x192x192 = 0.linear_fc1.weight
    vision_model.decoder.deepstack_merger_list.linear_fc2.bias: 1x16 = 0.linear_fc2.bias
    vision_model.decoder.deepstack_merger_list.linear_fc2.weight: 1x16x192 = 0.linear_fc2.weight
    vision_model.decoder.deepstack_merger_list.patch_norm.bias: 1x192 = 0.norm.bias
    vision_model.decoder.deepstack_merger_list.patch_norm.weight: 1x192 = 0.norm.weight
    vision_model.decoder.layers.mlp.linear_fc1.bias[0]: 80 = mlp.linear_fc1.bias
    vision_model.decoder.layers.mlp.linear_fc1.bias[1]: 80 = linear_fc1.bias
    vision_model.decoder.layers.mlp.linear_fc1.layer_norm_bias[{0,1}]: 48 = norm2.bias
    vision_model.decoder.layers.mlp.linear_fc1.layer_norm_weight[{0,1}]: 48 = norm2.weight
    vision_model.decoder.layers.mlp.linear_fc1.weight[0]: 80x48 = mlp.linear_fc1.weight
    vision_model.decoder.layers.mlp.linear_fc1.weight[1]: 80x48 = linear_fc1.weight
    vision_model.decoder.layers.mlp.linear_fc2.bias[0]: 48 = mlp.linear_fc2.bias
    vision_model.decoder.layers.mlp.linear_fc2.bias[1]: 48 = linear_fc2.bias
    vision_model.decoder.layers.mlp.linear_fc2.weight[0]: 48x80 = mlp.linear_fc2.weight
    vision_model.decoder.layers.mlp.linear_fc2.weight[1]: 48x80 = linear_fc2.weight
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
    vision_model.merger.patch_norm.bias: 48 = merger.norm.bias
    vision_model.merger.patch_norm.weight: 48 = merger.norm.weight
    vision_model.patch_embed.proj.bias: 48 = patch_embed.proj.bias
    vision_model.patch_embed.proj.weight: 48x3x2x2x2 = patch_embed.proj.weight
    vision_model.pos_embed.weight: 16x48 = pos_embed.weight
  chunks:
    language_model.decoder.final_layernorm.weight: 1
    language_model.decoder.layers.mlp.linear_fc1.layer_norm_weight: 2x1
    language_model.decoder.layers.mlp.linear_fc1.weight: 2x4x1
    language_model.decoder.layers.mlp.linear_fc2.weight: 2x1x2
    language_model.decoder.layers.self_attention.k_layernorm.weight: 2x1
    language_model.decoder.layers.self_attention.linear_proj.weight: 2x1x2
    language_model.decoder.layers.self_attention.linear_qkv.layer_norm_weight: 2x1
    language_model.decoder.layers.self_attention.linear_qkv.weight: 2x2x1
    language_model.decoder.layers.self_attention.q_layernorm.weight: 2x1
    language_model.embedding.word_embeddings.weight: 2x1
    language_model.output_layer.weight: 2x1
    vision_model.decoder.deepstack_merger_list.linear_fc1.bias: 1x2
    vision_model.decoder.deepstack_merger_list.linear_fc1.weight: 1x2x1
    vision_model.decoder.deepstack_merger_list.linear_fc2.bias: 1x1
    vision_model.decoder.deepstack_merger_list.linear_fc2.weight: 1x1x2
    vision_model.decoder.deepstack_merger_list.patch_norm.bias: 1x1
    vision_model.decoder.deepstack_merger_list.patch_norm.weight: 1x1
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

vllm-0.32, vllm-0.35, vllm-0.36 at tp=2:
  tensors:
    language_model.lm_head.weight:
      0: 64x16 = lm_head.weight[0:64]
      1: 64x16 = lm_head.weight[64:100] + zeros[28]
    language_model.model.embed_tokens.weight:
      0: 64x16 = embed_tokens.weight[0:64]
      1: 64x16 = embed_tokens.weight[64:100] + zeros[28]
    language_model.model.layers.{0,1}.input_layernorm.weight: 16 = input_layernorm.weight
    language_model.model.layers.{0,1}.mlp.down_proj.weight:
      0: 16x24 = down_proj.weight[:, 0:24]
      1: 16x24 = down_proj.weight[:, 24:48]
    language_model.model.layers.{0,1}.mlp.gate_up_proj.weight:
      0: 48x16 = gate_proj.weight[0:24] + up_proj.weight[0:24]
      1: 48x16 = gate_proj.weight[24:48] + up_proj.weight[24:48]
    language_model.model.layers.{0,1}.post_attention_layernorm.weight: 16 = post_attention_layernorm.weight
    language_model.model.layers.{0,1}.self_attn.attn._k_scale: scalar = 1
    language_model.model.layers.{0,1}.self_attn.attn._prob_scale: scalar = 1
    language_model.model.layers.{0,1}.self_attn.attn._q_scale: scalar = 1
    language_model.model.layers.{0,1}.self_attn.attn._v_scale: scalar = 1
    language_model.model.layers.{0,1}.self_attn.k_norm.weight: 8 = k_norm.weight
    language_model.model.layers.{0,1}.self_attn.o_proj.weight:
      0: 16x16 = o_proj.weight[:, 0:16]
      1: 16x16 = o_proj.weight[:, 16:32]
    language_model.model.layers.{0,1}.self_attn.q_norm.weight: 8 = q_norm.weight
    language_model.model.layers.{0,1}.self_attn.qkv_proj.weight:
      0: 32x16 = q_proj.weight[0:16] + k_proj.weight[0:8] + v_proj.weight[0:8]
      1: 32x16 = q_proj.weight[16:32] + k_proj.weight[8:16] + v_proj.weight[8:16]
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
    visual.blocks.0.mlp.linear_fc1.bias:
      0: 40 = mlp.linear_fc1.bias[0:40]
      1: 40 = mlp.linear_fc1.bias[40:80]
    visual.blocks.0.mlp.linear_fc1.weight:
      0: 40x48 = mlp.linear_fc1.weight[0:40]
      1: 40x48 = mlp.linear_fc1.weight[40:80]
    visual.blocks.0.mlp.linear_fc2.bias: 48 = mlp.linear_fc2.bias
    visual.blocks.0.mlp.linear_fc2.weight:
      0: 48x40 = mlp.linear_fc2.weight[:, 0:40]
      1: 48x40 = mlp.linear_fc2.weight[:, 40:80]
    visual.blocks.{0,1}.norm1.bias: 48 = norm1.bias
    visual.blocks.{0,1}.norm1.weight: 48 = norm1.weight
    visual.blocks.{0,1}.norm2.bias: 48 = norm2.bias
    visual.blocks.{0,1}.norm2.weight: 48 = norm2.weight
    visual.blocks.1.mlp.linear_fc1.bias:
      0: 40 = linear_fc1.bias[0:40]
      1: 40 = linear_fc1.bias[40:80]
    visual.blocks.1.mlp.linear_fc1.weight:
      0: 40x48 = linear_fc1.weight[0:40]
      1: 40x48 = linear_fc1.weight[40:80]
    visual.blocks.1.mlp.linear_fc2.bias: 48 = linear_fc2.bias
    visual.blocks.1.mlp.linear_fc2.weight:
      0: 48x40 = linear_fc2.weight[:, 0:40]
      1: 48x40 = linear_fc2.weight[:, 40:80]
    visual.deepstack_merger_list.0.linear_fc1.bias:
      0: 96 = 0.linear_fc1.bias[0:96]
      1: 96 = 0.linear_fc1.bias[96:192]
    visual.deepstack_merger_list.0.linear_fc1.weight:
      0: 96x192 = 0.linear_fc1.weight[0:96]
      1: 96x192 = 0.linear_fc1.weight[96:192]
    visual.deepstack_merger_list.0.linear_fc2.bias: 16 = 0.linear_fc2.bias
    visual.deepstack_merger_list.0.linear_fc2.weight:
      0: 16x96 = 0.linear_fc2.weight[:, 0:96]
      1: 16x96 = 0.linear_fc2.weight[:, 96:192]
    visual.deepstack_merger_list.0.norm.bias: 192 = norm.bias
    visual.deepstack_merger_list.0.norm.weight: 192 = norm.weight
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
    visual.merger.norm.bias: 48 = merger.norm.bias
    visual.merger.norm.weight: 48 = merger.norm.weight
    visual.patch_embed.proj.bias: 48 = patch_embed.proj.bias
    visual.patch_embed.proj.weight: 48x3x2x2x2 = patch_embed.proj.weight
    visual.pos_embed.weight: 16x48 = pos_embed.weight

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
    visual.deepstack_merger_list.0.: 0 1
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
    language_model.model.layers.0.: 0
    language_model.model.layers.1.: 1
    language_model.model.norm.weight: 1
    visual.blocks.{0,1}.: 0
    visual.deepstack_merger_list.0.: 0
    visual.merger.linear_fc1.bias: 0
    visual.merger.linear_fc1.weight: 0
    visual.merger.linear_fc2.bias: 0
    visual.merger.linear_fc2.weight: 0
    visual.merger.norm.bias: 0
    visual.merger.norm.weight: 0
    visual.patch_embed.proj.bias: 0
    visual.patch_embed.proj.weight: 0
    visual.pos_embed.weight: 0
