# Made by `make golden` with the real frameworks. See ../notation.py.
config: {architectures: [Mistral3ForConditionalGeneration], dtype: float32, image_token_index: 10, model_type: mistral3,
  multimodal_projector_bias: false, projector_hidden_act: gelu, spatial_merge_size: 2, text_config: {
    attention_bias: false, attention_dropout: 0.0, bos_token_id: 1, eos_token_id: 2, first_k_dense_replace: 1,
    head_dim: 68, hidden_act: silu, hidden_size: 16, initializer_range: 0.02, intermediate_size: 48,
    kv_lora_rank: 256, max_position_embeddings: 1048576, model_type: mistral4, moe_intermediate_size: 12,
    n_group: 1, n_routed_experts: 4, n_shared_experts: 1, norm_topk_prob: true, num_attention_heads: 4,
    num_experts_per_tok: 2, num_hidden_layers: 2, num_key_value_heads: 4, output_router_logits: false,
    pad_token_id: 0, pretraining_tp: 1, q_lora_rank: 14, qk_head_dim: 68, qk_nope_head_dim: 4, qk_rope_head_dim: 64,
    rms_norm_eps: 1.0e-06, rope_interleave: true, rope_parameters: {beta_fast: 32.0, beta_slow: 1.0,
      factor: 128.0, llama_4_scaling_beta: 0.1, max_position_embeddings: 1048576, mscale: 1.0, mscale_all_dim: 1.0,
      original_max_position_embeddings: 8192, partial_rotary_factor: 0.9411764705882353, rope_theta: 10000.0,
      rope_type: yarn, type: yarn}, routed_scaling_factor: 1.0, tie_word_embeddings: false, topk_group: 1,
    use_cache: true, v_head_dim: 8, vocab_size: 100}, tie_word_embeddings: false, vision_config: {
    attention_dropout: 0.0, head_dim: 12, hidden_act: gelu, hidden_size: 48, image_size: 1540, initializer_range: 0.02,
    intermediate_size: 80, model_type: pixtral, num_attention_heads: 4, num_channels: 3, num_hidden_layers: 2,
    patch_size: 2, rope_parameters: {rope_theta: 10000.0, rope_type: axial}, vocab_size: 320}, vision_feature_layer: -1}

transformers:
  language_model.lm_head.weight: 100x16
  language_model.model.embed_tokens.weight: 100x16
  language_model.model.layers.{0,1}.input_layernorm.weight: 16
  language_model.model.layers.0.mlp.down_proj.weight: 16x48
  language_model.model.layers.0.mlp.gate_proj.weight: 48x16
  language_model.model.layers.0.mlp.up_proj.weight: 48x16
  language_model.model.layers.{0,1}.post_attention_layernorm.weight: 16
  language_model.model.layers.{0,1}.self_attn.kv_a_layernorm.weight: 256
  language_model.model.layers.{0,1}.self_attn.kv_a_proj_with_mqa.weight: 320x16
  language_model.model.layers.{0,1}.self_attn.kv_b_proj.weight: 48x256
  language_model.model.layers.{0,1}.self_attn.o_proj.weight: 16x32
  language_model.model.layers.{0,1}.self_attn.q_a_layernorm.weight: 14
  language_model.model.layers.{0,1}.self_attn.q_a_proj.weight: 14x16
  language_model.model.layers.{0,1}.self_attn.q_b_proj.weight: 272x14
  language_model.model.layers.1.mlp.experts.down_proj: 4x16x12
  language_model.model.layers.1.mlp.experts.gate_up_proj: 4x24x16
  language_model.model.layers.1.mlp.gate.weight: 4x16
  language_model.model.layers.1.mlp.shared_experts.down_proj.weight: 16x12
  language_model.model.layers.1.mlp.shared_experts.gate_proj.weight: 12x16
  language_model.model.layers.1.mlp.shared_experts.up_proj.weight: 12x16
  language_model.model.norm.weight: 16
  multi_modal_projector.linear_1.weight: 16x48
  multi_modal_projector.linear_2.weight: 16x16
  multi_modal_projector.norm.weight: 48
  multi_modal_projector.patch_merger.merging_layer.weight: 48x192
  vision_tower.ln_pre.weight: 48
  vision_tower.patch_conv.weight: 48x3x2x2
  vision_tower.transformer.layers.{0,1}.attention.k_proj.weight: 48x48
  vision_tower.transformer.layers.{0,1}.attention.o_proj.weight: 48x48
  vision_tower.transformer.layers.{0,1}.attention.q_proj.weight: 48x48
  vision_tower.transformer.layers.{0,1}.attention.v_proj.weight: 48x48
  vision_tower.transformer.layers.{0,1}.attention_norm.weight: 48
  vision_tower.transformer.layers.{0,1}.feed_forward.down_proj.weight: 48x80
  vision_tower.transformer.layers.{0,1}.feed_forward.gate_proj.weight: 80x48
  vision_tower.transformer.layers.{0,1}.feed_forward.up_proj.weight: 80x48
  vision_tower.transformer.layers.{0,1}.ffn_norm.weight: 48

state_dict:
  tensors:
    lm_head.weight: 100x16 = lm_head.weight
    model.language_model.embed_tokens.weight: 100x16 = embed_tokens.weight
    model.language_model.layers.{0,1}.input_layernorm.weight: 16 = input_layernorm.weight
    model.language_model.layers.0.mlp.down_proj.weight: 16x48 = mlp.down_proj.weight
    model.language_model.layers.0.mlp.gate_proj.weight: 48x16 = mlp.gate_proj.weight
    model.language_model.layers.0.mlp.up_proj.weight: 48x16 = mlp.up_proj.weight
    model.language_model.layers.{0,1}.post_attention_layernorm.weight: 16 = post_attention_layernorm.weight
    model.language_model.layers.{0,1}.self_attn.kv_a_layernorm.weight: 256 = kv_a_layernorm.weight
    model.language_model.layers.{0,1}.self_attn.kv_a_proj_with_mqa.weight: 320x16 = kv_a_proj_with_mqa.weight
    model.language_model.layers.{0,1}.self_attn.kv_b_proj.weight: 48x256 = kv_b_proj.weight
    model.language_model.layers.{0,1}.self_attn.o_proj.weight: 16x32 = self_attn.o_proj.weight
    model.language_model.layers.{0,1}.self_attn.q_a_layernorm.weight: 14 = q_a_layernorm.weight
    model.language_model.layers.{0,1}.self_attn.q_a_proj.weight: 14x16 = q_a_proj.weight
    model.language_model.layers.{0,1}.self_attn.q_b_proj.weight: 272x14 = q_b_proj.weight
    model.language_model.layers.1.mlp.experts.down_proj: 4x16x12 = experts.down_proj
    model.language_model.layers.1.mlp.experts.gate_up_proj: 4x24x16 = experts.gate_up_proj
    model.language_model.layers.1.mlp.gate.weight: 4x16 = gate.weight
    model.language_model.layers.1.mlp.shared_experts.down_proj.weight: 16x12 = shared_experts.down_proj.weight
    model.language_model.layers.1.mlp.shared_experts.gate_proj.weight: 12x16 = shared_experts.gate_proj.weight
    model.language_model.layers.1.mlp.shared_experts.up_proj.weight: 12x16 = shared_experts.up_proj.weight
    model.language_model.norm.weight: 16 = model.norm.weight
    model.multi_modal_projector.linear_1.weight: 16x48 = linear_1.weight
    model.multi_modal_projector.linear_2.weight: 16x16 = linear_2.weight
    model.multi_modal_projector.norm.weight: 48 = multi_modal_projector.norm.weight
    model.multi_modal_projector.patch_merger.merging_layer.weight: 48x192 = merging_layer.weight
    model.vision_tower.ln_pre.weight: 48 = ln_pre.weight
    model.vision_tower.patch_conv.weight: 48x3x2x2 = patch_conv.weight
    model.vision_tower.transformer.layers.{0,1}.attention.k_proj.weight: 48x48 = k_proj.weight
    model.vision_tower.transformer.layers.{0,1}.attention.o_proj.weight: 48x48 = attention.o_proj.weight
    model.vision_tower.transformer.layers.{0,1}.attention.q_proj.weight: 48x48 = q_proj.weight
    model.vision_tower.transformer.layers.{0,1}.attention.v_proj.weight: 48x48 = v_proj.weight
    model.vision_tower.transformer.layers.{0,1}.attention_norm.weight: 48 = attention_norm.weight
    model.vision_tower.transformer.layers.{0,1}.feed_forward.down_proj.weight: 48x80 = feed_forward.down_proj.weight
    model.vision_tower.transformer.layers.{0,1}.feed_forward.gate_proj.weight: 80x48 = feed_forward.gate_proj.weight
    model.vision_tower.transformer.layers.{0,1}.feed_forward.up_proj.weight: 80x48 = feed_forward.up_proj.weight
    model.vision_tower.transformer.layers.{0,1}.ffn_norm.weight: 48 = ffn_norm.weight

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
      0: 16x24 = mlp.down_proj.weight[:, 0:24]
      1: 16x24 = mlp.down_proj.weight[:, 24:48]
    language_model.model.layers.0.mlp.gate_proj.weight:
      0: 24x16 = mlp.gate_proj.weight[0:24]
      1: 24x16 = mlp.gate_proj.weight[24:48]
    language_model.model.layers.0.mlp.up_proj.weight:
      0: 24x16 = mlp.up_proj.weight[0:24]
      1: 24x16 = mlp.up_proj.weight[24:48]
    language_model.model.layers.{0,1}.post_attention_layernorm.weight: 16 = post_attention_layernorm.weight
    language_model.model.layers.{0,1}.self_attn.kv_a_layernorm.weight: 256 = kv_a_layernorm.weight
    language_model.model.layers.{0,1}.self_attn.kv_a_proj_with_mqa.weight: 320x16 = kv_a_proj_with_mqa.weight
    language_model.model.layers.{0,1}.self_attn.kv_b_proj.weight: 48x256 = kv_b_proj.weight
    language_model.model.layers.{0,1}.self_attn.o_proj.weight: 16x32 = self_attn.o_proj.weight
    language_model.model.layers.{0,1}.self_attn.q_a_layernorm.weight: 14 = q_a_layernorm.weight
    language_model.model.layers.{0,1}.self_attn.q_a_proj.weight: 14x16 = q_a_proj.weight
    language_model.model.layers.{0,1}.self_attn.q_b_proj.weight: 272x14 = q_b_proj.weight
    language_model.model.layers.1.mlp.experts.w13_weight:
      0: 4x12x16 = experts.gate_up_proj[:, 0:6 12:18]
      1: 4x12x16 = experts.gate_up_proj[:, 6:12 18:24]
    language_model.model.layers.1.mlp.experts.w2_weight:
      0: 4x16x6 = experts.down_proj[:, :, 0:6]
      1: 4x16x6 = experts.down_proj[:, :, 6:12]
    language_model.model.layers.1.mlp.gate.weight: 4x16 = gate.weight
    language_model.model.layers.1.mlp.shared_experts.down_proj.weight:
      0: 16x6 = shared_experts.down_proj.weight[:, 0:6]
      1: 16x6 = shared_experts.down_proj.weight[:, 6:12]
    language_model.model.layers.1.mlp.shared_experts.gate_proj.weight:
      0: 6x16 = shared_experts.gate_proj.weight[0:6]
      1: 6x16 = shared_experts.gate_proj.weight[6:12]
    language_model.model.layers.1.mlp.shared_experts.up_proj.weight:
      0: 6x16 = shared_experts.up_proj.weight[0:6]
      1: 6x16 = shared_experts.up_proj.weight[6:12]
    language_model.model.norm.weight: 16 = model.norm.weight
    multi_modal_projector.linear_1.weight:
      0: 8x48 = linear_1.weight[0:8]
      1: 8x48 = linear_1.weight[8:16]
    multi_modal_projector.linear_2.weight:
      0: 16x8 = linear_2.weight[:, 0:8]
      1: 16x8 = linear_2.weight[:, 8:16]
    multi_modal_projector.norm.weight: 48 = multi_modal_projector.norm.weight
    multi_modal_projector.patch_merger.merging_layer.weight: 48x192 = merging_layer.weight
    vision_tower.ln_pre.weight: 48 = ln_pre.weight
    vision_tower.patch_conv.weight: 48x3x2x2 = patch_conv.weight
    vision_tower.transformer.layers.{0,1}.attention.o_proj.weight:
      0: 48x24 = attention.o_proj.weight[:, 0:24]
      1: 48x24 = attention.o_proj.weight[:, 24:48]
    vision_tower.transformer.layers.{0,1}.attention.qkv_proj.weight:
      0: 72x48 = q_proj.weight[0:24] + k_proj.weight[0:24] + v_proj.weight[0:24]
      1: 72x48 = q_proj.weight[24:48] + k_proj.weight[24:48] + v_proj.weight[24:48]
    vision_tower.transformer.layers.{0,1}.attention_norm.weight: 48 = attention_norm.weight
    vision_tower.transformer.layers.{0,1}.feed_forward.down_proj.weight:
      0: 48x40 = feed_forward.down_proj.weight[:, 0:40]
      1: 48x40 = feed_forward.down_proj.weight[:, 40:80]
    vision_tower.transformer.layers.{0,1}.feed_forward.gate_up_proj.weight:
      0: 80x48 = feed_forward.gate_proj.weight[0:40] + feed_forward.up_proj.weight[0:40]
      1: 80x48 = feed_forward.gate_proj.weight[40:80] + feed_forward.up_proj.weight[40:80]
    vision_tower.transformer.layers.{0,1}.ffn_norm.weight: 48 = ffn_norm.weight

vllm-0.32, vllm-0.35, vllm-0.36 at tp=2:
  like: vllm-0.20 tp=2
  tensors:
    language_model.model.layers.0.mlp.gate_proj.weight: null
    language_model.model.layers.0.mlp.gate_up_proj.weight:
      0: 48x16 = mlp.gate_proj.weight[0:24] + mlp.up_proj.weight[0:24]
      1: 48x16 = mlp.gate_proj.weight[24:48] + mlp.up_proj.weight[24:48]
    language_model.model.layers.0.mlp.up_proj.weight: null
    language_model.model.layers.1.mlp.experts._shared_experts._layer.shared_experts.down_proj.weight:
      0: 16x6 = shared_experts.down_proj.weight[:, 0:6]
      1: 16x6 = shared_experts.down_proj.weight[:, 6:12]
    language_model.model.layers.1.mlp.experts._shared_experts._layer.shared_experts.gate_up_proj.weight:
      0: 12x16 = shared_experts.gate_proj.weight[0:6] + shared_experts.up_proj.weight[0:6]
      1: 12x16 = shared_experts.gate_proj.weight[6:12] + shared_experts.up_proj.weight[6:12]
    language_model.model.layers.1.mlp.experts.gate.weight: 4x16 = gate.weight
    language_model.model.layers.1.mlp.experts.routed_experts.w13_weight:
      0: 4x12x16 = experts.gate_up_proj[:, 0:6 12:18]
      1: 4x12x16 = experts.gate_up_proj[:, 6:12 18:24]
    language_model.model.layers.1.mlp.experts.routed_experts.w2_weight:
      0: 4x16x6 = experts.down_proj[:, :, 0:6]
      1: 4x16x6 = experts.down_proj[:, :, 6:12]
    language_model.model.layers.1.mlp.experts.w13_weight: null
    language_model.model.layers.1.mlp.experts.w2_weight: null
    language_model.model.layers.1.mlp.gate.weight: null
    language_model.model.layers.1.mlp.shared_experts.down_proj.weight: null
    language_model.model.layers.1.mlp.shared_experts.gate_proj.weight: null
    language_model.model.layers.1.mlp.shared_experts.up_proj.weight: null
    language_model.model.layers.{0,1}.self_attn.attn._k_scale: scalar = 1
    language_model.model.layers.{0,1}.self_attn.attn._prob_scale: scalar = 1
    language_model.model.layers.{0,1}.self_attn.attn._q_scale: scalar = 1
    language_model.model.layers.{0,1}.self_attn.attn._v_scale: scalar = 1

vllm-0.32 at tp=2 pp=2:
  like: vllm-0.32 tp=2
  tensors: {}
  stages:
    language_model.lm_head.weight: 1
    language_model.model.embed_tokens.weight: 0
    language_model.model.layers.0.: 0
    language_model.model.layers.1.: 1
    language_model.model.norm.weight: 1
    multi_modal_projector.linear_1.weight: 0 1
    multi_modal_projector.linear_2.weight: 0 1
    multi_modal_projector.norm.weight: 0 1
    multi_modal_projector.patch_merger.merging_layer.weight: 0 1
    vision_tower.ln_pre.weight: 0 1
    vision_tower.patch_conv.weight: 0 1
    vision_tower.transformer.layers.{0,1}.: 0 1

vllm-0.35, vllm-0.36 at tp=2 pp=2:
  like: vllm-0.32 tp=2
  tensors: {}
  stages:
    language_model.lm_head.weight: 1
    language_model.model.embed_tokens.weight: 0
    language_model.model.layers.0.: 0
    language_model.model.layers.1.: 1
    language_model.model.norm.weight: 1
    multi_modal_projector.linear_1.weight: 0
    multi_modal_projector.linear_2.weight: 0
    multi_modal_projector.norm.weight: 0
    multi_modal_projector.patch_merger.merging_layer.weight: 0
    vision_tower.ln_pre.weight: 0
    vision_tower.patch_conv.weight: 0
    vision_tower.transformer.layers.{0,1}.: 0
