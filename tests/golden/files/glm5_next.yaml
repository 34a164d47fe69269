# Made by `make golden` with the real frameworks. See ../notation.py.
config: {architectures: [Glm5NextForConditionalGeneration], dtype: float32, image_end_token_id: 151, image_start_token_id: 150,
  image_token_id: 174, model_type: glm5_next, text_config: {attention_bias: false, attention_dropout: 0.0,
    bos_token_id: 1, eos_token_id: 2, hc_eps: 1.0e-06, hc_mult: 4, hc_sinkhorn_iters: 20, head_dim: 0,
    hidden_act: silu, hidden_size: 16, index_head_dim: 8, index_kpool: 2, index_kpool_always_select_tail: true,
    index_n_heads: 4, index_topk: 8, indexer_types: [full, full], initializer_range: 0.02, intermediate_size: 48,
    kv_lora_rank: 10, layer_types: [linear_attention, indexed_attention], linear_conv_kernel_dim: 4,
    linear_head_dim: 6, linear_lower_bound: -5.0, linear_num_heads: 4, max_position_embeddings: 64,
    mlp_layer_types: [dense, sparse], model_type: glm5_next_text, moe_intermediate_size: 12, n_group: 1,
    n_routed_experts: 4, n_shared_experts: 1, norm_topk_prob: true, num_attention_heads: 4, num_experts_per_tok: 2,
    num_hidden_layers: 2, num_key_value_heads: 4, output_router_logits: false, pad_token_id: 0, q_lora_rank: 14,
    qk_head_dim: 20, qk_nope_head_dim: 12, qk_rope_head_dim: 0, rms_norm_eps: 1.0e-05, routed_scaling_factor: 2.5,
    router_aux_loss_coef: 0.001, swiglu_limit: 10.0, tie_word_embeddings: false, topk_group: 1, use_cache: true,
    v_head_dim: 14, vocab_size: 100}, tie_word_embeddings: false, video_end_token_id: 153, video_start_token_id: 152,
  video_token_id: 175, vision_config: {attention_bias: true, attention_dropout: 0.0, depth: 1, hidden_act: silu,
    hidden_size: 48, image_size: 336, in_channels: 3, initializer_range: 0.02, intermediate_size: 80,
    model_type: glm5_next_vision, num_heads: 4, out_hidden_size: 16, patch_size: 2, projection_intermediate_size: 96,
    rms_norm_eps: 1.0e-05, rope_parameters: {rope_theta: 10000.0, rope_type: axial}, spatial_merge_size: 2,
    swiglu_limit: 10.0, temporal_patch_size: 2}}

transformers:
  lm_head.weight: 100x16
  model.language_model.embed_tokens.weight: 100x16
  model.language_model.layers.{0,1}.hc_attn_base: 24
  model.language_model.layers.{0,1}.hc_attn_fn: 24x64
  model.language_model.layers.{0,1}.hc_attn_scale: 3
  model.language_model.layers.{0,1}.hc_ffn_base: 24
  model.language_model.layers.{0,1}.hc_ffn_fn: 24x64
  model.language_model.layers.{0,1}.hc_ffn_scale: 3
  model.language_model.layers.{0,1}.input_layernorm.weight: 16
  model.language_model.layers.0.mlp.down_proj.weight: 16x48
  model.language_model.layers.0.mlp.gate_proj.weight: 48x16
  model.language_model.layers.0.mlp.up_proj.weight: 48x16
  model.language_model.layers.{0,1}.post_attention_layernorm.weight: 16
  model.language_model.layers.0.self_attn.A_log: 4
  model.language_model.layers.0.self_attn.b_proj.weight: 4x16
  model.language_model.layers.0.self_attn.dt_bias: 24
  model.language_model.layers.0.self_attn.f_a_proj.weight: 6x16
  model.language_model.layers.0.self_attn.f_b_proj.weight: 24x6
  model.language_model.layers.0.self_attn.g_a_proj.weight: 6x16
  model.language_model.layers.0.self_attn.g_b_proj.weight: 24x6
  model.language_model.layers.0.self_attn.k_conv1d.weight: 24x1x4
  model.language_model.layers.0.self_attn.k_proj.weight: 24x16
  model.language_model.layers.0.self_attn.o_norm.weight: 6
  model.language_model.layers.0.self_attn.o_proj.weight: 16x24
  model.language_model.layers.0.self_attn.q_conv1d.weight: 24x1x4
  model.language_model.layers.0.self_attn.q_proj.weight: 24x16
  model.language_model.layers.0.self_attn.v_conv1d.weight: 24x1x4
  model.language_model.layers.0.self_attn.v_proj.weight: 24x16
  model.language_model.layers.1.mlp.experts.{0,1,2,3}.down_proj.weight: 16x12
  model.language_model.layers.1.mlp.experts.{0,1,2,3}.gate_proj.weight: 12x16
  model.language_model.layers.1.mlp.experts.{0,1,2,3}.up_proj.weight: 12x16
  model.language_model.layers.1.mlp.gate.e_score_correction_bias: 4
  model.language_model.layers.1.mlp.gate.weight: 4x16
  model.language_model.layers.1.mlp.shared_experts.down_proj.weight: 16x12
  model.language_model.layers.1.mlp.shared_experts.gate_proj.weight: 12x16
  model.language_model.layers.1.mlp.shared_experts.up_proj.weight: 12x16
  model.language_model.layers.1.self_attn.indexer.index_kpool_compress_ape: 2x8
  model.language_model.layers.1.self_attn.indexer.index_kpool_compress_gate: 8x16
  model.language_model.layers.1.self_attn.indexer.k_norm.bias: 8
  model.language_model.layers.1.self_attn.indexer.k_norm.weight: 8
  model.language_model.layers.1.self_attn.indexer.weights_proj.weight: 4x16
  model.language_model.layers.1.self_attn.indexer.wk.weight: 8x16
  model.language_model.layers.1.self_attn.indexer.wq_b.weight: 32x14
  model.language_model.layers.1.self_attn.kv_a_layernorm.weight: 10
  model.language_model.layers.1.self_attn.kv_a_proj_with_mqa.weight: 10x16
  model.language_model.layers.1.self_attn.kv_b_proj.weight: 104x10
  model.language_model.layers.1.self_attn.o_proj.weight: 16x56
  model.language_model.layers.1.self_attn.q_a_layernorm.weight: 14
  model.language_model.layers.1.self_attn.q_a_proj.weight: 14x16
  model.language_model.layers.1.self_attn.q_b_proj.weight: 48x14
  model.language_model.norm.weight: 16
  model.visual.blocks.0.attn.k_norm.weight: 12
  model.visual.blocks.0.attn.proj.bias: 48
  model.visual.blocks.0.attn.proj.weight: 48x48
  model.visual.blocks.0.attn.q_norm.weight: 12
  model.visual.blocks.0.attn.qkv.bias: 144
  model.visual.blocks.0.attn.qkv.weight: 144x48
  model.visual.blocks.0.mlp.down_proj.bias: 48
  model.visual.blocks.0.mlp.down_proj.weight: 48x80
  model.visual.blocks.0.mlp.gate_proj.bias: 80
  model.visual.blocks.0.mlp.gate_proj.weight: 80x48
  model.visual.blocks.0.mlp.up_proj.bias: 80
  model.visual.blocks.0.mlp.up_proj.weight: 80x48
  model.visual.blocks.0.norm1.weight: 48
  model.visual.blocks.0.norm2.weight: 48
  model.visual.downsample.bias: 16
  model.visual.downsample.weight: 16x48x2x2
  model.visual.merger.down_proj.weight: 16x96
  model.visual.merger.gate_proj.weight: 96x16
  model.visual.merger.post_projection_norm.bias: 16
  model.visual.merger.post_projection_norm.weight: 16
  model.visual.merger.proj.weight: 16x16
  model.visual.merger.up_proj.weight: 96x16
  model.visual.patch_embed.proj.bias: 48
  model.visual.patch_embed.proj.weight: 48x3x2x2x2
  model.visual.post_layernorm.weight: 48

state_dict:
  tensors:
    lm_head.weight: 100x16 = lm_head.weight
    model.language_model.embed_tokens.weight: 100x16 = embed_tokens.weight
    model.language_model.layers.0.attn_hc.base: 24 = 0.hc_attn_base
    model.language_model.layers.0.attn_hc.fn: 24x64 = 0.hc_attn_fn
    model.language_model.layers.0.attn_hc.scale: 3 = 0.hc_attn_scale
    model.language_model.layers.0.ffn_hc.base: 24 = 0.hc_ffn_base
    model.language_model.layers.0.ffn_hc.fn: 24x64 = 0.hc_ffn_fn
    model.language_model.layers.0.ffn_hc.scale: 3 = 0.hc_ffn_scale
    model.language_model.layers.{0,1}.input_layernorm.weight: 16 = input_layernorm.weight
    model.language_model.layers.0.mlp.down_proj.weight: 16x48 = layers.0.mlp.down_proj.weight
    model.language_model.layers.0.mlp.gate_proj.weight: 48x16 = layers.0.mlp.gate_proj.weight
    model.language_model.layers.0.mlp.up_proj.weight: 48x16 = layers.0.mlp.up_proj.weight
    model.language_model.layers.{0,1}.post_attention_layernorm.weight: 16 = post_attention_layernorm.weight
    model.language_model.layers.0.self_attn.b_proj.weight: 4x16 = b_proj.weight
    model.language_model.layers.0.self_attn.conv1d.weight: 72x1x4 = q_conv1d.weight + k_conv1d.weight + v_conv1d.weight
    model.language_model.layers.0.self_attn.forget_gate.A_log: 4 = self_attn.A_log
    model.language_model.layers.0.self_attn.forget_gate.dt_bias: 24 = self_attn.dt_bias
    model.language_model.layers.0.self_attn.forget_gate.f_a_proj.weight: 6x16 = f_a_proj.weight
    model.language_model.layers.0.self_attn.forget_gate.f_b_proj.weight: 24x6 = f_b_proj.weight
    model.language_model.layers.0.self_attn.g_a_proj.weight: 6x16 = g_a_proj.weight
    model.language_model.layers.0.self_attn.g_b_proj.weight: 24x6 = g_b_proj.weight
    model.language_model.layers.0.self_attn.k_proj.weight: 24x16 = k_proj.weight
    model.language_model.layers.0.self_attn.o_norm.weight: 6 = o_norm.weight
    model.language_model.layers.0.self_attn.o_proj.weight: 16x24 = o_proj.weight
    model.language_model.layers.0.self_attn.q_proj.weight: 24x16 = q_proj.weight
    model.language_model.layers.0.self_attn.v_proj.weight: 24x16 = v_proj.weight
    model.language_model.layers.1.attn_hc.base: 24 = 1.hc_attn_base
    model.language_model.layers.1.attn_hc.fn: 24x64 = 1.hc_attn_fn
    model.language_model.layers.1.attn_hc.scale: 3 = 1.hc_attn_scale
    model.language_model.layers.1.ffn_hc.base: 24 = 1.hc_ffn_base
    model.language_model.layers.1.ffn_hc.fn: 24x64 = 1.hc_ffn_fn
    model.language_model.layers.1.ffn_hc.scale: 3 = 1.hc_ffn_scale
    model.language_model.layers.1.mlp.experts.down_proj[{0,1,2,3}]: 16x12 = down_proj.weight
    model.language_model.layers.1.mlp.experts.gate_up_proj[{0,1,2,3}]: 24x16 = gate_proj.weight + up_proj.weight
    model.language_model.layers.1.mlp.gate.e_score_correction_bias: 4 = gate.e_score_correction_bias
    model.language_model.layers.1.mlp.gate.weight: 4x16 = gate.weight
    model.language_model.layers.1.mlp.shared_experts.down_proj.weight: 16x12 = shared_experts.down_proj.weight
    model.language_model.layers.1.mlp.shared_experts.gate_proj.weight: 12x16 = shared_experts.gate_proj.weight
    model.language_model.layers.1.mlp.shared_experts.up_proj.weight: 12x16 = shared_experts.up_proj.weight
    model.language_model.layers.1.self_attn.indexer.index_kpool_compress_ape: 2x8 = indexer.index_kpool_compress_ape
    model.language_model.layers.1.self_attn.indexer.index_kpool_compress_gate: 8x16 = indexer.index_kpool_compress_gate
    model.language_model.layers.1.self_attn.indexer.k_norm.bias: 8 = k_norm.bias
    model.language_model.layers.1.self_attn.indexer.k_norm.weight: 8 = k_norm.weight
    model.language_model.layers.1.self_attn.indexer.weights_proj.weight: 4x16 = weights_proj.weight
    model.language_model.layers.1.self_attn.indexer.wk.weight: 8x16 = wk.weight
    model.language_model.layers.1.self_attn.indexer.wq_b.weight: 32x14 = wq_b.weight
    model.language_model.layers.1.self_attn.kv_a_layernorm.weight: 10 = kv_a_layernorm.weight
    model.language_model.layers.1.self_attn.kv_a_proj_with_mqa.weight: 10x16 = kv_a_proj_with_mqa.weight
    model.language_model.layers.1.self_attn.kv_b_proj.weight: 104x10 = kv_b_proj.weight
    model.language_model.layers.1.self_attn.o_proj.weight: 16x56 = o_proj.weight
    model.language_model.layers.1.self_attn.q_a_layernorm.weight: 14 = q_a_layernorm.weight
    model.language_model.layers.1.self_attn.q_a_proj.weight: 14x16 = q_a_proj.weight
    model.language_model.layers.1.self_attn.q_b_proj.weight: 48x14 = q_b_proj.weight
    model.language_model.norm.weight: 16 = norm.weight
    model.visual.blocks.0.attn.k_norm.weight: 12 = k_norm.weight
    model.visual.blocks.0.attn.proj.bias: 48 = proj.bias
    model.visual.blocks.0.attn.proj.weight: 48x48 = proj.weight
    model.visual.blocks.0.attn.q_norm.weight: 12 = q_norm.weight
    model.visual.blocks.0.attn.qkv.bias: 144 = qkv.bias
    model.visual.blocks.0.attn.qkv.weight: 144x48 = qkv.weight
    model.visual.blocks.0.mlp.down_proj.bias: 48 = down_proj.bias
    model.visual.blocks.0.mlp.down_proj.weight: 48x80 = blocks.0.mlp.down_proj.weight
    model.visual.blocks.0.mlp.gate_proj.bias: 80 = gate_proj.bias
    model.visual.blocks.0.mlp.gate_proj.weight: 80x48 = blocks.0.mlp.gate_proj.weight
    model.visual.blocks.0.mlp.up_proj.bias: 80 = up_proj.bias
    model.visual.blocks.0.mlp.up_proj.weight: 80x48 = blocks.0.mlp.up_proj.weight
    model.visual.blocks.0.norm1.weight: 48 = norm1.weight
    model.visual.blocks.0.norm2.weight: 48 = norm2.weight
    model.visual.downsample.bias: 16 = downsample.bias
    model.visual.downsample.weight: 16x48x2x2 = downsample.weight
    model.visual.merger.down_proj.weight: 16x96 = merger.down_proj.weight
    model.visual.merger.gate_proj.weight: 96x16 = merger.gate_proj.weight
    model.visual.merger.post_projection_norm.bias: 16 = post_projection_norm.bias
    model.visual.merger.post_projection_norm.weight: 16 = post_projection_norm.weight
    model.visual.merger.proj.weight: 16x16 = merger.proj.weight
    model.visual.merger.up_proj.weight: 96x16 = merger.up_proj.weight
    model.visual.patch_embed.proj.bias: 48 = patch_embed.proj.bias
    model.visual.patch_embed.proj.weight: 48x3x2x2x2 = patch_embed.proj.weight
    model.visual.post_layernorm.weight: 48 = post_layernorm.weight

vllm-0.32 at tp=2:
  tensors:
    language_model.lm_head.weight:
      0: 64x16 = lm_head.weight[0:64]
      1: 64x16 = lm_head.weight[64:100] + zeros[28]
    language_model.model._active_layers.0.hc_attn_base: 24 = 0.hc_attn_base
    language_model.model._active_layers.0.hc_attn_fn: 24x64 = 0.hc_attn_fn
    language_model.model._active_layers.0.hc_attn_scale: 3 = 0.hc_attn_scale
    language_model.model._active_layers.0.hc_ffn_base: 24 = 0.hc_ffn_base
    language_model.model._active_layers.0.hc_ffn_fn: 24x64 = 0.hc_ffn_fn
    language_model.model._active_layers.0.hc_ffn_scale: 3 = 0.hc_ffn_scale
    language_model.model._active_layers.{0,1}.input_layernorm.weight: 16 = input_layernorm.weight
    language_model.model._active_layers.0.mlp.down_proj.weight:
      0: 16x24 = layers.0.mlp.down_proj.weight[:, 0:24]
      1: 16x24 = layers.0.mlp.down_proj.weight[:, 24:48]
    language_model.model._active_layers.0.mlp.gate_up_proj.weight:
      0: 48x16 = layers.0.mlp.gate_proj.weight[0:24] + layers.0.mlp.up_proj.weight[0:24]
      1: 48x16 = layers.0.mlp.gate_proj.weight[24:48] + layers.0.mlp.up_proj.weight[24:48]
    language_model.model._active_layers.{0,1}.post_attention_layernorm.weight: 16 = post_attention_layernorm.weight
    language_model.model._active_layers.0.self_attn.A_log:
      0: 1x1x2x1 = self_attn.A_log[0 1]
      1: 1x1x2x1 = self_attn.A_log[2 3]
    language_model.model._active_layers.0.self_attn.dt_bias:
      0: 12 = self_attn.dt_bias[0:12]
      1: 12 = self_attn.dt_bias[12:24]
    language_model.model._active_layers.0.self_attn.f_b_proj.weight:
      0: 12x6 = f_b_proj.weight[0:12]
      1: 12x6 = f_b_proj.weight[12:24]
    language_model.model._active_layers.0.self_attn.g_b_proj.weight:
      0: 12x6 = g_b_proj.weight[0:12]
      1: 12x6 = g_b_proj.weight[12:24]
    language_model.model._active_layers.0.self_attn.in_proj_qkvbfg_a.weight:
      0: 50x16 = q_proj.weight[0:12] + k_proj.weight[0:12] + v_proj.weight[0:12] + b_proj.weight[0 1] + f_a_proj.weight + g_a_proj.weight
      1: 50x16 = q_proj.weight[12:24] + k_proj.weight[12:24] + v_proj.weight[12:24] + b_proj.weight[2 3] + f_a_proj.weight + g_a_proj.weight
    language_model.model._active_layers.0.self_attn.k_conv1d.weight:
      0: 12x1x4 = k_conv1d.weight[0:12]
      1: 12x1x4 = k_conv1d.weight[12:24]
    language_model.model._active_layers.0.self_attn.o_norm.weight: 6 = o_norm.weight
    language_model.model._active_layers.0.self_attn.o_proj.weight:
      0: 16x12 = o_proj.weight[:, 0:12]
      1: 16x12 = o_proj.weight[:, 12:24]
    language_model.model._active_layers.0.self_attn.q_conv1d.weight:
      0: 12x1x4 = q_conv1d.weight[0:12]
      1: 12x1x4 = q_conv1d.weight[12:24]
    language_model.model._active_layers.0.self_attn.v_conv1d.weight:
      0: 12x1x4 = v_conv1d.weight[0:12]
      1: 12x1x4 = v_conv1d.weight[12:24]
    language_model.model._active_layers.1.hc_attn_base: 24 = 1.hc_attn_base
    language_model.model._active_layers.1.hc_attn_fn: 24x64 = 1.hc_attn_fn
    language_model.model._active_layers.1.hc_attn_scale: 3 = 1.hc_attn_scale
    language_model.model._active_layers.1.hc_ffn_base: 24 = 1.hc_ffn_base
    language_model.model._active_layers.1.hc_ffn_fn: 24x64 = 1.hc_ffn_fn
    language_model.model._active_layers.1.hc_ffn_scale: 3 = 1.hc_ffn_scale
    language_model.model._active_layers.1.mlp.experts._shared_experts._layer.down_proj.weight:
      0: 16x6 = shared_experts.down_proj.weight[:, 0:6]
      1: 16x6 = shared_experts.down_proj.weight[:, 6:12]
    language_model.model._active_layers.1.mlp.experts._shared_experts._layer.gate_up_proj.weight:
      0: 12x16 = shared_experts.gate_proj.weight[0:6] + shared_experts.up_proj.weight[0:6]
      1: 12x16 = shared_experts.gate_proj.weight[6:12] + shared_experts.up_proj.weight[6:12]
    language_model.model._active_layers.1.mlp.experts.gate.e_score_correction_bias: 4 = gate.e_score_correction_bias
    language_model.model._active_layers.1.mlp.experts.gate.weight: 4x16 = gate.weight
    language_model.model._active_layers.1.mlp.experts.routed_experts.w13_weight[{0,1,2,3}]:
      0: 12x16 = gate_proj.weight[0:6] + up_proj.weight[0:6]
      1: 12x16 = gate_proj.weight[6:12] + up_proj.weight[6:12]
    language_model.model._active_layers.1.mlp.experts.routed_experts.w2_weight[{0,1,2,3}]:
      0: 16x6 = down_proj.weight[:, 0:6]
      1: 16x6 = down_proj.weight[:, 6:12]
    language_model.model._active_layers.1.self_attn.fused_qkv_a_proj.weight: 24x16 = q_a_proj.weight + kv_a_proj_with_mqa.weight
    language_model.model._active_layers.1.self_attn.indexer.index_kpool_compress_ape: 2x8 = indexer.index_kpool_compress_ape
    language_model.model._active_layers.1.self_attn.indexer.index_kpool_compress_gate: 8x16 = indexer.index_kpool_compress_gate
    language_model.model._active_layers.1.self_attn.indexer.k_norm.bias: 8 = k_norm.bias
    language_model.model._active_layers.1.self_attn.indexer.k_norm.weight: 8 = k_norm.weight
    language_model.model._active_layers.1.self_attn.indexer.wk_weights_proj.weight: 12x16 = wk.weight + weights_proj.weight
    language_model.model._active_layers.1.self_attn.indexer.wq_b.weight: 32x14 = wq_b.weight
    language_model.model._active_layers.1.self_attn.kv_a_layernorm.weight: 10 = kv_a_layernorm.weight
    language_model.model._active_layers.1.self_attn.kv_b_proj.weight:
      0: 52x10 = kv_b_proj.weight[0:52]
      1: 52x10 = kv_b_proj.weight[52:104]
    language_model.model._active_layers.1.self_attn.mla_attn.mla_attn._k_scale: scalar = 1
    language_model.model._active_layers.1.self_attn.mla_attn.mla_attn._prob_scale: scalar = 1
    language_model.model._active_layers.1.self_attn.mla_attn.mla_attn._q_scale: scalar = 1
    language_model.model._active_layers.1.self_attn.mla_attn.mla_attn._v_scale: scalar = 1
    language_model.model._active_layers.1.self_attn.mla_attn.o_proj.weight:
      0: 16x28 = o_proj.weight[:, 0:28]
      1: 16x28 = o_proj.weight[:, 28:56]
    language_model.model._active_layers.1.self_attn.mla_attn.q_a_layernorm.weight: 14 = q_a_layernorm.weight
    language_model.model._active_layers.1.self_attn.mla_attn.q_b_proj.weight:
      0: 24x14 = q_b_proj.weight[0:24]
      1: 24x14 = q_b_proj.weight[24:48]
    language_model.model.embed_tokens.weight:
      0: 64x16 = embed_tokens.weight[0:64]
      1: 64x16 = embed_tokens.weight[64:100] + zeros[28]
    language_model.model.norm.weight: 16 = norm.weight
    visual.blocks.0.attn.k_norm.weight: 12 = k_norm.weight
    visual.blocks.0.attn.proj.bias: 48 = proj.bias
    visual.blocks.0.attn.proj.weight:
      0: 48x24 = proj.weight[:, 0:24]
      1: 48x24 = proj.weight[:, 24:48]
    visual.blocks.0.attn.q_norm.weight: 12 = q_norm.weight
    visual.blocks.0.attn.qkv.bias:
      0: 72 = qkv.bias[0:24 48:72 96:120]
      1: 72 = qkv.bias[24:48 72:96 120:144]
    visual.blocks.0.attn.qkv.weight:
      0: 72x48 = qkv.weight[0:24 48:72 96:120]
      1: 72x48 = qkv.weight[24:48 72:96 120:144]
    visual.blocks.0.mlp.down_proj.bias: 48 = down_proj.bias
    visual.blocks.0.mlp.down_proj.weight:
      0: 48x40 = blocks.0.mlp.down_proj.weight[:, 0:40]
      1: 48x40 = blocks.0.mlp.down_proj.weight[:, 40:80]
    visual.blocks.0.mlp.gate_up_proj.bias:
      0: 80 = gate_proj.bias[0:40] + up_proj.bias[0:40]
      1: 80 = gate_proj.bias[40:80] + up_proj.bias[40:80]
    visual.blocks.0.mlp.gate_up_proj.weight:
      0: 80x48 = blocks.0.mlp.gate_proj.weight[0:40] + blocks.0.mlp.up_proj.weight[0:40]
      1: 80x48 = blocks.0.mlp.gate_proj.weight[40:80] + blocks.0.mlp.up_proj.weight[40:80]
    visual.blocks.0.norm1.weight: 48 = norm1.weight
    visual.blocks.0.norm2.weight: 48 = norm2.weight
    visual.downsample.bias: 16 = downsample.bias
    visual.downsample.weight: 16x48x2x2 = downsample.weight
    visual.merger.down_proj.weight:
      0: 16x48 = merger.down_proj.weight[:, 0:48]
      1: 16x48 = merger.down_proj.weight[:, 48:96]
    visual.merger.gate_up_proj.weight:
      0: 96x16 = merger.gate_proj.weight[0:48] + merger.up_proj.weight[0:48]
      1: 96x16 = merger.gate_proj.weight[48:96] + merger.up_proj.weight[48:96]
    visual.merger.post_projection_norm.bias: 16 = post_projection_norm.bias
    visual.merger.post_projection_norm.weight: 16 = post_projection_norm.weight
    visual.merger.proj.weight:
      0: 8x16 = merger.proj.weight[0:8]
      1: 8x16 = merger.proj.weight[8:16]
    visual.patch_embed.proj.bias: 48 = patch_embed.proj.bias
    visual.patch_embed.proj.weight: 48x3x2x2x2 = patch_embed.proj.weight
    visual.post_layernorm.weight: 48 = post_layernorm.weight

vllm-0.35, vllm-0.36 at tp=2:
  like: vllm-0.32 tp=2
  tensors:
    language_model.model._active_layers.0.self_attn.conv1d.weight:
      0: 36x1x4 = q_conv1d.weight[0:12] + k_conv1d.weight[0:12] + v_conv1d.weight[0:12]
      1: 36x1x4 = q_conv1d.weight[12:24] + k_conv1d.weight[12:24] + v_conv1d.weight[12:24]
    language_model.model._active_layers.0.self_attn.k_conv1d.weight: null
    language_model.model._active_layers.0.self_attn.q_conv1d.weight: null
    language_model.model._active_layers.0.self_attn.v_conv1d.weight: null
    language_model.model._active_layers.1.self_attn.indexer.weights_proj.weight: 4x16 = weights_proj.weight
    language_model.model._active_layers.1.self_attn.indexer.wk.weight: 8x16 = wk.weight
    language_model.model._active_layers.1.self_attn.indexer.wk_weights_proj.weight: null
