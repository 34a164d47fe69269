# Made by `make golden` with the real frameworks. See ../notation.py.
config: {architectures: [Ernie4_5_MoeForCausalLM], bos_token_id: 1, dtype: float32, eos_token_id: 2, hidden_act: silu,
  hidden_size: 16, initializer_range: 0.02, intermediate_size: 48, max_position_embeddings: 64, model_type: ernie4_5_moe,
  moe_intermediate_size: 12, moe_k: 2, moe_layer_end_index: 27, moe_layer_interval: 1, moe_layer_start_index: 1,
  moe_norm_min: 1.0e-12, moe_num_experts: 4, moe_num_shared_experts: 2, num_attention_heads: 4, num_hidden_layers: 2,
  num_key_value_heads: 2, num_nextn_predict_layers: null, output_router_logits: false, pad_token_id: 0,
  rms_norm_eps: 1.0e-05, rope_parameters: {rope_theta: 500000.0, rope_type: default}, router_aux_loss_coef: 0.001,
  tie_word_embeddings: false, use_bias: false, use_cache: true, vocab_size: 100}

transformers:
  lm_head.weight: 100x16
  model.embed_tokens.weight: 100x16
  model.layers.{0,1}.input_layernorm.weight: 16
  model.layers.0.mlp.down_proj.weight: 16x48
  model.layers.0.mlp.gate_proj.weight: 48x16
  model.layers.0.mlp.up_proj.weight: 48x16
  model.layers.{0,1}.post_attention_layernorm.weight: 16
  model.layers.{0,1}.self_attn.k_proj.weight: 8x16
  model.layers.{0,1}.self_attn.o_proj.weight: 16x16
  model.layers.{0,1}.self_attn.q_proj.weight: 16x16
  model.layers.{0,1}.self_attn.v_proj.weight: 8x16
  model.layers.1.mlp.experts.{0,1,2,3}.down_proj.weight: 16x12
  model.layers.1.mlp.experts.{0,1,2,3}.gate_proj.weight: 12x16
  model.layers.1.mlp.experts.{0,1,2,3}.up_proj.weight: 12x16
  model.layers.1.mlp.gate.weight: 4x16
  model.layers.1.mlp.moe_statics.e_score_correction_bias: 1x4
  model.layers.1.mlp.shared_experts.down_proj.weight: 16x24
  model.layers.1.mlp.shared_experts.gate_proj.weight: 24x16
  model.layers.1.mlp.shared_experts.up_proj.weight: 24x16
  model.norm.weight: 16

state_dict:
  tensors:
    lm_head.weight: 100x16 = lm_head.weight
    model.embed_tokens.weight: 100x16 = embed_tokens.weight
    model.layers.{0,1}.input_layernorm.weight: 16 = input_layernorm.weight
    model.layers.0.mlp.down_proj.weight: 16x48 = down_proj.weight
    model.layers.0.mlp.gate_proj.weight: 48x16 = gate_proj.weight
    model.layers.0.mlp.up_proj.weight: 48x16 = up_proj.weight
    model.layers.{0,1}.post_attention_layernorm.weight: 16 = post_attention_layernorm.weight
    model.layers.{0,1}.self_attn.k_proj.weight: 8x16 = k_proj.weight
    model.layers.{0,1}.self_attn.o_proj.weight: 16x16 = o_proj.weight
    model.layers.{0,1}.self_attn.q_proj.weight: 16x16 = q_proj.weight
    model.layers.{0,1}.self_attn.v_proj.weight: 8x16 = v_proj.weight
    model.layers.1.mlp.experts.down_proj[{0,1,2,3}]: 16x12 = down_proj.weight
    model.layers.1.mlp.experts.gate_up_proj[{0,1,2,3}]: 24x16 = gate_proj.weight + up_proj.weight
    model.layers.1.mlp.gate.moe_statics.e_score_correction_bias: 1x4 = moe_statics.e_score_correction_bias
    model.layers.1.mlp.gate.weight: 4x16 = gate.weight
    model.layers.1.mlp.shared_experts.down_proj.weight: 16x24 = shared_experts.down_proj.weight
    model.layers.1.mlp.shared_experts.gate_proj.weight: 24x16 = shared_experts.gate_proj.weight
    model.layers.1.mlp.shared_experts.up_proj.weight: 24x16 = shared_experts.up_proj.weight
    model.norm.weight: 16 = norm.weight

vllm-0.20 at tp=2:
  tensors:
    lm_head.weight:
      0: 64x16 = lm_head.weight[0:64]
      1: 64x16 = lm_head.weight[64:100] + zeros[28]
    model.embed_tokens.weight:
      0: 64x16 = embed_tokens.weight[0:64]
      1: 64x16 = embed_tokens.weight[64:100] + zeros[28]
    model.layers.{0,1}.input_layernorm.weight: 16 = input_layernorm.weight
    model.layers.0.mlp.down_proj.weight:
      0: 16x24 = down_proj.weight[:, 0:24]
      1: 16x24 = down_proj.weight[:, 24:48]
    model.layers.0.mlp.gate_up_proj.weight:
      0: 48x16 = gate_proj.weight[0:24] + up_proj.weight[0:24]
      1: 48x16 = gate_proj.weight[24:48] + up_proj.weight[24:48]
    model.layers.{0,1}.post_attention_layernorm.weight: 16 = post_attention_layernorm.weight
    model.layers.{0,1}.self_attn.attn._k_scale: scalar = 1
    model.layers.{0,1}.self_attn.attn._prob_scale: scalar = 1
    model.layers.{0,1}.self_attn.attn._q_scale: scalar = 1
    model.layers.{0,1}.self_attn.attn._v_scale: scalar = 1
    model.layers.{0,1}.self_attn.o_proj.weight:
      0: 16x8 = o_proj.weight[:, 0:8]
      1: 16x8 = o_proj.weight[:, 8:16]
    model.layers.{0,1}.self_attn.qkv_proj.weight:
      0: 16x16 = q_proj.weight[0:8] + k_proj.weight[0:4] + v_proj.weight[0:4]
      1: 16x16 = q_proj.weight[8:16] + k_proj.weight[4:8] + v_proj.weight[4:8]
    model.layers.1.mlp.experts.e_score_correction_bias: 4 = moe_statics.e_score_correction_bias
    model.layers.1.mlp.experts.w13_weight[{0,1,2,3}]:
      0: 12x16 = gate_proj.weight[0:6] + up_proj.weight[0:6]
      1: 12x16 = gate_proj.weight[6:12] + up_proj.weight[6:12]
    model.layers.1.mlp.experts.w2_weight[{0,1,2,3}]:
      0: 16x6 = down_proj.weight[:, 0:6]
      1: 16x6 = down_proj.weight[:, 6:12]
    model.layers.1.mlp.gate.weight: 4x16 = gate.weight
    model.layers.1.mlp.shared_experts.down_proj.weight:
      0: 16x12 = shared_experts.down_proj.weight[:, 0:12]
      1: 16x12 = shared_experts.down_proj.weight[:, 12:24]
    model.layers.1.mlp.shared_experts.gate_up_proj.weight:
      0: 24x16 = shared_experts.gate_proj.weight[0:12] + shared_experts.up_proj.weight[0:12]
      1: 24x16 = shared_experts.gate_proj.weight[12:24] + shared_experts.up_proj.weight[12:24]
    model.norm.weight: 16 = norm.weight

vllm-0.32, vllm-0.35, vllm-0.36 at tp=2:
  like: vllm-0.20 tp=2
  tensors:
    model.layers.1.mlp.experts._shared_experts._layer.down_proj.weight:
      0: 16x12 = shared_experts.down_proj.weight[:, 0:12]
      1: 16x12 = shared_experts.down_proj.weight[:, 12:24]
    model.layers.1.mlp.experts._shared_experts._layer.gate_up_proj.weight:
      0: 24x16 = shared_experts.gate_proj.weight[0:12] + shared_experts.up_proj.weight[0:12]
      1: 24x16 = shared_experts.gate_proj.weight[12:24] + shared_experts.up_proj.weight[12:24]
    model.layers.1.mlp.experts.e_score_correction_bias: null
    model.layers.1.mlp.experts.routed_experts.e_score_correction_bias: 4 = moe_statics.e_score_correction_bias
    model.layers.1.mlp.experts.routed_experts.w13_weight[{0,1,2,3}]:
      0: 12x16 = gate_proj.weight[0:6] + up_proj.weight[0:6]
      1: 12x16 = gate_proj.weight[6:12] + up_proj.weight[6:12]
    model.layers.1.mlp.experts.routed_experts.w2_weight[{0,1,2,3}]:
      0: 16x6 = down_proj.weight[:, 0:6]
      1: 16x6 = down_proj.weight[:, 6:12]
    model.layers.1.mlp.experts.w13_weight[{0,1,2,3}]: null
    model.layers.1.mlp.experts.w2_weight[{0,1,2,3}]: null
    model.layers.1.mlp.shared_experts.down_proj.weight: null
    model.layers.1.mlp.shared_experts.gate_up_proj.weight: null

vllm-0.32, vllm-0.35, vllm-0.36 at tp=2 pp=2:
  like: vllm-0.32 tp=2
  tensors: {}
  stages:
    lm_head.weight: 1
    model.embed_tokens.weight: 0
    model.layers.0.: 0
    model.layers.1.: 1
    model.norm.weight: 1
