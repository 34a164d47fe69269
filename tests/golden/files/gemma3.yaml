# Made by `make golden` with the real frameworks. See ../notation.py.
config: {architectures: [Gemma3ForConditionalGeneration], boi_token_index: 319, dtype: float32, eoi_token_index: 120,
  image_token_index: 264, initializer_range: 0.02, mm_tokens_per_image: 256, model_type: gemma3, text_config: {
    _sliding_window_pattern: 6, attention_bias: false, attention_dropout: 0.0, attn_logit_softcapping: null,
    bos_token_id: 1, eos_token_id: 2, final_logit_softcapping: null, head_dim: 6, hidden_activation: gelu_pytorch_tanh,
    hidden_size: 16, initializer_range: 0.02, intermediate_size: 48, layer_types: [sliding_attention,
      full_attention], max_position_embeddings: 64, model_type: gemma3_text, num_attention_heads: 4,
    num_hidden_layers: 2, num_key_value_heads: 2, pad_token_id: 0, query_pre_attn_scalar: 256, rms_norm_eps: 1.0e-06,
    rope_parameters: {full_attention: {rope_theta: 1000000.0, rope_type: default}, sliding_attention: {
        rope_theta: 10000.0, rope_type: default}}, sliding_window: 4096, tie_word_embeddings: true,
    use_bidirectional_attention: false, use_cache: true, vocab_size: 100}, tie_word_embeddings: true,
  vision_config: {attention_dropout: 0.0, hidden_act: gelu_pytorch_tanh, hidden_size: 48, image_size: 224,
    intermediate_size: 80, layer_norm_eps: 1.0e-06, model_type: siglip_vision_model, num_attention_heads: 4,
    num_channels: 3, num_hidden_layers: 2, patch_size: 16, vision_use_head: false}}

transformers:
  language_model.model.embed_tokens.weight: 100x16
  language_model.model.layers.{0,1}.input_layernorm.weight: 16
  language_model.model.layers.{0,1}.mlp.down_proj.weight: 16x48
  language_model.model.layers.{0,1}.mlp.gate_proj.weight: 48x16
  language_model.model.layers.{0,1}.mlp.up_proj.weight: 48x16
  language_model.model.layers.{0,1}.post_attention_layernorm.weight: 16
  language_model.model.layers.{0,1}.post_feedforward_layernorm.weight: 16
  language_model.model.layers.{0,1}.pre_feedforward_layernorm.weight: 16
  language_model.model.layers.{0,1}.self_attn.k_norm.weight: 6
  language_model.model.layers.{0,1}.self_attn.k_proj.weight: 12x16
  language_model.model.layers.{0,1}.self_attn.o_proj.weight: 16x24
  language_model.model.layers.{0,1}.self_attn.q_norm.weight: 6
  language_model.model.layers.{0,1}.self_attn.q_proj.weight: 24x16
  language_model.model.layers.{0,1}.self_attn.v_proj.weight: 12x16
  language_model.model.norm.weight: 16
  multi_modal_projector.mm_input_projection_weight: 48x16
  multi_modal_projector.mm_soft_emb_norm.weight: 48
  vision_tower.vision_model.embeddings.patch_embedding.bias: 48
  vision_tower.vision_model.embeddings.patch_embedding.weight: 48x3x16x16
  vision_tower.vision_model.embeddings.position_embedding.weight: 196x48
  vision_tower.vision_model.encoder.layers.{0,1}.layer_norm1.bias: 48
  vision_tower.vision_model.encoder.layers.{0,1}.layer_norm1.weight: 48
  vision_tower.vision_model.encoder.layers.{0,1}.layer_norm2.bias: 48
  vision_tower.vision_model.encoder.layers.{0,1}.layer_norm2.weight: 48
  vision_tower.vision_model.encoder.layers.{0,1}.mlp.fc1.bias: 80
  vision_tower.vision_model.encoder.layers.{0,1}.mlp.fc1.weight: 80x48
  vision_tower.vision_model.encoder.layers.{0,1}.mlp.fc2.bias: 48
  vision_tower.vision_model.encoder.layers.{0,1}.mlp.fc2.weight: 48x80
  vision_tower.vision_model.encoder.layers.{0,1}.self_attn.k_proj.bias: 48
  vision_tower.vision_model.encoder.layers.{0,1}.self_attn.k_proj.weight: 48x48
  vision_tower.vision_model.encoder.layers.{0,1}.self_attn.out_proj.bias: 48
  vision_tower.vision_model.encoder.layers.{0,1}.self_attn.out_proj.weight: 48x48
  vision_tower.vision_model.encoder.layers.{0,1}.self_attn.q_proj.bias: 48
  vision_tower.vision_model.encoder.layers.{0,1}.self_attn.q_proj.weight: 48x48
  vision_tower.vision_model.encoder.layers.{0,1}.self_attn.v_proj.bias: 48
  vision_tower.vision_model.encoder.layers.{0,1}.self_attn.v_proj.weight: 48x48
  vision_tower.vision_model.post_layernorm.bias: 48
  vision_tower.vision_model.post_layernorm.weight: 48

vllm-0.20, vllm-0.32, vllm-0.35, vllm-0.36 at tp=2:
  tensors:
    language_model.lm_head.weight:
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
    language_model.model.layers.{0,1}.post_feedforward_layernorm.weight: 16 = post_feedforward_layernorm.weight
    language_model.model.layers.{0,1}.pre_feedforward_layernorm.weight: 16 = pre_feedforward_layernorm.weight
    language_model.model.layers.{0,1}.self_attn.attn._k_scale: scalar = 1
    language_model.model.layers.{0,1}.self_attn.attn._prob_scale: scalar = 1
    language_model.model.layers.{0,1}.self_attn.attn._q_scale: scalar = 1
    language_model.model.layers.{0,1}.self_attn.attn._v_scale: scalar = 1
    language_model.model.layers.{0,1}.self_attn.k_norm.weight: 6 = k_norm.weight
    language_model.model.layers.{0,1}.self_attn.o_proj.weight:
      0: 16x12 = o_proj.weight[:, 0:12]
      1: 16x12 = o_proj.weight[:, 12:24]
    language_model.model.layers.{0,1}.self_attn.q_norm.weight: 6 = q_norm.weight
    language_model.model.layers.0.self_attn.qkv_proj.weight:
      0: 24x16 = model.layers.0.self_attn.q_proj.weight[0:12] + model.layers.0.self_attn.k_proj.weight[0:6] + model.layers.0.self_attn.v_proj.weight[0:6]
      1: 24x16 = model.layers.0.self_attn.q_proj.weight[12:24] + model.layers.0.self_attn.k_proj.weight[6:12] + model.layers.0.self_attn.v_proj.weight[6:12]
    language_model.model.layers.1.self_attn.qkv_proj.weight:
      0: 24x16 = model.layers.1.self_attn.q_proj.weight[0:12] + model.layers.1.self_attn.k_proj.weight[0:6] + model.layers.1.self_attn.v_proj.weight[0:6]
      1: 24x16 = model.layers.1.self_attn.q_proj.weight[12:24] + model.layers.1.self_attn.k_proj.weight[6:12] + model.layers.1.self_attn.v_proj.weight[6:12]
    language_model.model.norm.weight: 16 = norm.weight
    multi_modal_projector.mm_input_projection_weight: 48x16 = multi_modal_projector.mm_input_projection_weight
    multi_modal_projector.mm_soft_emb_norm.weight: 48 = mm_soft_emb_norm.weight
    vision_tower.vision_model.embeddings.patch_embedding.bias: 48 = patch_embedding.bias
    vision_tower.vision_model.embeddings.patch_embedding.weight: 48x3x16x16 = patch_embedding.weight
    vision_tower.vision_model.embeddings.position_embedding.weight: 196x48 = position_embedding.weight
    vision_tower.vision_model.encoder.layers.{0,1}.layer_norm1.bias: 48 = layer_norm1.bias
    vision_tower.vision_model.encoder.layers.{0,1}.layer_norm1.weight: 48 = layer_norm1.weight
    vision_tower.vision_model.encoder.layers.{0,1}.layer_norm2.bias: 48 = layer_norm2.bias
    vision_tower.vision_model.encoder.layers.{0,1}.layer_norm2.weight: 48 = layer_norm2.weight
    vision_tower.vision_model.encoder.layers.{0,1}.mlp.fc1.bias:
      0: 40 = fc1.bias[0:40]
      1: 40 = fc1.bias[40:80]
    vision_tower.vision_model.encoder.layers.{0,1}.mlp.fc1.weight:
      0: 40x48 = fc1.weight[0:40]
      1: 40x48 = fc1.weight[40:80]
    vision_tower.vision_model.encoder.layers.{0,1}.mlp.fc2.bias: 48 = fc2.bias
    vision_tower.vision_model.encoder.layers.{0,1}.mlp.fc2.weight:
      0: 48x40 = fc2.weight[:, 0:40]
      1: 48x40 = fc2.weight[:, 40:80]
    vision_tower.vision_model.encoder.layers.{0,1}.self_attn.out_proj.bias: 48 = out_proj.bias
    vision_tower.vision_model.encoder.layers.{0,1}.self_attn.out_proj.weight:
      0: 48x24 = out_proj.weight[:, 0:24]
      1: 48x24 = out_proj.weight[:, 24:48]
    vision_tower.vision_model.encoder.layers.{0,1}.self_attn.qkv_proj.bias:
      0: 72 = q_proj.bias[0:24] + k_proj.bias[0:24] + v_proj.bias[0:24]
      1: 72 = q_proj.bias[24:48] + k_proj.bias[24:48] + v_proj.bias[24:48]
    vision_tower.vision_model.encoder.layers.0.self_attn.qkv_proj.weight:
      0: 72x48 = encoder.layers.0.self_attn.q_proj.weight[0:24] + encoder.layers.0.self_attn.k_proj.weight[0:24] + encoder.layers.0.self_attn.v_proj.weight[0:24]
      1: 72x48 = encoder.layers.0.self_attn.q_proj.weight[24:48] + encoder.layers.0.self_attn.k_proj.weight[24:48] + encoder.layers.0.self_attn.v_proj.weight[24:48]
    vision_tower.vision_model.encoder.layers.1.self_attn.qkv_proj.weight:
      0: 72x48 = encoder.layers.1.self_attn.q_proj.weight[0:24] + encoder.layers.1.self_attn.k_proj.weight[0:24] + encoder.layers.1.self_attn.v_proj.weight[0:24]
      1: 72x48 = encoder.layers.1.self_attn.q_proj.weight[24:48] + encoder.layers.1.self_attn.k_proj.weight[24:48] + encoder.layers.1.self_attn.v_proj.weight[24:48]
    vision_tower.vision_model.post_layernorm.bias: 48 = post_layernorm.bias
    vision_tower.vision_model.post_layernorm.weight: 48 = post_layernorm.weight

vllm-0.32 at tp=2 pp=2:
  like: vllm-0.20 tp=2
  tensors: {}
  stages:
    language_model.lm_head.weight: 0 1
    language_model.model.layers.0.: 0
    language_model.model.layers.1.: 1
    language_model.model.norm.weight: 0 1
    multi_modal_projector.mm_input_projection_weight: 0 1
    multi_modal_projector.mm_soft_emb_norm.weight: 0 1
    vision_tower.vision_model.embeddings.patch_embedding.bias: 0 1
    vision_tower.vision_model.embeddings.patch_embedding.weight: 0 1
    vision_tower.vision_model.embeddings.position_embedding.weight: 0 1
    vision_tower.vision_model.encoder.layers.{0,1}.: 0 1
    vision_tower.vision_model.post_layernorm.bias: 0 1
    vision_tower.vision_model.post_layernorm.weight: 0 1

vllm-0.35, vllm-0.36 at tp=2 pp=2:
  like: vllm-0.20 tp=2
  tensors:
    language_model.model.embed_tokens.weight:
      0: 64x16 = embed_tokens.weight[0:64]
      1: 64x16 = embed_tokens.weight[64:100] + zeros[28]
  stages:
    language_model.lm_head.weight: 1
    language_model.model.embed_tokens.weight: 0
    language_model.model.layers.0.: 0
    language_model.model.layers.1.: 1
    language_model.model.norm.weight: 1
    multi_modal_projector.mm_input_projection_weight: 0
    multi_modal_projector.mm_soft_emb_norm.weight: 0
    vision_tower.vision_model.embeddings.patch_embedding.bias: 0
    vision_tower.vision_model.embeddings.patch_embedding.weight: 0
    vision_tower.vision_model.embeddings.position_embedding.weight: 0
    vision_tower.vision_model.encoder.layers.{0,1}.: 0
    vision_tower.vision_model.post_layernorm.bias: 0
    vision_tower.vision_model.post_layernorm.weight: 0
