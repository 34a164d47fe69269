# Made by `make golden` with the real frameworks. See ../notation.py.
config: {architectures: [Llama4ForCausalLM], attention_bias: false, attention_chunk_size: 8192, attention_dropout: 0.0,
  attn_scale: 0.1, attn_temperature_tuning: true, bos_token_id: 1, dtype: float32, eos_token_id: 2,
  floor_scale: 8192, head_dim: 8, hidden_act: silu, hidden_size: 16, initializer_range: 0.02, interleave_moe_layer_step: 2,
  intermediate_size: 12, intermediate_size_mlp: 48, layer_types: [chunked_attention, full_attention],
  max_position_embeddings: 64, model_type: llama4_text, moe_layers: [1], no_rope_layer_interval: 4,
  no_rope_layers: [1, 0], num_attention_heads: 4, num_experts_per_tok: 2, num_hidden_layers: 2, num_key_value_heads: 2,
  num_local_experts: 4, output_router_logits: false, pad_token_id: 0, rms_norm_eps: 1.0e-05, rope_parameters: {
    rope_theta: 500000.0, rope_type: default}, router_aux_loss_coef: 0.001, router_jitter_noise: 0.0,
  tie_word_embeddings: false, use_cache: true, use_qk_norm: true, vocab_size: 100}

transformers:
  lm_head.weight: 100x16
  model.embed_tokens.weight: 100x16
  model.layers.0.feed_forward.down_proj.weight: 16x48
  model.layers.0.feed_forward.gate_proj.weight: 48x16
  model.layers.0.feed_forward.up_proj.weight: 48x16
  model.layers.{0,1}.input_layernorm.weight: 16
  model.layers.{0,1}.post_attention_layernorm.weight: 16
  model.layers.{0,1}.self_attn.k_proj.weight: 16x16
  model.layers.{0,1}.self_attn.o_proj.weight: 16x32
  model.layers.{0,1}.self_attn.q_proj.weight: 32x16
  model.layers.{0,1}.self_attn.v_proj.weight: 16x16
  model.layers.1.feed_forward.experts.down_proj: 4x12x16
  model.layers.1.feed_forward.experts.gate_up_proj: 4x16x24
  model.layers.1.feed_forward.router.weight: 4x16
  model.layers.1.feed_forward.shared_expert.down_proj.weight: 16x12
  model.layers.1.feed_forward.shared_expert.gate_proj.weight: 12x16
  model.layers.1.feed_forward.shared_expert.up_proj.weight: 12x16
  model.norm.weight: 16

vllm-0.20 at tp=2:
  tensors:
    lm_head.weight:
      0: 64x16 = lm_head.weight[0:64]
      1: 64x16 = lm_head.weight[64:100] + zeros[28]
    model.embed_tokens.weight:
      0: 64x16 = embed_tokens.weight[0:64]
      1: 64x16 = embed_tokens.weight[64:100] + zeros[28]
    model.layers.0.feed_forward.down_proj.weight:
      0: 16x24 = down_proj.weight[:, 0:24]
      1: 16x24 = down_proj.weight[:, 24:48]
    model.layers.0.feed_forward.gate_up_proj.weight:
      0: 48x16 = gate_proj.weight[0:24] + up_proj.weight[0:24]
      1: 48x16 = gate_proj.weight[24:48] + up_proj.weight[24:48]
    model.layers.{0,1}.input_layernorm.weight: 16 = input_layernorm.weight
    model.layers.{0,1}.post_attention_layernorm.weight: 16 = post_attention_layernorm.weight
    model.layers.{0,1}.self_attn.attn._k_scale: scalar = 1
    model.layers.{0,1}.self_attn.attn._prob_scale: scalar = 1
    model.layers.{0,1}.self_attn.attn._q_scale: scalar = 1
    model.layers.{0,1}.self_attn.attn._v_scale: scalar = 1
    model.layers.{0,1}.self_attn.o_proj.weight:
      0: 16x16 = o_proj.weight[:, 0:16]
      1: 16x16 = o_proj.weight[:, 16:32]
    model.layers.{0,1}.self_attn.qkv_proj.weight:
      0: 32x16 = q_proj.weight[0:7:2 1:8:2 8:15:2 9:16:2] + k_proj.weight[0:7:2 1:8:2] + v_proj.weight[0:8]
      1: 32x16 = q_proj.weight[16:23:2 17:24:2 24:31:2 25:32:2] + k_proj.weight[8:15:2 9:16:2] + v_proj.weight[8:16]
    model.layers.1.feed_forward.experts.w13_weight:
      0: 4x12x16 = experts.gate_up_proj[:, :, 0:6 12:18].T
      1: 4x12x16 = experts.gate_up_proj[:, :, 6:12 18:24].T
    model.layers.1.feed_forward.experts.w2_weight:
      0: 4x16x6 = experts.down_proj[:, 0:6].T
      1: 4x16x6 = experts.down_proj[:, 6:12].T
    model.layers.1.feed_forward.router.weight: 4x16 = router.weight
    model.layers.1.feed_forward.shared_expert.down_proj.weight:
      0: 16x6 = down_proj.weight[:, 0:6]
      1: 16x6 = down_proj.weight[:, 6:12]
    model.layers.1.feed_forward.shared_expert.gate_up_proj.weight:
      0: 12x16 = gate_proj.weight[0:6] + up_proj.weight[0:6]
      1: 12x16 = gate_proj.weight[6:12] + up_proj.weight[6:12]
    model.norm.weight: 16 = norm.weight

vllm-0.32, vllm-0.35, vllm-0.36 at tp=2:
  like: vllm-0.20 tp=2
  tensors:
    model.layers.1.feed_forward.experts._shared_experts._layer.down_proj.weight:
      0: 16x6 = down_proj.weight[:, 0:6]
      1: 16x6 = down_proj.weight[:, 6:12]
    model.layers.1.feed_forward.experts._shared_experts._layer.gate_up_proj.weight:
      0: 12x16 = gate_proj.weight[0:6] + up_proj.weight[0:6]
      1: 12x16 = gate_proj.weight[6:12] + up_proj.weight[6:12]
    model.layers.1.feed_forward.experts.routed_experts.w13_weight:
      0: 4x12x16 = experts.gate_up_proj[:, :, 0:6 12:18].T
      1: 4x12x16 = experts.gate_up_proj[:, :, 6:12 18:24].T
    model.layers.1.feed_forward.experts.routed_experts.w2_weight:
      0: 4x16x6 = experts.down_proj[:, 0:6].T
      1: 4x16x6 = experts.down_proj[:, 6:12].T
    model.layers.1.feed_forward.experts.w13_weight: null
    model.layers.1.feed_forward.experts.w2_weight: null
    model.layers.1.feed_forward.shared_expert.down_proj.weight: null
    model.layers.1.feed_forward.shared_expert.gate_up_proj.weight: null

vllm-0.32, vllm-0.35, vllm-0.36 at tp=2 pp=2:
  like: vllm-0.32 tp=2
  tensors: {}
  stages:
    lm_head.weight: 1
    model.embed_tokens.weight: 0
    model.layers.0.: 0
    model.layers.1.: 1
    model.norm.weight: 1
