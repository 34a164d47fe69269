# Made by `make golden` with the real frameworks. See ../notation.py.
config: {architectures: [Llama4ForConditionalGeneration], boi_token_index: 200, dtype: float32, eoi_token_index: 201,
  image_token_index: 212, model_type: llama4, text_config: {attention_bias: false, attention_chunk_size: 8192,
    attention_dropout: 0.0, attn_scale: 0.1, attn_temperature_tuning: true, bos_token_id: 1, eos_token_id: 2,
    floor_scale: 8192, head_dim: 8, hidden_act: silu, hidden_size: 16, initializer_range: 0.02, interleave_moe_layer_step: 2,
    intermediate_size: 12, intermediate_size_mlp: 48, layer_types: [chunked_attention, full_attention],
    max_position_embeddings: 64, model_type: llama4_text, moe_layers: [1], no_rope_layer_interval: 4,
    no_rope_layers: [1, 0], num_attention_heads: 4, num_experts_per_tok: 2, num_hidden_layers: 2,
    num_key_value_heads: 2, num_local_experts: 4, output_router_logits: false, pad_token_id: 0, rms_norm_eps: 1.0e-05,
    rope_parameters: {rope_theta: 500000.0, rope_type: default}, router_aux_loss_coef: 0.001, router_jitter_noise: 0.0,
    tie_word_embeddings: false, use_cache: true, use_qk_norm: true, vocab_size: 100}, tie_word_embeddings: false,
  vision_config: {attention_dropout: 0.0, hidden_act: gelu, hidden_size: 48, image_size: 448, initializer_range: 0.02,
    intermediate_size: 80, model_type: llama4_vision_model, multi_modal_projector_bias: false, norm_eps: 1.0e-05,
    num_attention_heads: 4, num_channels: 3, num_hidden_layers: 2, patch_size: 14, pixel_shuffle_ratio: 0.5,
    projector_dropout: 0.0, projector_input_dim: 72, projector_output_dim: 72, rope_parameters: {
      rope_theta: 10000.0, rope_type: default}, vision_feature_select_strategy: default, vision_output_dim: 72}}

transformers:
  language_model.lm_head.weight: 100x16
  language_model.model.embed_tokens.weight: 100x16
  language_model.model.layers.0.feed_forward.down_proj.weight: 16x48
  language_model.model.layers.0.feed_forward.gate_proj.weight: 48x16
  language_model.model.layers.0.feed_forward.up_proj.weight: 48x16
  language_model.model.layers.{0,1}.input_layernorm.weight: 16
  language_model.model.layers.{0,1}.post_attention_layernorm.weight: 16
  language_model.model.layers.{0,1}.self_attn.k_proj.weight: 16x16
  language_model.model.layers.{0,1}.self_attn.o_proj.weight: 16x32
  language_model.model.layers.{0,1}.self_attn.q_proj.weight: 32x16
  language_model.model.layers.{0,1}.self_attn.v_proj.weight: 16x16
  language_model.model.layers.1.feed_forward.experts.down_proj: 4x12x16
  language_model.model.layers.1.feed_forward.experts.gate_up_proj: 4x16x24
  language_model.model.layers.1.feed_forward.router.weight: 4x16
  language_model.model.layers.1.feed_forward.shared_expert.down_proj.weight: 16x12
  language_model.model.layers.1.feed_forward.shared_expert.gate_proj.weight: 12x16
  language_model.model.layers.1.feed_forward.shared_expert.up_proj.weight: 12x16
  language_model.model.norm.weight: 16
  multi_modal_projector.linear_1.weight: 16x72
  vision_model.class_embedding: 48
  vision_model.layernorm_post.bias: 48
  vision_model.layernorm_post.weight: 48
  vision_model.layernorm_pre.bias: 48
  vision_model.layernorm_pre.weight: 48
  vision_model.model.layers.{0,1}.input_layernorm.bias: 48
  vision_model.model.layers.{0,1}.input_layernorm.weight: 48
  vision_model.model.layers.{0,1}.mlp.fc1.bias: 80
  vision_model.model.layers.{0,1}.mlp.fc1.weight: 80x48
  vision_model.model.layers.{0,1}.mlp.fc2.bias: 48
  vision_model.model.layers.{0,1}.mlp.fc2.weight: 48x80
  vision_model.model.layers.{0,1}.post_attention_layernorm.bias: 48
  vision_model.model.layers.{0,1}.post_attention_layernorm.weight: 48
  vision_model.model.layers.{0,1}.self_attn.k_proj.bias: 48
  vision_model.model.layers.{0,1}.self_attn.k_proj.weight: 48x48
  vision_model.model.layers.{0,1}.self_attn.o_proj.bias: 48
  vision_model.model.layers.{0,1}.self_attn.o_proj.weight: 48x48
  vision_model.model.layers.{0,1}.self_attn.q_proj.bias: 48
  vision_model.model.layers.{0,1}.self_attn.q_proj.weight: 48x48
  vision_model.model.layers.{0,1}.self_attn.v_proj.bias: 48
  vision_model.model.layers.{0,1}.self_attn.v_proj.weight: 48x48
  vision_model.patch_embedding.linear.weight: 48x588
  vision_model.positional_embedding_vlm: 1025x48
  vision_model.vision_adapter.mlp.fc1.weight: 72x80
  vision_model.vision_adapter.mlp.fc2.weight: 72x72

vllm-0.20 at tp=2:
  tensors:
    language_model.lm_head.weight:
      0: 64x16 = lm_head.weight[0:64]
      1: 64x16 = lm_head.weight[64:100] + zeros[28]
    language_model.model.embed_tokens.weight:
      0: 64x16 = embed_tokens.weight[0:64]
      1: 64x16 = embed_tokens.weight[64:100] + zeros[28]
    language_model.model.layers.0.feed_forward.down_proj.weight:
      0: 16x24 = down_proj.weight[:, 0:24]
      1: 16x24 = down_proj.weight[:, 24:48]
    language_model.model.layers.0.feed_forward.gate_up_proj.weight:
      0: 48x16 = gate_proj.weight[0:24] + up_proj.weight[0:24]
      1: 48x16 = gate_proj.weight[24:48] + up_proj.weight[24:48]
    language_model.model.layers.0.input_layernorm.weight: 16 = language_model.model.layers.0.input_layernorm.weight
    language_model.model.layers.0.post_attention_layernorm.weight: 16 = language_model.model.layers.0.post_attention_layernorm.weight
    language_model.model.layers.{0,1}.self_attn.attn._k_scale: scalar = 1
    language_model.model.layers.{0,1}.self_attn.attn._prob_scale: scalar = 1
    language_model.model.layers.{0,1}.self_attn.attn._q_scale: scalar = 1
    language_model.model.layers.{0,1}.self_attn.attn._v_scale: scalar = 1
    language_model.model.layers.0.self_attn.o_proj.weight:
      0: 16x16 = language_model.model.layers.0.self_attn.o_proj.weight[:, 0:16]
      1: 16x16 = language_model.model.layers.0.self_attn.o_proj.weight[:, 16:32]
    language_model.model.layers.0.self_attn.qkv_proj.weight:
      0: 32x16 = language_model.model.layers.0.self_attn.q_proj.weight[0:7:2 1:8:2 8:15:2 9:16:2] + language_model.model.layers.0.self_attn.k_proj.weight[0:7:2 1:8:2] + language_model.model.layers.0.self_attn.v_proj.weight[0:8]
      1: 32x16 = language_model.model.layers.0.self_attn.q_proj.weight[16:23:2 17:24:2 24:31:2 25:32:2] + language_model.model.layers.0.self_attn.k_proj.weight[8:15:2 9:16:2] + language_model.model.layers.0.self_attn.v_proj.weight[8:16]
    language_model.model.layers.1.feed_forward.experts.w13_weight:
      0: 4x12x16 = experts.gate_up_proj[:, :, 0:6 12:18].T
      1: 4x12x16 = experts.gate_up_proj[:, :, 6:12 18:24].T
    language_model.model.layers.1.feed_forward.experts.w2_weight:
      0: 4x16x6 = experts.down_proj[:, 0:6].T
      1: 4x16x6 = experts.down_proj[:, 6:12].T
    language_model.model.layers.1.feed_forward.router.weight: 4x16 = router.weight
    language_model.model.layers.1.feed_forward.shared_expert.down_proj.weight:
      0: 16x6 = down_proj.weight[:, 0:6]
      1: 16x6 = down_proj.weight[:, 6:12]
    language_model.model.layers.1.feed_forward.shared_expert.gate_up_proj.weight:
      0: 12x16 = gate_proj.weight[0:6] + up_proj.weight[0:6]
      1: 12x16 = gate_proj.weight[6:12] + up_proj.weight[6:12]
    language_model.model.layers.1.input_layernorm.weight: 16 = language_model.model.layers.1.input_layernorm.weight
    language_model.model.layers.1.post_attention_layernorm.weight: 16 = language_model.model.layers.1.post_attention_layernorm.weight
    language_model.model.layers.1.self_attn.o_proj.weight:
      0: 16x16 = language_model.model.layers.1.self_attn.o_proj.weight[:, 0:16]
      1: 16x16 = language_model.model.layers.1.self_attn.o_proj.weight[:, 16:32]
    language_model.model.layers.1.self_attn.qkv_proj.weight:
      0: 32x16 = language_model.model.layers.1.self_attn.q_proj.weight[0:7:2 1:8:2 8:15:2 9:16:2] + language_model.model.layers.1.self_attn.k_proj.weight[0:7:2 1:8:2] + language_model.model.layers.1.self_attn.v_proj.weight[0:8]
      1: 32x16 = language_model.model.layers.1.self_attn.q_proj.weight[16:23:2 17:24:2 24:31:2 25:32:2] + language_model.model.layers.1.self_attn.k_proj.weight[8:15:2 9:16:2] + language_model.model.layers.1.self_attn.v_proj.weight[8:16]
    language_model.model.norm.weight: 16 = norm.weight
    multi_modal_projector.linear_1.weight:
      0: 8x72 = linear_1.weight[0:8]
      1: 8x72 = linear_1.weight[8:16]
    vision_model.class_embedding: 48 = vision_model.class_embedding
    vision_model.layernorm_post.bias: 48 = layernorm_post.bias
    vision_model.layernorm_post.weight: 48 = layernorm_post.weight
    vision_model.layernorm_pre.bias: 48 = layernorm_pre.bias
    vision_model.layernorm_pre.weight: 48 = layernorm_pre.weight
    vision_model.model.layers.{0,1}.input_layernorm.bias: 48 = input_layernorm.bias
    vision_model.model.layers.0.input_layernorm.weight: 48 = vision_model.model.layers.0.input_layernorm.weight
    vision_model.model.layers.{0,1}.mlp.fc1.bias:
      0: 40 = fc1.bias[0:40]
      1: 40 = fc1.bias[40:80]
    vision_model.model.layers.{0,1}.mlp.fc1.weight:
      0: 40x48 = fc1.weight[0:40]
      1: 40x48 = fc1.weight[40:80]
    vision_model.model.layers.{0,1}.mlp.fc2.bias: 48 = fc2.bias
    vision_model.model.layers.{0,1}.mlp.fc2.weight:
      0: 48x40 = fc2.weight[:, 0:40]
      1: 48x40 = fc2.weight[:, 40:80]
    vision_model.model.layers.{0,1}.post_attention_layernorm.bias: 48 = post_attention_layernorm.bias
    vision_model.model.layers.0.post_attention_layernorm.weight: 48 = vision_model.model.layers.0.post_attention_layernorm.weight
    vision_model.model.layers.{0,1}.self_attn.o_proj.bias: 48 = o_proj.bias
    vision_model.model.layers.0.self_attn.o_proj.weight:
      0: 48x24 = vision_model.model.layers.0.self_attn.o_proj.weight[:, 0:24]
      1: 48x24 = vision_model.model.layers.0.self_attn.o_proj.weight[:, 24:48]
    vision_model.model.layers.{0,1}.self_attn.qkv_proj.bias:
      0: 72 = q_proj.bias[0:24] + k_proj.bias[0:24] + v_proj.bias[0:24]
      1: 72 = q_proj.bias[24:48] + k_proj.bias[24:48] + v_proj.bias[24:48]
    vision_model.model.layers.0.self_attn.qkv_proj.weight:
      0: 72x48 = vision_model.model.layers.0.self_attn.q_proj.weight[0:24] + vision_model.model.layers.0.self_attn.k_proj.weight[0:24] + vision_model.model.layers.0.self_attn.v_proj.weight[0:24]
      1: 72x48 = vision_model.model.layers.0.self_attn.q_proj.weight[24:48] + vision_model.model.layers.0.self_attn.k_proj.weight[24:48] + vision_model.model.layers.0.self_attn.v_proj.weight[24:48]
    vision_model.model.layers.1.input_layernorm.weight: 48 = vision_model.model.layers.1.input_layernorm.weight
    vision_model.model.layers.1.post_attention_layernorm.weight: 48 = vision_model.model.layers.1.post_attention_layernorm.weight
    vision_model.model.layers.1.self_attn.o_proj.weight:
      0: 48x24 = vision_model.model.layers.1.self_attn.o_proj.weight[:, 0:24]
      1: 48x24 = vision_model.model.layers.1.self_attn.o_proj.weight[:, 24:48]
    vision_model.model.layers.1.self_attn.qkv_proj.weight:
      0: 72x48 = vision_model.model.layers.1.self_attn.q_proj.weight[0:24] + vision_model.model.layers.1.self_attn.k_proj.weight[0:24] + vision_model.model.layers.1.self_attn.v_proj.weight[0:24]
      1: 72x48 = vision_model.model.layers.1.self_attn.q_proj.weight[24:48] + vision_model.model.layers.1.self_attn.k_proj.weight[24:48] + vision_model.model.layers.1.self_attn.v_proj.weight[24:48]
    vision_model.patch_embedding.linear.weight:
      0: 24x588 = linear.weight[0:24]
      1: 24x588 = linear.weight[24:48]
    vision_model.positional_embedding_vlm: 1025x48 = vision_model.positional_embedding_vlm
    vision_model.vision_adapter.mlp.fc1.weight:
      0: 36x80 = vision_adapter.mlp.fc1.weight[0:36]
      1: 36x80 = vision_adapter.mlp.fc1.weight[36:72]
    vision_model.vision_adapter.mlp.fc2.weight:
      0: 72x36 = vision_adapter.mlp.fc2.weight[:, 0:36]
      1: 72x36 = vision_adapter.mlp.fc2.weight[:, 36:72]

vllm-0.32, vllm-0.35, vllm-0.36 at tp=2:
  like: vllm-0.20 tp=2
  tensors:
    language_model.model.layers.1.feed_forward.experts._shared_experts._layer.down_proj.weight:
      0: 16x6 = down_proj.weight[:, 0:6]
      1: 16x6 = down_proj.weight[:, 6:12]
    language_model.model.layers.1.feed_forward.experts._shared_experts._layer.gate_up_proj.weight:
      0: 12x16 = gate_proj.weight[0:6] + up_proj.weight[0:6]
      1: 12x16 = gate_proj.weight[6:12] + up_proj.weight[6:12]
    language_model.model.layers.1.feed_forward.experts.routed_experts.w13_weight:
      0: 4x12x16 = experts.gate_up_proj[:, :, 0:6 12:18].T
      1: 4x12x16 = experts.gate_up_proj[:, :, 6:12 18:24].T
    language_model.model.layers.1.feed_forward.experts.routed_experts.w2_weight:
      0: 4x16x6 = experts.down_proj[:, 0:6].T
      1: 4x16x6 = experts.down_proj[:, 6:12].T
    language_model.model.layers.1.feed_forward.experts.w13_weight: null
    language_model.model.layers.1.feed_forward.experts.w2_weight: null
    language_model.model.layers.1.feed_forward.shared_expert.down_proj.weight: null
    language_model.model.layers.1.feed_forward.shared_expert.gate_up_proj.weight: null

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
    vision_model.class_embedding: 0 1
    vision_model.layernorm_post.bias: 0 1
    vision_model.layernorm_post.weight: 0 1
    vision_model.layernorm_pre.bias: 0 1
    vision_model.layernorm_pre.weight: 0 1
    vision_model.model.layers.{0,1}.: 0 1
    vision_model.patch_embedding.linear.weight: 0 1
    vision_model.positional_embedding_vlm: 0 1
    vision_model.vision_adapter.mlp.fc1.weight: 0 1
    vision_model.vision_adapter.mlp.fc2.weight: 0 1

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
    vision_model.class_embedding: 0
    vision_model.layernorm_post.bias: 0
    vision_model.layernorm_post.weight: 0
    vision_model.layernorm_pre.bias: 0
    vision_model.layernorm_pre.weight: 0
    vision_model.model.layers.{0,1}.: 0
    vision_model.patch_embedding.linear.weight: 0
    vision_model.positional_embedding_vlm: 0
    vision_model.vision_adapter.mlp.fc1.weight: 0
    vision_model.vision_adapter.mlp.fc2.weight: 0
