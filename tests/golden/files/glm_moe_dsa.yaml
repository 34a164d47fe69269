# Made by `make golden` with the real frameworks. See ../notation.py.
config: {architectures: [GlmMoeDsaForCausalLM], attention_bias: false, attention_dropout: 0.0, bos_token_id: 1,
  dtype: float32, eos_token_id: 2, first_k_dense_replace: 1, head_dim: 4, hidden_act: silu, hidden_size: 16,
  index_head_dim: 8, index_n_heads: 4, index_topk: 8, index_topk_pattern: FFS, indexer_types: [full,
    full, shared], initializer_range: 0.02, intermediate_size: 48, kv_lora_rank: 10, layer_types: [
    indexed_attention, indexed_attention, indexed_attention], max_position_embeddings: 64, mlp_bias: false,
  mlp_layer_types: [dense, sparse, sparse], model_type: glm_moe_dsa, moe_intermediate_size: 12, n_group: 1,
  n_routed_experts: 4, n_shared_experts: 2, norm_topk_prob: true, num_attention_heads: 4, num_experts_per_tok: 2,
  num_hidden_layers: 3, num_key_value_heads: 4, num_nextn_predict_layers: 0, output_router_logits: false,
  pad_token_id: 0, q_lora_rank: 14, qk_head_dim: 10, qk_nope_head_dim: 6, qk_rope_head_dim: 4, rms_norm_eps: 1.0e-05,
  rope_parameters: {rope_theta: 10000.0, rope_type: default}, routed_scaling_factor: 2.5, scoring_func: sigmoid,
  tie_word_embeddings: false, topk_group: 1, topk_method: noaux_tc, use_cache: true, v_head_dim: 8,
  vocab_size: 100}

transformers:
  lm_head.weight: 100x16
  model.embed_tokens.weight: 100x16
  model.layers.{0,1,2}.input_layernorm.weight: 16
  model.layers.0.mlp.down_proj.weight: 16x48
  model.layers.0.mlp.gate_proj.weight: 48x16
  model.layers.0.mlp.up_proj.weight: 48x16
  model.layers.{0,1,2}.post_attention_layernorm.weight: 16
  model.layers.{0,1}.self_attn.indexer.k_norm.bias: 8
  model.layers.{0,1}.self_attn.indexer.k_norm.weight: 8
  model.layers.{0,1}.self_attn.indexer.weights_proj.weight: 4x16
  model.layers.{0,1}.self_attn.indexer.wk.weight: 8x16
  model.layers.{0,1}.self_attn.indexer.wq_b.weight: 32x14
  model.layers.{0,1,2}.self_attn.kv_a_layernorm.weight: 10
  model.layers.{0,1,2}.self_attn.kv_a_proj_with_mqa.weight: 14x16
  model.layers.{0,1,2}.self_attn.kv_b_proj.weight: 56x10
  model.layers.{0,1,2}.self_attn.o_proj.weight: 16x32
  model.layers.{0,1,2}.self_attn.q_a_layernorm.weight: 14
  model.layers.{0,1,2}.self_attn.q_a_proj.weight: 14x16
  model.layers.{0,1,2}.self_attn.q_b_proj.weight: 40x14
  model.layers.{1,2}.mlp.experts.{0,1,2,3}.down_proj.weight: 16x12
  model.layers.{1,2}.mlp.experts.{0,1,2,3}.gate_proj.weight: 12x16
  model.layers.{1,2}.mlp.experts.{0,1,2,3}.up_proj.weight: 12x16
  model.layers.{1,2}.mlp.gate.e_score_correction_bias: 4
  model.layers.{1,2}.mlp.gate.weight: 4x16
  model.layers.{1,2}.mlp.shared_experts.down_proj.weight: 16x24
  model.layers.{1,2}.mlp.shared_experts.gate_proj.weight: 24x16
  model.layers.{1,2}.mlp.shared_experts.up_proj.weight: 24x16
  model.norm.weight: 16

megatron at tp=1 ep=2:
  tensors:
    decoder.final_norm.weight: 16 = norm.weight
    decoder.layers.0.input_layernorm.weight: 16 = input_layernorm.weight
    decoder.layers.0.self_attention.core_attention.indexer.k_norm.bias: 8 = k_norm.bias
    decoder.layers.0.self_attention.core_attention.indexer.k_norm.weight: 8 = k_norm.weight
    decoder.layers.0.self_attention.core_attention.indexer.linear_weights_proj.weight: 4x16 = weights_proj.weight
    decoder.layers.0.self_attention.core_attention.indexer.linear_wk.weight: 8x16 = wk.weight
    decoder.layers.0.self_attention.core_attention.indexer.linear_wq_b.weight: 32x14 = wq_b.weight
    decoder.layers.0.self_attention.kv_layernorm.weight: 10 = kv_a_layernorm.weight
    decoder.layers.0.self_attention.linear_kv_down_proj.weight: 14x16 = kv_a_proj_with_mqa.weight
    decoder.layers.0.self_attention.linear_kv_up_proj.weight: 56x10 = kv_b_proj.weight
    decoder.layers.0.self_attention.linear_proj.weight: 16x32 = o_proj.weight
    decoder.layers.0.self_attention.linear_q_down_proj.weight: 14x16 = q_a_proj.weight
    decoder.layers.0.self_attention.linear_q_up_proj.weight: 40x14 = q_b_proj.weight
    decoder.layers.0.self_attention.q_layernorm.weight: 14 = q_a_layernorm.weight
    decoder.layers.1.mlp.linear_fc1.layer_norm_weight: 16 = 0.post_attention_layernorm.weight
    decoder.layers.1.mlp.linear_fc1.weight: 96x16 = mlp.gate_proj.weight + mlp.up_proj.weight
    decoder.layers.1.mlp.linear_fc2.weight: 16x48 = mlp.down_proj.weight
    decoder.layers.2.input_layernorm.weight: 16 = 1.input_layernorm.weight
    decoder.layers.2.self_attention.core_attention.indexer.k_norm.bias: 8 = 1.self_attn.indexer.k_norm.bias
    decoder.layers.2.self_attention.core_attention.indexer.k_norm.weight: 8 = 1.self_attn.indexer.k_norm.weight
    decoder.layers.2.self_attention.core_attention.indexer.linear_weights_proj.weight: 4x16 = 1.self_attn.indexer.weights_proj.weight
    decoder.layers.2.self_attention.core_attention.indexer.linear_wk.weight: 8x16 = 1.self_attn.indexer.wk.weight
    decoder.layers.2.self_attention.core_attention.indexer.linear_wq_b.weight: 32x14 = 1.self_attn.indexer.wq_b.weight
    decoder.layers.2.self_attention.kv_layernorm.weight: 10 = 1.self_attn.kv_a_layernorm.weight
    decoder.layers.2.self_attention.linear_kv_down_proj.weight: 14x16 = 1.self_attn.kv_a_proj_with_mqa.weight
    decoder.layers.2.self_attention.linear_kv_up_proj.weight: 56x10 = 1.self_attn.kv_b_proj.weight
    decoder.layers.2.self_attention.linear_proj.weight: 16x32 = 1.self_attn.o_proj.weight
    decoder.layers.2.self_attention.linear_q_down_proj.weight: 14x16 = 1.self_attn.q_a_proj.weight
    decoder.layers.2.self_attention.linear_q_up_proj.weight: 40x14 = 1.self_attn.q_b_proj.weight
    decoder.layers.2.self_attention.q_layernorm.weight: 14 = 1.self_attn.q_a_layernorm.weight
    decoder.layers.3.mlp.experts.experts.linear_fc1.weight[0]: 24x16 = 1.mlp.experts.0.gate_proj.weight + 1.mlp.experts.0.up_proj.weight
    decoder.layers.3.mlp.experts.experts.linear_fc1.weight[1]: 24x16 = 1.mlp.experts.1.gate_proj.weight + 1.mlp.experts.1.up_proj.weight
    decoder.layers.3.mlp.experts.experts.linear_fc1.weight[2]: 24x16 = 1.mlp.experts.2.gate_proj.weight + 1.mlp.experts.2.up_proj.weight
    decoder.layers.3.mlp.experts.experts.linear_fc1.weight[3]: 24x16 = 1.mlp.experts.3.gate_proj.weight + 1.mlp.experts.3.up_proj.weight
    decoder.layers.3.mlp.experts.experts.linear_fc2.weight[0]: 16x12 = 1.mlp.experts.0.down_proj.weight
    decoder.layers.3.mlp.experts.experts.linear_fc2.weight[1]: 16x12 = 1.mlp.experts.1.down_proj.weight
    decoder.layers.3.mlp.experts.experts.linear_fc2.weight[2]: 16x12 = 1.mlp.experts.2.down_proj.weight
    decoder.layers.3.mlp.experts.experts.linear_fc2.weight[3]: 16x12 = 1.mlp.experts.3.down_proj.weight
    decoder.layers.3.mlp.router.expert_bias: 4 = 1.mlp.gate.e_score_correction_bias
    decoder.layers.3.mlp.router.weight: 4x16 = 1.mlp.gate.weight
    decoder.layers.3.mlp.shared_experts.linear_fc1.weight: 48x16 = 1.mlp.shared_experts.gate_proj.weight + 1.mlp.shared_experts.up_proj.weight
    decoder.layers.3.mlp.shared_experts.linear_fc2.weight: 16x24 = 1.mlp.shared_experts.down_proj.weight
    decoder.layers.3.pre_mlp_layernorm.weight: 16 = 1.post_attention_layernorm.weight
    decoder.layers.4.input_layernorm.weight: 16 = 2.input_layernorm.weight
    decoder.layers.4.self_attention.kv_layernorm.weight: 10 = 2.self_attn.kv_a_layernorm.weight
    decoder.layers.4.self_attention.linear_kv_down_proj.weight: 14x16 = 2.self_attn.kv_a_proj_with_mqa.weight
    decoder.layers.4.self_attention.linear_kv_up_proj.weight: 56x10 = 2.self_attn.kv_b_proj.weight
    decoder.layers.4.self_attention.linear_proj.weight: 16x32 = 2.self_attn.o_proj.weight
    decoder.layers.4.self_attention.linear_q_down_proj.weight: 14x16 = 2.self_attn.q_a_proj.weight
    decoder.layers.4.self_attention.linear_q_up_proj.weight: 40x14 = 2.self_attn.q_b_proj.weight
    decoder.layers.4.self_attention.q_layernorm.weight: 14 = 2.self_attn.q_a_layernorm.weight
    decoder.layers.5.mlp.experts.experts.linear_fc1.weight[0]: 24x16 = 2.mlp.experts.0.gate_proj.weight + 2.mlp.experts.0.up_proj.weight
    decoder.layers.5.mlp.experts.experts.linear_fc1.weight[1]: 24x16 = 2.mlp.experts.1.gate_proj.weight + 2.mlp.experts.1.up_proj.weight
    decoder.layers.5.mlp.experts.experts.linear_fc1.weight[2]: 24x16 = 2.mlp.experts.2.gate_proj.weight + 2.mlp.experts.2.up_proj.weight
    decoder.layers.5.mlp.experts.experts.linear_fc1.weight[3]: 24x16 = 2.mlp.experts.3.gate_proj.weight + 2.mlp.experts.3.up_proj.weight
    decoder.layers.5.mlp.experts.experts.linear_fc2.weight[0]: 16x12 = 2.mlp.experts.0.down_proj.weight
    decoder.layers.5.mlp.experts.experts.linear_fc2.weight[1]: 16x12 = 2.mlp.experts.1.down_proj.weight
    decoder.layers.5.mlp.experts.experts.linear_fc2.weight[2]: 16x12 = 2.mlp.experts.2.down_proj.weight
    decoder.layers.5.mlp.experts.experts.linear_fc2.weight[3]: 16x12 = 2.mlp.experts.3.down_proj.weight
    decoder.layers.5.mlp.router.expert_bias: 4 = 2.mlp.gate.e_score_correction_bias
    decoder.layers.5.mlp.router.weight: 4x16 = 2.mlp.gate.weight
    decoder.layers.5.mlp.shared_experts.linear_fc1.weight: 48x16 = 2.mlp.shared_experts.gate_proj.weight + 2.mlp.shared_experts.up_proj.weight
    decoder.layers.5.mlp.shared_experts.linear_fc2.weight: 16x24 = 2.mlp.shared_experts.down_proj.weight
    decoder.layers.5.pre_mlp_layernorm.weight: 16 = 2.post_attention_layernorm.weight
    embedding.word_embeddings.weight: 128x16 = embed_tokens.weight + zeros[28]
    output_layer.weight: 128x16 = lm_head.weight + zeros[28]
  chunks:
    decoder.final_norm.weight: 1
    decoder.layers.{0,2,4}.input_layernorm.weight: 1
    decoder.layers.{0,2}.self_attention.core_attention.indexer.k_norm.bias: 1
    decoder.layers.{0,2}.self_attention.core_attention.indexer.k_norm.weight: 1
    decoder.layers.{0,2}.self_attention.core_attention.indexer.linear_weights_proj.weight: 1x1
    decoder.layers.{0,2}.self_attention.core_attention.indexer.linear_wk.weight: 1x1
    decoder.layers.{0,2}.self_attention.core_attention.indexer.linear_wq_b.weight: 1x1
    decoder.layers.{0,2,4}.self_attention.kv_layernorm.weight: 1
    decoder.layers.{0,2,4}.self_attention.linear_kv_down_proj.weight: 1x1
    decoder.layers.{0,2,4}.self_attention.linear_kv_up_proj.weight: 1x1
    decoder.layers.{0,2,4}.self_attention.linear_proj.weight: 1x1
    decoder.layers.{0,2,4}.self_attention.linear_q_down_proj.weight: 1x1
    decoder.layers.{0,2,4}.self_attention.linear_q_up_proj.weight: 1x1
    decoder.layers.{0,2,4}.self_attention.q_layernorm.weight: 1
    decoder.layers.1.mlp.linear_fc1.layer_norm_weight: 1
    decoder.layers.1.mlp.linear_fc1.weight: 2x1
    decoder.layers.1.mlp.linear_fc2.weight: 1x1
    decoder.layers.{3,5}.mlp.experts.experts.linear_fc1.weight: 4x2x1
    decoder.layers.{3,5}.mlp.experts.experts.linear_fc2.weight: 4x1x1
    decoder.layers.{3,5}.mlp.router.expert_bias: 1
    decoder.layers.{3,5}.mlp.router.weight: 1x1
    decoder.layers.{3,5}.mlp.shared_experts.linear_fc1.weight: 2x1
    decoder.layers.{3,5}.mlp.shared_experts.linear_fc2.weight: 1x1
    decoder.layers.{3,5}.pre_mlp_layernorm.weight: 1
    embedding.word_embeddings.weight: 1x1
    output_layer.weight: 1x1

state_dict:
  tensors:
    lm_head.weight: 100x16 = lm_head.weight
    model.embed_tokens.weight: 100x16 = embed_tokens.weight
    model.layers.{0,1,2}.input_layernorm.weight: 16 = input_layernorm.weight
    model.layers.0.mlp.down_proj.weight: 16x48 = down_proj.weight
    model.layers.0.mlp.gate_proj.weight: 48x16 = gate_proj.weight
    model.layers.0.mlp.up_proj.weight: 48x16 = up_proj.weight
    model.layers.{0,1,2}.post_attention_layernorm.weight: 16 = post_attention_layernorm.weight
    model.layers.{0,1}.self_attn.indexer.k_norm.bias: 8 = k_norm.bias
    model.layers.{0,1}.self_attn.indexer.k_norm.weight: 8 = k_norm.weight
    model.layers.{0,1}.self_attn.indexer.weights_proj.weight: 4x16 = weights_proj.weight
    model.layers.{0,1}.self_attn.indexer.wk.weight: 8x16 = wk.weight
    model.layers.{0,1}.self_attn.indexer.wq_b.weight: 32x14 = wq_b.weight
    model.layers.{0,1,2}.self_attn.kv_a_layernorm.weight: 10 = kv_a_layernorm.weight
    model.layers.{0,1,2}.self_attn.kv_a_proj_with_mqa.weight: 14x16 = kv_a_proj_with_mqa.weight
    model.layers.{0,1,2}.self_attn.kv_b_proj.weight: 56x10 = kv_b_proj.weight
    model.layers.{0,1,2}.self_attn.o_proj.weight: 16x32 = o_proj.weight
    model.layers.{0,1,2}.self_attn.q_a_layernorm.weight: 14 = q_a_layernorm.weight
    model.layers.{0,1,2}.self_attn.q_a_proj.weight: 14x16 = q_a_proj.weight
    model.layers.{0,1,2}.self_attn.q_b_proj.weight: 40x14 = q_b_proj.weight
    model.layers.{1,2}.mlp.experts.down_proj[{0,1,2,3}]: 16x12 = down_proj.weight
    model.layers.{1,2}.mlp.experts.gate_up_proj[{0,1,2,3}]: 24x16 = gate_proj.weight + up_proj.weight
    model.layers.{1,2}.mlp.gate.e_score_correction_bias: 4 = gate.e_score_correction_bias
    model.layers.{1,2}.mlp.gate.weight: 4x16 = gate.weight
    model.layers.{1,2}.mlp.shared_experts.down_proj.weight: 16x24 = shared_experts.down_proj.weight
    model.layers.{1,2}.mlp.shared_experts.gate_proj.weight: 24x16 = shared_experts.gate_proj.weight
    model.layers.{1,2}.mlp.shared_experts.up_proj.weight: 24x16 = shared_experts.up_proj.weight
    model.norm.weight: 16 = norm.weight

vllm-0.32 at tp=2:
  tensors:
    lm_head.weight:
      0: 64x16 = lm_head.weight[0:64]
      1: 64x16 = lm_head.weight[64:100] + zeros[28]
    model.embed_tokens.weight:
      0: 64x16 = embed_tokens.weight[0:64]
      1: 64x16 = embed_tokens.weight[64:100] + zeros[28]
    model.layers.{0,1,2}.input_layernorm.weight: 16 = input_layernorm.weight
    model.layers.0.mlp.down_proj.weight:
      0: 16x24 = down_proj.weight[:, 0:24]
      1: 16x24 = down_proj.weight[:, 24:48]
    model.layers.0.mlp.gate_up_proj.weight:
      0: 48x16 = gate_proj.weight[0:24] + up_proj.weight[0:24]
      1: 48x16 = gate_proj.weight[24:48] + up_proj.weight[24:48]
    model.layers.{0,1,2}.post_attention_layernorm.weight: 16 = post_attention_layernorm.weight
    model.layers.{0,1,2}.self_attn._k_scale: scalar = 1
    model.layers.{0,1,2}.self_attn._prob_scale: scalar = 1
    model.layers.{0,1,2}.self_attn._q_scale: scalar = 1
    model.layers.{0,1,2}.self_attn._v_scale: scalar = 1
    model.layers.{0,1,2}.self_attn.fused_qkv_a_proj.weight: 28x16 = q_a_proj.weight + kv_a_proj_with_mqa.weight
    model.layers.{0,1}.self_attn.indexer.k_norm.bias: 8 = k_norm.bias
    model.layers.{0,1}.self_attn.indexer.k_norm.weight: 8 = k_norm.weight
    model.layers.{0,1}.self_attn.indexer.wk_weights_proj.weight: 12x16 = wk.weight + weights_proj.weight
    model.layers.{0,1}.self_attn.indexer.wq_b.weight: 32x14 = wq_b.weight
    model.layers.{0,1,2}.self_attn.kv_a_layernorm.weight: 10 = kv_a_layernorm.weight
    model.layers.{0,1,2}.self_attn.kv_b_proj.weight:
      0: 28x10 = kv_b_proj.weight[0:28]
      1: 28x10 = kv_b_proj.weight[28:56]
    model.layers.{0,1,2}.self_attn.o_proj.weight:
      0: 16x16 = o_proj.weight[:, 0:16]
      1: 16x16 = o_proj.weight[:, 16:32]
    model.layers.{0,1,2}.self_attn.q_a_layernorm.weight: 14 = q_a_layernorm.weight
    model.layers.{0,1,2}.self_attn.q_b_proj.weight:
      0: 20x14 = q_b_proj.weight[0:20]
      1: 20x14 = q_b_proj.weight[20:40]
    model.layers.{1,2}.mlp.experts._shared_experts._layer.down_proj.weight:
      0: 16x12 = shared_experts.down_proj.weight[:, 0:12]
      1: 16x12 = shared_experts.down_proj.weight[:, 12:24]
    model.layers.{1,2}.mlp.experts._shared_experts._layer.gate_up_proj.weight:
      0: 24x16 = shared_experts.gate_proj.weight[0:12] + shared_experts.up_proj.weight[0:12]
      1: 24x16 = shared_experts.gate_proj.weight[12:24] + shared_experts.up_proj.weight[12:24]
    model.layers.{1,2}.mlp.experts.gate.e_score_correction_bias: 4 = gate.e_score_correction_bias
    model.layers.{1,2}.mlp.experts.gate.weight: 4x16 = gate.weight
    model.layers.{1,2}.mlp.experts.routed_experts.w13_weight[{0,1,2,3}]:
      0: 12x16 = gate_proj.weight[0:6] + up_proj.weight[0:6]
      1: 12x16 = gate_proj.weight[6:12] + up_proj.weight[6:12]
    model.layers.{1,2}.mlp.experts.routed_experts.w2_weight[{0,1,2,3}]:
      0: 16x6 = down_proj.weight[:, 0:6]
      1: 16x6 = down_proj.weight[:, 6:12]
    model.norm.weight: 16 = norm.weight

vllm-0.32 at tp=2 pp=2:
  like: vllm-0.32 tp=2
  tensors: {}
  stages:
    lm_head.weight: 1
    model.embed_tokens.weight: 0
    model.layers.{0,1}.: 0
    model.layers.2.: 1
    model.norm.weight: 1

vllm-0.35, vllm-0.36 at tp=2:
  like: vllm-0.32 tp=2
  tensors:
    model.layers.{0,1}.self_attn.indexer.weights_proj.weight: 4x16 = weights_proj.weight
    model.layers.{0,1}.self_attn.indexer.wk.weight: 8x16 = wk.weight
    model.layers.{0,1}.self_attn.indexer.wk_weights_proj.weight: null

vllm-0.35, vllm-0.36 at tp=2 pp=2:
  like: vllm-0.35 tp=2
  tensors: {}
  stages:
    lm_head.weight: 1
    model.embed_tokens.weight: 0
    model.layers.{0,1}.: 0
    model.layers.2.: 1
    model.norm.weight: 1
