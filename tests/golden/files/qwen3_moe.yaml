# Made by `make golden` with the real frameworks. See ../notation.py.
config: {architectures: [Qwen3MoeForCausalLM], attention_bias: false, attention_dropout: 0.0, bos_token_id: 1,
  decoder_sparse_step: 1, dtype: float32, eos_token_id: 2, head_dim: 6, hidden_act: silu, hidden_size: 16,
  initializer_range: 0.02, intermediate_size: 48, max_position_embeddings: 64, mlp_only_layers: [],
  model_type: qwen3_moe, moe_intermediate_size: 12, norm_topk_prob: true, num_attention_heads: 4,
  num_experts_per_tok: 2, num_hidden_layers: 2, num_key_value_heads: 2, num_local_experts: 4, output_router_logits: false,
  pad_token_id: 0, rms_norm_eps: 1.0e-06, rope_parameters: {rope_theta: 10000.0, rope_type: default},
  router_aux_loss_coef: 0.001, sliding_window: null, tie_word_embeddings: false, use_cache: true,
  use_sliding_window: false, vocab_size: 100}

transformers:
  lm_head.weight: 100x16
  model.embed_tokens.weight: 100x16
  model.layers.{0,1}.input_layernorm.weight: 16
  model.layers.{0,1}.mlp.experts.{0,1,2,3}.down_proj.weight: 16x12
  model.layers.{0,1}.mlp.experts.{0,1,2,3}.gate_proj.weight: 12x16
  model.layers.{0,1}.mlp.experts.{0,1,2,3}.up_proj.weight: 12x16
  model.layers.{0,1}.mlp.gate.weight: 4x16
  model.layers.{0,1}.post_attention_layernorm.weight: 16
  model.layers.{0,1}.self_attn.k_norm.weight: 6
  model.layers.{0,1}.self_attn.k_proj.weight: 12x16
  model.layers.{0,1}.self_attn.o_proj.weight: 16x24
  model.layers.{0,1}.self_attn.q_norm.weight: 6
  model.layers.{0,1}.self_attn.q_proj.weight: 24x16
  model.layers.{0,1}.self_attn.v_proj.weight: 12x16
  model.norm.weight: 16

megatron at tp=2 ep=2:
  tensors:
    decoder.final_layernorm.weight: 16 = norm.weight
    decoder.layers.mlp.experts.experts.linear_fc1.weight[{0,1}][{0,1,2,3}]: 24x16 = gate_proj.weight + up_proj.weight
    decoder.layers.mlp.experts.experts.linear_fc2.weight[{0,1}][{0,1,2,3}]: 16x12 = down_proj.weight
    decoder.layers.mlp.linear_fc1.layer_norm_weight[{0,1}]: 16 = post_attention_layernorm.weight
    decoder.layers.mlp.router.weight[{0,1}]: 4x16 = gate.weight
    decoder.layers.self_attention.k_layernorm.weight[{0,1}]: 6 = k_norm.weight
    decoder.layers.self_attention.linear_proj.weight[{0,1}]: 16x24 = o_proj.weight
    decoder.layers.self_attention.linear_qkv.layer_norm_weight[{0,1}]: 16 = input_layernorm.weight
    decoder.layers.self_attention.linear_qkv.weight[{0,1}]: 48x16 = q_proj.weight[0:12] + k_proj.weight[0:6] + v_proj.weight[0:6] + q_proj.weight[12:24] + k_proj.weight[6:12] + v_proj.weight[6:12]
    decoder.layers.self_attention.q_layernorm.weight[{0,1}]: 6 = q_norm.weight
    embedding.word_embeddings.weight: 256x16 = embed_tokens.weight + zeros[156]
    output_layer.weight: 256x16 = lm_head.weight + zeros[156]
  chunks:
    decoder.final_layernorm.weight: 1
    decoder.layers.mlp.experts.experts.linear_fc1.weight: 2x4x4x1
    decoder.layers.mlp.experts.experts.linear_fc2.weight: 2x4x1x2
    decoder.layers.mlp.linear_fc1.layer_norm_weight: 2x1
    decoder.layers.mlp.router.weight: 2x1x1
    decoder.layers.self_attention.k_layernorm.weight: 2x1
    decoder.layers.self_attention.linear_proj.weight: 2x1x2
    decoder.layers.self_attention.linear_qkv.layer_norm_weight: 2x1
    decoder.layers.self_attention.linear_qkv.weight: 2x2x1
    decoder.layers.self_attention.q_layernorm.weight: 2x1
    embedding.word_embeddings.weight: 2x1
    output_layer.weight: 2x1

state_dict:
  tensors:
    lm_head.weight: 100x16 = lm_head.weight
    model.embed_tokens.weight: 100x16 = embed_tokens.weight
    model.layers.{0,1}.input_layernorm.weight: 16 = input_layernorm.weight
    model.layers.{0,1}.mlp.experts.down_proj[{0,1,2,3}]: 16x12 = down_proj.weight
    model.layers.{0,1}.mlp.experts.gate_up_proj[{0,1,2,3}]: 24x16 = gate_proj.weight + up_proj.weight
    model.layers.{0,1}.mlp.gate.weight: 4x16 = gate.weight
    model.layers.{0,1}.post_attention_layernorm.weight: 16 = post_attention_layernorm.weight
    model.layers.{0,1}.self_attn.k_norm.weight: 6 = k_norm.weight
    model.layers.{0,1}.self_attn.k_proj.weight: 12x16 = k_proj.weight
    model.layers.{0,1}.self_attn.o_proj.weight: 16x24 = o_proj.weight
    model.layers.{0,1}.self_attn.q_norm.weight: 6 = q_norm.weight
    model.layers.{0,1}.self_attn.q_proj.weight: 24x16 = q_proj.weight
    model.layers.{0,1}.self_attn.v_proj.weight: 12x16 = v_proj.weight
    model.norm.weight: 16 = norm.weight

torchtitan:
  tensors:
    layers.{0,1}.attention.k_norm.weight: 6 = k_norm.weight
    layers.{0,1}.attention.q_norm.weight: 6 = q_norm.weight
    layers.{0,1}.attention.qkv_linear.wqkv.weight: 48x16 = q_proj.weight[0:12] + k_proj.weight[0:6] + v_proj.weight[0:6] + q_proj.weight[12:24] + k_proj.weight[6:12] + v_proj.weight[6:12]
    layers.{0,1}.attention.wo.weight: 16x24 = o_proj.weight
    layers.{0,1}.attention_norm.weight: 16 = input_layernorm.weight
    layers.{0,1}.feed_forward.routed_experts.w13.weight[{0,1,2,3}][0]: 12x16 = gate_proj.weight
    layers.{0,1}.feed_forward.routed_experts.w13.weight[{0,1,2,3}][1]: 12x16 = up_proj.weight
    layers.{0,1}.feed_forward.routed_experts.w2.weight[{0,1,2,3}]: 16x12 = down_proj.weight
    layers.{0,1}.feed_forward.router.gate.weight: 4x16 = gate.weight
    layers.{0,1}.ffn_norm.weight: 16 = post_attention_layernorm.weight
    lm_head.weight: 100x16 = lm_head.weight
    norm.weight: 16 = norm.weight
    tok_embeddings.weight: 100x16 = embed_tokens.weight

torchtitan-0.2:
  like: torchtitan
  tensors:
    layers.{0,1}.attention.qkv_linear.wqkv.weight: null
    layers.{0,1}.attention.wk.weight: 12x16 = k_proj.weight
    layers.{0,1}.attention.wq.weight: 24x16 = q_proj.weight
    layers.{0,1}.attention.wv.weight: 12x16 = v_proj.weight
    layers.{0,1}.feed_forward.routed_experts.w13.weight[{0,1,2,3}][0]: null
    layers.{0,1}.feed_forward.routed_experts.w13.weight[{0,1,2,3}][1]: null
    layers.{0,1}.feed_forward.routed_experts.w2.weight[{0,1,2,3}]: null
    layers.{0,1}.feed_forward.router.gate.weight: null
    layers.{0,1}.moe.expert_bias: 4 = 0
    layers.{0,1}.moe.experts.w1[{0,1,2,3}]: 12x16 = gate_proj.weight
    layers.{0,1}.moe.experts.w2[{0,1,2,3}]: 16x12 = down_proj.weight
    layers.{0,1}.moe.experts.w3[{0,1,2,3}]: 12x16 = up_proj.weight
    layers.{0,1}.moe.router.gate.weight: 4x16 = gate.weight
    lm_head.weight: null
    output.weight: 100x16 = lm_head.weight

torchtitan-0.3:
  like: torchtitan-0.2
  tensors:
    layers.{0,1}.attention.qkv_linear.wk.weight: 12x16 = k_proj.weight
    layers.{0,1}.attention.qkv_linear.wq.weight: 24x16 = q_proj.weight
    layers.{0,1}.attention.qkv_linear.wv.weight: 12x16 = v_proj.weight
    layers.{0,1}.attention.wk.weight: null
    layers.{0,1}.attention.wq.weight: null
    layers.{0,1}.attention.wv.weight: null
    layers.{0,1}.moe.expert_bias: null
    layers.{0,1}.moe.expert_bias_E: 4 = 0
    layers.{0,1}.moe.experts.w1[{0,1,2,3}]: null
    layers.{0,1}.moe.experts.w2[{0,1,2,3}]: null
    layers.{0,1}.moe.experts.w3[{0,1,2,3}]: null
    layers.{0,1}.moe.routed_experts.inner_experts.w1_EFD[{0,1,2,3}]: 12x16 = gate_proj.weight
    layers.{0,1}.moe.routed_experts.inner_experts.w2_EDF[{0,1,2,3}]: 16x12 = down_proj.weight
    layers.{0,1}.moe.routed_experts.inner_experts.w3_EFD[{0,1,2,3}]: 12x16 = up_proj.weight
    lm_head.weight: 100x16 = lm_head.weight
    output.weight: null

vllm-0.20 at tp=2:
  tensors:
    lm_head.weight:
      0: 64x16 = lm_head.weight[0:64]
      1: 64x16 = lm_head.weight[64:100] + zeros[28]
    model.embed_tokens.weight:
      0: 64x16 = embed_tokens.weight[0:64]
      1: 64x16 = embed_tokens.weight[64:100] + zeros[28]
    model.layers.{0,1}.input_layernorm.weight: 16 = input_layernorm.weight
    model.layers.{0,1}.mlp.experts.w13_weight[{0,1,2,3}]:
      0: 12x16 = gate_proj.weight[0:6] + up_proj.weight[0:6]
      1: 12x16 = gate_proj.weight[6:12] + up_proj.weight[6:12]
    model.layers.{0,1}.mlp.experts.w2_weight[{0,1,2,3}]:
      0: 16x6 = down_proj.weight[:, 0:6]
      1: 16x6 = down_proj.weight[:, 6:12]
    model.layers.{0,1}.mlp.gate.weight: 4x16 = gate.weight
    model.layers.{0,1}.post_attention_layernorm.weight: 16 = post_attention_layernorm.weight
    model.layers.{0,1}.self_attn.attn._k_scale: scalar = 1
    model.layers.{0,1}.self_attn.attn._prob_scale: scalar = 1
    model.layers.{0,1}.self_attn.attn._q_scale: scalar = 1
    model.layers.{0,1}.self_attn.attn._v_scale: scalar = 1
    model.layers.{0,1}.self_attn.k_norm.weight: 6 = k_norm.weight
    model.layers.{0,1}.self_attn.o_proj.weight:
      0: 16x12 = o_proj.weight[:, 0:12]
      1: 16x12 = o_proj.weight[:, 12:24]
    model.layers.{0,1}.self_attn.q_norm.weight: 6 = q_norm.weight
    model.layers.{0,1}.self_attn.qkv_proj.weight:
      0: 24x16 = q_proj.weight[0:12] + k_proj.weight[0:6] + v_proj.weight[0:6]
      1: 24x16 = q_proj.weight[12:24] + k_proj.weight[6:12] + v_proj.weight[6:12]
    model.norm.weight: 16 = norm.weight

vllm-0.20 at tp=4:
  like: vllm-0.20 tp=2
  tensors:
    lm_head.weight:
      0: 32x16 = lm_head.weight[0:32]
      1: 32x16 = lm_head.weight[32:64]
      2: 32x16 = lm_head.weight[64:96]
      3: 32x16 = lm_head.weight[96:100] + zeros[28]
    model.embed_tokens.weight:
      0: 32x16 = embed_tokens.weight[0:32]
      1: 32x16 = embed_tokens.weight[32:64]
      2: 32x16 = embed_tokens.weight[64:96]
      3: 32x16 = embed_tokens.weight[96:100] + zeros[28]
    model.layers.{0,1}.mlp.experts.w13_weight[{0,1,2,3}]:
      0: 6x16 = gate_proj.weight[0:3] + up_proj.weight[0:3]
      1: 6x16 = gate_proj.weight[3:6] + up_proj.weight[3:6]
      2: 6x16 = gate_proj.weight[6:9] + up_proj.weight[6:9]
      3: 6x16 = gate_proj.weight[9:12] + up_proj.weight[9:12]
    model.layers.{0,1}.mlp.experts.w2_weight[{0,1,2,3}]:
      0: 16x3 = down_proj.weight[:, 0:3]
      1: 16x3 = down_proj.weight[:, 3:6]
      2: 16x3 = down_proj.weight[:, 6:9]
      3: 16x3 = down_proj.weight[:, 9:12]
    model.layers.{0,1}.self_attn.o_proj.weight:
      0: 16x6 = o_proj.weight[:, 0:6]
      1: 16x6 = o_proj.weight[:, 6:12]
      2: 16x6 = o_proj.weight[:, 12:18]
      3: 16x6 = o_proj.weight[:, 18:24]
    model.layers.{0,1}.self_attn.qkv_proj.weight:
      0: 18x16 = q_proj.weight[0:6] + k_proj.weight[0:6] + v_proj.weight[0:6]
      1: 18x16 = q_proj.weight[6:12] + k_proj.weight[0:6] + v_proj.weight[0:6]
      2: 18x16 = q_proj.weight[12:18] + k_proj.weight[6:12] + v_proj.weight[6:12]
      3: 18x16 = q_proj.weight[18:24] + k_proj.weight[6:12] + v_proj.weight[6:12]

vllm-0.32, vllm-0.35, vllm-0.36 at tp=2:
  like: vllm-0.20 tp=2
  tensors:
    model.layers.{0,1}.mlp.experts.gate.weight: 4x16 = gate.weight
    model.layers.{0,1}.mlp.experts.routed_experts.w13_weight[{0,1,2,3}]:
      0: 12x16 = gate_proj.weight[0:6] + up_proj.weight[0:6]
      1: 12x16 = gate_proj.weight[6:12] + up_proj.weight[6:12]
    model.layers.{0,1}.mlp.experts.routed_experts.w2_weight[{0,1,2,3}]:
      0: 16x6 = down_proj.weight[:, 0:6]
      1: 16x6 = down_proj.weight[:, 6:12]
    model.layers.{0,1}.mlp.experts.w13_weight[{0,1,2,3}]: null
    model.layers.{0,1}.mlp.experts.w2_weight[{0,1,2,3}]: null
    model.layers.{0,1}.mlp.gate.weight: null

vllm-0.32 at tp=2 pp=2:
  like: vllm-0.32 tp=2
  tensors: {}
  stages:
    lm_head.weight: 0 1
    model.embed_tokens.weight: 0 1
    model.layers.0.: 0
    model.layers.1.: 1
    model.norm.weight: 0 1

vllm-0.32, vllm-0.35, vllm-0.36 at tp=4:
  like: vllm-0.20 tp=4
  tensors:
    model.layers.{0,1}.mlp.experts.gate.weight: 4x16 = gate.weight
    model.layers.{0,1}.mlp.experts.routed_experts.w13_weight[{0,1,2,3}]:
      0: 6x16 = gate_proj.weight[0:3] + up_proj.weight[0:3]
      1: 6x16 = gate_proj.weight[3:6] + up_proj.weight[3:6]
      2: 6x16 = gate_proj.weight[6:9] + up_proj.weight[6:9]
      3: 6x16 = gate_proj.weight[9:12] + up_proj.weight[9:12]
    model.layers.{0,1}.mlp.experts.routed_experts.w2_weight[{0,1,2,3}]:
      0: 16x3 = down_proj.weight[:, 0:3]
      1: 16x3 = down_proj.weight[:, 3:6]
      2: 16x3 = down_proj.weight[:, 6:9]
      3: 16x3 = down_proj.weight[:, 9:12]
    model.layers.{0,1}.mlp.experts.w13_weight[{0,1,2,3}]: null
    model.layers.{0,1}.mlp.experts.w2_weight[{0,1,2,3}]: null
    model.layers.{0,1}.mlp.gate.weight: null

vllm-0.35, vllm-0.36 at tp=2 pp=2:
  like: vllm-0.32 tp=2
  tensors: {}
  stages:
    lm_head.weight: 1
    model.embed_tokens.weight: 0
    model.layers.0.: 0
    model.layers.1.: 1
    model.norm.weight: 1
