# Made by `make golden` with the real frameworks. See ../notation.py.
config: {architectures: [Mistral3ForConditionalGeneration], dtype: float32, image_token_index: 10, model_type: mistral3,
  multimodal_projector_bias: false, projector_hidden_act: gelu, spatial_merge_size: 2, text_config: {
    attention_dropout: 0.0, bos_token_id: 1, eos_token_id: 2, head_dim: 4, hidden_act: silu, hidden_size: 16,
    initializer_range: 0.02, intermediate_size: 48, max_position_embeddings: 64, model_type: mistral,
    num_attention_heads: 4, num_hidden_layers: 2, num_key_value_heads: 2, pad_token_id: 0, rms_norm_eps: 1.0e-05,
    rope_parameters: {rope_theta: 1000000000.0, rope_type: default}, sliding_window: null, tie_word_embeddings: false,
    use_cache: true, vocab_size: 100}, tie_word_embeddings: false, vision_config: {attention_dropout: 0.0,
    head_dim: 12, hidden_act: gelu, hidden_size: 48, image_size: 1540, initializer_range: 0.02, intermediate_size: 80,
    model_type: pixtral, num_attention_heads: 4, num_channels: 3, num_hidden_layers: 2, patch_size: 14,
    rope_parameters: {rope_theta: 10000.0, rope_type: axial}, vocab_size: 320}, vision_feature_layer: -1}

transformers:
  language_model.lm_head.weight: 100x16
  language_model.model.embed_tokens.weight: 100x16
  language_model.model.layers.{0,1}.input_layernorm.weight: 16
  language_model.model.layers.{0,1}.mlp.down_proj.weight: 16x48
  language_model.model.layers.{0,1}.mlp.gate_proj.weight: 48x16
  language_model.model.layers.{0,1}.mlp.up_proj.weight: 48x16
  language_model.model.layers.{0,1}.post_attention_layernorm.weight: 16
  language_model.model.layers.{0,1}.self_attn.k_proj.weight: 8x16
  language_model.model.layers.{0,1}.self_attn.o_proj.weight: 16x16
  language_model.model.layers.{0,1}.self_attn.q_proj.weight: 16x16
  language_model.model.layers.{0,1}.self_attn.v_proj.weight: 8x16
  language_model.model.norm.weight: 16
  multi_modal_projector.linear_1.weight: 16x48
  multi_modal_projector.linear_2.weight: 16x16
  multi_modal_projector.norm.weight: 48
  multi_modal_projector.patch_merger.merging_layer.weight: 48x192
  vision_tower.ln_pre.weight: 48
  vision_tower.patch_conv.weight: 48x3x14x14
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
    model.language_model.layers.{0,1}.mlp.down_proj.weight: 16x48 = mlp.down_proj.weight
    model.language_model.layers.{0,1}.mlp.gate_proj.weight: 48x16 = mlp.gate_proj.weight
    model.language_model.layers.{0,1}.mlp.up_proj.weight: 48x16 = mlp.up_proj.weight
    model.language_model.layers.{0,1}.post_attention_layernorm.weight: 16 = post_attention_layernorm.weight
    model.language_model.layers.{0,1}.self_attn.k_proj.weight: 8x16 = self_attn.k_proj.weight
    model.language_model.layers.{0,1}.self_attn.o_proj.weight: 16x16 = self_attn.o_proj.weight
    model.language_model.layers.{0,1}.self_attn.q_proj.weight: 16x16 = self_attn.q_proj.weight
    model.language_model.layers.{0,1}.self_attn.v_proj.weight: 8x16 = self_attn.v_proj.weight
    model.language_model.norm.weight: 16 = model.norm.weight
    model.multi_modal_projector.linear_1.weight: 16x48 = linear_1.weight
    model.multi_modal_projector.linear_2.weight: 16x16 = linear_2.weight
    model.multi_modal_projector.norm.weight: 48 = multi_modal_projector.norm.weight
    model.multi_modal_projector.patch_merger.merging_layer.weight: 48x192 = merging_layer.weight
    model.vision_tower.ln_pre.weight: 48 = ln_pre.weight
    model.vision_tower.patch_conv.weight: 48x3x14x14 = patch_conv.weight
    model.vision_tower.transformer.layers.{0,1}.attention.k_proj.weight: 48x48 = attention.k_proj.weight
    model.vision_tower.transformer.layers.{0,1}.attention.o_proj.weight: 48x48 = attention.o_proj.weight
    model.vision_tower.transformer.layers.{0,1}.attention.q_proj.weight: 48x48 = attention.q_proj.weight
    model.vision_tower.transformer.layers.{0,1}.attention.v_proj.weight: 48x48 = attention.v_proj.weight
    model.vision_tower.transformer.layers.{0,1}.attention_norm.weight: 48 = attention_norm.weight
    model.vision_tower.transformer.layers.{0,1}.feed_forward.down_proj.weight: 48x80 = feed_forward.down_proj.weight
    model.vision_tower.transformer.layers.{0,1}.feed_forward.gate_proj.weight: 80x48 = feed_forward.gate_proj.weight
    model.vision_tower.transformer.layers.{0,1}.feed_forward.up_proj.weight: 80x48 = feed_forward.up_proj.weight
    model.vision_tower.transformer.layers.{0,1}.ffn_norm.weight: 48 = ffn_norm.weight

vllm-0.20, vllm-0.32, vllm-0.35, vllm-0.36 at tp=2:
  tensors:
    language_model.lm_head.weight:
      0: 64x16 = lm_head.weight[0:64]
      1: 64x16 = lm_head.weight[64:100] + zeros[28]
    language_model.model.embed_tokens.weight:
      0: 64x16 = embed_tokens.weight[0:64]
      1: 64x16 = embed_tokens.weight[64:100] + zeros[28]
    language_model.model.layers.{0,1}.input_layernorm.weight: 16 = input_layernorm.weight
    language_model.model.layers.{0,1}.mlp.down_proj.weight:
      0: 16x24 = mlp.down_proj.weight[:, 0:24]
      1: 16x24 = mlp.down_proj.weight[:, 24:48]
    language_model.model.layers.{0,1}.mlp.gate_up_proj.weight:
      0: 48x16 = mlp.gate_proj.weight[0:24] + mlp.up_proj.weight[0:24]
      1: 48x16 = mlp.gate_proj.weight[24:48] + mlp.up_proj.weight[24:48]
    language_model.model.layers.{0,1}.post_attention_layernorm.weight: 16 = post_attention_layernorm.weight
    language_model.model.layers.{0,1}.self_attn.attn._k_scale: scalar = 1
    language_model.model.layers.{0,1}.self_attn.attn._prob_scale: scalar = 1
    language_model.model.layers.{0,1}.self_attn.attn._q_scale: scalar = 1
    language_model.model.layers.{0,1}.self_attn.attn._v_scale: scalar = 1
    language_model.model.layers.{0,1}.self_attn.o_proj.weight:
      0: 16x8 = self_attn.o_proj.weight[:, 0:8]
      1: 16x8 = self_attn.o_proj.weight[:, 8:16]
    language_model.model.layers.{0,1}.self_attn.qkv_proj.weight:
      0: 16x16 = self_attn.q_proj.weight[0:8] + self_attn.k_proj.weight[0:4] + self_attn.v_proj.weight[0:4]
      1: 16x16 = self_attn.q_proj.weight[8:16] + self_attn.k_proj.weight[4:8] + self_attn.v_proj.weight[4:8]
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
    vision_tower.patch_conv.weight: 48x3x14x14 = patch_conv.weight
    vision_tower.transformer.layers.{0,1}.attention.o_proj.weight:
      0: 48x24 = attention.o_proj.weight[:, 0:24]
      1: 48x24 = attention.o_proj.weight[:, 24:48]
    vision_tower.transformer.layers.{0,1}.attention.qkv_proj.weight:
      0: 72x48 = attention.q_proj.weight[0:24] + attention.k_proj.weight[0:24] + attention.v_proj.weight[0:24]
      1: 72x48 = attention.q_proj.weight[24:48] + attention.k_proj.weight[24:48] + attention.v_proj.weight[24:48]
    vision_tower.transformer.layers.{0,1}.attention_norm.weight: 48 = attention_norm.weight
    vision_tower.transformer.layers.{0,1}.feed_forward.down_proj.weight:
      0: 48x40 = feed_forward.down_proj.weight[:, 0:40]
      1: 48x40 = feed_forward.down_proj.weight[:, 40:80]
    vision_tower.transformer.layers.{0,1}.feed_forward.gate_up_proj.weight:
      0: 80x48 = feed_forward.gate_proj.weight[0:40] + feed_forward.up_proj.weight[0:40]
      1: 80x48 = feed_forward.gate_proj.weight[40:80] + feed_forward.up_proj.weight[40:80]
    vision_tower.transformer.layers.{0,1}.ffn_norm.weight: 48 = ffn_norm.weight

vllm-0.32 at tp=2 pp=2:
  like: vllm-0.20 tp=2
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
  like: vllm-0.20 tp=2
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
