# Made by `make golden` with the real frameworks. See ../notation.py.
config: {architectures: [Kimi_K25ForConditionalGeneration], dtype: float32, image_token_id: 125, model_type: kimi_k25,
  projection_hidden_size: 48, projection_layer_norm_eps: 1.0e-05, text_config: {attention_bias: false,
    attention_dropout: 0.0, bos_token_id: 1, eos_token_id: 2, first_k_dense_replace: 1, head_dim: 4,
    hidden_act: silu, hidden_size: 16, initializer_range: 0.02, intermediate_size: 48, kv_lora_rank: 10,
    max_position_embeddings: 64, model_type: deepseek_v3, moe_intermediate_size: 12, n_group: 1, n_routed_experts: 4,
    n_shared_experts: 2, norm_topk_prob: true, num_attention_heads: 4, num_experts_per_tok: 2, num_hidden_layers: 2,
    num_key_value_heads: 4, num_nextn_predict_layers: 0, output_router_logits: false, pad_token_id: 0,
    pretraining_tp: 1, q_lora_rank: 14, qk_head_dim: 10, qk_nope_head_dim: 6, qk_rope_head_dim: 4,
    rms_norm_eps: 1.0e-06, rope_interleave: true, rope_parameters: {rope_theta: 10000.0, rope_type: default},
    routed_scaling_factor: 2.5, scoring_func: sigmoid, tie_word_embeddings: false, topk_group: 1,
    topk_method: noaux_tc, use_cache: true, v_head_dim: 8, vocab_size: 100}, tie_word_embeddings: false,
  video_token_id: 160, vision_config: {hidden_act: gelu_pytorch_tanh, hidden_size: 48, intermediate_size: 80,
    merge_kernel_size: [2, 2], model_type: kimi_k25_vision, num_attention_heads: 4, num_hidden_layers: 2,
    patch_size: 2, pos_emb_height: 4, pos_emb_time: 4, pos_emb_width: 4, rope_parameters: {rope_theta: 10000.0,
      rope_type: axial}}, vision_end_token_id: 124, vision_start_token_id: 122}

transformers:
  language_model.lm_head.weight: 100x16
  language_model.model.embed_tokens.weight: 100x16
  language_model.model.layers.{0,1}.input_layernorm.weight: 16
  language_model.model.layers.0.mlp.down_proj.weight: 16x48
  language_model.model.layers.0.mlp.gate_proj.weight: 48x16
  language_model.model.layers.0.mlp.up_proj.weight: 48x16
  language_model.model.layers.{0,1}.post_attention_layernorm.weight: 16
  language_model.model.layers.{0,1}.self_attn.kv_a_layernorm.weight: 10
  language_model.model.layers.{0,1}.self_attn.kv_a_proj_with_mqa.weight: 14x16
  language_model.model.layers.{0,1}.self_attn.kv_b_proj.weight: 56x10
  language_model.model.layers.{0,1}.self_attn.o_proj.weight: 16x32
  language_model.model.layers.{0,1}.self_attn.q_a_layernorm.weight: 14
  language_model.model.layers.{0,1}.self_attn.q_a_proj.weight: 14x16
  language_model.model.layers.{0,1}.self_attn.q_b_proj.weight: 40x14
  language_model.model.layers.1.mlp.experts.{0,1,2,3}.down_proj.weight: 16x12
  language_model.model.layers.1.mlp.experts.{0,1,2,3}.gate_proj.weight: 12x16
  language_model.model.layers.1.mlp.experts.{0,1,2,3}.up_proj.weight: 12x16
  language_model.model.layers.1.mlp.gate.e_score_correction_bias: 4
  language_model.model.layers.1.mlp.gate.weight: 4x16
  language_model.model.layers.1.mlp.shared_experts.down_proj.weight: 16x24
  language_model.model.layers.1.mlp.shared_experts.gate_proj.weight: 24x16
  language_model.model.layers.1.mlp.shared_experts.up_proj.weight: 24x16
  language_model.model.norm.weight: 16
  mm_projector.pre_norm.bias: 48
  mm_projector.pre_norm.weight: 48
  mm_projector.proj.0.bias: 192
  mm_projector.proj.0.weight: 192x192
  mm_projector.proj.2.bias: 16
  mm_projector.proj.2.weight: 16x192
  vision_tower.encoder.blocks.{0,1}.mlp.fc0.bias: 80
  vision_tower.encoder.blocks.{0,1}.mlp.fc0.weight: 80x48
  vision_tower.encoder.blocks.{0,1}.mlp.fc1.bias: 48
  vision_tower.encoder.blocks.{0,1}.mlp.fc1.weight: 48x80
  vision_tower.encoder.blocks.{0,1}.norm0.bias: 48
  vision_tower.encoder.blocks.{0,1}.norm0.weight: 48
  vision_tower.encoder.blocks.{0,1}.norm1.bias: 48
  vision_tower.encoder.blocks.{0,1}.norm1.weight: 48
  vision_tower.encoder.blocks.{0,1}.wo.bias: 48
  vision_tower.encoder.blocks.{0,1}.wo.weight: 48x48
  vision_tower.encoder.blocks.{0,1}.wqkv.bias: 144
  vision_tower.encoder.blocks.{0,1}.wqkv.weight: 144x48
  vision_tower.encoder.final_layernorm.bias: 48
  vision_tower.encoder.final_layernorm.weight: 48
  vision_tower.patch_embed.pos_emb.weight: 4x4x48
  vision_tower.patch_embed.proj.bias: 48
  vision_tower.patch_embed.proj.weight: 48x3x2x2

torchtitan:
  tensors:
    layers.0.feed_forward.w13.weight[0]: 48x16 = gate_proj.weight
    layers.0.feed_forward.w13.weight[1]: 48x16 = up_proj.weight
    layers.0.feed_forward.w2.weight: 16x48 = down_proj.weight
    layers.1.feed_forward.expert_bias_E: 4 = gate.e_score_correction_bias
    layers.1.feed_forward.routed_experts.w13.weight[{0,1,2,3}][0]: 12x16 = gate_proj.weight
    layers.1.feed_forward.routed_experts.w13.weight[{0,1,2,3}][1]: 12x16 = up_proj.weight
    layers.1.feed_forward.routed_experts.w2.weight[{0,1,2,3}]: 16x12 = down_proj.weight
    layers.1.feed_forward.router.gate.weight: 4x16 = gate.weight
    layers.1.feed_forward.shared_experts.w13.weight[0]: 24x16 = shared_experts.gate_proj.weight
    layers.1.feed_forward.shared_experts.w13.weight[1]: 24x16 = shared_experts.up_proj.weight
    layers.1.feed_forward.shared_experts.w2.weight: 16x24 = shared_experts.down_proj.weight
    layers.{0,1}.attention.inner_attention.wkv_b.weight: 56x10 = kv_b_proj.weight
    layers.{0,1}.attention.kv_norm.weight: 10 = kv_a_layernorm.weight
    layers.{0,1}.attention.q_norm.weight: 14 = q_a_layernorm.weight
    layers.{0,1}.attention.wkv_a.weight: 14x16 = kv_a_proj_with_mqa.weight
    layers.{0,1}.attention.wo.weight: 16x32 = o_proj.weight
    layers.{0,1}.attention.wq_a.weight: 14x16 = q_a_proj.weight
    layers.{0,1}.attention.wq_b.weight: 40x14 = q_b_proj.weight
    layers.{0,1}.attention_norm.weight: 16 = input_layernorm.weight
    layers.{0,1}.ffn_norm.weight: 16 = post_attention_layernorm.weight
    lm_head.weight: 100x16 = lm_head.weight
    norm.weight: 16 = norm.weight
    tok_embeddings.weight: 100x16 = embed_tokens.weight
    vision_encoder.final_norm.bias: 48 = final_layernorm.bias
    vision_encoder.final_norm.weight: 48 = final_layernorm.weight
    vision_encoder.layers.{0,1}.attn.proj.bias: 48 = wo.bias
    vision_encoder.layers.{0,1}.attn.proj.weight: 48x48 = wo.weight
    vision_encoder.layers.{0,1}.attn.wk.bias: 48 = wqkv.bias[48:96]
    vision_encoder.layers.{0,1}.attn.wk.weight: 48x48 = wqkv.weight[48:96]
    vision_encoder.layers.{0,1}.attn.wq.bias: 48 = wqkv.bias[0:48]
    vision_encoder.layers.{0,1}.attn.wq.weight: 48x48 = wqkv.weight[0:48]
    vision_encoder.layers.{0,1}.attn.wv.bias: 48 = wqkv.bias[96:144]
    vision_encoder.layers.{0,1}.attn.wv.weight: 48x48 = wqkv.weight[96:144]
    vision_encoder.layers.{0,1}.mlp.linear_fc1.bias: 80 = fc0.bias
    vision_encoder.layers.{0,1}.mlp.linear_fc1.weight: 80x48 = fc0.weight
    vision_encoder.layers.{0,1}.mlp.linear_fc2.bias: 48 = fc1.bias
    vision_encoder.layers.{0,1}.mlp.linear_fc2.weight: 48x80 = fc1.weight
    vision_encoder.layers.{0,1}.norm1.bias: 48 = norm0.bias
    vision_encoder.layers.{0,1}.norm1.weight: 48 = norm0.weight
    vision_encoder.layers.{0,1}.norm2.bias: 48 = norm1.bias
    vision_encoder.layers.{0,1}.norm2.weight: 48 = norm1.weight
    vision_encoder.patch_embed.bias: 48 = proj.bias
    vision_encoder.patch_embed.weight: 48x12 = proj.weight
    vision_encoder.pos_embed: 4x4x48 = pos_emb.weight
    vision_encoder.projector.linear_1.bias: 192 = 0.bias
    vision_encoder.projector.linear_1.weight: 192x192 = 0.weight
    vision_encoder.projector.linear_2.bias: 16 = 2.bias
    vision_encoder.projector.linear_2.weight: 16x192 = 2.weight
    vision_encoder.projector.pre_norm.bias: 48 = pre_norm.bias
    vision_encoder.projector.pre_norm.weight: 48 = pre_norm.weight

vllm-0.20 at tp=2:
  tensors:
    language_model.lm_head.weight:
      0: 64x16 = lm_head.weight[0:64]
      1: 64x16 = lm_head.weight[64:100] + zeros[28]
    language_model.model.embed_tokens.weight:
      0: 64x16 = embed_tokens.weight[0:64]
      1: 64x16 = embed_tokens.weight[64:100] + zeros[28]
    language_model.model.layers.{0,1}.input_layernorm.weight: 16 = input_layernorm.weight
    language_model.model.layers.0.mlp.down_proj.weight:
      0: 16x24 = down_proj.weight[:, 0:24]
      1: 16x24 = down_proj.weight[:, 24:48]
    language_model.model.layers.0.mlp.gate_up_proj.weight:
      0: 48x16 = gate_proj.weight[0:24] + up_proj.weight[0:24]
      1: 48x16 = gate_proj.weight[24:48] + up_proj.weight[24:48]
    language_model.model.layers.{0,1}.post_attention_layernorm.weight: 16 = post_attention_layernorm.weight
    language_model.model.layers.{0,1}.self_attn.fused_qkv_a_proj.weight: 28x16 = q_a_proj.weight + kv_a_proj_with_mqa.weight
    language_model.model.layers.{0,1}.self_attn.kv_a_layernorm.weight: 10 = kv_a_layernorm.weight
    language_model.model.layers.{0,1}.self_attn.kv_b_proj.weight:
      0: 28x10 = kv_b_proj.weight[0:28]
      1: 28x10 = kv_b_proj.weight[28:56]
    language_model.model.layers.{0,1}.self_attn.mla_attn.mla_attn._k_scale: scalar = 1
    language_model.model.layers.{0,1}.self_attn.mla_attn.mla_attn._prob_scale: scalar = 1
    language_model.model.layers.{0,1}.self_attn.mla_attn.mla_attn._q_scale: scalar = 1
    language_model.model.layers.{0,1}.self_attn.mla_attn.mla_attn._v_scale: scalar = 1
    language_model.model.layers.{0,1}.self_attn.mla_attn.o_proj.weight:
      0: 16x16 = o_proj.weight[:, 0:16]
      1: 16x16 = o_proj.weight[:, 16:32]
    language_model.model.layers.{0,1}.self_attn.mla_attn.q_a_layernorm.weight: 14 = q_a_layernorm.weight
    language_model.model.layers.{0,1}.self_attn.mla_attn.q_b_proj.weight:
      0: 20x14 = q_b_proj.weight[0:20]
      1: 20x14 = q_b_proj.weight[20:40]
    language_model.model.layers.1.mlp.experts.e_score_correction_bias: 4 = gate.e_score_correction_bias
    language_model.model.layers.1.mlp.experts.w13_weight[{0,1,2,3}]:
      0: 12x16 = gate_proj.weight[0:6] + up_proj.weight[0:6]
      1: 12x16 = gate_proj.weight[6:12] + up_proj.weight[6:12]
    language_model.model.layers.1.mlp.experts.w2_weight[{0,1,2,3}]:
      0: 16x6 = down_proj.weight[:, 0:6]
      1: 16x6 = down_proj.weight[:, 6:12]
    language_model.model.layers.1.mlp.gate.weight: 4x16 = gate.weight
    language_model.model.layers.1.mlp.shared_experts.down_proj.weight:
      0: 16x12 = shared_experts.down_proj.weight[:, 0:12]
      1: 16x12 = shared_experts.down_proj.weight[:, 12:24]
    language_model.model.layers.1.mlp.shared_experts.gate_up_proj.weight:
      0: 24x16 = shared_experts.gate_proj.weight[0:12] + shared_experts.up_proj.weight[0:12]
      1: 24x16 = shared_experts.gate_proj.weight[12:24] + shared_experts.up_proj.weight[12:24]
    language_model.model.norm.weight: 16 = norm.weight
    mm_projector.linear_1.bias: 192 = 0.bias
    mm_projector.linear_1.weight: 192x192 = 0.weight
    mm_projector.linear_2.bias: 16 = 2.bias
    mm_projector.linear_2.weight: 16x192 = 2.weight
    mm_projector.pre_norm.bias: 48 = pre_norm.bias
    mm_projector.pre_norm.weight: 48 = pre_norm.weight
    vision_tower.encoder.blocks.{0,1}.mlp.fc0.bias:
      0: 40 = fc0.bias[0:40]
      1: 40 = fc0.bias[40:80]
    vision_tower.encoder.blocks.{0,1}.mlp.fc0.weight:
      0: 40x48 = fc0.weight[0:40]
      1: 40x48 = fc0.weight[40:80]
    vision_tower.encoder.blocks.{0,1}.mlp.fc1.bias: 48 = fc1.bias
    vision_tower.encoder.blocks.{0,1}.mlp.fc1.weight:
      0: 48x40 = fc1.weight[:, 0:40]
      1: 48x40 = fc1.weight[:, 40:80]
    vision_tower.encoder.blocks.{0,1}.norm0.bias: 48 = norm0.bias
    vision_tower.encoder.blocks.{0,1}.norm0.weight: 48 = norm0.weight
    vision_tower.encoder.blocks.{0,1}.norm1.bias: 48 = norm1.bias
    vision_tower.encoder.blocks.{0,1}.norm1.weight: 48 = norm1.weight
    vision_tower.encoder.blocks.{0,1}.wo.bias: 48 = wo.bias
    vision_tower.encoder.blocks.{0,1}.wo.weight:
      0: 48x24 = wo.weight[:, 0:24]
      1: 48x24 = wo.weight[:, 24:48]
    vision_tower.encoder.blocks.{0,1}.wqkv.bias:
      0: 72 = wqkv.bias[0:24 48:72 96:120]
      1: 72 = wqkv.bias[24:48 72:96 120:144]
    vision_tower.encoder.blocks.{0,1}.wqkv.weight:
      0: 72x48 = wqkv.weight[0:24 48:72 96:120]
      1: 72x48 = wqkv.weight[24:48 72:96 120:144]
    vision_tower.encoder.final_layernorm.bias: 48 = final_layernorm.bias
    vision_tower.encoder.final_layernorm.weight: 48 = final_layernorm.weight
    vision_tower.patch_embed.pos_emb.weight: 4x4x48 = pos_emb.weight
    vision_tower.patch_embed.proj.bias: 48 = proj.bias
    vision_tower.patch_embed.proj.weight: 48x3x2x2 = proj.weight

vllm-0.32, vllm-0.35, vllm-0.36 at tp=2:
  like: vllm-0.20 tp=2
  tensors:
    language_model.model.layers.1.mlp.experts._shared_experts._layer.down_proj.weight:
      0: 16x12 = shared_experts.down_proj.weight[:, 0:12]
      1: 16x12 = shared_experts.down_proj.weight[:, 12:24]
    language_model.model.layers.1.mlp.experts._shared_experts._layer.gate_up_proj.weight:
      0: 24x16 = shared_experts.gate_proj.weight[0:12] + shared_experts.up_proj.weight[0:12]
      1: 24x16 = shared_experts.gate_proj.weight[12:24] + shared_experts.up_proj.weight[12:24]
    language_model.model.layers.1.mlp.experts.e_score_correction_bias: null
    language_model.model.layers.1.mlp.experts.gate.e_score_correction_bias: 4 = gate.e_score_correction_bias
    language_model.model.layers.1.mlp.experts.gate.weight: 4x16 = gate.weight
    language_model.model.layers.1.mlp.experts.routed_experts.w13_weight[{0,1,2,3}]:
      0: 12x16 = gate_proj.weight[0:6] + up_proj.weight[0:6]
      1: 12x16 = gate_proj.weight[6:12] + up_proj.weight[6:12]
    language_model.model.layers.1.mlp.experts.routed_experts.w2_weight[{0,1,2,3}]:
      0: 16x6 = down_proj.weight[:, 0:6]
      1: 16x6 = down_proj.weight[:, 6:12]
    language_model.model.layers.1.mlp.experts.w13_weight[{0,1,2,3}]: null
    language_model.model.layers.1.mlp.experts.w2_weight[{0,1,2,3}]: null
    language_model.model.layers.1.mlp.gate.weight: null
    language_model.model.layers.1.mlp.shared_experts.down_proj.weight: null
    language_model.model.layers.1.mlp.shared_experts.gate_up_proj.weight: null

vllm-0.32 at tp=2 pp=2:
  like: vllm-0.32 tp=2
  tensors: {}
  stages:
    language_model.lm_head.weight: 1
    language_model.model.embed_tokens.weight: 0
    language_model.model.layers.0.: 0
    language_model.model.layers.1.: 1
    language_model.model.norm.weight: 1
    mm_projector.linear_1.bias: 0 1
    mm_projector.linear_1.weight: 0 1
    mm_projector.linear_2.bias: 0 1
    mm_projector.linear_2.weight: 0 1
    mm_projector.pre_norm.bias: 0 1
    mm_projector.pre_norm.weight: 0 1
    vision_tower.encoder.blocks.{0,1}.: 0 1
    vision_tower.encoder.final_layernorm.bias: 0 1
    vision_tower.encoder.final_layernorm.weight: 0 1
    vision_tower.patch_embed.pos_emb.weight: 0 1
    vision_tower.patch_embed.proj.bias: 0 1
    vision_tower.patch_embed.proj.weight: 0 1

vllm-0.35, vllm-0.36 at tp=2 pp=2:
  like: vllm-0.32 tp=2
  tensors: {}
  stages:
    language_model.lm_head.weight: 1
    language_model.model.embed_tokens.weight: 0
    language_model.model.layers.0.: 0
    language_model.model.layers.1.: 1
    language_model.model.norm.weight: 1
    mm_projector.linear_1.bias: 0
    mm_projector.linear_1.weight: 0
    mm_projector.linear_2.bias: 0
    mm_projector.linear_2.weight: 0
    mm_projector.pre_norm.bias: 0
    mm_projector.pre_norm.weight: 0
    vision_tower.encoder.blocks.{0,1}.: 0
    vision_tower.encoder.final_layernorm.bias: 0
    vision_tower.encoder.final_layernorm.weight: 0
    vision_tower.patch_embed.pos_emb.weight: 0
    vision_tower.patch_embed.proj.bias: 0
    vision_tower.patch_embed.proj.weight: 0
