# Made by `make golden` with the real frameworks. See ../notation.py.
config: {architectures: [GptOssForCausalLM], attention_bias: true, attention_dropout: 0.0, bos_token_id: 1,
  dtype: float32, eos_token_id: 2, head_dim: 4, hidden_act: silu, hidden_size: 16, initializer_range: 0.02,
  intermediate_size: 12, layer_types: [sliding_attention, full_attention], max_position_embeddings: 64,
  model_type: gpt_oss, num_attention_heads: 4, num_experts_per_tok: 2, num_hidden_layers: 2, num_key_value_heads: 2,
  num_local_experts: 4, output_router_logits: false, pad_token_id: 0, rms_norm_eps: 1.0e-05, rope_parameters: {
    beta_fast: 32.0, beta_slow: 1.0, factor: 32.0, original_max_position_embeddings: 4096, rope_theta: 150000.0,
    rope_type: yarn, truncate: false}, router_aux_loss_coef: 0.001, sliding_window: 128, swiglu_alpha: 1.702,
  swiglu_limit: 7.0, tie_word_embeddings: false, use_cache: true, vocab_size: 100}

transformers:
  lm_head.weight: 100x16
  model.embed_tokens.weight: 100x16
  model.layers.{0,1}.input_layernorm.weight: 16
  model.layers.{0,1}.mlp.experts.down_proj: 4x12x16
  model.layers.{0,1}.mlp.experts.down_proj_bias: 4x16
  model.layers.{0,1}.mlp.experts.gate_up_proj: 4x16x24
  model.layers.{0,1}.mlp.experts.gate_up_proj_bias: 4x24
  model.layers.{0,1}.mlp.router.bias: 4
  model.layers.{0,1}.mlp.router.weight: 4x16
  model.layers.{0,1}.post_attention_layernorm.weight: 16
  model.layers.{0,1}.self_attn.k_proj.bias: 8
  model.layers.{0,1}.self_attn.k_proj.weight: 8x16
  model.layers.{0,1}.self_attn.o_proj.bias: 16
  model.layers.{0,1}.self_attn.o_proj.weight: 16x16
  model.layers.{0,1}.self_attn.q_proj.bias: 16
  model.layers.{0,1}.self_attn.q_proj.weight: 16x16
  model.layers.{0,1}.self_attn.sinks: 4
  model.layers.{0,1}.self_attn.v_proj.bias: 8
  model.layers.{0,1}.self_attn.v_proj.weight: 8x16
  model.norm.weight: 16

megatron at tp=2 ep=2:
  tensors:
    decoder.final_layernorm.weight: 16 = norm.weight
    decoder.layers.mlp.experts.experts.linear_fc1.bias[{0,1}]: 4x24 = experts.gate_up_proj_bias[:, 0:23:2 1:24:2]
    decoder.layers.mlp.experts.experts.linear_fc1.weight[{0,1}]: 4x24x16 = experts.gate_up_proj[:, :, 0:23:2 1:24:2].T
    decoder.layers.mlp.experts.experts.linear_fc2.bias[{0,1}]: 4x16 = experts.down_proj_bias
    decoder.layers.mlp.experts.experts.linear_fc2.weight[{0,1}]: 4x16x12 = experts.down_proj.T
    decoder.layers.mlp.router.bias[{0,1}]: 4 = router.bias
    decoder.layers.mlp.router.weight[{0,1}]: 4x16 = router.weight
    decoder.layers.pre_mlp_layernorm.weight[{0,1}]: 16 = post_attention_layernorm.weight
    decoder.layers.self_attention.core_attention.softmax_offset[{0,1}]: 4 = self_attn.sinks
    decoder.layers.self_attention.linear_proj.bias[{0,1}]: 16 = o_proj.bias
    decoder.layers.self_attention.linear_proj.weight[{0,1}]: 16x16 = o_proj.weight
    decoder.layers.self_attention.linear_qkv.bias[{0,1}]: 32 = q_proj.bias[0:8] + k_proj.bias[0:4] + v_proj.bias[0:4] + q_proj.bias[8:16] + k_proj.bias[4:8] + v_proj.bias[4:8]
    decoder.layers.self_attention.linear_qkv.layer_norm_weight[{0,1}]: 16 = input_layernorm.weight
    decoder.layers.self_attention.linear_qkv.weight[{0,1}]: 32x16 = q_proj.weight[0:8] + k_proj.weight[0:4] + v_proj.weight[0:4] + q_proj.weight[8:16] + k_proj.weight[4:8] + v_proj.weight[4:8]
    embedding.word_embeddings.weight: 256x16 = embed_tokens.weight + zeros[156]
    output_layer.weight: 256x16 = lm_head.weight + zeros[156]
  chunks:
    decoder.final_layernorm.weight: 1
    decoder.layers.mlp.experts.experts.linear_fc1.bias: 2x4x2
    decoder.layers.mlp.experts.experts.linear_fc1.weight: 2x4x2x1
    decoder.layers.mlp.experts.experts.linear_fc2.bias: 2x4x1
    decoder.layers.mlp.experts.experts.linear_fc2.weight: 2x4x1x1
    decoder.layers.mlp.router.bias: 2x1
    decoder.layers.mlp.router.weight: 2x1x1
    decoder.layers.pre_mlp_layernorm.weight: 2x1
    decoder.layers.self_attention.core_attention.softmax_offset: 2x2
    decoder.layers.self_attention.linear_proj.bias: 2x1
    decoder.layers.self_attention.linear_proj.weight: 2x1x2
    decoder.layers.self_attention.linear_qkv.bias: 2x2
    decoder.layers.self_attention.linear_qkv.layer_norm_weight: 2x1
    decoder.layers.self_attention.linear_qkv.weight: 2x2x1
    embedding.word_embeddings.weight: 2x1
    output_layer.weight: 2x1

torchtitan:
  tensors:
    layers.{0,1}.attention.qkv_linear.wqkv.bias: 32 = q_proj.bias[0:8] + k_proj.bias[0:4] + v_proj.bias[0:4] + q_proj.bias[8:16] + k_proj.bias[4:8] + v_proj.bias[4:8]
    layers.{0,1}.attention.qkv_linear.wqkv.weight: 32x16 = q_proj.weight[0:8] + k_proj.weight[0:4] + v_proj.weight[0:4] + q_proj.weight[8:16] + k_proj.weight[4:8] + v_proj.weight[4:8]
    layers.{0,1}.attention.sinks: 4 = self_attn.sinks
    layers.{0,1}.attention.wo.bias: 16 = o_proj.bias
    layers.{0,1}.attention.wo.weight: 16x16 = o_proj.weight
    layers.{0,1}.attention_norm.weight: 16 = input_layernorm.weight
    layers.{0,1}.feed_forward.routed_experts.w13.bias: 4x2x12 = experts.gate_up_proj_bias[:, 0:23:2 1:24:2]
    layers.{0,1}.feed_forward.routed_experts.w13.weight[0][0]: 12x16 = experts.gate_up_proj[0, :, 0:23:2].T
    layers.{0,1}.feed_forward.routed_experts.w13.weight[0][1]: 12x16 = experts.gate_up_proj[0, :, 1:24:2].T
    layers.{0,1}.feed_forward.routed_experts.w13.weight[1][0]: 12x16 = experts.gate_up_proj[1, :, 0:23:2].T
    layers.{0,1}.feed_forward.routed_experts.w13.weight[1][1]: 12x16 = experts.gate_up_proj[1, :, 1:24:2].T
    layers.{0,1}.feed_forward.routed_experts.w13.weight[2][0]: 12x16 = experts.gate_up_proj[2, :, 0:23:2].T
    layers.{0,1}.feed_forward.routed_experts.w13.weight[2][1]: 12x16 = experts.gate_up_proj[2, :, 1:24:2].T
    layers.{0,1}.feed_forward.routed_experts.w13.weight[3][0]: 12x16 = experts.gate_up_proj[3, :, 0:23:2].T
    layers.{0,1}.feed_forward.routed_experts.w13.weight[3][1]: 12x16 = experts.gate_up_proj[3, :, 1:24:2].T
    layers.{0,1}.feed_forward.routed_experts.w2.bias: 4x16 = experts.down_proj_bias
    layers.{0,1}.feed_forward.routed_experts.w2.weight: 4x16x12 = experts.down_proj.T
    layers.{0,1}.feed_forward.router.gate.bias: 4 = router.bias
    layers.{0,1}.feed_forward.router.gate.weight: 4x16 = router.weight
    layers.{0,1}.ffn_norm.weight: 16 = post_attention_layernorm.weight
    lm_head.weight: 100x16 = lm_head.weight
    norm.weight: 16 = norm.weight
    tok_embeddings.weight: 100x16 = embed_tokens.weight

vllm-0.20 at tp=2:
  tensors:
    lm_head.weight:
      0: 64x16 = lm_head.weight[0:64]
      1: 64x16 = lm_head.weight[64:100] + zeros[28]
    model.embedding.weight:
      0: 64x16 = embed_tokens.weight[0:64]
      1: 64x16 = embed_tokens.weight[64:100] + zeros[28]
    model.layers.{0,1}.attn.attn._k_scale: scalar = 1
    model.layers.{0,1}.attn.attn._prob_scale: scalar = 1
    model.layers.{0,1}.attn.attn._q_scale: scalar = 1
    model.layers.{0,1}.attn.attn._v_scale: scalar = 1
    model.layers.{0,1}.attn.o_proj.bias: 16 = o_proj.bias
    model.layers.{0,1}.attn.o_proj.weight:
      0: 16x8 = o_proj.weight[:, 0:8]
      1: 16x8 = o_proj.weight[:, 8:16]
    model.layers.{0,1}.attn.qkv_proj.bias:
      0: 16 = q_proj.bias[0:8] + k_proj.bias[0:4] + v_proj.bias[0:4]
      1: 16 = q_proj.bias[8:16] + k_proj.bias[4:8] + v_proj.bias[4:8]
    model.layers.{0,1}.attn.qkv_proj.weight:
      0: 16x16 = q_proj.weight[0:8] + k_proj.weight[0:4] + v_proj.weight[0:4]
      1: 16x16 = q_proj.weight[8:16] + k_proj.weight[4:8] + v_proj.weight[4:8]
    model.layers.{0,1}.attn.sinks:
      0: 2 = self_attn.sinks[0 1]
      1: 2 = self_attn.sinks[2 3]
    model.layers.{0,1}.input_layernorm.weight: 16 = input_layernorm.weight
    model.layers.{0,1}.mlp.experts.w13_bias:
      0: 4x12 = experts.gate_up_proj_bias[:, 0:12]
      1: 4x12 = experts.gate_up_proj_bias[:, 12:24]
    model.layers.{0,1}.mlp.experts.w13_weight:
      0: 4x12x16 = experts.gate_up_proj[:, :, 0:12].T
      1: 4x12x16 = experts.gate_up_proj[:, :, 12:24].T
    model.layers.{0,1}.mlp.experts.w2_bias:
      0: 4x16 = experts.down_proj_bias
      1: 4x16 = 0
    model.layers.{0,1}.mlp.experts.w2_weight:
      0: 4x16x6 = experts.down_proj[:, 0:6].T
      1: 4x16x6 = experts.down_proj[:, 6:12].T
    model.layers.{0,1}.mlp.router.bias: 4 = router.bias
    model.layers.{0,1}.mlp.router.weight: 4x16 = router.weight
    model.layers.{0,1}.post_attention_layernorm.weight: 16 = post_attention_layernorm.weight
    model.norm.weight: 16 = norm.weight

vllm-0.32, vllm-0.35, vllm-0.36 at tp=2:
  like: vllm-0.20 tp=2
  tensors:
    model.layers.{0,1}.mlp.experts.routed_experts.w13_bias:
      0: 4x12 = experts.gate_up_proj_bias[:, 0:12]
      1: 4x12 = experts.gate_up_proj_bias[:, 12:24]
    model.layers.{0,1}.mlp.experts.routed_experts.w13_weight:
      0: 4x12x16 = experts.gate_up_proj[:, :, 0:12].T
      1: 4x12x16 = experts.gate_up_proj[:, :, 12:24].T
    model.layers.{0,1}.mlp.experts.routed_experts.w2_bias:
      0: 4x16 = experts.down_proj_bias
      1: 4x16 = 0
    model.layers.{0,1}.mlp.experts.routed_experts.w2_weight:
      0: 4x16x6 = experts.down_proj[:, 0:6].T
      1: 4x16x6 = experts.down_proj[:, 6:12].T
    model.layers.{0,1}.mlp.experts.w13_bias: null
    model.layers.{0,1}.mlp.experts.w13_weight: null
    model.layers.{0,1}.mlp.experts.w2_bias: null
    model.layers.{0,1}.mlp.experts.w2_weight: null

vllm-0.32 at tp=2 pp=2:
  like: vllm-0.32 tp=2
  tensors: {}
  stages:
    lm_head.weight: 0 1
    model.embedding.weight: 0 1
    model.layers.0.: 0
    model.layers.1.: 1
    model.norm.weight: 0 1

vllm-0.35, vllm-0.36 at tp=2 pp=2:
  like: vllm-0.32 tp=2
  tensors: {}
  stages:
    lm_head.weight: 1
    model.embedding.weight: 0
    model.layers.0.: 0
    model.layers.1.: 1
    model.norm.weight: 1
